"""A document, which is a list of sections made of blocks, and its plain text. `html_writer.py` writes it as a page.

No string here is markup.
"""

import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from torch_clr.rules.named import Disjunction

# How a page shows a figure: as the tile of the model's own error, as any other tile, or only in the list of them all.
Tile = Literal["own", "plain"] | None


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
    others : str
        What follows the count of the rows past the `limit`.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    limit: int | None = None
    parts: Sequence[int] = ()
    words: int = 1
    others: str = "more"

    @property
    def first_rows(self) -> Sequence[Sequence[str]]:
        """The rows that are shown at first. A single row past the limit is shown too, and not counted."""
        return self.rows if self.limit is None or len(self.rows) <= self.limit + 1 else self.rows[: self.limit]


@dataclass(frozen=True)
class Score:
    """A labelled figure, with any sentence that defines it. Its `text` is a value, and perhaps a bracket after that."""

    label: str
    text: str
    tile: Tile = None
    definition: str = ""


@dataclass(frozen=True)
class ScoreTable:
    """Labelled figures. Plain text lists them. A page shows those that have a tile, and all behind a fold."""

    scores: Sequence[Score]


@dataclass(frozen=True)
class PrintedEquation:
    """An equation, or what a rule adds to another equation.

    Attributes
    ----------
    pieces : list of str
        The left side with the intercept, and then one piece for each term. A change has no left side, and may be empty.
    tables : list of (TextTable, str)
        Each table of effects that no earlier equation has, with the sentence that says which cells have the effect 0.
    """

    pieces: list[str]
    tables: list[tuple[TextTable, str]]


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
    """Blocks that only a page shows, behind a fold if `fold` gives it a title.

    With the `layout` "pair" they stand in two columns, and with "tiled" in as many as fit.
    """

    blocks: Sequence["Block"]
    fold: str = ""
    layout: Literal["pair", "tiled"] | None = None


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


def remark(*sentences: str) -> Paragraph:
    """Return the sentences as one paragraph, which a page sets in small type. The writers skip an empty paragraph."""
    return Paragraph(" ".join(filter(None, sentences)), "muted")


_WIDTH = 100
# A line may break after a comma that is not within quotes.
_UNBROKEN = re.compile(r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|`[^`]*`|[^,])+,?""")


def as_plain_text(sections: Iterable[Section]) -> str:
    """Return the sections as text with a blank line between them, and without their plots and details."""
    texts = ([section.opening, *(line for block in section.blocks for line in _lines(block))] for section in sections)
    return "\n\n".join("\n".join(lines).strip("\n") for lines in texts if any(lines))


def _lines(block: Block) -> list[str]:
    match block:
        case Paragraph():
            return textwrap.wrap(block.text, _WIDTH, break_on_hyphens=False)
        case ConditionBlock():
            return _condition_lines(block.condition)
        case PrintedEquation():
            lines = _filled(block.pieces) if block.pieces else []
            return lines + [line for table, note in block.tables for line in ("", *_lines(table), f"    {note}")]
        case TextTable():
            others = len(block.rows) - len(block.first_rows)
            lines = _aligned([block.header, *block.first_rows] if block.header else block.first_rows)
            return [*lines, f"    and {others:,} {block.others}"] if others else lines
        case ScoreTable():
            return _aligned([(score.label, score.text) for score in block.scores])
    return []


def _condition_lines(condition: Disjunction) -> list[str]:
    lines = []
    for place, term in enumerate(condition.terms):
        text = f"({term})" if len(condition.terms) > 1 < len(term.phrases()) else str(term)
        lines += _filled([piece.strip() for piece in _UNBROKEN.findall(text)], " or " if place else "    ")
    return lines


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
