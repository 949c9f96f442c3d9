"""One rule over a coded table, and the `RuleModel` that a list of them makes.

The coded table is a float64 matrix with one column per column of the user's. A number is itself, a date
is days since 1970, a category is the index of its level (-1 if unseen), and a missing cell is NaN.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_clr.rules.condition import Condition
from torch_clr.rules.packed import covered_rows
from torch_clr.rules.prediction import own_values
from torch_clr.rules.rule_model import RuleModel
from torch_clr.rules.splits import Split
from torch_clr.stored.pickles import stored_part
from torch_clr.tabular.coding.coded import as_tensor, input_tensors

Term = tuple[Split, ...]
ALWAYS: tuple[Term, ...] = ((),)
_BLOCK_CELLS = 2**20
CEILING_FACTOR = 1.5  # the most that is predicted, as a multiple of the largest training target


@stored_part
@dataclass(frozen=True, eq=False)
class Segment:
    """An OR of terms, and the linear fit on its rows, which reads the predictors within the (d, 2) `limits`."""

    terms: tuple[Term, ...]
    coef: np.ndarray
    intercept: float
    limits: np.ndarray | None = None

    @classmethod
    def of(cls, terms: tuple[Term, ...], weights: Tensor, limits: Tensor | None = None) -> "Segment":
        """Return the segment of weights and limits for a `y` that ends in a column of ones."""
        values = weights.numpy(force=True) + 0.0
        return cls(terms, values[:-1], float(values[-1]), None if limits is None else limits[:-1].numpy(force=True))

    @classmethod
    def unfitted(cls, terms: tuple[Term, ...]) -> "Segment":
        """Return a condition that has no equation yet."""
        return cls(terms, np.empty(0), 0.0)

    def covers(self, coded: np.ndarray) -> np.ndarray:
        """Return the mask of the rows of the (N, C) coded table on which the condition holds."""
        return covered_rows(self.terms, coded)

    def values(self, predictors: np.ndarray) -> np.ndarray:
        """Return its equation's value on each row of the (N, d) predictors, whether or not the condition holds."""
        read = predictors if self.limits is None else predictors.clip(*self.limits.T)
        weights, rule = as_tensor(np.append(self.coef, self.intercept))[None], torch.zeros(len(read), dtype=torch.int64)
        return own_values(input_tensors(read[:, :0], read)[1], weights, None, rule).numpy()

    def on_predictors(self, places: np.ndarray) -> "Segment":
        """Return it for the predictors at these places."""
        return replace(self, coef=self.coef[places], limits=None if self.limits is None else self.limits[places])


def rule_model_of(segments: Sequence[Segment], **settings: Any) -> RuleModel:
    """The model of these rules in order. The last is for the other rows, whatever its condition."""
    weights = np.array([[*each.coef, each.intercept] for each in segments])
    limits = np.tile([-np.inf, np.inf], (*weights.shape, 1))
    for own, segment in zip(limits, segments, strict=True):
        own[:-1] = own[:-1] if segment.limits is None else segment.limits
    conditions = [Condition(each.terms, settings.get("columns")) for each in segments[:-1]]
    bounded = torch.from_numpy(limits) if np.isfinite(limits).any() else None
    return RuleModel(conditions, torch.from_numpy(weights), limits=bounded, **settings)


@torch.no_grad()
def applied(model: RuleModel, cells: np.ndarray, predictors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's rule, or -1 if none holds, and the value of its equation, without the exposure."""
    step = max(_BLOCK_CELLS // (cells.shape[1] + predictors.shape[1] + 1), 1)
    blocks = (slice(start, start + step) for start in range(0, max(len(cells), 1), step))
    outputs = (model(*input_tensors(cells[block], predictors[block])) for block in blocks)
    rule, linear = (torch.cat(each).numpy() for each in zip(*((out.rule, out.linear) for out in outputs), strict=True))
    return np.where(rule < len(model.weights) - 1, rule, -1), linear
