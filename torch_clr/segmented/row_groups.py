"""Many subsets of the rows, of different sizes, laid out so that one batched product serves them all."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_clr.logic.blocks import added_at


@dataclass(frozen=True, eq=False)
class RowGroups:
    """G subsets of N rows, cut into T tiles of equal length. The work is that of the rows in them, not of G N rows.

    Attributes
    ----------
    rows : (T, S) int64
        A group's last tile is filled up with copies of its first row, which `real` (T, S) marks as false.
    owner : (T,) int64
        Each tile's group.
    """

    rows: Tensor
    real: Tensor
    owner: Tensor
    count: int

    @classmethod
    def of(cls, members: Tensor) -> "RowGroups":
        """From a (G, N) mask."""
        group, row = members.nonzero().unbind(-1)
        sizes, length = members.sum(-1), max(members.shape[-1] // 32, 32)
        tiles = (sizes + length - 1) // length
        owner = torch.repeat_interleave(tiles)
        shift = (tiles.cumsum(0) - tiles) * length - (sizes.cumsum(0) - sizes)
        rows = row.new_full((len(owner) * length,), -1)
        rows[torch.arange(len(row), device=row.device) + shift[group]] = row
        real = (rows := rows.view(-1, length)) >= 0
        return cls(rows.where(real, rows[:, :1]), real, owner, len(members))

    def take(self, values: Tensor) -> Tensor:
        """The rows' values, tile by tile: (N, ...) to (T, S, ...)."""
        return values.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)

    def spread(self, values: Tensor) -> Tensor:
        """Each tile's copy of its group's values: (G, ...) to (T, ...)."""
        return values.index_select(0, self.owner)

    def added(self, values: Tensor) -> Tensor:
        """The sums over each group's tiles: (T, ...) to (G, ...)."""
        return added_at(values.new_zeros(self.count, *values.shape[1:]), self.owner, values)

    def sums(self, values: Tensor) -> Tensor:
        """The sums over each group's rows: (T, S) to (G,)."""
        return self.added(values.sum(1))

    def grams(self, values: Tensor, weight: Tensor) -> Tensor:
        """Each group's weighted sum of outer products: (T, S, w) and (T, S) to (G, w, w)."""
        return self.added((values * weight[..., None]).mT @ values)

    def products(self, values: Tensor, weights: Tensor) -> Tensor:
        """Each row times its group's weights: (T, S, d) and (G, d) to (T, S)."""
        return (self.spread(weights)[:, None] @ values.mT)[:, 0]

    def ranges(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the most in each group: (T, S, d) to two of (G, d). An empty group has zeros."""
        owner, empty = self.owner[:, None].expand(-1, values.shape[-1]), values.new_zeros(self.count, values.shape[-1])
        least = empty.scatter_reduce(0, owner, values.amin(1), "amin", include_self=False)
        return least, empty.scatter_reduce(0, owner, values.amax(1), "amax", include_self=False)
