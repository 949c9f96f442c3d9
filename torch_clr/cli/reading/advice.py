"""What is wrong or doubtful in a file, with the flags that would settle it."""

import re

import pandas as pd

from torch_clr.cli.messages import flag, notice
from torch_clr.cli.reading.formats import ReadOptions
from torch_clr.rules.columns import tidy
from torch_clr.tabular.coding import spelling
from torch_clr.tabular.coding.spelling import MAGNITUDES, Hints, Spelling, TextKind

_LONGEST_MARKER = 200
# How accountants write a negative number, the units that read it so, and what the advice calls it.
_NEGATIVES = {r"\(.*\d.*\)": (("(=-1", ")"), "brackets mark"), r".*\d-": (("-=-1",), "a last minus sign marks")}
# What a cell of each kind is called, and the advice for a column that has no such cell.
_KINDS = {
    "number": ("a number", "this column must hold numbers"),
    "boolean": ("true or false", "write the column as true and false, or as 1 and 0"),
    "date": ("a date", "write the column as 2024-03-31, or give its pattern, as in --date-format %Y%m%d"),
}


def misfit(failed: pd.Series, text: pd.Series, kind: TextKind, options: ReadOptions, footer: str) -> str:
    """Return what is wrong with the `failed` cells of the column `text`, and what may help.

    `footer` is any advice on dropping the rows from the first of those cells on.
    """
    expected, advice = _KINDS[kind]
    unbound, values, _ = spelling.fitting(text, Hints(unit=options.unit).spellings(kind))
    if kind != "boolean" and values.count() == text.count():
        advice = f"pass {choices(unbound, failed)}"
    elif kind == "number" and (units := _unit_flags(failed, options)):
        advice = f"pass {units}"
    elif len(failed) < text.count() or failed.nunique() == 1:
        advice = f"{footer}correct it, or {_as_marker(failed.iloc[0])}"
        advice += ", or delete the row if it holds the columns' units" if failed.index[-1] <= 2 else ""
    return f"is not {expected}: {advice}"


def explain_text(text: pd.Series, options: ReadOptions) -> None:
    """Warn if a column that is read as text may be meant as numbers, or has two spellings of one label."""
    seen, problem = text.dropna().drop_duplicates(), ""
    numbers = spelling.fitting(seen, options.spellings("number"))[1].notna()
    names = seen.map(tidy).drop_duplicates()
    plain = names.str.normalize("NFKC").str.lower().str.rstrip(".")
    if len(codes := spelling.codes(seen)):
        problem = f"is read as text, as {codes.iloc[0]!r} is masked or has a leading zero"
        problem += f"; {flag('number', text.name)} reads numbers"
    elif len(seen) > spelling.FEW_VALUES and (units := _unit_flags(seen, options)):
        problem = f"is read as text, as its cells have symbols beside their numbers; for numbers, pass {units}"
    elif numbers.mean() > 0.5:
        stray = seen[~numbers].iloc[0]
        problem = f"is read as text, as {stray[:40]!r} is no number; {_as_marker(stray)}"
    elif plain.duplicated().any():
        first, second = names[plain == plain[plain.duplicated()].iloc[0]].iloc[:2]
        problem = f"has both {first!r} and {second!r}, which count as different categories"
    if problem:
        notice(f"column {text.name!r} {problem}")


def _as_marker(cell: str) -> str:
    return f"pass {flag('missing', cell[:_LONGEST_MARKER])} if it marks a missing cell"


def place_of(cells: pd.Series) -> str:
    """Return the column, the row and the text of the first of the cells, for a message."""
    return f"column {cells.name!r}, row {cells.index[0]}: {cells.iloc[0][:40]!r}"


def choices(spellings: list[Spelling], cells: pd.Series) -> str:
    """Return text with the command-line flag that chooses each of the `spellings`, joined by "or".

    A date's pattern is written as the first of the `cells` is.
    """
    if spellings[0].kind == "number":
        return " or ".join(flag("decimal", each.decimal) for each in spellings)
    shape = re.match(r"\d+([-/.]) ?\d+\W ?(\d+)", cells.iloc[0])
    mark, year = (shape[1], "%Y" if len(shape[2]) == 4 else "%y") if shape else ("/", "%Y")
    return " or ".join(flag("date-format", each.order.replace("/", mark).replace("%Y", year)) for each in spellings)


def _unit_flags(text: pd.Series, options: ReadOptions) -> str:
    """Return advice to pass the --unit flags that make nearly every cell a number, or "" if no few units do."""
    for pattern, (units, marks) in _NEGATIVES.items():
        if text.str.fullmatch(pattern, na=False).any() and _are_numbers(text, (*options.unit, *units)):
            return " ".join(flag("unit", unit) for unit in units) + f" if {marks} a negative number"
    given = dict(map(spelling.unit_factor, options.unit))
    found = [unit for unit in spelling.units(text.dropna()) if unit not in given]
    if not 0 < len(found) <= 3 or not _are_numbers(text, (*options.unit, *found)):
        return ""
    if set(found) <= set(MAGNITUDES):
        return " ".join(flag("unit", MAGNITUDES[unit]) for unit in found) + " if that is what the letters stand for"
    if len(found) == 1:
        return f"{flag('unit', found[0])} if the numbers need no conversion"
    flags = " ".join(flag("unit", f"{unit}=FACTOR") for unit in found)
    return f"{flags}, each with the factor that converts it to one unit"


def _are_numbers(text: pd.Series, units: tuple[str, ...]) -> bool:
    """Return whether nine in ten cells are numbers, given these units and any currency that the column has."""
    spellings = Hints(unit=units).spellings("number", spelling.currencies(text.dropna())[:1])
    return bool(spelling.fitting(text, spellings)[1].count() >= 0.9 * text.count())
