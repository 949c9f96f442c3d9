"""An estimator's arguments, checked and in plain types, and the form in which a saved model holds them."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, Literal

import numpy as np

from torch_clr import equations
from torch_clr.equations import Equation
from torch_clr.families import BUILT_IN, Family, LogNormal, Normal, family_of
from torch_clr.rules.columns import Value
from torch_clr.rules.condition import Condition
from torch_clr.rules.named import Disjunction
from torch_clr.stored.pickles import stored_part
from torch_clr.stored.plain_data import arguments_of
from torch_clr.support.checks import require_count, require_seed, require_share
from torch_clr.support.notices import ArgumentError
from torch_clr.support.objective_names import ObjectiveName, objective_of
from torch_clr.tabular.coding.usable import Names, named_columns, resolve_names

# The argument `scale` is a way to name one of two families.
SCALES: dict[str, Family] = {"linear": Normal(), "log": LogNormal()}
_FITTERS: dict[str, Any] = {
    name: getattr(equations, name) for name in ("Huber", "LeastSquares", "Quantile", "Ridge", "Select", "Sparse")
}


def scale_of(family: Family) -> str:
    """Return the value of the argument `scale` that goes with a family: "log" for the lognormal, or else "linear"."""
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
    """Return a family or a fitter as a dictionary of its "name" and its constructor's arguments."""
    name = thing.name if isinstance(thing, Family) else type(thing).__name__
    return {"name": name, **arguments_of(type(thing), thing)}


def with_objects(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the stored arguments of a model or of its parameters, with the objective, family and fitter as objects.

    A file holds the objective as a name, and the other two as dictionaries from `record_of`.
    """
    arguments = arguments | {"objective": objective_of(arguments["objective"])}
    for key, kinds in {"family": BUILT_IN, "fitter": _FITTERS}.items():
        if isinstance(record := arguments.get(key), dict):
            try:
                arguments[key] = kinds[record["name"]](**{name: record[name] for name in record.keys() - {"name"}})
            except (KeyError, TypeError):
                raise ValueError(f"{key}: expected the name and the settings of one of {', '.join(kinds)}") from None
    return arguments


DEFAULT_CURVE = (0.1, 0.25, 0.5, 0.75)
MAX_RESAMPLES = 1000
# The share of the rows that certifies a tolerance, unless `confirm` says otherwise.
_CERTIFYING = 1 / 3
# The least value of each whole number, and the upper end of each open range that starts at 0.
_COUNTS = {"k": 1, "max_terms": 1, "n_segments": 1, "max_segments": 1, "folds": 2, "resamples": 2, "max_predictors": 0}
_UPPER_BOUNDS = {"confirm": 1, "within": math.inf, "reliability": 1, "confidence": 1}
_CHOICES = {"outside": ("global", "rest", "nan"), "solver": ("native", "cvxpylayers"), "scale": tuple(SCALES)}


@stored_part
@dataclass(frozen=True)
class Parameters:
    """The arguments of an estimator that bear on its result. Any that it does not take keep their defaults.

    `random_state` is the seed that was used, and `folds` a number even where a splitter made them. `max_segments` is
    None unless the model is one of every row. `with_constraints` sets the constraints, once the columns are known.
    """

    mu: float = 1.0
    condition_on: Names = None
    regress_on: Names = None
    k: int = 3
    max_terms: int = 4
    n_segments: int = 1
    outside: Literal["global", "rest", "nan"] = "global"
    folds: int | None = None
    curve: bool | tuple[float, ...] = False
    solver: Literal["native", "cvxpylayers"] = "native"
    random_state: int = 0
    confirm: float | None = None
    resamples: int | None = None
    family: Family = SCALES["linear"]
    objective: ObjectiveName = ObjectiveName.ERROR
    max_predictors: int | None = None
    within: float | None = None
    reliability: float | None = None
    confidence: float = 0.95
    condition: str | None = None
    select: bool = False
    extrapolate: bool = False
    fitter: Equation | None = None
    max_segments: int | None = None
    monotonic_cst: tuple[tuple[str, int], ...] | None = None
    require: tuple[str, ...] | None = None

    @classmethod
    def checked(cls, arguments: dict[str, Any]) -> "Parameters":
        """Return the `Parameters` for the dictionary that an estimator's `get_params` gives.

        A bad value, or arguments that conflict, raise a `ValueError`. `monotonic_cst` and `require` are left as None.
        """
        given = cls().arguments() | arguments
        given["folds"] = 2 if is_splitter(given["folds"]) else given["folds"]
        require_share("mu", given["mu"])
        for name, least in _COUNTS.items():
            if given[name] is not None or getattr(cls, name) is not None:
                require_count(name, given[name], least=least)
                given[name] = int(given[name])
        for name, most in _UPPER_BOUNDS.items():
            given[name] = _between(name, given[name], most)
        for name, choices in _CHOICES.items():
            if given[name] not in choices:
                raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {given[name]!r}")
        for name in ("select", "extrapolate"):
            if not isinstance(given[name], bool | np.bool_):
                raise ValueError(f"{name} must be True or False, got {given[name]!r}")
        if not isinstance(given["condition"], str | Condition | Disjunction | None):
            raise ValueError(f'condition must be text, such as "age > 40", or a Condition, got {given["condition"]!r}')
        if not isinstance(given["fitter"], Equation | None):
            raise ValueError(f"fitter must be an instance of clr.equations.Equation, got {given['fitter']!r}")
        given |= {
            "mu": float(given["mu"]),
            "condition_on": named_columns(given["condition_on"]),
            "regress_on": named_columns(given["regress_on"]),
            "curve": _curve(given["curve"], given["folds"]),
            "random_state": _seed(given["random_state"]),
            "family": _family(given["family"], given["scale"]),
            "objective": objective_of(given["objective"]),
            "confidence": given["confidence"] or cls.confidence,
            "condition": None if given["condition"] is None else str(given["condition"]),
            # The estimators select by default, so a fitter takes the place of the selection.
            "select": bool(given["select"]) and given["fitter"] is None,
            "extrapolate": bool(given["extrapolate"]),
            "monotonic_cst": None,
            "require": None,
        }
        parameters = cls(**{field.name: given[field.name] for field in fields(cls)})
        parameters._refuse_conflicts()
        check_tolerance(parameters.within, parameters.family)
        return parameters

    def with_constraints(self, monotonic_cst: Any, require: Any, names: list[str]) -> "Parameters":
        """Return the parameters with these arguments checked, and stated on the `names` of a table's columns."""
        if monotonic_cst is None or isinstance(monotonic_cst, Mapping):
            given = monotonic_cst or {}
        elif hasattr(monotonic_cst, "to_dict") and not hasattr(monotonic_cst.index, "step"):
            given = monotonic_cst.to_dict()  # a series that is labelled by the columns
        elif np.shape(monotonic_cst) == (len(names),):
            given = dict(zip(names, monotonic_cst, strict=True))
        else:
            template = (
                "{monotonic_cst} must be a dict from columns to 1, -1 or 0, or list one for each of {count} columns"
            )
            raise ArgumentError(template, count=len(names))
        signs = {}
        for key, sign in given.items():
            (name,) = resolve_names(named_columns([key]), "monotonic_cst", names) or []
            if not isinstance(sign, Real) or sign not in (-1, 0, 1):
                template = "{monotonic_cst} must be 1 (increasing), -1 (decreasing) or 0, but is {sign!r} for {name!r}"
                raise ArgumentError(template, sign=sign, name=name)
            signs[name] = round(float(sign))
        if any(signs.values()) and self.family.has_classes:
            raise ArgumentError("{monotonic_cst} needs a target with a direction: a number, or two labels and no more")
        required = tuple(resolve_names(named_columns(require), "require", names) or ())
        pairs = tuple((name, sign) for name, sign in signs.items() if sign)
        return replace(self, monotonic_cst=pairs or None, require=required or None)

    def arguments(self) -> dict[str, Any]:
        """Return the parameters as keyword arguments of an estimator."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values = {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}
        scale = scale_of(self.family)
        names = {kind(): name for name, kind in BUILT_IN.items()} | {SCALES[scale]: None}
        family = names.get(self.family, self.family)
        values["monotonic_cst"] = self.monotonic_cst and dict(self.monotonic_cst)
        return values | {"scale": scale, "family": family, "objective": self.objective.value}

    @property
    def predicts_outside(self) -> bool:
        return self.outside != "nan"

    @property
    def curve_coverages(self) -> tuple[float, ...]:
        return DEFAULT_CURVE if self.curve is True else self.curve or ()

    @property
    def kept_back(self) -> float | None:
        """The share of the rows that no search sees, or None if no rows are kept back."""
        return self.confirm or (_CERTIFYING if self.within else None)

    @classmethod
    def _from_stored(cls, arguments: dict[str, Any]) -> "Parameters":
        return cls(**with_objects(arguments))

    def _refuse_conflicts(self) -> None:
        has_own, has_fitter = self.condition is not None, self.fitter is not None
        has_limits = self.select or (self.max_segments and not has_fitter)
        for is_wrong, template in [
            ((self.within is None) != (self.reliability is None), "{within} and {reliability} need each other"),
            (self.within and self.n_segments > 1, "{within} certifies one rule, so {n_segments} must be 1"),
            (
                self.within and self.objective.compares_equations,
                "{within} asks for a small error, and not for {objective} gain",
            ),
            (has_fitter and self.max_predictors is not None, "{max_predictors} does not cap a {fitter} of one's own"),
            (self.extrapolate and not has_limits, "{extrapolate} goes with {select}: other equations always do"),
            (has_own and self.n_segments > 1, "{condition} is one rule, so {n_segments} must be 1"),
            (has_own and self.resamples, "{condition} skips the search, which leaves nothing for {resamples} to vary"),
            (has_own and self.curve, "{condition} skips the search, so there is no {curve} of other coverages"),
            (
                (self.resamples or 0) > MAX_RESAMPLES,
                "each of {resamples} repeats the search, and the limit is {most:,}",
            ),
        ]:
            if is_wrong:
                raise ArgumentError(template, most=MAX_RESAMPLES)


def _family(family: Any, scale: str) -> Family:
    chosen = SCALES[scale] if family is None else family_of(family)
    if SCALES[scale] not in (Normal(), chosen):
        template = "{scale} asks for the {implied} family, which conflicts with {family} {name}: give only one"
        raise ArgumentError(template, implied=SCALES[scale].name, name=repr(chosen.name))
    if chosen.has_classes:
        raise ValueError(f"a regressor has one output, so the {chosen.name} family needs a SegmentedClassifier")
    return chosen


def check_tolerance(within: Any, family: Family) -> None:
    """Raise an error if `within` does not suit the family.

    A relative tolerance above 1 is surely meant as an amount.
    """
    if _between("within", within, math.inf) and family.predicts_probabilities:
        raise ArgumentError("{within} is a tolerance for numbers, and not for the {name} family", name=family.name)
    if within and family.has_relative_errors and within > 1:
        template = (
            "on the log scale {within} is a share of the actual value, such as 0.1 for 10%, and at most 1: got {got:g}"
        )
        raise ArgumentError(template, got=within)


def is_splitter(folds: Any) -> bool:
    """Return whether `folds` is a scikit-learn splitter, or a list of (train, test) positions."""
    return not isinstance(folds, str | bytes) and (hasattr(folds, "split") or isinstance(folds, Iterable))


def _between(name: str, value: Any, most: float) -> float | None:
    """Return the argument `name` as a float, or None for None. A value outside (0, `most`) raises an error."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < most:
        raise ArgumentError(f"{{{name}}} must be a number in (0, {most}), got {{got!r}}", got=value)
    return float(value)


def _curve(curve: Any, folds: Any) -> bool | tuple[float, ...]:
    if isinstance(curve, bool | np.bool_):
        checked: bool | tuple[float, ...] = bool(curve)
    elif isinstance(curve, Collection):
        for mu in curve:
            require_share("each coverage in curve", mu)
        checked = tuple(map(float, curve))
    else:
        raise ValueError(f"curve must be True, False or a list of coverages, got {curve!r}")
    if checked and folds is None:
        raise ValueError("curve is measured on held-out rows, so it needs folds, such as folds=5")
    return checked


def _seed(random_state: Any) -> int:
    """Return `random_state` as an integer seed. For None or a `RandomState`, a seed is drawn at random."""
    if random_state is None or isinstance(random_state, np.random.RandomState):
        return int((random_state or np.random).randint(2**31 - 1))
    require_seed("random_state", random_state)
    return int(random_state)
