"""The report's sections with a small plot for each column: the effects, and actual against expected."""

import math
from collections.abc import Callable
from functools import partial
from itertools import groupby

import numpy as np
from matplotlib.axes import Axes

from torch_clr.tabular.effects import ColumnEffect, Effects, has_factors
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Band, CalibrationPoint, Figures
from torch_clr.tabular.present import drawings, sections, wording
from torch_clr.tabular.present.column_plots import MOST_PLOTTED_LEVELS, draw_bands, draw_effect, extra_height
from torch_clr.tabular.present.document import Block, Detail, Paragraph, Plot, Section, TextTable, remark
from torch_clr.tabular.present.formatting import number_text
from torch_clr.tabular.present.wording import effect_text, mean_text

# The columns past these are only in the table. Several classes share this number between them.
_PLOTTED_EFFECTS, _LEAST_PLOTTED = 30, 3
_TABLED_VALUES = 8
_HEIGHT, _WIDTH = 2.6, 3.3


def _small_plot(draw: Callable[[Axes], Axes], title: str, caption: str = "") -> Plot:
    """Return one column's plot, which grows to hold long labels."""
    return Plot(lambda ax: ax.figure.set_figheight(_HEIGHT + extra_height(draw(ax))), caption, _HEIGHT, _WIDTH, title)


def effect_plots(effects: Effects, count: int) -> list[Plot]:
    """Return a small plot for each of the `count` columns with the largest effects."""
    plots = []
    for each in effects.columns[:count]:
        levels = len(each.levels)
        caption = f"base {each.text(each.base)}"
        caption += ", also in a condition" * (each.column.name in effects.model.in_conditions)
        caption += f", the commonest of {levels:,} levels" * (levels > MOST_PLOTTED_LEVELS)
        plots.append(_small_plot(partial(draw_effect, each), each.column.name, caption))
    return plots


def effect_sections(model: Model, outputs: list[Effects]) -> list[Section]:
    """Return a section of plots and tables for each output (a class's score, or the target) that a column affects."""
    most, found = max(_PLOTTED_EFFECTS // len(outputs), _LEAST_PLOTTED), []
    read, ranges = [each for each in outputs if each.columns], sections.effect_ranges(model, outputs).blocks
    for each in read:
        blocks = _effect_blocks(each, most)
        if ranges and each is read[-1]:
            blocks.append(Detail(ranges, fold="The lowest and the highest effects"))
        found.append(Section(blocks, "What each column does", f"to {each.model.target}" * (len(outputs) > 1)))
    return found


def _effect_blocks(effects: Effects, most: int) -> list[Block]:
    """Return blocks with each segment's base prediction, plots of the `most` largest effects, and a table of all."""
    model, count = effects.model, len(effects.columns)
    use = "Multiply a row's base by its factors." if has_factors(model) else "Add a row's effects to its base."
    lead = f"Each plot is a column's whole {wording.effect_noun(model)}. {use}"
    bars = "The bars show where the training rows lie." * bool(model.distributions)
    colours = "An effect holds within a segment, and a black curve is the same in all." * (len(effects.parts) > 1)
    others = f"The {count - most} smallest effects are only in the table." * (count > most)
    header = ["Column", "Value", *(wording.part_title(model, part) for part in effects.parts)]
    table = TextTable(header, [row for each in effects.columns for row in _effect_rows(each)], words=2)
    plots = Detail(effect_plots(effects, most), layout="tiled")
    folded = Detail([table], fold="The rating table" if has_factors(model) else "The effects as a table")
    return [remark(lead, bars, colours, others), _bases(effects), plots, folded]


def _bases(effects: Effects) -> Block:
    """Return a table of each segment's condition and its prediction on the base row, or a paragraph for one segment.

    The base row has the median of each number, and the commonest level of each category.
    """
    model, rows = effects.model, []
    for part, base in zip(effects.parts, effects.bases, strict=True):
        terms = [" and ".join(each.phrases(brief=True)) for each in model.rules[part].condition.terms] * (part >= 0)
        where = " or ".join(f"({each})" if len(terms) > 1 and " and " in each else each for each in terms)
        value = effect_text(model, base).removeprefix("×").removeprefix("+")
        rows.append([wording.part_name(model, part), where or "otherwise", value])
    header = ["", "Where" + " (the first that holds)" * (len(rows) > 2), "Base" + " odds" * model.family.has_events]
    if model.covers_all and len(rows) == 1:
        return Paragraph(f"{header[-1]}: {rows[0][-1]}", "lead")
    return TextTable(header, rows, parts=effects.parts, words=2)


def _effect_rows(effect: ColumnEffect) -> list[list[str]]:
    """Return the table's rows for one column: every level, or a number's bends and a few round values."""
    cells = effect.distribution[0]
    present = cells[~np.isnan(cells)]
    if effect.column.categorical:
        listed = np.array(list(dict.fromkeys([effect.base, *effect.levels, *present])))
    else:
        bends = [each.knot for each in effect.predictors if each.transform == "bend"]
        spaced = [*present[:: math.ceil(len(present) / _TABLED_VALUES)], present[-1], *bends]
        listed = np.union1d([*spaced, effect.base], effect.single_values)
    listed, rows = np.append(listed, cells[np.isnan(cells)]), []
    for cell, values in zip(listed, effect.at(listed).T, strict=True):
        label = effect.text(cell) + " (base)" * bool(cell == effect.base)
        rows.append([effect.column.name, label, *(effect_text(effect.model, each) for each in values)])
    return rows


def actual_section(model: Model, figures: Figures | None) -> Section:
    """Return the section that sets actual against expected means: by decile of the prediction, and by column.

    The section has no blocks if there are no held-out figures.
    """
    if figures is None or not figures.calibration:
        return Section([])
    events = [list(own) for _, own in groupby(figures.calibration, lambda each: each.event)]
    noun, count, gap = wording.mean_noun(model), len(events[0]), "Difference" if wording.has_no_link(model) else "Ratio"
    header = ["Class"] * bool(model.scores) + ["Actual", "Expected", gap]
    deciles = [[str(place + 1), *_compared(model, each)] for own in events for place, each in enumerate(own)]
    groups = TextTable(["Decile" if count == 10 else "Group", *header], deciles, count, words=len(header) - 2)
    outcome = "each class of " * bool(model.scores) + wording.outcome_text(model)
    basis = f"The {noun} of {outcome}, on {wording.basis_text(model, figures)}."
    star = "A * marks an actual value whose 95% interval misses the expected one, as one in twenty does by chance."
    caption = "In groups of rising prediction. The 95% interval of each actual value should reach the dashed line."
    plot = Plot(partial(drawings.draw_calibration, model, figures), caption)
    blocks: list[Block] = [remark(basis, star), Detail([plot, groups], layout="pair")]
    if figures.by_column:
        columns = groupby(figures.by_column, lambda band: band.column)
        plots = [_small_plot(partial(draw_bands, model, [*bands]), name) for name, bands in columns]
        rows = [[each.column, each.label, f"{each.share:.1%}", *_compared(model, each)] for each in figures.by_column]
        text = f"By column. The dots are the actual {noun}s, the dashes the expected ones, and the bars the rows."
        table = TextTable(["Column", "Values", "Rows", *header], rows, words=2)
        blocks += [remark(text), Detail(plots, layout="tiled"), Detail([table], fold="The figures by column")]
    return Section(blocks, "Actual against expected")


def _compared(model: Model, group: Band | CalibrationPoint) -> list[str]:
    """Return a table's cells for one group: any class, the actual and expected means, and their difference or ratio.

    A * marks a group whose 95% interval misses the expected mean.
    """
    actual, expected = group.observed, group.predicted
    is_missed = actual.low < actual.high and not actual.low <= expected <= actual.high
    if wording.has_no_link(model):
        gap = number_text(actual.value - expected, signed=True)
    else:
        gap = f"{actual.value / expected:.2f}" if expected else "unknown"
    event = [] if group.event is None else [str(group.event)]
    return [*event, mean_text(model, actual.value), mean_text(model, expected), gap + " *" * is_missed]
