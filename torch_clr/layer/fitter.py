"""How the layer fits and costs rows, for any family and any number of outputs."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.quadratic import LeastSquares
from torch_clr.families import Family
from torch_clr.layer.batches import Batch
from torch_clr.model.prediction import equation_values

_MAX_MOVE = 3.0  # no row asks a Newton step to move its linear predictor by more than this
_LEAST_CURVATURE = 1e-5  # where a segment has one outcome only, this all but stops the intercept's drift
# A step treats each class by itself, which can overshoot twofold. Steps this much shorter converge in every family.
_DAMPING = 2 / 3
_TOLERANCE = 1e-2  # on the largest move of a linear predictor
_MAX_STEPS = 40


@dataclass(frozen=True, eq=False)
class Fitter:
    """K fits at once on the same N rows. Their weights are (K, d + 1, T), with the intercepts last."""

    equation: LeastSquares
    family: Family

    def linear(self, weights: Tensor, features: Tensor, offset: Tensor | None) -> Tensor:
        """The (..., N, T) linear predictors."""
        linear = equation_values(pad(features, (0, 1), value=1.0), weights)
        return linear if offset is None else linear + offset

    def costs(self, linear: Tensor, z: Tensor) -> Tensor:
        """Each row's deviance, averaged over the outputs: (..., N, T) and the (N, T) targets or (N, 1) labels."""
        if self.family.has_classes:
            return self.family.deviance(linear, z[..., 0])
        return self.family.deviance(linear, z).mean(-1)

    def working(self, linear: Tensor, rows: Batch) -> tuple[Tensor, Tensor]:
        """The (K, T, N) response, less the offset, and the curvature of a Newton step from `linear`.

        A row that is far off gets more curvature and a shorter move. Their product, the row's slope, stays as it is,
        so the steps end at the same fit.
        """
        response, curvature = self.family.working(linear, rows.z[:, 0] if self.family.has_classes else rows.z)
        slope = (response - linear) * curvature
        curvature = curvature.maximum(slope.abs() / _MAX_MOVE).clamp(min=_LEAST_CURVATURE)
        return (slope / curvature + (linear if rows.offset is None else linear - rows.offset)).mT, curvature.mT

    def evidence(self, counts: Tensor, mean_curvature: Tensor) -> Tensor:
        """What a penalty is set against: the number of rows, so that the units of `z` and of the weights don't matter.

        A probability has no units. There the curvature counts too, which keeps the fit small if the classes separate.
        """
        is_probability = self.family.has_events or self.family.has_classes
        return counts * mean_curvature if is_probability else counts.expand_as(mean_curvature)

    def converged(self, rows: Batch, mass: Tensor, start: Tensor) -> Tensor:
        """The weights of the fits on the rows with these (K, N) weights, by Newton steps from the weights `start`."""
        weights = start.expand(len(mass), -1, -1)
        y, counted = pad(rows.features, (0, 1), value=1.0), mass[..., None] > 0
        for _ in range(_MAX_STEPS):
            response, weight = self._step(rows, mass, weights)
            move = self.equation(y.expand(*response.shape, -1), response, weight).mT - weights
            weights = weights + _DAMPING * move
            if equation_values(y, move).where(counted, 0).abs().max() < _TOLERANCE:
                break
        return weights

    def left_out_costs(self, rows: Batch, mass: Tensor, start: Tensor) -> Tensor:
        """Each row's (K, N) cost under the fits with these (K, N) weights, as if it had been left out of them."""
        y = pad(rows.features, (0, 1), value=1.0)
        if self.family.is_quadratic:
            outputs = [self.equation.left_out(y, z, mass)[1] for z in self.family.link(rows.z).unbind(1)]
            return self.costs(torch.stack(outputs, -1), rows.z)
        weights = self.converged(rows, mass, start)
        response, weight = self._step(rows, mass, weights)
        steps = zip(response.unbind(1), weight.unbind(1), strict=True)
        left_out = torch.stack([self.equation.left_out(y, *each)[1] for each in steps], -1)
        # One step can't tell how far a fit would move without an influential row, so its estimate is bounded.
        change = (left_out - equation_values(y, weights)).clamp(-_MAX_MOVE, _MAX_MOVE)
        return self.costs(self.linear(weights, rows.features, rows.offset) + change, rows.z)

    def _step(self, rows: Batch, mass: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The (K, T, N) response and weights of the least squares that is a Newton step."""
        response, curvature = self.working(self.linear(weights, rows.features, rows.offset), rows)
        weight = mass[:, None] * curvature
        totals, sizes, counts = (each.sum(-1, keepdim=True) for each in (weight, mass[:, None], mass[:, None].sign()))
        return response, (weight * self.evidence(counts, totals / sizes) / totals).where(sizes > 0, 0)
