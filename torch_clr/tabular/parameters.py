"""The estimator's arguments, checked and in plain types."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any, Literal

import numpy as np
from sklearn.utils import check_random_state

from torch_clr.equations import Equation, Huber, LeastSquares, Sparse
from torch_clr.logic.named import Disjunction
from torch_clr.support.checks import require_count, require_seed, require_share
from torch_clr.support.notices import ArgumentError
from torch_clr.tabular.coding.usable import Names, named_columns
from torch_clr.tabular.model.rule_list import Settings

DEFAULT_CURVE = (0.1, 0.25, 0.5, 0.75)
MAX_RESAMPLES = 1000
# The share of the rows that certifies a tolerance, unless `confirm` says otherwise.
_CERTIFYING = 1 / 3
_CHOICES = {
    "outside": ("global", "nan"),
    "solver": ("native", "cvxpylayers"),
    "scale": ("linear", "log"),
    "objective": ("error", "gain"),
}


@dataclass(frozen=True)
class Parameters:
    """The arguments of `ConditionalRegressor` that bear on its result.

    `random_state` is the seed that was used, and `folds` a number even where a splitter made them.
    """

    mu: float
    condition_on: Names
    regress_on: Names
    k: int
    max_terms: int
    n_segments: int
    outside: Literal["global", "nan"]
    folds: int | None
    curve: bool | tuple[float, ...]
    solver: Literal["native", "cvxpylayers"]
    random_state: int
    confirm: float | None = None
    resamples: int | None = None
    scale: Literal["linear", "log"] = "linear"
    objective: Literal["error", "gain"] = "error"
    max_predictors: int | None = None
    within: float | None = None
    reliability: float | None = None
    confidence: float = 0.95
    condition: str | None = None
    select: bool = False

    @classmethod
    def checked(cls, given: dict[str, Any]) -> "Parameters":
        """Check the result of `get_params`."""
        require_share("mu", given["mu"])
        for name in ("k", "max_terms", "n_segments"):
            require_count(name, given[name])
        for name, choices in _CHOICES.items():
            if given[name] not in choices:
                raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {given[name]!r}")
        if not isinstance(given["condition"], str | Disjunction | None):
            raise ValueError(f'condition must be text, such as "age > 40", got {given["condition"]!r}')
        parameters = cls(
            mu=float(given["mu"]),
            condition_on=named_columns(given["condition_on"]),
            regress_on=named_columns(given["regress_on"]),
            k=int(given["k"]),
            max_terms=int(given["max_terms"]),
            n_segments=int(given["n_segments"]),
            outside=given["outside"],
            folds=2 if is_splitter(given["folds"]) else _count("folds", given["folds"], least=2),
            curve=_curve(given["curve"], given["folds"]),
            solver=given["solver"],
            random_state=_seed(given["random_state"]),
            confirm=_between("confirm", given["confirm"], 1),
            resamples=_count("resamples", given["resamples"], least=2),
            scale=given["scale"],
            objective=given["objective"],
            max_predictors=_count("max_predictors", given["max_predictors"], least=0),
            within=_between("within", given["within"], math.inf),
            reliability=_between("reliability", given["reliability"], 1),
            confidence=_between("confidence", given["confidence"], 1) or cls.confidence,
            condition=None if given["condition"] is None else str(given["condition"]),
        )
        parameters._refuse_conflicts()
        check_tolerance(parameters.within, parameters.scale)
        return parameters

    def arguments(self) -> dict[str, Any]:
        """The way back to the estimator's arguments."""
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "select"}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}

    def settings(self, progress: bool) -> Settings:
        given = self.mu, self.k, self.max_terms, self.n_segments, self.solver, self.random_state, progress
        return Settings(*given, equation=self.equation(), objective=self.objective)

    def equation(self) -> Equation:
        """On the log scale the prediction is a median, so the intercept is not moved to the mean."""
        return Huber(recentre=self.scale != "log") if self.max_predictors is None else Sparse(self.max_predictors)

    def global_equation(self) -> LeastSquares:
        return LeastSquares() if self.max_predictors is None else Sparse(self.max_predictors)

    @property
    def curve_coverages(self) -> tuple[float, ...]:
        return DEFAULT_CURVE if self.curve is True else self.curve or ()

    @property
    def kept_back(self) -> float | None:
        """The share of the rows that no search sees."""
        return self.confirm or (_CERTIFYING if self.within else None)

    def _refuse_conflicts(self) -> None:
        has_own = self.condition is not None
        for is_wrong, template in [
            ((self.within is None) != (self.reliability is None), "{within} and {reliability} need each other"),
            (self.within and self.n_segments > 1, "{within} certifies one rule, so {n_segments} must be 1"),
            (self.within and self.objective == "gain", "{within} asks for a small error, and not for {objective} gain"),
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


def check_tolerance(within: Any, scale: str) -> None:
    """An amount that is taken for a share would be met by every prediction."""
    if _between("within", within, math.inf) and scale == "log" and within > 1:
        template = (
            "on the log scale {within} is a share of the actual value, such as 0.1 for 10%, and at most 1: got {got:g}"
        )
        raise ArgumentError(template, got=within)


def is_splitter(folds: Any) -> bool:
    """Whether `folds` is a scikit-learn splitter, or a list of (train, test) positions."""
    return not isinstance(folds, str | bytes) and (hasattr(folds, "split") or isinstance(folds, Iterable))


def _count(name: str, value: Any, least: int) -> int | None:
    if value is None:
        return None
    require_count(name, value, least=least)
    return int(value)


def _between(name: str, value: Any, most: float) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < most:
        raise ArgumentError(f"{{{name}}} must be a number in (0, {most}), got {{got!r}}", got=value)
    return float(value)


def _curve(curve: Any, folds: Any) -> bool | tuple[float, ...]:
    if isinstance(curve, bool | np.bool_):
        checked: bool | tuple[float, ...] = bool(curve)
    elif isinstance(curve, Iterable):
        for mu in curve:
            require_share("each coverage in curve", mu)
        checked = tuple(map(float, curve))
    else:
        raise ValueError(f"curve must be True, False or a list of coverages, got {curve!r}")
    if checked and folds is None:
        raise ValueError("curve is measured on held-out rows, so it needs folds, such as folds=5")
    return checked


def _seed(random_state: Any) -> int:
    if random_state is None or isinstance(random_state, np.random.RandomState):
        return int(check_random_state(random_state).randint(2**31 - 1))
    require_seed("random_state", random_state)
    return int(random_state)
