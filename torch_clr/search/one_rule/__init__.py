"""The search for one rule, which covers a given share of the rows."""
