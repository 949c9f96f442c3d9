"""A fitted estimator as one HTML page that needs no other file."""

import os
from functools import partial
from typing import TYPE_CHECKING, Any
from xml.etree.ElementTree import Element

import numpy as np

from torch_clr import __version__
from torch_clr.support.files import REPORT_FILE, check_replaceable, replacing
from torch_clr.tabular.coding.labels import missing_cells
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import LEAST_GROUP_ROWS, Figures
from torch_clr.tabular.model.parameters import Parameters
from torch_clr.tabular.present import cards, drawings, plots, remarks, wording
from torch_clr.tabular.present.evaluation import Evaluation
from torch_clr.tabular.present.markup import page, picture, tag

if TYPE_CHECKING:
    from torch_clr.tabular.estimators.rule_estimator import RuleEstimator

_EXPLAINED_ROWS = 2000


def write_report(
    estimator: "RuleEstimator",
    path: str | os.PathLike[str],
    X: Any = None,
    y: Any = None,
    *,
    source: str | None = None,
    evaluation: Evaluation | None = None,
    exposure: Any = None,
) -> None:
    """Write the verdict, the rules, the plots and the Shapley values. What the fit did not measure is left out.

    The page is made to be handed on: its plots show groups of rows, and it names no row.

    Parameters
    ----------
    estimator : a fitted estimator of this package
        With `folds` it has a verdict and held-out figures, and with `curve` the error against the coverage.
    X : table, optional
        Rows to average the Shapley values over. A long table is sampled.
    y, exposure : (N,) array, optional
        Their target and exposure. They are plotted against the predictions if the estimator holds no held-out ones.
    source : str, optional
        The name of the data, for the heading.
    evaluation : Evaluation, optional
        From `estimator.evaluate`. Its figures take the place of the fit's own.

    Raises
    ------
    ValueError
        If the evaluation is of another model, or if `y` has to be plotted and lacks the exposure that the fit had.
    FileExistsError
        If `path` is a file that is not a report.
    """
    check_replaceable(path, REPORT_FILE)
    model = estimator._fitted()
    if evaluation is not None and [rule.coef for rule in evaluation.model.rules] != [rule.coef for rule in model.rules]:
        raise ValueError("the evaluation is of another model")
    figures = evaluation or model.figures
    parameters = estimator._parameters_now
    title = _title(model)
    facts = [source, f"fitted on {model.rows:,} rows", *_question(model, parameters), f"torch-clr {__version__}"]
    measured = [*cards.headline(model, figures), cards.overview(model, figures)]
    rules, tests = cards.rules(model, figures, parameters.predicts_outside), cards.differences(model, figures)
    slopes, accuracy = cards.coefficients(model), _accuracy(estimator, evaluation, X, y, exposure)
    findings = [accuracy, cards.who(model), cards.stability(model), cards.path(model), slopes]
    if model.covers_all:
        sections = [*measured, *rules, slopes, accuracy, *tests]
    elif model.objective.compares_equations:
        sections = [*tests, *rules, *measured, *findings]
    else:
        sections = [*measured, *rules, *findings, *tests]
    subtitles = " · ".join(filter(None, facts)), *remarks.target_remarks(model)
    text = page(
        title,
        tag("header", tag("h1", title), *(tag("p.muted", each) for each in subtitles)),
        *cards.verdict(model, figures),
        *sections,
        None if X is None else _shapley(estimator, X),
        _notes(model, parameters, figures),
    )
    with replacing(path, REPORT_FILE) as temporary:
        temporary.write_text(text, encoding="utf-8")


def _title(model: Model) -> str:
    count = len(model.rules)
    if model.covers_all:
        return f"{'One equation' if count == 1 else f'{count} segments'} for {model.target}"
    return f"{'A rule' if count == 1 else 'Rules'} for {model.target}"


def _question(model: Model, parameters: Parameters) -> list[str]:
    family = f"{model.family.name} family"
    if model.covers_all:
        return [family]
    mu = model.certificate.mu if model.certificate else parameters.mu
    asked = f"{model.objective.question}, on at least μ = {mu:g} of the rows"
    return [family, asked if model.searched else "a given condition"]


def _accuracy(
    estimator: "RuleEstimator", evaluation: Evaluation | None, X: Any, y: Any, exposure: Any
) -> Element | None:
    model, pictures = estimator.model_, []
    figures, held_out = (evaluation, evaluation.held_out) if evaluation else (model.figures, estimator.held_out_)
    rows, seen = "the new rows" if evaluation else "held-out rows", "rows that the fit may have seen"
    spread = (
        "Actual against predicted values, on {}. Each point is the mean of a group of rows with similar predictions, "
        "and its bar reaches one standard deviation of their errors each way."
    )
    noun, has_rows = wording.mean_noun(model), X is not None and y is not None and len(y) >= LEAST_GROUP_ROWS
    groups = (
        "Calibration, on {}. Each point is a group of rows with similar predictions, and the 95% interval of what was "
        "observed there should reach the dashed line."
    )
    if model.family.is_quadratic and (held_out is not None or has_rows):
        drawn, basis = (plots.predicted_rows(model, X, y, exposure), seen) if held_out is None else (held_out, rows)
        if drawings.can_group(drawn):
            pictures.append(picture(partial(drawings.draw_predictions, model, drawn), spread.format(basis)))
    if figures is not None and figures.calibration and (model.covers_all or not model.family.is_quadratic):
        pictures.append(picture(partial(drawings.draw_calibration, model, figures), groups.format(rows)))
    elif has_rows and not model.family.is_quadratic:
        pictures.append(
            picture(partial(plots.plot_calibration, estimator, X, y, exposure=exposure), groups.format(seen))
        )
    if figures is not None and not model.family.is_quadratic and (len(model.rules) > 1 or figures.rest):
        caption = f"The observed {noun}s with their 95% intervals, and the predicted ones, on {rows}."
        pictures.append(picture(partial(drawings.draw_means, model, figures), caption))
    if figures is not None and figures.curve:
        caption = (
            f"Held-out {wording.error_noun(model)} against coverage. Each point is a search that had to cover at least "
            "the share μ of the rows. Choose the largest coverage whose error you can accept."
            + " At this fit, the band also allows for how the folds' rules vary."
            * (figures.source == "folds")
        )
        pictures.append(picture(partial(drawings.draw_curve, model, figures), caption))
    return tag("section", tag("h2", "How well it predicts"), tag("div.pair", *pictures)) if pictures else None


def _shapley(estimator: "RuleEstimator", X: Any) -> Element | None:
    frame = estimator.model_.align(X)
    frame = frame.iloc[np.random.default_rng(0).permutation(len(frame))[:_EXPLAINED_ROWS]]
    explanation = estimator.explain(frame)
    if len(frame) < LEAST_GROUP_ROWS or not explanation.values.any():
        return None
    height = 1.7 + 0.28 * min(explanation.values.any(axis=0).sum(), 10)
    scale = wording.target_text(estimator.model_)
    overall = f"What moves the predictions, over {len(frame):,} rows."
    return tag(
        "section",
        tag("h2", "What each column does"),
        tag(
            "p",
            "Exact Shapley values share out the difference between a row's prediction and that of the typical row, "
            "which has each column's median or commonest category. A column acts through the condition when it changes "
            "which equation applies, and through the coefficients when it is a predictor in that equation.",
            f" The values are on the scale of {scale}." if scale != estimator.model_.target else None,
        ),
        picture(partial(plots.plot_importance, explanation), overall, height, 6.4),
    )


def _notes(model: Model, parameters: Parameters, figures: Figures | None) -> Element | None:
    # A certificate that failed is a notice too, and already heads the page of the fit's own figures.
    shown = model.certificate and figures is model.figures and model.certificate.statement
    notes = [*remarks.advice(model, parameters), *(notice for notice in model.notices if notice != shown)]
    if figures is not None and figures.source == "folds":
        repeated = "the whole search" if model.searched else "the fit of the equation"
        notes.append(
            f"For the held-out figures, {repeated} was repeated without each fold, and tested on that fold. The "
            "equations above are fitted on all rows."
            + " The intervals allow for how far the folds' rules differ from the final ones."
            * bool(model.searched and figures.plain_error)
        )
    if model.family.has_relative_errors:
        notes.append("The equations give the logarithm, so a prediction is a median and not a mean.")
    if not model.covers_all and any(len(rule.terms) > 1 for rule in model.rules):
        notes.append("A row may meet several lines of a condition, so their counts can add up to more than the rule's.")
    if model.incomplete_rows:
        notes.append(missing_cells(model.incomplete_rows, {column.name: column.missing for column in model.columns}))
    return tag("section.notes", tag("h2", "Notes"), tag("ul", *(tag("li", note) for note in notes))) if notes else None
