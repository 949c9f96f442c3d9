"""One problem's rows, in units that make a prior on the slopes meaningful."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_clr.equations.intercept import intercept_among
from torch_clr.equations.outliers import Ranges, clamped, ends
from torch_clr.families import Family, Normal

_WILD_RANGES = 8.0  # a wild cell lies this many widths of its column's bulk beyond that bulk
TINY = 1e-300  # stands in for the sum over an empty group, as a divisor


@dataclass(frozen=True, eq=False)
class Standardised:
    """N rows, all with a positive weight.

    Attributes
    ----------
    y : (N, d) float64
        The intercept, or zeros if there is none, and then the predictors that vary.
    z, weight, offset : (N,) float64
    family : Family
        A quadratic family has become the normal one, with `z` on the scale of its link.
    """

    y: Tensor
    z: Tensor
    weight: Tensor
    offset: Tensor
    family: Family


@dataclass(frozen=True, eq=False)
class Scaling:
    """The linear map from the user's rows to `Standardised` ones.

    Attributes
    ----------
    transform : (user's d, d)
    low, high : (user's d,)
        Each predictor's range without its wild cells, such as a code of -999. Those are read as the nearer end.
    z_unit, weight_unit : ()
    """

    transform: Tensor
    low: Tensor
    high: Tensor
    z_unit: Tensor
    weight_unit: Tensor
    family: Family

    @classmethod
    def of(cls, y: Tensor, z: Tensor, weight: Tensor, family: Family) -> "Scaling":
        """From rows with a positive weight. `z` is on the link's scale if the family is quadratic."""
        share, cells = weight / weight.sum(), y.detach()
        low, high = (end[:, 0] for end in ends(cells.mT, Ranges.of(cells.mT, share).outlying))
        # A sparse tail often holds real extremes, which say much about a slope. Only a far larger gap makes one wild.
        reach = _WILD_RANGES * (high - low)
        tame = cells.where((cells >= low - reach) & (cells <= high + reach), low)
        low, high = tame.amin(0), tame.amax(0)
        # Of several constant columns the last is taken, which is where a column of ones is usually appended.
        is_intercept = intercept_among(low.flip(0), high.flip(0)).flip(0)
        has_intercept = is_intercept.any()
        # The intercept may vary by a rounding error, and none of its cells is wild.
        low, high = cells.amin(0).where(is_intercept, low), cells.amax(0).where(is_intercept, high)
        y = clamped(y, low, high)
        mean = share @ y
        ones = is_intercept / mean.where(is_intercept, 1)
        variance = share @ (y - mean * has_intercept).square()
        is_used = (variance > 0) & ~is_intercept & ~(high - low <= 1e-12 * high.abs())
        # An indicator has a natural unit. Its standard deviation would leave a rare category almost unshrunk.
        is_indicator = (((cells - low).minimum(high - cells) <= 1e-4 * (high - low)) & (high > low)).all(0)
        sides = [(y * side).sum(0) / side.sum(0).clamp(min=1) for side in (cells > mean, cells <= mean)]
        unit = ((sides[0] - sides[1]) / 2).where(is_indicator & is_used, variance.where(is_used, 1).sqrt())
        centring = torch.eye(len(mean), dtype=y.dtype, device=y.device) - ones[:, None] * mean
        transform = torch.cat([ones[:, None], (centring / unit)[:, is_used]], -1)
        z_unit = torch.ones_like(share[0])
        if family.is_quadratic:
            spread = (share @ (z - z.median() * has_intercept).abs().sqrt()).square().detach()
            z_unit, family = spread.where(spread > 0, 1), Normal()
        return cls(transform, low, high, z_unit, weight.mean(), family)

    def rows(self, y: Tensor, z: Tensor, weight: Tensor, offset: Tensor | None) -> Standardised:
        offset = torch.zeros_like(z) if offset is None else offset
        y = clamped(y, self.low, self.high) @ self.transform
        return Standardised(y, z / self.z_unit, weight / self.weight_unit, offset, self.family)

    def restored(self, weights: Tensor) -> Tensor:
        """The (S, user's d) weights for the user's rows, from (S, d) weights for standardised ones."""
        return weights @ self.transform.mT * self.z_unit
