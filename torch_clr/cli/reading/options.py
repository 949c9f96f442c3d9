"""What a user can say about how a file is written. Each field is the command-line flag of the same name."""

import re
import shlex
from dataclasses import dataclass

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
    """Return a flag with its value, quoted as it would be typed in a shell."""
    text = str(value)
    return f"--{name}{'=' if text.startswith('-') else ' '}{repr(text) if text in '.,' else shlex.quote(text)}"
