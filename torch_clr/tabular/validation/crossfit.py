"""Repeat the whole search without each fold, and measure it on that fold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.stats import chi2
from tqdm.auto import tqdm

from torch_clr.tabular.coding.canonical import Canonical
from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.model.measures import CurvePoint, Estimate, Figures, HeldOut, RuleFigures
from torch_clr.tabular.model.rule_list import Settings, find_rule_list, first_match, global_segment, predict
from torch_clr.tabular.moments import Moments
from torch_clr.tabular.segment import Segment, term_holds
from torch_clr.tabular.validation.estimates import conformal_radii, error_estimate, share_estimate, verdict

# A point of the curve runs only as many folds as it takes to hold out this many rows.
_CURVE_ROWS = 1000


@dataclass(frozen=True, eq=False)
class _Folds:
    """Canonical rows, the fold of each, and the rule of the final list that covers it."""

    table: Canonical
    fold: np.ndarray
    final_match: np.ndarray

    def run(self, settings: Settings, count: int, bar: tqdm) -> tuple[HeldOut, np.ndarray]:
        """Predict the rows of the first `count` folds. Also say which final rule each prediction speaks for."""
        rows = self.table.rows
        predicted, baseline, rule = np.empty(len(rows)), np.empty(len(rows)), np.empty(len(rows), int)
        for fold in range(count):
            test = self.fold == fold
            train = rows[~test]
            segments = find_rule_list(train, self.table.categorical, settings).segments
            match = first_match(segments, rows.cells)
            equations = [*segments, global_segment(Moments.of(train))]
            predicted[test] = predict(equations, match[test], rows.predictors[test])
            baseline[test] = predict(equations, np.full(test.sum(), -1), rows.predictors[test])
            # A fold may find the same segments in another order.
            twins = [self._likest(~test & (match == index)) for index in range(len(segments))]
            rule[test] = np.array([*twins, -1])[match[test]]
            bar.update()
        tested = self.fold < count
        return HeldOut(rows.target, predicted, baseline, rule >= 0, rows.weight)[tested], rule[tested]

    def _likest(self, covered: np.ndarray) -> int:
        shared = covered & (self.final_match >= 0)
        return int(np.bincount(self.final_match[shared], self.table.rows.weight[shared], minlength=1).argmax())


def cross_fit(
    table: Canonical, segments: list[Segment], settings: Settings, folds: int, curve: Sequence[float]
) -> tuple[Figures, HeldOut]:
    """The figures of the final `segments`, and the held-out predictions of the canonical rows."""
    rows = table.rows
    split = _Folds(table, np.arange(len(rows)) % folds, first_match(segments, rows.cells))
    quiet = replace(settings, progress=False)
    others = sorted(set(curve) - {settings.mu, 1.0})
    curve_folds = min(folds, math.ceil(_CURVE_ROWS * folds / len(rows)))
    searches = folds + len(others) * curve_folds
    with tqdm(total=searches, desc="cross-fitting", unit="fold", leave=False, disable=not settings.progress) as bar:
        held_out, rule = split.run(quiet, folds, bar)
        runs = {mu: split.run(replace(quiet, mu=mu), curve_folds, bar)[0] for mu in others}
    if curve:
        runs[1.0] = replace(held_out, predicted=held_out.global_predicted, covered=np.ones(len(rows), bool))
        runs[settings.mu] = held_out
    figures = Figures(
        folds,
        len(table.row_of),
        verdict(held_out, _chance_gain(rows, held_out) * folds / (folds - 1)),
        *_estimates(held_out, held_out.covered),
        error_estimate(held_out.global_predicted - held_out.actual, held_out.weight),
        tuple(_rule_figures(segment, rows.cells, held_out, rule == index) for index, segment in enumerate(segments)),
        tuple(CurvePoint(mu, *_estimates(run, run.covered)) for mu, run in sorted(runs.items())),
    )
    return figures, held_out


def _estimates(held_out: HeldOut, mask: np.ndarray) -> tuple[Estimate, Estimate, Estimate]:
    """The coverage of `mask`, the error there, and the global fit's."""
    inside = held_out[mask]
    return (
        share_estimate(mask, held_out.weight),
        error_estimate(inside.predicted - inside.actual, inside.weight),
        error_estimate(inside.global_predicted - inside.actual, inside.weight),
    )


def _rule_figures(segment: Segment, cells: np.ndarray, held_out: HeldOut, mask: np.ndarray) -> RuleFigures:
    residual, weight = (held_out.predicted - held_out.actual)[mask], held_out.weight[mask]
    terms = [term_holds(term, cells)[mask] for term in segment.terms]
    term_errors = tuple(error_estimate(residual[holds], weight[holds]).value for holds in terms)
    return RuleFigures(*_estimates(held_out, mask), term_errors, conformal_radii(residual, weight))


def _chance_gain(rows: CodedRows, held_out: HeldOut) -> float:
    """The squared error that sampling noise in the global fit adds on the covered rows, at its 99th percentile.

    A fit on quiet rows wins this much even if one equation holds everywhere, for it is spared the noise of the rest.
    The noise has the sandwich covariance, and its quadratic form is taken as a scaled chi-square (Satterthwaite).
    """
    if not held_out.covered.any():
        return 0.0
    mean, precision = Moments.of(rows).precision()
    design = np.column_stack([np.ones(len(rows)), rows.predictors - mean])
    pull = rows.weight / rows.weight.sum() * (held_out.actual - held_out.global_predicted)
    influence = np.column_stack([pull, design[:, 1:] @ precision * pull[:, None]])
    share = rows.weight * held_out.covered / rows.weight[held_out.covered].sum()
    form = (design.T * share) @ design @ (influence.T @ influence)
    expected = form.trace()
    if not expected > 0:
        return 0.0
    freedom = 1 / np.trace((form / expected) @ (form / expected))
    return float(expected * chi2.ppf(0.99, freedom) / freedom)
