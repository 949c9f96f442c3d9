"""Check the tensors of one call, and give them the same number of batch dimensions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_clr.logic.blocks import block_size
from torch_clr.support.checks import batch_shape, require, require_tensor
from torch_clr.support.transforming import transformed

LARGEST_VALUE = 1e50  # so that no product of a few values overflows float64
_BLOCK_ELEMENTS = 2**19
_EXACT_PRIME = 2**53 - 111  # float64 would merge neighbouring labels past this, and keeps their remainders apart


@dataclass(frozen=True, eq=False)
class Inputs:
    """Rows as the user gave them: `x` (..., N, n), `y` (..., N, d), `z` (..., N) and `weight` (..., N) or None.

    `x` is Boolean, or soft, in [0, 1], or `real`: any finite numbers, with NaN in its missing cells.
    """

    x: Tensor
    y: Tensor
    z: Tensor
    weight: Tensor | None
    real: bool = False

    @classmethod
    def of(
        cls, x: Tensor, y: Tensor, z: Tensor, weight: Tensor | None = None, *, soft: bool = False, real: bool = False
    ) -> "Inputs":
        """Check types and shapes, which costs nothing. `check_values` reads the data."""
        named = {"x": (x, "N, n"), "y": (y, "N, d"), "z": (z, "N")}
        if weight is not None:
            named["sample_weight"] = (weight, "N")
        leading = {}
        for name, (tensor, axes) in named.items():
            require_tensor(name, tensor)
            row_axis = tensor.ndim - len(axes.split())
            if row_axis < 0 or 0 in tensor.shape[:row_axis] or 0 in tensor.shape[row_axis + 1 :]:
                raise ValueError(f"{name} must have shape (..., {axes}), got {tuple(tensor.shape)}")
            if tensor.shape[row_axis] != x.shape[-2]:
                raise ValueError(
                    f"{name} must have shape (..., {axes}) with N = {x.shape[-2]} as in x, got {tuple(tensor.shape)}"
                )
            if tensor.device != x.device:
                raise ValueError(f"{name} must be on the device of x, {x.device}, got {tensor.device}")
            if tensor.is_complex():
                raise ValueError(f"{name} must be real, got dtype {tensor.dtype}")
            leading[name] = tensor.shape[:row_axis]
        if not (real or x.dtype == torch.bool or (soft and x.is_floating_point())):
            raise ValueError(
                f"x must be Boolean, got dtype {x.dtype}: use x.bool(), pass columns= for real columns, "
                "or set a temperature for soft x"
            )
        batch_shape(**leading)
        return cls(x.detach() if real else x, y, z, weight, real)

    def __len__(self) -> int:
        return self.z.shape[-1]

    @property
    def boolean(self) -> bool:
        return self.x.dtype == torch.bool and not self.real

    @property
    def batch(self) -> torch.Size:
        weight = () if self.weight is None else self.weight.shape[:-1]
        return batch_shape(x=self.x.shape[:-2], y=self.y.shape[:-2], z=self.z.shape[:-1], sample_weight=weight)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the outputs."""
        dtype = torch.promote_types(self.y.dtype, self.z.dtype)
        return dtype if dtype.is_floating_point else torch.float64

    def check_values(self) -> None:
        _require_between("y", self.y, -LARGEST_VALUE, LARGEST_VALUE, self.y.ndim - 2)
        _require_between("z", self.z, -LARGEST_VALUE, LARGEST_VALUE, self.z.ndim - 1)
        if self.real:
            require(~self.x.isinf(), "x", self.x, "finite, or NaN for a missing cell", self.x.ndim - 2)
        else:
            _require_between("x", self.x, 0, 1, self.x.ndim - 2)
        if self.weight is not None:
            _require_between("sample_weight", self.weight, 0, LARGEST_VALUE, self.weight.ndim - 1)

    def blocks(self) -> Iterator["Inputs"]:
        """The rows in pieces of a size that suits their device. No rows give one empty piece."""
        size = block_size(max(_BLOCK_ELEMENTS // (math.prod(self.batch) * self.y.shape[-1]), 2**14), self.y.device)
        x, y, z = self.x.split(size, -2), self.y.split(size, -2), self.z.split(size, -1)
        weight = [None] * len(z) if self.weight is None else self.weight.split(size, -1)
        return map(Inputs, x, y, z, weight, [self.real] * len(z))

    def with_labels(self, name: str, labels: Tensor) -> "Inputs":
        """With (..., N) integer labels as a last column of real `x`, so that they go wherever the rows go."""
        require_tensor(name, labels)
        if labels.is_floating_point() or labels.shape[-1:] != (len(self),) or labels.device != self.x.device:
            found = f"{labels.dtype} {tuple(labels.shape)} on {labels.device}"
            raise ValueError(f"{name} must be integers of shape (..., {len(self)}) on the device of x, got {found}")
        batch = batch_shape(**{"x": self.x.shape[:-2], name: labels.shape[:-1]})
        labels = labels.long().fmod(_EXACT_PRIME)
        columns = (self.x.double().expand(*batch, -1, -1), labels.double().expand(*batch, -1)[..., None])
        return replace(self, x=torch.cat(columns, -1))

    def take(self, index: Tensor) -> "Inputs":
        weight = None if self.weight is None else self.weight[..., index]
        return replace(self, x=self.x[..., index, :], y=self.y[..., index, :], z=self.z[..., index], weight=weight)

    def values(self) -> Tensor:
        """The rows `[-z, y]` in float64, (..., N, d + 1). Their outer products sum to the paper's loss matrix."""
        z, y = self.z.double().expand(*self.batch, -1), self.y.double().expand(*self.batch, -1, -1)
        return torch.cat([-z[..., None], y], -1)

    def mass(self) -> Tensor:
        """The rows' weights in float64, (..., N)."""
        weight = self.z.new_ones(len(self), dtype=torch.float64) if self.weight is None else self.weight.double()
        return weight.expand(*self.batch, -1)


def _require_between(name: str, values: Tensor, low: float, high: float, batch_dims: int) -> None:
    if values.dtype == torch.bool or not values.numel():
        return
    if not transformed(values):
        # One pass, with no copy, settles the usual case. A NaN makes both extremes NaN.
        least, most = torch.stack(values.detach().aminmax()).tolist()
        if low <= least <= most <= high:
            return
    wide = values.detach().double()
    require((wide >= low) & (wide <= high), name, values, f"finite and in [{low:g}, {high:g}]", batch_dims)
