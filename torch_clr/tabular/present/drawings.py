"""The drawings of a fitted model that the public plots and the report use, and the look that all plots share."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, PercentFormatter

from torch_clr.support.notices import shortened
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import (
    LEAST_GROUP_ROWS,
    Band,
    CalibrationPoint,
    CurvePoint,
    Figures,
    HeldOut,
    NewRowFigures,
)
from torch_clr.tabular.present import wording

_RULE_COLOURS = ("#1f66c1", "#d9730d", "#12866f", "#9c4dcc", "#c4375a", "#7a6a12")
_CLASS_COLOURS = colormaps["tab20"](np.r_[0:20:2, 1:20:2])
GLOBAL_COLOUR, INK, _LINE_COLOUR = "#8a93a0", "#333a45", "#d9dde3"
# Without these, a name with two dollar signs is typeset as mathematics.
AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_MOST_GROUPS = 15
_BESIDE: dict[str, Any] = {"textcoords": "offset points", "fontsize": "small"}
# Points of the curve share a label if they are within this share of both axes.
_CLOSE = 0.07
# Positive values that span more than this factor are plotted on a logarithmic scale.
_WIDE_SPAN = 30

Point = CalibrationPoint | Band


def can_group(rows: HeldOut) -> bool:
    """Return whether the covered or the uncovered rows are enough for one point of `draw_predictions`."""
    return bool(max(rows.covered.sum(), (~rows.covered).sum()) >= LEAST_GROUP_ROWS)


def draw_predictions(model: Model, rows: HeldOut, ax: Axes | None) -> Axes:
    """Draw actual against predicted means in groups of rows. No single row is drawn, since plots are handed on."""
    if not can_group(rows):
        raise ValueError(
            f"the plot shows groups of rows, and needs at least {LEAST_GROUP_ROWS} inside or outside the rules"
        )
    ax, is_logarithmic = styled(ax, "both"), model.family.has_relative_errors
    drawn: list[float] = []
    for side, label, colour in [(~rows.covered, "uncovered", GLOBAL_COLOUR), (rows.covered, "covered", rule_colour(0))]:
        if side.sum() >= LEAST_GROUP_ROWS:
            predicted, actual, low, high = groups = _grouped(rows[side], is_logarithmic)
            ax.vlines(predicted, low, high, color=colour, linewidth=2.5, alpha=0.45)
            ax.plot(predicted, actual, "o", markersize=4.5, color=colour, label=label)
            drawn.extend(groups.ravel())
    _draw_diagonal(ax, np.array([min(drawn), max(drawn)]), is_logarithmic)
    ax.set_xlabel(f"predicted {shortened(model.target, 30)}", **AS_TEXT)
    ax.set_ylabel(f"actual {shortened(model.target, 30)}", **AS_TEXT)
    return ax if model.covers_all else with_legend(ax)


def _grouped(rows: HeldOut, is_logarithmic: bool) -> np.ndarray:
    """Cut the rows into G groups of rising prediction, and return a (4, G) array of their figures.

    Those are the mean prediction, the mean target, and that mean less and plus the residuals' standard deviation. With
    `is_logarithmic` they are worked out on the log scale, and converted back.
    """
    values = np.log([rows.predicted, rows.actual]) if is_logarithmic else np.array([rows.predicted, rows.actual])
    count, figures = min(len(rows.actual) // LEAST_GROUP_ROWS, _MOST_GROUPS), []
    for group in np.array_split(rows.predicted.argsort(kind="stable"), count):
        predicted, actual = np.average(values[:, group], 1, rows.weight[group])
        errors = values[1, group] - values[0, group] - (actual - predicted)
        spread = np.sqrt(np.average(errors**2, weights=rows.weight[group]))
        figures.append([predicted, actual, actual - spread, actual + spread])
    return np.exp(figures).T if is_logarithmic else np.transpose(figures)


def by_event(points: Sequence[Point]) -> Iterator[tuple[str, Any, np.ndarray]]:
    """Yield the label, the colour and the figures of each class's points, or of all the points if they have no class.

    The figures are (4, n): the predicted mean, the observed mean, and the two ends of its interval.
    """
    for place, (event, own) in enumerate(groupby(points, lambda point: point.event)):
        colour = rule_colour(0) if event is None else _CLASS_COLOURS[place % len(_CLASS_COLOURS)]
        yield str(event), colour, np.array([[each.predicted, *astuple(each.observed)] for each in own]).T


def draw_calibration(model: Model, figures: Figures, ax: Axes | None) -> Axes:
    """Draw the observed against the predicted mean of each calibration group, with 95% intervals."""
    ax, are_shares, drawn = styled(ax, "both"), wording.predicts_shares(model), list(by_event(figures.calibration))
    for label, colour, (predicted, observed, low, high) in drawn:
        # Matplotlib leaves a label out of the legend if it starts with an underscore.
        ax.plot(predicted, observed, "o", markersize=5, color=colour, label=" " + shortened(label, 20))
        ax.vlines(predicted, low, high, color=colour, linewidth=1)
    values = np.hstack([each for *_, each in drawn])
    ends = np.array([values[:2].min(), values[:2].max()])
    _draw_diagonal(ax, ends, values.min() > 0 and ends[1] > _WIDE_SPAN * ends[0] and not are_shares)
    for axis, side in ((ax.xaxis, "predicted"), (ax.yaxis, "observed")):
        axis.set_label_text(f"{side} {_mean_label(model)}", **AS_TEXT)
        if are_shares:
            axis.set_major_formatter(PercentFormatter(1))
    return with_legend(ax, 3 if max(len(label) for label, *_ in drawn) < 12 else 2) if model.scores else ax


def draw_periods(model: Model, figures: NewRowFigures, ax: Axes | None) -> Axes:
    """Draw each period's error with its 95% interval, the held-out error at training, and each period's bias."""
    ax, periods, noun = styled(ax, "y"), figures.periods, wording.error_noun(model)
    places = np.arange(len(periods))
    values, low, high = wording.shown_errors(model, np.array([astuple(each.error) for each in periods]).T)
    ax.plot(places, values, "o-", markersize=4, color=rule_colour(0), label=noun)
    ax.vlines(places, low, high.clip(max=3 * values.max()), color=rule_colour(0), linewidth=1)
    if figures.error_at_training is not None:
        then = float(wording.shown_errors(model, figures.error_at_training.value))
        ax.axhline(then, color=rule_colour(0), linewidth=0.9, linestyle=(0, (4, 3)), label="at training")
    # A bias is in the target's units, so it shares the axis only with an error that is in those units too.
    scale = ax if wording.has_no_link(model) else ax.twinx()
    bars = scale.bar(places, [each.bias.value for each in periods], 0.5, color=rule_colour(1), alpha=0.35, label="bias")
    scale.axhline(0, color=GLOBAL_COLOUR, linewidth=0.8)
    ax.set_xticks(places, [wording.quantity_text(each.first) for each in periods], rotation=45, ha="right", **AS_TEXT)
    ax.set_xlabel("start of the period")
    ax.set_ylabel(f"{noun}{' and bias' * (scale is ax)} in {shortened(model.target, 24)}", **AS_TEXT)
    if scale is not ax:
        scale.set_ylabel("bias (bars)", color=bars[0].get_facecolor()[:3])
        scale.spines["top"].set_visible(False)
        ax.set_ylim(bottom=0)
    if model.family.has_relative_errors:
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    return with_legend(ax)


def draw_curve(model: Model, figures: Figures, ax: Axes | None) -> Axes:
    """Draw the held-out errors of the rule and of the global fit against the coverage, with 95% bands."""
    ax, points = styled(ax, "both"), sorted(figures.curve, key=lambda point: point.coverage.value)
    coverage = [point.coverage.value for point in points]
    for errors, label, colour in [
        ([point.global_error for point in points], "global fit, same rows", GLOBAL_COLOUR),
        ([point.error for point in points], "rule" if len(model.rules) == 1 else "rules", rule_colour(0)),
    ]:
        values, low, high = wording.shown_errors(model, np.array([[e.value, e.low, e.high] for e in errors]).T)
        ax.plot(coverage, values, "o-", markersize=4, color=colour, label=label)
        ax.fill_between(coverage, low, high.clip(max=3 * np.nanmax(values)), color=colour, alpha=0.15, linewidth=0)
    chosen = figures.coverage.value, wording.shown_errors(model, figures.error.value)
    ax.plot(*chosen, "o", markersize=11, markerfacecolor="none", color=INK, label="this fit")
    for group in _close_groups(points):
        text = ", ".join(f"{mu:g}" for mu in sorted(point.mu for point in group))
        spot = group[-1].coverage.value, float(wording.shown_errors(model, min(each.error.value for each in group)))
        ax.annotate(text, spot, (4, -7), ha="left", va="top", **_BESIDE)
    ax.set(xlim=(0, 1.08), ylim=(0, None), xlabel="coverage, with each point labelled by its μ")
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    if model.family.has_relative_errors:
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        shorten_ticks(ax.yaxis)
    ax.set_ylabel(f"held-out {wording.error_noun(model)} in {shortened(model.target, 24)}", **AS_TEXT)
    return with_legend(ax)


def _close_groups(points: list[CurvePoint]) -> list[list[CurvePoint]]:
    """Return the curve's points in runs of neighbours that are close enough to share one label."""
    spots = np.array([[point.coverage.value, point.error.value] for point in points])
    gaps = np.abs(np.diff(spots, axis=0)) / [1, np.nanmax(spots[:, 1]) or 1]
    starts = [0, *(np.flatnonzero((gaps > _CLOSE).any(axis=1)) + 1), len(points)]
    return [points[start:stop] for start, stop in pairwise(starts)]


def _mean_label(model: Model) -> str:
    """Return the label of an axis that has means of the target, or its rates."""
    return f"{wording.mean_noun(model)} of " * (model.exposure is None) + shortened(wording.outcome_text(model), 24)


def rule_colour(index: int) -> str:
    """Return the colour of the rule with this index, or the grey of the uncovered rows for -1."""
    return _RULE_COLOURS[index % len(_RULE_COLOURS)] if index >= 0 else GLOBAL_COLOUR


def styled(ax: Axes | None, grid: Any) -> Axes:
    """Return the axes in the shared style, with grid lines on the axis `grid`. If `ax` is None, make a new figure."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(layout="constrained").add_subplot()
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color(GLOBAL_COLOUR)
    ax.grid(axis=grid, color=_LINE_COLOUR, linewidth=0.6)
    ax.set_axisbelow(True)
    ax.tick_params(length=0, pad=5)
    ax.locator_params(axis="x", nbins=5)
    shorten_ticks(ax.xaxis)
    return ax


def shorten_ticks(axis: Axis) -> None:
    """Set the axis to label its ticks in short form, such as 150k for 150000."""

    def label(value: float, _: int | None) -> str:
        ends = np.abs(axis.get_view_interval())
        size = abs(value) if axis.get_scale() == "log" else ends.max()
        unit, suffix = next(
            each for each in [(1e9, "bn"), (1e6, "M"), (1e3, "k"), (1, "")] if each[0] == 1 or size >= max(each[0], 1e4)
        )
        return "0" if abs(value) < 1e-12 * size else f"{value / unit:.10g}{suffix}".replace("-", "−")

    axis.set_major_formatter(FuncFormatter(label))


def label_rows(ax: Axes, labels: list[str]) -> None:
    """Label the rows of a horizontal bar chart, from the top down. A long label is wrapped."""
    ax.set_yticks(range(len(labels)), [textwrap.fill(shortened(each, 64), 32) for each in labels], **AS_TEXT)
    ax.set_ylim(max(len(labels), 1) - 0.4, -0.6)
    ax.spines["left"].set_visible(False)


def with_legend(ax: Axes, columns: int = 3) -> Axes:
    """Add a legend above the axes, and return the axes."""
    spacing: dict[str, Any] = {"borderpad": 0, "columnspacing": 1, "handlelength": 1.2, "handletextpad": 0.5}
    for text in ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=columns, frameon=False, **spacing).texts:
        text.set(**AS_TEXT)
    return ax


def round_factors(low: float, high: float) -> np.ndarray:
    """Return a few round numbers from `low` to `high`, for the marks of a logarithmic axis."""
    if (decades := np.log10(high) - np.log10(low)) < 0.7:
        ticks = np.array(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]).tick_values(low, high))
    else:
        steps = (1, 2, 5) if decades < 1.8 else (1, 3) if decades < 3 else (1,)
        ticks = np.array(LogLocator(subs=steps, numticks=7).tick_values(low, high))
    return ticks[(ticks >= low) & (ticks <= high)]


def _draw_diagonal(ax: Axes, ends: np.ndarray, is_logarithmic: bool = False) -> None:
    """Draw the line on which both axes are equal, between two `ends`."""
    ax.plot(ends, ends, color=INK, linewidth=0.7, linestyle=(0, (4, 3)))
    if is_logarithmic:
        ax.set(xscale="log", yscale="log")
        ax.set(xticks=round_factors(*ax.get_xlim()), yticks=round_factors(*ax.get_ylim()))
        ax.minorticks_off()
    shorten_ticks(ax.xaxis)
    shorten_ticks(ax.yaxis)
