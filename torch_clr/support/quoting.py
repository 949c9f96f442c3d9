"""Quote users' names and text within a message."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

_LISTED = 12


def shortened(text: str, width: int) -> str:
    """Return `text` as one line of at most `width` characters.

    The middle is cut out, since long names often differ only at one end.
    """
    text = "".join(character if character.isprintable() else " " for character in text)
    tail = (width - 1) // 2
    return text if len(text) <= width else f"{text[: width - 1 - tail]}…{text[-tail:]}"


def listing(names: Sequence[str]) -> str:
    """Return the first few names in quotes, with a count of the rest."""
    rest = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(map(repr, names[:_LISTED])) + rest


def unknown_column(name: object, names: Iterable[object], role: str = "column") -> str:
    """Return a message that `name` is not among `names`, which suggests the nearest."""
    known = [str(other) for other in names]
    folded = {other.casefold(): other for other in known}
    nearest = get_close_matches(str(name).casefold(), folded, n=1)
    hint = f"did you mean {folded[nearest[0]]!r}?" if nearest else f"the columns are {listing(known)}"
    return f"{role} {str(name)!r} is not in the table; {hint}"
