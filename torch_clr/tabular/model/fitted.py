"""Everything that a fit leaves behind. A saved model holds exactly this."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.model import rule_list
from torch_clr.tabular.model.measures import Figures
from torch_clr.tabular.model.rules import Rule
from torch_clr.tabular.segment import Segment


@dataclass(frozen=True)
class Model(Schema):
    """A schema, and the rules over it.

    Attributes
    ----------
    target, target_spread : str, float
        The name of the target, and its standard deviation.
    rows, incomplete_rows : int
        The training rows of positive weight, and those of them with a missing cell in a usable column.
    rules : tuple of Rule
        The first that holds on a row predicts it, and `global_fit` does if none holds.
    candidates : tuple of Rule
        The contenders for the first rule, best first.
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

    @property
    def in_conditions(self) -> set[str]:
        """The names of the columns that decide which rule holds."""
        return {literal.column for rule in self.rules for term in rule.condition.terms for literal in term.literals}

    @property
    def needed(self) -> tuple[str, ...]:
        """The names of the columns that a prediction reads."""
        used = self.in_conditions | {predictor.column for predictor in self.predictors}
        return tuple(name for name in self.names if name in used)

    def segments(self) -> list[Segment]:
        """The rules over the coded table, with the global fit last."""
        return [rule.segment(self) for rule in (*self.rules, self.global_fit)]

    def match(self, table: Any) -> np.ndarray:
        """The index of the rule that covers each row, or -1."""
        return rule_list.first_match(self.segments()[:-1], self.code(self.align(table), self.in_conditions))

    def apply(self, table: Any) -> tuple[np.ndarray, np.ndarray]:
        """Each row's rule, as `match` gives it, and its prediction."""
        coded, segments = self.code(self.align(table), self.needed), self.segments()
        match = rule_list.first_match(segments[:-1], coded)
        return match, rule_list.predict(segments, match, self.design(coded))
