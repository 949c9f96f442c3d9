"""The parts of a model's training loss: the rows' deviances, and the penalty for covering too few rows."""

import torch
from torch import Tensor

from torch_clr.families import Family
from torch_clr.support.checks import require, require_tensor

# The charge for a shortfall s, as a share of mu, is 12 s + 40 s². A batch's coverage is noisy, and a square alone would
# push the harder the smaller the batch: past mu on small batches, and not up to it on large ones.
_LINEAR_CHARGE = 12.0
_QUADRATIC_CHARGE = 40.0
# Wider thresholds gain less by retreating, so they are charged less. A strong charge early in training would swamp the
# gradient that turns a learned score towards the segment.
_FULL_CHARGE_WIDTH = 0.1


def row_costs(family: Family, linear: Tensor, z: Tensor, has_outputs: bool) -> Tensor:
    """Return each row's deviance, (..., N).

    With `has_outputs`, `linear` is (..., N, T), and the outputs are averaged.
    """
    require_tensor("z", z)
    is_averaged = has_outputs and not family.has_classes
    wanted = linear.shape[-2:] if is_averaged else linear.shape[-2:-1] if has_outputs else linear.shape[-1:]
    if z.shape[-len(wanted) :] != wanted or (z.ndim > 1 and z.shape[-1] == 1 != wanted[-1]):
        raise ValueError(f"z must have shape (..., {', '.join(map(str, wanted))}), got {tuple(z.shape)}")
    family.check(z, z.ndim - len(wanted))
    costs = family.deviance(linear, z if family.has_classes else z.to(linear.dtype))
    return costs.mean(-1) if is_averaged else costs


def row_shares(weight: Tensor | None, membership: Tensor) -> Tensor:
    """Return each row's share of the weight, (..., N), for rows with this (..., N, R + 1) membership."""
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


def covered_loss(total_cost: Tensor, coverage: Tensor, mu: float, width: float | None) -> Tensor:
    """Return the logarithm of the covered rows' mean cost, plus the penalty for covering less than `mu`.

    This is the loss of SelectiveNet (Geifman and El-Yaniv 2019), with a logarithm. It is infinite if no row is covered.
    """
    tiny = torch.finfo(coverage.dtype).tiny ** 0.5
    mean = (total_cost / coverage.clamp(min=tiny)).clamp(min=tiny)
    loss = mean.log() + coverage_charge(coverage, mu, width)
    return loss.where(coverage > 0, torch.inf)


def coverage_charge(coverage: Tensor, mu: float, width: float | None) -> Tensor:
    """Return the penalty for covering less than `mu`, on the scale of a cost's logarithm.

    `width` is that of the soft thresholds, or None for hard ones.
    """
    shortfall = (1 - coverage / mu).clamp(min=0)
    strength = 1.0 if width is None else min(1.0, _FULL_CHARGE_WIDTH / width)
    return strength * shortfall * (_LINEAR_CHARGE + _QUADRATIC_CHARGE * shortfall)
