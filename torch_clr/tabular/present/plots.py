"""Pictures of a fitted estimator. Each draws on `ax`, or on a new figure, and returns the axes."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import astuple
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from torch_clr.explain.explanation import Explanation, RuleExplanation
from torch_clr.support.checks import require_count
from torch_clr.support.notices import shortened
from torch_clr.tabular.effects import effects_of
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Estimate, HeldOut
from torch_clr.tabular.present import drawings, wording
from torch_clr.tabular.present.column_plots import draw_effect, extra_height
from torch_clr.tabular.present.drawings import AS_TEXT, GLOBAL_COLOUR, INK, label_rows, rule_colour, styled, with_legend
from torch_clr.tabular.present.formatting import cell_text, number_text

if TYPE_CHECKING:
    from torch_clr.tabular.estimators.rule_estimator import RuleEstimator
    from torch_clr.tabular.present.summary import Evaluation

_PART_COLOURS = {"through the condition": "#e0a030", "through the coefficients": "#27496d"}
_PLOTTED_COLUMNS, _PLOT_HEIGHT = 12, 2.9
_CLOSE = 0.07  # points of the coverage curve share a label if they are within this share of both axes
_NO_ROWS = "pass both X and y, or neither if the estimator was just fitted with folds, such as folds=5"


def plot_effects(estimator: "RuleEstimator", columns: Sequence[Any] | None = None, *, ax: Any = None) -> Figure:
    """Plot each column's whole effect, with a curve for each segment and the distribution of the rows beneath.

    Under a log or logit link the effects are marked as factors. `estimator.effects()` has them as numbers.
    With several classes, a column has a plot for each score that it moves.

    Parameters
    ----------
    columns : list of column names, optional
        By default the twelve columns with the largest effects, or as many as there are axes.
    ax : Axes or array of Axes, optional
        One for each column. By default they are made on a new figure.

    Returns
    -------
    Figure

    Raises
    ------
    ValueError
        If no equation reads one of the columns, or there are fewer axes than columns.
    """
    model = estimator._fitted()
    outputs, axes = effects_of(model, estimator._predicts_outside), None if ax is None else np.ravel(ax)
    effects = sorted((each for own in outputs for each in own.columns), key=lambda each: -each.size())
    if columns is None:
        effects = effects[: _PLOTTED_COLUMNS if axes is None else len(axes)]
    else:
        names = [columns] if isinstance(columns, str) else [*map(str, columns)]
        if unread := set(names) - {each.column.name for each in effects}:
            raise ValueError(f"no equation reads the column {min(unread)!r}, so it has no effect to plot")
        effects = [each for name in names for each in effects if each.column.name == name]
    if not effects:
        raise ValueError("there is no effect to plot: no equation reads a column")
    if axes is None:
        from matplotlib import pyplot

        across, down = min(len(effects), 3), math.ceil(len(effects) / 3)
        figure = pyplot.figure(figsize=(3.6 * across, _PLOT_HEIGHT * down), layout="constrained")
        axes = np.array([figure.add_subplot(down, across, place + 1) for place in range(len(effects))])
    if len(axes) < len(effects):
        raise ValueError(f"ax must have one Axes for each of the {len(effects)} plots, got {len(axes)}")
    for effect, own in zip(effects, axes, strict=False):
        title = effect.column.name + f", on {effect.model.target}" * bool(model.scores)
        draw_effect(effect, own).set_title(textwrap.fill(title, 32), loc="left", **AS_TEXT)
        if len(own.get_legend_handles_labels()[1]) > 1:
            own.legend(fontsize="small", frameon=False)
    if ax is None:
        figure.set_figheight(down * (_PLOT_HEIGHT + max(map(extra_height, axes))))
    return axes[0].figure.figure  # the whole figure, also if the axes lie in a subfigure


def plot_coefficients(estimator: "RuleEstimator", *, ax: Axes | None = None, top: int = 12) -> Axes:
    """Plot each rule's slopes beside those of one equation for all rows, for the `top` predictors by their effect.

    A bar is a slope times its predictor's standard deviation. A column may have several terms, of which no single one
    tells what the column does: `plot_effects` shows their sum.

    Returns
    -------
    Axes

    Raises
    ------
    ValueError
        If `top` is not a count, or the model has several classes.
    """
    require_count("top", top)
    if (model := estimator._fitted()).scores:
        raise ValueError("plot_coefficients does not draw a model of several classes: use plot_effects")
    ax = styled(ax, "x")
    fits = [(wording.part_name(model, at), rule_colour(at), rule) for at, rule in enumerate(model.rules)]
    fits += [("other rows", INK, model.rest)] if model.rest else []
    fits.append(("global fit", GLOBAL_COLOUR, model.global_fit))
    slopes = np.array([fit.coef for *_, fit in fits]) * [each.spread for each in model.predictors]
    order, height = _largest(np.abs(slopes).max(0))[:top], 0.76 / len(fits)
    for place, (label, colour, _) in enumerate(fits):
        rows = np.arange(len(order)) - 0.38 + (place + 0.5) * height
        ax.barh(rows, slopes[place, order], height, color=colour, label=label)
    label_rows(ax, [model.label(model.predictors[place]) for place in order])
    ax.set_xlabel("slope times standard deviation")
    return with_legend(ax, columns=2)


def plot_predictions(
    estimator: "RuleEstimator", X: Any = None, y: Any = None, *, ax: Axes | None = None, exposure: Any = None
) -> Axes:
    """Plot actual against predicted values, inside the rules and outside. A target of labels gets `plot_calibration`.

    Each point is the mean of ten or more rows with similar predictions, and its bar reaches one standard deviation of
    their errors each way. No single row is drawn.

    The rows are `X` and `y` if they are given, and otherwise the held-out ones of a fit with `folds` or `confirm`.

    Returns
    -------
    Axes

    Raises
    ------
    ValueError
        If there are too few rows for a group, or if the fit had an exposure and `X` comes without one.
    """
    model = estimator._fitted()
    if model.family.predicts_probabilities:
        return plot_calibration(estimator, X, y, ax=ax, exposure=exposure)
    if X is not None and y is not None:
        return drawings.draw_predictions(model, predicted_rows(model, X, y, exposure), ax)
    if X is None and y is None and estimator.held_out_ is not None:
        return drawings.draw_predictions(model, estimator.held_out_, ax)
    raise ValueError(_NO_ROWS)


def predicted_rows(model: Model, X: Any, y: Any, exposure: Any) -> HeldOut:
    """Return the given rows' targets and predictions as a `HeldOut` for plotting, with weights of 1.

    Its `global_predicted` only repeats the model's own predictions.
    """
    match, predicted = model.apply(X, exposure)
    actual = np.asarray(y, float).reshape(predicted.shape)
    return HeldOut(actual, predicted, predicted, match >= 0, np.ones(len(match)))


def plot_calibration(
    estimator: "RuleEstimator", X: Any = None, y: Any = None, *, ax: Axes | None = None, exposure: Any = None
) -> Axes:
    """Plot the observed mean or rate against the predicted one, in up to ten groups of rows, with 95% intervals.

    The rows are `X` and `y` if they are given, and otherwise the held-out ones of a fit with `folds` or `confirm`.

    Returns
    -------
    Axes

    Raises
    ------
    ValueError
        If there are no rows to plot, or if the fit had an exposure and `X` comes without one.
    """
    model = estimator._fitted()
    if X is not None and y is not None:
        return drawings.draw_calibration(model, estimator.evaluate(X, y, exposure=exposure), ax)
    if X is None and y is None and model.figures is not None and model.figures.calibration:
        return drawings.draw_calibration(model, model.figures, ax)
    raise ValueError(_NO_ROWS)


def plot_coverage_curve(estimator: "RuleEstimator", *, ax: Axes | None = None) -> Axes:
    """Plot the held-out error against the coverage, with 95% bands. Each point is labelled with its `mu`.

    Returns
    -------
    Axes

    Raises
    ------
    ValueError
        Unless the fit had `folds` and `curve`, which a model of every row has no use for.
    """
    model = estimator._fitted()
    if model.covers_all:
        raise ValueError("segments cover every row, so they have no curve of coverages: see ConditionalRegressor")
    if model.figures is None or not model.figures.curve:
        raise ValueError("the curve is measured during the fit: pass folds and curve, such as folds=5, curve=True")
    ax, figures = styled(ax, "both"), model.figures
    points = sorted(figures.curve, key=lambda point: point.coverage.value)
    coverage = [point.coverage.value for point in points]
    for errors, label, colour in [
        ([point.global_error for point in points], "global fit, same rows", GLOBAL_COLOUR),
        ([point.error for point in points], "rule" if len(model.rules) == 1 else "rules", rule_colour(0)),
    ]:
        values, low, high = _draw_errors(ax, model, coverage, errors, label, colour)
        ax.fill_between(coverage, low, high, color=colour, alpha=0.15, linewidth=0)
    chosen = figures.coverage.value, wording.shown_errors(model, figures.error.value)
    ax.plot(*chosen, "o", markersize=11, markerfacecolor="none", color=INK, label="this fit")
    is_apart = (np.diff(coverage) > _CLOSE) | (np.abs(np.diff(values)) > _CLOSE * np.nanmax(values))
    for close in np.split(np.arange(len(points)), np.flatnonzero(is_apart) + 1):
        text = ", ".join(f"{mu:g}" for mu in sorted(points[place].mu for place in close))
        spot = coverage[close[-1]], values[close].min()
        ax.annotate(text, spot, (4, -7), textcoords="offset points", fontsize="small", ha="left", va="top")
    ax.set(xlim=(0, 1.08), ylim=(0, None), xlabel="coverage, with each point labelled by its μ")
    ax.set_ylabel(f"held-out {wording.error_noun(model)} in {shortened(model.target, 24)}")
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return with_legend(ax)


def _draw_errors(
    ax: Axes, model: Model, spots: Any, errors: Sequence[Estimate], label: str, colour: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw a line through the errors, and return their values and the ends of their intervals on the plot's scale.

    An upper end is cut short if it would dwarf the line.
    """
    values, low, high = wording.shown_errors(model, np.transpose([astuple(each) for each in errors]))
    ax.plot(spots, values, "o-", markersize=4, color=colour, label=label)
    if model.family.has_relative_errors:
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    return values, low, high.clip(max=3 * np.nanmax(values))


def plot_periods(evaluation: "Evaluation", *, ax: Axes | None = None) -> Axes:
    """Plot the error and the bias of an evaluation in each period, beside the held-out error at training.

    Returns
    -------
    Axes

    Raises
    ------
    ValueError
        Unless the evaluation had `time`.
    """
    if not evaluation.periods:
        raise ValueError("the evaluation has no periods: pass time to evaluate, such as time=table['month']")
    ax, model, periods = styled(ax, "y"), evaluation.model, evaluation.periods
    places, noun, colour = np.arange(len(periods)), wording.error_noun(model), rule_colour(0)
    _, low, high = _draw_errors(ax, model, places, [each.error for each in periods], noun, colour)
    ax.vlines(places, low, high, color=colour, linewidth=1)
    if evaluation.error_at_training is not None:
        then = float(wording.shown_errors(model, evaluation.error_at_training.value))
        ax.axhline(then, color=colour, linewidth=0.9, linestyle=drawings.DASHES, label="at training")
    # A bias is in the target's units, so it shares the axis only with an error that is in those units too.
    scale = ax if wording.has_no_link(model) else ax.twinx()
    scale.bar(places, [each.bias.value for each in periods], 0.5, color=rule_colour(1), alpha=0.35, label="bias")
    scale.axhline(0, color=GLOBAL_COLOUR, linewidth=0.8)
    ax.set_xticks(places, [wording.quantity_text(each.first) for each in periods], rotation=45, ha="right", **AS_TEXT)
    ax.set(xlabel="start of the period", ylabel=f"{noun}{' and bias' * (scale is ax)} in {shortened(model.target, 24)}")
    if scale is not ax:
        scale.set_ylabel("bias (bars)", color=rule_colour(1))
        scale.spines["top"].set_visible(False)
        ax.set_ylim(bottom=0)
    return with_legend(ax)


def plot_importance(explanation: Explanation, *, ax: Axes | None = None, top: int = 10) -> Axes:
    """Plot the mean size of each column's Shapley value over many rows, for the `top` columns.

    Returns
    -------
    Axes

    Raises
    ------
    ValueError
        If the explanation is of one row.
    """
    require_count("top", top)
    if explanation.values.ndim != 2:
        raise ValueError(f"explanation must be of many rows, got values of shape {tuple(explanation.values.shape)}")
    ax = styled(ax, "x")
    sizes = {label: np.abs(part).mean(axis=0) for label, part in _parts(explanation.numpy()).items()}
    order = _largest(np.sum(list(sizes.values()), axis=0))[:top]
    left = np.zeros(len(order))
    for label, size in sizes.items():
        ax.barh(range(len(order)), size[order], 0.66, left, color=_PART_COLOURS.get(label), label=label)
        left = left + size[order]
    label_rows(ax, [explanation.names[place] for place in order])
    ax.set_xlabel("mean size of the Shapley value")
    return with_legend(ax, columns=1)


def plot_waterfall(explanation: Explanation, cells: Any = None, *, ax: Axes | None = None, top: int = 10) -> Axes:
    """Plot the steps from the base value to the prediction of one row, as in `estimator.explain(X)[0]`.

    `cells` labels the steps with the row's own values, as in `X.iloc[0]`. Columns past the `top` share one step.

    Returns
    -------
    Axes

    Raises
    ------
    ValueError
        If the explanation is of many rows.
    """
    require_count("top", top)
    if explanation.values.ndim != 1:
        raise ValueError("explanation must be of one row: pass explanation[row]")
    explanation, ax = explanation.numpy(), styled(ax, "x")
    parts = _parts(explanation)
    order = _largest(np.abs(list(parts.values())).sum(axis=0))
    groups = [[place] for place in order[:top]] + ([list(order[top:])] if len(order) > top else [])
    totals = np.array([explanation.values[group].sum() for group in groups])
    edges = explanation.base_value + np.append(0, totals.cumsum())
    _draw_steps(ax, edges[:-1], {label: [part[group].sum() for group in groups] for label, part in parts.items()})
    ax.vlines(edges, np.arange(len(edges)), np.arange(len(edges)) + 1, color=GLOBAL_COLOUR, linewidth=0.8)
    ax.plot(edges[[0, -1]], [0, len(edges)], "o", color=INK, markersize=5)
    ax.use_sticky_edges = False
    # The labels on both sides leave this plot narrow.
    ax.locator_params(axis="x", nbins=3)
    figures = [number_text(edges[0]), *(number_text(total, signed=True) for total in totals), number_text(edges[-1])]
    for row, figure in enumerate(figures):
        ax.text(1.02, row, figure, transform=ax.get_yaxis_transform(), verticalalignment="center")
    label_rows(ax, ["base value", *(_step_label(explanation.names, group, cells) for group in groups), "prediction"])
    return with_legend(ax, columns=1)


def _parts(explanation: Explanation) -> dict[str, np.ndarray]:
    """Return the Shapley values by their label in the legend: in two parts for a rule, and otherwise whole."""
    if isinstance(explanation, RuleExplanation):
        return dict(zip(_PART_COLOURS, [explanation.through_condition, explanation.through_coefficients], strict=True))
    return {"Shapley value": explanation.values}


def _largest(sizes: np.ndarray) -> np.ndarray:
    """Return the indices of the sizes that are more than rounding error, the largest first."""
    return np.argsort(-sizes, kind="stable")[: (sizes > 1e-12 * sizes.max(initial=0)).sum()]


def _draw_steps(ax: Axes, starts: np.ndarray, parts: dict[str, list[float]]) -> None:
    """Draw a bar for each step of a waterfall, from its position in `starts`.

    `parts` maps each label of the legend to its amount in every step. The parts of a step may have opposite signs, so
    they share the bar's height.
    """
    steps = np.array(list(parts.values()))
    visible = np.abs(steps) > 1e-12 * np.abs(steps).max(initial=0)
    heights = 0.66 * visible / visible.sum(axis=0).clip(min=1)
    tops = np.arange(len(starts)) + 0.67 + heights.cumsum(axis=0) - heights
    lefts = starts + steps.cumsum(axis=0) - steps
    for label, top, step, height, left in zip(parts, tops, steps, heights, lefts, strict=True):
        ax.barh(top, step, height, left, align="edge", color=_PART_COLOURS.get(label), label=label)


def _step_label(names: Sequence[str], group: list[int], cells: Any) -> str:
    if len(group) > 1:
        return f"{len(group)} other columns"
    name = names[group[0]]
    if cells is None:
        return shortened(name, 24)
    row = {str(key): cell for key, cell in cells.items()} if hasattr(cells, "items") else {}
    return f"{shortened(name, 16)} = {shortened(cell_text(row[name] if name in row else list(cells)[group[0]]), 12)}"
