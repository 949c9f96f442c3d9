"""What models and searches ask of a family."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from torch_clr.stored.pickles import public
from torch_clr.support.checks import require, require_tensor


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

    def link(self, z: Tensor) -> Tensor:
        """Return values in the target's units on the scale of the equations."""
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
        """Return each row's cost, which is 0 for a perfect prediction."""
        return (linear - self.link(z)).square()

    def working(self, linear: Tensor, z: Tensor, observed: bool = False) -> tuple[Tensor, Tensor]:
        """Return the working response and the curvature, whose weighted least squares is a Newton step from `linear`.

        The curvature is that of half the deviance: its expected value, as in Fisher scoring, or the `observed` one.
        """
        response = torch.broadcast_tensors(self.link(z), linear)[0]
        return response, torch.ones_like(response)

    def check(self, z: Tensor, batch_dims: int = 0) -> None:
        """Raise a ValueError that names the first target that this family can't have."""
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
