"""A fitted `ConditionalRegressor` as one HTML page that needs no other file."""

import os
from functools import partial
from typing import TYPE_CHECKING, Any
from xml.etree.ElementTree import Element

import numpy as np

from torch_clr import __version__
from torch_clr.support.files import replacing
from torch_clr.tabular.coding.labels import missing_cells, number_text
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Figures
from torch_clr.tabular.present import cards, plots
from torch_clr.tabular.present.evaluation import Evaluation
from torch_clr.tabular.present.markup import Content, folded_table, page, picture, tag

if TYPE_CHECKING:
    from torch_clr.tabular.estimators.conditional import ConditionalRegressor

_LISTED = 12
_EXPLAINED_ROWS = 2000


def write_report(
    estimator: "ConditionalRegressor",
    path: str | os.PathLike[str],
    X: Any = None,
    y: Any = None,
    *,
    source: str | None = None,
    evaluation: Evaluation | None = None,
) -> None:
    """Write the verdict, the rules, the plots and the Shapley values. What the fit did not measure is left out.

    Parameters
    ----------
    estimator : ConditionalRegressor
        With `folds` it has a verdict and held-out figures, and with `curve` the error against the coverage.
    X : table, optional
        Rows to explain with Shapley values. A long table is sampled.
    y : (N,) array, optional
        Their target. It is plotted against the predictions if the estimator holds no held-out ones.
    source : str, optional
        The name of the data, for the heading.
    evaluation : Evaluation, optional
        From `estimator.evaluate`. Its figures take the place of the fit's own.
    """
    model = estimator._fitted()
    if evaluation is not None and [rule.coef for rule in evaluation.model.rules] != [rule.coef for rule in model.rules]:
        raise ValueError("the evaluation is of another model")
    figures = evaluation or model.figures
    title = f"{'A rule' if len(model.rules) == 1 else 'Rules'} for {model.target}"
    facts = [source, f"fitted on {model.rows:,} rows", _question(estimator), f"torch-clr {__version__}"]
    rules = [cards.rule(model, figures, index) for index in range(len(model.rules))]
    measured, tests = cards.headline(model, figures), cards.differences(model, figures)
    text = page(
        title,
        tag("header", tag("h1", title), tag("p.muted", " · ".join(filter(None, facts)))),
        *cards.verdict(model, figures),
        *([*tests, *rules, *measured] if model.objective == "gain" else [*measured, *rules]),
        _accuracy(estimator, X, y, evaluation),
        cards.who(model),
        cards.stability(model),
        cards.path(model),
        _coefficients(estimator),
        *([] if model.objective == "gain" else tests),
        None if X is None else _shapley(estimator, X),
        _notes(model, figures),
    )
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def _question(estimator: "ConditionalRegressor") -> str:
    model = estimator.model_
    mu = model.certificate.mu if model.certificate else estimator._parameters.mu
    asked = [f"μ = {mu:g}" if model.searched else "a given condition"]
    asked += ["log scale"] * (model.scale == "log") + ["where the equation differs"] * (model.objective == "gain")
    return " · ".join(asked)


def _accuracy(estimator: "ConditionalRegressor", X: Any, y: Any, evaluation: Evaluation | None) -> Element | None:
    pictures = []
    reading = "Points on the dashed line are predicted exactly. Outside the condition, the global fit predicts."
    if held_out := (evaluation.held_out if evaluation else estimator.held_out_):
        caption = f"Predicted against actual values, on {'the new' if evaluation else 'held-out'} rows. {reading}"
        pictures.append(picture(partial(plots.draw_predictions, estimator.model_, held_out), caption))
    elif X is not None and y is not None:
        caption = f"Predicted against actual values, on rows that the fit may have seen. {reading}"
        pictures.append(picture(partial(plots.plot_predictions, estimator, X, y), caption))
    if evaluation is None and estimator.figures_ is not None and estimator.figures_.curve:
        caption = (
            "Held-out error against coverage. Each point is a search at another μ: "
            "choose the largest coverage whose error you can accept."
            + " The band is wider at this fit, where it also allows for luck in the final rule."
            * (estimator.figures_.source == "folds")
        )
        pictures.append(picture(partial(plots.plot_coverage_curve, estimator), caption))
    return tag("section", tag("h2", "How well it predicts"), tag("div.pair", *pictures)) if pictures else None


def _coefficients(estimator: "ConditionalRegressor") -> Element:
    model = estimator.model_
    fits = (*model.rules, model.global_fit)
    header = ["Predictor", *map(str.capitalize, plots.rule_labels(len(model.rules))), "Global fit"]
    coefs = np.array([fit.coef for fit in fits]).T
    effects = np.abs(coefs).max(axis=1) * [predictor.spread for predictor in model.predictors]
    rows: list[list[Content]] = [[tag("i", "intercept"), *(number_text(fit.intercept) for fit in fits)]]
    order = [place for place in np.argsort(-effects, kind="stable") if coefs[place].any()]
    rows += [[model.predictors[place].label, *map(number_text, coefs[place])] for place in order]
    plot = None
    if order:
        caption = "The coefficients on one scale. Each is multiplied by its predictor's standard deviation in all rows."
        height = 1.3 + (0.1 + 0.1 * len(fits)) * min(len(order), _LISTED)
        plot = picture(partial(plots.plot_coefficients, estimator, top=_LISTED), caption, height)
    layout = "div.pair" if len(model.rules) == 1 else "div.stack"
    return tag(
        "section", tag("h2", "Coefficients"), tag(layout, tag("div", *folded_table(header, rows, _LISTED + 1)), plot)
    )


def _shapley(estimator: "ConditionalRegressor", X: Any) -> Element | None:
    frame = estimator.model_.align(X)
    frame = frame.iloc[np.random.default_rng(0).permutation(len(frame))[:_EXPLAINED_ROWS]]
    explanation = estimator.explain(frame)
    if not explanation.values.any():
        return None
    # A row on which the condition counts, far from the typical one but not the farthest, which may be a freak.
    switching = np.abs(explanation.through_condition).sum(axis=1)
    pool = np.flatnonzero(switching >= switching.mean() / 2)
    row = pool[np.abs(explanation.values[pool]).sum(axis=1).argsort()[len(pool) * 3 // 4]]
    height = 1.7 + 0.28 * min(explanation.values.any(axis=0).sum(), 10)
    overall = f"What moves the predictions, over {len(frame):,} rows."
    example = f"From the typical row's prediction to that of row {frame.index[row]}."
    return tag(
        "section",
        tag("h2", "What each column does"),
        tag(
            "p",
            "Exact Shapley values share out the difference between a row's prediction and the typical row's. A column "
            "acts through the condition when it changes which equation applies, and through the coefficients when it "
            "is a predictor in that equation.",
            " They are on the log scale, where 0.1 is about 10%." if estimator.model_.scale == "log" else None,
        ),
        tag(
            "div.pair",
            picture(partial(plots.plot_importance, explanation), overall, height),
            picture(partial(plots.plot_waterfall, explanation[row], frame.iloc[row]), example, height),
        ),
    )


def _notes(model: Model, figures: Figures | None) -> Element | None:
    notes = list(model.notices)
    if figures is not None and figures.source == "folds":
        repeated = "the whole search" if model.searched else "the fit of the equation"
        notes.append(
            f"For the held-out figures, {repeated} was repeated without each fold, and tested on that fold. The "
            "equations above are fitted on all rows."
            + " The intervals allow for how far the folds' rules differ from this one."
            * bool(model.searched and figures.plain_error)
        )
    if figures is not None and figures.plain_error is not None:
        notes.append(
            "The best plain fit is the closer of the global fit and one additive equation for all rows that may use "
            "every column, categories included, and resists outliers."
        )
    if model.scale == "log":
        notes.append("The equations give the logarithm, so a prediction is a median and not a mean.")
    if any(len(rule.terms) > 1 for rule in model.rules):
        notes.append("A row may meet several terms.")
    if model.incomplete_rows:
        notes.append(missing_cells(model.incomplete_rows, {column.name: column.missing for column in model.columns}))
    return tag("section.notes", tag("h2", "Notes"), tag("ul", *(tag("li", note) for note in notes))) if notes else None
