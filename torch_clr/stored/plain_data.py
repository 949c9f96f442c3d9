"""Convert between objects and the plain data that is stored of them.

An object is stored as its arguments. Their keys are those of its record in `json_schema.py`, if its kind has one, and
otherwise the parameters of its constructor. By default each is read from the attribute of that name, and is given back
to the constructor. A class that differs says so with these members:

- `_stored_arguments(self)` returns the arguments that are not attributes of the same name.
- `_from_stored(cls, arguments)`, a class method, builds an object in place of the constructor.
"""

import json
from collections.abc import Collection
from dataclasses import fields, is_dataclass
from enum import StrEnum
from functools import cache
from inspect import signature
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from torch_clr.stored import class_of, json_schema, kind_of

RECORDS = {
    kind_of(name.removesuffix("Data")): each for name, each in vars(json_schema).items() if name.endswith("Data")
}
_KINDS = {record: kind for kind, record in RECORDS.items()}


def arguments_of(owner: type, thing: Any, names: Collection[str] | None = None) -> dict[str, Any]:
    """Return by name the arguments from which the class `owner` would build `thing` again.

    They are read from the attributes in `names`, by default the constructor's parameters. Whatever the class's
    `_stored_arguments` returns is added, and takes precedence.
    """
    given = owner._stored_arguments(thing) if hasattr(owner, "_stored_arguments") else {}
    if names is None:
        names = [key for key, name in _parameters(owner).items() if key in given or hasattr(thing, name)]
    attributes = _parameters(owner)
    found = {key: given[key] if key in given else getattr(thing, attributes.get(key, key)) for key in names} | given
    return {key: value.value if isinstance(value, StrEnum) else value for key, value in found.items()}


def built(owner: Any, arguments: dict[str, Any]) -> Any:
    """Build an instance of the class `owner` from stored `arguments`, through its `_from_stored` if it has one."""
    if hasattr(owner, "_from_stored"):
        return owner._from_stored(arguments)
    return owner(**{_parameters(owner).get(key, key): value for key, value in arguments.items()})


def to_plain(kind: str, thing: Any, for_json: bool = False) -> dict[str, Any]:
    """Return `thing` as a nested dictionary with the keys that `json_schema.py` has for its `kind`.

    For the kind "fit", which has no class, `thing` is a dictionary already. With `for_json` the result has only those
    keys. Otherwise it also has any further stored arguments, such as the columns that a condition is attached to.
    """
    inner = _inner_kinds(kind)
    values = thing if isinstance(thing, dict) else arguments_of(class_of(kind), thing, inner)

    def plain(own: str | None, value: Any) -> Any:
        if own is None or value is None:
            return value
        return tuple(plain(own, each) for each in value) if isinstance(value, tuple) else to_plain(own, value, for_json)

    return {key: plain(inner.get(key), value) for key, value in values.items() if key in inner or not for_json}


def from_plain(kind: str, data: Any) -> dict[str, Any]:
    """Return the constructor's arguments for the stored `data` of a `kind`, with nested records built as objects."""

    def live(own: str | None, value: Any) -> Any:
        if own is None or value is None:
            return value
        if isinstance(value, tuple):
            return tuple(live(own, each) for each in value)
        return built(class_of(own), from_plain(own, value))

    inner = _inner_kinds(kind)
    return {key: live(inner.get(key), value) for key, value in (vars(data) if is_dataclass(data) else data).items()}


def validated(content: dict[str, Any]) -> json_schema.FitData:
    """Return a current file's content, checked against the schema. A `ValueError` names the first fault."""
    try:
        return _validator().validate_json(json.dumps(content))
    except ValidationError as error:
        first = error.errors()[0]
        # Where a key may have one of several types, the path also names the type that was tried.
        path = ".".join(str(part) for part in first["loc"] if not str(part).startswith("tuple["))
        raise ValueError(f"{path}: {first['msg']}") from None


@cache
def _validator() -> TypeAdapter[json_schema.FitData]:
    return TypeAdapter(json_schema.FitData)


@cache
def _parameters(owner: type) -> dict[str, str]:
    """Return the names of the parameters of `owner`'s constructor, each keyed by itself less leading underscores."""
    parameters = signature(owner).parameters
    return {name.lstrip("_"): name for name, each in parameters.items() if not each.kind.name.startswith("VAR")}


@cache
def _inner_kinds(kind: str) -> dict[str, str | None]:
    """Return, for each key of a record, the kind of the records that it holds, or None if it holds plain values."""

    def kind_in(hint: Any) -> str | None:
        return _KINDS[hint] if hint in list(_KINDS) else next(filter(None, map(kind_in, get_args(hint))), None)

    return {field.name: kind_in(field.type) for field in fields(RECORDS[kind])}
