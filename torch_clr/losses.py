"""Per-term quadratic loss matrices (§1.2 of the paper)."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class TermLosses:
    """The mean squared error of any linear rule on each term, as one batched tensor."""

    matrices: Tensor
    sizes: Tensor

    def at(self, weights: Tensor) -> Tensor:
        """Each term's mean loss at its own weights: (..., m, d) to (..., m)."""
        v = torch.cat([torch.ones_like(weights[..., :1]), weights], -1)
        return ((self.matrices @ v[..., None])[..., 0] * v).sum(-1)
