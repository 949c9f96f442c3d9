"""The steps from rows to predictions and to a training loss. `RuleModel` puts them together.

The layer, which serves one equation, calls the same functions.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.families import Family
from torch_clr.support.checks import batch_of_rows, batch_shape, require, require_tensor
from torch_clr.support.loading import ResizableModule
from torch_clr.support.transforming import no_autocast

# Each row's cost, from its linear predictor and its target on the link's scale, as in `Equation.costs`.
Cost = Callable[[Tensor, Tensor], Tensor]
MISSING_EXPOSURE = (
    "the model was fitted with an exposure, so pass exposure= here too. With an exposure of 1, a prediction is a rate"
)
# The charge for a shortfall s, as a share of mu, is 12 s + 40 s². A batch's coverage is noisy, and a square alone would
# push the harder the smaller the batch: past mu on small batches, and not up to it on large ones.
_LINEAR_CHARGE = 12.0
_QUADRATIC_CHARGE = 40.0
# Wider thresholds gain less by retreating, so they are charged less. A strong charge early in training would swamp the
# gradient that turns a learned score towards the segment.
_FULL_CHARGE_WIDTH = 0.1


def first_rule(holds: Tensor) -> Tensor:
    """Return each row's first condition that holds, or R if none does: (..., R, N) bool to (..., N) indices."""
    return (holds.cumsum(-2) == 0).sum(-2)


def first_shares(holds: Tensor) -> Tensor:
    """Return how far each row belongs to each of R soft rules in order, and last to none: (..., N, R + 1).

    `holds` (..., R, N) says how far each rule's condition holds, from 0 to 1. A rule gets that share of what the
    earlier rules have left, so a row's shares sum to 1.
    """
    holds = holds.mT
    return pad(holds, (0, 1), value=1.0) * pad(1 - holds, (1, 0), value=1.0).cumprod(-1)


def soft_or(terms: Tensor) -> Tensor:
    """Return the soft OR of m terms, 1 − Π(1 − term): (..., m, N) to (..., N)."""
    return 1 - (1 - terms).prod(-2)


def equation_values(y: Tensor, coefficients: Tensor, limits: Tensor | None = None) -> Tensor:
    """Return one equation's value on every row of `y` (..., N, d), after clamping `y` to the (d, 2) `limits`.

    The `coefficients` are (d,), or (d, T) for T outputs.
    """
    with no_autocast():
        return _within(y, limits) @ coefficients.to(y.dtype)


def own_values(y: Tensor, coefficients: Tensor, limits: Tensor | None, rule: Tensor) -> Tensor:
    """Return each row's value under the equation of its own `rule` (..., N).

    The `coefficients` are (R + 1, d) or (R + 1, d, T). The sum starts at the last column, which is a table's intercept,
    and then takes the others in order. With a matrix product, a row's last digits would depend on the other rows and on
    the machine.
    """
    y = _within(y, None if limits is None else _of_rows(limits, rule))
    if coefficients.ndim == 3:
        with no_autocast():
            return (y[..., None, :] @ _of_rows(coefficients.to(y.dtype), rule))[..., 0, :]
    return (y * _of_rows(coefficients.to(y.dtype), rule)).roll(1, -1).cumsum(-1)[..., -1]


def batch_predictions(
    family: Family,
    coefficients: Tensor,
    limits: Tensor | None,
    rule: Tensor,
    y: Tensor,
    exposure: Tensor | None,
    needs_exposure: bool,
) -> Tensor:
    """Return the (..., N) predictions of a batch of problems, each with R equations. Leading dimensions broadcast.

    The `coefficients` are (..., R, d), the `limits` (..., R, d, 2), and `rule` (..., N) has each row's equation. The
    predictions are in the target's units. With `needs_exposure`, an `exposure` of None raises a ValueError.
    """
    *batch, rules, dim = coefficients.shape
    batch_shape(result=tuple(batch), rows=batch_of_rows({"y": y}, {"x": rule, "exposure": exposure}))
    if y.shape[-1] != dim:
        raise ValueError(f"y must have the {dim} columns of the fit, got the shape {tuple(y.shape)}")
    if (offset := family.offset(exposure)) is None and needs_exposure:
        raise ValueError(MISSING_EXPOSURE)
    first = torch.arange(0, coefficients.numel() // dim, rules, device=rule.device).view(*batch, 1)
    y, limits = (
        y.to(torch.promote_types(y.dtype, coefficients.dtype)),
        None if limits is None else limits.reshape(-1, dim, 2),
    )
    linear = own_values(y, coefficients.reshape(-1, dim), limits, first + rule)
    return family.inverse(linear if offset is None else linear + offset.to(linear.dtype))


def capped(values: Tensor, ceiling: Tensor | None) -> Tensor:
    """Return the values of equations, lowered to the `ceiling` where they exceed it. None means no ceiling."""
    return values if ceiling is None else values.minimum(ceiling.to(values.dtype))


def clamped(values: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Return `values.clamp(low, high)`, in which a value that equals a bound keeps its whole derivative.

    A range that was read off the cells has a cell on each bound. `Tensor.clamp` may give half of that cell's
    derivative to the bound, and that half is lost if the bound is detached.
    """
    bounded = values.clamp(low, high)
    return values.where(bounded == values, bounded)


def _of_rows(by_rule: Tensor, rule: Tensor) -> Tensor:
    """Return each row's entry of `by_rule`, whose first dimension the rows' (..., N) `rule` indexes."""
    return by_rule.index_select(0, rule.flatten()).view(*rule.shape, *by_rule.shape[1:])


def _within(y: Tensor, limits: Tensor | None) -> Tensor:
    """Return `y` clamped to the (..., d, 2) `limits`, or unchanged if those are None."""
    return y if limits is None else clamped(y, *limits.to(y.dtype).unbind(-1))


class ExposedModule(ResizableModule):
    """The base of the modules that predict, which adds the logarithm of an exposure to their linear predictors.

    Attributes
    ----------
    needs_exposure : bool
        Whether a call without an exposure raises a `ValueError`. The `state_dict` keeps this flag. It is no buffer, so
        that `torch.compile` and `torch.export` can read it.
    """

    family: Family
    needs_exposure: bool = False

    def _set_needs_exposure(self, needs_exposure: bool) -> None:
        if needs_exposure and not self.family.takes_exposure:
            raise ValueError(f"needs_exposure is for counts and amounts, and the {self.family.name} family takes none")
        self.needs_exposure = bool(needs_exposure)

    def _with_exposure(self, linear: Tensor, exposure: Tensor | None, has_outputs: bool = False) -> Tensor:
        """Return the linear predictors `linear` plus the logarithm of the (..., N) `exposure`, if there is one.

        `linear` is (..., N), or (..., N, T) with `has_outputs`. An exposure that is needed but missing, or that the
        family doesn't take, raises a ValueError.
        """
        if (offset := self.family.offset(exposure)) is None:
            if self.needs_exposure:
                raise ValueError(MISSING_EXPOSURE)
            return linear
        rows = linear.shape[-2 if has_outputs else -1] if linear.ndim else 1
        if offset.ndim and offset.shape[-1] != rows:
            raise ValueError(f"exposure must have shape (..., {rows}), got {tuple(offset.shape)}")
        return linear + (offset[..., None] if has_outputs else offset).to(linear.dtype)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.family.takes_exposure:
            destination[prefix + "needs_exposure"] = next(self.parameters()).new_tensor(float(self.needs_exposure))

    def _adapt_to(self, state_dict: dict[str, Any], prefix: str) -> None:
        super()._adapt_to(state_dict, prefix)
        if self.family.takes_exposure:
            self.needs_exposure = bool(state_dict.pop(prefix + "needs_exposure", self.needs_exposure))


def row_costs(family: Family, linear: Tensor, z: Tensor, has_outputs: bool, cost: Cost | None) -> Tensor:
    """Return the (..., N) cost of each row's linear predictor for its target `z`: `cost`, or else the deviance.

    With `has_outputs`, `linear` is (..., N, T). The costs of T outputs are averaged, while T classes give one deviance.
    A `z` of the wrong shape, or one that the family can't have, raises a ValueError.
    """
    require_tensor("z", z)
    is_averaged = has_outputs and not family.has_classes
    wanted = linear.shape[-2:] if is_averaged else linear.shape[-2:-1] if has_outputs else linear.shape[-1:]
    if z.shape[-len(wanted) :] != wanted or (z.ndim > 1 and z.shape[-1] == 1 != wanted[-1]):
        raise ValueError(f"z must have shape (..., {', '.join(map(str, wanted))}), got {tuple(z.shape)}")
    family.check(z, z.ndim - len(wanted))
    z = z if family.has_classes else z.to(linear.dtype)
    costs = family.deviance(linear, z) if cost is None else cost(linear, family.link(z))
    return costs.mean(-1) if is_averaged else costs


def row_shares(weight: Tensor | None, membership: Tensor) -> Tensor:
    """Return each row's (..., N) share of the total `weight`. `membership` (..., N, R + 1) gives N and the dtype."""
    rows = membership.shape[-2]
    if weight is None:
        return membership.new_ones(rows) / rows
    require_tensor("sample_weight", weight)
    if weight.shape[-1:] != (rows,):
        raise ValueError(f"sample_weight must have shape (..., {rows}), got {tuple(weight.shape)}")
    if not torch.compiler.is_compiling():
        require(weight.isfinite() & (weight >= 0), "sample_weight", weight, "finite and not negative", weight.ndim - 1)
    weight = weight.to(membership.dtype)
    return weight / weight.sum(-1, keepdim=True)


def coverage_charge(coverage: Tensor, mu: float, width: float | None) -> Tensor:
    """Return the penalty for covering less than `mu`, on the scale of a cost's logarithm.

    `width` is that of the soft thresholds, or None for hard ones.
    """
    shortfall = (1 - coverage / mu).clamp(min=0)
    strength = 1.0 if width is None else min(1.0, _FULL_CHARGE_WIDTH / width)
    return strength * shortfall * (_LINEAR_CHARGE + _QUADRATIC_CHARGE * shortfall)
