"""Least squares on a few predictors, chosen for each set of rows."""

import copy

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.intercept import diagonal, restricted
from torch_clr.equations.quadratic import LeastSquares
from torch_clr.losses import solve
from torch_clr.support.checks import require_count

_COLLINEAR = 1e-9  # a column of which the chosen ones leave less than this share of the variance adds nothing
_GAIN = 1e-12  # a change must lower the loss by this share of the variance of z
_TIES = 1e-9  # of columns that gain this nearly the same, the first is taken


class Sparse(LeastSquares):
    """Least squares on at most `max_predictors` columns besides the intercept. The other weights are exactly 0.

    Columns are added one at a time, and then exchanged for as long as that lowers the error. That can stop short of
    the best subset, which is NP-hard to find. Gradients hold the subset fixed.

    Parameters
    ----------
    max_predictors : int
    max_swaps : int
        The most exchanges. 0 is plain forward selection.

    Examples
    --------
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
        variances = diagonal(covariances.detach())
        scale = variances.where(variances > 0, 1).rsqrt()
        correlations = covariances.detach() * scale[..., :, None] * scale[..., None, :]
        # Slots hold places in the matrix. An empty one holds 0, the place of z.
        slots = _added(correlations, self.max_predictors)
        for _ in range(self.max_swaps if self.max_predictors > 1 else 0):
            slots, before = _exchanged(correlations, slots), slots
            if torch.equal(slots, before):
                break
        places = torch.arange(1, dim + 1, device=slots.device)
        return restricted(covariances, (slots[..., None] == places).any(-2))

    def rough(self) -> "Sparse":
        forward_only = copy.copy(self)
        forward_only.max_swaps = 0
        return forward_only

    def unknowns(self, dim: int) -> int:
        return min(dim, self.max_predictors + 1)

    def extra_repr(self) -> str:
        return f"max_predictors={self.max_predictors}"


def _added(correlations: Tensor, count: int) -> Tensor:
    """Forward selection, as `count` steps of a Cholesky factorisation that pivots on the gain: (..., count) slots."""
    pull, left = correlations[..., 0, :], diagonal(correlations)
    factor, slots = correlations[..., :0, :], pull[..., :0].long()
    for _ in range(count):
        gain, place = _best(_gains(pull, left))
        used = gain > _GAIN
        row = (
            correlations.take_along_dim(place[..., None], -2) - factor.take_along_dim(place[..., None], -1).mT @ factor
        )
        row = (row[..., 0, :] * left.gather(-1, place).rsqrt()).where(used, 0)
        pull, left = pull - row[..., :1] * row, left - row.square()
        factor, slots = torch.cat([factor, row[..., None, :]], -2), torch.cat([slots, place * used], -1)
    return slots


def _exchanged(correlations: Tensor, slots: Tensor) -> Tensor:
    """The slots after the one exchange that lowers the loss most, if any does. All are rated in closed form."""
    used, width = slots > 0, correlations.shape[-1]
    rows = correlations.take_along_dim(slots[..., None], -2) * used[..., None]
    block = rows.take_along_dim(slots[..., None, :], -1) * used[..., None, :]
    solved = solve(block, torch.cat([rows, torch.diag_embed(used.to(rows.dtype))], -1))
    explained, inverse = solved[..., :width], diagonal(solved[..., width:])
    pull = correlations[..., :1, :] - rows[..., :1].mT @ explained
    left = (diagonal(correlations) - (rows * explained).sum(-2))[..., None, :]
    # Dropping a column gives back to z, and to every other column, the part that it alone explained.
    freed = explained * inverse.where(used, 1).rsqrt()[..., None]
    gains = _gains(pull + freed[..., :1] * freed, left + freed.square()) - freed[..., :1].square() * (1 + _TIES)
    gain, place = _best(gains.flatten(-2))
    replaced = (gain > _GAIN) & (torch.arange(slots.shape[-1], device=slots.device) == place // width)
    return (place % width).where(replaced, slots)


def _gains(pull: Tensor, left: Tensor) -> Tensor:
    """How far each column would lower the loss, from its covariance with the residual and the variance it has left."""
    return pad((pull.square() / left).where(left > _COLLINEAR, 0)[..., 1:], (1, 0))


def _best(gains: Tensor) -> tuple[Tensor, Tensor]:
    most = gains.amax(-1, keepdim=True)
    return most, (gains >= most * (1 - _TIES)).byte().argmax(-1, keepdim=True)
