"""A fitted model: its arguments, its rules, its figures and its file."""

from typing import Any

from torch_clr.support.moved import find


def __getattr__(name: str) -> Any:
    """Released pickles look for `Model` here."""
    if name != "Model":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return find("tabular.model.fitted", name)
