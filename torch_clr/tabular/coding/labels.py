"""Numbers, cells and names as short text, for messages, plots and reports."""

import math
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any

import pandas as pd

_LISTED = 12


def number_text(number: Any, signed: bool = False) -> str:
    """Four significant digits, and all those before the point."""
    if not math.isfinite(number):
        return "unknown"
    sign = "+" if signed else ""
    return "0" if number == 0 else format(float(number), sign + (",.0f" if 1e3 <= abs(number) < 1e12 else ".4g"))


def cell_text(cell: Any) -> str:
    if pd.isna(cell):
        return "missing"
    return f"{cell:.12g}" if isinstance(cell, float) else str(cell).removesuffix(" 00:00:00")


def shortened(text: str, width: int) -> str:
    """One line of at most `width` characters. Long names often differ only at one end, so both are kept."""
    text = "".join(character if character.isprintable() else " " for character in text)
    tail = (width - 1) // 2
    return text if len(text) <= width else f"{text[: width - 1 - tail]}…{text[-tail:]}"


def unknown_column(name: object, names: Iterable[object], role: str = "column") -> str:
    """Say that `name` is not among `names`, and suggest the nearest."""
    known = [str(other) for other in names]
    folded = {other.casefold(): other for other in known}
    nearest = get_close_matches(str(name).casefold(), folded, n=1)
    hint = f"did you mean {folded[nearest[0]]!r}?" if nearest else f"the columns are {listing(known)}"
    return f"{role} {str(name)!r} is not in the table; {hint}"


def missing_cells(rows: int, counts: Mapping[str, int]) -> str:
    """Say how many rows have a missing cell, in which columns, and what becomes of it."""
    places = ", ".join(f"{name} ({count:,})" for name, count in counts.items() if count)
    return (
        f"Rows with a missing cell: {rows:,}, in {places}. No comparison holds on such a cell, and in an equation it "
        "counts as the column's median or commonest category in training."
    )


def listing(names: list[str]) -> str:
    """Quote the first few names, and count the rest."""
    rest = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(map(repr, names[:_LISTED])) + rest
