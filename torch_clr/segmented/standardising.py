"""One problem's rows, in units that make a prior on the slopes meaningful."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_clr.equations.intercept import Origin, flat
from torch_clr.equations.protocol import shares_of
from torch_clr.equations.scaling import Scaling
from torch_clr.families import Family, Normal

TINY = 1e-300  # stands in for the sum over an empty group, as a divisor


@dataclass(frozen=True, eq=False)
class Standardised:
    """N rows, all with a positive weight.

    Attributes
    ----------
    y : (N, d) float64
        The intercept, or zeros if there is none, and then the predictors that vary. An outlying cell is read as the
        nearer end of its column's range.
    z, weight, offset : (N,) float64
    family : Family
        A quadratic family has become the normal one, with `z` on the scale of its link.
    """

    y: Tensor
    z: Tensor
    weight: Tensor
    offset: Tensor
    family: Family

    @classmethod
    def of(cls, y: Tensor, z: Tensor, weight: Tensor, offset: Tensor | None, family: Family) -> "Standardised":
        """From rows with a positive weight. `z` is on the link's scale if the family is quadratic."""
        origin, share = Origin.of(y, z), shares_of(weight)
        y, centred_z = origin.moved(y, z)
        scaling = Scaling.of(y, share)
        low, high = scaling.low[0], scaling.high[0]
        y, width = y.clamp(low, high), high - low
        # An indicator has a natural unit. Its standard deviation would leave a rare category almost unshrunk.
        is_indicator = ((y - low).minimum(high - y) <= 1e-4 * width).all(0)
        is_used = (width > 1e-12 * origin.offsets[1:].abs()) & ~flat(low, high) & ~origin.intercept
        slopes = (y / (width / 2).where(is_indicator, scaling.unit[0]))[:, is_used]
        if family.is_quadratic:
            spread = (share @ centred_z.abs().sqrt()).square()
            z, family = centred_z / spread.where(spread > 0, 1), Normal()
        offset = torch.zeros_like(z) if offset is None else offset
        return cls(torch.cat([origin.ones(y)[:, None], slopes], -1), z, weight / weight.mean(), offset, family)
