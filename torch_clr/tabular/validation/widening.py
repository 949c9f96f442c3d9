"""Calibrate the prediction intervals on held-out rows: for their rule and exposure, and for what a new row may lack.

A widening is measured by taking something away. A column is blanked, or its levels are made new. The change in the
final model's prediction is added to each row's held-out prediction, and the widening is what the intervals then need in
order to hold. Where enough held-out rows lack the same thing by themselves, those rows are used as they are.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtri, stdtrit

from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.profiles import LEVELS, ColumnProfile, listed_codes
from torch_clr.tabular.model.residuals import curvature, quantile, residuals, working_rows
from torch_clr.tabular.model.rules import applied
from torch_clr.tabular.validation.estimates import bands_of, conformal_quantiles, effective_sample_size, error_estimate
from torch_clr.tabular.validation.folding import Run, Sample, Trial, rises_with, trial_of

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
        profiles.append(
            ColumnProfile(column.name, mean, float(np.average((values - mean) ** 2, weights=weight) ** 0.5), ends)
        )
    return replace(model, profiles=tuple(profiles))


def with_intervals(model: Model, sample: Sample, runs: Sequence[Run]) -> Model:
    """Return the model with its prediction intervals calibrated on the folds' `runs`.

    The model must already have figures and profiles. A classifier is returned as it is.
    """
    assert model.figures is not None
    if not model.has_intervals:
        return model
    inside = _covered_rows(sample, runs)
    if sample.rows.exposure is not None and len(inside.row):
        model = replace(model, figures=replace(model.figures, exposure_scale=_exposure_scale(inside)))
    model = _with_radii(model, sample, runs, inside)
    if sample.rows.exposure is not None and len(inside.row) >= 2 * _ROWS_A_BAND:
        model = _with_exposure_levels(model, inside)
    held_out = _HeldOut(model, sample, runs, inside)
    return _with_later_rows(replace(model, profiles=tuple(map(held_out.measured, model.profiles))), sample, runs)


def with_new_units(model: Model, sample: Sample, name: str, runs: Sequence[Run]) -> Model:
    """Return the model with the error and the intervals of new units, from `runs` that held out whole units.

    The column with this `name` tells the units, which are the `sample`'s clusters. A model that doesn't list them
    can't tell a new unit from a known one, so it gives every row the interval of a new unit.
    """
    assert model.figures is not None
    inside = _covered_rows(sample, runs)
    if len(inside.row) < _LEAST_ROWS:
        return model
    error = error_estimate(inside.own, inside.weight, inside.cluster)
    model = replace(model, figures=replace(model.figures, units=name, new_unit_error=error))
    if not model.has_intervals:
        return model
    if not (name in model.readers and _has_levels(model, name)):
        return model if sample.split == "by time" else _with_radii(model, sample, runs, inside)
    new = _widening(_excess(model, sample.rows[inside.row], inside.rule, inside.linear), inside.weight, inside.cluster)
    profiles = (replace(each, new=new, missing=new) if each.column == name else each for each in model.profiles)
    return replace(model, profiles=tuple(profiles))


def with_later_dates(model: Model, sample: Sample, name: str, runs: Sequence[Run]) -> Model:
    """Return the model with its error and its intervals for dates later than the training rows'.

    The `runs` come from folds in time, along the column `name`. Too few held-out rows leave the model as it is.
    """
    assert model.figures is not None
    inside = _covered_rows(sample, runs)
    if len(inside.row) < _LEAST_ROWS:
        return model
    error = error_estimate(inside.own, inside.weight, inside.cluster)
    model = replace(model, figures=replace(model.figures, series=name, later_error=error))
    return _with_later_rows(model, sample, runs) if model.has_intervals else model


def _with_later_rows(model: Model, sample: Sample, runs: Sequence[Run]) -> Model:
    """Return the model with its intervals widened for later times, or unchanged if the sample has no time.

    This sets the upper of the `doubts` in the profile of each column that rises with the time. Each of the `runs`
    predicts all the rows after its own, which shows how the errors grow with the distance in time. If the radii come
    from random folds, any later time also counts as a new level.
    """
    is_series, at = model.figures is not None and model.figures.split == "at random", LEVELS.index(0.9)

    def measured(profile: ColumnProfile) -> ColumnProfile:
        cells, doubts, weights = sample.rows.cells[:, model.place(profile.column)], [], []
        if sample.time is None or profile.ends is None or not rises_with(cells, sample.time):
            return profile
        width = profile.ends[1] - profile.ends[0]
        if is_series:
            inside = _covered_rows(sample, runs)
            profile = replace(
                profile,
                new=_widening(_excess(model, sample.rows[inside.row], inside.rule, inside.linear), inside.weight),
            )
        for run in runs:
            widths = (cells - cells[run.fold.train].max()) / width
            rows = sample.rows[later := (widths > 0) & (run.rule >= 0)]
            excess = _excess(model, rows, run.rule[later], run.linear[later] + rows.offset)
            doubts.extend(
                (excess[at] - (profile.new[at] if is_series and profile.new else 0)).clip(min=0)
                / widths[later]
                / ndtri(0.95)
            )
            weights.extend(rows.weight * widths[later])
        if not doubts:
            return profile
        return replace(profile, doubts=(profile.doubts[0], quantile(np.array(doubts), 0.9, np.array(weights))))

    return replace(model, profiles=tuple(map(measured, model.profiles)))


def _covered_rows(sample: Sample, runs: Sequence[Run]) -> Trial:
    """Return the held-out predictions of the `runs`, on the rows that a rule covers."""
    trial = trial_of(sample, runs)
    return trial[trial.covered]


def _exposure_scale(inside: Trial) -> tuple[float, float]:
    """Return the mean exposure of the covered rows, and the power of the exposure by which their residuals grow.

    The power is the one that gives the quantiles of the absolute residuals the least pinball loss.
    """
    usual, sizes = float(np.average(inside.exposure, weights=inside.weight)), np.abs(inside.own)

    def loss(power: float) -> float:
        scale = (inside.exposure / usual) ** power
        gaps = (sizes - scale * quantile(sizes / scale, level, inside.weight) for level in LEVELS[1:4])
        return sum(
            inside.weight @ np.maximum(level * gap, (level - 1) * gap)
            for level, gap in zip(LEVELS[1:4], gaps, strict=True)
        )

    return usual, float(min(sorted(_POWERS, key=abs), key=loss).round(2))


def _with_exposure_levels(model: Model, inside: Trial) -> Model:
    """Return the model with `Figures.exposure_levels`, measured on the covered held-out rows `inside`.

    They adjust the intervals' level in each band of exposures, where a power of the exposure fits badly.
    """
    figures, ranks, points = model.figures, np.zeros(len(inside.row)), []
    assert figures is not None
    for index, rule in enumerate(figures.rules):
        own = inside[inside.rule == index]
        ranks[inside.rule == index] = (
            np.searchsorted(rule.radii, np.abs(own.own) / figures.scale_at(own.exposure)) + 1
        ) / 100
    band = bands_of(inside.exposure, inside.weight, min(len(ranks) // _ROWS_A_BAND, _MOST_BANDS))
    for mask in (band == each for each in np.unique(band)):
        centre = float(np.average(np.log(inside.exposure[mask]), weights=inside.weight[mask]))
        points.append(
            (centre, *(min(quantile(ranks[mask], level, inside.weight[mask]), LEVELS[-1]) for level in LEVELS))
        )
    return replace(model, figures=replace(figures, exposure_levels=tuple(points)))


def _with_radii(model: Model, sample: Sample, runs: Sequence[Run], inside: Trial) -> Model:
    """Return the model with each rule's conformal quantiles, from the covered held-out rows `inside`.

    A row with a missing cell, a new level or a value out of range gets a widening. So if enough other rows remain, such
    rows do not raise the quantiles.
    """
    figures, rules = model.figures, []
    assert figures is not None
    sizes = inside.own / figures.scale_at(inside.exposure)
    is_complete = np.ones(len(sizes), bool)
    for profile in model.profiles:
        is_complete &= _is_familiar(model, profile.column, sample, runs)[inside.row]
    # A few periods can't vouch for any quantile, so there each row counts.
    cluster = inside.row if sample.has_few_periods else inside.cluster
    for index, rule in enumerate(figures.rules):
        own = inside.rule == index
        radii, complete = (
            conformal_quantiles(sizes[each], inside.weight[each], cluster[each]) for each in (own, own & is_complete)
        )
        if len(complete) == len(radii) or (own & is_complete).sum() > own.sum() / 2:
            radii = (*map(min, radii, complete), *radii[len(complete) :])
        rules.append(replace(rule, radii=radii))
    return replace(model, figures=replace(figures, rules=tuple(rules)))


def _has_levels(model: Model, name: str) -> bool:
    """Return whether the column is a category, or a number that the equations read by its levels."""
    return model.column(name).kind == "category" or bool(listed_codes(model, name))


def _is_familiar(model: Model, name: str, sample: Sample, runs: Sequence[Run]) -> np.ndarray:
    """Return the (n,) mask of the rows whose cell in the column `name` is like those that their fold trained on.

    Such a cell is among the training rows' levels or, for a number, within their range. A missing cell is not.
    """
    cells = model.column(name).within_fences(sample.rows.cells[:, model.place(name)])
    is_familiar, has_levels = ~np.isnan(cells), _has_levels(model, name)
    for fold in (run.fold for run in runs):
        own, seen = cells[fold.test], cells[fold.train & ~np.isnan(cells)]
        is_within = (seen.min(initial=np.inf) <= own) & (own <= seen.max(initial=-np.inf))
        is_familiar[fold.test] = np.isin(own, seen) if has_levels else is_within
    return is_familiar


def _excess(model: Model, rows: CodedRows, rule: np.ndarray, value: np.ndarray) -> np.ndarray:
    """Return the (L, n) widening that each row needs for its interval to hold its target, at each of the L `LEVELS`.

    `rule` is the index of each row's rule, and `value` its prediction on the link's scale, with the exposure.
    """
    radii = np.array([model.radii(rule, rows.offset, level) for level in LEVELS])
    squares = residuals(model.family, rows, value - rows.offset) ** 2 - radii**2
    return np.sqrt(squares.clip(min=0) / curvature(model.family, value))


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

    def __init__(self, model: Model, sample: Sample, runs: Sequence[Run], inside: Trial) -> None:
        cells = len(model.profiles) * (len(model.columns) + len(model.predictors)) + 1
        count = min(max(_BUDGET // cells, _FEWEST_BLANKED), _MOST_BLANKED)
        self.model, self.sample, self.runs = model, sample, runs
        self.trial = inside[np.argsort(inside.row, kind="stable")[:count]]
        self.rows = sample.rows[self.trial.row]
        self.rule, self.linear = applied(model.rule_model, self.rows.cells, self.rows.predictors)
        # What the rows still need, after the widening for the columns that have been measured and that they lack.
        self.excess = _excess(model, self.rows, self.trial.rule, self.trial.linear)

    def measured(self, profile: ColumnProfile) -> ColumnProfile:
        """Return the column's profile with its widenings: for a missing cell, a new level and a value out of range.

        If enough rows lack this column's cell by themselves, their widening is also subtracted from `self.excess`, in
        place, so that a column that is measured later is not charged for the same errors.
        """
        model, name, weight = self.model, profile.column, self.rows.weight
        column, place = model.column(name), model.place(name)
        cells, has_levels = column.within_fences(self.rows.cells[:, place]), _has_levels(model, name)
        # A level that a row's fold never saw had no part in the row's held-out prediction, so it can't be taken away.
        is_seen = _is_familiar(model, name, self.sample, self.runs)[self.trial.row] | (not has_levels)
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
            profile = replace(
                profile, new=tuple(each * factor for each, factor in zip(new, factors.tolist(), strict=False))
            )
        return profile if profile.ends is None else self._with_doubts(profile, cells, shift)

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
        excess = _excess(model, self.rows[counts], rule[counts], (self.trial.linear + shift * moves)[counts])
        return _widening(excess, self.rows.weight[counts]), shift

    def _with_doubts(self, profile: ColumnProfile, cells: np.ndarray, shift: np.ndarray) -> ColumnProfile:
        """Return the profile with its `slope`, and with `doubts` from how the slope differs in each half of the rows.

        Both come from the partial residuals: the held-out residuals, plus what the column adds to the predictions.
        `cells` are the column's own, and `shift` is how far each prediction moves if that cell is missing.
        """
        assert profile.ends is not None
        low, high = profile.ends
        steps = working_rows(self.model.family, self.rows, self.trial.linear - self.rows.offset)
        partial, place = steps.target - (self.trial.linear - self.rows.offset) - shift, (cells - low) / (high - low)
        if not (present := ~np.isnan(place)).any():
            return profile
        slope, middle = _line(place[present], partial[present], steps.weight[present])[0], np.median(place[present])
        doubts = []
        for half in (place <= middle, place >= middle):
            own, error = _line(place[half], partial[half], steps.weight[half])
            doubts.append(_GROWTH * float(np.hypot(own - slope, error)))
        return replace(profile, slope=slope, doubts=(doubts[0], doubts[1]))


def _line(x: np.ndarray, z: np.ndarray, weight: np.ndarray) -> tuple[float, float]:
    """Return the slope of a weighted least-squares line and its robust standard error, or zeros if `x` is constant."""
    if not np.ptp(x):
        return 0.0, 0.0
    x, z = x - np.average(x, weights=weight), z - np.average(z, weights=weight)
    solver = weight * x / (weight @ x**2)
    return float(solver @ z), float(np.linalg.norm(solver * (z - (solver @ z) * x)))
