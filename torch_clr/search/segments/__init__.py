"""The search for segments: an ordered list of conditions that divides all rows, with an equation for each part.

`condition_search.py` runs the stages. With `tree.py` it grows a model tree and merges its leaves into segments, and it
then writes those as conditions. In shapes, G counts nodes and d predictors, the intercept first.
"""
