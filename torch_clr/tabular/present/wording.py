"""Figures and names as the phrases that the summary, the report and the plots share."""

import math
from dataclasses import replace

import numpy as np

from torch_clr.rules.named import name_text, value_text
from torch_clr.rules.values import Value
from torch_clr.tabular.coding.labels import number_text
from torch_clr.tabular.coding.predictors import Predictor
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Estimate, Figures
from torch_clr.tabular.model.residuals import interval

_MOST_PERCENT = 1_000_000
UNKNOWN = "unknown (too few rows)"
# The level of the prediction intervals that are printed.
LEVEL = 0.9


def outcome_text(model: Model, quoted: bool = False) -> str:
    """What is predicted: the target, its event, or its rate. `quoted` writes the names as a condition does."""
    name = name_text if quoted else str
    if model.classes is not None:
        return f"{name(model.target)} == {value_text(model.classes[1])}"
    return name(model.target) + ("" if model.exposure is None else f" / {name(model.exposure or 'exposure')}")


def target_text(model: Model) -> str:
    """What the equations give."""
    return model.family.link_text.format(outcome_text(model))


def part_name(model: Model, index: int) -> str:
    if model.covers_all:
        return f"segment {index + 1}" if len(model.rules) > 1 else "all rows"
    return "the rule" if len(model.rules) == 1 else f"rule {index + 1}"


def predictor_text(model: Model, predictor: Predictor) -> str:
    """Return a predictor as a factor in an equation."""
    name, column = name_text(predictor.column), model.column(predictor.column)
    if predictor.level is not None:
        return f"({name} == {value_text(predictor.level)})"
    if predictor.transform == "missing":
        return f"({predictor.written(name)})"
    if column.kind != "date" or predictor.transform == "beyond":
        return predictor.written(name)
    if predictor.transform is None:
        return f"days_since_1970({name})"
    return replace(predictor, knot=0.0).written(f"days_since({value_text(column.decode(predictor.knot))}, {name})")


def rounded_text(number: float, multiplier: float, allowed: float) -> str:
    """Return the fewest digits that keep `number * multiplier` within `allowed`. A column near 1e9 needs many."""
    shortened = (float(f"{number:.{digits}g}") for digits in range(3, 18))
    return value_text(next((short for short in shortened if abs(short - number) * multiplier <= allowed), number))


def sentence_case(text: str) -> str:
    return text[:1].upper() + text[1:]


def error_noun(model: Model) -> str:
    return "error" if model.family.is_quadratic else "deviance"


def error_definition(model: Model) -> str:
    family = model.family
    if not family.is_quadratic:
        return f"The error is the {family.error_name}, and lower is better"
    if family.has_relative_errors:
        return "Errors are root mean squares on the log scale, shown as percentages"
    return "Errors are root mean squares" if has_no_link(model) else f"Errors are those of {target_text(model)}"


def shown_errors(model: Model, errors: np.ndarray | float) -> np.ndarray:
    """Roots of mean deviances as they are shown: a share, a root mean square, or the mean deviance itself."""
    with np.errstate(over="ignore"):
        if model.family.has_relative_errors:
            return np.expm1(errors)
        return np.asarray(errors) if model.family.is_quadratic else np.square(errors)


def error_text(model: Model, error: float) -> str:
    shown = float(shown_errors(model, error))
    if not (model.family.has_relative_errors and math.isfinite(error)):
        return number_text(shown)
    if (percent := 100 * shown) > _MOST_PERCENT:
        return f"over {_MOST_PERCENT:,}%"
    return (f"{percent:.3g}" if percent < 100 else number_text(percent)) + "%"


def error_range(model: Model, error: Estimate) -> str:
    return f"{error_text(model, error.low)} to {error_text(model, error.high)}"


def error_with_range(model: Model, error: Estimate) -> str:
    return f"{error_text(model, error.value)} ({error_range(model, error)})" if math.isfinite(error.value) else UNKNOWN


def share_with_range(share: Estimate) -> str:
    return f"{share.value:.1%} ({share.low:.1%} to {share.high:.1%})" if math.isfinite(share.value) else UNKNOWN


def mean_noun(model: Model) -> str:
    return "rate" if model.family.has_events or model.exposure is not None else "mean"


def mean_text(model: Model, mean: float | None, signed: bool = False) -> str:
    """A mean of the target or of its predictions. That of an event is a percentage."""
    if mean is None or not math.isfinite(mean):
        return "unknown"
    if model.family.has_events:
        return format(mean, "+" * signed + (".2%" if 0 < abs(mean) < 0.01 and not signed else ".1%"))
    return number_text(mean, signed)


def interval_text(model: Model, index: int) -> str:
    """The prediction interval of a rule. If its width depends on the prediction, it is that of the mean prediction."""
    radius = math.inf if model.figures is None else model.figures.rules[index].radius(LEVEL)
    if not math.isfinite(radius):
        return UNKNOWN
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
    """Which rows the figures come from."""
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
    """Whether an evaluation is of the training table itself: it has as many rows, and the global fit errs as much."""
    if figures.source != "new":
        return False
    rows, squares = model.rows, model.rows * model.global_fit.error**2
    if (kept := model.figures) is not None and kept.source == "confirm" and figures.rows != rows:
        rows, squares = rows + kept.rows, squares + kept.rows * kept.global_error_all.value**2
    return figures.rows == rows and math.isclose(rows * figures.global_error_all.value**2, squares, rel_tol=1e-6)


def quantity_text(value: Value | None) -> str:
    """A cell or a threshold. Four digits go without a comma, since they may be a year."""
    if not isinstance(value, float):
        return "unknown" if value is None else str(value)
    return number_text(value).replace(",", "") if abs(value) < 1e4 else number_text(value)


def has_no_link(model: Model) -> bool:
    """Whether the equations give the target itself."""
    return model.family.link_text == "{}"
