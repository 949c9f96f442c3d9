"""Build a `RuleModel` over a coded table, and predict NumPy arrays with it.

The coded table is a float64 matrix with one column per column of the user's. A number is itself, a date
is days since 1970, a category is the index of its level (-1 if unseen), and a missing cell is NaN.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torch_clr.rules.condition import Condition
from torch_clr.rules.literals import Split
from torch_clr.rules.rule_model import RuleModel
from torch_clr.tabular.coding.coded import input_tensors

# A condition on a coded table, as it was found or written: an OR of terms, each an AND of splits. A `Condition` would
# simplify it, and the figures of a rule refer to its terms as they are printed.
Term = tuple[Split, ...]
CodedCondition = tuple[Term, ...]
ALWAYS: CodedCondition = ((),)
CEILING_FACTOR = 1.5  # the most that is predicted, as a multiple of the largest training target
_BLOCK_CELLS = 2**20


def rule_model_of(
    conditions: Sequence[CodedCondition], coef: np.ndarray, intercepts: np.ndarray, limits: np.ndarray, **settings: Any
) -> RuleModel:
    """Return the model of R conditions and R + 1 equations, of which the last is for the rows that none covers.

    `coef` is (R + 1, d), `intercepts` (R + 1,) and `limits` (R + 1, d, 2). The `settings` go to `RuleModel`.
    """
    limits = np.concatenate([limits, np.full((len(limits), 1, 2), [-np.inf, np.inf])], 1)
    return RuleModel(
        [Condition(each, settings.get("columns")) for each in conditions],
        torch.from_numpy(np.column_stack([coef, intercepts])),
        limits=torch.from_numpy(limits) if np.isfinite(limits).any() else None,
        **settings,
    ).requires_grad_(False)


def single_equation(model: RuleModel, place: int) -> RuleModel:
    """Return the model that predicts every row by the equation at this place in `model`, with no ceiling."""
    limits = None if model.limits is None else model.limits[place, None]
    return RuleModel([], model.weights[place, None], limits=limits)


@torch.no_grad()
def applied(model: RuleModel, cells: np.ndarray, predictors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's rule, or -1 if none holds, and its linear predictor without the exposure. Both are (N,)."""
    step = max(_BLOCK_CELLS // (cells.shape[1] + predictors.shape[1] + 1), 1)
    blocks = (slice(start, start + step) for start in range(0, max(len(cells), 1), step))
    outputs = (model(*input_tensors(cells[block], predictors[block])) for block in blocks)
    rule, linear = (torch.cat(each).numpy() for each in zip(*((out.rule, out.linear) for out in outputs), strict=True))
    return np.where(rule < len(model.weights) - 1, rule, -1), linear
