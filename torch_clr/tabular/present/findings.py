"""Describe a condition that was found on some rows of a table and measured on others, as a `Document`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch_clr.rules.named import Disjunction
from torch_clr.tabular.model.measures import Estimate
from torch_clr.tabular.present.document import ConditionBlock, Document, Paragraph, Plot, Section, TextTable, remark


@dataclass(frozen=True)
class Finding:
    """What `find_slice` or `find_effect` found.

    Attributes
    ----------
    title, subject, lead, measure : str
        A page's heading, a sentence on what was measured, the words before the condition, and the figures' name.
    estimates : mapping
        The `measure` on each set of rows, which is printed in the format `form`. A figure may lack its interval.
    basis : str
        The start of a sentence that says which figures come from the held-out rows.
    """

    title: str
    subject: str
    lead: str
    condition: Disjunction
    coverage: float
    held_out_rows: int
    measure: str
    estimates: Mapping[str, Estimate]
    basis: str
    form: str
    verdict: str
    is_confirmed: bool
    caveats: Sequence[str] = ()

    def document(self) -> Document:
        share = f"on {self.coverage:.1%} of the rows"
        rule = Section([ConditionBlock("Where", self.condition)], self.lead, share, f"{self.lead}, {share}:", part=0)
        rows = [[name, self._text(each.value), self._range(each)] for name, each in self._known.items()]
        basis = (
            f"{self.basis} from rows that had no part in the search, {self.held_out_rows:,} of them in the condition."
        )
        plot = Plot(self._draw, f"The {self.measure}, with 95% intervals.", 0.9 + 0.45 * len(rows), 6.4)
        blocks = TextTable(["", self.measure, "95% interval"], rows), remark(basis * (len(rows) > 1)), plot
        verdict = Paragraph(self.verdict, "verdict " + ("beats_global" if self.is_confirmed else "quieter"))
        figures, caveats = Section(blocks, "The figures"), Section([remark(*self.caveats)])
        return Document([Paragraph(self.subject)], [rule, figures], [], verdict, [caveats])

    @property
    def _known(self) -> dict[str, Estimate]:
        return {name: each for name, each in self.estimates.items() if not math.isnan(each.value)}

    def _text(self, number: float) -> str:
        return format(number, self.form)

    def _range(self, estimate: Estimate) -> str:
        return "" if math.isnan(estimate.low) else f"{self._text(estimate.low)} to {self._text(estimate.high)}"

    def _draw(self, ax: Any) -> None:
        # Matplotlib takes a moment to load, and text does not need it.
        from torch_clr.tabular.present.drawings import INK, label_rows, rule_colour, styled

        styled(ax, "x").axvline(0, color=INK, linewidth=0.8)
        for row, each in enumerate(self._known.values()):
            colour = INK if row else rule_colour(0)
            ax.hlines(row, each.low, each.high, color=colour, linewidth=2)
            ax.plot(each.value, row, "o", color=colour)
        label_rows(ax, list(self._known))
        ax.set_xlabel(self.measure)


def figure_format(estimate: Estimate, signed: bool = False) -> str:
    """Return a format specification with enough decimals for two digits of the width of the estimate's interval.

    Without a usable width, it gives three significant digits. With `signed`, a positive number gets a plus sign.
    """
    width, sign = estimate.high - estimate.low, "+" * signed
    return f"{sign}z,.{max(1 - math.floor(math.log10(width)), 0)}f" if 1e-6 < width < 1e12 else f"{sign}.3g"


def p_text(p_value: float) -> str:
    return "one-sided " + ("p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}")
