"""The range of each column on weighted rows, without its wild cells."""

from dataclasses import dataclass

import torch
from torch import Tensor

_SAMPLE = 63  # rows, evenly spaced by weight, that give each column's median and the reach of its bulk
_BULK, _SPARSE = 59, 55  # places in the sample's sorted distances from the median
_GAP = 3.0  # a cell is wild if it lies this many times as far from the median as every cell that is not
_WIDE_GAP = 6.0  # beyond a gap this wide, a cell is wild past doubt
_COLUMNS = 32  # so many columns are looked at together, which bounds the memory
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
    reach : (..., d, 1)
        About the largest offset that is not wild. It is 0 for a constant column.
    wild : (..., d, N) bool
    """

    centre: Tensor
    offsets: Tensor
    reach: Tensor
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
        return cls(centre, offsets, reach, distances > _GAP * reach)

    def ends(self, columns: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest cell that is not wild, (..., d, 1) each, on the graph of `columns`."""
        cells = columns.where((share > 0)[..., None, :] & ~self.wild, self.centre)
        return cells.amin(-1, keepdim=True), cells.amax(-1, keepdim=True)


def wild_rows(y: Tensor, z: Tensor, share: Tensor) -> Tensor:
    """(..., N) bool: the rows with a cell that is wild past doubt, in `y` (..., N, d) or in `z` (..., N)."""
    wild = torch.zeros_like(share, dtype=torch.bool)
    if share.shape[-1]:
        for columns in torch.cat([z.unsqueeze(-1), y], -1).mT.split(_COLUMNS, -2):
            ranges = Ranges.of(columns, share)
            wild = wild | (ranges.offsets.abs() > _WIDE_GAP * ranges.reach).any(-2)
    return wild


def gathered(values: Tensor, places: Tensor, dim: int) -> Tensor:
    """`take_along_dim`, for tensors whose numbers of leading dimensions may differ."""
    ndim = max(values.ndim, places.ndim)
    values, places = (each[(None,) * (ndim - each.ndim)] if each.ndim < ndim else each for each in (values, places))
    pairs = enumerate(zip(values.shape, places.shape, strict=True))
    shape = [-1 if axis == dim % ndim else other if own == 1 else own for axis, (own, other) in pairs]
    return values.expand(shape).gather(dim, places.expand(shape))
