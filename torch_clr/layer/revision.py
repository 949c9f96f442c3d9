"""When a condition gives way to another."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_clr.equations.protocol import Equation

_SHORTFALL = 3.0  # standard errors by which a condition may fall short of its coverage on the rows remembered
# The challenger was chosen on the rows that judge it. Among equally good conditions, it then leads by up to about this
# many standard errors. The search on real columns discounts such leads itself.
_LUCK_ON_BOOLEAN = 4.5
_LUCK_ON_REAL = 1.5


@dataclass(frozen=True, eq=False)
class Contest:
    """Judges two conditions on the rows `y` (N, d), `z` and `weight` (N,), each with its own fit."""

    y: Tensor
    z: Tensor
    weight: Tensor
    equation: Equation
    mu: float
    min_gain: float
    on_real_columns: bool

    def gives_way(self, held: Tensor, found: Tensor) -> bool:
        """Whether the condition on the (N,) rows `held` has lost its coverage, or that on `found` is clearly better."""
        mass = torch.stack([held, found]) * self.weight
        sizes, total = mass.sum(-1), self.weight.sum()
        standard_error = math.sqrt(self.mu * (1 - self.mu)) * self.weight.norm() / total
        if sizes[0] / total < (self.mu - _SHORTFALL * standard_error).clamp(min=self.mu / 2):
            return bool(sizes[1] > sizes[0])
        costs = self.equation.costs(self.equation.left_out(self.y, self.z, mass)[1], self.z)
        old, new = (costs * mass).sum(-1) / sizes
        # A normal residual's square has a standard deviation of √2 times its mean. The shared rows cancel.
        noise = math.sqrt(2) * (mass[0] / sizes[0] - mass[1] / sizes[1]).norm()
        luck = (_LUCK_ON_REAL if self.on_real_columns else _LUCK_ON_BOOLEAN) * noise
        return bool(new < old * (-luck).exp().clamp(max=1 - self.min_gain))
