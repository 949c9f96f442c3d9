"""The rows of a call: checked, sampled, and read in passes over chunks and ranks."""
