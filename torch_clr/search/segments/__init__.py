"""The search for segments that share out all the rows."""
