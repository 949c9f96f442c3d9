"""The sections on a condition that was found on some rows of a table and measured on others: a slice, or an effect."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from torch_clr.rules.condition import Condition
from torch_clr.tabular.model.measures import Estimate
from torch_clr.tabular.present.document import ConditionBlock, Paragraph, Plot, Section, TextTable, remark


def condition_section(lead: str, condition: Condition, coverage: float) -> Section:
    """Return the section with the condition and its share of the rows, after words such as "Largest effect"."""
    share = f"on {coverage:.1%} of the rows"
    return Section([ConditionBlock("Where", condition.named())], lead, share, f"{lead}, {share}:", part=0)


def estimates_section(measure: str, estimates: Mapping[str, Estimate], form: str, basis: str, rows: int) -> Section:
    """Return the section with a table and a plot of the `measure` on each set of rows, in the format `form`.

    An estimate may be unknown, or lack its interval. `basis` is the start of a sentence that says which figures come
    from the held-out rows, of which the condition has so many `rows`.
    """
    known, lines = {name: each for name, each in estimates.items() if not math.isnan(each.value)}, []
    for name, each in known.items():
        interval = "" if math.isnan(each.low) else f"{each.low:{form}} to {each.high:{form}}"
        lines.append([name, f"{each.value:{form}}", interval])
    basis = f"{basis} from rows that had no part in the search, {rows:,} of them in the condition." * (len(known) > 1)
    plot = Plot(partial(_draw, measure, known), f"The {measure}, with 95% intervals.", 0.9 + 0.45 * len(known), 6.4)
    return Section([TextTable(["", measure, "95% interval"], lines), remark(basis), plot], "The figures")


def verdict_section(text: str, is_confirmed: bool) -> Section:
    return Section([Paragraph(text, "verdict " + ("beats_global" if is_confirmed else "quieter"))])


def _draw(measure: str, estimates: Mapping[str, Estimate], ax: Any) -> None:
    # Matplotlib takes a moment to load, and text does not need it.
    from torch_clr.tabular.present.drawings import INK, label_rows, rule_colour, styled

    styled(ax, "x").axvline(0, color=INK, linewidth=0.8)
    for row, each in enumerate(estimates.values()):
        colour = INK if row else rule_colour(0)
        ax.hlines(row, each.low, each.high, color=colour, linewidth=2)
        ax.plot(each.value, row, "o", color=colour)
    label_rows(ax, list(estimates))
    ax.set_xlabel(measure)


def figure_format(width: float, digits: int) -> str:
    """Return a format specification with enough decimals for so many `digits` of the `width` of an interval.

    Without a usable width, it gives three significant digits.
    """
    return f"z,.{max(digits - 1 - math.floor(math.log10(width)), 0)}f" if 1e-6 < width < 1e12 else ".3g"


def p_text(p_value: float) -> str:
    return "one-sided " + ("p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}")
