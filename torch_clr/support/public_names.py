"""Load a package's public names on first use, so that each user pays only for the libraries that they need."""

import ast
import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any


def load_on_first_use(package: str) -> tuple[list[str], Callable[[str], Any], Callable[[], list[str]]]:
    """Return `__all__`, `__getattr__` and `__dir__` for a package.

    The public names are those that the package imports under `if TYPE_CHECKING:`. Type checkers and the reference
    manual read the same imports, so each name is listed once.
    """
    source = ast.parse(inspect.getsource(sys.modules[package]))
    imports: Any = next(statement.body for statement in source.body if isinstance(statement, ast.If))
    homes = {alias.name: statement.module for statement in imports for alias in statement.names}

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if homes[name] == package:
            return import_module(f"{package}.{name}")
        return getattr(import_module(homes[name]), name)

    return list(homes), load, lambda: sorted(homes)
