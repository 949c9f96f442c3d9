"""The searches on real columns, which choose their own thresholds and sets of categories.

`bins.py` ranks and bins the columns. `cover.py` turns a cost for each row into a short condition whose rows cost
little, and `slices.py` and `one_rule/` both call it. `segments/` divides all rows among several rules, and
`groups.py` finds the equations that groups of rows share.

In shapes, B counts problems, N rows, C columns, S conditions of one problem, T terms of a condition, k literals of a
term, and d predictors. A *run* is one search from one starting condition, and R counts runs. The *mass* of some rows is
the sum of their sample weights.
"""
