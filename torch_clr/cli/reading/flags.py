"""The flags that say how a table is read."""

import argparse

from torch_clr.cli.flag_types import count


def add_reading(parser: argparse.ArgumentParser) -> None:
    """One flag for each field of `ReadOptions`."""
    add = parser.add_argument_group("reading the table (a file that can be read only one way needs none)").add_argument
    add("--sep", type=_separator, metavar="CHAR", help="between cells, such as ';', tab or space")
    add("--decimal", metavar="CHAR", help="the decimal mark")
    add("--thousands", metavar="CHAR", help="between thousands, such as ',' or ' '")
    add("--encoding", default="utf-8", metavar="NAME", help="such as cp1252, gb18030 or utf-16 (default utf-8)")
    add("--sheet", metavar="NAME", help="the sheet of a workbook (default: the first with the target)")
    add("--names", nargs="+", default=[], metavar="NAME", help="the names of the columns, for a file without a header")
    add("--skip-rows", type=count(0), default=0, metavar="N", help="lines to skip above the header")
    add("--skip-footer", type=count(0), metavar="N", help="rows to drop at the end, not counting empty ones")
    add("--short-rows", action="store_true", help="accept rows that end early: their last cells are missing")
    for flag, metavar, text in [
        ("--missing", "TEXT", "a marker of missing cells, such as '-' or -999"),
        ("--unit", "TEXT", "a symbol to drop beside numbers, such as kg; K=1000 also multiplies them"),
        ("--date-format", "PATTERN", "how dates are written, such as %%d/%%m/%%Y"),
    ]:
        add(flag, action="append", default=[], metavar=metavar, help=f"{text}; may be repeated")


def _separator(text: str) -> str:
    return {"tab": "\t", r"\t": "\t", "space": " "}.get(text, text)
