"""The report: a model's description with plots added to it, as one HTML page that needs no other file."""

import os
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from torch_clr import __version__
from torch_clr.support.files import REPORT_FILE, check_replaceable, replacing
from torch_clr.tabular.effects import effects_of
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import LEAST_GROUP_ROWS
from torch_clr.tabular.model.parameters import Parameters
from torch_clr.tabular.present import drawings, figure_sections, plots, sections, wording
from torch_clr.tabular.present.coefficient_sections import coefficient_sections
from torch_clr.tabular.present.column_sections import actual_section, effect_sections
from torch_clr.tabular.present.document import Detail, Paragraph, Plot, Section
from torch_clr.tabular.present.html_writer import as_page
from torch_clr.tabular.present.rule_sections import rule_sections
from torch_clr.tabular.present.summary import Evaluation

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
    """Write the verdict, each column's effect, the rules, and actual against expected, as one HTML page.

    What the fit did not measure is left out. The page is made to be handed on: it shows and names no single row.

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
    parameters = estimator._parameters_now
    figures, outside = evaluation or model.figures, parameters.predicts_outside
    # The coefficients are the answer if the search looked for a different equation, and otherwise a further finding.
    coefficients, is_answer = coefficient_sections(model, figures), model.objective.compares_equations
    document = [
        *figure_sections.preface(model, figures, parameters),
        figure_sections.verdict(model, figures),
        *(coefficients if is_answer else []),
        figure_sections.scores(model, figures),
        *(_drift(evaluation) if evaluation else []),
        *effect_sections(model, effects_of(model, outside)),
        *rule_sections(model, figures, outside),
        figure_sections.parts(model, figures),
        actual_section(model, figures),
        _accuracy(estimator, evaluation, X, y, exposure),
        _shapley(estimator, X),
        *([] if is_answer else coefficients),
        *sections.closing(model, parameters, figures),
    ]
    title, question = _heading(model, parameters)
    facts = [source, f"fitted on {model.rows:,} rows", f"{model.family.name} family", question]
    text = as_page(document, title, " · ".join(filter(None, [*facts, f"torch-clr {__version__}"])))
    with replacing(path, REPORT_FILE) as temporary:
        temporary.write_text(text, encoding="utf-8")


def _heading(model: Model, parameters: Parameters) -> tuple[str, str]:
    """Return the report's title, and what the search was asked to find, which may be empty."""
    count, mu = len(model.rules), (model.certificate or parameters).mu
    if model.covers_all:
        return f"{'One equation' if count == 1 else f'{count} segments'} for {model.target}", ""
    asked = f"{model.objective.question}, on at least μ = {mu:g} of the rows" if model.searched else "a given condition"
    return f"{'A rule' if count == 1 else 'Rules'} for {model.target}", asked


def _drift(evaluation: Evaluation) -> list[Section]:
    """Return an evaluation's sections on drift, with a plot above the table of the periods."""
    model = evaluation.model
    caption = f"The {wording.error_noun(model)} in each period, with its 95% interval, and the bias as bars."
    plot = Plot(partial(plots.plot_periods, evaluation), caption, width=9.0)
    return [sections.periods(model, evaluation, plot), sections.shifts(evaluation)]


def _accuracy(estimator: "RuleEstimator", evaluation: Evaluation | None, X: Any, y: Any, exposure: Any) -> Section:
    """Return the section of plots that compare the predictions with what was observed."""
    model, pictures = estimator.model_, []
    figures, held_out = (evaluation, evaluation.held_out) if evaluation else (model.figures, estimator.held_out_)
    rows, seen = "the new rows" if evaluation else "held-out rows", "rows that the fit may have seen"
    has_rows = X is not None and y is not None and len(y) >= LEAST_GROUP_ROWS
    # Segments have no uncovered rows to set apart, so their deciles of actual against expected say the same.
    has_deciles = figures is not None and bool(figures.calibration)
    if model.family.is_quadratic and (held_out is not None or has_rows) and not (model.covers_all and has_deciles):
        drawn = held_out or plots.predicted_rows(model, X, y, exposure)
        caption = (
            f"Actual against predicted values, on {rows if held_out else seen}. Each point is the mean of a group of "
            "rows with similar predictions, and its bar reaches one standard deviation of their errors each way."
        )
        pictures += [Plot(partial(drawings.draw_predictions, model, drawn), caption)] * drawings.can_group(drawn)
    if has_rows and not (model.family.is_quadratic or has_deciles):
        caption = f"Calibration, on {seen}. Each point is a group of rows with similar predictions."
        pictures.append(Plot(partial(plots.plot_calibration, estimator, X, y, exposure=exposure), caption))
    if figures is not None and figures.curve:
        caption = (
            f"Held-out {wording.error_noun(model)} against coverage. Each point is a search that had to cover at least "
            "the share μ of the rows. Choose the largest coverage whose error you can accept."
        )
        caption += " At this fit, the band also allows for how the folds' rules vary." * (figures.source == "folds")
        pictures.append(Plot(partial(plots.plot_coverage_curve, estimator), caption))
    return Section([Detail(pictures, layout="pair")], "How well it predicts")


def _shapley(estimator: "RuleEstimator", X: Any) -> Section:
    """Return the section with the mean size of each column's Shapley value, over a sample of the rows of `X`.

    The section has no blocks if `X` is None or has very few rows, or if every value is 0.
    """
    if X is None:
        return Section([])
    frame = estimator.model_.align(X)
    frame = frame.iloc[np.random.default_rng(0).permutation(len(frame))[:_EXPLAINED_ROWS]]
    explanation = estimator.explain(frame)
    if len(frame) < LEAST_GROUP_ROWS or not explanation.values.any():
        return Section([])
    height = 1.7 + 0.28 * min(explanation.values.any(axis=0).sum(), 10)
    scale = wording.target_text(estimator.model_)
    overall = f"What moves the predictions, over {len(frame):,} rows."
    text = (
        "Exact Shapley values share out the difference between a row's prediction and that of the typical row, "
        "which has each column's median or commonest category. A column acts through the condition when it changes "
        "which equation applies, and through the coefficients when it is a predictor in that equation."
    )
    if estimator.model_.scores:
        text += " Each row's values are those of the score of its most probable class."
    elif scale != estimator.model_.target:
        text += f" The values are on the scale of {scale}."
    plot = Plot(partial(plots.plot_importance, explanation), overall, height, 6.4)
    return Section([Paragraph(text), plot], "Shapley values")
