"""Convert between objects and the plain data that is stored of them, bring that data up to date, and validate it.

An object is stored as its arguments. Their keys are those of `json_schema.py`, if its kind is a record there, and
otherwise the parameters of its constructor. By default each is read from the attribute of that name, and is given back
to the constructor. A class that differs says so with these members:

- `_stored_keys` maps the name of a renamed parameter to the key under which it is stored.
- `_stored_arguments(self)` returns the arguments that are not attributes.
- `_from_stored(cls, arguments)`, a class method, builds an object in place of the constructor.

The annotation of a record's field says which values a file may have there, and which kind of record the field holds.
"""

import json
import math
import sys
from collections.abc import Callable, Collection
from dataclasses import is_dataclass, make_dataclass
from enum import StrEnum
from functools import cache, partial
from inspect import Parameter, signature
from types import GenericAlias
from typing import Annotated, Any, get_args, get_origin

from pydantic import ConfigDict, Field, JsonValue, TypeAdapter, ValidationError, WrapValidator, with_config

from torch_clr.stored import class_of, kind_of
from torch_clr.stored.json_schema import KEYS, VERSION, Data, stepped

# A number that is NaN if there were no rows to measure it on. JSON holds that as null.
Measure = Annotated[float, WrapValidator(lambda value, check: math.nan if value is None else check(value))]
# A count, an index or a seed. The bounds keep arithmetic on these numbers from overflowing.
_Whole = Annotated[int, Field(gt=-(2**63), lt=2**64)]
_BOUNDED: dict[Any, Any] = {int: _Whole, int | None: _Whole | None}
# The types in a file of the keys whose fields are annotated with other types, or with wider ones.
_TYPES_IN_A_FILE: Data = {
    # A family or a fitter is its "name" and its settings. A pickle holds the object, which may be a user's own.
    "family": dict[str, JsonValue],
    "fitter": dict[str, JsonValue] | None,
    "reading": dict[str, JsonValue] | None,
    "coef": tuple[float, ...] | tuple[tuple[float, ...], ...],
    "intercept": float | tuple[float, ...],
    # The ceiling is a logarithm, whose exponential must be a float.
    "ceiling": Annotated[float, Field(le=math.log(sys.float_info.max))] | None,
}


def arguments_of(owner: type, thing: Any, keys: Collection[str] | None = None) -> Data:
    """Return by key the arguments from which the class `owner` would build `thing` again.

    They are read from the attributes with these `keys`, by default the constructor's parameters. Whatever the class's
    `_stored_arguments` returns is added, and takes precedence.
    """
    given = owner._stored_arguments(thing) if hasattr(owner, "_stored_arguments") else {}
    names = {key: each.name for key, each in parameters_of(owner).items() if key not in given}
    keys = [key for key, name in names.items() if hasattr(thing, name)] if keys is None else keys
    found = {key: getattr(thing, names[key]) for key in keys if key not in given} | given
    return {key: value.value if isinstance(value, StrEnum) else value for key, value in found.items()}


def built(owner: Any, arguments: Data) -> Any:
    """Build an instance of the class `owner` from stored `arguments`, through its `_from_stored` if it has one."""
    names = {key: each.name for key, each in parameters_of(owner).items()}
    arguments = {names.get(key, key): value for key, value in arguments.items()}
    return owner._from_stored(arguments) if hasattr(owner, "_from_stored") else owner(**arguments)


@cache
def parameters_of(owner: type) -> dict[str, Parameter]:
    """Return the parameters of `owner`'s constructor by their keys, which have no leading underscores."""
    keys = getattr(owner, "_stored_keys", {})
    named = (each for each in signature(owner).parameters.values() if not each.kind.name.startswith("VAR"))
    return {keys.get(each.name, each.name.lstrip("_")): each for each in named}


def to_plain(kind: str, thing: Any, for_json: bool = False) -> Data:
    """Return the arguments of `thing`, an object of this `kind`, with nested records as dictionaries.

    For the kind "fit", which has no class, `thing` is a dictionary already. With `for_json` the result has only the
    schema's keys. Otherwise it also has any further stored arguments, such as the columns of a condition.
    """
    data = thing if kind == "fit" else arguments_of(class_of(kind), thing, KEYS.get(kind))
    data = {key: data[key] for key in KEYS[kind]} if for_json else data
    return _within(kind, data, partial(to_plain, for_json=for_json))


def from_plain(kind: str, data: Any) -> Data:
    """Return the constructor's arguments for the stored `data` of a `kind`, with nested records built as objects."""
    data = vars(data) if is_dataclass(data) else data
    return _within(kind, data, lambda inner, record: built(class_of(inner), from_plain(inner, record)))


def upgraded(kind: str, data: Any, version: int) -> Any:
    """Return the stored `data` of an object of this `kind`, converted from the format `version` to the current one.

    Data of the wrong shape passes through, so that validation can name the fault.
    """
    if not isinstance(data, dict):
        return data
    for later in range(version + 1, VERSION + 1):
        data = stepped(kind, data, later)
    return _within(kind, data, partial(upgraded, version=version))


def validated(content: Data) -> Any:
    """Return a current file's content, checked against the schema. A `ValueError` names the first fault."""
    try:
        return _validator().validate_json(json.dumps(content))
    except ValidationError as error:
        first = error.errors()[0]
        # Where a key may have one of several types, the path also names the type that was tried.
        path = ".".join(str(part) for part in first["loc"] if not str(part).startswith("tuple["))
        raise ValueError(f"{path}: {first['msg']}") from None


def _within(kind: str, data: Data, convert: Callable[[str, Any], Any]) -> Data:
    """Return the `data` of a `kind`, in which `convert(its kind, record)` has replaced each record that it holds."""
    data = dict(data)
    for key, inner in _inner_kinds(kind).items():
        if isinstance(value := data.get(key), list | tuple):
            data[key] = tuple(convert(inner, each) for each in value)
        elif value is not None:
            data[key] = convert(inner, value)
    return data


def _annotations(kind: str) -> Data:
    """Return the annotation of the field that each key of a record fills. A kind that is no record has none."""
    if kind == "fit":
        return {key: class_of(key) for key in KEYS[kind]}
    return {key: parameters_of(class_of(kind))[key].annotation for key in KEYS.get(kind, ())}


@cache
def _inner_kinds(kind: str) -> dict[str, str]:
    """Return the kind of the records that each key of a record holds. Keys that hold plain values are left out."""
    classes = ((key, each) for key, hint in _annotations(kind).items() for each in (hint, *get_args(hint)))
    kinds = ((key, kind_of(each.__name__)) for key, each in classes if isinstance(each, type))
    return {key: inner for key, inner in kinds if inner in KEYS}


@cache
def _record_type(kind: str) -> Any:
    """Return a dataclass that has the keys of this `kind` of record, with the types that they have in a file."""
    types = {}
    for key, hint in _annotations(kind).items():
        if (inner := _inner_kinds(kind).get(key)) is None:
            types[key] = _TYPES_IN_A_FILE.get(key, _BOUNDED.get(hint, hint))
        elif get_origin(hint) is tuple:
            types[key] = GenericAlias(tuple, (_record_type(inner), ...))
        else:
            types[key] = _record_type(inner) | None if get_args(hint) else _record_type(inner)
    return make_dataclass(kind, types.items())


@cache
def _validator() -> TypeAdapter[Any]:
    return TypeAdapter(with_config(ConfigDict(strict=True, extra="forbid", allow_inf_nan=False))(_record_type("fit")))
