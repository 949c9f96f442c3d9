"""Least squares on a few predictors, chosen for each set of rows."""

import copy

from torch import Tensor

from torch_clr.equations.intercept import restricted
from torch_clr.equations.quadratic import LeastSquares
from torch_clr.equations.subsets import Price, chosen_mask
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_count


@public("torch_clr.equations")
class Sparse(LeastSquares):
    """Least squares on at most `max_predictors` columns besides the intercept. The other weights are exactly 0.

    Columns are added one at a time, and then exchanged for as long as that lowers the error. That can stop short of
    the best subset, which is NP-hard to find. Gradients hold the subset fixed.

    Parameters
    ----------
    max_predictors : int
    max_swaps : int
        The most exchanges. 0 is plain forward selection.

    Raises
    ------
    ValueError
        If either argument is not a count.

    Examples
    --------
    >>> import torch
    >>> y = torch.randn(50, 6, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    >>> weights = Sparse(2)(y, y[:, 1] - y[:, 4] + 0.01 * y[:, 0], torch.ones_like(y[:, 0]))
    >>> weights.nonzero().flatten().tolist()
    [1, 4]
    """

    def __init__(self, max_predictors: int, max_swaps: int = 20) -> None:
        super().__init__()
        require_count("max_predictors", max_predictors, least=0)
        require_count("max_swaps", max_swaps, least=0)
        self.max_predictors, self.max_swaps = int(max_predictors), int(max_swaps)

    def penalised(self, covariances: Tensor, sizes: Tensor) -> Tensor:
        dim = covariances.shape[-1] - 1
        if self.max_predictors >= dim:
            return covariances
        return restricted(covariances, chosen_mask(covariances, Price(), self.max_predictors, self.max_swaps))

    def rough(self) -> "Sparse":
        forward_only = copy.copy(self)
        forward_only.max_swaps = 0
        return forward_only

    def unknowns(self, dim: int) -> int:
        return min(dim, self.max_predictors + 1)

    def extra_repr(self) -> str:
        return f"max_predictors={self.max_predictors}"
