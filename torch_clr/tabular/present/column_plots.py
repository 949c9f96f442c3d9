"""The small plots of single columns: each one's effect, and actual against expected in bands of its values."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from torch_clr.support.notices import shortened
from torch_clr.tabular.effects import ColumnEffect, has_factors
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Band
from torch_clr.tabular.present import drawings, wording
from torch_clr.tabular.present.drawings import AS_TEXT, GLOBAL_COLOUR, INK, rule_colour, styled

MOST_PLOTTED_LEVELS = 14
# The distribution of the rows takes this share of a plot's height.
_STRIP = 0.17
# This many characters fit side by side under a plot. Longer labels of groups are slanted, or else stand upright.
_AXIS_CHARACTERS, _LONGEST_SLANTED, _LONGEST_LABEL, _MOST_LINES = 30, 18, 80, 3
_INCHES_A_CHARACTER = 0.062


def draw_effect(effect: ColumnEffect, ax: Axes) -> Axes:
    """Draw one column's effect, with a curve for each segment over its own rows, and the rows' distribution beneath."""
    (cells, shares), is_number, ax = effect.distribution, not effect.column.categorical, styled(ax, "y")
    if is_number:
        present = cells[~np.isnan(cells)]
        width = np.ptp(present) / (len(present) - 1) if len(present) > 1 else 1.0
        spots = np.nan_to_num(cells, nan=present[-1] + max(np.ptp(present) / 3, width))
    else:
        kept = np.sort(np.argsort(-shares.sum(0) - (cells == effect.base), kind="stable")[:MOST_PLOTTED_LEVELS])
        kept = kept[np.argsort(~(cells[kept] >= 0), kind="stable")]
        cells, shares, spots, width = cells[kept], shares[:, kept], np.arange(len(kept), dtype=float), 0.75
    occupied = [effect.occupied(place) for place in range(len(effect.parts))]
    values = effect.at(every := np.unique(np.concatenate(occupied)))
    # The first segment that has the same curve as each.
    twins = np.isclose(values[:, None], values, atol=1e-9 * np.abs(values).max(initial=0)).all(2).argmax(1)
    is_shared = not twins.any()
    curves = [every] if is_shared else occupied
    for place, own in enumerate(curves):
        part = effect.parts[place]
        colour, name = (INK, None) if is_shared else (rule_colour(part), wording.part_name(effect.model, part))
        # A curve that repeats an earlier one is dashed, and points stand side by side, so that none is hidden.
        line, dashes = own[~np.isnan(own) & is_number], "-" if twins[place] == place else (2 * place, (3, 3))
        marker = "." if len(line) == 1 or len(cells) == 2 or len(effect.single_values) else ""
        ax.plot(line, effect.at(line)[place], color=colour, label=name, linewidth=1.8, linestyle=dashes, marker=marker)
        is_point = (np.isnan(cells) & np.isnan(own).any()) | (np.isin(cells, own) & (not is_number))
        shift = (place - (len(curves) - 1) / 2) * width / max(len(curves), 4)
        ax.plot(spots[is_point] + shift, effect.at(cells[is_point])[place], "o", color=colour, ms=6 - len(curves) / 4)
    ax.axhline(0, color=GLOBAL_COLOUR, linewidth=0.8, zorder=1)
    _draw_strip(ax, spots, shares, width, [rule_colour(part) for part in effect.parts], has_factors(effect.model))
    if is_number:
        _mark_numbers(ax, effect, present, spots[np.isnan(cells)])
    else:
        _mark_groups(ax, [str(effect.value(cell)) for cell in cells])
    return ax


def draw_bands(model: Model, bands: Sequence[Band], ax: Axes) -> Axes:
    """Draw the actual means of a column's bands with 95% intervals, the expected means, and the rows' shares."""
    ax, events = styled(ax, "y"), list(drawings.by_event(bands))
    bands = bands[: len(bands) // len(events)]
    spots = np.arange(len(bands), dtype=float)
    for _, colour, (expected, actual, low, high) in events:
        dashes, dots = (colour, colour) if model.scores else (rule_colour(1), INK)
        ax.plot(spots, expected, "_", markersize=15, markeredgewidth=2, color=dashes)
        ax.plot(spots, actual, "o", markersize=4, color=dots)
        ax.vlines(spots, low, high, color=dots, linewidth=0.9)
    _draw_strip(ax, spots, np.array([[each.share for each in bands]]), 0.75, [GLOBAL_COLOUR], as_factors=False)
    if model.family.predicts_probabilities:
        ax.yaxis.set_major_formatter(lambda share, _: f"{100 * share:.10g}%")
    _mark_groups(ax, [each.label for each in bands])
    return ax


def _draw_strip(
    ax: Axes, spots: np.ndarray, shares: np.ndarray, width: float, colours: Sequence[str], as_factors: bool
) -> None:
    """Draw the (S, n) `shares` as stacked bars at the n positions `spots`, under what has been drawn.

    This also sets the limits of both axes, and the ticks of the vertical one. With `as_factors`, that axis holds
    logarithms, and its ticks are labelled with round factors, such as ×2.
    """
    (low, high), heights = ax.get_ylim(), _STRIP * shares / (shares.sum(0).max() or 1)
    # One outline for each segment is drawn many times as fast as a bar for each bin.
    edges, tops = np.add.outer(spots, [-0.46 * width, 0.46 * width]).ravel(), heights.cumsum(0)
    for colour, top, height in zip(colours, tops, heights, strict=True):
        upper, lower = (np.column_stack([each, 0 * each]).ravel()[:-1] for each in (top, top - height))
        ax.stairs(upper, edges, baseline=lower, fill=True, color=colour, alpha=0.4, transform=ax.get_xaxis_transform())
    if as_factors:
        with np.errstate(over="ignore"):
            factors = drawings.round_factors(*np.exp([max(low, -700), min(high, 700)]))
        ax.set_yticks(np.log(factors), [f"×{each:g}" for each in factors])
    else:
        ticks = np.array(MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(low, high))
        ax.set_yticks(ticks[(ticks >= low) & (ticks <= high)])
    ax.set_ylim(low - (high - low) * _STRIP / (1 - _STRIP) * shares.any(), high)
    ax.set_xlim(edges[0] - width / 4, edges[-1] + width / 4)


def _mark_numbers(ax: Axes, effect: ColumnEffect, present: np.ndarray, missing: np.ndarray) -> None:
    """Put ticks on the horizontal axis: round numbers or dates, and "missing" if any cell is.

    `present` has the rising centres of the histogram's bins, and `missing` the position of the missing cells, if any.
    """
    if effect.column.kind == "date":
        ticks = present[len(present) // 8 :: math.ceil(len(present) / 3)]
        labels = [effect.text(tick).replace(" ", "\n") for tick in ticks]
    else:
        locator = MaxNLocator(5, steps=[1, 2, 5, 10], integer=not (present % 1).any())
        ticks = np.array(locator.tick_values(present[0], present[-1]))
        ticks = ticks[(ticks >= ax.get_xlim()[0]) & (ticks <= present[-1])]
        labels = ax.xaxis.get_major_formatter().format_ticks(ticks.tolist())
    # The missing cells take a quarter of the axis.
    needed = len(labels) * max((len(line) for each in labels for line in each.splitlines()), default=0)
    step = max(math.ceil(needed * (1 + len(missing) / 3) / _AXIS_CHARACTERS), 1)
    ticks, labels = ticks[::step], labels[::step]
    ax.set_xticks([*ticks, *missing], [*labels, *["missing"] * len(missing)])


def _mark_groups(ax: Axes, labels: Sequence[str]) -> None:
    """Label the groups along the horizontal axis: in a few horizontal lines if they fit, and otherwise rotated."""
    labels = [shortened(" ".join(each.split()), _LONGEST_LABEL) for each in labels]
    room = _AXIS_CHARACTERS // len(labels)
    wrapped = [textwrap.wrap(each, room + 2, break_long_words=False) for each in labels]
    style: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    if all(len(lines) <= _MOST_LINES and max(map(len, lines), default=0) <= room + 2 * (room > 5) for lines in wrapped):
        labels, style = ["\n".join(lines) for lines in wrapped], {}
    elif max(map(len, labels)) > _LONGEST_SLANTED:
        style = {"rotation": 90}
    ax.set_xticks(range(len(labels)), labels, fontsize="small", **style, **AS_TEXT)


def extra_height(ax: Axes) -> float:
    """Return the inches that a small plot needs for slanted or upright labels, beyond its usual height."""
    heights = [len(each.get_text()) * math.sin(math.radians(each.get_rotation())) for each in ax.get_xticklabels()]
    return _INCHES_A_CHARACTER * max(heights, default=0)
