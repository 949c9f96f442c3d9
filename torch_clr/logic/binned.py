"""Literals over binned columns, whose sums over rows come from one histogram."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag


@dataclass(frozen=True, eq=False)
class BinnedLiterals:
    """L literals on N rows. Each holds on a run of one column's bins, less at most one bin.

    Literal 0 is always true, and pads short terms. Bins are numbered through all the columns, from 1.

    Attributes
    ----------
    bins : (N, C) long
        The bin of each cell.
    column, low, high, hole : (L,) long
        A literal holds where its column's bin is in [low, high) and is not `hole`. A hole of 0 is none.
    coarse : (L,) bool
        The literals of which every pair is tried. The others are reached by local search only.
    """

    bins: Tensor
    column: Tensor
    low: Tensor
    high: Tensor
    hole: Tensor
    coarse: Tensor

    def __len__(self) -> int:
        return len(self.column)

    def holds(self, literals: Tensor) -> Tensor:
        """Evaluate literals given by their indices: (...) to (..., N) bool."""
        cells = self._by_column[self.column[literals]]
        low, high, hole = (edge[literals, None].to(cells.dtype) for edge in (self.low, self.high, self.hole))
        return (cells >= low) & (cells < high) & (cells != hole)

    def sums(self, values: Tensor) -> Tensor:
        """Sum values over the rows of every literal, at a cost that does not grow with L: (N, M) to (L, M)."""
        rows, offsets = self._rows_by_bin
        histogram = embedding_bag(rows, values, offsets, mode="sum")
        running = histogram.cumsum(0)
        return running[self.high - 1] - running[self.low - 1] - histogram[self.hole]

    @cached_property
    def _by_column(self) -> Tensor:
        return self.bins.T.to(torch.int32).contiguous()

    @cached_property
    def _rows_by_bin(self) -> tuple[Tensor, Tensor]:
        ordered, places = self.bins.flatten().sort(stable=True)
        every_bin = torch.arange(int(self.high.max()), device=ordered.device)
        return places // self.bins.shape[1], torch.searchsorted(ordered, every_bin)
