"""The terms that a condition may be built from, as one tensor."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import combinations, product
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.rules.columns import Columns
from torch_clr.rules.condition import Condition
from torch_clr.rules.literals import PackedTerms
from torch_clr.stored.pickles import public, stored_part
from torch_clr.support.checks import require_count
from torch_clr.support.tensors import map_blocks, sum_blocks, take

TERM_LIMIT = 200_000


@public("torch_clr")
@dataclass(frozen=True, eq=False)
class Terms:
    """A table of m terms on Boolean attributes, each an AND of at most k literals.

    Every method takes Boolean `x`, or soft `x` in [0, 1], where a term's membership is the product of its literals.

    Attributes
    ----------
    literals : (m, k) int64
        `i + 1` stands for attribute i, `-(i + 1)` for its negation, and 0 for no literal.

    Examples
    --------
    >>> terms = Terms.up_to(attributes=7, k=2)
    >>> len(terms), str(terms.condition([0, 97]))
    (98, 'x0 or (not x5 and not x6)')
    """

    literals: Tensor
    shared_by_batch: ClassVar[bool] = True

    @staticmethod
    def count(attributes: int, k: int, term_limit: int = TERM_LIMIT) -> int:
        """Return how many terms `up_to` would list. More than `term_limit` raise a ValueError."""
        require_count("attributes", attributes)
        require_count("k", k)
        count = sum(math.comb(attributes, size) * 2**size for size in range(1, min(k, attributes) + 1))
        if count > term_limit:
            raise ValueError(
                f"k={k} over {attributes} attributes makes {count:,} terms, past term_limit={term_limit:,}: "
                "lower k, drop attributes from x or raise term_limit"
            )
        return count

    @classmethod
    def up_to(
        cls, attributes: int, k: int, *, device: torch.device | str | None = None, term_limit: int = TERM_LIMIT
    ) -> "Terms":
        """Return every conjunction of 1 to k literals on distinct attributes, shortest first.

        More than `term_limit` terms raise a ValueError.
        """
        cls.count(attributes, k, term_limit)
        k = min(k, attributes)
        parts = []
        for size in range(1, k + 1):
            chosen = torch.tensor(list(combinations(range(1, attributes + 1), size)), device=device)
            signs = torch.tensor(list(product((1, -1), repeat=size)), device=device)
            parts.append(pad((chosen[:, None] * signs).flatten(0, 1), (0, k - size)))
        return cls(torch.cat(parts))

    def __len__(self) -> int:
        return len(self.literals)

    def __call__(self, x: Tensor) -> Tensor:
        """Return each row's membership of each term: (..., N, n) to (..., N, m), in the dtype of `x`."""
        return self._membership(x.mT).mT

    def check(self, x: Tensor) -> None:
        """Raise a ValueError unless `x` is Boolean and has these attributes."""
        attributes = int(self.literals.max())
        if x.dtype != torch.bool or x.ndim < 2 or x.shape[-1] != attributes:
            raise ValueError(f"x must be Boolean, of shape (..., N, {attributes}), got {x.dtype} {tuple(x.shape)}")

    def with_always_true(self) -> "Terms":
        """Return these terms and, last, the empty term, which lets a cover reach any coverage."""
        return Terms(pad(self.literals, (0, 0, 0, 1)))

    def condition(self, chosen: Iterable[int]) -> Condition:
        """Return the OR of the terms with these indices, with no redundant term or literal. -1 is padding."""
        terms = [set(term) - {0} for term in self.literals[[index for index in chosen if index >= 0]].tolist()]
        for term in terms:
            for literal in sorted(term):
                if _holds_wherever(term - {literal}, terms):
                    term.remove(literal)
        for term in sorted(terms, key=len, reverse=True):
            if _holds_wherever(term, others := [other for other in terms if other is not term]):
                terms = others
        return Condition([(abs(code) - 1, code > 0) for code in term] for term in terms)

    def sums(self, x: Tensor, values: Tensor) -> Tensor:
        """Return the sum of `values` over the rows of each term: (..., N, n) and (..., c, N) to (..., c, m)."""

        def work(columns: Tensor, block: Tensor) -> Tensor:
            return block @ self._membership(columns).to(block.dtype).mT

        return sum_blocks(work, self._width(x), x.mT, values)

    def mix(self, x: Tensor, gates: Tensor) -> Tensor:
        """Return for each row the sum of `gates` over the terms that hold on it, as (..., c, N).

        `x` is (..., N, n), and `gates` (..., c, m) has c numbers for each term.
        """

        def work(columns: Tensor) -> Tensor:
            return gates @ self._membership(columns).to(gates.dtype)

        return torch.cat(list(map_blocks(work, self._width(x), x.mT)), -1)

    def each(self, x: Tensor, chosen: Tensor) -> Iterator[Tensor]:
        """Yield T masks (..., K, N), of which the t-th marks the rows on which each of K conditions' t-th term holds.

        `chosen` (..., K, T) holds the indices of the conditions' terms. The padding -1 holds on no row.
        """
        table = _literal_table(x.mT)
        # With the problems' tables stacked, a literal is one whole row to copy, which is far faster than a gather.
        firsts = torch.arange(0, math.prod(table.shape[:-1]), table.shape[-2], device=x.device)
        codes = self.literals[chosen] % table.shape[-2] + firsts.view(*table.shape[:-2], 1, 1, 1)
        table = table.flatten(0, -2)
        for term, used in zip(codes.unbind(-2), (chosen >= 0).unbind(-1), strict=True):
            holds = used[..., None]
            for literal in term.unbind(-1):
                holds = holds * table.index_select(0, literal.flatten()).unflatten(0, literal.shape)
            yield holds

    def union(self, x: Tensor, chosen: Tensor) -> Tensor:
        """Return the (..., K, N) mask of the rows of Boolean `x` on which each of K conditions holds.

        `chosen` (..., K, T) holds the indices of the conditions' terms, padded with -1.
        """
        covered = x.new_zeros(*chosen.shape[:-1], x.shape[-2])
        for holds in self.each(x, chosen):
            covered |= holds
        return covered

    def _width(self, x: Tensor) -> int:
        """Return how many memberships one row has, over all terms and problems. This sets the size of a block."""
        return len(self) * math.prod(x.shape[:-2])

    def _membership(self, columns: Tensor) -> Tensor:
        """Return the (..., m, N) memberships of the terms, from `columns` (..., n, N), the transpose of `x`."""
        table = _literal_table(columns)
        first, *others = (table.index_select(-2, codes) for codes in (self.literals % table.shape[-2]).unbind(-1))
        return math.prod(others, start=first)


@stored_part
@dataclass(frozen=True, eq=False)
class ColumnTerms:
    """A table of m terms on real columns. Each problem of a batch has its own."""

    packed: PackedTerms
    columns: Columns

    def __len__(self) -> int:
        return len(self.packed)

    def __call__(self, x: Tensor) -> Tensor:
        """Return each row's membership of each term: (..., N, C) to (..., N, m) bool."""
        self.check(x)
        return self.packed(x).mT

    def check(self, x: Tensor) -> None:
        self.columns.check(x)

    def condition(self, chosen: Iterable[int]) -> Condition:
        """Return the OR of the terms with these indices. A negative index is padding."""
        return Condition(self.packed.literals(chosen), self.columns)

    def union(self, x: Tensor, chosen: Tensor) -> Tensor:
        """Return the (..., K, N) mask of the rows of `x` (..., N, C) on which each of K conditions holds.

        `chosen` (..., K, T) holds the indices of the conditions' terms, padded with -1.
        """
        terms = take(self.packed, chosen.flatten(-2).clamp(min=0))

        def work(columns: Tensor) -> Tensor:
            return (terms(columns.mT).unflatten(-2, chosen.shape[-2:]) & (chosen >= 0)[..., None]).any(-2)

        return torch.cat(list(map_blocks(work, terms.attribute.numel(), x.detach().mT)), -1)


def _holds_wherever(known: set[int], terms: list[set[int]]) -> bool:
    """Return whether the OR of the `terms` is true on every row that has the `known` literals, coded as in `Terms`.

    The rows are split on a literal of the shortest term that is still open, until each part is decided.
    """
    opposites = {-literal for literal in known}
    terms = [term - known for term in terms if term.isdisjoint(opposites)]
    if not terms or not (shortest := min(terms, key=len)):
        return bool(terms)
    return all(_holds_wherever({sign * min(shortest)}, terms) for sign in (-1, 1))


def _literal_table(columns: Tensor) -> Tensor:
    """Return every literal's value on every row: (..., n, N) attributes to (..., 2n + 1, N).

    Row 0 is always true, and a signed code of `Terms.literals` indexes its own row.
    """
    columns = columns.contiguous()
    negated = ~columns if columns.dtype == torch.bool else 1 - columns
    return torch.cat([torch.ones_like(columns[..., :1, :]), columns, negated.flip(-2)], -2)
