"""The searches on real columns, over shared bins and one cover."""
