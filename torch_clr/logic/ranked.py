"""Real columns as ranks. A search on these can't tell a column from any increasing function of it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.logic.blocks import summed_by


@dataclass(frozen=True, eq=False)
class Ranked:
    """C columns of N rows, for each of B problems. A row of weight 0 counts as missing, and so leaves no trace.

    Attributes
    ----------
    rank : (B, C, N) int64
        Each cell's place among the column's distinct values, or `missing`.
    values : (B, C, N) float64
        Those values, rising, and padded with infinity. `count` (B, C) is their number.
    below : (B, C, N + 2) float64
        For each rank, the share of the weight on lower ranks.
    ordered : (B, C) bool
        False for categories, and for a column with one value, on which only `==` says anything.
    """

    rank: Tensor
    values: Tensor
    count: Tensor
    below: Tensor
    ordered: Tensor

    @classmethod
    def of(cls, columns: Tensor, weight: Tensor, categorical: Tensor) -> "Ranked":
        """From (B, C, N) cells, (B, N) weights and a (B, C) mask."""
        rows = columns.shape[-1]
        cells, order = columns.where(weight[:, None] > 0, torch.nan).nan_to_num(torch.inf).contiguous().sort(-1)
        present = cells < torch.inf
        first = pad(cells[..., 1:] > cells[..., :-1], (1, 0), value=True) & present
        rank = (first.cumsum(-1) - 1).where(present, rows + 1)
        values = cells.new_full((*cells.shape[:2], rows + 2), torch.inf).scatter_(-1, rank, cells)[..., :rows]
        share = (weight / weight.sum(-1, keepdim=True))[:, None].expand_as(cells).gather(-1, order)
        below = pad(summed_by(rank, share, rows + 2).cumsum(-1), (1, -1))
        count = first.sum(-1)
        return cls(torch.empty_like(rank).scatter_(-1, order, rank), values, count, below, ~categorical & (count > 1))

    @property
    def missing(self) -> int:
        """The rank of a missing cell. The one before it is that of no row."""
        return self.rank.shape[-1] + 1

    @property
    def levels(self) -> Tensor:
        """(B, C): the number of categories, and 0 for an ordered column."""
        return self.count * ~self.ordered

    def cuts(self, bins: int) -> Tensor:
        """(B, C, bins - 1) ranks: those that begin an ordered column's quantiles, or the heaviest categories."""
        steps = torch.arange(1, bins, device=self.rank.device)
        count, total = self.count[..., None], self.below[..., -1:]
        # With equal weights, these are the "lower" quantiles.
        last_row = 1 / (self.rank < self.missing).sum(-1, keepdim=True).clamp(min=1).double()
        wanted = total * ((1 - last_row) * steps / bins + 1e-12)
        quantiles = torch.searchsorted(self.below, wanted, right=True)
        # A value that fills several quantiles needs a cut below it as well as above.
        quantiles = quantiles - pad(quantiles[..., 1:] == quantiles[..., :-1], (1, 0)).long()
        cuts = steps.where(count <= bins, quantiles)
        if not self.ordered.all():
            mass = pad(self.below.diff(dim=-1)[..., : int(self.levels.max())], (0, bins))
            heaviest = mass.round(decimals=12).argsort(dim=-1, descending=True, stable=True)[..., : bins - 1]
            cuts = cuts.where(self.ordered[..., None], heaviest)
        return self.tidied(cuts)

    def tidied(self, cuts: Tensor) -> Tensor:
        """The (B, C, Q) `cuts` sorted, with `missing` in place of those that repeat or part nothing."""
        cuts = cuts.sort(-1).values
        new = pad(cuts[..., 1:] > cuts[..., :-1], (1, 0), value=True)
        useful = new & (cuts >= self.ordered[..., None]) & (cuts < self.count[..., None])
        return cuts.where(useful, self.missing).sort(-1).values
