"""The records of a model's held-out figures, its stability and its certified tolerance.

Every error is the root of a mean deviance. For a plain number that is the root mean squared error, in the target's
units, and in the lognormal family it is that of the natural logarithm.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from torch_clr.rules.columns import Value
from torch_clr.rules.named import Disjunction
from torch_clr.stored.pickles import public, stored_part
from torch_clr.stored.plain_data import Measure

Verdict = Literal["beats_global", "quieter", "nothing"]
Reason = Literal["constant", "plain", "few_large_errors", "unproven", "slopes", "too_few_rows"]
FiguresSource = Literal["folds", "confirm", "new"]
# A point of a plot is the mean of at least this many rows, so that it gives no single row away.
LEAST_GROUP_ROWS = 10

# The words for a reason or, if there is none, for the verdict. Some differ if one equation is visibly better.
_OF_A_RULE: dict[str, str] = {
    "beats_global": "The rule beats the global fit (one equation for all rows): its rows follow an equation of their "
    "own.",
    "quieter": "The rule's rows are merely less noisy: easier to predict than the rest, with no sign of a different "
    "equation.",
    "nothing": "Nothing was found: on new rows the rule is not clearly better than one equation for all rows.",
    "constant": "A constant does as well: on the rule's rows, its slopes predict no better than their mean.",
    "plain": "The rule is closer than the global fit, but one equation for all rows does as well, once it may use "
    "every column and resists outliers.",
    "few_large_errors": "The rule is closer on most of its rows, but a few large errors cancel the gain.",
    "unproven": "The rule's error is lower than that of one equation for all rows, but chance, or the noise that the "
    "other rows put into that equation, could explain it.",
    "slopes": "Some coefficients differ from the other rows', but the rule is not clearly closer than one equation for "
    "all rows.",
    "too_few_rows": "No finding either way: too few held-out rows, groups or periods are covered to judge the rule.",
    "nothing, worse": "Nothing was found: on the rule's own held-out rows, one equation for all rows does better.",
    "plain, worse": "The rule is closer than the global fit, but one equation for all rows does better, once it may "
    "use every column and resists outliers.",
    "slopes, worse": "Some coefficients differ from the other rows', but one equation for all rows does better.",
}
_OF_SEGMENTS: dict[str, str] = {
    "beats_global": "The segments beat one equation for all rows.",
    "nothing": "One equation for all rows does about as well: the segments are not clearly better.",
    "plain": "The segments are closer than one equation fitted in the same way, but a ridge regression on every column "
    "does as well.",
    "few_large_errors": "The segments are closer than one equation on most rows, but a few large errors cancel the "
    "gain.",
    "unproven": "The segments' error is lower than that of one equation for all rows, but chance could explain it.",
    "slopes": "Some slopes differ between the segments, but one equation for all rows predicts about as well.",
    "too_few_rows": "No finding either way: there are too few held-out rows, groups or periods to judge the model.",
    "nothing, worse": "One equation for all rows does better than the segments.",
    "plain, worse": "A ridge regression on every column does better than the segments.",
    "slopes, worse": "Some slopes differ between the segments, but one equation for all rows does better.",
}
# By whether the error has risen since training, and whether a refit helps.
_DRIFT = {
    (True, True): "The rows have drifted, so refit the model: its error has risen since training, and a refit on these "
    "rows does clearly better. ",
    (False, True): "It is time to refit the model: a refit on these rows does clearly better. ",
    (True, False): "These rows are harder to predict than the training rows were: the error has risen, and fitting "
    "them anew does not clearly lower it. ",
    (False, False): "",
}
_ONE_SEGMENT = "One equation is the right answer: no split of the rows was found that predicts better."
_ONE_SEGMENT_BY_CHANCE = "The fit kept one equation, but on parts of the table it found segments that predict better."
# A reader takes an error for lower if it is this share of the other.
_VISIBLE = 0.9
_TRUST = {
    "rule": "The rule is stable as written: resamples find the same columns, and nearly the same rows.",
    "rows": "The rows are stable, but not the wording: resamples cover much the same rows, but describe them with "
    "other columns.",
    "neither": "Neither the rule nor its rows are stable: resamples cover other rows, so this rule is one of many.",
}


@public("torch_clr.tabular")
@dataclass(frozen=True)
class Estimate:
    """A figure and its 95% confidence interval."""

    value: Measure
    low: Measure
    high: Measure


@stored_part
@dataclass(frozen=True)
class CurvePoint:
    """The held-out coverage and error of a search with this `mu`, and the global fit's error on the covered rows."""

    mu: float
    coverage: Estimate
    error: Estimate
    global_error: Estimate


@stored_part
@dataclass(frozen=True)
class CalibrationPoint:
    """The mean prediction and the mean target of rows with like predictions, for each unit of exposure.

    With several classes, they are the predicted and the observed share of the class `event`.
    """

    predicted: Measure
    observed: Estimate
    event: Value | None = None


@stored_part
@dataclass(frozen=True)
class Band:
    """The mean prediction and the mean target of the rows in one range, or at one level, of a column.

    `label` names that range or level, and `share` is the rows' share of the weight. With several classes, the means
    are the shares of the class `event`.
    """

    column: str
    label: str
    share: float
    predicted: Measure
    observed: Estimate
    event: Value | None = None


@stored_part
@dataclass(frozen=True)
class Distribution:
    """Where the training rows lie in one column.

    Attributes
    ----------
    cells : tuple of float or None
        The coded centres of a histogram's bins, or the codes of the commonest levels. None stands for a missing cell.
    shares : tuple of tuple of float
        For each rule, and last for the rows that none covers, its share of all the weight at each of the `cells`.
    """

    column: str
    cells: tuple[float | None, ...]
    shares: tuple[tuple[float, ...], ...]


@stored_part
@dataclass(frozen=True)
class Coefficient:
    """One coefficient of maximum likelihood, refitted on rows that had no part in choosing the rule.

    Attributes
    ----------
    value, standard_error, low, high : float
        On the rule's rows, with the 95% interval. They are NaN if those rows can't tell this effect from the others.
    elsewhere, elsewhere_standard_error : float
        On the other rows.
    p_value : float
        Of the two-sided test that the coefficient is the same on the rule's rows and on the other rows.
    differs : bool
        Whether that test rejects at 5%, after Holm's correction for the number of slopes. With groups or time, a
        jackknife of them must reject too. An intercept is marked only if there is no slope.
    """

    name: str
    value: Measure
    standard_error: Measure
    low: Measure
    high: Measure
    elsewhere: Measure
    elsewhere_standard_error: Measure
    p_value: Measure
    differs: bool


@stored_part
@dataclass(frozen=True)
class RuleFigures:
    """The held-out figures of one rule of the list.

    Attributes
    ----------
    term_errors : tuple of float
        The error on those of the rule's held-out rows on which each term holds. They are NaN if the search that chose
        the terms saw those rows.
    radii : tuple of float
        The conformal quantiles of the absolute residuals at 1%, 2% and so on, up to the highest level for which there
        are enough held-out rows. Each is half the width of a prediction interval.
    coefficients : tuple of Coefficient
        The intercept and then the slopes. Empty if the search saw the rows.
    observed, predicted, bias : Estimate, float, Estimate
        The mean target, the mean prediction, and the second less the first, each for a unit of exposure. A loaded
        model may lack them.
    """

    coverage: Estimate
    error: Estimate
    global_error: Estimate
    term_errors: tuple[Measure, ...]
    radii: tuple[float, ...]
    coefficients: tuple[Coefficient, ...] = ()
    observed: Estimate | None = None
    predicted: Measure | None = None
    bias: Estimate | None = None

    def radius(self, level: float) -> float:
        """Return half the width of the prediction interval, at `level` rounded up to a whole percent.

        The result is infinite if the rule had too few held-out rows for that level.
        """
        percent = max(math.ceil(level * 100 - 1e-9), 1)
        return self.radii[percent - 1] if percent <= len(self.radii) else math.inf


@public("torch_clr.tabular")
@dataclass(frozen=True)
class Figures:
    """Figures from rows that were each predicted by a search and a fit that had not seen them.

    Attributes
    ----------
    folds, rows : int
        The number of folds, which is 1 for rows that were kept back or are new, and of rows in all of them.
    verdict : {"beats_global", "quieter", "nothing"}
        The rules predict their rows better than one equation does; those rows are only less noisy; or neither.
    coverage, error : Estimate
        The share of the weight that any rule covers, and the error there.
    global_error, global_error_all : Estimate
        The error of the global fit, which is one equation for all rows, on those same rows and on all rows.
    rules : tuple of RuleFigures
    curve : tuple of CurvePoint
        By rising `mu`. Empty unless it was asked for.
    plain_error, constant_error : Estimate
        On the covered rows: the lower of the errors of the global fit and of a robust ridge regression on every
        column, and the error of one constant for each rule. In an evaluation of rows that have drifted, the
        first is the global fit's. A loaded model may lack them.
    reason : str, optional
        Why a rule that looks better than the global fit does not get "beats_global".
    source : {"folds", "confirm", "new"}
        Where the rows come from.
    split : str
        How the held-out rows were chosen, such as "at random", "by group" or "by time".
    rest : RuleFigures, optional
        The figures of the rows that no rule covers, under the equation that predicts them. None if there are none.
    error_all : Estimate
        The model's error on all rows, covered or not.
    boosted_error : Estimate, optional
        For a model of every row, the error of gradient boosting in the same folds.
    auc, global_auc, boosted_auc : float, optional
        For a yes/no target, the area under the ROC curve on all rows: of the model, the global fit and the boosting.
    calibration : tuple of CalibrationPoint
        All rows, in groups of rising prediction.
    by_column : tuple of Band
        All rows, in bands of the values of each of up to 24 columns.
    covers_all : bool
        Whether the rules are segments that share out all the rows.
    max_segments : int, optional
        The most segments that the fit could have kept. None in an evaluation.
    constant_error_all : Estimate, optional
        The error of one constant on all rows.
    units, new_unit_error : str, Estimate, optional
        The column that tells the units of a panel, and the counterpart of `error` for units that the fit has not seen.
        All the other figures are then for new rows of known units.
    series, later_error : str, Estimate, optional
        The column of dates along which the rows are a time series, and the counterpart of `error` for later dates.
        All the other figures are then for dates among the training rows'.
    exposure_scale : (float, float), optional
        The exposure for which the rules' `radii` hold, and the power of the exposure by which they grow.
    exposure_levels : tuple of tuple of float
        For each band of exposures, their mean logarithm, and then the levels of the `radii` that hold 50, 80, 90, 95
        and 99% of its rows.
    accuracy : Estimate, optional
        With several classes, the share of the rows whose most probable class is the right one.
    """

    folds: int
    rows: int
    verdict: Verdict
    coverage: Estimate
    error: Estimate
    global_error: Estimate
    global_error_all: Estimate
    rules: tuple[RuleFigures, ...]
    curve: tuple[CurvePoint, ...]
    plain_error: Estimate | None = None
    constant_error: Estimate | None = None
    reason: Reason | None = None
    source: FiguresSource = "folds"
    split: str = "at random"
    rest: RuleFigures | None = None
    error_all: Estimate | None = None
    boosted_error: Estimate | None = None
    auc: Measure | None = None
    global_auc: Measure | None = None
    boosted_auc: Measure | None = None
    calibration: tuple[CalibrationPoint, ...] = ()
    covers_all: bool = False
    max_segments: int | None = None
    constant_error_all: Estimate | None = None
    units: str | None = None
    new_unit_error: Estimate | None = None
    exposure_scale: tuple[float, float] | None = None
    exposure_levels: tuple[tuple[float, ...], ...] = ()
    by_column: tuple[Band, ...] = ()
    accuracy: Estimate | None = None
    series: str | None = None
    later_error: Estimate | None = None

    def scale_at(self, exposure: np.ndarray) -> np.ndarray:
        """Return the factor on the rules' `radii` at each of these exposures."""
        usual, power = self.exposure_scale or (1.0, 0.0)
        return (exposure / usual) ** power

    @property
    def statement(self) -> str:
        """The verdict and its reason, in words."""
        key = self.reason or self.verdict
        is_worse = self.plain_error and self.plain_error.value < _VISIBLE * self.error.value and key != "too_few_rows"
        if self.covers_all and len(self.rules) == 1 and key != "too_few_rows":
            text = _ONE_SEGMENT_BY_CHANCE if key == "beats_global" else _ONE_SEGMENT
            text = text if (self.max_segments or 1) > 1 else "The model is one equation for all rows."
            # The best single equation may be the global fit, whose error is lower if a fold split in vain.
            is_ridge_better = bool(is_worse) and self.plain_error != self.global_error
            return text + " A ridge regression on every column has a lower error, though." * is_ridge_better
        texts = _OF_A_RULE | _OF_SEGMENTS if self.covers_all else _OF_A_RULE
        text = texts[key]
        if is_worse:
            text = texts.get(f"{key}, worse", f"{text} One equation for all rows has a lower error there.")
        is_quieter = self.verdict == "quieter" and self.reason not in (None, "constant")
        return text + " The rule's rows are less noisy than the rest." * is_quieter

    @property
    def coefficients(self) -> tuple[Coefficient, ...]:
        """The refitted coefficients of the first rule."""
        return self.rules[0].coefficients


@stored_part
@dataclass(frozen=True)
class Period:
    """The error and the mean prediction less the mean target, on the covered rows from the time `first` to `last`."""

    first: Value
    last: Value
    rows: int
    error: Estimate
    bias: Estimate


@stored_part
@dataclass(frozen=True)
class ColumnShift:
    """How a column has moved since training, and the `size` of that move in standard deviations of its cells.

    The `measure` is its mean, the share of the level that was commonest in training, or the share of missing cells.
    """

    column: str
    measure: Literal["mean", "commonest", "missing"]
    before: float
    now: float
    size: float


@dataclass(frozen=True, kw_only=True)
class NewRowFigures(Figures):
    """The `Figures` of a model on new rows, with the shares that only such rows can tell.

    Attributes
    ----------
    level, intervals_held : float, Estimate
        The share of the covered rows that the prediction intervals at this level held. None if the model has none.
    within, share_within : float, Estimate
        The share of the covered rows that were predicted to within this tolerance. None without one.
    unusual : Estimate
        The share of the covered rows that are unusual.
    refit_error, refit_helps : Estimate, bool
        The error on the covered rows after a refit on these rows, by cross-validation, and whether it is clearly lower.
    error_at_training, has_worsened : Estimate, bool
        The model's own held-out error, and whether the error is clearly above it. If most of these rows have a new
        unit or a later date, it is the `new_unit_error` or the `later_error`. None if the model has no figures.
    periods : tuple of Period
        With `time`, the figures of up to 12 periods.
    shifts : tuple of ColumnShift
        The columns that have moved most since training, of those that the model reads.
    """

    level: float
    intervals_held: Estimate | None
    within: float | None
    share_within: Estimate | None
    unusual: Estimate
    refit_error: Estimate | None = None
    refit_helps: bool = False
    error_at_training: Estimate | None = None
    has_worsened: bool = False
    periods: tuple[Period, ...] = ()
    shifts: tuple[ColumnShift, ...] = ()

    @property
    def statement(self) -> str:
        """Whether the rows have drifted and then, unless the model is out of date, the verdict, in words."""
        if self.has_worsened and self.refit_helps:
            return _DRIFT[True, True].rstrip()
        if self.has_worsened and self.refit_error is None:
            return f"The error has risen since training, so it may help to refit the model. {super().statement}"
        return _DRIFT[self.has_worsened, self.refit_helps] + super().statement


@public("torch_clr.tabular")
@dataclass(frozen=True, eq=False)
class HeldOut:
    """The held-out predictions, each (N,) and in the target's units, in the order of the table's rows.

    Where a row is not `covered`, `predicted` is that of the equation for the other rows. `row` is each one's
    position among the rows of positive weight: folds by time and `confirm` don't hold out every row. With T
    classes, the predictions are (N, T) probabilities, and `actual` is a place in `classes_`.
    """

    actual: np.ndarray
    predicted: np.ndarray
    global_predicted: np.ndarray
    covered: np.ndarray
    weight: np.ndarray
    row: np.ndarray | None = None

    def __getitem__(self, rows: np.ndarray) -> "HeldOut":
        return HeldOut(**{name: values[rows] for name, values in vars(self).items() if values is not None})


def tolerance_text(within: float, relative: bool) -> str:
    """Return a tolerance as text, which is a percentage if it is `relative`."""
    return f"{100 * within:g}%" if relative else f"{within:,.12g}"


@stored_part
@dataclass(frozen=True)
class ThresholdRange:
    """A threshold of the rule, `column operator value`, and where the resamples put it.

    `share` is the share of the resamples whose condition bounds the column on the same side. The middle 90% of their
    thresholds lie from `low` to `high`, which are None if there is no such resample.
    """

    column: str
    operator: str
    value: Value
    share: float
    low: Value | None
    high: Value | None


@stored_part
@dataclass(frozen=True)
class Stability:
    """How far the rules that the search finds on bootstrap resamples agree with the final rule.

    Attributes
    ----------
    split : str
        What was drawn with replacement: rows "at random", or blocks of them "by group" or "by time".
    trust : {"rule", "rows", "neither"}
        `statement` puts it in words.
    overlap : float
        The mean Jaccard index between a resample's covered rows and those of the final rule.
    columns : dict
        For each column, the share of resamples whose condition uses it, the commonest first.
    thresholds : tuple of ThresholdRange
    usually, sometimes : float
        The share of the table's rows that at least 80% of the resamples cover, and that 20% to 80% do.
    conditions : tuple of Disjunction
        Each resample's condition. With several segments it is the OR of them all.
    """

    split: str
    trust: Literal["rule", "rows", "neither"]
    overlap: float
    columns: dict[str, float]
    thresholds: tuple[ThresholdRange, ...]
    usually: float
    sometimes: float
    conditions: tuple[Disjunction, ...]

    @property
    def statement(self) -> str:
        return _TRUST[self.trust]


@stored_part
@dataclass(frozen=True)
class PathPoint:
    """One rule that was tested for a tolerance: the `mu` of its search, and whether it was `certified`.

    `coverage` is the share of the kept-back rows that it covers, and `reached` the share of those that it predicts to
    within the tolerance.
    """

    mu: float
    coverage: float
    reached: Measure
    certified: bool


@stored_part
@dataclass(frozen=True)
class Certificate:
    """Whether the rule predicts `reliability` of new covered rows to `within` the tolerance, at this `confidence`.

    Attributes
    ----------
    relative : bool
        Whether the tolerance is a share of the actual value, as it is on the log scale.
    reached : float
        The share of the kept-back covered rows that the rule predicts so closely.
    lower_bound : float
        The least that this share is on new rows, allowing for the choice among the rules of the `path`.
    """

    within: float
    relative: bool
    reliability: float
    confidence: float
    certified: bool
    mu: float
    reached: Measure
    lower_bound: float
    path: tuple[PathPoint, ...]

    @property
    def statement(self) -> str:
        claim = (
            f"with {100 * self.confidence:g}% confidence, at least {100 * self.reliability:g}% of new covered rows are "
            f"predicted to within {tolerance_text(self.within, self.relative)}"
        )
        if self.certified:
            return f"Certified: {claim}. On the rows kept back, {self.reached:.1%} were."
        is_alone = len(self.path) == 1
        failed = "The rule does not qualify: it fails to show" if is_alone else "No rule qualifies: none shows"
        if not self.reached >= 0:
            return (
                f"{failed} that, {claim}. {'It covers' if is_alone else 'The best covers'} none of the rows kept back."
            )
        highest = max((point.reached for point in self.path if point.reached >= 0), default=self.reached)
        return (
            f"{failed} that, {claim}. {'It' if is_alone else 'The best'} reached {self.reached:.1%} on the rows kept "
            f"back, which only shows that at least {self.lower_bound:.1%} are."
            + f" Another reached {highest:.1%}, but on too few rows to show more."
            * (highest > self.reached)
        )


@stored_part
@dataclass(frozen=True)
class Contrast:
    """One column, or the target, compared between the `covered` rows and the `rest`.

    If `level` is None, those two are the medians. Otherwise they are the shares of the rows that have that level.
    """

    column: str
    level: Value | None
    covered: Value
    rest: Value
