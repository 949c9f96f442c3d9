"""The tables of text that the summary and the report share."""

import math
from dataclasses import dataclass, replace

import numpy as np

from torch_clr.tabular.coding.labels import number_text
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Coefficient, Estimate, Figures, NewRowFigures, RuleFigures, tolerance_text
from torch_clr.tabular.model.rules import Rule, Totals
from torch_clr.tabular.present import wording
from torch_clr.tabular.present.wording import error_text, mean_text, share_with_range

Table = tuple[list[str], list[list[str]]]
HOW_TO_TEST = "keep rows back with confirm (--confirm)"
_CLEARLY_LOWER = 0.99


@dataclass(frozen=True)
class Part:
    """The rows of one rule or, with the `index` -1, those that no rule covers. `fit` predicts them."""

    index: int
    name: str
    fit: Rule
    share: float
    totals: Totals | None
    held_out: RuleFigures | None

    @property
    def means(self) -> tuple[float, float]:
        """The observed and the predicted mean, on the held-out rows if there are any. A model may have neither."""
        if (figures := self.held_out) is not None and figures.observed is not None and figures.predicted is not None:
            return figures.observed.value, figures.predicted
        if figures is None and self.totals is not None:
            return self.totals.observed_rate, self.totals.predicted_rate
        return math.nan, math.nan

    @property
    def is_biased(self) -> bool:
        """Whether the 95% interval of the bias leaves out zero. A target that never varies gives no such interval."""
        if (figures := self.held_out) is None or figures.bias is None or figures.observed is None:
            return False
        varies = figures.observed.low < figures.observed.value < figures.observed.high
        return varies and figures.bias.low * figures.bias.high > 0


def parts_of(model: Model, figures: Figures | None) -> list[Part]:
    parts = [
        Part(at, wording.part_name(model, at), rule, rule.coverage, rule.totals, figures.rules[at] if figures else None)
        for at, rule in enumerate(model.rules)
    ]
    totals = model.rest.totals if model.rest else model.uncovered
    if (figures.rest if figures else totals) is not None:
        share = max(1 - sum(part.share for part in parts), 0)
        parts.append(Part(-1, "other rows", model.fallback, share, totals, figures.rest if figures else None))
    return parts


def has_part_table(model: Model) -> bool:
    """One rule for a plain number needs none."""
    return model.covers_all or not model.family.is_quadratic


def part_table(model: Model, figures: Figures | None) -> Table:
    """A line for each part, from the figures or else from the training rows."""
    noun, has_intervals = wording.mean_noun(model), model.figures is not None and not model.family.has_events
    header = ["", "Rows", f"Observed {noun}", "Predicted", *["Bias"] * bool(figures), wording.error_noun(model).title()]
    rows = []
    for part in parts_of(model, figures):
        held_out, is_measured = part.held_out, part.index >= 0 or model.rest is not None
        row = [part.name, f"{held_out.coverage.value if held_out else part.share:.1%}"]
        row += [mean_text(model, mean) for mean in part.means]
        if held_out is None:
            row.append(error_text(model, part.fit.error) if is_measured else "")
        else:
            row += [_bias_text(model, held_out) + " *" * part.is_biased, error_text(model, held_out.error.value)]
        rows.append(row + [wording.interval_text(model, part.index) if part.index >= 0 else ""] * has_intervals)
    return header + [f"{wording.LEVEL:.0%} prediction interval"] * has_intervals, rows


def training_errors(model: Model) -> list[tuple[str, str]]:
    """The labelled figures of a model that was not tested."""
    if model.covers_all:
        errors = {"of this model": math.sqrt(sum(rule.coverage * rule.error**2 for rule in model.rules if rule.rows))}
        errors |= {"of one equation for all rows": model.global_fit.error} if len(model.rules) > 1 else {}
    else:
        errors = {f"of {wording.part_name(model, at)} on its rows": rule.error for at, rule in enumerate(model.rules)}
        errors |= {"on the uncovered rows": model.rest.error} if model.rest else {}
        errors["of the global fit on all rows"] = model.global_fit.error
    lines = [("coverage", f"{sum(rule.coverage for rule in model.rules):.1%}")] * (not model.covers_all)
    return lines + [(f"{wording.error_noun(model)} {label}", error_text(model, each)) for label, each in errors.items()]


def rivals_of(model: Model, figures: Figures) -> list[tuple[str, Estimate, float | None]]:
    """A model of every row and the models that it is compared with: each one's name, error and AUC."""
    rivals = [("this model", figures.error, figures.auc)]
    if len(model.rules) > 1 or not math.isclose(figures.error.value, figures.global_error_all.value):
        rivals.append(("one equation", figures.global_error_all, figures.global_auc))
    # The ridge regression is listed only where it bears on the verdict.
    ridge, least = figures.plain_error, min(figures.error.value, figures.global_error.value)
    if ridge is not None and (ridge.value < _CLEARLY_LOWER * least or figures.reason == "plain"):
        rivals.append(("ridge regression", ridge, None))
    if figures.boosted_error is not None:
        rivals.append(("gradient boosting", figures.boosted_error, figures.boosted_auc))
    return rivals


def rule_errors(model: Model, figures: Figures) -> list[tuple[str, str]]:
    """The labelled figures of rules that cover a share of the rows."""
    noun, rest = wording.error_noun(model), figures.rest
    errors = {
        "on the covered rows": figures.error,
        "of the global fit on those rows": figures.global_error,
        "of the best single equation on those rows": figures.plain_error,
        "of a constant on those rows": figures.constant_error,
        f"on the uncovered rows ({'own equation' if model.rest else 'global fit'})": rest and rest.error,
        "on all rows, covered or not": rest and figures.error_all,
        "of the global fit on all rows": figures.global_error_all,
    }
    lines = [("coverage", share_with_range(figures.coverage))]
    lines += [(f"{noun} {label}", wording.error_with_range(model, each)) for label, each in errors.items() if each]
    if figures.auc is not None:
        own, overall = auc_text(figures.auc), auc_text(figures.global_auc)
        lines.append(("AUC on all rows", f"{own}, and the global fit's {overall}"))
    return lines


def auc_text(auc: float | None) -> str:
    return "" if auc is None else f"{auc:.3f}" if auc >= 0 else "unknown"


def checks_of(model: Model, figures: Figures) -> list[tuple[str, str]]:
    """The shares that only new rows can tell."""
    if not isinstance(figures, NewRowFigures):
        return []
    shares = {f"held by the {figures.level:.0%} prediction intervals": figures.intervals_held}
    if figures.within is not None:
        tolerance = tolerance_text(figures.within, model.family.has_relative_errors)
        shares[f"predicted to within {tolerance}"] = figures.share_within
    shares["unusual (unlike the training rows)" if model.covers_all else "unusual, among the covered rows"] = (
        figures.unusual
    )
    return [(label, share_with_range(share)) for label, share in shares.items() if share is not None]


def coefficient_table(model: Model, figures: Figures, index: int) -> Table:
    """With the slopes that differ most surely from the other rows' first, and the intercept last."""
    header = ["Predictor", "Its rows" if model.covers_all else "Rule's rows", "Std. error"]
    header += ["Other rows", "Std. error", "p, same in both"]
    intercept, *slopes = _shown_coefficients(model, figures, index)
    rows = []
    for each in [*sorted(slopes, key=lambda each: np.nan_to_num(each.p_value, nan=2)), intercept]:
        numbers = each.value, each.standard_error, each.elsewhere, each.elsewhere_standard_error
        p_value = "<0.001" if each.p_value < 0.001 else f"{each.p_value:.3f}" if each.p_value >= 0 else "unknown"
        rows.append([each.name, *map(number_text, numbers), p_value + " *" * each.differs])
    width = len(header) if _has_other_rows(figures) else 3
    return header[:width], [row[:width] for row in rows]


def difference_table(model: Model, rule: Rule) -> Table:
    """The rule's slopes beside the global fit's, those that change a prediction most first. They are untested."""
    spreads = np.array([predictor.spread for predictor in model.predictors])
    gaps = np.abs(np.subtract(rule.coef, model.global_fit.coef)) * spreads
    rows = [
        [
            model.label(model.predictors[place]),
            *(slope_text(fit.coef[place]) for fit in (rule, model.global_fit)),
        ]
        for place in np.argsort(-gaps, kind="stable")[: np.count_nonzero(gaps)]
    ]
    return ["Predictor", "Rule", "Global fit"], rows


def slope_text(slope: float) -> str:
    return number_text(slope) if slope else "unused"


def method_text(model: Model) -> str:
    """How the coefficients that have standard errors were fitted."""
    return "Least squares" if model.family.is_quadratic else "Maximum likelihood"


def differing_text(model: Model, figures: Figures, index: int) -> str:
    """The claim is about the slopes, if there are any: an intercept's gap depends on where each predictor has its 0."""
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
    """It has no more decimals than the error or the mean."""
    if (bias := figures.bias) is None or figures.observed is None:
        return "unknown"
    size = max(abs(bias.value), min(abs(figures.observed.value), figures.error.value))
    value = round(bias.value, 3 - math.floor(math.log10(size))) if 0 < size < math.inf else bias.value
    return mean_text(model, value, signed=True)
