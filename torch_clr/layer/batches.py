"""A training batch as one float64 matrix of rows `[z, features, weight, x]`, checked, and joined over the ranks."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn.functional import pad

from torch_clr.data.inputs import LARGEST_VALUE
from torch_clr.support.checks import require


@dataclass(frozen=True, eq=False)
class Batch:
    cells: Tensor
    dim: int

    @classmethod
    def of(cls, x: Tensor, features: Tensor, z: Tensor, weight: Tensor | None) -> "Batch":
        """From (N, n), (N, d), (N,) and (N,), of which `features` is in float64."""
        weight = features.new_ones(len(z)) if weight is None else weight
        return cls(torch.cat([z[:, None], features, weight[:, None], x], 1).detach(), features.shape[1])

    @property
    def values(self) -> Tensor:
        """`[z, features]`."""
        return self.cells[:, : self.dim + 1]

    @property
    def weight(self) -> Tensor:
        return self.cells[:, self.dim + 1]

    @property
    def x(self) -> Tensor:
        return self.cells[:, self.dim + 2 :]

    def joined(self, group: "dist.ProcessGroup") -> "Batch":
        """The rows of all ranks, in the ranks' order. Their numbers may differ."""
        ranks, cells = dist.get_world_size(group), self.cells
        counts = [cells.new_zeros(1, dtype=torch.int64) for _ in range(ranks)]
        dist.all_gather(counts, counts[0] + len(cells), group)
        sizes = torch.cat(counts).tolist()
        parts = [cells.new_empty(max(*sizes, 1), cells.shape[1]) for _ in range(ranks)]
        dist.all_gather(parts, pad(cells, (0, 0, 0, len(parts[0]) - len(cells))), group)
        return Batch(torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)]), self.dim)

    def looks_sound(self) -> Tensor:
        """A () mask that is true for the usual batch, without waiting for the device."""
        sizes = self.cells[:, : self.dim + 2].abs().sum() + self.x.abs().nansum()
        return (sizes <= LARGEST_VALUE) & (self.weight >= 0).all()

    def has_finite_features(self) -> bool:
        """Raise for bad data. Features are not data: they overflow now and then in mixed precision."""
        z, weight, features = self.cells[:, 0], self.weight, self.values[:, 1:]
        require(z.abs() <= LARGEST_VALUE, "z", z, "finite")
        require((weight >= 0) & (weight <= LARGEST_VALUE), "sample_weight", weight, "finite and not negative")
        require(~self.x.isinf(), "x", self.x, "finite, or NaN for a missing cell")
        return bool((features.abs() <= LARGEST_VALUE).all())
