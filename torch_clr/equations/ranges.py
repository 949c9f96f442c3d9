"""The range of each column on weighted rows, without its wild cells."""

from dataclasses import dataclass

import torch
from torch import Tensor

_SAMPLE = 63  # rows, evenly spaced by weight, that give each column's median and the reach of its bulk
_BULK, _SPARSE = 59, 55  # places in the sample's sorted distances from the median
_GAP = 3.0  # a cell is wild if it lies this many times as far from the median as every cell that is not
_GROWTH = 3  # how often the range may grow by that factor, to follow a long tail


@dataclass(frozen=True, eq=False)
class Ranges:
    """Where the cells of d columns lie, on the rows that have a weight.

    A wild cell, such as a code of -999, is told from a long tail by the gap that parts it from the other cells. About
    one cell in twenty may be wild. A column that nearly always has one value, such as a rare category, has none.

    Attributes
    ----------
    centre : (..., d, 1)
        About the median. It is one of the cells.
    offsets : (..., d, N)
        Each cell less the centre. It is 0 for a row of weight 0.
    wild : (..., d, N) bool
    """

    centre: Tensor
    offsets: Tensor
    wild: Tensor

    @classmethod
    def of(cls, columns: Tensor, share: Tensor) -> "Ranges":
        """From `columns` (..., d, N) and the rows' shares of the weight (..., N), with N > 0. It has no gradient."""
        columns, share = columns.detach(), share.detach()
        steps = torch.linspace(0.5 / _SAMPLE, 1 - 0.5 / _SAMPLE, _SAMPLE, dtype=share.dtype, device=share.device)
        # The small shift keeps rounding from deciding between two rows of equal weight.
        steps = (steps + 1e-9).expand(*share.shape[:-1], -1).contiguous()
        rows = torch.searchsorted(share.cumsum(-1).contiguous(), steps).clamp(max=share.shape[-1] - 1)
        sample = gathered(columns, rows[..., None, :], -1)
        centre = sample.sort(-1).values[..., _SAMPLE // 2, None]
        nearest = (sample - centre).abs().sort(-1).values
        reach = nearest[..., _BULK, None].where(nearest[..., _SPARSE, None] > 0, torch.inf)
        offsets = (columns - centre) * (share > 0)[..., None, :]
        distances = offsets.abs()
        for _ in range(_GROWTH):
            reach = distances.where(distances <= _GAP * reach, 0).amax(-1, keepdim=True)
        return cls(centre, offsets, distances > _GAP * reach)

    def ends(self, columns: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest cell that is not wild, (..., d, 1) each, on the graph of `columns`."""
        cells = columns.where((share > 0)[..., None, :] & ~self.wild, self.centre)
        return cells.amin(-1, keepdim=True), cells.amax(-1, keepdim=True)


def gathered(values: Tensor, places: Tensor, dim: int) -> Tensor:
    """`take_along_dim`, for tensors whose numbers of leading dimensions may differ."""
    ndim = max(values.ndim, places.ndim)
    return values[(None,) * (ndim - values.ndim)].take_along_dim(places[(None,) * (ndim - places.ndim)], dim)
