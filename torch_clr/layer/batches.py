"""A training batch as one float64 matrix, checked, and joined over the ranks."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn.functional import pad

from torch_clr.families import Family
from torch_clr.support.checks import LARGEST_VALUE, require


@dataclass(frozen=True, eq=False)
class Batch:
    """Training rows as one matrix, `[z, features, weight, offset, x]`.

    `targets`, `dim` and `offsets` count the columns of `z`, of the features and of the offset.
    """

    cells: Tensor
    targets: int
    dim: int
    offsets: int

    @property
    def z(self) -> Tensor:
        """The (N, targets) target. Class labels take one column."""
        return self.cells[:, : self.targets]

    @property
    def features(self) -> Tensor:
        return self.cells[:, self.targets : self.targets + self.dim]

    @property
    def values(self) -> Tensor:
        """Return the columns of the target and then of the features."""
        return self.cells[:, : self.targets + self.dim]

    @property
    def weight(self) -> Tensor:
        return self.cells[:, self.targets + self.dim]

    @property
    def offset(self) -> Tensor | None:
        """The (N, 1) logarithm of the exposure, if the family takes one."""
        return self.cells[:, self.targets + self.dim + 1, None] if self.offsets else None

    @property
    def x(self) -> Tensor:
        return self.cells[:, self.leading :]

    @property
    def leading(self) -> int:
        """Return the number of columns that come before those of the condition."""
        return self.targets + self.dim + 1 + self.offsets

    def joined(self, group: "dist.ProcessGroup", steps: Tensor) -> tuple["Batch", bool]:
        """Return the rows of all ranks, in the ranks' order, and whether all of them have taken as many `steps`."""
        ranks, cells = dist.get_world_size(group), self.cells
        reports = [steps.new_zeros(2) for _ in range(ranks)]
        dist.all_gather(reports, pad(steps[None], (1, 0), value=len(cells)), group)
        sizes, counts = torch.stack(reports, 1).tolist()
        parts = [cells.new_empty(max(*sizes, 1), cells.shape[1]) for _ in range(ranks)]
        dist.all_gather(parts, pad(cells, (0, 0, 0, len(parts[0]) - len(cells))), group)
        cells = torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])
        return replace(self, cells=cells), len(set(counts)) == 1

    def looks_sound(self, family: Family) -> Tensor:
        """Return a () mask that is true if all values are plainly valid. This does not wait for the device."""
        sizes = self.cells[:, : self.leading].abs().sum() + self.x.abs().nansum()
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
