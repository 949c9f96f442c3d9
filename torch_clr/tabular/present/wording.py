"""The phrases and tables of text that the summary and the report share."""

import math

import numpy as np

from torch_clr.logic.columns import Value
from torch_clr.logic.named import name_text, value_text
from torch_clr.tabular.coding.labels import number_text
from torch_clr.tabular.coding.schema import Predictor
from torch_clr.tabular.model.findings import Stability
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Coefficient, Estimate, Figures
from torch_clr.tabular.model.rules import Rule

# Rounding one printed number moves no training row's prediction by more than this share of the target's spread, nor,
# since one wild target inflates that, by more than the second share of the rule's own error.
_OF_SPREAD, _OF_ERROR = 1e-5, 1e-3
_MOST_PERCENT = 1_000_000
_UNKNOWN = "unknown (too few rows)"
SEEN_ROWS = "Warning: these are the rows that the model was fitted on, so every figure and the verdict flatter it."
HOW_TO_TEST = "keep rows back with confirm (--confirm)"

Table = tuple[list[str], list[list[str]]]


def target_text(model: Model) -> str:
    """What the equations give."""
    return model.family.link_text.format(model.target)


def equation_pieces(model: Model, rule: Rule) -> list[str]:
    effects = [abs(coef) * predictor.largest for predictor, coef in zip(model.predictors, rule.coef, strict=True)]
    rounding = 1e-13 * max([abs(rule.intercept), *effects])
    allowed = min(_OF_SPREAD * model.target_spread, max(_OF_ERROR * rule.error, rounding) if rule.rows else math.inf)
    target = model.family.link_text.format(name_text(model.target))
    pieces = [f"{target} = {_rounded(rule.intercept, 1.0, allowed)}"]
    for predictor, coef, effect in zip(model.predictors, rule.coef, effects, strict=True):
        if effect > allowed:
            size = _rounded(abs(coef), predictor.largest, allowed)
            pieces.append(f"{'-' if coef < 0 else '+'} {size} * {_predictor_text(model, predictor)}")
    return pieces


def error_text(model: Model, error: float) -> str:
    """On the log scale, the factor that the error stands for, as a percentage."""
    if not math.isfinite(error):
        return "unknown"
    if model.scale != "log":
        return number_text(error)
    if error > math.log1p(_MOST_PERCENT / 100):
        return f"over {_MOST_PERCENT:,}%"
    percent = 100 * math.expm1(error)
    return (f"{percent:.3g}" if percent < 100 else number_text(percent)) + "%"


def error_range(model: Model, error: Estimate) -> str:
    return f"{error_text(model, error.low)} to {error_text(model, error.high)}"


def error_with_range(model: Model, error: Estimate) -> str:
    return f"{error_text(model, error.value)} ({error_range(model, error)})" if math.isfinite(error.value) else _UNKNOWN


def share_with_range(share: Estimate) -> str:
    return f"{share.value:.1%} ({share.low:.1%} to {share.high:.1%})" if math.isfinite(share.value) else _UNKNOWN


def radius_text(model: Model, radius: float) -> str:
    if not math.isfinite(radius):
        return _UNKNOWN
    if model.scale == "log":
        return f"-{-math.expm1(-radius):.1%} to +{error_text(model, radius)}"
    return f"+/- {number_text(radius)}"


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


def caveats(model: Model, figures: Figures) -> list[str]:
    """Why figures that are otherwise held out may still flatter the rule."""
    if not model.searched and figures.source != "new":
        return ["The condition was given. If it was chosen by looking at these rows, the figures flatter it."]
    if figures.source == "confirm" and model.certificate is not None and len(model.certificate.path) > 1:
        return ["The rows kept back also chose the coverage. The certificate allows for that, and the rest does not."]
    return []


def coefficient_table(coefficients: tuple[Coefficient, ...]) -> Table:
    """With the slopes that differ most surely from the other rows' first, and the intercept last."""
    header = ["Predictor", "Rule's rows", "Std. error", "Other rows", "Std. error", "p, same in both"]
    slopes = sorted(coefficients[1:], key=lambda each: np.nan_to_num(each.p_value, nan=2))
    rows = []
    for each in [*slopes, *coefficients[:1]]:
        numbers = each.value, each.standard_error, each.elsewhere, each.elsewhere_standard_error
        p_value = "<0.001" if each.p_value < 0.001 else f"{each.p_value:.3f}" if each.p_value >= 0 else "unknown"
        rows.append([each.name, *map(number_text, numbers), p_value + " *" * each.differs])
    return header, rows


def difference_table(model: Model, rule: Rule) -> Table:
    """The rule's slopes beside the global fit's, those that change a prediction most first. They are untested."""
    spreads = np.array([predictor.spread for predictor in model.predictors])
    gaps = np.abs(np.subtract(rule.coef, model.global_fit.coef)) * spreads
    rows = [
        [model.predictors[place].label, number_text(rule.coef[place]), number_text(model.global_fit.coef[place])]
        for place in np.argsort(-gaps, kind="stable")[: np.count_nonzero(gaps)]
    ]
    return ["Predictor", "Rule", "Global fit"], rows


def differing_text(coefficients: tuple[Coefficient, ...], split: str) -> str:
    """The claim is about the slopes, if there are any: an intercept's gap depends on where each predictor has its 0."""
    judged, kind = (coefficients[1:], "slope") if coefficients[1:] else (coefficients, "mean")
    count, untested = sum(each.differs for each in judged), sum(math.isnan(each.p_value) for each in judged)
    cause = "one side has too few rows, or there a predictor is constant or decided by the others"
    if untested == len(judged):
        return f"No {kind} could be compared with the other rows': {cause}."
    if kind == "mean":
        return f"The mean {'(*) differs' if count else 'does not clearly differ'} from the other rows', at 5%."
    found = {0: "No slope clearly differs", 1: "One slope (*) differs"}.get(count, f"{count} slopes (*) differ")
    jackknife = "" if split == "at random" else f" and a jackknife {split}"
    text = f"{found} from the other rows', at 5% after Holm's correction{jackknife}."
    return text + f" {untested} could not be compared: {cause}." * bool(untested)


def stability_text(stability: Stability) -> str:
    return (
        f"Over {len(stability.conditions)} resamples, the covered rows overlap the rule's by {stability.overlap:.0%} "
        "(Jaccard index)."
    )


def quantity_text(value: Value | None) -> str:
    """A cell or a threshold. Four digits go without a comma, since they may be a year."""
    if not isinstance(value, float):
        return "unknown" if value is None else str(value)
    return number_text(value).replace(",", "") if abs(value) < 1e4 else number_text(value)


def _rounded(number: float, multiplier: float, allowed: float) -> str:
    """The fewest digits that keep `number * multiplier` within `allowed`. A column near 1e9 needs many."""
    shortened = (float(f"{number:.{digits}g}") for digits in range(3, 18))
    return value_text(next((short for short in shortened if abs(short - number) * multiplier <= allowed), number))


def _predictor_text(model: Model, predictor: Predictor) -> str:
    name = name_text(predictor.column)
    if predictor.level is not None:
        return f"({name} == {value_text(predictor.level)})"
    return predictor.written(f"days_since_1970({name})" if model.column(predictor.column).kind == "date" else name)
