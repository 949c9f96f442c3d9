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
from torch_clr.tabular.model.measures import Estimate
from torch_clr.tabular.model.rules import Rule
from torch_clr.tabular.present import plots
from torch_clr.tabular.present.markup import Content, page, picture, table, tag
from torch_clr.tabular.present.summary import equation_pieces

if TYPE_CHECKING:
    from torch_clr.tabular.estimator import ConditionalRegressor

_LISTED = 12
_EXPLAINED_ROWS = 2000


def write_report(
    estimator: "ConditionalRegressor",
    path: str | os.PathLike[str],
    X: Any = None,
    y: Any = None,
    *,
    source: str | None = None,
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
    """
    model = estimator._fitted()
    title = f"{'A rule' if len(model.rules) == 1 else 'Rules'} for {model.target}"
    facts = [source, f"{model.rows:,} rows", f"μ = {estimator.mu:g}", f"torch-clr {__version__}"]
    text = page(
        title,
        tag("header", tag("h1", title), tag("p.muted", " · ".join(filter(None, facts)))),
        *_headline(model),
        *(_rule(model, index) for index in range(len(model.rules))),
        _accuracy(estimator, X, y),
        _coefficients(estimator),
        None if X is None else _shapley(estimator, X),
        _notes(model),
    )
    with replacing(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def _headline(model: Model) -> list[Element]:
    if (figures := model.figures) is None:
        statement = "No verdict: the rule was not tested on held-out rows, and its training figures flatter it."
        basis = "On the training rows"
        coverage = sum(rule.coverage for rule in model.rules)
        squares = sum(rule.coverage * rule.error**2 for rule in model.rules if rule.rows)
        tiles = [
            _tile("Coverage", f"{coverage:.1%}"),
            _tile("Error, covered rows", number_text(np.sqrt(squares / coverage))),
            _tile("Global fit, all rows", number_text(model.global_fit.error)),
        ]
    else:
        statement, basis, share = figures.statement, "On held-out rows, with 95% intervals", figures.coverage
        tiles = [
            _tile("Coverage", f"{share.value:.1%}", f"{share.low:.1%} to {share.high:.1%}"),
            _error_tile("Error, covered rows", figures.error),
            _error_tile("Global fit, same rows", figures.global_error),
            _error_tile("Global fit, all rows", figures.global_error_all),
        ]
    return [
        tag(f"p.verdict {figures.verdict if figures else 'untested'}", statement),
        tag("dl.tiles", *tiles),
        tag("p.muted basis", f"{basis}. Every error is a root mean square, in the units of {model.target}."),
    ]


def _tile(label: str, value: str, interval: str | None = None) -> Element:
    return tag("div", tag("dt", label), tag("dd.value", value), interval and tag("dd.muted", interval))


def _error_tile(label: str, error: Estimate) -> Element:
    return _tile(label, number_text(error.value), f"{number_text(error.low)} to {number_text(error.high)}")


def _rule(model: Model, index: int) -> Element:
    rule, held_out = model.rules[index], model.figures.rules[index] if model.figures else None
    header = ["Otherwise, where" if index else "Where", "Rows", "Training error"]
    terms = [_term(term.phrases(), place) for place, term in enumerate(rule.condition.terms)]
    rows: list[list[Content]] = [
        [label, f"{fit.rows:,}", number_text(fit.error)] for label, fit in zip(terms, rule.terms, strict=True)
    ]
    rows.append(["The whole rule", f"{rule.rows:,}", number_text(rule.error)])
    remark = f"It covers {rule.coverage:.1%} of the table."
    if held_out is not None:
        header.append("Held-out error")
        for row, error in zip(rows, [*held_out.term_errors, held_out.error.value], strict=True):
            row.append(number_text(error))
        if np.isfinite(radius := held_out.radius(0.9)):
            remark += f" About nine in ten new rows that it covers fall within ±{number_text(radius)} of the equation."
    return tag(
        "section.rule",
        tag("h2", "The rule" if len(model.rules) == 1 else f"Rule {index + 1}"),
        table(header, rows if len(terms) > 1 else [[terms[0], *rows[-1][1:]]]),
        _equation(model, rule),
        tag("p.muted", remark),
        style=f"--accent: {plots.rule_colour(index)}",
    )


def _equation(model: Model, rule: Rule) -> Element:
    pieces = equation_pieces(model, rule)
    equation = tag("p.equation", *(item for piece in pieces for item in (tag("span", piece), " ")))
    if len(pieces) <= _LISTED + 2:
        return equation
    return tag("details", tag("summary", f"The equation, with {len(pieces) - 1} predictors"), equation)


def _term(phrases: list[str], place: int) -> Element:
    content: list[Content] = [tag("b", "or ") if place else None]
    for index, phrase in enumerate(phrases or ["always true"]):
        content += [" and " if index else None, tag("code", phrase)]
    return tag("span.term", *content)


def _accuracy(estimator: "ConditionalRegressor", X: Any, y: Any) -> Element | None:
    pictures = []
    reading = "Points on the dashed line are predicted exactly. Outside the condition, the global fit predicts."
    if estimator.held_out_ is not None:
        caption = f"Predicted against actual values, on held-out rows. {reading}"
        pictures.append(picture(partial(plots.plot_predictions, estimator), caption))
    elif X is not None and y is not None:
        caption = f"Predicted against actual values, on rows that the fit may have seen. {reading}"
        pictures.append(picture(partial(plots.plot_predictions, estimator, X, y), caption))
    if estimator.figures_ is not None and estimator.figures_.curve:
        caption = (
            "Held-out error against coverage. Each point is a search at another μ: "
            "choose the largest coverage whose error you can accept."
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
    rows += [[model.predictors[p].label, *map(number_text, coefs[p])] for p in np.argsort(-effects, kind="stable")]
    listed, rest = rows[: _LISTED + 1], rows[_LISTED + 1 :]
    more = tag("details", tag("summary", f"{len(rest)} more"), table(header, rest)) if rest else None
    plot = None
    if model.predictors:
        caption = "The coefficients on one scale. Each is multiplied by its predictor's standard deviation."
        height = 1.3 + (0.1 + 0.1 * len(fits)) * (len(listed) - 1)
        plot = picture(partial(plots.plot_coefficients, estimator, top=_LISTED), caption, height)
    layout = "div.pair" if len(model.rules) == 1 else "div.stack"
    return tag("section", tag("h2", "Coefficients"), tag(layout, tag("div", table(header, listed), more), plot))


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
        ),
        tag(
            "div.pair",
            picture(partial(plots.plot_importance, explanation), overall, height),
            picture(partial(plots.plot_waterfall, explanation[row], frame.iloc[row]), example, height),
        ),
    )


def _notes(model: Model) -> Element | None:
    notes = list(model.notices)
    if model.figures is not None:
        sample = "" if model.figures.rows == model.rows else f" of a sample of {model.figures.rows:,} rows"
        notes.append(
            f"For the held-out figures, the whole search was repeated without each of {model.figures.folds} folds"
            f"{sample}, and tested on that fold. The equations are fitted on all rows."
        )
    if any(len(rule.terms) > 1 for rule in model.rules):
        notes.append(
            "A row may meet several terms. The held-out error of a whole rule also counts rows that a fold's rule "
            "covered and none of these terms does."
        )
    if model.incomplete_rows:
        notes.append(missing_cells(model.incomplete_rows, {column.name: column.missing for column in model.columns}))
    return tag("section.notes", tag("h2", "Notes"), tag("ul", *(tag("li", note) for note in notes))) if notes else None
