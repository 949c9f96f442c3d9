"""The writer of a document as HTML. It builds a tree of elements, so that no user's text can turn into markup."""

import base64
import io
import warnings
from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import Any
from xml.etree.ElementTree import Element, tostring

from matplotlib import style
from matplotlib.figure import Figure

from torch_clr.rules.named import Conjunction
from torch_clr.tabular.present.document import (
    Block,
    ConditionBlock,
    Detail,
    Paragraph,
    Plot,
    PrintedEquation,
    Score,
    ScoreTable,
    Section,
    TextTable,
)
from torch_clr.tabular.present.drawings import rule_colour
from torch_clr.tabular.present.wording import sentence_case

Content = Element | str | None

# Text stays text in the SVG, so the browser's fonts draw any script. The salt makes equal reports equal files.
_PLOT_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "torch-clr", "font.size": 10.5}
_PIXELS_AN_INCH = 104


def as_page(sections: Iterable[Section], title: str, subtitle: str) -> str:
    """Return the sections as a whole HTML page, which has no script and loads no other file."""
    css = files("torch_clr.tabular.present").joinpath("report.css").read_text(encoding="utf-8")
    viewport = Element("meta", name="viewport", content="width=device-width, initial-scale=1")
    head = _tag("head", _tag("meta", charset="utf-8"), viewport, _tag("title", title), _tag("style", css))
    header = _tag("header", _tag("h1", title), _tag("p.muted", subtitle))
    root = _tag("html", head, _tag("body", _tag("main", header, *map(_section, sections))), lang="en")
    return f"<!doctype html>\n{tostring(root, encoding='unicode', method='html')}\n"


def as_notebook_cell(text: str, plots: Sequence[Plot] = ()) -> str:
    """Return the HTML of preformatted text with plots under it."""
    row = _tag("div", *map(_figure, plots), style="display: flex; flex-wrap: wrap")
    return tostring(_tag("div", _tag("pre", text), row), encoding="unicode", method="html")


def _section(section: Section) -> Element | None:
    if not (content := _elements(section.blocks)):
        return None
    if not section.title:
        return _tag("div.bare", *content)
    title = _tag("h2", section.title, " ", _tag("span.muted", section.subtitle))
    if section.part is None:
        return _tag("section", title, *content)
    return _tag("section.rule", title, *content, style=_accent(section.part))


def _elements(blocks: Iterable[Block]) -> list[Element]:
    return [element for block in blocks for element in _block(block)]


def _block(block: Block) -> list[Element]:
    match block:
        case Paragraph():
            return [_tag(f"p.{block.style}", block.text)] if block.text else []
        case ConditionBlock():
            return _condition(block)
        case PrintedEquation():
            return _equation(block)
        case TextTable():
            return _folded_table(block)
        case ScoreTable():
            listing = _table(["Figure", "Value"], [(score.label, score.text) for score in block.scores])
            tiles = (_tile(score) for score in block.scores if score.tile)
            return [_tag("dl.tiles", *tiles), _fold("All the figures", listing)]
        case Plot():
            return [_figure(block)]
        case Detail(layout=str()):
            cells = [_tag("div", *_block(each)) for each in block.blocks]
            return [_tag(f"div.{block.layout}", *cells)] if cells else []
        case Detail():
            return [_fold(block.fold, *_elements(block.blocks))] if block.fold else _elements(block.blocks)


def _condition(block: ConditionBlock) -> list[Element]:
    terms = [_term(term, place) for place, term in enumerate(block.condition.terms)]
    if (figures := block.term_figures) is None:
        terms[0].text = f"{block.lead} "
        return terms
    labels: list[Content] = [*terms, "The whole rule"]
    rows = [[label, *cells] for label, cells in zip(labels, figures.rows, strict=False)]
    return [_table([block.lead, *figures.header], rows)]


def _term(term: Conjunction, place: int) -> Element:
    """Return one term of a condition as a line, which starts with "or" unless its index `place` is 0.

    A long set of levels is shortened, and opens on a click.
    """
    content: list[Content] = [_tag("b", "or ") if place else None]
    phrases = zip(term.phrases() or ["always true"], term.phrases(brief=True) or ["always true"], strict=True)
    for index, (whole, brief) in enumerate(phrases):
        phrase = _tag("code", whole)
        if brief != whole:
            phrase = _tag("details.set", _tag("summary", _tag("code", brief)), phrase)
        content += [" and " if index else None, phrase]
    return _tag("div.term", *content)


def _equation(equation: PrintedEquation) -> list[Element]:
    """Return an equation, and each of its tables of effects behind a fold."""
    pieces = [item for piece in equation.pieces for item in (_tag("span", piece), " ")]
    elements = [_tag("p.equation", *pieces)] if pieces else []
    for table, note in equation.tables:
        title = _tag("summary", f"{table.header[1]}: {len(table.rows):,} level{'s' * (len(table.rows) > 1)}")
        elements.append(_tag("details.effects", title, *_folded_table(table), _tag("p.muted", note)))
    return elements


def _folded_table(table: TextTable) -> list[Element]:
    """Return a table of the first rows and, behind a fold, a table of any others."""
    rows: list[list[Content]] = [[*row] for row in table.rows]
    for place, part in enumerate(table.parts):
        rows[place][0] = _tag("span", _tag("span.swatch", style=_accent(part)), sentence_case(table.rows[place][0]))
    shown = len(table.first_rows)
    first, others = _table(table.header, rows[:shown], table.words), _table(table.header, rows[shown:], table.words)
    return [first, _fold(f"{len(rows) - shown:,} {table.others}", others)] if rows[shown:] else [first]


def _table(header: Sequence[str], rows: Iterable[Sequence[Content]], words: int = 1) -> Element:
    """Return an HTML table. Its first `words` columns hold words, and are aligned on the left."""

    def line(name: str, cells: Sequence[Content], **attributes: str) -> Element:
        tags = (_tag(name + ".words" * (0 < place < words), cell, **attributes) for place, cell in enumerate(cells))
        return _tag("tr", *tags)

    head = _tag("thead", line("th", header, scope="col")) if header else None
    return _tag("div.scroll", _tag("table", head, _tag("tbody", *(line("td", row) for row in rows))))


def _tile(score: Score) -> Element:
    value, _, details = score.text.partition(" (")
    figure = _tag("dd.value", value), _tag("dd.muted", details.replace(")", ""))
    return _tag(f"div.{score.tile}", _tag("dt", sentence_case(score.label)), *figure)


def _figure(plot: Plot) -> Element:
    """Draw a plot, and return it as an embedded SVG image with its caption."""
    svg = io.BytesIO()
    with style.context(["default", _PLOT_STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        figure = Figure((plot.width, plot.height), layout="constrained")
        plot.draw(ax=figure.subplots())
        figure.savefig(svg, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
    image = _tag("img", src=source, alt=plot.title or plot.caption.partition(". ")[0], style="width: 100%")
    width = f"max-width: {plot.width * _PIXELS_AN_INCH:.0f}px"
    if plot.title:
        return _tag("figure", _tag("h3", plot.title, " ", _tag("span.muted", plot.caption)), image, style=width)
    return _tag("figure", image, _tag("figcaption", plot.caption), style=width)


def _fold(title: str, *content: Content) -> Element:
    return _tag("details", _tag("summary", title), *content)


def _accent(part: int) -> str:
    """Return the inline style that gives an element the colour of the rule with the index `part`."""
    return f"--accent: {rule_colour(part)}"


def _tag(name: str, *content: Content, **attributes: str) -> Element:
    """Return an element whose `name` may carry classes, as in "p.muted". Content that is None is left out."""
    name, _, classes = name.partition(".")
    element = Element(name, attributes | ({"class": classes} if classes else {}))
    for item in content:
        if isinstance(item, Element):
            element.append(item)
        elif item is not None and len(element):
            element[-1].tail = (element[-1].tail or "") + item
        elif item is not None:
            element.text = (element.text or "") + item
    return element
