"""One literal on a real column, how two such literals merge, and the code that evaluates every literal."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from torch_clr.stored.pickles import public

Operator = Literal["<=", ">", "==", "!=", "missing", "in", "not in", "not missing"]


@public("torch_clr", weights_only=True)
@dataclass(frozen=True, order=True)
class Split:
    """A test of one column. As in SQL, no comparison holds on a missing cell: only `missing` does.

    `value` is a threshold, the code of a category, or for `in` and `not in` a sorted tuple of codes. The
    operators `missing` and `not missing` have none.

    Raises
    ------
    ValueError
        If the operator is unknown, or the value does not suit it.
    """

    column: int
    operator: Operator
    value: Any = 0.0

    def __post_init__(self) -> None:
        if self.operator not in get_args(Operator):
            raise ValueError(f"operator must be one of {get_args(Operator)}, got {self.operator!r}")
        is_set = self.operator in ("in", "not in")
        if is_set != (isinstance(self.value, Iterable) and getattr(self.value, "ndim", 1) > 0):
            wanted = "several codes" if is_set else "one number"
            raise ValueError(f"the operator {self.operator!r} takes {wanted}, got {self.value!r}")
        numbers = sorted({float(each) + 0.0 for each in (self.value if is_set else [self.value])})  # no -0.0
        if any(map(math.isnan, numbers)):
            raise ValueError(f"no comparison holds with NaN, got {self.value!r}: use the operator 'missing'")
        object.__setattr__(self, "value", tuple(numbers) if is_set else numbers[0])

    @classmethod
    def of_set(cls, column: int, codes: frozenset[float], inside: bool) -> "Split":
        """Return the simplest split that says that a cell is among the `codes` or, unless `inside`, is not."""
        if not codes and not inside:
            return cls(column, "not missing")
        if len(codes) == 1:
            return cls(column, "==" if inside else "!=", *codes)
        return cls(column, "in" if inside else "not in", codes)

    @property
    def codes(self) -> frozenset[float] | None:
        """The categories that the split names, or None if it is no test of categories."""
        if self.operator in ("<=", ">", "missing"):
            return None
        if self.operator == "not missing":
            return frozenset()
        return frozenset(self.value if isinstance(self.value, tuple) else [self.value])

    @property
    def affirms(self) -> bool:
        """Whether the operator is positive. `<=`, `!=`, `not in` and `not missing` each negate another."""
        return self.operator not in ("<=", "!=", "not in", "not missing")

    def holds(self, coded: Any) -> Any:
        """Return the rows of an (N, C) array or tensor on which the split holds, as a mask of the same kind."""
        column = coded[..., self.column]
        cells = column.detach().double() if isinstance(column, Tensor) else torch.tensor(column).double()
        is_threshold = self.operator in ("<=", ">")
        # No cell equals NaN, so NaN stands for an empty set of categories.
        operands = cells.new_tensor([self.value] if is_threshold else sorted(self.codes or [math.nan]))
        flags = cells.new_tensor([is_threshold, self.operator == "missing", self.affirms], dtype=torch.bool)
        mask = literals_hold(cells.reshape(-1), operands, *flags).view(cells.shape)
        return mask if isinstance(column, Tensor) else mask.numpy()

    def both(self, other: "Split") -> "Split | None":
        """Return one split that holds where both do, or None if there is none."""
        if self.column != other.column:
            return None
        mine, its = self.codes, other.codes
        if mine is None or its is None:
            if "not missing" in (self.operator, other.operator) and "missing" not in (self.operator, other.operator):
                return self if mine is None else other
            if self.operator != other.operator:
                return None
            return max(self, other) if self.affirms else min(self, other)
        if self.affirms == other.affirms:
            return Split.of_set(self.column, mine & its if self.affirms else mine | its, self.affirms)
        return Split.of_set(self.column, mine - its if self.affirms else its - mine, True)

    def either(self, other: "Split") -> "Split | None":
        """Return one split that holds where either does, or None if there is none."""
        if self.column != other.column:
            return None
        mine, its = self.codes, other.codes
        if mine is None or its is None:
            overlap = (self.operator, other.operator) == ("<=", ">") and self.value >= other.value
            return Split(self.column, "not missing") if overlap else None
        if self.affirms == other.affirms:
            return Split.of_set(self.column, mine | its if self.affirms else mine & its, self.affirms)
        return Split.of_set(self.column, its - mine if self.affirms else mine - its, False)


def literals_hold(
    cells: Tensor, operands: Tensor, is_threshold: Tensor, asks_missing: Tensor, wanted: Tensor
) -> Tensor:
    """Return the (..., N) mask of the `cells` on which each literal holds. Every form of a condition ends here.

    A literal asks whether a cell is above its first operand if `is_threshold`, and otherwise whether the cell is among
    its sorted (..., S) `operands`. It holds if the answer is the one `wanted`. On a missing cell, only a literal that
    `asks_missing` holds. The three masks are (..., 1).
    """
    nearest = operands
    if operands.shape[-1] > 1:
        operands = operands.expand(*cells.shape[:-1], -1).contiguous()
        place = torch.searchsorted(operands, cells.contiguous()).clamp(max=operands.shape[-1] - 1)
        nearest = operands.gather(-1, place)
    answer = (is_threshold & (cells > operands[..., :1])) | (~is_threshold & (cells == nearest))
    return torch.where(cells.isnan(), asks_missing, answer == wanted)
