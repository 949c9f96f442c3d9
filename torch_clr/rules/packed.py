"""Terms as tensors, so that many conditions are evaluated at once, on any device and in a compiled graph."""

import enum
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.rules.simplify import Literal
from torch_clr.rules.splits import Split, literals_hold
from torch_clr.rules.thresholds import soft_above
from torch_clr.stored.pickles import stored_part
from torch_clr.support.checks import batch_shape
from torch_clr.support.records import map_tensors


class Test(enum.IntEnum):
    """The kind of question that a literal asks of its cell."""

    FLAG = 0  # is it true?
    ABOVE = 1  # is it above the operand?
    AMONG = 2  # is it one of the operands?
    MISSING = 3


@stored_part
@dataclass(frozen=True, eq=False)
class PackedTerms:
    """A batch of m terms of at most k literals each, as padded tensors. A call returns the rows of each term.

    Attributes
    ----------
    attribute, test : (..., m, k) int64
        The column that each literal reads, and its `Test`.
    value, unused : (..., m, k) bool
        The answer that the test must give, and whether the place is empty.
    operands : (..., m, k, S) float64
        Sorted, and padded with infinity.
    """

    attribute: Tensor
    value: Tensor
    unused: Tensor
    test: Tensor
    operands: Tensor

    @staticmethod
    def of(terms: Sequence[Sequence[Literal]], device: torch.device, k: int = 0) -> "PackedTerms":
        """Pack terms into tensors, padded to the longest term or to `k` literals."""
        k = max([k, *map(len, terms)])
        places = [_fields(term[i] if i < len(term) else None) for term in terms for i in range(k)]
        size = max([1, *(len(operands) for *_, operands in places)])
        table = torch.tensor([fields for *fields, _ in places], dtype=torch.int64, device=device)
        padded = [[*operands, *[math.inf] * (size - len(operands))] for *_, operands in places]
        attribute, value, unused, test = (each.clone() for each in table.view(len(terms), k, 4).unbind(-1))
        operands = torch.tensor(padded, dtype=torch.float64, device=device).view(len(terms), k, size)
        return PackedTerms(attribute, value.bool(), unused.bool(), test, operands)

    @staticmethod
    def joined(parts: Sequence["PackedTerms"], dim: int) -> "PackedTerms":
        size = max(part.operands.shape[-1] for part in parts)
        return map_tensors(lambda *tensors: torch.cat(tensors, dim), *(part.widened(size) for part in parts))

    def widened(self, size: int) -> "PackedTerms":
        """Return the same terms with room for `size` operands in each literal."""
        return replace(self, operands=pad(self.operands, (0, size - self.operands.shape[-1]), value=math.inf))

    def __len__(self) -> int:
        return self.attribute.shape[-2]

    def __bool__(self) -> bool:
        """Return True. The compiler of torch 2.11 asks this before the fields are set, when there is no length yet."""
        return True

    def __call__(self, x: Tensor) -> Tensor:
        """Return each term's rows: (..., N, n) to (..., m, N) bool."""
        return self._holds(self._cells(x.detach())).unflatten(-2, self.attribute.shape[-2:]).all(-2)

    def soft(self, x: Tensor, scale: Tensor) -> Tensor:
        """Return how far each term holds on each row, from 0 to 1, as the product of its literals: (..., m, N) float64.

        Each threshold is soft over the (..., n) `scale` of its column, and gradients reach `x`, `scale` and the
        operands. Tests of categories, and any test of a missing cell, stay hard.
        """
        cells = self._cells(x)
        is_soft = ((self.test == Test.ABOVE.value) & ~self.unused).flatten(-2)[..., None] & cells.isfinite()
        threshold = self.operands[..., 0].flatten(-2)[..., None]
        above = soft_above(cells.where(is_soft, 0), threshold.where(is_soft, 0), self._cells(scale[..., None, :]))
        holds = above.where(self.value.flatten(-2)[..., None], 1 - above).where(is_soft, self._holds(cells.detach()))
        return holds.unflatten(-2, self.attribute.shape[-2:]).prod(-2)

    def _cells(self, x: Tensor) -> Tensor:
        """Return the (..., m k, N) float64 cells that the literals read."""
        attribute, columns = self.attribute.flatten(-2), x.mT
        if attribute.ndim == 1:
            return columns.index_select(-2, attribute).double()
        columns = columns.expand(*batch_shape(x=columns.shape[:-2], terms=attribute.shape[:-1]), -1, -1)
        return columns.take_along_dim(attribute.expand(*columns.shape[:-2], -1)[..., None], -2).double()

    def _holds(self, cells: Tensor) -> Tensor:
        test, operands = self.test.flatten(-2)[..., None], self.operands.detach().flatten(-3, -2)
        wanted = self.value.flatten(-2)[..., None]
        holds = literals_hold(cells, operands, test == Test.ABOVE.value, test == Test.MISSING.value, wanted)
        return holds | self.unused.flatten(-2)[..., None]

    def literals(self, chosen: Iterable[int]) -> list[list[Literal]]:
        """Return the literals of the terms with these indices, for one problem. A negative index is padding."""
        places = [index for index in chosen if index >= 0]
        fields = (self.attribute, self.value, self.unused, self.test, self.operands)
        terms = zip(*(each[places].tolist() for each in fields), strict=True)
        return [[_literal(*place) for place in zip(*term, strict=True) if not place[2]] for term in terms]


def _fields(literal: Literal | None) -> tuple[Any, ...]:
    """Return a literal's entries in `PackedTerms`: attribute, value, unused, test and operands. None is padding."""
    if literal is None:
        return 0, False, True, Test.FLAG, []
    if not isinstance(literal, Split):
        return *literal, False, Test.FLAG, [1.0]
    if literal.operator == "missing":
        return literal.column, True, False, Test.MISSING, []
    if literal.codes is None:
        return literal.column, literal.affirms, False, Test.ABOVE, [literal.value]
    return literal.column, literal.affirms, False, Test.AMONG, sorted(literal.codes)


def _literal(attribute: int, value: bool, _: bool, test: int, operands: list[float]) -> Literal:
    if test == Test.FLAG:
        return attribute, value
    if test == Test.MISSING:
        return Split(attribute, "missing")
    if test == Test.ABOVE:
        return Split(attribute, ">" if value else "<=", operands[0])
    return Split.of_set(attribute, frozenset(operands) - {math.inf}, value)


def covered_rows(terms: Sequence[Sequence[Literal]], x: Any) -> Any:
    """Return the rows on which any of the terms holds: (..., N, n) to (..., N) bool, as tensors or as NumPy arrays."""
    if not isinstance(x, Tensor):
        shareable = np.require(x if x.flags.forc else x.copy(), np.float64, "W")
        return covered_rows(terms, torch.from_numpy(shareable)).numpy()
    packed = PackedTerms.of(terms, x.device)
    if packed.attribute.numel() and x.shape[-1] <= (last := max(columns_read(terms))):
        raise ValueError(f"x must have at least {last + 1} attributes, got shape {tuple(x.shape)}")
    return packed(x if x.ndim > 1 else x[None]).any(-2).view(x.shape[:-1])


def columns_read(terms: Iterable[Iterable[Literal]]) -> list[int]:
    """Return the column of each literal."""
    return [literal.column if isinstance(literal, Split) else literal[0] for term in terms for literal in term]
