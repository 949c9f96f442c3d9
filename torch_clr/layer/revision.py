"""When a condition gives way to another."""

import math

import torch
from torch import Tensor

from torch_clr.equations.protocol import Equation

_SHORTFALL = 2.5  # standard errors by which a condition may fall short of its coverage on the rows remembered


def gives_way(
    held: Tensor, found: Tensor, y: Tensor, z: Tensor, weight: Tensor, equation: Equation, mu: float, min_gain: float
) -> bool:
    """Whether the condition on the (N,) rows `held` has lost its coverage, or that on `found` is clearly better."""
    mass = torch.stack([held, found]) * weight
    sizes, total = mass.sum(-1), float(weight.sum())
    standard_error = math.sqrt(mu * (1 - mu) * float(weight.square().sum())) / total
    if sizes[0] / total < max(mu - _SHORTFALL * standard_error, mu / 2):
        return bool(sizes[1] > sizes[0])
    costs = equation.costs(equation.left_out(y, z, mass)[1], z)
    old, new = (costs * mass).sum(-1) / sizes
    return bool(new < (1 - min_gain) * old)
