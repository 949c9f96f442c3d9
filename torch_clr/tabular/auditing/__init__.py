"""Where any model does worst on a table."""
