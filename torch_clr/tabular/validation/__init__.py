"""How a rule does on rows that its search never saw."""
