"""Read an experiment's settings from a TOML file."""

import argparse
import dataclasses
import tomllib
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

Config = TypeVar("Config")


def load(schema: type[Config], path: str | Path) -> Config:
    """Fill the dataclass `schema` from a TOML file. A field that is itself a dataclass is a TOML table."""
    with open(path, "rb") as file:
        return _fill(schema, tomllib.load(file), f"{path}")


def from_command_line(schema: type[Config], description: str | None, **paths: str) -> tuple[Config, argparse.Namespace]:
    """Parse `CONFIG` and one more positional path for each keyword, whose value is its help text."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("config", type=Path, help="a TOML file from configs/")
    for name, text in paths.items():
        parser.add_argument(name, type=Path, help=text)
    arguments = parser.parse_args()
    try:
        return load(schema, arguments.config), arguments
    except (OSError, ValueError) as error:
        parser.error(str(error))


def _fill(schema: Any, values: Any, where: str) -> Any:
    if not isinstance(values, dict):
        raise ValueError(f"{where} must be a table, got {values!r}")
    types = get_type_hints(schema)
    for key, value in values.items():
        if key not in types:
            raise ValueError(f"{where}: unknown key {key!r}; the keys are {', '.join(types)}")
        if dataclasses.is_dataclass(types[key]):
            values[key] = _fill(types[key], value, f"{where} [{key}]")
    try:
        return schema(**values)
    except TypeError as error:
        raise ValueError(f"{where}: {error}") from None
