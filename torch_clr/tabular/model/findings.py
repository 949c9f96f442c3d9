"""What a fit records beside its held-out figures: stability, a certified tolerance, and who the covered rows are."""

from dataclasses import dataclass
from typing import Literal

from torch_clr.logic.named import Disjunction
from torch_clr.logic.values import Value
from torch_clr.stored.pickles import stored_part
from torch_clr.tabular.model.measures import Measure

_TRUST = {
    "rule": "The rule is stable as written: resamples find the same columns, and nearly the same rows.",
    "rows": "The rows are stable, but not the wording: resamples cover much the same rows, but describe them with "
    "other columns.",
    "neither": "Neither the rule nor its rows are stable: resamples cover other rows, so this rule is one of many.",
}


def tolerance_text(within: float, relative: bool) -> str:
    return f"{100 * within:g}%" if relative else f"{within:,.12g}"


@stored_part
@dataclass(frozen=True)
class ThresholdRange:
    """A threshold of the rule, the `share` of resamples with such a bound, and where the middle 90% of them put it."""

    column: str
    operator: str
    value: Value
    share: float
    low: Value | None
    high: Value | None


@stored_part
@dataclass(frozen=True)
class Stability:
    """What the search finds on resamples of the table.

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
    """One rule that was tested: its `mu`, and on the kept-back rows its coverage and its share within the tolerance."""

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
        The share of the kept-back covered rows that it predicts so closely.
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
    """A column on the covered rows and on the rest: its median, or if `level` is given, the share with that level."""

    column: str
    level: Value | None
    covered: Value
    rest: Value
