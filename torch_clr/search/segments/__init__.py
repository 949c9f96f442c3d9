"""The search for segments: an ordered list of conditions that divides all rows, with an equation for each part.

`condition_search.py` runs the three stages: `growth.py` grows a model tree, `merging.py` merges its leaves into
segments, and `listing.py` writes those as conditions. In shapes, G counts nodes and d predictors, the intercept first.
"""
