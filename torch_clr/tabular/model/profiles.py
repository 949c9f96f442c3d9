"""What a model knows of each column that it reads: where its training cells lay, and what it costs to lack one."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from torch_clr.stored.pickles import stored_part
from torch_clr.tabular.coding.schema import Schema

# The levels of the prediction intervals at which a widening is measured. Other levels are interpolated.
LEVELS = (0.5, 0.8, 0.9, 0.95, 0.99)
# This many widths beyond its training range, a trend is as likely to have stopped as to go on.
_TRUSTED_WIDTHS = 2.0


@stored_part
@dataclass(frozen=True)
class ColumnProfile:
    """The training cells of one column, and how far a prediction interval widens for a row that is unlike them.

    A *widening* is a distance on the link's scale. It adds to the radius of an interval as independent errors add.

    Attributes
    ----------
    mean, spread : float
        The mean and the standard deviation of the cells or, for a category, of being the commonest level.
    ends : (float, float), optional
        The range of a number or a date, rounded outwards.
    missing, new : tuple of float
        The widening at each of `LEVELS` for a missing cell, and for a new level or, in a time series, a later
        date. They are empty if they are unknown.
    slope : float
        How much a straight line in the column changes the linear predictor, from one of `ends` to the other.
    doubts : (float, float)
        The standard error that a prediction gains when the cell lies one width of the range below `ends`, and above
        them.
    """

    column: str
    mean: float
    spread: float
    ends: tuple[float, float] | None = None
    missing: tuple[float, ...] = ()
    new: tuple[float, ...] = ()
    slope: float = 0.0
    doubts: tuple[float, float] = (0.0, 0.0)

    def widening(self, schema: Schema, cells: np.ndarray, level: float) -> np.ndarray:
        """Return the (N,) widening of an interval at `level`, for these coded cells of the column.

        The widening is 0 for an ordinary cell, and NaN for a missing cell or a new level whose widening is unknown.
        """
        cells, widening = schema.column(self.column).within_fences(cells), np.zeros(len(cells))
        if self.ends is not None:
            widths = (cells - cells.clip(*self.ends)) / (self.ends[1] - self.ends[0])
            doubt = np.abs(widths) * np.where(widths < 0, *self.doubts)
            doubt += abs(self.slope) * (np.abs(widths) - _TRUSTED_WIDTHS).clip(min=0)
            widening = NormalDist().inv_cdf((1 + level) / 2) * doubt
        missing, new = (
            np.interp(level, (0, *LEVELS), (0, *each)) if each else np.nan for each in (self.missing, self.new)
        )
        is_later = self.ends is not None and bool(self.new) and cells > self.ends[1]
        widening = widening + np.where(is_new(schema, self.column, cells) | is_later, new, 0)
        return np.where(np.isnan(cells), missing, widening)


def listed_codes(schema: Schema, name: str) -> list[float]:
    """Return the codes of a column's levels that have a predictor of their own, or a line in a table of effects."""
    levels = [level for each in schema.predictors if each.column == name for level in each.levels]
    return schema.column(name).codes(levels)


def is_new(schema: Schema, name: str, cells: np.ndarray) -> np.ndarray:
    """Return the mask of the coded `cells` of the column `name` that hold a level which the model doesn't know.

    A missing cell is not new, and nor is any cell of a column that the model reads only as a number.
    """
    if schema.column(name).categorical:
        return cells < 0
    known = listed_codes(schema, name)
    return ~(np.isin(cells, known) | np.isnan(cells)) & bool(known)
