"""The least-squares problem on which columns and pairs of literals are rated, and starting equations are found."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_clr.equations.generalised import Generalised
from torch_clr.equations.intercept import Origin
from torch_clr.equations.protocol import Equation, predictions, shares_of
from torch_clr.equations.scaling import Scaling
from torch_clr.losses import PenalisedFit, TermLosses, gram, homogeneous, least_squares
from torch_clr.search.problems import (
    some_rows,
)

_FARTHEST = 4000.0  # in units of its column: a cell counts for no more, since sums are taken in float32
_SAMPLE = 256  # the rows from which the origin comes


@dataclass(frozen=True, eq=False)
class Design:
    """A standardised design matrix with few predictors, whose least squares stands in for the user's equation.

    For a GLM, that least squares is one IRLS step from the fit on all rows.

    Attributes
    ----------
    values : (B, N, D + 1)
        `[-z, y]`. For a family, `z` is the working response, and each row is multiplied by the root of its curvature.
    basis : (B, d, D)
        Maps coefficients on these predictors to coefficients on the user's.
    spread : (B,)
        The unit of the target.
    residuals, deviance : (B, N)
        Each row's absolute residual and its deviance under the fit on all rows, in that unit.
    """

    values: Tensor
    basis: Tensor
    origin: Origin
    spread: Tensor
    residuals: Tensor
    deviance: Tensor

    @classmethod
    def of(cls, equation: Equation, y: Tensor, z: Tensor, weight: Tensor, offset: Tensor | None, most: int) -> "Design":
        """Build the design from (B, N, d) `y` and (B, N) `z`, with at most `most` of the equation's `plain_predictors`.

        If predictors are left out, one column holds their joint contribution to the fit on all rows.
        """
        dim, deviance, curvature = y.shape[-1], None, None
        plain = list(equation.plain_predictors(dim))
        basis = torch.eye(dim, dtype=y.dtype, device=y.device).expand(len(y), -1, -1)
        if len(plain) < dim or isinstance(equation, Generalised):
            overall = equation.rough()(y, z, weight, **({} if offset is None else {"offset": offset}))
            if len(plain) < dim:
                basis = _with_the_rest(basis[..., plain], overall)
            if isinstance(equation, Generalised):
                shift = 0 if offset is None else offset
                linear = predictions(y[:, None], overall[:, None])[:, 0] + shift
                deviance, (z, curvature) = equation.family.deviance(linear, z), equation.family.working(linear, z)
                z = z - shift

        counted = (weight > 0).sum(-1, keepdim=True)
        rows = some_rows(_SAMPLE * 2**10, _SAMPLE, y.device) * counted // (_SAMPLE * 2**10)
        rows = (weight <= 0).argsort(dim=-1, stable=True).gather(1, rows)
        origin = Origin.of(y.take_along_dim(rows[..., None], 1), z.gather(1, rows))
        y, z = origin.moved(y, z)
        values = torch.cat([-z[..., None], y @ basis if len(plain) < dim else y], -1)
        if curvature is not None:
            # A row that is left out may lie so far from the fit that its step overflows.
            values = (values * curvature.sqrt()[..., None]).nan_to_num()
        scale = Scaling.of(values, shares_of(weight)).unit
        values = (values / scale).clamp(-_FARTHEST, _FARTHEST)
        basis, spread = basis * (scale[..., :1] / scale[..., 1:]), scale[:, 0, 0]
        if len(plain) > most:
            choice = _most_important(values, weight, (origin.intercept[..., None] & (basis != 0)).any(1), most)
            values, basis = torch.cat([values[..., :1], values[..., 1:] @ choice], -1), basis @ choice
        residuals = (values @ homogeneous(least_squares(gram(values, weight)))[..., None])[..., 0].abs()
        deviance = residuals.square() if deviance is None else deviance / spread[:, None].square()
        return cls(values, basis, origin, spread, residuals, deviance.where(weight > 0, 0))

    def losses(self, weight: Tensor, covered: Tensor) -> TermLosses:
        """Return the design's loss matrices on each of (B, S, N) sets of rows, given the (B, N) sample `weight`."""
        weight = covered * weight[:, None]
        return TermLosses.from_sums(gram(self.values[:, None], weight), weight.sum(-1))

    def restored(self, points: Tensor) -> Tensor:
        """Convert (B, S, D) coefficients on the design to (B, S, d) coefficients on the user's own predictors."""
        return self.origin.for_each().restored(points @ self.basis.mT)


def _most_important(values: Tensor, weight: Tensor, intercept: Tensor, most: int) -> Tensor:
    """Return a (B, D, most) basis: the intercept, the predictors with the largest ridge slopes, and the others' sum."""
    eye = torch.eye(values.shape[-1] - 1, dtype=values.dtype, device=values.device)
    fit = PenalisedFit(gram(values, weight), eye.diagonal()).coefficients
    kept = fit.abs().round(decimals=9).masked_fill(intercept, torch.inf).argsort(descending=True, stable=True)
    return _with_the_rest(eye[kept[:, : most - 1]].mT, fit)


def _with_the_rest(choice: Tensor, fit: Tensor) -> Tensor:
    """Append to a (B, d, j) choice of predictors one column: the part of the (B, d) `fit` on the other predictors."""
    return torch.cat([choice, (fit * (1 - choice.sum(-1)))[..., None]], -1)
