"""What the searches ask of an equation."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

from torch_clr.losses import TermLosses


@dataclass(frozen=True, eq=False)
class FitBySums:
    """A fit that needs only one loss matrix, and so can take any number of rows in one pass.

    Attributes
    ----------
    solve : callable
        From the `TermLosses` of the rows, (..., d + 1, d + 1), to the (..., d) weights.
    damping : callable, optional
        From `y` (..., N, d) and `z` (..., N) to a (..., N) factor on each row's weight in that matrix.
    """

    solve: Callable[[TermLosses], Tensor]
    damping: Callable[[Tensor, Tensor], Tensor] | None = None


class Equation(nn.Module):
    """Fits weighted rows, and says what each row costs. A subclass needs only `forward`, and may replace `costs`.

    All tensors are float64, and their leading dimensions broadcast. A row of weight 0 must not count.

    Attributes
    ----------
    degree : float
        The power of the residual that a cost grows with. The search on real columns averages this root of the costs,
        which one outlier sways less.
    takes_offsets : bool
        Whether adding a constant to `z` or to a predictor only moves the intercept. Then large offsets are taken out
        before the fit, and put back after it.
    """

    degree: float = 1.0
    takes_offsets: bool = False

    def forward(self, y: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        """The (..., d) weights for `y` (..., N, d), `z` (..., N) and the rows' `weight` (..., N)."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(y, z, weight)")

    def costs(self, prediction: Tensor, z: Tensor) -> Tensor:
        """What each row costs, at least 0: (..., N). `prediction` is `y @ weights`."""
        return (prediction - z).square()

    def left_out(self, y: Tensor, z: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The weights, and (..., N) predictions. If it can, an equation predicts each row as if it had not seen it."""
        weights = self(y, z, weight)
        return weights, predictions(y, weights)

    def rough(self) -> "Equation":
        """A cheaper equation with the same costs, for the rounds of a search before the last."""
        return self

    def unknowns(self, dim: int) -> int:
        """How many weights it fits, given `dim` predictors."""
        return dim

    def by_sums(self, y: Tensor, z: Tensor, weight: Tensor) -> FitBySums | None:
        """How to fit far more rows, of which these are a sample. None if sums can't do it."""
        return None


def predictions(y: Tensor, weights: Tensor) -> Tensor:
    """(..., N, d) and (..., d) to (..., N), without copying rows that many equations share."""
    if y.ndim > 2 and y.shape[-3] == 1 and weights.ndim > 1:
        return weights @ y[..., 0, :, :].mT
    return (weights[..., None, :] @ y.mT)[..., 0, :]
