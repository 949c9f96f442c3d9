"""Pictures of a fitted `ConditionalRegressor`. Each draws on `ax`, or on a new figure, and returns the axes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter

from torch_clr.explain.explanation import Explanation, RuleExplanation
from torch_clr.support.checks import require_count
from torch_clr.tabular.coding.labels import cell_text, number_text, shortened
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import HeldOut
from torch_clr.tabular.present.wording import target_text

if TYPE_CHECKING:
    from torch_clr.tabular.estimators.conditional import ConditionalRegressor

_RULE_COLOURS = ("#1f66c1", "#d9730d", "#12866f", "#9c4dcc", "#c4375a", "#7a6a12")
_GLOBAL_COLOUR, _LINE_COLOUR = "#8a93a0", "#d9dde3"
_PART_COLOURS = {"through the condition": "#e0a030", "through the coefficients": "#27496d"}
_MOST_POINTS = 4000
# Without these, a name with two dollar signs is typeset as mathematics.
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def plot_coefficients(estimator: "ConditionalRegressor", *, ax: Axes | None = None, top: int = 12) -> Axes:
    """Each rule's coefficients beside the global fit's, for the `top` predictors with the largest effects.

    A coefficient is multiplied by its predictor's standard deviation, so that all are in the target's units.
    """
    require_count("top", top)
    model, ax = estimator._fitted(), _styled(ax, "x")
    spreads = np.array([predictor.spread for predictor in model.predictors])
    effects = np.array([rule.coef for rule in (*model.rules, model.global_fit)]) * spreads
    order = np.argsort(-np.abs(effects).max(axis=0), kind="stable")[: min(top, effects.any(axis=0).sum())]
    labels = [*rule_labels(len(model.rules)), "global fit"]
    colours = [*map(rule_colour, range(len(model.rules))), _GLOBAL_COLOUR]
    height = 0.76 / len(labels)
    for index, (effect, label, colour) in enumerate(zip(effects, labels, colours, strict=True)):
        ax.barh(np.arange(len(order)) - 0.38 + (index + 0.5) * height, effect[order], height, color=colour, label=label)
    ax.axvline(0, color=_GLOBAL_COLOUR, linewidth=0.8)
    _label_rows(ax, [shortened(model.predictors[place].label, 24) for place in order])
    ax.set_xlabel(f"effect on {shortened(target_text(model), 20)}\nof one standard deviation", **_AS_TEXT)
    return _with_legend(ax, columns=2)


def plot_predictions(
    estimator: "ConditionalRegressor", X: Any = None, y: Any = None, *, ax: Axes | None = None
) -> Axes:
    """Predicted against actual values, inside the rules and outside, where the global fit predicts.

    The rows are `X` and `y` if they are given, and otherwise the held-out ones of a fit with `folds`.
    """
    model = estimator._fitted()
    if X is not None and y is not None:
        match, predicted = model.apply(X)
        actual = np.asarray(y, float).reshape(predicted.shape)
        return draw_predictions(model, HeldOut(actual, predicted, predicted, match >= 0, np.ones(len(match))), ax)
    if X is None and y is None and estimator.held_out_ is not None:
        return draw_predictions(model, estimator.held_out_, ax)
    raise ValueError("pass both X and y, or neither if the estimator was just fitted with folds, such as folds=5")


def draw_predictions(model: Model, rows: HeldOut, ax: Axes | None) -> Axes:
    actual, predicted, covered = rows.actual, rows.predicted, rows.covered
    ax = _styled(ax, "both")
    shown = np.random.default_rng(0).permutation(len(actual)) < _MOST_POINTS
    for side, label, colour in [(~covered, "outside", _GLOBAL_COLOUR), (covered, "inside", _RULE_COLOURS[0])]:
        points = actual[side & shown], predicted[side & shown]
        ax.scatter(*points, s=11, color=colour, alpha=0.55, linewidths=0, label=label, rasterized=True)
    ends = np.array([actual.min(), actual.max()])
    ax.plot(ends, ends, color="#333a45", linewidth=0.7, linestyle=(0, (4, 3)))
    if model.scale == "log":
        ax.set(xscale="log", yscale="log")
    for axis in (ax.xaxis, ax.yaxis):
        if model.scale == "log":
            decades = np.log10(ends[1] / max(ends[0], 1e-300))
            axis.set_major_locator(
                LogLocator(subs=(1,) if decades > 2 else (1, 2, 5) if decades > 0.6 else range(1, 10))
            )
            axis.set_minor_formatter(NullFormatter())
        _shorten_ticks(axis)
    ax.set_xlabel(f"actual {shortened(model.target, 30)}", **_AS_TEXT)
    ax.set_ylabel(f"predicted {shortened(model.target, 30)}", **_AS_TEXT)
    return _with_legend(ax, markerscale=2)


def plot_coverage_curve(estimator: "ConditionalRegressor", *, ax: Axes | None = None) -> Axes:
    """The held-out error against the coverage, with 95% bands. It needs a fit with `folds` and `curve`."""
    model = estimator._fitted()
    if model.figures is None or not model.figures.curve:
        raise ValueError("the curve is measured during the fit: pass folds and curve, such as folds=5, curve=True")
    ax = _styled(ax, "both")
    points = sorted(model.figures.curve, key=lambda point: point.coverage.value)
    coverage = [point.coverage.value for point in points]
    shown: Any = np.expm1 if model.scale == "log" else np.asarray
    for errors, label, colour in [
        ([point.global_error for point in points], "global fit, same rows", _GLOBAL_COLOUR),
        ([point.error for point in points], "rule" if len(model.rules) == 1 else "rules", _RULE_COLOURS[0]),
    ]:
        values, low, high = shown(np.array([[error.value, error.low, error.high] for error in errors]).T)
        ax.plot(coverage, values, "o-", markersize=4, color=colour, label=label)
        ax.fill_between(coverage, low, high.clip(max=3 * np.nanmax(values)), color=colour, alpha=0.15, linewidth=0)
    chosen = model.figures.coverage.value, shown(np.array(model.figures.error.value))
    ax.plot(*chosen, "o", markersize=11, markerfacecolor="none", color="#333a45", label="this fit")
    ax.set(xlim=(0, 1.03), ylim=(0, None), xlabel="coverage")
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    if model.scale == "log":
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        _shorten_ticks(ax.yaxis)
    ax.set_ylabel(f"held-out error in {shortened(model.target, 24)}", **_AS_TEXT)
    return _with_legend(ax)


def plot_importance(explanation: Explanation, *, ax: Axes | None = None, top: int = 10) -> Axes:
    """The mean size of each column's Shapley value over many rows, for the `top` columns."""
    require_count("top", top)
    if explanation.values.ndim != 2:
        raise ValueError(f"explanation must be of many rows, got values of shape {tuple(explanation.values.shape)}")
    ax = _styled(ax, "x")
    sizes = {label: np.abs(part).mean(axis=0) for label, part in _parts(explanation.numpy()).items()}
    order = _largest(np.sum(list(sizes.values()), axis=0))[:top]
    left = np.zeros(len(order))
    for label, size in sizes.items():
        ax.barh(range(len(order)), size[order], 0.66, left, color=_PART_COLOURS.get(label), label=label)
        left = left + size[order]
    _label_rows(ax, [shortened(explanation.names[place], 24) for place in order])
    ax.set_xlabel("mean size of the Shapley value")
    return _with_legend(ax, columns=1)


def plot_waterfall(explanation: Explanation, cells: Any = None, *, ax: Axes | None = None, top: int = 10) -> Axes:
    """The steps from the base value to the prediction of one row, as in `estimator.explain(X)[0]`.

    `cells` labels the steps with the row's own values, as in `X.iloc[0]`. Columns past the `top` share one step.
    """
    require_count("top", top)
    if explanation.values.ndim != 1:
        raise ValueError("explanation must be of one row: pass explanation[row]")
    explanation, ax = explanation.numpy(), _styled(ax, "x")
    parts = _parts(explanation)
    order = _largest(np.abs(list(parts.values())).sum(axis=0))
    groups = [[place] for place in order[:top]] + ([list(order[top:])] if len(order) > top else [])
    totals = np.array([explanation.values[group].sum() for group in groups])
    edges = explanation.base_value + np.append(0, totals.cumsum())
    _draw_steps(ax, edges[:-1], {label: [part[group].sum() for group in groups] for label, part in parts.items()})
    ax.vlines(edges, np.arange(len(edges)), np.arange(len(edges)) + 1, color=_GLOBAL_COLOUR, linewidth=0.8)
    ax.plot(edges[[0, -1]], [0, len(edges)], "o", color="#333a45", markersize=5)
    ax.use_sticky_edges = False
    # The labels on both sides leave this plot narrow.
    ax.locator_params(axis="x", nbins=3)
    figures = [number_text(edges[0]), *(number_text(total, signed=True) for total in totals), number_text(edges[-1])]
    for row, figure in enumerate(figures):
        ax.text(1.02, row, figure, transform=ax.get_yaxis_transform(), verticalalignment="center")
    _label_rows(ax, ["base value", *(_step_label(explanation.names, group, cells) for group in groups), "prediction"])
    return _with_legend(ax, columns=1)


def rule_labels(count: int) -> list[str]:
    return ["rule"] if count == 1 else [f"rule {number}" for number in range(1, count + 1)]


def rule_colour(index: int) -> str:
    return _RULE_COLOURS[index % len(_RULE_COLOURS)]


def _parts(explanation: Explanation) -> dict[str, np.ndarray]:
    if isinstance(explanation, RuleExplanation):
        return dict(zip(_PART_COLOURS, [explanation.through_condition, explanation.through_coefficients], strict=True))
    return {"Shapley value": explanation.values}


def _largest(sizes: np.ndarray) -> np.ndarray:
    """The places of the sizes that are more than rounding, largest first."""
    return np.argsort(-sizes, kind="stable")[: (sizes > 1e-12 * sizes.max(initial=0)).sum()]


def _draw_steps(ax: Axes, starts: np.ndarray, parts: dict[str, list[float]]) -> None:
    """One bar for each step, from row 1 on. Its parts may pull opposite ways, so they share the row's height."""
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


def _styled(ax: Axes | None, grid: Any) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(layout="constrained").add_subplot()
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(_GLOBAL_COLOUR)
    ax.grid(axis=grid, color=_LINE_COLOUR, linewidth=0.6)
    ax.set_axisbelow(True)
    ax.tick_params(length=0, pad=5)
    ax.locator_params(axis="x", nbins=5)
    _shorten_ticks(ax.xaxis)
    return ax


def _shorten_ticks(axis: Axis) -> None:
    """Write 150000 as 150k, in one unit for all the ticks."""

    def label(value: float, _: int | None) -> str:
        ends = np.abs(axis.get_view_interval())
        size = abs(value) if axis.get_scale() == "log" else ends.max()
        unit, suffix = next(
            each for each in [(1e9, "bn"), (1e6, "M"), (1e3, "k"), (1, "")] if each[0] == 1 or size >= max(each[0], 1e4)
        )
        return "0" if abs(value) < 1e-12 * size else f"{value / unit:.10g}{suffix}".replace("-", "−")

    axis.set_major_formatter(FuncFormatter(label))


def _label_rows(ax: Axes, labels: list[str]) -> None:
    ax.set_yticks(range(len(labels)), labels, **_AS_TEXT)
    ax.set_ylim(max(len(labels), 1) - 0.4, -0.6)
    ax.spines["left"].set_visible(False)


def _with_legend(ax: Axes, columns: int = 3, markerscale: float = 1) -> Axes:
    spacing: dict[str, Any] = {"borderpad": 0, "columnspacing": 1, "handlelength": 1.2, "handletextpad": 0.5}
    ax.legend(
        loc="lower right", bbox_to_anchor=(1, 1), ncols=columns, frameon=False, markerscale=markerscale, **spacing
    )
    return ax
