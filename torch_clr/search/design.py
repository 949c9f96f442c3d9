"""The least-squares problem on which columns and pairs are rated, and starts are found."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_clr.equations.intercept import Origin
from torch_clr.losses import TermLosses, gram, homogeneous, least_squares
from torch_clr.search.problems import some_rows

_WILD = (
    50  # a cell past this many times the offset of nine in ten has no more say in the scale; past its square, in a sum
)
_TYPICAL_ROWS = 256


@dataclass(frozen=True, eq=False)
class Design:
    """Standardised rows, with a bounded number of predictors.

    Attributes
    ----------
    values : (B, N, D + 1)
        `[-z, y]`.
    basis : (B, d, D)
        Maps weights on these predictors to weights on the user's.
    spread : (B,)
        The unit of the target.
    """

    values: Tensor
    basis: Tensor
    origin: Origin
    spread: Tensor

    @classmethod
    def of(cls, y: Tensor, z: Tensor, weight: Tensor, most: int) -> "Design":
        """Past `most` predictors, it keeps those that the fit on all rows leans on most, and that fit's prediction."""
        counted = (weight > 0).sum(-1, keepdim=True)
        rows = some_rows(_TYPICAL_ROWS * 2**10, _TYPICAL_ROWS, y.device) * counted // (_TYPICAL_ROWS * 2**10)
        rows = (weight <= 0).argsort(dim=-1, stable=True).gather(1, rows)
        origin = Origin.of(y.take_along_dim(rows[..., None], 1), z.gather(1, rows))
        y, z = origin.moved(y, z)
        values = torch.cat([-z[..., None], y], -1)
        typical = values.take_along_dim(rows[..., None], 1).abs().sort(1).values[:, None, _TYPICAL_ROWS * 9 // 10]
        typical = typical.where(typical > 0, torch.inf)
        scale = (
            (weight[:, None] @ values.clamp(-_WILD * typical, _WILD * typical).square()) / weight.sum(-1)[:, None, None]
        ).sqrt()
        values = values.clamp(-(_WILD**2) * typical, _WILD**2 * typical)
        scale = scale.where(scale > 0, 1)
        values, basis = values / scale, torch.diag_embed(scale[:, 0, :1] / scale[:, 0, 1:])
        if y.shape[-1] > most:
            matrix = gram(values, weight)
            fit = least_squares(matrix + torch.diag_embed(torch.ones_like(matrix[:, 0])))
            kept = (
                fit.abs()
                .round(decimals=9)
                .masked_fill(origin.intercept, torch.inf)
                .argsort(descending=True, stable=True)
            )
            choice = torch.zeros_like(basis[..., : most - 1]).scatter_(1, kept[:, None, : most - 1], 1)
            choice = torch.cat([choice, (fit * (1 - choice.sum(-1)))[..., None]], -1)
            values, basis = torch.cat([values[..., :1], values[..., 1:] @ choice], -1), basis @ choice
        return cls(values, basis, origin, scale[:, 0, 0])

    def residuals(self, points: Tensor) -> Tensor:
        """(B, S, D) weights to (B, S, N) absolute residuals."""
        return (homogeneous(points) @ self.values.mT).abs()

    def losses(self, weight: Tensor, covered: Tensor) -> TermLosses:
        """The loss matrices of (B, S, N) sets of rows."""
        weight = covered * weight[:, None]
        return TermLosses.from_sums(gram(self.values[:, None], weight), weight.sum(-1))

    def restored(self, points: Tensor) -> Tensor:
        """(B, S, D) weights as (B, S, d) weights on the user's own predictors."""
        return self.origin.for_each().restored(points @ self.basis.mT)
