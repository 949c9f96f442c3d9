"""Numbers, cells and names as short text, for plots and reports."""

import math
from typing import Any

import pandas as pd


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
