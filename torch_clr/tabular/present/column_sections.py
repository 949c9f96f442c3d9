"""The report's sections with a small plot for each column: the effects, and actual against expected."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import groupby

import numpy as np

from torch_clr.tabular.coding.labels import number_text
from torch_clr.tabular.effects import ColumnEffect, Effects, has_factors
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Band, CalibrationPoint, Figures
from torch_clr.tabular.present import drawings, wording
from torch_clr.tabular.present.column_plots import MOST_PLOTTED_LEVELS, draw_bands, draw_effect
from torch_clr.tabular.present.document import Block, Detail, Plot, Section, TextTable, remark
from torch_clr.tabular.present.wording import effect_text, mean_text, sentence_case

# The columns past these are only in the table.
_PLOTTED_EFFECTS = 30
_TABLED_VALUES = 8
_HEIGHT, _WIDTH = 2.6, 3.3


def effect_plots(effects: Effects, count: int) -> list[Plot]:
    """Return a small plot for each of the `count` columns with the largest effects."""
    plots = []
    for each in effects.columns[:count]:
        levels = len(each.levels)
        caption = f"base {each.text(each.base)}"
        caption += f", and the commonest of {levels:,} levels" * (levels > MOST_PLOTTED_LEVELS)
        plots.append(Plot(partial(draw_effect, each), caption, _HEIGHT, _WIDTH, each.column.name))
    return plots


def effects_section(effects: Effects, ranges: Sequence[Section]) -> Section:
    """Return the section with each segment's base, each column's plot, and the tables behind them.

    `ranges` has the summary's table of the effects, if it has one.
    """
    model, count = effects.model, len(effects.columns)
    if not count:
        return Section([])
    if has_factors(model):
        lead = f"Each plot is a column's whole {wording.factor_noun(model)}. Multiply a row's base by its factors."
    else:
        lead = f"Each plot is a column's whole effect on {wording.target_text(model)}. Add a row's effects to its base."
    bars = "The bars show where the training rows lie." * bool(model.distributions)
    colours = "A black curve is the same in every segment." * (len(effects.parts) > 1)
    others = f"The {count - _PLOTTED_EFFECTS} smallest effects are only in the table." * (count > _PLOTTED_EFFECTS)
    header = ["Column", "Value", *(sentence_case(wording.part_name(model, part)) for part in effects.parts)]
    table = TextTable(header, [row for each in effects.columns for row in _effect_rows(each)], words=2)
    blocks: list[Block] = [
        remark(lead, bars, colours, others),
        _base_table(effects),
        Detail(effect_plots(effects, _PLOTTED_EFFECTS), tiled=True),
        *(Detail(each.blocks, fold="The lowest and the highest effects") for each in ranges),
        Detail([table], fold="The rating table" if has_factors(model) else "The effects as a table"),
    ]
    return Section(blocks, "What each column does")


def _base_table(effects: Effects) -> TextTable:
    """Return the table of each segment's condition, and of its prediction with every column at its base."""
    model, rows = effects.model, []
    for part, base in zip(effects.parts, effects.bases, strict=True):
        terms = [" and ".join(each.phrases(brief=True)) for each in model.rules[part].condition.terms] * (part >= 0)
        where = " or ".join(f"({each})" if len(terms) > 1 and " and " in each else each for each in terms)
        value = effect_text(model, base).removeprefix("×").removeprefix("+")
        rows.append([wording.part_name(model, part), where or ("otherwise" if part else "always"), value])
    header = ["", "Where" + " (the first that holds)" * (len(rows) > 2), "Base" + " odds" * model.family.has_events]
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
    listed = np.append(listed, cells[np.isnan(cells)])
    return [
        [
            effect.column.name,
            effect.text(cell) + " (base)" * bool(cell == effect.base),
            *(effect_text(effect.model, each) for each in values),
        ]
        for cell, values in zip(listed, effect.at(listed).T, strict=True)
    ]


def actual_section(model: Model, figures: Figures | None) -> Section:
    """Return the section that sets actual against expected means: by decile of the prediction, and by column."""
    if figures is None or not figures.calibration:
        return Section([])
    noun = wording.mean_noun(model)
    header = ["Actual", "Expected", "Difference" if wording.has_no_link(model) else "Ratio"]
    deciles = [[str(place + 1), *_compared(model, each)] for place, each in enumerate(figures.calibration)]
    caption = "In groups of rising prediction. The 95% interval of each actual value should reach the dashed line."
    groups = TextTable(["Decile" if len(deciles) == 10 else "Group", *header], deciles)
    blocks: list[Block] = [
        remark(
            f"The {noun} of {wording.outcome_text(model)}, on {wording.basis_text(model, figures)}.",
            "A * marks an actual value whose 95% interval misses the expected one, as one in twenty does by chance.",
        ),
        Detail([Plot(partial(drawings.draw_calibration, model, figures), caption), groups], paired=True),
    ]
    if figures.by_column:
        columns = groupby(figures.by_column, lambda band: band.column)
        plots = [Plot(partial(draw_bands, model, [*bands]), "", _HEIGHT, _WIDTH, name) for name, bands in columns]
        rows = [[each.column, each.label, f"{each.share:.1%}", *_compared(model, each)] for each in figures.by_column]
        text = f"By column. The dots are the actual {noun}s, the orange lines the expected ones, and the bars the rows."
        table = TextTable(["Column", "Values", "Rows", *header], rows, words=2)
        blocks += [remark(text), Detail(plots, tiled=True), Detail([table], fold="The figures by column")]
    return Section(blocks, "Actual against expected")


def _compared(model: Model, group: Band | CalibrationPoint) -> list[str]:
    """Return a group's actual mean, its expected mean, and their ratio or else their difference."""
    actual, expected = group.observed, group.predicted
    is_missed = actual.low < actual.high and not actual.low <= expected <= actual.high
    if wording.has_no_link(model):
        gap = number_text(actual.value - expected, signed=True)
    else:
        gap = f"{actual.value / expected:.2f}" if expected else "unknown"
    return [mean_text(model, actual.value), mean_text(model, expected), gap + " *" * is_missed]
