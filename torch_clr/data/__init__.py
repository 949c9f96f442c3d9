"""The rows of a call: checked, summed by pattern, and read in passes over chunks and ranks."""
