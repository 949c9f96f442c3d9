"""The stages of Conditional Linear Regression (Calderon et al., 2020), and the search that runs them in order.

Start at `paper_search.py`. It screens the terms (§1.1.2), runs Algorithm 4 on their loss matrices
(`list_regression.py`), covers rows with the terms that each listed equation fits (`covers.py`, §3.2), and refits
(`refit.py`). Algorithm 4 calls Algorithm 3 (`decomposition.py`) and Algorithm 1, which alternates between program (1)
and Algorithm 2 (`soft_regression.py`).

`base_search.py`, `results.py` and `warm_start.py` are the settings, the output and the `start` of `PaperSearch`.
`ColumnSearch` shares them, since it can also start from Algorithm 4's list.

In shapes, B counts the problems of a batch, m the terms, d the predictors, and K, L or S the candidate equations. A
*point* is the coefficients of one linear equation, and a *mass* is a total of the rows' weights.
"""
