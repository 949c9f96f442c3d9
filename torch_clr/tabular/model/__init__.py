"""A fitted model: its arguments, its rules, its figures and its file."""
