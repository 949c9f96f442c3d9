"""Families that are least squares: on the target itself, and on its logarithm."""

import numpy as np
from torch import Tensor

from torch_clr.families.family import Family
from torch_clr.stored.pickles import public


@public("torch_clr.families", weights_only=True)
class Normal(Family):
    """A plain number. A row costs its squared error."""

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
