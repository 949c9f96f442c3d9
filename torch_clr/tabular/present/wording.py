"""Figures and names as the phrases that the summary, the report and the plots share."""

import math
from dataclasses import astuple

import numpy as np

from torch_clr.rules.columns import Value
from torch_clr.rules.named import name_text, value_text
from torch_clr.tabular.effects import has_factors
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Estimate, Figures
from torch_clr.tabular.model.residuals import interval
from torch_clr.tabular.present.formatting import number_text

_MOST_PERCENT = 1_000_000
_LARGEST_LOG_FACTOR = 25.0
_TOO_FEW_ROWS = "unknown (too few rows)"
# The level of the prediction intervals that are printed.
LEVEL = 0.9


def outcome_text(model: Model, quoted: bool = False) -> str:
    """Return the name of what is predicted: the target, its event or its rate.

    If `quoted`, columns' names are quoted as in a condition.
    """
    name = name_text if quoted else str
    if model.classes is not None and not model.scores:
        return f"{name(model.target)} == {value_text(model.classes[1])}"
    return name(model.target) + ("" if model.exposure is None else f" / {name(model.exposure or 'exposure')}")


def target_text(model: Model) -> str:
    """Return the left side of the equations: the outcome under the family's link, such as "log(rent)"."""
    return model.family.link_text.format(outcome_text(model))


def part_name(model: Model, index: int) -> str:
    """Return what the text calls the rule with this index, such as "the rule", "rule 2" or "segment 2".

    The index -1 stands for the rows that no rule covers.
    """
    if index < 0:
        return "other rows"
    if model.covers_all:
        return f"segment {index + 1}" if len(model.rules) > 1 else "all rows"
    return "the rule" if len(model.rules) == 1 else f"rule {index + 1}"


def part_title(model: Model, index: int) -> str:
    """Return `part_name` with a capital letter."""
    return sentence_case(part_name(model, index))


def uncovered_share(model: Model) -> float:
    """Return the share of the training weight that no rule covers."""
    return max(1 - sum(rule.coverage for rule in model.rules), 0)


def effect_noun(model: Model) -> str:
    """Return the phrase for a column's effect, such as "effect on rent" or "factor on the odds of y == 1"."""
    if not has_factors(model):
        return f"effect on {target_text(model)}"
    return f"factor on {'the odds of ' * model.family.has_events}{outcome_text(model)}"


def effect_text(model: Model, effect: float) -> str:
    """Return an effect as a factor, such as "×1.25", if the link has factors, and otherwise with its sign."""
    if not has_factors(model):
        return number_text(effect, signed=True)
    return f"×{number_text(math.exp(effect))}" if abs(effect) < _LARGEST_LOG_FACTOR else f"×exp({effect:.3g})"


def sentence_case(text: str) -> str:
    return text[:1].upper() + text[1:]


def error_noun(model: Model) -> str:
    """Return "error" for a family that is fitted by least squares, and "deviance" for any other."""
    return "error" if model.family.is_quadratic else "deviance"


def error_definition(model: Model) -> str:
    """Return the sentence, without its full stop, that says how the model's errors are measured."""
    family = model.family
    if not family.is_quadratic:
        return f"The error is the {family.error_name}, and lower is better"
    if family.has_relative_errors:
        return "Errors are root mean squares on the log scale, shown as percentages"
    return "Errors are root mean squares" if has_no_link(model) else f"Errors are those of {target_text(model)}"


def shown_errors(model: Model, errors: np.ndarray | float) -> np.ndarray:
    """Convert roots of mean deviances to the scale on which errors are shown.

    That is a relative error in the lognormal family, a root mean square under least squares, and otherwise the mean
    deviance.
    """
    with np.errstate(over="ignore"):
        if model.family.has_relative_errors:
            return np.expm1(errors)
        return np.asarray(errors) if model.family.is_quadratic else np.square(errors)


def error_text(model: Model, error: float) -> str:
    """Format a root mean deviance as a percentage (lognormal), an RMSE (least squares) or a mean deviance."""
    shown = float(shown_errors(model, error))
    if not (model.family.has_relative_errors and math.isfinite(error)):
        return number_text(shown)
    if (percent := 100 * shown) > _MOST_PERCENT:
        return f"over {_MOST_PERCENT:,}%"
    return (f"{percent:.3g}" if percent < 100 else number_text(percent)) + "%"


def error_with_range(model: Model, error: Estimate) -> str:
    """Return an error with its confidence interval in brackets, or `_TOO_FEW_ROWS`."""
    value, low, high = (error_text(model, each) for each in astuple(error))
    return f"{value} ({low} to {high})" if math.isfinite(error.value) else _TOO_FEW_ROWS


def share_with_range(share: Estimate) -> str:
    """Return a share as a percentage with its confidence interval in brackets, or `_TOO_FEW_ROWS`."""
    return f"{share.value:.1%} ({share.low:.1%} to {share.high:.1%})" if math.isfinite(share.value) else _TOO_FEW_ROWS


def auc_text(auc: float | None) -> str:
    """Return an area under the ROC curve with three decimals, or "unknown"."""
    return f"{auc:.3f}" if auc is not None and auc >= 0 else "unknown"


def mean_noun(model: Model) -> str:
    return "rate" if model.family.predicts_probabilities or model.exposure is not None else "mean"


def mean_text(model: Model, mean: float | None, signed: bool = False) -> str:
    """Return a mean of the target or of its predictions as text. The rate of an event is a percentage."""
    if mean is None or not math.isfinite(mean):
        return "unknown"
    if model.family.predicts_probabilities:
        return format(mean, "+" * signed + (".2%" if 0 < abs(mean) < 0.01 and not signed else ".1%"))
    return number_text(mean, signed)


def interval_text(model: Model, index: int) -> str:
    """Return the 90% prediction interval of the rule at `index` as text, such as "+/- 12", or else `_TOO_FEW_ROWS`.

    If the width depends on the prediction, the interval is the one around the rule's mean prediction.
    """
    radius = math.inf if model.figures is None else model.figures.rules[index].radius(LEVEL)
    if not math.isfinite(radius):
        return _TOO_FEW_ROWS
    if model.family.has_relative_errors:
        return f"-{-math.expm1(-radius):.1%} to +{error_text(model, radius)}"
    rule = model.rules[index]
    if has_no_link(model) or rule.totals is None:
        return f"+/- {number_text(radius)}"
    mean = rule.totals.predicted / (rule.totals.exposure if model.exposure is None else rule.rows)
    centre = model.family.link(model.rule_model.weights.new_tensor([mean])).numpy()
    low, high, mean = (float(f"{each:.3g}") for each in (*interval(model.family, centre, np.array([radius]))[0], mean))
    return f"{number_text(low)} to {number_text(high)}, around {number_text(mean)}"


def basis_text(model: Model, figures: Figures) -> str:
    """Return a phrase that names the rows that the figures were measured on, such as "400 new rows"."""
    rows = "row" if figures.rows == 1 else "rows"
    if figures.source == "new":
        clusters = "" if figures.split == "at random" else f", clustered {figures.split}"
        return f"{figures.rows:,} {'training' if were_seen(model, figures) else 'new'} {rows}{clusters}"
    if figures.source == "confirm":
        return f"{figures.rows:,} {rows} kept back {figures.split}"
    folds = f"{figures.folds} fold{'s' * (figures.folds > 1)}"
    sample = f" of a sample of {figures.rows:,}" if figures.rows < model.rows else ""
    if figures.split == "at random":
        return f"held-out rows ({folds}{sample}, at random)"
    return f"held-out rows ({folds} {figures.split}{f', testing {figures.rows:,} rows' if sample else ''})"


def were_seen(model: Model, figures: Figures) -> bool:
    """Return whether an evaluation seems to be of the training table itself.

    The signs are the same number of rows, and the same error of the global fit.
    """
    if figures.source != "new":
        return False
    rows, squares = model.rows, model.rows * model.global_fit.error**2
    if (kept := model.figures) is not None and kept.source == "confirm" and figures.rows != rows:
        rows, squares = rows + kept.rows, squares + kept.rows * kept.global_error_all.value**2
    return figures.rows == rows and math.isclose(rows * figures.global_error_all.value**2, squares, rel_tol=1e-6)


def quantity_text(value: Value | None) -> str:
    """Return a cell or a threshold as text. A number of four digits has no comma, since it may be a year."""
    if not isinstance(value, float):
        return "unknown" if value is None else str(value)
    return number_text(value).replace(",", "") if abs(value) < 1e4 else number_text(value)


def has_no_link(model: Model) -> bool:
    """Return whether the link is the identity, so that the equations give the target itself."""
    return model.family.link_text == "{}"
