"""Spend a condition's spare coverage on a margin."""

from dataclasses import replace

from torch import Tensor

from torch_clr.logic.condition import Condition
from torch_clr.logic.cut_points import short_thresholds
from torch_clr.logic.splits import Split

_MARGINS = (0.012, 0.006, 0.003)  # shares of the rows, of which a threshold passes at least half
_LEAST_VALUES = 4  # with fewer in the margin, a column has steps of its own, and the threshold is already exact


def drawn_back(condition: Condition, x: Tensor, weight: Tensor, mu: float) -> Condition:
    """The condition with its thresholds moved in by the widest margin that still covers `mu` of the (N,) `weight`.

    A few thousand rows place the edge of a segment only to within a few rows, and each new row that it lets in by
    mistake can cost as much as hundreds of the segment's own.
    """
    if condition.columns is None:
        return condition
    for margin in _MARGINS:
        rows, dates = round(margin * len(x)), condition.columns.dates
        terms = [[_moved(split, x, rows, split.column in dates) for split in term] for term in condition.terms]
        narrower = Condition(terms, condition.columns)
        if weight[narrower(x)].sum() >= mu * weight.sum():
            return narrower
    return condition


def _moved(split: Split, x: Tensor, rows: int, is_date: bool) -> Split:
    if split.operator not in ("<=", ">"):
        return split
    nearest = x[split.holds(x), split.column].sort(descending=split.operator == "<=").values[:rows]
    if len(nearest.unique()) < _LEAST_VALUES:
        return split
    below, above = nearest[len(nearest) // 2 :].aminmax()
    if below == above:
        return split
    return replace(split, value=short_thresholds(below, above, below.new_tensor(is_date).bool()).item())
