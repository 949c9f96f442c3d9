"""Notice slopes that rest on how a column was rounded.

Two columns may be one quantity, of which one is rounded. Huge opposite slopes on the two then fit the target with the
rounding errors, and the prediction changes when the column is recorded with more digits.
"""

import numpy as np

from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.fitting.equation_set import EquationSet

_MOST_DECIMALS = 6
# In standard deviations of the fitted values: how large a column's terms must be to be cancelled by another column's,
# and how far the column's rounding may then move a prediction.
_CANCELLED, _MOST_MOVE = 2.0, 0.05


def resting_on_rounding(found: EquationSet, schema: Schema, rows: CodedRows, masks: np.ndarray) -> str | None:
    """Return the name of the column whose rounding moves the predictions most, if that is too far."""
    terms, moves = found.terms(schema, rows.cells, masks), {}
    spread = np.std(terms.sum(1) + found.intercepts[masks.argmax(0)])
    for name in dict.fromkeys(each.column for each in found.predictors if not each.is_indicator):
        own, place = [each.column == name for each in found.predictors], schema.place(name)
        if terms[:, own].sum(1).std() > _CANCELLED * spread and (unit := _last_digit(rows.cells[:, place])):
            # A rounding error is spread evenly over one unit.
            moved = rows.cells + unit / 12**0.5 * (np.arange(rows.cells.shape[1]) == place)
            moves[name] = np.sqrt(np.mean((found.terms(schema, moved, masks) - terms).sum(1) ** 2))
    worst = max(moves, key=moves.__getitem__, default=None)
    return worst if worst is not None and moves[worst] > _MOST_MOVE * spread else None


def _last_digit(cells: np.ndarray) -> float | None:
    """Return the unit of the cells' last decimal, or None for whole numbers and for cells that were not rounded."""
    cells = cells[~np.isnan(cells)]
    decimals = next((each for each in range(_MOST_DECIMALS + 1) if (cells == cells.round(each)).all()), 0)
    return 10.0**-decimals if decimals else None
