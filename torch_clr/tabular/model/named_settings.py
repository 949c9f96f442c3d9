"""Families and fitters as a saved model holds them: by a name and their settings."""

from collections.abc import Sequence
from typing import Any

from torch_clr import equations
from torch_clr.equations import Equation
from torch_clr.families import BUILT_IN, Family, LogNormal, Normal
from torch_clr.logic.values import Value
from torch_clr.stored.plain_data import arguments_of
from torch_clr.support.objectives import objective_of

# The argument `scale` is a way to name one of two families.
SCALES: dict[str, Family] = {"linear": Normal(), "log": LogNormal()}
_FITTERS: dict[str, Any] = {
    name: getattr(equations, name) for name in ("Huber", "LeastSquares", "Quantile", "Ridge", "Select", "Sparse")
}


def scale_of(family: Family) -> str:
    return next((scale for scale, each in SCALES.items() if each == family), "linear")


def check_storable(family: Family, fitter: Equation | None, classes: Sequence[Any] | None) -> None:
    """Raise a ValueError that names what a JSON file can't hold, since loading one runs no code."""
    remedy = "so it can't be saved as JSON: pickle the estimator instead"
    if type(family) not in BUILT_IN.values():
        raise ValueError(f"the family {type(family).__name__} ({family.name}) is not one of torch-clr's own, {remedy}")
    if fitter is not None and type(fitter) not in _FITTERS.values():
        raise ValueError(f"the fitter {type(fitter).__name__} is not one of {', '.join(_FITTERS)}, {remedy}")
    if fitter is not None and any(hasattr(value, "requires_grad") for value in record_of(fitter).values()):
        raise ValueError(f"the fitter {type(fitter).__name__} holds a tensor, {remedy}")
    if odd := [label for label in classes or () if not isinstance(label, Value)]:
        raise ValueError(f"the label {odd[0]!r} is neither text nor a number, {remedy}")


def record_of(thing: Family | Equation) -> dict[str, Any]:
    """Return the name and the settings of a family or a fitter."""
    name = thing.name if isinstance(thing, Family) else type(thing).__name__
    return {"name": name, **arguments_of(type(thing), thing)}


def with_objects(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the stored arguments of a model or of its parameters, with objects for the names and records in them."""
    arguments = arguments | {"objective": objective_of(arguments["objective"])}
    for key, kinds in {"family": BUILT_IN, "fitter": _FITTERS}.items():
        if isinstance(record := arguments.get(key), dict):
            try:
                arguments[key] = kinds[record["name"]](**{name: record[name] for name in record.keys() - {"name"}})
            except (KeyError, TypeError):
                raise ValueError(f"{key}: expected the name and the settings of one of {', '.join(kinds)}") from None
    return arguments
