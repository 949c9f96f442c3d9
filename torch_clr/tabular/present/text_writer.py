"""The writer of a document as plain text."""

import re
import textwrap
from collections.abc import Sequence

import numpy as np

from torch_clr.rules.named import Disjunction
from torch_clr.tabular.present.document import (
    Block,
    ConditionBlock,
    Document,
    Paragraph,
    ScoreTable,
    Section,
    TextTable,
)
from torch_clr.tabular.present.printed_equation import EffectTable, PrintedEquation

_WIDTH = 100
_LISTED_EFFECTS = 12
# A line may break after a comma that is not within quotes.
_UNBROKEN = re.compile(r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`[^`]*`|[^,])+,?""")


def as_plain_text(document: Document) -> str:
    """Return the document as text with a blank line between sections, and without its plots and details."""
    preface = (Section([paragraph]) for paragraph in document.preface)
    sections = [
        *preface,
        *document.rules,
        *document.answer,
        *document.scores,
        Section([document.verdict]),
        *document.further,
    ]
    texts = ([section.opening, *(line for block in section.blocks for line in _lines(block))] for section in sections)
    return "\n\n".join("\n".join(lines).strip("\n") for lines in texts if any(lines))


def _lines(block: Block) -> list[str]:
    match block:
        case Paragraph():
            return textwrap.wrap(block.text, _WIDTH, break_on_hyphens=False)
        case ConditionBlock():
            return _condition_lines(block.condition)
        case PrintedEquation():
            return _equation_lines(block)
        case TextTable():
            others = len(block.rows) - len(block.first_rows)
            lines = _aligned([block.header, *block.first_rows] if block.header else block.first_rows)
            return [*lines, f"    and {others} more"] if others else lines
        case ScoreTable():
            return _aligned(block.rows)
    return []


def _condition_lines(condition: Disjunction) -> list[str]:
    lines = []
    for place, term in enumerate(condition.terms):
        text = f"({term})" if len(condition.terms) > 1 < len(term.phrases()) else str(term)
        lines += _filled([piece.strip() for piece in _UNBROKEN.findall(text)], " or " if place else "    ")
    return lines


def _equation_lines(equation: PrintedEquation) -> list[str]:
    lines = _filled(equation.pieces) if equation.pieces else []
    for label, items in equation.notes:
        lines += _filled([f"{label}:", *(f"{item}," for item in items[:-1]), items[-1]])
    return lines + [line for table in equation.tables for line in ("", *_effect_lines(table))]


def _effect_lines(table: EffectTable) -> list[str]:
    """Return lines that list the levels with the largest effects, and count the other levels."""
    by_size = np.argsort(-np.abs(table.effects), kind="stable")
    count = _LISTED_EFFECTS if len(by_size) > _LISTED_EFFECTS + 1 else len(by_size)
    listed, others = np.sort(by_size[:count]), np.sort(by_size[count:])
    lines = _aligned([table.header, *(table.rows[place] for place in listed)])
    if len(others):
        low, high = table.rows[others[-1]][1], table.rows[others[0]][1]
        lines.append(f"    and {len(others):,} more levels, from {low} to {high}")
    return [*lines, f"    {table.remark}"]


def _filled(pieces: Sequence[str], lead: str = "    ") -> list[str]:
    """Return the pieces as indented lines that break between pieces, and never within one."""
    lines = [lead + pieces[0]]
    for piece in pieces[1:]:
        if len(lines[-1]) + len(piece) >= _WIDTH:
            lines.append(" " * 7)
        lines[-1] += f" {piece}"
    return lines


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return [("    " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]
