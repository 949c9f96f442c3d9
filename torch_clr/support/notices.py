"""What the package tells its user: its warnings, errors that name arguments, and quoted names.

This file does not import torch, so that the command line starts quickly.
"""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches
from itertools import takewhile
from string import Formatter
from traceback import walk_stack

_nested = ContextVar("nested", default=False)
_LISTED = 12


class FitWarning(UserWarning):
    """A result was returned, but a solve did not converge, a target was not reached or a fallback was taken."""

    __module__ = "torch_clr"
    # The command line shows only the first of the warnings that have the same subject.
    subject: object = None


@contextmanager
def reported_by_caller() -> Iterator[None]:
    """Within the block, silence `warn_if_outermost`, since the caller reports the results' status flags itself.

    The inner stages' batch items are the caller's clusters or folds, and their settings are out of the user's reach.
    Unlike a filter on warnings, this holds for the current thread alone.
    """
    token = _nested.set(True)
    try:
        yield
    finally:
        _nested.reset(token)


def warn_if_outermost(message: str) -> None:
    """Issue a `FitWarning` at the user's own line, unless the call is inside `reported_by_caller`.

    The frames are counted, since their number differs with hooks, and with whether the compiler is loaded.
    """
    if not _nested.get():
        frames = walk_stack(inspect.currentframe())
        packages = (frame.f_globals.get("__name__", "").split(".")[0] for frame, _ in frames)
        inner = sum(1 for _ in takewhile(("torch", "torch_clr").__contains__, packages))
        warnings.warn(message, FitWarning, stacklevel=inner + 1)


class ArgumentError(ValueError):
    """An error that names arguments, which the command line spells as its flags.

    Each field of `template` is one of the `values`, or else the name of an argument. Users' text goes in the values.

    Examples
    --------
    >>> error = ArgumentError("{max_terms} must be below {most:,}", most=1000)
    >>> str(error), error.arguments, error.spelled(str.upper)
    ('max_terms must be below 1,000', ('max_terms',), 'MAX_TERMS must be below 1,000')
    """

    def __init__(self, template: str, /, **values: object) -> None:
        super().__init__(template)
        self.values = values

    @property
    def arguments(self) -> tuple[str, ...]:
        return tuple(name for _, name, _, _ in Formatter().parse(self.args[0]) if name and name not in self.values)

    def spelled(self, spell: Callable[[str], str]) -> str:
        """Return the message, with each argument's name replaced by `spell(name)`."""
        return str(self.args[0]).format(**self.values, **{name: spell(name) for name in self.arguments})

    def __str__(self) -> str:
        return self.spelled(str)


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
    """Return a message that `name` is not among a table's columns, `names`. It suggests the nearest, or lists them.

    `role` is what the message calls the column, such as "--target".
    """
    known = [str(other) for other in names]
    folded = {other.casefold(): other for other in known}
    nearest = get_close_matches(str(name).casefold(), folded, n=1)
    hint = f"did you mean {folded[nearest[0]]!r}?" if nearest else f"the columns are {listing(known)}"
    return f"{role} {str(name)!r} is not in the table; {hint}"
