"""The names of the objectives that a search for one rule can have."""

from enum import StrEnum


class ObjectiveName(StrEnum):
    """The name of a built-in objective, "error" or "gain". A member equals its name, and is stored as that.

    Attributes
    ----------
    compares_equations : bool
        Whether the finding is how the covered rows' equation differs from the equation for all rows. Otherwise the
        finding is how small their error is.
    question : str
        What the search asks, in words for a report.
    """

    compares_equations: bool
    question: str

    ERROR = "error", False, "where the error is least"
    GAIN = "gain", True, "where the equation differs"

    def __new__(cls, name: str, compares_equations: bool, question: str) -> "ObjectiveName":
        member = str.__new__(cls, name)
        member._value_, member.compares_equations, member.question = name, compares_equations, question
        return member

    def __repr__(self) -> str:
        return repr(self.value)


def objective_of(name: object) -> ObjectiveName:
    """Return the objective of this name. Any other value raises a `ValueError`."""
    for objective in ObjectiveName:
        if isinstance(name, str) and name == objective:
            return objective
    hint = "" if isinstance(name, str) else ". An objective of your own goes to clr.ColumnSearch"
    raise ValueError(f"objective must be {' or '.join(map(repr, ObjectiveName))}, got {name!r}{hint}")
