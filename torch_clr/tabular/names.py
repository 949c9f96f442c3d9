"""Column names in messages."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches

_LISTED = 12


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
