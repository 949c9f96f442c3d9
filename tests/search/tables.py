"""Small tables for the tests of the search."""

import numpy as np
import torch

import torch_clr as clr
from torch_clr.tabular.coding.coded import CodedRows

COLUMNS = clr.Columns(["a", "b", "count", "kind"], categorical={"kind": list("pqrstu")})


def random_table(seed, rows=150, missing=0.0, weighted=False):
    """Two continuous columns, a count and a category. The noise grows with the first column."""
    rng = np.random.default_rng(seed)
    cells = np.column_stack([rng.normal(size=(rows, 2)), rng.poisson(1.5, rows), rng.integers(6, size=rows)])
    y = cells[:, :3].copy()
    z = y @ rng.normal(size=3) + np.exp(cells[:, 0]) * rng.normal(size=rows) + (cells[:, 3] < 2) * y[:, 1] ** 2
    cells[rng.random(cells.shape) < missing] = np.nan
    return CodedRows(cells, y, z, rng.integers(1, 4, rows) * 1.0 if weighted else np.ones(rows))


def random_tensors(seed, **options):
    """`x`, `y` with a last column of ones, `z` and the weights of a `random_table`."""
    rows = random_table(seed, **options)
    y = np.column_stack([rows.predictors, np.ones(len(rows))])
    return tuple(map(torch.from_numpy, (rows.cells, y, rows.target, rows.weight)))


def jaccard(first, second):
    return float((first & second).sum() / (first | second).sum())
