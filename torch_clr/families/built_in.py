"""The built-in families.

`Normal` and `LogNormal` are least squares, on the target and on its logarithm. `Binary` and `Multinomial` predict
classes. `Poisson`, `Gamma` and `Tweedie` predict counts and amounts, with a log link and a variance that is a power of
the mean.
"""

from dataclasses import dataclass
from numbers import Real

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from torch_clr.families.family import Family, times_own_log
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require

# The working response divides by the curvature, which vanishes on a row whose prediction is certain.
_LEAST_CURVATURE = 1e-10


@public("torch_clr.families", weights_only=True)
class Normal(Family):
    """The family of a real-valued target, with the identity link. A row costs its squared error."""

    name, link_text, inverse_sql = "normal", "{}", "x"
    error_name = "root mean squared error"


@public("torch_clr.families", weights_only=True)
class LogNormal(Family):
    """A positive number whose errors are relative. The equations give its logarithm, and a prediction is a median."""

    name, link_text, inverse_sql = "lognormal", "log({})", "EXP(x)"
    has_log_link = has_relative_errors = True
    requirement = "above zero"
    error_name = "root mean squared error of the logarithm"

    def link(self, z: Tensor) -> Tensor:
        return z.log()

    def inverse(self, linear: Tensor) -> Tensor:
        return linear.exp()

    def inverse_of_array(self, linear: np.ndarray) -> np.ndarray:
        """Return NumPy's exponential. It can differ from torch's in the last bit, and saved models rely on it."""
        with np.errstate(over="ignore"):
            return np.exp(linear)

    def accepts(self, z: Tensor) -> Tensor:
        return z > 0


@public("torch_clr.families", weights_only=True)
class Binary(Family):
    """An event, coded as 1, or its absence, coded as 0. The equations give the log-odds, as in logistic regression."""

    name, link_text, inverse_sql = "binary", "log-odds({})", "1 / (1 + EXP(-x))"
    is_quadratic, has_events = False, True
    requirement = "from 0 to 1"
    error_name, ratio_name = "mean deviance", "odds ratio"

    def link(self, z: Tensor) -> Tensor:
        return z.logit()

    def inverse(self, linear: Tensor) -> Tensor:
        return linear.sigmoid()

    def accepts(self, z: Tensor) -> Tensor:
        return (z >= 0) & (z <= 1)

    def deviance(self, linear: Tensor, z: Tensor) -> Tensor:
        z = z.to(linear.dtype)
        return 2 * (times_own_log(z) + times_own_log(1 - z) - z * logsigmoid(linear) - (1 - z) * logsigmoid(-linear))

    def working(self, linear: Tensor, z: Tensor, observed: bool = False) -> tuple[Tensor, Tensor]:
        return _newton_step(linear, linear.sigmoid(), z.to(linear.dtype))


@public("torch_clr.families", weights_only=True)
class Multinomial(Family):
    """One of T classes, labelled 0 to T − 1. There is an equation for each, and their softmax is the prediction.

    `linear` is (..., N, T) and `z` is (..., N). A Newton step takes each class by itself, with the diagonal of the
    curvature.
    """

    name, link_text = "multinomial", "score({})"
    is_quadratic, has_classes = False, True
    requirement = "a class label, counted from 0,"
    error_name = "mean deviance"

    def link(self, z: Tensor) -> Tensor:
        return z.log()

    def inverse(self, linear: Tensor) -> Tensor:
        return linear.softmax(-1)

    def accepts(self, z: Tensor) -> Tensor:
        return (z >= 0) & (z == z.long())

    def deviance(self, linear: Tensor, z: Tensor) -> Tensor:
        return -2 * linear.log_softmax(-1).where(_indicators(linear, z), 0).sum(-1)

    def working(self, linear: Tensor, z: Tensor, observed: bool = False) -> tuple[Tensor, Tensor]:
        return _newton_step(linear, linear.softmax(-1), _indicators(linear, z).to(linear.dtype))


def _indicators(linear: Tensor, z: Tensor) -> Tensor:
    classes = linear.shape[-1]
    if not torch.compiler.is_compiling():
        require(z < classes, "z", z, f"a class label from 0 to {classes - 1}")
    return z[..., None] == torch.arange(classes, device=z.device)


def _newton_step(linear: Tensor, probability: Tensor, outcome: Tensor) -> tuple[Tensor, Tensor]:
    curvature = (probability * (1 - probability)).clamp(min=_LEAST_CURVATURE)
    response = linear + (outcome - probability) / curvature
    return response, curvature.expand_as(response)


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
    """Return the exponential, continued as a line where its square would overflow, to keep outliers' costs finite."""
    most = 300.0 if values.dtype == torch.float64 else 40.0
    within = values.clamp(max=most)
    return within.exp() * (1 + (values - within))
