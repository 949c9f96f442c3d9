"""The look that all the plots share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

_RULE_COLOURS = ("#1f66c1", "#d9730d", "#12866f", "#9c4dcc", "#c4375a", "#7a6a12")
GLOBAL_COLOUR, INK, _LINE_COLOUR = "#8a93a0", "#333a45", "#d9dde3"
# The ticks within each decade, for an axis that spans more than so many decades.
_LOG_TICKS: list[tuple[float, Sequence[float]]] = [(2, (1,)), (0.6, (1, 2, 5)), (0.35, (1, 1.5, 2, 3, 5, 7))]
# Without these, a name with two dollar signs is typeset as mathematics.
AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def rule_colour(index: int) -> str:
    """The index -1 stands for the rows that no rule covers."""
    return _RULE_COLOURS[index % len(_RULE_COLOURS)] if index >= 0 else GLOBAL_COLOUR


def styled(ax: Axes | None, grid: Any) -> Axes:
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
    """Write 150000 as 150k, in one unit for all the ticks."""

    def label(value: float, _: int | None) -> str:
        ends = np.abs(axis.get_view_interval())
        size = abs(value) if axis.get_scale() == "log" else ends.max()
        unit, suffix = next(
            each for each in [(1e9, "bn"), (1e6, "M"), (1e3, "k"), (1, "")] if each[0] == 1 or size >= max(each[0], 1e4)
        )
        return "0" if abs(value) < 1e-12 * size else f"{value / unit:.10g}{suffix}".replace("-", "−")

    axis.set_major_formatter(FuncFormatter(label))


def label_rows(ax: Axes, labels: list[str]) -> None:
    ax.set_yticks(range(len(labels)), labels, **AS_TEXT)
    ax.set_ylim(max(len(labels), 1) - 0.4, -0.6)
    ax.spines["left"].set_visible(False)


def with_legend(ax: Axes, columns: int = 3) -> Axes:
    spacing: dict[str, Any] = {"borderpad": 0, "columnspacing": 1, "handlelength": 1.2, "handletextpad": 0.5}
    ax.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=columns, frameon=False, **spacing)
    return ax


def with_diagonal(ax: Axes, ends: np.ndarray, is_logarithmic: bool = False) -> None:
    """Draw the line on which both axes are equal, between two `ends`."""
    ax.plot(ends, ends, color=INK, linewidth=0.7, linestyle=(0, (4, 3)))
    if is_logarithmic:
        ax.set(xscale="log", yscale="log")
    for axis in (ax.xaxis, ax.yaxis):
        if is_logarithmic:
            decades = np.log10(ends[1] / max(ends[0], 1e-300))
            steps = next((steps for span, steps in _LOG_TICKS if decades > span), range(1, 10))
            axis.set_major_locator(LogLocator(subs=steps))
            axis.set_minor_formatter(NullFormatter())
        shorten_ticks(axis)
