"""Columns, conditions on those columns, and the model that predicts with a list of rules."""
