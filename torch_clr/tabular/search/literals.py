"""Literals over binned columns, whose sums over rows come from one histogram."""

from dataclasses import dataclass, field, replace
from functools import cached_property, reduce

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

# A term is a sorted tuple of literals' indices, and a DNF a sorted tuple of terms.
Term = tuple[int, ...]
Dnf = tuple[Term, ...]
ALWAYS: Dnf = ((),)
_CACHED_CELLS = 2**26


def dnf(*terms: Term) -> Dnf:
    """The one spelling of a condition, without the literal that is always true."""
    return tuple(sorted({tuple(sorted(set(term) - {0})) for term in terms}))


def length(condition: Dnf) -> int:
    return sum(map(len, condition))


@dataclass(frozen=True, eq=False)
class BinnedLiterals:
    """L literals on N rows. Each holds on a run of one column's bins, less at most one bin.

    Literal 0 is always true. Bins are numbered through all the columns, from 1.

    Attributes
    ----------
    bins : (C, N) int32
        The bin of each cell.
    ordered : (C,) bool
        Whether a column's bins are ranges of numbers. `missing` (C,) is the bin of its missing cells, or 0.
    column, low, high, hole : (L,) long
        A literal holds where its column's bin is in [low, high) and is not `hole`. A hole of 0 is none.
    coarse : (L,) bool
        The literals of which every pair is tried. The others are reached by local search only.
    """

    bins: Tensor
    ordered: Tensor
    missing: Tensor
    column: Tensor
    low: Tensor
    high: Tensor
    hole: Tensor
    coarse: Tensor
    _cache: dict[Term, Tensor] = field(default_factory=dict, init=False, repr=False)

    def __getitem__(self, rows: Tensor) -> "BinnedLiterals":
        return replace(self, bins=self.bins[:, rows])

    def holds(self, literals: Tensor) -> Tensor:
        """Evaluate literals given by their indices: (...) to (..., N) bool."""
        cells = self.bins[self.column[literals]]
        low, high, hole = (edge[literals, None].int() for edge in (self.low, self.high, self.hole))
        return (cells >= low) & (cells < high) & (cells != hole)

    def term_rows(self, term: Term) -> Tensor:
        """(N,) bool. The result is cached, so it must not be changed in place."""
        if term not in self._cache:
            if len(self._cache) * self.bins.shape[1] > _CACHED_CELLS:
                self._cache.clear()
            if len(term) > 1:
                self._cache[term] = self.term_rows(term[:-1]) & self.term_rows(term[-1:])
            else:
                self._cache[term] = self.holds(torch.tensor(term or (0,)))[0]
        return self._cache[term]

    def rows(self, condition: Dnf) -> Tensor:
        """(N,) bool. A condition without terms never holds."""
        return reduce(torch.logical_or, map(self.term_rows, condition)) if condition else ~self.term_rows(())

    def sums(self, values: Tensor) -> Tensor:
        """Sum values over the rows of every literal: (N, M) float32 to (L, M) float64."""
        rows, offsets = self._rows_by_bin
        histogram = embedding_bag(rows, values, offsets, mode="sum").double()
        running = histogram.cumsum(0)
        inside = running.index_select(0, self.high - 1).sub_(running.index_select(0, self.low - 1))
        return inside.sub_(histogram.index_select(0, self.hole))

    @cached_property
    def _rows_by_bin(self) -> tuple[Tensor, Tensor]:
        ordered, places = self.bins.flatten().sort(stable=True)
        every_bin = torch.arange(int(self.high.max()), dtype=ordered.dtype)
        return places % self.bins.shape[1], torch.searchsorted(ordered, every_bin)
