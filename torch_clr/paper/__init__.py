"""The stages of Conditional Linear Regression (Calderon et al., 2020), which `search/paper_search.py` runs in order.

Start at Algorithm 4, in `list_regression.py`. It calls Algorithm 3 (`decomposition.py`) and Algorithm 1, which
alternates between program (1) and Algorithm 2 (`soft_regression.py`). Each listed equation then gets a condition from
`covers.py` (§3.2).

In shapes, B counts the problems of a batch, m the terms, d the predictors, and K, L or S the candidate equations. A
*point* is the coefficients of one linear equation, and a *mass* is a total of the rows' weights.
"""
