"""Read an experiment's settings from a TOML file."""

import argparse
import tomllib
from pathlib import Path
from typing import TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

Config = TypeVar("Config")


def load(schema: type[Config], path: str | Path) -> Config:
    """Fill the dataclass `schema` from a TOML file. A field that is itself a dataclass is a TOML table."""
    # A dataclass takes the configuration only from a type around it.
    reader = TypeAdapter(list[schema], config=ConfigDict(extra="forbid"))  # type: ignore[valid-type]
    with open(path, "rb") as file:
        try:
            return reader.validate_python([tomllib.load(file)])[0]
        except ValidationError as error:
            flaws = (f"{'.'.join(map(str, flaw['loc'][1:]))}: {flaw['msg']}" for flaw in error.errors())
            raise ValueError(f"{path}: {'; '.join(flaws)}") from None


def from_command_line(schema: type[Config], description: str | None, **paths: str) -> tuple[Config, argparse.Namespace]:
    """Parse `CONFIG` and one more positional path for each keyword, whose value is its help text."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("config", type=Path, help="a TOML file from configs/ or examples/configs/")
    for name, text in paths.items():
        parser.add_argument(name, type=Path, help=text)
    arguments = parser.parse_args()
    try:
        return load(schema, arguments.config), arguments
    except (OSError, ValueError) as error:
        parser.error(str(error))
