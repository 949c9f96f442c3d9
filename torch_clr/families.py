"""What a prediction is, and what it costs: the link and the deviance of each kind of target.

`Normal` and `LogNormal` are least squares, on the target and on its logarithm. `Binary` and `Multinomial` predict
classes. `Poisson`, `Gamma` and `Tweedie` predict counts and amounts, with a log link and a variance that is a power of
the mean.
"""

from dataclasses import dataclass
from numbers import Real
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from torch_clr.stored.pickles import public
from torch_clr.support.checks import require, require_tensor

# The working response divides by the curvature, which vanishes on a row whose prediction is certain.
_LEAST_CURVATURE = 1e-10
__all__ = ["Binary", "Family", "Gamma", "LogNormal", "Multinomial", "Normal", "Poisson", "Tweedie"]


@public("torch_clr.families")
@dataclass(frozen=True)
class Family:
    """A link between an equation's value and the target, and the cost of a prediction.

    For least squares on another scale, a subclass replaces `link`, `inverse` and `accepts`. A generalised linear model
    also sets `is_quadratic` to False, and replaces `deviance` and `working`. Every method works row by row.

    Attributes
    ----------
    name : str
    is_quadratic : bool
        Whether the deviance is the squared error of `link(z)`, so that one Newton step is the whole fit.
    takes_exposure : bool
        Whether a prediction is proportional to a row's exposure.
    has_classes : bool
        Whether a row has one class label in `z`, and a value of `linear` for each class.
    has_events : bool
        Whether the target is 1 for an event and 0 otherwise, and a prediction is a probability.
    has_log_link : bool
        Whether a prediction is the exponential of an equation's value, so that a small slip multiplies it.
    has_relative_errors : bool
        Whether an error on the link's scale is a share of the target, so that tolerances are shares too.
    requirement : str
        What `accepts` asks of a target, to follow "must be".
    link_text : str
        The left side of a printed equation, with `{}` for the target's name.
    error_name : str
        What reports call the error: the root of the mean deviance if `is_quadratic`, and otherwise that mean itself.
    ratio_name : str or None
        What the exponential of a slope is called, if it has a meaning.
    inverse_sql : str or None
        `inverse` as standard SQL, in terms of `x`. Without it, `to_sql` refuses the family.

    Examples
    --------
    >>> class SquareRoot(Family):
    ...     name, link_text, requirement = "square root", "sqrt({})", "zero or more"
    ...     def link(self, z): return z.sqrt()
    ...     def inverse(self, linear): return linear.clamp(min=0).square()
    ...     def accepts(self, z): return z >= 0
    >>> SquareRoot().deviance(torch.tensor([1.0]), torch.tensor([9.0]))
    tensor([4.])
    """

    name: ClassVar[str] = "custom"
    is_quadratic: ClassVar[bool] = True
    takes_exposure: ClassVar[bool] = False
    has_classes: ClassVar[bool] = False
    has_events: ClassVar[bool] = False
    has_log_link: ClassVar[bool] = False
    has_relative_errors: ClassVar[bool] = False
    requirement: ClassVar[str] = "a finite number"
    link_text: ClassVar[str] = "link({})"
    error_name: ClassVar[str] = "root mean squared error on the link's scale"
    ratio_name: ClassVar[str | None] = None
    inverse_sql: ClassVar[str | None] = None

    @property
    def predicts_probabilities(self) -> bool:
        """Whether a prediction is the probability of an event or of each class."""
        return self.has_events or self.has_classes

    def link(self, z: Tensor) -> Tensor:
        """Return the link function of `z`, which takes values from the target's units to the scale of the equations."""
        return z

    def inverse(self, linear: Tensor) -> Tensor:
        """Return the prediction, in the target's units, for the value of an equation."""
        return linear

    def inverse_of_array(self, linear: np.ndarray) -> np.ndarray:
        """Return the inverse link of a NumPy array of linear predictors."""
        return self.inverse(torch.from_numpy(np.array(linear, np.float64))).numpy()

    def accepts(self, z: Tensor) -> Tensor:
        """Return the mask of the finite targets that this family can have."""
        return torch.ones_like(z, dtype=torch.bool)

    def deviance(self, linear: Tensor, z: Tensor) -> Tensor:
        """Return each row's deviance for the linear predictor `linear` and the target `z`. A perfect fit gives 0."""
        return (linear - self.link(z)).square()

    def working(self, linear: Tensor, z: Tensor, observed: bool = False) -> tuple[Tensor, Tensor]:
        """Return the working response and the curvature, whose weighted least squares is a Newton step from `linear`.

        The curvature is that of half the deviance: its expected value, as in Fisher scoring, or the `observed` one.
        """
        response = torch.broadcast_tensors(self.link(z), linear)[0]
        return response, torch.ones_like(response)

    def check(self, z: Tensor, batch_dims: int = 0) -> None:
        """Raise a ValueError that names the first target that this family can't have.

        The first `batch_dims` dimensions of `z` count problems, and not rows. Under `torch.compile` nothing is checked.
        """
        if not torch.compiler.is_compiling():
            require(z.isfinite() & self.accepts(z), "z", z, f"{self.requirement} in the {self.name} family", batch_dims)

    def offset(self, exposure: Tensor | None) -> Tensor | None:
        """Return what each row's exposure adds to its equation's value, or None without an exposure.

        Raises
        ------
        ValueError
            If the family takes no exposure, or if one is not above zero.
        """
        if exposure is None:
            return None
        if not self.takes_exposure:
            raise ValueError(f"the {self.name} family takes no exposure: that is for counts and amounts, as in poisson")
        require_tensor("exposure", exposure)
        if not torch.compiler.is_compiling():
            valid = exposure.isfinite() & (exposure > 0)
            require(valid, "exposure", exposure, "finite and above zero", max(exposure.ndim - 1, 0))
        return exposure.log() if exposure.is_floating_point() else exposure.double().log()


def times_own_log(values: Tensor) -> Tensor:
    """Return v log v, defined as 0 at 0 and with a finite derivative there."""
    return values * values.where(values > 0, 1).log()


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
    """Return the (..., N, T) one-hot mask of the labels `z`, for as many classes as `linear` has."""
    classes = linear.shape[-1]
    if not torch.compiler.is_compiling():
        require(z < classes, "z", z, f"a class label from 0 to {classes - 1}")
    return z[..., None] == torch.arange(classes, device=z.device)


def _newton_step(linear: Tensor, probability: Tensor, outcome: Tensor) -> tuple[Tensor, Tensor]:
    """Return the working response and the IRLS weight p(1 − p) of a logistic model, for `outcome`s from 0 to 1."""
    curvature = (probability * (1 - probability)).clamp(min=_LEAST_CURVATURE)
    response = linear + (outcome - probability) / curvature
    return response, curvature.expand_as(response)


class _PowerVariance(Family):
    """The base of the families with a log link, whose variance is proportional to the mean to this `power`."""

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


BUILT_IN = {kind.name: kind for kind in (Normal, LogNormal, Binary, Multinomial, Poisson, Gamma, Tweedie)}


def family_of(family: str | Family) -> Family:
    """Return the family that a name stands for, or the object itself. Anything else raises a ValueError."""
    if isinstance(family, Family):
        return family
    if not isinstance(family, str) or family not in BUILT_IN:
        raise ValueError(
            f"family must be one of {', '.join(map(repr, BUILT_IN))}, or an instance of clr.families.Family, "
            f"got {family!r:.80}"
        )
    return BUILT_IN[family]()
