"""Errors about a cell, with the flags that would settle them."""

import re
import shlex
import warnings
from dataclasses import replace
from typing import NoReturn

import pandas as pd
from pandas.tseries.api import guess_datetime_format

from torch_clr.cli.reading import spelling
from torch_clr.cli.reading.options import ReadOptions


def refuse(failed: pd.Series, text: pd.Series, kind: str, options: ReadOptions, may_be_text: bool) -> NoReturn:
    flags = _number_flags(failed, text, options) if kind == "number" else _date_flags(failed) if kind == "date" else []
    if flags:
        advice = f"pass {' or '.join(flags)}"
    else:
        advice = f"correct it, or pass {flag('missing', failed.iloc[0][:40])} if it marks a missing cell"
        if options.skip_footer is None and failed.index[0] == text.index[-1]:
            advice += ", or --skip-footer 1 if the row is a total or a note"
        elif list(failed.index) == [1]:
            advice += ", or delete the row if it holds the columns' units"
    if may_be_text:
        advice += f" (if the column holds categories, pass {flag('text', failed.name)})"
    expected = {"number": "a number", "boolean": "true or false", "date": "a date in a known format"}[kind]
    raise ValueError(f"{_place(failed)} is not {expected}: {advice}")


def refuse_ambiguous_points(columns: list[pd.Series]) -> None:
    """Refuse number columns in which every point could as well separate thousands, as in 1.234."""
    pointed = [cells[cells.str.contains(".", regex=False)].str.strip() for cells in columns]
    pointed = [cells for cells in pointed if len(cells)]
    if pointed and all(cells.str.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}").all() for cells in pointed):
        raise ValueError(f"{_place(pointed[0])} is ambiguous: pass --decimal '.' or --thousands '.'")


def flag(name: str, value: object) -> str:
    """A flag as it is typed in a shell."""
    text = str(value)
    return f"--{name}{'=' if text.startswith('-') else ' '}{repr(text) if text in '.,' else shlex.quote(text)}"


def _number_flags(failed: pd.Series, text: pd.Series, options: ReadOptions) -> list[str]:
    """The flags under which the first failed cell is a number, and the fewest of the column's cells fail."""
    symbol = re.search(f"{spelling.CURRENCY}|%", failed.iloc[0])
    unit = symbol.group() if symbol else spelling.shared_unit(text.dropna())
    if unit and unit not in options.unit:
        return [flag("unit", unit)]
    failures: dict[str, list[tuple[int, int, str]]] = {}
    for decimal, thousands in [(",", None), (".", None), (".", ","), (",", "."), (".", " "), (",", " "), (".", "'")]:
        values = spelling.numbers(text, replace(options, decimal=decimal, thousands=thousands))
        if pd.notna(values[failed.index[0]]):
            flags = flag("decimal", decimal) + (f" {flag('thousands', thousands)}" if thousands else "")
            failures.setdefault(decimal, []).append((values.isna().sum(), len(flags), flags))
    best = [min(found) for found in failures.values()]
    return [flags for count, _, flags in best if count == min(best)[0]]


def _date_flags(failed: pd.Series) -> list[str]:
    """The formats that fit most of the failed cells: two, if the day and the month could be either way round."""
    cell = failed.iloc[0]
    if not re.fullmatch(spelling.OTHER_DATE + ".*", cell):
        return []
    with warnings.catch_warnings(action="ignore"):
        guesses = {guess_datetime_format(cell, dayfirst=dayfirst) for dayfirst in (True, False)} - {None}
    if mark := re.fullmatch(r"\d\d?(\D)\d\d?\D\d\d", cell):
        guesses = {mark[1].join(order) for order in (("%d", "%m", "%y"), ("%m", "%d", "%y"))}
    fits = {pattern: spelling.dates(failed, (pattern,)).notna().sum() for pattern in sorted(map(str, guesses))}
    best = [flag("date-format", pattern) for pattern, count in fits.items() if count == max(fits.values())]
    return best or ["--date-format with a pattern such as '%d-%b-%y'"]


def _place(cells: pd.Series) -> str:
    return f"column {cells.name!r}, row {cells.index[0]}: {cells.iloc[0][:40]!r}"
