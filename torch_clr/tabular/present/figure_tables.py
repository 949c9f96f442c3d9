"""The tables of each rule's figures and coefficients, which a model's description shows."""

import math
from dataclasses import dataclass, replace

import numpy as np

from torch_clr.rules.named import value_text
from torch_clr.tabular.coding.labels import number_text
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Coefficient, Figures, NewRowFigures, RuleFigures, tolerance_text
from torch_clr.tabular.model.rules import Rule, Totals
from torch_clr.tabular.present import wording
from torch_clr.tabular.present.document import TextTable
from torch_clr.tabular.present.wording import error_text, mean_text, share_with_range


@dataclass(frozen=True)
class ModelPart:
    """The rows of one rule or, with the `index` -1, the rows that no rule covers.

    `fit` is the equation that predicts them, and `share` is their share of the training weight.
    """

    index: int
    name: str
    fit: Rule
    share: float
    totals: Totals | None
    held_out: RuleFigures | None

    @property
    def means(self) -> tuple[float, float]:
        """The observed and the predicted mean, on the held-out rows if there are any. Both are NaN if unknown."""
        if (figures := self.held_out) is not None and figures.observed is not None and figures.predicted is not None:
            return figures.observed.value, figures.predicted
        if figures is None and self.totals is not None:
            return self.totals.observed_rate, self.totals.predicted_rate
        return math.nan, math.nan

    @property
    def is_biased(self) -> bool:
        """Whether the 95% interval of the mean prediction error excludes zero. It is False for a constant target."""
        if (figures := self.held_out) is None or figures.bias is None or figures.observed is None:
            return False
        varies = figures.observed.low < figures.observed.value < figures.observed.high
        return varies and figures.bias.low * figures.bias.high > 0


def parts_of(model: Model, figures: Figures | None) -> list[ModelPart]:
    """Return a part for each rule, and one for the uncovered rows if there are any."""
    parts = [
        ModelPart(
            at, wording.part_name(model, at), rule, rule.coverage, rule.totals, figures.rules[at] if figures else None
        )
        for at, rule in enumerate(model.rules)
    ]
    totals = model.rest.totals if model.rest else model.uncovered
    if (figures.rest if figures else totals) is not None:
        share = max(1 - sum(part.share for part in parts), 0)
        parts.append(
            ModelPart(
                -1, wording.part_name(model, -1), model.fallback, share, totals, figures.rest if figures else None
            )
        )
    return parts


def part_table(model: Model, figures: Figures | None) -> TextTable:
    """Return a table with each part's share, means and error: held out if there are `figures`, or else in training."""
    noun, has_intervals = wording.mean_noun(model), model.figures is not None and not model.family.has_events
    header = ["", "Rows", f"Observed {noun}", "Predicted", *["Bias"] * bool(figures), wording.error_noun(model).title()]
    parts, rows = parts_of(model, figures), []
    for part in parts:
        held_out, is_measured = part.held_out, part.index >= 0 or model.rest is not None
        row = [part.name, f"{held_out.coverage.value if held_out else part.share:.1%}"]
        row += [mean_text(model, mean) for mean in part.means]
        if held_out is None:
            row.append(error_text(model, part.fit.error) if is_measured else "")
        else:
            row += [_bias_text(model, held_out) + " *" * part.is_biased, error_text(model, held_out.error.value)]
        rows.append(row + [wording.interval_text(model, part.index) if part.index >= 0 else ""] * has_intervals)
    header += [f"{wording.LEVEL:.0%} prediction interval"] * has_intervals
    return TextTable(header, rows, parts=[part.index for part in parts])


def class_table(model: Model, figures: Figures | None) -> TextTable:
    """Return a table with a column for each segment: its share of the rows, its error, and its training classes."""
    parts = parts_of(model, figures)
    shares = [part.held_out.coverage.value if part.held_out else part.share for part in parts]
    errors = [part.held_out.error.value if part.held_out else part.fit.error for part in parts]
    rows = [["rows", *(f"{each:.1%}" for each in shares)], ["deviance", *(error_text(model, each) for each in errors)]]
    for place, label in enumerate(model.classes or ()):
        rates = (mean_text(model, rule.class_totals[place].observed_rate) for rule in model.rules)
        rows.append([f"{value_text(label)} in training", *rates])
    return TextTable(["", *(wording.sentence_case(part.name) for part in parts)], rows)


def new_row_shares(model: Model, figures: Figures, unusual_label: str) -> list[tuple[str, str]]:
    """Return (label, text) pairs of an evaluation's shares, such as that of the rows within their intervals.

    `unusual_label` labels the share of unusual rows. Figures that are not of new rows give an empty list.
    """
    if not isinstance(figures, NewRowFigures):
        return []
    shares = {f"held by the {figures.level:.0%} prediction intervals": figures.intervals_held}
    if figures.within is not None:
        tolerance = tolerance_text(figures.within, model.family.has_relative_errors)
        shares[f"predicted to within {tolerance}"] = figures.share_within
    shares[unusual_label] = figures.unusual
    return [(label, share_with_range(share)) for label, share in shares.items() if share is not None]


def coefficient_table(model: Model, figures: Figures, index: int, limit: int | None) -> TextTable:
    """Return a table of the refitted coefficients of the rule at `index`, beside those of the other rows.

    The slopes come by rising p-value, and the intercept last. A coefficient that the rule's rows can't determine is
    left out. `limit` is the number of rows that are shown at first.
    """
    header = ["Predictor", "Its rows" if model.covers_all else "Rule's rows", "Std. error"]
    header += ["Other rows", "Std. error", "p, same in both"]
    intercept, *slopes = _shown_coefficients(model, figures, index)
    ordered, rows = [*sorted(slopes, key=lambda each: np.nan_to_num(each.p_value, nan=2)), intercept], []
    for each in (each for each in ordered if not math.isnan(each.value)):
        numbers = each.value, each.standard_error, each.elsewhere, each.elsewhere_standard_error
        p_value = "<0.001" if each.p_value < 0.001 else f"{each.p_value:.3f}" if each.p_value >= 0 else "unknown"
        rows.append([each.name, *map(number_text, numbers), p_value + " *" * each.differs])
    width = len(header) if _has_other_rows(figures) else 3
    return TextTable(header[:width], [row[:width] for row in rows], limit)


def difference_table(model: Model, rule: Rule, limit: int | None) -> TextTable:
    """Return a table of a rule's slopes beside the global fit's, with the largest standardised gap first.

    The gaps are not tested, and equal slopes are left out. `limit` is the number of rows that are shown at first.
    """
    spreads = np.array([predictor.spread for predictor in model.predictors])
    gaps = np.abs(np.subtract(rule.coef, model.global_fit.coef)) * spreads
    rows = [
        [
            model.label(model.predictors[place]),
            *(_slope_text(fit.coef[place]) for fit in (rule, model.global_fit)),
        ]
        for place in np.argsort(-gaps, kind="stable")[: np.count_nonzero(gaps)]
    ]
    return TextTable(["Predictor", "Rule", "Global fit"], rows, limit)


def _slope_text(slope: float) -> str:
    return number_text(slope) if slope else "unused"


def differing_text(model: Model, figures: Figures, index: int) -> str:
    """Return a sentence on how many of a rule's slopes differ significantly from the other rows'.

    The text is empty if there are no other rows. Intercepts are compared only if there is no slope, since their gap
    depends on where each predictor has its 0.
    """
    if not _has_other_rows(figures):
        return ""
    coefficients = _shown_coefficients(model, figures, index)
    judged, kind = (coefficients[1:], "slope") if coefficients[1:] else (coefficients, "mean")
    count, untested = sum(each.differs for each in judged), sum(math.isnan(each.p_value) for each in judged)
    cause = "one side has too few rows, or there a predictor is constant or decided by the others"
    if untested == len(judged):
        return f"No {kind} could be compared with the other rows': {cause}."
    if kind == "mean":
        return f"The mean {'(*) differs' if count else 'does not clearly differ'} from the other rows', at 5%."
    found = {0: "No slope clearly differs", 1: "One slope (*) differs"}.get(count, f"{count} slopes (*) differ")
    jackknife = "" if figures.split == "at random" else f" and a jackknife {figures.split}"
    text = f"{found} from the other rows', at 5% after Holm's correction{jackknife}."
    return text + f" {untested} could not be compared: {cause}." * bool(untested)


def _shown_coefficients(model: Model, figures: Figures, index: int) -> list[Coefficient]:
    """Return a rule's refitted coefficients, the intercept first, without the trends beyond the training range."""
    trends = {each.label for each in model.predictors if each.transform == "beyond"}
    labels = {each.label: model.label(each) for each in model.predictors}
    coefficients = figures.rules[index].coefficients
    return [replace(each, name=labels.get(each.name, each.name)) for each in coefficients if each.name not in trends]


def _has_other_rows(figures: Figures) -> bool:
    return len(figures.rules) > 1 or figures.coverage.value < 1


def _bias_text(model: Model, figures: RuleFigures) -> str:
    """Return the mean prediction error with its sign, and with no more decimals than the error or the mean has."""
    if (bias := figures.bias) is None or figures.observed is None:
        return "unknown"
    size = max(abs(bias.value), min(abs(figures.observed.value), figures.error.value))
    value = round(bias.value, 3 - math.floor(math.log10(size))) if 0 < size < math.inf else bias.value
    return mean_text(model, value, signed=True)
