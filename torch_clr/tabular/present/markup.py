"""HTML as a tree of elements, so that no text can turn into markup."""

import base64
import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from importlib.resources import files
from typing import Any
from xml.etree.ElementTree import Element, tostring

from matplotlib import style
from matplotlib.figure import Figure

Content = Element | str | None

# Text stays text in the SVG, so the browser's fonts draw any script. The salt makes equal reports equal files.
_PLOT_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "torch-clr", "font.size": 10.5}
_PIXELS_AN_INCH = 104


def tag(name: str, *content: Content, **attributes: str) -> Element:
    """An element whose `name` may carry a class, as in "p.note". Content that is None is left out."""
    name, _, style_class = name.partition(".")
    element = Element(name, attributes | ({"class": style_class} if style_class else {}))
    for item in content:
        if isinstance(item, Element):
            element.append(item)
        elif item is not None and len(element):
            element[-1].tail = (element[-1].tail or "") + item
        elif item is not None:
            element.text = (element.text or "") + item
    return element


def table(header: Sequence[str], rows: Iterable[Sequence[Content]]) -> Element:
    head = tag("thead", tag("tr", *(tag("th", title, scope="col") for title in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div.scroll", tag("table", head, body))


def folded_table(header: Sequence[str], rows: Sequence[Sequence[Content]], shown: int) -> list[Element]:
    """A table of the first rows, and the rest behind a fold."""
    if len(rows) <= shown + 1:
        return [table(header, rows)]
    return [
        table(header, rows[:shown]),
        tag("details", tag("summary", f"{len(rows) - shown} more"), table(header, rows[shown:])),
    ]


def picture(draw: Callable[..., object], caption: str, height: float = 3.7, width: float = 4.8) -> Element:
    """A figure that holds what `draw(ax=...)` plots. Its size is in inches."""
    svg = io.BytesIO()
    with style.context(["default", _PLOT_STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not support")
        figure = Figure((width, height), layout="constrained")
        draw(ax=figure.subplots())
        figure.savefig(svg, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
    image = tag("img", src=source, alt=caption.partition(". ")[0], style="width: 100%")
    return tag("figure", image, tag("figcaption", caption), style=f"max-width: {width * _PIXELS_AN_INCH:.0f}px")


def html_of(element: Element) -> str:
    return tostring(element, encoding="unicode", method="html")


def page(title: str, *content: Content) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        Element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        tag("style", files("torch_clr.tabular.present").joinpath("report.css").read_text(encoding="utf-8")),
    )
    root = tag("html", head, tag("body", tag("main", *content)), lang="en")
    return f"<!doctype html>\n{html_of(root)}\n"
