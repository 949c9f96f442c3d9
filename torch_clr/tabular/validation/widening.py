"""Calibrate the prediction intervals on held-out rows: for their rule and exposure, and for what a new row may lack.

A widening is measured by taking something away. A column is blanked, or its levels are made new. The change in the
final model's prediction is added to each row's held-out prediction, and the widening is what the intervals then need in
order to hold. Where enough held-out rows lack the same thing by themselves, those rows are used as they are.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import ndtri, stdtrit

from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Figures
from torch_clr.tabular.model.profiles import LEVELS, ColumnProfile, listed_codes
from torch_clr.tabular.model.residuals import curvature, quantile, residuals, working_rows
from torch_clr.tabular.model.rules import applied
from torch_clr.tabular.validation.estimates import bands_of, conformal_quantiles, effective_sample_size
from torch_clr.tabular.validation.folding import rises_with
from torch_clr.tabular.validation.trial import Trial

_LEAST_ROWS, _ENOUGH_ROWS = 5, 20  # to measure a widening at all, and to prefer the rows that lack a cell by themselves
# Each column is blanked on as many held-out rows as a budget of cells allows, within these bounds.
_BUDGET, _FEWEST_BLANKED, _MOST_BLANKED = 10**8, 200, 5000
# A slope may change this many times as much beyond the training range as it does within that range.
_GROWTH = 2.0
_ROWS_A_BAND, _MOST_BANDS = 100, 8  # of the exposure
_POWERS = np.linspace(-1, 1, 41)
_LEVELS = np.array(LEVELS)


def with_profiles(model: Model, rows: CodedRows) -> Model:
    """Return the model with a profile of each column that it reads, from its training rows, and with no widening."""
    profiles = []
    for column, cells in zip(model.columns, rows.cells.T, strict=True):
        present = ~np.isnan(cells := column.within_fences(cells))
        if column.name not in model.readers or not present.any():
            continue
        values, weight = cells[present], rows.weight[present]
        values = values == column.code(column.typical) if column.categorical else values
        mean, ends = float(np.average(values, weights=weight)), None
        if not column.categorical and np.ptp(values):
            step = 10 ** (np.floor(np.log10(np.ptp(values))) - 2)
            ends = float(np.floor(values.min() / step) * step), float(np.ceil(values.max() / step) * step)
        spread = float(np.average((values - mean) ** 2, weights=weight) ** 0.5)
        profiles.append(ColumnProfile(column.name, mean, spread, ends))
    return replace(model, profiles=tuple(profiles))


def with_intervals(model: Model, trial: Trial) -> Model:
    """Return the model with its prediction intervals calibrated on the folds' `trial`.

    The model must already have figures and profiles. A classifier is returned as it is.
    """
    if not model.has_intervals:
        return model
    inside, has_exposure = trial[trial.covered], trial.sample.rows.exposure is not None
    if has_exposure and len(inside):
        model = _with_figures(model, exposure_scale=_exposure_scale(inside))
    model = _with_radii(model, inside)
    if has_exposure and len(inside) >= 2 * _ROWS_A_BAND:
        model = _with_figures(model, exposure_levels=tuple(_exposure_levels(_figures(model), inside)))
    model = replace(model, profiles=tuple(map(_HeldOut(model, inside).measured, model.profiles)))
    return replace(model, profiles=tuple(_for_later_rows(model, each, inside) for each in model.profiles))


def with_new_units(model: Model, name: str, inside: Trial) -> Model:
    """Return the model with the error and the intervals of new units, from covered rows of units that were held out.

    The column with this `name` tells the units. A model that doesn't list them can't tell a new unit from a known one,
    so it gives every row the interval of a new unit. Too few held-out rows leave the model as it is.
    """
    if len(inside) < _LEAST_ROWS:
        return model
    model = _with_figures(model, units=name, new_unit_error=inside.error(inside.own))
    if not model.has_intervals:
        return model
    if not (name in model.readers and _has_levels(model, name)):
        return model if inside.sample.split == "by time" else _with_radii(model, inside)
    new = _widening(_excess(model, inside), inside.weight, inside.cluster)
    profiles = (replace(each, new=new, missing=new) if each.column == name else each for each in model.profiles)
    return replace(model, profiles=tuple(profiles))


def with_later_dates(model: Model, name: str, inside: Trial) -> Model:
    """Return the model with its error and its intervals for dates later than the training rows'.

    The covered rows `inside` come from folds in time, along the column `name`. Too few leave the model as it is.
    """
    if len(inside) < _LEAST_ROWS:
        return model
    profiles = (_for_later_rows(model, each, inside) if model.has_intervals else each for each in model.profiles)
    return _with_figures(replace(model, profiles=tuple(profiles)), series=name, later_error=inside.error(inside.own))


def _figures(model: Model) -> Figures:
    assert model.figures is not None
    return model.figures


def _with_figures(model: Model, **changes: Any) -> Model:
    return replace(model, figures=replace(_figures(model), **changes))


def _for_later_rows(model: Model, profile: ColumnProfile, inside: Trial) -> ColumnProfile:
    """Return the profile with the upper of its `doubts` measured on later rows, if its column rises with the time.

    Each of the trial's runs predicts all the rows after its own, which shows how the errors grow with the distance in
    time. If the radii come from random folds, any later time also counts as a new level.
    """
    sample, at, doubts, weights = inside.sample, LEVELS.index(0.9), [], []
    cells = sample.rows.cells[:, model.place(profile.column)]
    if sample.time is None or profile.ends is None or not rises_with(cells, sample.time):
        return profile
    new = _widening(_excess(model, inside), inside.weight) if _figures(model).split == "at random" else None
    for run in inside.runs:
        widths = (cells - cells[run.fold.train].max()) / (profile.ends[1] - profile.ends[0])
        later = Trial.of(sample, [replace(run, fold=replace(run.fold, test=(widths > 0) & (run.rule >= 0)))])
        excess = (_excess(model, later)[at] - (new[at] if new else 0)).clip(min=0)
        doubts.extend(excess / widths[later.row] / ndtri(0.95))
        weights.extend(later.weight * widths[later.row])
    upper = quantile(np.array(doubts), 0.9, np.array(weights)) if doubts else profile.doubts[1]
    return replace(profile, new=profile.new if new is None else new, doubts=(profile.doubts[0], upper))


def _exposure_scale(inside: Trial) -> tuple[float, float]:
    """Return the mean exposure of the covered rows, and the power of the exposure by which their residuals grow.

    The power is the one that gives the quantiles of the absolute residuals the least pinball loss.
    """
    usual, sizes, levels = float(np.average(inside.exposure, weights=inside.weight)), np.abs(inside.own), _LEVELS[1:4]

    def loss(power: float) -> float:
        scale = (inside.exposure / usual) ** power
        gaps = sizes[:, None] - np.outer(scale, [quantile(sizes / scale, level, inside.weight) for level in levels])
        return (inside.weight @ np.maximum(levels * gaps, (levels - 1) * gaps)).sum()

    return usual, float(min(sorted(_POWERS, key=abs), key=loss).round(2))


def _exposure_levels(figures: Figures, inside: Trial) -> Iterator[tuple[float, ...]]:
    """Yield the points of `Figures.exposure_levels`, measured on the covered held-out rows `inside`.

    They adjust the intervals' level in each band of exposures, where a power of the exposure fits badly.
    """
    sizes = np.abs(inside.own) / figures.scale_at(inside.exposure)
    ranks = np.array([np.searchsorted(rule.radii, sizes) for rule in figures.rules])[inside.rule, range(len(inside))]
    band = bands_of(inside.exposure, inside.weight, min(len(inside) // _ROWS_A_BAND, _MOST_BANDS))
    for mask in (band == each for each in np.unique(band)):
        needed = (min(quantile((ranks[mask] + 1) / 100, level, inside.weight[mask]), LEVELS[-1]) for level in LEVELS)
        yield float(np.average(np.log(inside.exposure[mask]), weights=inside.weight[mask])), *needed


def _with_radii(model: Model, inside: Trial) -> Model:
    """Return the model with each rule's conformal quantiles, from the covered held-out rows `inside`.

    A row with a missing cell, a new level or a value out of range gets a widening. So if enough other rows remain, such
    rows do not raise the quantiles.
    """
    sizes, rules = inside.own / _figures(model).scale_at(inside.exposure), []
    is_complete = np.all([_is_familiar(model, each.column, inside) for each in model.profiles], axis=0)
    # A few periods can't vouch for any quantile, so there each row counts.
    cluster = inside.row if inside.sample.has_few_periods else inside.cluster
    for index, rule in enumerate(_figures(model).rules):
        own, whole = inside.rule == index, (inside.rule == index) & is_complete
        radii, complete = (conformal_quantiles(sizes[at], inside.weight[at], cluster[at]) for at in (own, whole))
        if len(complete) == len(radii) or whole.sum() > own.sum() / 2:
            radii = (*map(min, radii, complete), *radii[len(complete) :])
        rules.append(replace(rule, radii=radii))
    return _with_figures(model, rules=tuple(rules))


def _has_levels(model: Model, name: str) -> bool:
    """Return whether the column is a category, or a number that the equations read by its levels."""
    return model.column(name).kind == "category" or bool(listed_codes(model, name))


def _is_familiar(model: Model, name: str, trial: Trial) -> np.ndarray:
    """Return the mask of the entries whose cell in the column `name` is like those that their fold trained on.

    Such a cell is among the training rows' levels or, for a number, within their range. A missing cell is not.
    """
    cells = model.column(name).within_fences(trial.sample.rows.cells[:, model.place(name)])
    is_familiar, has_levels = ~np.isnan(cells), _has_levels(model, name)
    for fold in (run.fold for run in trial.runs):
        own, seen = cells[fold.test], cells[fold.train & ~np.isnan(cells)]
        is_within = (seen.min(initial=np.inf) <= own) & (own <= seen.max(initial=-np.inf))
        is_familiar[fold.test] = np.isin(own, seen) if has_levels else is_within
    return is_familiar[trial.row]


def _excess(model: Model, trial: Trial) -> np.ndarray:
    """Return the (L, m) widening that each entry's interval needs to hold its target, at each of the L `LEVELS`."""
    rows = trial.rows
    radii = np.array([model.radii(trial.rule, rows.offset, level) for level in LEVELS])
    squares = residuals(model.family, rows, trial.linear - rows.offset) ** 2 - radii**2
    return np.sqrt(squares.clip(min=0) / curvature(model.family, trial.linear))


def _widening(excess: np.ndarray, weight: np.ndarray, cluster: np.ndarray | None = None) -> tuple[float, ...]:
    """Return a widening for each of the L `LEVELS`: the conformal quantile of what the n rows need, `excess` (L, n).

    The result is empty if there are too few rows, or if a quantile is not finite.
    """
    if len(weight) < _LEAST_ROWS:
        return ()
    count = effective_sample_size((excess[1] > np.median(excess[1])) * 1.0, weight, cluster)
    levels = (_LEVELS * (1 + 1 / count)).clip(max=1)
    found = np.maximum.accumulate([quantile(each, level, weight) for each, level in zip(excess, levels, strict=True)])
    return tuple(found.clip(min=0).tolist()) if np.isfinite(found).all() else ()


class _HeldOut:
    """A sample of the covered held-out rows, on which the columns of a model are measured in turn."""

    def __init__(self, model: Model, inside: Trial) -> None:
        cells = len(model.profiles) * (len(model.columns) + len(model.predictors)) + 1
        count = min(max(_BUDGET // cells, _FEWEST_BLANKED), _MOST_BLANKED)
        self.trial = inside[np.argsort(inside.row, kind="stable")[:count]]
        self.model, self.rows = model, self.trial.rows
        self.linear = applied(model.rule_model, self.rows.cells, self.rows.predictors)[1]
        # What the rows still need, after the widening for the columns that have been measured and that they lack.
        self.excess = _excess(model, self.trial)

    def measured(self, profile: ColumnProfile) -> ColumnProfile:
        """Return the column's profile with its widenings: for a missing cell, a new level and a value out of range.

        If enough rows lack this column's cell by themselves, their widening is also subtracted from `self.excess`, in
        place, so that a column that is measured later is not charged for the same errors.
        """
        model, name, weight = self.model, profile.column, self.rows.weight
        column, place = model.column(name), model.place(name)
        cells, has_levels = column.within_fences(self.rows.cells[:, place]), _has_levels(model, name)
        # A level that a row's fold never saw had no part in the row's held-out prediction, so it can't be taken away.
        is_seen = _is_familiar(model, name, self.trial) | (not has_levels)
        missing, shift = self._with_cells(name, np.full(len(cells), np.nan), is_seen)
        if (lacks := np.isnan(cells) & model.readers[name][self.trial.rule]).sum() >= _ENOUGH_ROWS:
            missing = _widening(self.excess[:, lacks], weight[lacks])
            self.excess[:, lacks] -= np.array(missing or 0.0)[..., None]
        profile = replace(profile, missing=missing)
        if has_levels:
            unseen = np.full(len(cells), -1.0) if column.categorical else np.nextafter(cells, np.inf)
            # A few levels tell little of the next one, as a few rows do in Student's prediction interval.
            others = max(len(np.unique(cells[~np.isnan(cells)])) - 1, 1)
            factors = np.sqrt(1 + 2 / others) * stdtrit(others, (1 + _LEVELS) / 2) / ndtri((1 + _LEVELS) / 2)
            new = self._with_cells(name, unseen, is_seen)[0]
            profile = replace(profile, new=tuple((factors[: len(new)] * new).tolist()))
        return self._with_doubts(profile, cells, shift)

    def _with_cells(self, name: str, given: np.ndarray, moves: np.ndarray) -> tuple[tuple[float, ...], np.ndarray]:
        """Return the widening at each of `LEVELS` if the column `name` had the coded cells `given`, and (n,) shifts.

        A shift is how far those cells move the final model's linear predictor. It is added to the held-out prediction
        only on the rows in the mask `moves`.
        """
        model, cells, design = self.model, self.rows.cells.copy(), self.rows.predictors.copy()
        cells[:, model.place(name)] = given
        for index, predictor in enumerate(model.predictors):
            if predictor.column == name:
                design[:, index] = predictor.values(model.column(name), given)
        rule, linear = applied(model.rule_model, cells, design)
        shift, counts = linear - self.linear, (rule >= 0) & model.readers[name][rule]
        moved = replace(self.trial, rule=rule, linear=self.trial.linear + shift * moves)[counts]
        return _widening(_excess(model, moved), moved.weight), shift

    def _with_doubts(self, profile: ColumnProfile, cells: np.ndarray, shift: np.ndarray) -> ColumnProfile:
        """Return a number's profile with its `slope`, and `doubts` from how the slope differs in each half of the rows.

        Both come from the partial residuals: the held-out residuals, plus what the column adds to the predictions.
        `cells` are the column's own, and `shift` is how far each prediction moves if that cell is missing.
        """
        linear, present = self.trial.linear - self.rows.offset, ~np.isnan(cells)
        if profile.ends is None or not present.any():
            return profile
        place = (cells - profile.ends[0]) / np.ptp(profile.ends)
        steps = working_rows(self.model.family, self.rows, linear)
        partial, middle = steps.target - linear - shift, np.median(place[present])
        parts = present, place <= middle, place >= middle
        (slope, _), *halves = (_line(place[part], partial[part], steps.weight[part]) for part in parts)
        lower, upper = (_GROWTH * float(np.hypot(own - slope, error)) for own, error in halves)
        return replace(profile, slope=slope, doubts=(lower, upper))


def _line(x: np.ndarray, z: np.ndarray, weight: np.ndarray) -> tuple[float, float]:
    """Return the slope of a weighted least-squares line and its robust standard error, or zeros if `x` is constant."""
    if not np.ptp(x):
        return 0.0, 0.0
    x, z = x - np.average(x, weights=weight), z - np.average(z, weights=weight)
    solver = weight * x / (weight @ x**2)
    return float(solver @ z), float(np.linalg.norm(solver * (z - (solver @ z) * x)))
