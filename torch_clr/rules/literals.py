"""The literals of a condition: `Split`, how terms of literals are simplified, and how they are evaluated as tensors."""

import enum
import math
import typing
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.rules.thresholds import soft_above
from torch_clr.stored.pickles import public, stored_part
from torch_clr.support.checks import batch_shape
from torch_clr.support.tensors import map_tensors

Operator = typing.Literal["<=", ">", "==", "!=", "missing", "in", "not in", "not missing"]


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
        """Return the simplest split that holds where a cell is among the `codes`, or is not if `inside` is False."""
        if not codes and not inside:
            return cls(column, "not missing")
        if len(codes) == 1:
            return cls(column, "==" if inside else "!=", *codes)
        return cls(column, "in" if inside else "not in", codes)

    @property
    def codes(self) -> frozenset[float] | None:
        """The codes of the categories that the split names.

        The set is empty for `not missing`. For a threshold and for `missing` the result is None.
        """
        if self.operator in ("<=", ">", "missing"):
            return None
        if self.operator == "not missing":
            return frozenset()
        return frozenset(self.value if isinstance(self.value, tuple) else [self.value])

    @property
    def affirms(self) -> bool:
        """Whether the operator is one of `>`, `==`, `in` and `missing`, of which the other four are negations."""
        return self.operator not in ("<=", "!=", "not in", "not missing")

    def holds(self, coded: Any) -> Any:
        """Return the (N,) mask of the rows of `coded` (N, C) on which the split holds.

        `coded` has numbers for categories and NaN in missing cells. An array gives an array, and a tensor a tensor.
        """
        cells = coded[..., self.column]
        cells = cells.detach().double() if isinstance(cells, Tensor) else np.asarray(cells, np.float64)
        # Searches ask this of many single splits, for which `PackedTerms` would take ten times as long.
        if self.operator in ("<=", ">"):
            return cells > self.value if self.affirms else cells <= self.value
        return covered_rows([[replace(self, column=0)]], cells[..., None])

    def both(self, other: "Split") -> "Split | None":
        """Return the AND of this split and `other` as one split, or None if they can't be merged."""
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
        """Return the OR of this split and `other` as one split, or None if they can't be merged.

        Of thresholds, only a `<=` here and a `>` in `other` that together cover every number are merged.
        """
        if self.column != other.column:
            return None
        mine, its = self.codes, other.codes
        if mine is None or its is None:
            overlap = (self.operator, other.operator) == ("<=", ">") and self.value >= other.value
            return Split(self.column, "not missing") if overlap else None
        if self.affirms == other.affirms:
            return Split.of_set(self.column, mine | its if self.affirms else mine & its, self.affirms)
        return Split.of_set(self.column, its - mine if self.affirms else mine - its, False)


# The index of a Boolean attribute and the value that it must have, or a test of a real column.
Literal = tuple[int, bool] | Split
_Term = frozenset[Literal]


def simplified(terms: Iterable[Iterable[Literal]]) -> list[_Term]:
    """Return an equivalent OR of terms, as sets of literals, in the given order and with no two left to merge.

    Terms that can never hold are dropped, and so is a term that implies another term.
    """
    kept = list(dict.fromkeys(term for term in map(_tightened, terms) if term is not None))
    while True:
        for short, long in permutations(kept, 2):
            if (shorter := _beside(short, long)) != long:
                kept = list(dict.fromkeys(shorter if term == long else term for term in kept))
                break
        else:
            return kept


def _tightened(literals: Iterable[Literal]) -> _Term | None:
    """Return a term with its literals on each column merged where possible, or None if it can never hold."""
    term: set[Literal] = set()
    splits: dict[int, list[Split]] = {}
    for literal in literals:
        if isinstance(literal, Split):
            # A column keeps at most one split of each kind, so this is quick however long the term.
            others = splits.setdefault(literal.column, [])
            for other in list(others):
                if merged := literal.both(other):
                    literal = merged
                    others.remove(other)
                    term.remove(other)
            others.append(literal)
        term.add(literal)
    if any(_opposite(literal) in term for literal in term):
        return None
    is_empty = any(isinstance(each, Split) and each.affirms and each.value == () for each in term)
    return None if is_empty else frozenset(term)


def _beside(short: _Term, long: _Term) -> _Term:
    """Return the term `long`, simplified given that it is in an OR with `short`. If it is redundant, return `short`."""
    extra = [literal for literal in short if not any(_implies(mine, literal) for mine in long)]
    if not extra:
        return short
    if len(extra) > 1:
        return long
    if (opposite := _opposite(extra[0])) in long:
        return long - {opposite}
    if len(short - long) == len(long - short) == 1:
        (first,), (second,) = short - long, long - short
        if isinstance(first, Split) and isinstance(second, Split) and (merged := first.either(second)):
            return long - {second} | {merged}
    return long


def _implies(first: Literal, second: Literal) -> bool:
    """Return whether `second` holds on every row on which `first` does."""
    return first == second or (isinstance(first, Split) and isinstance(second, Split) and first.both(second) == first)


def _opposite(literal: Literal) -> Literal | None:
    """Return the literal that holds exactly where this one fails, or None if there is none.

    A comparison has none, for it fails on a missing cell, and so does its negation.
    """
    if not isinstance(literal, Split):
        return literal[0], not literal[1]
    if literal.operator in ("missing", "not missing"):
        return Split(literal.column, "not missing" if literal.affirms else "missing")
    return None


class Test(enum.IntEnum):
    """The kind of question that a literal asks of its cell."""

    FLAG = 0  # is it true?
    ABOVE = 1  # is it above the operand?
    AMONG = 2  # is it one of the operands?
    MISSING = 3


@stored_part
@dataclass(frozen=True, eq=False)
class PackedTerms:
    """A batch of m terms of at most k literals each, as padded tensors. A call gives a mask of each term's rows.

    Attributes
    ----------
    attribute, test : (..., m, k) int64
        The column that each literal reads, and its `Test`.
    value, unused : (..., m, k) bool
        The answer that the test must give, and whether the entry is padding and no literal.
    operands : (..., m, k, S) float64
        Each literal's threshold or category codes, sorted and padded with infinity.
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
        """Return the `parts` concatenated along the dimension `dim`, with their operands padded to one size."""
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
        """Return the (..., m, N) mask of the rows of `x` (..., N, n) on which each term holds."""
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
        """Return the column of `x` (..., N, n) that each of the m·k literals reads, as (..., m·k, N) float64."""
        attribute, columns = self.attribute.flatten(-2), x.mT
        if attribute.ndim == 1:
            return columns.index_select(-2, attribute).double()
        columns = columns.expand(*batch_shape(x=columns.shape[:-2], terms=attribute.shape[:-1]), -1, -1)
        return columns.take_along_dim(attribute.expand(*columns.shape[:-2], -1)[..., None], -2).double()

    def _holds(self, cells: Tensor) -> Tensor:
        """Return the (..., m·k, N) mask of the rows on which each of the m·k literals holds.

        `cells` has that shape too: it holds each literal's own column, as `_cells` returns it. On a missing cell, only
        a test for missing cells holds. Padding holds on every row.
        """
        test, wanted, unused = (each.flatten(-2)[..., None] for each in (self.test, self.value, self.unused))
        nearest = operands = self.operands.detach().flatten(-3, -2)
        if operands.shape[-1] > 1:
            operands = operands.expand(*cells.shape[:-1], -1).contiguous()
            place = torch.searchsorted(operands, cells.contiguous()).clamp(max=operands.shape[-1] - 1)
            nearest = operands.gather(-1, place)
        is_threshold = test == Test.ABOVE.value
        answer = (is_threshold & (cells > operands[..., :1])) | (~is_threshold & (cells == nearest))
        return torch.where(cells.isnan(), test == Test.MISSING.value, answer == wanted) | unused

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
    """Return the literal that has these entries in `PackedTerms`. This is the inverse of `_fields`."""
    if test == Test.FLAG:
        return attribute, value
    if test == Test.MISSING:
        return Split(attribute, "missing")
    if test == Test.ABOVE:
        return Split(attribute, ">" if value else "<=", operands[0])
    return Split.of_set(attribute, frozenset(operands) - {math.inf}, value)


def covered_rows(terms: Sequence[Sequence[Literal]], x: Any) -> Any:
    """Return the (..., N) mask of the rows of `x` (..., N, n) on which any of the terms holds.

    A tensor gives a tensor, and a NumPy array an array. Too few columns raise a ValueError.
    """
    if not isinstance(x, Tensor):
        shareable = np.require(x if x.flags.forc else x.copy(), np.float64, "W")
        return covered_rows(terms, torch.from_numpy(shareable)).numpy()
    packed = PackedTerms.of(terms, x.device)
    if packed.attribute.numel() and x.shape[-1] <= (last := max(columns_read(terms))):
        raise ValueError(f"x must have at least {last + 1} attributes, got shape {tuple(x.shape)}")
    return packed(x if x.ndim > 1 else x[None]).any(-2).view(x.shape[:-1])


def columns_read(terms: Iterable[Iterable[Literal]]) -> list[int]:
    """Return the index of the column that each literal reads, as one flat list with repeats."""
    return [literal.column if isinstance(literal, Split) else literal[0] for term in terms for literal in term]
