"""Frozen dataclasses to JSON values and back. Their type annotations are the format."""

import dataclasses
import math
import sys
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

_NAMES = {bool: "true or false", int: "an integer", float: "a finite number", str: "text", NoneType: "null"}


def to_json(value: Any) -> Any:
    """Dictionaries, lists and scalars, with None for NaN."""
    if dataclasses.is_dataclass(value):
        return {field.name: to_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, tuple):
        return [to_json(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def from_json(kind: Any, value: Any, path: str) -> Any:
    """Rebuild a value of the type `kind`, or raise a ValueError that names the `path` of what does not fit."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return math.nan if value is None else from_json(parts[0], value, path)
    if origin in (Union, UnionType):
        nested = [part for part in parts if part not in _NAMES]
        if type(value) not in parts and (nested or type(value) is int):
            return from_json((nested or parts)[0], value, path)
        return from_json(type(value) if type(value) in parts else parts[0], value, path)
    if origin is Literal:
        _expect(value in parts, path, f"one of {', '.join(map(repr, parts))}", value)
        return value
    if origin is tuple:
        _expect(isinstance(value, list), path, "a list", value)
        return tuple(from_json(parts[0], item, f"{path}[{index}]") for index, item in enumerate(value))
    if kind is float:
        # Other programs write 3.0 as 3.
        _expect(type(value) in (int, float) and abs(value) <= sys.float_info.max, path, _NAMES[float], value)
        return float(value)
    if kind in _NAMES:
        _expect(type(value) is kind, path, _NAMES[kind], value)
        return value
    return _record(kind, value, path)


def _record(kind: type, value: Any, path: str) -> Any:
    _expect(isinstance(value, dict), path, "an object", value)
    fields = _fields(kind)
    if odd := sorted(fields.keys() ^ value.keys()):
        raise ValueError(f"{path} {'lacks the' if odd[0] in fields else 'has the unknown'} key {odd[0]!r}")
    return kind(**{name: from_json(field, value[name], f"{path}.{name}") for name, field in fields.items()})


@cache
def _fields(kind: type) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)


def _expect(holds: bool, path: str, wanted: str, value: Any) -> None:
    if not holds:
        raise ValueError(f"{path} must be {wanted}, got {value!r:.60}")
