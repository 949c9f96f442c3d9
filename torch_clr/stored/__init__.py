"""Stored data: the JSON schema, the form of a pickle, and everything that opens the data of earlier releases.

An object is stored under its *kind*, which is the name of its class in lower-case words, such as "rule model". A kind
never changes, and says nothing of the file that holds the class. This file finds the class of each kind.
"""

import re
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType
from typing import Any

__all__ = ["Part"]

# The kinds of the classes that have been renamed, under their present names.
_RENAMED = {"SharedEquations": "shared"}
# The decorators of `pickles.py` enter each class here when its file is imported.
CLASSES: dict[str, Any] = {}


def kind_of(name: str) -> str:
    """Return the name under which the class called `name` is stored, its kind: "sdp solution" for "SDPSolution"."""
    return _RENAMED.get(name) or " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


def class_of(kind: str) -> Any:
    """Return the class that is stored under the name `kind`, or None if there is none.

    A class is registered when its file is imported, so this imports the package's public names until it appears.
    """
    if kind not in CLASSES:
        for _ in _public_objects(import_module("torch_clr")):
            if kind in CLASSES:
                break
    return CLASSES.get(kind)


def _public_objects(package: ModuleType) -> Iterator[Any]:
    """Load and yield the public objects of a package, and then those of its subpackages."""
    names = getattr(package, "__all__", ())
    yield from (getattr(package, name) for name in names)
    for name in names:
        if isinstance(subpackage := getattr(package, name), ModuleType):
            yield from _public_objects(subpackage)


class Part:
    """What a pickle names in place of a class that has no public name, such as that of `to_module()`.

    `Part(kind)` returns an empty object of that kind, which the pickle then fills. Programs have no need to call it.

    Raises
    ------
    ValueError
        If this version of torch-clr has no such kind.
    """

    def __new__(cls, kind: str) -> Any:
        if (found := class_of(kind)) is None:
            raise ValueError(f"the pickle holds a {kind!r}, which this torch-clr does not know: upgrade torch-clr")
        return object.__new__(found)
