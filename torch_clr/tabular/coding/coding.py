"""From a frame to the tensors of the module."""

from collections.abc import Sequence

from torch_clr.logic.columns import Columns
from torch_clr.tabular.coding.kinds import Column


def columns_of(columns: Sequence[Column]) -> Columns:
    """A table's columns as the module knows them."""
    levels = {
        each.name: each.levels if each.kind == "category" else (False, True) for each in columns if each.categorical
    }
    dates = {each.name: each.zoned for each in columns if each.kind == "date"}
    return Columns([each.name for each in columns], levels, dates=dates)
