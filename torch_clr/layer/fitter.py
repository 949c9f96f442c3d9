"""How the layer fits its equations to batches of rows, for any family and any number of outputs."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn.functional import pad

from torch_clr.equations.generalised import LastStep, StoppingRule, bounded, irls, max_move
from torch_clr.equations.protocol import shares_of, weighted_mean
from torch_clr.equations.quadratic import LeastSquares
from torch_clr.families import Family
from torch_clr.rules.prediction import equation_values
from torch_clr.support.checks import LARGEST_VALUE, require

_LEAST_CURVATURE = 1e-5  # where a segment has one outcome only, this all but stops the intercept's drift
_TOLERANCE = 3e-3  # on the root mean square of a step's moves
_MAX_STEPS = 40


class Batch:
    """Training rows as one matrix `cells`, with the columns `[z, features, weight, offset, x]`, and views of its parts.

    The constructor takes the numbers of columns of `z` and of the features, `targets` and `dim`.

    Attributes
    ----------
    z : (N, targets)
        Class labels take one column.
    offset : (N, 1) or None
        The logarithm of the exposure, if the family takes one.
    values : (N, targets + dim)
        The columns of the target and then of the features.
    """

    def __init__(self, cells: Tensor, targets: int, dim: int, has_offset: bool) -> None:
        self.cells, self.values, self._leading = cells, cells[:, : targets + dim], targets + dim + 1 + has_offset
        self.z, self.features, self.weight = cells[:, :targets], self.values[:, targets:], cells[:, targets + dim]
        self.offset, self.x = cells[:, self._leading - 1, None] if has_offset else None, cells[:, self._leading :]

    def looks_sound(self, family: Family) -> Tensor:
        """Return a Boolean scalar tensor: true if a quick test finds all values valid. It does not wait for a GPU."""
        sizes = self.cells[:, : self._leading].abs().sum() + self.x.abs().nansum()
        return (sizes <= LARGEST_VALUE) & ((self.weight[:, None] >= 0) & family.accepts(self.z)).all()

    def has_finite_features(self, family: Family) -> bool:
        """Return whether the features are finite. An invalid `z`, weight or `x` raises a ValueError.

        Features don't raise, since they overflow now and then in mixed precision.
        """
        z, weight = self.z.squeeze(1), self.weight
        require(z.abs() <= LARGEST_VALUE, "z", z, "finite")
        family.check(z)
        require((weight >= 0) & (weight <= LARGEST_VALUE), "sample_weight", weight, "finite and not negative")
        require(~self.x.isinf(), "x", self.x, "finite, or NaN for a missing cell")
        return bool((self.features.abs() <= LARGEST_VALUE).all())


def cells_of_all_ranks(cells: Tensor, steps: Tensor, group: "dist.ProcessGroup") -> tuple[Tensor, bool]:
    """Gather every rank's rows, `cells`. Return them joined in order, and whether all ranks' `steps` agree."""
    reports = [steps.new_zeros(2) for _ in range(dist.get_world_size(group))]
    dist.all_gather(reports, pad(steps[None], (1, 0), value=len(cells)), group)
    sizes, counts = torch.stack(reports, 1).tolist()
    parts = [cells.new_empty(max(*sizes, 1), cells.shape[1]) for _ in sizes]
    dist.all_gather(parts, pad(cells, (0, 0, 0, len(parts[0]) - len(cells))), group)
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)]), len(set(counts)) == 1


@dataclass(frozen=True, eq=False)
class Fitter:
    """Fits K equations at once on the same N rows, with different row weights and T outputs each.

    Their coefficients are (K, d + 1, T), with the intercepts last.
    """

    equation: LeastSquares
    family: Family

    def linear(self, coefficients: Tensor, features: Tensor, offset: Tensor | None) -> Tensor:
        """Return the (..., N, T) linear predictors of the features, with the intercept and the offset."""
        linear = equation_values(pad(features, (0, 1), value=1.0), coefficients)
        return linear if offset is None else linear + offset

    def costs(self, linear: Tensor, z: Tensor) -> Tensor:
        """Return each row's deviance, averaged over the outputs, for (..., N, T) linear predictors.

        `z` holds the (N, T) targets, or (N, 1) class labels.
        """
        if self.family.has_classes:
            return self.family.deviance(linear, z[..., 0])
        return self.family.deviance(linear, z).mean(-1)

    def working(self, linear: Tensor, rows: Batch) -> tuple[Tensor, Tensor]:
        """Return the working response, less the offset, and the weights of one IRLS step, both (K, T, N).

        `linear` holds the (K, N, T) linear predictors to step from. Where a row's response would move very far, its
        weight is raised and its move shortened. The row's gradient, their product, stays the same, so the steps end at
        the same fit.
        """
        response, curvature = self.family.working(linear, rows.z[:, 0] if self.family.has_classes else rows.z)
        slope = (response - linear) * curvature
        curvature = curvature.maximum(slope.abs() / max_move(self.family)).clamp(min=_LEAST_CURVATURE)
        return (slope / curvature + (linear if rows.offset is None else linear - rows.offset)).mT, curvature.mT

    def evidence(self, counts: Tensor, mean_curvature: Tensor) -> Tensor:
        """Return the sample size against which a ridge penalty is weighed.

        That is `counts`, the number of rows, so that the units of `z` and of the rows' weights don't matter. A
        probability has no units. For one, `counts` is multiplied by `mean_curvature`, the mean IRLS weight, which keeps
        the coefficients small if the classes separate.
        """
        return counts * mean_curvature if self.family.predicts_probabilities else counts.expand_as(mean_curvature)

    def converged(self, rows: Batch, mass: Tensor, start: Tensor) -> Tensor:
        """Return the coefficients of K fits with the (K, N) row weights `mass`, by IRLS from `start`."""
        return self._last_step(rows, mass, start).fit[0]

    def left_out_costs(self, rows: Batch, mass: Tensor, start: Tensor) -> Tensor:
        """Return each row's approximate leave-one-out deviance, (K, N), under the fits with the row weights `mass`."""
        y, last = pad(rows.features, (0, 1), value=1.0), self._last_step(rows, mass, start)
        coefficients, weight = last.fit
        steps = zip(last.response.view_as(weight).unbind(1), weight.unbind(1), strict=True)
        left_out = torch.stack([self.equation.left_out(y, *each)[1] for each in steps], -1)
        # One step can't tell how far a fit would move without an influential row, so its estimate is bounded.
        change = bounded(self.family, left_out - equation_values(y, coefficients))
        return self.costs(self.linear(coefficients, rows.features, rows.offset) + change, rows.z)

    def _last_step(self, rows: Batch, mass: Tensor, start: Tensor) -> LastStep[tuple[Tensor, Tensor]]:
        """Run IRLS, and return its last step, whose fit holds the coefficients and the (K, T, N) IRLS weights.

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
            coefficients = self.equation(y.expand(*weight.shape, -1), response.view_as(weight), weight).mT
            return (coefficients, weight), equation_values(y, coefficients).mT.flatten(1)

        linear = equation_values(y, start.expand(len(mass), -1, -1)).mT.flatten(1)
        stopping = StoppingRule(share.expand(-1, *shape).flatten(1) / shape[0], _TOLERANCE)
        return irls(self.family, working, solve, linear, _MAX_STEPS, stopping)
