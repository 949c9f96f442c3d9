"""Everything that a fit leaves behind. A saved model holds exactly this."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import JsonValue

from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.model import rule_list
from torch_clr.tabular.model.domain import Domain
from torch_clr.tabular.model.findings import Certificate, Contrast, Stability
from torch_clr.tabular.model.measures import Figures
from torch_clr.tabular.model.rules import Rule
from torch_clr.tabular.segment import Segment


def check_level(level: float) -> None:
    if not 0 < level <= 0.99:
        raise ValueError(f"level must be in (0, 0.99], got {level!r}")


@dataclass(frozen=True)
class Model(Schema):
    """A schema, and the rules over it.

    Attributes
    ----------
    target, target_spread : str, float
        The name of the target, and its standard deviation on the model's `scale`.
    rows, incomplete_rows : int
        The training rows of positive weight, and those of them with a missing cell in a usable column.
    rules : tuple of Rule
        The first that holds on a row predicts it, and `global_fit` does if none holds.
    candidates : tuple of Rule
        The contenders for the first rule, best first.
    scale : {"linear", "log"}
        With "log", every equation gives the natural logarithm of the target.
    objective : {"error", "gain"}
        What the search looked for.
    searched : bool
        False if the condition was given.
    contrasts : tuple of Contrast
        The target and the columns in which the covered rows differ most from the rest.
    reading : dict, optional
        How the command line read the training file.
    """

    target: str
    target_spread: float
    rows: int
    incomplete_rows: int
    rules: tuple[Rule, ...]
    global_fit: Rule
    candidates: tuple[Rule, ...]
    figures: Figures | None
    notices: tuple[str, ...]
    scale: Literal["linear", "log"] = "linear"
    objective: Literal["error", "gain"] = "error"
    searched: bool = True
    stability: Stability | None = None
    certificate: Certificate | None = None
    contrasts: tuple[Contrast, ...] = ()
    reading: dict[str, JsonValue] | None = None

    @property
    def in_conditions(self) -> set[str]:
        """The names of the columns that decide which rule holds."""
        return {literal.column for rule in self.rules for term in rule.condition.terms for literal in term.literals}

    @property
    def needed(self) -> tuple[str, ...]:
        """The names of the columns that a prediction reads."""
        places = {place for rule in (*self.rules, self.global_fit) for place in np.flatnonzero(rule.coef).tolist()}
        places |= {place for rule in self.rules if rule.domain for place in rule.domain.places}
        used = self.in_conditions | {self.predictors[place].column for place in places}
        return tuple(name for name in self.names if name in used)

    def segments(self) -> list[Segment]:
        """The rules over the coded table, with the global fit last."""
        return [rule.segment(self) for rule in (*self.rules, self.global_fit)]

    def match(self, table: Any) -> np.ndarray:
        """The index of the rule that covers each row, or -1."""
        return rule_list.first_match(self.segments()[:-1], self.code(self.align(table), self.in_conditions))

    def apply(self, table: Any) -> tuple[np.ndarray, np.ndarray]:
        """Each row's rule, as `match` gives it, and its prediction in the target's units."""
        match, design = self.locate(table)
        return match, self.in_units(rule_list.predict(self.segments(), match, design))

    def in_units(self, values: np.ndarray) -> np.ndarray:
        """From the scale of the equations to the target's units."""
        with np.errstate(over="ignore"):
            return np.exp(values) if self.scale == "log" else values

    def oddness(self, match: np.ndarray, design: np.ndarray) -> np.ndarray:
        """How far each row lies outside its rule's `Domain`, above 1 if it is unusual. It is 0 if no rule holds."""
        oddness = np.zeros(len(match))
        for index, rule in enumerate(self.rules):
            domain = rule.domain or Domain.of_magnitudes(self.predictors)
            oddness[match == index] = domain.oddness(design[match == index], np.array(rule.coef))
        return oddness

    def bounds(self, match: np.ndarray, design: np.ndarray, level: float) -> np.ndarray:
        """Prediction intervals (N, 2) on the scale of the equations. An unusual row's is wider by its oddness."""
        if self.figures is None:
            raise ValueError("prediction intervals come from held-out rows: fit with folds, such as folds=5")
        check_level(level)
        radius = np.array([*(rule.radius(level) for rule in self.figures.rules), np.nan])[match]
        radius *= self.oddness(match, design).clip(min=1)
        prediction = rule_list.predict(self.segments(), match, design)
        return np.column_stack([prediction - radius, prediction + radius])

    def locate(self, table: Any) -> tuple[np.ndarray, np.ndarray]:
        """Each row's rule, as `match` gives it, and its (N, d) predictors."""
        coded = self.code(self.align(table), self.needed)
        return rule_list.first_match(self.segments()[:-1], coded), self.design(coded)
