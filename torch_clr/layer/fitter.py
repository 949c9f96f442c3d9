"""How the layer fits and costs rows, for any family and any number of outputs.

The loss that the layer hands to the optimiser.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.newton import LastStep, StoppingRule, bounded, irls, max_move
from torch_clr.equations.protocol import shares_of, weighted_mean
from torch_clr.equations.quadratic import LeastSquares
from torch_clr.families import Family
from torch_clr.layer.batches import Batch
from torch_clr.rules.prediction import equation_values

_LEAST_CURVATURE = 1e-5  # where a segment has one outcome only, this all but stops the intercept's drift
_TOLERANCE = 3e-3  # on the root mean square of a step's moves
_MAX_STEPS = 40
_PRIOR_ROWS = 2  # rows with the running error that join a batch's own, so that a batch with few has a sound mean
_SMALL_VARIANCE = 1e-2  # a direction of the features with less variance than this counts as collapsing
_NO_VARIANCE = 1e-8
_TINY = 1e-200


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
        curvature = curvature.maximum(slope.abs() / max_move(self.family)).clamp(min=_LEAST_CURVATURE)
        return (slope / curvature + (linear if rows.offset is None else linear - rows.offset)).mT, curvature.mT

    def evidence(self, counts: Tensor, mean_curvature: Tensor) -> Tensor:
        """What a penalty is set against: the number of rows, so that the units of `z` and of the weights don't matter.

        A probability has no units. There the curvature counts too, which keeps the fit small if the classes separate.
        """
        is_probability = self.family.has_events or self.family.has_classes
        return counts * mean_curvature if is_probability else counts.expand_as(mean_curvature)

    def converged(self, rows: Batch, mass: Tensor, start: Tensor) -> Tensor:
        """The weights of the fits on the rows with these (K, N) weights, by Newton steps from the weights `start`."""
        return self._last_step(rows, mass, start).fit[0]

    def left_out_costs(self, rows: Batch, mass: Tensor, start: Tensor) -> Tensor:
        """Each row's (K, N) cost under the fits with these (K, N) weights, as if it had been left out of them."""
        y, last = pad(rows.features, (0, 1), value=1.0), self._last_step(rows, mass, start)
        weights, weight = last.fit
        steps = zip(last.response.view_as(weight).unbind(1), weight.unbind(1), strict=True)
        left_out = torch.stack([self.equation.left_out(y, *each)[1] for each in steps], -1)
        # One step can't tell how far a fit would move without an influential row, so its estimate is bounded.
        change = bounded(self.family, left_out - equation_values(y, weights))
        return self.costs(self.linear(weights, rows.features, rows.offset) + change, rows.z)

    def _last_step(self, rows: Batch, mass: Tensor, start: Tensor) -> LastStep[tuple[Tensor, Tensor]]:
        """Return the last Newton step, whose fit is the weights and the (K, T, N) weights of the rows.

        Classes depend on each other, so the loop sees all T outputs of a fit as one problem with T N rows.
        """
        y, share = pad(rows.features, (0, 1), value=1.0), shares_of(mass)[:, None]
        shape, counts = (start.shape[-1], len(y)), mass.sign().sum(-1)[:, None, None]

        def working(linear: Tensor) -> tuple[Tensor, Tensor]:
            linear = linear.unflatten(-1, shape).mT
            response, curvature = self.working(linear if rows.offset is None else linear + rows.offset, rows)
            mean = weighted_mean(curvature, share).clamp(min=_LEAST_CURVATURE)
            return response.flatten(1), (curvature * self.evidence(torch.ones_like(mean), mean) / mean).flatten(1)

        def solve(response: Tensor, curvature: Tensor, _: object) -> tuple[tuple[Tensor, Tensor], Tensor]:
            weight = (curvature.unflatten(-1, shape) * share * counts).where(share > 0, 0)
            weights = self.equation(y.expand(*weight.shape, -1), response.view_as(weight), weight).mT
            return (weights, weight), equation_values(y, weights).mT.flatten(1)

        linear = equation_values(y, start.expand(len(mass), -1, -1)).mT.flatten(1)
        stopping = StoppingRule(share.expand(-1, *shape).flatten(1) / shape[0], _TOLERANCE)
        return irls(self.family, working, solve, linear, _MAX_STEPS, stopping)


def balanced_error(costs: Tensor, mass: Tensor, running: Tensor, outside: float) -> Tensor:
    """The weighted geometric mean of the errors on the covered rows and on all rows.

    Its gradient is that of each error divided by its own value, so the large error of all rows can't drown the other.
    `costs` and `mass` are (2, N), and `running` holds the (2,) running errors.
    """
    sizes = mass.sum(-1)
    prior = sizes[1] * (_PRIOR_ROWS / max(mass.shape[1], 1)) + _TINY
    errors = torch.linalg.vecdot(costs, mass).addcmul(prior, running) / (sizes + prior)
    covered, everywhere = (errors + _TINY).log()
    return covered.lerp(everywhere, outside).exp()


def collapse(features: Tensor) -> Tensor:
    """The mean of log(1 + 0.01 / variance) over the principal directions of (N, d) features.

    Least squares doesn't mind features that shrink or merge. This does, and leaves well-spread ones alone.
    """
    centred = features - features.mean(0)
    covariance = centred.mT @ centred / len(features)
    rounding = 1e-12 * covariance.detach().diagonal()
    floors = torch.stack([rounding + _SMALL_VARIANCE, rounding + _NO_VARIANCE])
    wide, narrow = torch.linalg.slogdet(covariance + torch.diag_embed(floors)).logabsdet
    return (wide - narrow) / features.shape[1]
