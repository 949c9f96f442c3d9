"""The estimator's arguments, checked and in plain types."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import numpy as np
from sklearn.utils import check_random_state

from torch_clr.support.checks import require_count, require_seed, require_share
from torch_clr.tabular.model.rule_list import Settings

DEFAULT_CURVE = (0.1, 0.25, 0.5, 0.75)
_CHOICES = {"outside": ("global", "nan"), "solver": ("native", "cvxpylayers")}


@dataclass(frozen=True)
class Parameters:
    """The arguments of `ConditionalRegressor` that bear on its result. `random_state` is the seed that was used."""

    mu: float
    condition_on: tuple[int | str, ...] | None
    regress_on: tuple[int | str, ...] | None
    k: int
    max_terms: int
    n_segments: int
    outside: Literal["global", "nan"]
    folds: int | None
    curve: bool | tuple[float, ...]
    solver: Literal["native", "cvxpylayers"]
    random_state: int

    @classmethod
    def checked(cls, given: dict[str, Any]) -> "Parameters":
        """Check the result of `get_params`."""
        require_share("mu", given["mu"])
        for name in ("k", "max_terms", "n_segments"):
            require_count(name, given[name])
        if given["folds"] is not None:
            require_count("folds", given["folds"], least=2)
        for name, choices in _CHOICES.items():
            if given[name] not in choices:
                raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {given[name]!r}")
        return cls(
            mu=float(given["mu"]),
            condition_on=_columns(given["condition_on"]),
            regress_on=_columns(given["regress_on"]),
            k=int(given["k"]),
            max_terms=int(given["max_terms"]),
            n_segments=int(given["n_segments"]),
            outside=given["outside"],
            folds=None if given["folds"] is None else int(given["folds"]),
            curve=_curve(given["curve"], given["folds"]),
            solver=given["solver"],
            random_state=_seed(given["random_state"]),
        )

    def arguments(self) -> dict[str, Any]:
        """The way back to the estimator's arguments."""
        return {name: list(value) if isinstance(value, tuple) else value for name, value in vars(self).items()}

    def settings(self, progress: bool) -> Settings:
        return Settings(self.mu, self.k, self.max_terms, self.n_segments, self.solver, self.random_state, progress)

    @property
    def curve_coverages(self) -> tuple[float, ...]:
        return DEFAULT_CURVE if self.curve is True else self.curve or ()


def _columns(names: Any) -> tuple[int | str, ...] | None:
    if names is None:
        return None
    entries = [names] if isinstance(names, str) or not isinstance(names, Iterable) else names
    return tuple(
        int(name) if isinstance(name, Integral) and not isinstance(name, bool) else str(name) for name in entries
    )


def _curve(curve: Any, folds: int | None) -> bool | tuple[float, ...]:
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
