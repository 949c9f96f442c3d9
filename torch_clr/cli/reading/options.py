"""What a user can say about a file. Each field is the command-line flag of the same name.

The flags that say how a table is read.
"""

import argparse
import re
import shlex
from dataclasses import dataclass

from torch_clr.cli.flag_types import count
from torch_clr.tabular.coding.spelling import Hints


@dataclass(frozen=True)
class ReadOptions(Hints):
    """How a file is written. What the user has not said is taken from the file, unless that leaves a doubt."""

    sep: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    skip_rows: int = 0
    skip_footer: int | None = None
    short_rows: bool = False
    names: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.sep is not None and not (len(self.sep) == 1 and self.sep.isascii() and self.sep not in '"\r\n'):
            raise ValueError(f"--sep must be one ASCII character, 'tab' or 'space', got {self.sep!r}")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"--decimal must be '.' or ',', got {self.decimal!r}")
        if self.thousands not in (None, ".", ",", " ", "'", "_"):
            raise ValueError(f"--thousands must be one of . , ' _ or a space, got {self.thousands!r}")
        if self.thousands and self.thousands == self.decimal:
            raise ValueError(f"--decimal and --thousands are both {self.decimal!r}")
        for pattern in self.date_format:
            if re.search(r"(%[^%]).*\1", pattern):
                raise ValueError(f"--date-format {pattern} has a field twice: %m is the month, and %M the minute")
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise ValueError(f"--encoding {self.encoding!r} is unknown; try utf-8, cp1252 or utf-16") from None


def flag(name: str, value: object) -> str:
    """A flag as it is typed in a shell."""
    text = str(value)
    return f"--{name}{'=' if text.startswith('-') else ' '}{repr(text) if text in '.,' else shlex.quote(text)}"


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
