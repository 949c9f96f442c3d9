"""The sections on how well a model predicts: the verdict, the errors beside those of other models, and each rule's.

They show the held-out `figures` or, if those are None, the figures of the training rows.
"""

import math
from collections.abc import Iterator

from torch_clr.rules.named import value_text
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Estimate, Figures, NewRowFigures, RuleFigures, tolerance_text
from torch_clr.tabular.model.parameters import Parameters
from torch_clr.tabular.present import remarks, wording
from torch_clr.tabular.present.document import Detail, Paragraph, Score, ScoreTable, Section, TextTable, Tile, remark
from torch_clr.tabular.present.wording import auc_text, error_noun, error_text, mean_text, share_with_range

# The ridge regression is listed beside segments if its error is below this share of theirs and of one equation's.
_CLEARLY_LOWER = 0.99


def preface(model: Model, figures: Figures | None, parameters: Parameters | None = None) -> list[Section]:
    """Return what must be read first: any warning or certificate, what the target means, and any constraints."""
    constraints = remarks.constraints(parameters) if parameters else []
    paragraphs = _alert(model, figures), remark(remarks.target_remark(model)), remark(*constraints)
    return [Section([paragraph]) for paragraph in paragraphs]


def _alert(model: Model, figures: Figures | None) -> Paragraph:
    """Return a certificate, or a warning that the new rows are not new. The paragraph is empty if there is neither."""
    if figures is not None and figures.source == "new":
        return Paragraph(remarks.SEEN_ROWS * wording.were_seen(model, figures), "verdict nothing")
    if (certificate := model.certificate) is None:
        return Paragraph("")
    return Paragraph(certificate.statement, f"verdict {'certified' if certificate.certified else 'uncertified'}")


def verdict(model: Model, figures: Figures | None) -> Section:
    """Return the section with the verdict, whose style gives it a colour unless an alert stands above it."""
    if figures is None:
        cause = f"the {_subject(model)} was not tested on held-out rows, and its training figures flatter it"
        return Section([Detail([Paragraph(f"No verdict: {cause}.", "verdict")])])
    # For segments, one equation is as good an answer as several.
    style = "neutral" if model.covers_all and figures.verdict == "nothing" else figures.verdict
    if isinstance(figures, NewRowFigures) and (figures.refit_helps or figures.has_worsened):
        style = "nothing"
    text = f"{remarks.verdict_text(model, figures)} {remarks.readability_cost(model, figures)}".rstrip()
    return Section([Paragraph(text, "verdict" if _alert(model, figures).text else f"verdict {style}")])


def scores(model: Model, figures: Figures | None) -> Section:
    """Return the section with the model's error beside those of other models, and the definitions of them all."""
    if figures is None:
        basis = f"On the training rows, which flatter the {_subject(model)}."
        return Section([remark(basis, f"{wording.error_definition(model)}:"), ScoreTable(_training_scores(model))])
    listed = [*(_segment_scores if model.covers_all else _rule_scores)(model, figures)]
    listed += [*_further_errors(model, figures), *_new_row_shares(model, figures)]
    basis = f"On {wording.basis_text(model, figures)}, with 95% intervals. {wording.error_definition(model)}:"
    auc = "AUC is the area under the ROC curve." * (figures.auc is not None)
    definitions = remark(*(each.definition for each in listed), auc)
    return Section([remark(basis), ScoreTable(listed), definitions, remark(remarks.caveat(model, figures))])


def _subject(model: Model) -> str:
    return "model" if model.covers_all else "rule"


def _training_scores(model: Model) -> list[Score]:
    rules, noun, listed = model.rules, error_noun(model), []
    if model.covers_all:
        errors = {"of this model": math.sqrt(sum(rule.coverage * rule.error**2 for rule in rules if rule.rows))}
        errors |= {"of one equation for all rows": model.global_fit.error} if len(rules) > 1 else {}
    else:
        listed.append(Score("coverage", f"{sum(rule.coverage for rule in rules):.1%}", "plain"))
        errors = {f"of {wording.part_name(model, at)} on its rows": rule.error for at, rule in enumerate(rules)}
        errors |= {"on the uncovered rows": model.rest.error} if model.rest else {}
        errors["of the global fit on all rows"] = model.global_fit.error
    return listed + [Score(f"{noun} {label}", error_text(model, error), "plain") for label, error in errors.items()]


def _error(
    model: Model, label: str, error: Estimate | None, tile: Tile = None, definition: str = "", auc: float | None = None
) -> Iterator[Score]:
    """Yield the score of an error, unless that was not measured. `label` follows the word "error" or "deviance"."""
    if error is not None:
        text = wording.error_with_range(model, error) + ("" if auc is None else f", AUC {auc_text(auc)}")
        yield Score(f"{error_noun(model)} {label}", text, tile, definition)


def _rule_scores(model: Model, figures: Figures) -> Iterator[Score]:
    """Yield the figures of rules that cover a share of the rows."""
    overall = "The global fit is one equation for all rows."
    best = f"The best single equation is that or, if it is closer, a ridge regression {_ridge_text(model, figures)}"
    yield Score("coverage", share_with_range(figures.coverage), "plain")
    yield from _error(model, "on the covered rows", figures.error, "own")
    tile: Tile = None if figures.plain_error else "plain"
    yield from _error(model, "of the global fit on those rows", figures.global_error, tile, overall)
    yield from _error(model, "of the best single equation on those rows", figures.plain_error, "plain", best)
    yield from _error(model, "of a constant on those rows", figures.constant_error)
    if figures.rest is not None:
        source = "own equation" if model.rest else "global fit"
        yield from _error(model, f"on the uncovered rows ({source})", figures.rest.error, "plain")
        yield from _error(model, "on all rows, covered or not", figures.error_all)
    yield from _error(model, "of the global fit on all rows", figures.global_error_all)
    yield from _error(model, "of a constant on all rows", figures.constant_error_all)
    if figures.auc is not None:
        text = f"{auc_text(figures.auc)} (the global fit has {auc_text(figures.global_auc)})"
        yield Score("AUC on all rows", text, "plain")
    # These stand in for the section of `parts`, which such a model lacks.
    for index, rule in enumerate(figures.rules if model.family.is_quadratic else ()):
        if label := f"rule {index + 1}: " * (len(figures.rules) > 1):
            yield Score(f"{label}coverage", share_with_range(rule.coverage))
            yield Score(f"{label}error", wording.error_with_range(model, rule.error))
        if figures.source != "new":
            yield Score(f"{label}{wording.LEVEL:.0%} prediction interval", wording.interval_text(model, index))


def _segment_scores(model: Model, figures: Figures) -> Iterator[Score]:
    """Yield the figures of segments, which between them cover every row."""
    yield from _error(model, "of this model", figures.error, "own", auc=figures.auc)
    if len(model.rules) > 1 or not math.isclose(figures.error.value, figures.global_error_all.value):
        definition = "One equation is the same kind of fit, but never split into segments."
        yield from _error(model, "of one equation", figures.global_error_all, "plain", definition, figures.global_auc)
    # The ridge regression is listed only where it bears on the verdict.
    ridge, least = figures.plain_error, min(figures.error.value, figures.global_error.value)
    if ridge is not None and (ridge.value < _CLEARLY_LOWER * least or figures.reason == "plain"):
        definition = f"The ridge regression is one {_ridge_text(model, figures)}"
        yield from _error(model, "of ridge regression", ridge, "plain", definition)
    yield from _error(model, "of gradient boosting", figures.boosted_error, "plain", auc=figures.boosted_auc)
    yield from _error(model, "of a constant", figures.constant_error_all, "plain")
    if figures.accuracy is not None:
        yield Score("accuracy", share_with_range(figures.accuracy), "plain", "The deviance is twice the log loss.")


def _ridge_text(model: Model, figures: Figures) -> str:
    """Return the end of the sentence that defines the ridge regression and, for new rows, how it was measured."""
    text = f"on every column, categories included{', that resists outliers' * model.family.is_quadratic}."
    if figures.source == "new" and figures.plain_error != figures.global_error:
        return f"{text} That ridge regression is cross-validated on these rows, which are like the training rows."
    return text


def _further_errors(model: Model, figures: Figures) -> Iterator[Score]:
    """Yield the errors for new units, for later dates, at training and after a refit, as far as they are known."""
    panel = (
        f"The rows are a panel, in which {figures.units} names the units. New units were measured by holding out whole "
        "units, and the other figures are for new rows of known units."
    )
    series = (
        f"The rows are a time series in {figures.series}. Later dates were measured by folds in time, and the other "
        "figures are for dates among the training rows'."
    )
    yield from _error(model, "for new units", figures.new_unit_error, "plain", panel)
    yield from _error(model, "for later dates", figures.later_error, "plain", series)
    if not isinstance(figures, NewRowFigures):
        return
    if (own := model.figures) is not None:
        definitions = {
            own.later_error: f"Most rows have a later {own.series}, so the figure at training is that for later dates.",
            own.new_unit_error: f"Most rows have a new {own.units}, so the figure at training is that for new units.",
        }
        then = figures.error_at_training
        yield from _error(model, "held out at training", then, "plain", definitions.get(then, ""))
    if figures.refit_helps or figures.has_worsened:
        definition = "The refit is cross-validated on these rows, which no other model here has seen."
        yield from _error(model, "after a refit", figures.refit_error, "plain", definition)


def _new_row_shares(model: Model, figures: Figures) -> Iterator[Score]:
    """Yield an evaluation's shares of the rows: within their intervals, within a tolerance, and unusual."""
    if not isinstance(figures, NewRowFigures):
        return
    if figures.intervals_held is not None:
        yield Score(f"held by the {figures.level:.0%} prediction intervals", share_with_range(figures.intervals_held))
    if figures.within is not None and figures.share_within is not None:
        tolerance = tolerance_text(figures.within, model.family.has_relative_errors)
        yield Score(f"predicted to within {tolerance}", share_with_range(figures.share_within))
    if model.covers_all:
        yield Score("unusual (unlike the training rows)", share_with_range(figures.unusual))
    else:
        definition = "An unusual row is unlike those that its equation was fitted on."
        yield Score("unusual, among the covered rows", share_with_range(figures.unusual), definition=definition)


def parts(model: Model, figures: Figures | None) -> Section:
    """Return the section with each rule's share of the rows, its observed and predicted mean, and its error.

    The section has no blocks for rules with a squared error, whose `scores` say enough.
    """
    if model.family.is_quadratic and not model.covers_all:
        return Section([])
    title = "At a glance" if model.covers_all else "The rule and the other rows"
    basis = Detail([remark(f"On {wording.basis_text(model, figures) if figures else 'the training rows'}.")])
    if model.scores:
        return Section([basis, _class_table(model, figures)], title)
    noun, definitions = wording.mean_noun(model), []
    header = ["", "Rows", f"Observed {noun}", "Predicted", *["Bias"] * bool(figures), error_noun(model).title()]
    if figures is None:
        cells = _training_cells(model)
    else:
        held_out = dict(enumerate(figures.rules)) | ({-1: figures.rest} if figures.rest else {})
        cells = {index: _held_out_cells(model, each) for index, each in held_out.items()}
        star = ", and * marks one that is clearly not zero" * any(map(_is_biased, held_out.values()))
        definitions.append(f"The bias is the predicted {noun} less the observed one{star}.")
    if figures is not None and model.has_intervals:
        header.append(f"{wording.LEVEL:.0%} prediction interval")
        for index, row in cells.items():
            row.append(wording.interval_text(model, index) if index >= 0 else "")
        if not model.family.is_quadratic:
            definitions.append(
                f"An interval for {model.target} widens with the prediction, and is shown around the mean one."
            )
        if figures.source == "new":
            definitions.append("The intervals are those of rows like the training rows, and widen for others.")
    rows = [[wording.part_name(model, index), *row] for index, row in cells.items()]
    return Section([basis, TextTable(header, rows, parts=list(cells)), remark(*definitions)], title)


def _training_cells(model: Model) -> dict[int, list[str]]:
    """Return each rule's share, means and error in training, by its index. The uncovered rows have the index -1."""
    found = {at: (rule.coverage, rule.totals, error_text(model, rule.error)) for at, rule in enumerate(model.rules)}
    if (uncovered := model.rest.totals if model.rest else model.uncovered) is not None:
        found[-1] = wording.uncovered_share(model), uncovered, error_text(model, model.rest.error) if model.rest else ""
    cells = {}
    for index, (share, totals, error) in found.items():
        means = (totals.observed_rate, totals.predicted_rate) if totals else (None, None)
        cells[index] = [f"{share:.1%}", *(mean_text(model, mean) for mean in means), error]
    return cells


def _held_out_cells(model: Model, figures: RuleFigures) -> list[str]:
    """Return a rule's held-out share, observed and predicted mean, bias and error."""
    means, error = ["unknown"] * 3, figures.error.value
    if figures.observed is not None and figures.bias is not None:
        observed, bias = figures.observed.value, figures.bias.value
        # The bias has no more decimals than the error or the mean has.
        size = max(abs(bias), min(abs(observed), error))
        bias = round(bias, 3 - math.floor(math.log10(size))) if 0 < size < math.inf else bias
        means = [mean_text(model, observed), mean_text(model, figures.predicted)]
        means.append(mean_text(model, bias, signed=True) + " *" * _is_biased(figures))
    return [f"{figures.coverage.value:.1%}", *means, error_text(model, error)]


def _is_biased(figures: RuleFigures) -> bool:
    """Return whether the 95% interval of the mean prediction error excludes zero. It is False for a constant target."""
    bias, observed = figures.bias, figures.observed
    return bool(bias and observed and observed.low < observed.value < observed.high and bias.low * bias.high > 0)


def _class_table(model: Model, figures: Figures | None) -> TextTable:
    """Return a table with a column for each segment: its share of the rows, its error, and its training classes."""
    shares = [each.coverage.value for each in figures.rules] if figures else [each.coverage for each in model.rules]
    errors = [each.error.value for each in figures.rules] if figures else [each.error for each in model.rules]
    rows = [["rows", *(f"{each:.1%}" for each in shares)], ["deviance", *(error_text(model, each) for each in errors)]]
    for place, label in enumerate(model.classes or ()):
        rates = (mean_text(model, rule.class_totals[place].observed_rate) for rule in model.rules)
        rows.append([f"{value_text(label)} in training", *rates])
    return TextTable(["", *(wording.part_title(model, index) for index in range(len(model.rules)))], rows)
