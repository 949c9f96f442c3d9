"""What a user can say about a file. Each field is the command-line flag of the same name."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReadOptions:
    """How a file is written. None means that the user has not said, so a file that leaves a doubt is refused."""

    sep: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str = "utf-8"
    sheet: str | None = None
    skip_rows: int = 0
    skip_footer: int | None = None
    short_rows: bool = False
    missing: tuple[str, ...] = ()
    unit: tuple[str, ...] = ()
    date_format: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.sep is not None and not (len(self.sep) == 1 and self.sep.isascii()):
            raise ValueError(f"--sep must be one ASCII character or 'tab', got {self.sep!r}")
        if self.decimal not in (None, ".", ","):
            raise ValueError(f"--decimal must be '.' or ',', got {self.decimal!r}")
        if self.thousands not in (None, ".", ",", " ", "'", "_"):
            raise ValueError(f"--thousands must be one of . , ' _ or a space, got {self.thousands!r}")
        if self.thousands == self.point:
            raise ValueError(f"--decimal and --thousands are both {self.point!r}")
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise ValueError(f"--encoding {self.encoding!r} is unknown; try utf-8, cp1252 or utf-16") from None

    @property
    def point(self) -> str:
        """The decimal mark."""
        return self.decimal or ("," if self.thousands == "." else ".")
