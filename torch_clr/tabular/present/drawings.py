"""The look that all plots share, and the drawings of actual against predicted values in groups of rows."""

import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator, MaxNLocator, PercentFormatter

from torch_clr.support.notices import shortened
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import (
    LEAST_GROUP_ROWS,
    Band,
    CalibrationPoint,
    Figures,
    HeldOut,
)
from torch_clr.tabular.present import wording

_RULE_COLOURS = ("#1f66c1", "#d9730d", "#12866f", "#9c4dcc", "#c4375a", "#7a6a12")
_CLASS_COLOURS = colormaps["tab20"](np.r_[0:20:2, 1:20:2])
GLOBAL_COLOUR, INK, _LINE_COLOUR = "#8a93a0", "#333a45", "#d9dde3"
# Without these, a name with two dollar signs is typeset as mathematics.
AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}
_MOST_GROUPS = 15
DASHES = (0, (4, 3))
# Positive values that span more than this factor are plotted on a logarithmic scale.
_WIDE_SPAN = 30

# A label, a colour, and the (4, n) figures of n groups of rows: the predicted mean, the observed mean, and the two ends
# of a bar around that.
Groups = tuple[str, Any, np.ndarray]


def can_group(rows: HeldOut) -> bool:
    """Return whether the covered or the uncovered rows are enough for one point of `draw_predictions`."""
    return bool(max(rows.covered.sum(), (~rows.covered).sum()) >= LEAST_GROUP_ROWS)


def draw_predictions(model: Model, rows: HeldOut, ax: Axes | None) -> Axes:
    """Draw actual against predicted means in groups of rows. No single row is drawn, since plots are handed on."""
    if not can_group(rows):
        needed = f"at least {LEAST_GROUP_ROWS} inside or outside the rules"
        raise ValueError(f"the plot shows groups of rows, and needs {needed}")
    is_logarithmic, groups = model.family.has_relative_errors, []
    for side, label, colour in [(~rows.covered, "uncovered", GLOBAL_COLOUR), (rows.covered, "covered", rule_colour(0))]:
        if side.sum() >= LEAST_GROUP_ROWS:
            groups.append((label, colour, _grouped(rows[side], is_logarithmic)))
    ax, target = _draw_groups(groups, is_logarithmic, ax), shortened(model.target, 30)
    ax.set(xlabel=f"predicted {target}", ylabel=f"actual {target}")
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


def by_event(points: Sequence[CalibrationPoint | Band]) -> Iterator[Groups]:
    """Yield each class's points with their confidence intervals, or all the points if they have no class."""
    for place, (event, own) in enumerate(groupby(points, lambda point: point.event)):
        colour = rule_colour(0) if event is None else _CLASS_COLOURS[place % len(_CLASS_COLOURS)]
        yield str(event), colour, np.array([[each.predicted, *astuple(each.observed)] for each in own]).T


def draw_calibration(model: Model, figures: Figures, ax: Axes | None) -> Axes:
    """Draw the observed against the predicted mean of each calibration group, with 95% intervals."""
    are_shares, groups = model.family.predicts_probabilities, list(by_event(figures.calibration))
    values = np.hstack([each for *_, each in groups])
    is_wide = values.min() > 0 and values[:2].max() > _WIDE_SPAN * values[:2].min()
    ax = _draw_groups(groups, is_wide and not are_shares, ax)
    mean = f"{wording.mean_noun(model)} of " * (model.exposure is None) + shortened(wording.outcome_text(model), 24)
    ax.set(xlabel=f"predicted {mean}", ylabel=f"observed {mean}")
    for axis in (ax.xaxis, ax.yaxis) if are_shares else ():
        axis.set_major_formatter(PercentFormatter(1))
    return with_legend(ax, 3 if max(len(label) for label, *_ in groups) < 12 else 2) if model.scores else ax


def _draw_groups(groups: Sequence[Groups], is_logarithmic: bool, ax: Axes | None) -> Axes:
    """Draw each group's observed against its predicted mean, with its bar, and the line on which the two are equal."""
    ax = styled(ax, "both")
    for label, colour, (predicted, observed, low, high) in groups:
        # Matplotlib leaves a label out of the legend if it starts with an underscore.
        ax.plot(predicted, observed, "o", markersize=4.5, color=colour, label=" " + shortened(label, 20))
        ax.vlines(predicted, low, high, color=colour, linewidth=1.5, alpha=0.6)
    means = np.hstack([values[:2] for *_, values in groups])
    ax.plot([means.min(), means.max()], [means.min(), means.max()], color=INK, linewidth=0.7, linestyle=DASHES)
    if is_logarithmic:
        ax.set(xscale="log", yscale="log")
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_ticks(round_factors(*axis.get_view_interval()))
            axis.set_major_formatter(partial(_tick_text, axis))
        ax.minorticks_off()
    return ax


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
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(partial(_tick_text, axis))
        axis.label.set(**AS_TEXT)
    return ax


def _tick_text(axis: Axis, value: float, _: int | None) -> str:
    """Return the label of one of the axis's ticks in short form, such as 150k for 150000."""
    size = abs(value) if axis.get_scale() == "log" else np.abs(axis.get_view_interval()).max()
    unit, suffix = (1e9, "bn") if size >= 1e9 else (1e6, "M") if size >= 1e6 else (1e3, "k") if size >= 1e4 else (1, "")
    return "0" if abs(value) < 1e-12 * size else f"{value / unit:.10g}{suffix}".replace("-", "−")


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
