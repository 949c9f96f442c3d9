"""Write numbers and cells as short text, for messages, plots and reports."""

import math
from collections.abc import Mapping
from typing import Any

import pandas as pd


def number_text(number: Any, signed: bool = False) -> str:
    """Return a number as text with four significant digits, or as a whole number from 1,000 up to 10¹².

    NaN and infinity give "unknown". With `signed`, a positive number gets a plus sign.
    """
    if not math.isfinite(number):
        return "unknown"
    sign = "+" if signed else ""
    return "0" if number == 0 else format(float(number), sign + (",.0f" if 1e3 <= abs(number) < 1e12 else ".4g"))


def cell_text(cell: Any) -> str:
    """Return a frame's cell as text: "missing", a number of up to 12 digits, or a date without a time of midnight."""
    if pd.isna(cell):
        return "missing"
    return f"{cell:.12g}" if isinstance(cell, float) else str(cell).removesuffix(" 00:00:00")


def missing_cells(rows: int, counts: Mapping[str, int]) -> str:
    """Return the text of a notice about missing cells, which also says how the model treats them.

    `rows` is the number of rows that have one, and `counts` maps each column's name to its number of missing cells.
    """
    places = ", ".join(f"{name} ({count:,})" for name, count in counts.items() if count)
    return (
        f"Rows with a missing cell: {rows:,}, in {places}. No comparison holds on such a cell, and in an equation it "
        "counts as the column's median or commonest category in training."
    )
