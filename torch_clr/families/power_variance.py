"""Counts and amounts: families with a log link, whose variance is a power of the mean."""

from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from torch_clr.families.family import Family, times_own_log
from torch_clr.stored.pickles import public


class _PowerVariance(Family):
    is_quadratic, takes_exposure, has_log_link = False, True, True
    link_text, inverse_sql = "log({})", "EXP(x)"
    requirement = "zero or more"
    error_name, ratio_name = "mean deviance", "rate ratio"
    power: float

    def link(self, z: Tensor) -> Tensor:
        return z.log()

    def inverse(self, linear: Tensor) -> Tensor:
        return linear.exp()

    def accepts(self, z: Tensor) -> Tensor:
        return z >= 0

    def working(self, linear: Tensor, z: Tensor, observed: bool = False) -> tuple[Tensor, Tensor]:
        ratio, expected = z * _exp(-linear), _exp((2 - self.power) * linear)
        factor = 2 - self.power + (self.power - 1) * ratio if observed else torch.ones_like(ratio)
        return linear + (ratio - 1) / factor, expected * factor


@public("torch_clr.families", weights_only=True)
class Poisson(_PowerVariance):
    """A count. The equations give the logarithm of its rate for each unit of exposure."""

    name, power = "poisson", 1.0

    def deviance(self, linear: Tensor, z: Tensor) -> Tensor:
        z = z.to(linear.dtype)
        return 2 * (times_own_log(z) - z * linear - z + _exp(linear)).clamp(min=0)


@public("torch_clr.families", weights_only=True)
class Gamma(_PowerVariance):
    """A positive amount whose spread grows in step with its mean. Unlike the lognormal family, it predicts the mean."""

    name, power = "gamma", 2.0
    requirement = "above zero"

    def accepts(self, z: Tensor) -> Tensor:
        return z > 0

    def deviance(self, linear: Tensor, z: Tensor) -> Tensor:
        gap = z.to(linear.dtype).log() - linear
        return 2 * (_exp(gap) - 1 - gap).clamp(min=0)


@public("torch_clr.families", weights_only=True)
@dataclass(frozen=True)
class Tweedie(_PowerVariance):
    """An amount that is often exactly zero, such as the cost of a customer's claims.

    Parameters
    ----------
    power : float
        The variance grows as this power of the mean. It lies between Poisson's 1 and the gamma family's 2.

    Raises
    ------
    ValueError
        If the power is not between 1 and 2.
    """

    name = "tweedie"
    power: float = 1.5

    def __post_init__(self) -> None:
        if not isinstance(self.power, Real) or not 1 < self.power < 2:
            raise ValueError(f"power must be between 1 (poisson) and 2 (gamma), got {self.power!r}")
        object.__setattr__(self, "power", float(self.power))

    def deviance(self, linear: Tensor, z: Tensor) -> Tensor:
        z, p = z.to(linear.dtype), self.power
        saturated = z * z.where(z > 0, 1) ** (1 - p) / ((1 - p) * (2 - p))
        return 2 * (saturated - z * _exp((1 - p) * linear) / (1 - p) + _exp((2 - p) * linear) / (2 - p)).clamp(min=0)


def _exp(values: Tensor) -> Tensor:
    """The exponential, continued as a line where its square would overflow, so that an outlier's cost stays finite."""
    most = 300.0 if values.dtype == torch.float64 else 40.0
    within = values.clamp(max=most)
    return within.exp() * (1 + (values - within))
