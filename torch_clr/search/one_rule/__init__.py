"""The search for one rule on real columns: a condition on a given share of the rows, and an equation for them.

`ColumnSearch` samples and batches the rows, `RuleFinder` finds the conditions, and `ColumnSearch` then fits each on all
rows. Here a row's *error* is the root of its cost, such as its absolute residual, over the target's spread.
"""
