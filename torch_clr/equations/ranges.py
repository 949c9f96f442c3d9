"""The range of each column on weighted rows, without its wild cells."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_clr.equations.protocol import in_blocks, joined

_SAMPLE = 63  # rows, evenly spaced by weight, that give each column's median and the reach of its bulk
_BULK, _SPARSE = 59, 55  # places in the sample's sorted distances from the median
_GAP = 3.0  # a cell is wild if it lies this many times as far from the median as every cell that is not
_WIDE_GAP = 6.0  # beyond a gap this wide, a cell is wild past doubt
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
    reach : (..., d, 1)
        About the largest distance from the centre that is not wild. It is 0 for a constant column.
    wild : (..., d, N) bool
        False on a row of weight 0.
    """

    centre: Tensor
    reach: Tensor
    wild: Tensor

    @classmethod
    def of(cls, columns: Tensor, share: Tensor, gap: float = _GAP) -> "Ranges":
        """From `columns` (..., d, N) and the rows' shares of the weight (..., N), with N > 0. It has no gradient."""
        columns, share = columns.detach(), share.detach()
        # The small shift keeps rounding from deciding between two rows of equal weight.
        first = 0.5 / _SAMPLE + 1e-9
        steps = torch.linspace(first, first + 1 - 1 / _SAMPLE, _SAMPLE, dtype=share.dtype, device=share.device)
        rows = torch.searchsorted(share.cumsum(-1).contiguous(), steps.expand(*share.shape[:-1], -1).contiguous())
        sample = gathered(columns, rows.clamp(max=share.shape[-1] - 1).unsqueeze(-2), -1)
        centre = sample.sort(-1).values.narrow(-1, _SAMPLE // 2, 1)
        nearest = (sample - centre).abs().sort(-1).values
        bulk = nearest.narrow(-1, _BULK, 1).where(nearest.narrow(-1, _SPARSE, 1) > 0, torch.inf)
        counted, parts = (share > 0).unsqueeze(-2), []
        for cells, middle, reach in in_blocks(-2, centre.numel() * share.shape[-1], columns, centre, bulk):
            distances = (cells - middle).abs_().mul_(counted)
            for _ in range(_GROWTH):
                reach = distances.where(distances <= _GAP * reach, 0).amax(-1, keepdim=True)
            parts.append((reach, distances > gap * reach))
        return cls(centre, *(joined(each, -2) for each in zip(*parts, strict=True)))

    def ends(self, columns: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the greatest cell that is not wild, (..., d, 1) each, on the graph of `columns`."""
        absent, parts = (share <= 0).unsqueeze(-2), []
        for cells, wild in in_blocks(-2, self.wild.numel(), columns.detach(), self.wild):
            ignored = wild | absent
            least, most = cells.where(~ignored, torch.inf).argmin(-1), cells.where(~ignored, -torch.inf).argmax(-1)
            parts.append(torch.stack([least, most], -1))
        low, high = gathered(columns, joined(parts, -2), -1).chunk(2, -1)
        return low, high


def clamped(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Return `values.clamp(low, high)`, in which a value that equals a bound keeps its whole derivative.

    A range that was read off the cells has a cell on each bound. `Tensor.clamp` may give half of that cell's
    derivative to the bound, and that half is lost if the bound is detached.
    """
    bounded = values.clamp(low, high)
    return values.where(bounded == values, bounded)


def wild_rows(y: Tensor, z: Tensor, share: Tensor) -> Tensor:
    """(..., N) bool: the rows with a cell that is wild past doubt, in `y` (..., N, d) or in `z` (..., N)."""
    if not share.shape[-1]:
        return share > 0
    return Ranges.of(torch.cat([z.unsqueeze(-2), y.mT], -2), share, _WIDE_GAP).wild.any(-2)


def gathered(values: Tensor, places: Tensor, dim: int) -> Tensor:
    """`take_along_dim`, for tensors whose numbers of leading dimensions may differ."""
    ndim = max(values.ndim, places.ndim)
    values, places = (each[(None,) * (ndim - each.ndim)] if each.ndim < ndim else each for each in (values, places))
    pairs = enumerate(zip(values.shape, places.shape, strict=True))
    shape = [-1 if axis == dim % ndim else other if own == 1 else own for axis, (own, other) in pairs]
    return values.expand(shape).gather(dim, places.expand(shape))
