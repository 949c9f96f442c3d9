import numpy as np
import pytest

from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.search.table import Table


def _random_table(seed, rows=150, mu=0.3, k=3, max_terms=4, missing=0.0, weighted=False):
    """Two continuous columns, a count and a category. The noise grows with the first column."""
    rng = np.random.default_rng(seed)
    cells = np.column_stack([rng.normal(size=(rows, 2)), rng.poisson(1.5, rows), rng.integers(4, size=rows)])
    y = cells[:, :3].copy()
    z = y @ rng.normal(size=3) + np.exp(cells[:, 0]) * rng.normal(size=rows) + (cells[:, 3] == 1) * y[:, 1] ** 2
    cells[rng.random(cells.shape) < missing] = np.nan
    weight = rng.integers(1, 4, rows) * 1.0 if weighted else np.ones(rows)
    return Table.of(CodedRows(cells, y, z, weight), np.arange(4) == 3, mu, k, max_terms)


@pytest.fixture(scope="session")
def random_table():
    return _random_table
