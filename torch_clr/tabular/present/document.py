"""The document that describes a fitted model, and its plain text. A document is a list of sections, made of blocks.

`description.py` builds the sections, and `html_writer.py` writes them as a page. No string here is markup.
"""

import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from torch_clr.rules.named import Disjunction
from torch_clr.tabular.present.printed_equation import EffectTable, PrintedEquation


@dataclass(frozen=True)
class Paragraph:
    """Running text. `style` names its classes in `report.css`, such as "muted" for a remark."""

    text: str
    style: str = ""


@dataclass(frozen=True)
class TextTable:
    """A table whose cells are text.

    Attributes
    ----------
    header : sequence of str
        The titles of the columns. It is empty if the table needs none.
    limit : int, optional
        How many rows are shown at first. Plain text counts the other rows, and a page has them behind a fold.
    parts : sequence of int
        If each row is about one rule, the rules' indices, which give the rows their colours on a page.
    words : int
        How many of the first columns hold words, which a page aligns on the left and may wrap.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    limit: int | None = None
    parts: Sequence[int] = ()
    words: int = 1

    @property
    def first_rows(self) -> Sequence[Sequence[str]]:
        """The rows that are shown at first. A single row past the limit is shown too, and not counted."""
        return self.rows if self.limit is None or len(self.rows) <= self.limit + 1 else self.rows[: self.limit]


@dataclass(frozen=True)
class Tile:
    """One headline figure of a page, with smaller lines under it. `is_own` marks the error of the model itself."""

    label: str
    value: str
    details: Sequence[str] = ()
    is_own: bool = False


@dataclass(frozen=True)
class ScoreTable:
    """Labelled figures. Plain text lists the `rows`. A page shows the `tiles`, and has the rows behind a fold."""

    rows: Sequence[tuple[str, str]]
    tiles: Sequence[Tile]


@dataclass(frozen=True)
class ConditionBlock:
    """A rule's condition, with a line for each term.

    A page puts `lead`, such as "Where", before the condition, and the rows of `term_figures` beside the terms. With
    several terms, that table has a last row for the whole rule.
    """

    lead: str
    condition: Disjunction
    term_figures: TextTable | None = None


@dataclass(frozen=True)
class Plot:
    """The picture that `draw(ax=...)` draws, with its size in inches. Plain text leaves it out.

    The caption stands under the picture or, if there is a title, after that title.
    """

    draw: Callable[..., object]
    caption: str
    height: float = 3.7
    width: float = 4.8
    title: str = ""


@dataclass(frozen=True)
class Detail:
    """Blocks that only a page shows: behind a fold if `fold` gives it a title, and in two columns if `paired`.

    If they are `tiled`, a row has as many as fit.
    """

    blocks: Sequence["Block"]
    fold: str = ""
    paired: bool = False
    tiled: bool = False


Block = Paragraph | ConditionBlock | PrintedEquation | TextTable | ScoreTable | Plot | Detail


@dataclass(frozen=True)
class Section:
    """Blocks that belong together. A page draws a section that has a title as a card.

    Attributes
    ----------
    title, subtitle : str
        The heading on a page.
    opening : str
        The line that stands for that heading in plain text, if the blocks need one.
    part : int, optional
        The index of the rule that the section is about, or -1 for the uncovered rows. It gives the card its colour.
    """

    blocks: Sequence[Block]
    title: str = ""
    subtitle: str = ""
    opening: str = ""
    part: int | None = None


@dataclass(frozen=True)
class Document:
    """All that is said of a model. Plain text leads with the `rules`.

    A page leads with the `verdict`, the first section of the `scores` and the `effects`.

    Attributes
    ----------
    preface : sequence of Paragraph
        What must be read first, such as a certificate or a warning.
    rules, scores, further : sequence of Section
        The conditions with their equations; the errors; and all that follows both.
    answer : sequence of Section
        The tests of the slopes, if the search looked for a different equation. They come straight after what leads.
    effects : sequence of Section
        What each column does to the prediction.
    """

    preface: Sequence[Paragraph]
    rules: Sequence[Section]
    scores: Sequence[Section]
    verdict: Block
    further: Sequence[Section]
    answer: Sequence[Section] = ()
    effects: Sequence[Section] = ()


def remark(*sentences: str) -> Paragraph:
    """Return the sentences as one paragraph, which a page sets in small type. The writers skip an empty paragraph."""
    return Paragraph(" ".join(filter(None, sentences)), "muted")


_WIDTH = 100
_LISTED_EFFECTS = 12
# A line may break after a comma that is not within quotes.
_UNBROKEN = re.compile(r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`[^`]*`|[^,])+,?""")


def as_plain_text(document: Document) -> str:
    """Return the document as text with a blank line between sections, and without its plots and details."""
    preface = (Section([paragraph]) for paragraph in document.preface)
    sections = [*preface, *document.rules, *document.effects, *document.answer, *document.scores]
    sections += [Section([document.verdict]), *document.further]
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
    """Return the pieces as indented lines that break only between pieces. The first line starts with `lead`."""
    lines = [lead + pieces[0]]
    for piece in pieces[1:]:
        if len(lines[-1]) + len(piece) >= _WIDTH:
            lines.append(" " * 7)
        lines[-1] += f" {piece}"
    return lines


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return [("    " + "  ".join(map(str.ljust, row, widths))).rstrip() for row in rows]
