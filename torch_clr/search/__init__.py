"""The search for conditions on real columns, as batched tensor operations."""
