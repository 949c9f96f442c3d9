"""A fitted model on new labelled rows."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from torch_clr.tabular.coding.canonical import canonical
from torch_clr.tabular.coding.chunks import Chunk
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Estimate, Figures, HeldOut
from torch_clr.tabular.model.saved import json_values
from torch_clr.tabular.present.summary import evaluation_text, figures_dict
from torch_clr.tabular.validation.crossfit import figures_of, held_out_of
from torch_clr.tabular.validation.estimates import share_estimate
from torch_clr.tabular.validation.folding import Fold, Sample
from torch_clr.tabular.validation.tolerance import is_within
from torch_clr.tabular.validation.trial import Run, trial_of

# The plain fit and the constant have to be fitted, so they take turns at these rows.
_FOLDS = 10


@dataclass(frozen=True, kw_only=True)
class Evaluation(Figures):
    """The `Figures` of a model on new rows. `coefficients` are refitted there, with standard errors.

    Attributes
    ----------
    level, intervals_held : float, Estimate
        The share of the covered rows that the prediction intervals at this level held. None if the model has none.
    within, share_within : float, Estimate
        The share of the covered rows that were predicted to within this tolerance. None without one.
    unusual : Estimate
        The share of the covered rows that are unusual.
    held_out : HeldOut
        The predictions.
    """

    level: float
    intervals_held: Estimate | None
    within: float | None
    share_within: Estimate | None
    unusual: Estimate
    held_out: HeldOut = field(repr=False, compare=False)
    model: Model = field(repr=False, compare=False)

    def summary(self) -> str:
        """The rules, their figures on these rows, the verdict and the coefficients, as plain text."""
        return evaluation_text(self.model, self)

    def to_dict(self) -> dict[str, Any]:
        """The same, as values that `json.dumps` takes."""
        names = ("level", "intervals_held", "within", "share_within", "unusual")
        return figures_dict(self) | json_values({name: getattr(self, name) for name in names})


def evaluate(model: Model, chunk: Chunk, level: float, within: float | None) -> Evaluation:
    if not len(chunk):
        raise ValueError("the table has no rows whose weight is above zero")
    coded = model.code(chunk.frame, {*model.needed, *chunk.frame.columns})
    rows, unused = model.coded_rows(coded, chunk.target, chunk.weight), np.zeros(len(model.columns), bool)
    sample = Sample.of(rows, canonical(rows, unused, unused, 0).row_of, chunk.relations, 0)
    everywhere = np.ones(len(sample.rows), bool)
    folds = replace(sample, time=None).folds(_FOLDS, everywhere) or [Fold(everywhere, everywhere)]
    runs = [Run.of(sample, fold, model.segments()) for fold in folds]
    trial = trial_of(sample, runs)
    inside = trial[trial.covered]
    design = sample.rows.predictors[inside.row]

    def share(holds: np.ndarray) -> Estimate:
        return share_estimate(holds, inside.weight, inside.draw)

    held = None
    if model.figures is not None:
        low, high = model.bounds(inside.rule, design, level).T
        held = share((low <= inside.actual) & (inside.actual <= high))
    return Evaluation(
        **vars(figures_of(model, sample, runs, "new")),
        level=level,
        intervals_held=held,
        within=within,
        share_within=None if within is None else share(is_within(inside.own, within, model.scale)),
        unusual=share(model.oddness(inside.rule, design) > 1),
        held_out=held_out_of(model, sample, trial, chunk.target, chunk.weight),
        model=model,
    )
