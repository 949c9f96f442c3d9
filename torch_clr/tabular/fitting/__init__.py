"""From a table to a fitted model.

Start at `fit_model.py`, which calls the other files. docs/map.md lists the steps, under "The path of a table's fit".
"""
