"""Families and fitters as the data of a saved model, and the fields of earlier releases as today's."""

from collections.abc import Sequence
from dataclasses import asdict
from inspect import signature
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from torch_clr import equations
from torch_clr.equations import Equation
from torch_clr.families import BUILT_IN, Family, LogNormal, Normal
from torch_clr.logic.values import Value
from torch_clr.support.objectives import objective_of

# The released argument `scale` is a way to name one of two families.
SCALES: dict[str, Family] = {"linear": Normal(), "log": LogNormal()}
_FITTERS = {
    name: getattr(equations, name) for name in ("Huber", "LeastSquares", "Quantile", "Ridge", "Select", "Sparse")
}


def scale_of(family: Family) -> str:
    return next((scale for scale, each in SCALES.items() if each == family), "linear")


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """The fields of a model or of its parameters. Releases 0.1 and 0.2 had a scale, and a name for the objective."""
    state = dict(state)
    if state.get("scale") in tuple(SCALES):
        state["family"] = SCALES[state.pop("scale")]
    if "objective" in state:
        state["objective"] = objective_of(state["objective"])
    return state


def check_storable(family: Family, fitter: Equation | None, classes: Sequence[Any] | None) -> None:
    """Raise a ValueError that names what a JSON file can't hold, since loading one runs no code."""
    remedy = "so it can't be saved as JSON: pickle the estimator instead"
    if type(family) not in BUILT_IN.values():
        raise ValueError(f"the family {type(family).__name__} ({family.name}) is not one of torch-clr's own, {remedy}")
    if fitter is not None and type(fitter) not in _FITTERS.values():
        raise ValueError(f"the fitter {type(fitter).__name__} is not one of {', '.join(_FITTERS)}, {remedy}")
    if fitter is not None and any(hasattr(value, "requires_grad") for value in _fitter_record(fitter).values()):
        raise ValueError(f"the fitter {type(fitter).__name__} holds a tensor, {remedy}")
    if odd := [label for label in classes or () if not isinstance(label, Value)]:
        raise ValueError(f"the label {odd[0]!r} is neither text nor a number, {remedy}")


def family_record(family: Family) -> dict[str, Any]:
    return {"name": family.name, **asdict(family)}


def _fitter_record(fitter: Equation) -> dict[str, Any]:
    names = [name for name, each in signature(type(fitter)).parameters.items() if "VAR" not in each.kind.name]
    return {"name": type(fitter).__name__, **{name: getattr(fitter, name) for name in names}}


def _built(kinds: dict[str, Any], record: Any) -> Any:
    try:
        return kinds[record["name"]](**{key: value for key, value in record.items() if key != "name"})
    except (KeyError, TypeError):
        raise ValueError(f"expected the name and the settings of one of {', '.join(kinds)}") from None


StoredFamily = Annotated[Family, PlainValidator(lambda each: _built(BUILT_IN, each)), PlainSerializer(family_record)]
StoredEquation = Annotated[
    Equation, PlainValidator(lambda each: _built(_FITTERS, each)), PlainSerializer(_fitter_record)
]
