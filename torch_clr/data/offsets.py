"""Find the intercept of data that comes in pieces, and any offsets that would swamp its sums of squares."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.data.inputs import Inputs
from torch_clr.equations.intercept import Origin, flat, intercept_among
from torch_clr.support.records import take

_LARGE = 1e3  # an offset of this many typical deviations costs a loss six of its sixteen digits
_ROWS = 64


@dataclass(frozen=True, eq=False)
class RowSummary:
    """Enough of the rows to place an origin. `a + b` joins two. Rows of no weight, such as padding, don't count.

    Attributes
    ----------
    rows : (..., R, d + 1)
        A few rows `[z, y]`, then rows of NaN.
    least, most : (..., d)
        Each predictor's range. It is exact for one that may be constant, and may be too narrow for the others.
    """

    rows: Tensor
    least: Tensor
    most: Tensor

    @classmethod
    def of(cls, chunk: Inputs) -> "RowSummary":
        """From a chunk with at least one row."""
        y, z, count = chunk.y.detach(), chunk.z.detach(), len(chunk)
        counted = None if chunk.weight is None else (chunk.weight > 0).expand(*chunk.batch, -1)[..., None]
        steps = torch.arange(min(count, _ROWS), device=y.device)
        if counted is None:
            places = (steps * count // len(steps)).expand(*chunk.batch, -1)
        else:
            running = counted[..., 0].cumsum(-1)
            places = torch.searchsorted(running, steps * running[..., -1:] // len(steps) + 1).clamp(max=count - 1)
        some_y, some_z = take((y.expand(*chunk.batch, -1, -1), z.expand(*chunk.batch, -1)), places)
        rows = torch.cat([some_z.double()[..., None], some_y.double()], -1)
        least, most = rows[..., 1:].amin(-2), rows[..., 1:].amax(-2)
        if counted is not None:
            rows = rows.where(counted.any(-2, keepdim=True), torch.nan)
        # Only the columns that look constant are read in full.
        columns = flat(least, most).reshape(-1, y.shape[-1]).any(0).nonzero()[:, 0]
        cells = y.mT.index_select(-2, columns).double()
        cells = cells if counted is None else cells.where(counted.mT, least[..., columns, None])
        least[..., columns], most[..., columns] = cells.amin(-1), cells.amax(-1)
        empty = rows[..., 0, :1].isnan()
        return cls(rows, least.where(~empty, torch.inf), most.where(~empty, -torch.inf))

    def __add__(self, other: "RowSummary") -> "RowSummary":
        rows = torch.cat([self.rows, other.rows], -2)
        rows = take(rows, rows[..., 0].isnan().argsort(dim=-1, stable=True)[..., :_ROWS])
        return RowSummary(rows, self.least.minimum(other.least), self.most.maximum(other.most))

    def rules_out_an_intercept(self) -> bool:
        """Then further rows can change nothing."""
        return not (flat(self.least, self.most) | (self.least > self.most)).any()

    def origin(self) -> Origin:
        """The intercept, with offsets of 0 for all but the columns that need one."""
        intercept = intercept_among(self.least, self.most)
        found = intercept.any(-1, keepdim=True)
        middle = _middle(self.rows)
        deviations = (self.rows - middle[..., None, :]).abs()
        large = middle.abs() > _LARGE * _middle(deviations.where(deviations > 0, torch.nan))
        level = self.most.where(intercept, 0).sum(-1).where(found[..., 0], 1)
        return Origin(intercept, level, middle.where(large & found & ~pad(intercept, (1, 0)), 0))


def moved(rows: Inputs, origin: Origin) -> Inputs:
    y, z = origin.moved(rows.y, rows.z)
    return replace(rows, y=y, z=z)


def _middle(rows: Tensor) -> Tensor:
    return rows.nanquantile(0.5, -2, interpolation="lower")
