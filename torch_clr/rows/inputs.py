"""Check the tensors of one call, and give them the same number of batch dimensions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from torch_clr.families import Family
from torch_clr.rules.columns import Columns
from torch_clr.support.checks import LARGEST_VALUE, batch_of_rows, batch_shape, require, require_between
from torch_clr.support.tensors import block_size, floating

_BLOCK_ELEMENTS = 2**19


@dataclass(frozen=True, eq=False)
class Inputs:
    """Rows as the user gave them: `x` (..., N, n), `y` (..., N, d), `z` (..., N) and `weight` (..., N) or None.

    `x` is Boolean, or soft, in [0, 1], or `real`: any finite numbers, with NaN in its missing cells.
    `offset` (..., N) is added to each row's linear predictor, and integer `labels` (..., N) mark related rows.
    """

    x: Tensor
    y: Tensor
    z: Tensor
    weight: Tensor | None
    real: bool = False
    offset: Tensor | None = None
    labels: Tensor | None = None

    @classmethod
    def of(
        cls,
        x: Tensor,
        y: Tensor,
        z: Tensor,
        weight: Tensor | None = None,
        *,
        soft: bool = False,
        real: bool = False,
        columns: Columns | None = None,
        family: Family | None = None,
        exposure: Tensor | None = None,
        blocks: Tensor | None = None,
    ) -> "Inputs":
        """Return the rows with their types and shapes checked. Their values are left to `check_values`.

        `x` must be Boolean, unless `soft` allows floats from 0 to 1, or `real` or `columns` allows real columns. The
        `family` turns the `exposure` into the offset, and `blocks` become the `labels`.
        """
        batch_of_rows({"x": x, "y": y}, {"z": z, "sample_weight": weight, "exposure": exposure, "blocks": blocks})
        if columns is not None:
            columns.check(x)
            real = True
        if not (real or x.dtype == torch.bool or (soft and x.is_floating_point())):
            raise ValueError(
                f"x must be Boolean, got dtype {x.dtype}: use x.bool(), pass columns= for real columns, "
                "or set a temperature for soft x"
            )
        if blocks is not None and blocks.is_floating_point():
            raise ValueError(f"blocks must be integers, got dtype {blocks.dtype}")
        offset = None if family is None or exposure is None else family.offset(exposure.double())
        return cls(x.detach() if real else x, y, z, weight, real, offset, blocks)

    def __len__(self) -> int:
        return self.z.shape[-1]

    @property
    def boolean(self) -> bool:
        return self.x.dtype == torch.bool and not self.real

    @property
    def batch(self) -> torch.Size:
        each_row = {name: values.shape[:-1] for name, values in self._each_row().items()}
        return batch_shape(x=self.x.shape[:-2], y=self.y.shape[:-2], **each_row)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the outputs."""
        return floating(torch.promote_types(self.y.dtype, self.z.dtype))

    def check_values(self) -> None:
        """Raise a ValueError that names the first value that is out of range, or is NaN outside a real `x`."""
        require_between("y", self.y, -LARGEST_VALUE, LARGEST_VALUE, self.y.ndim - 2)
        require_between("z", self.z, -LARGEST_VALUE, LARGEST_VALUE, self.z.ndim - 1)
        if self.real:
            require(~self.x.isinf(), "x", self.x, "finite, or NaN for a missing cell", self.x.ndim - 2)
        else:
            require_between("x", self.x, 0, 1, self.x.ndim - 2)
        if self.weight is not None:
            require_between("sample_weight", self.weight, 0, LARGEST_VALUE, self.weight.ndim - 1)

    def blocks(self) -> Iterator["Inputs"]:
        """Yield the rows in pieces of a size that suits their device. No rows give one empty piece."""
        size = block_size(max(_BLOCK_ELEMENTS // (math.prod(self.batch) * self.y.shape[-1]), 2**14), self.y.device)
        split = {"x": self.x.split(size, -2), "y": self.y.split(size, -2)}
        split |= {name: values.split(size, -1) for name, values in self._each_row().items()}
        for piece in zip(*split.values(), strict=True):
            yield replace(self, **dict[str, Any](zip(split, piece, strict=True)))

    def take(self, index: Tensor) -> "Inputs":
        """Return the rows at the positions `index`, which are the same for every problem of the batch."""
        each_row: dict[str, Any] = {name: values[..., index] for name, values in self._each_row().items()}
        return replace(self, x=self.x[..., index, :], y=self.y[..., index, :], **each_row)

    def values(self) -> Tensor:
        """Return the rows `[-z, y]` in float64, (..., N, d + 1).

        Their outer products sum to the paper's loss matrix.
        """
        z, y = self.z.double().expand(*self.batch, -1), self.y.double().expand(*self.batch, -1, -1)
        return torch.cat([-z[..., None], y], -1)

    def mass(self) -> Tensor:
        """Return the rows' weights in float64, (..., N)."""
        weight = self.z.new_ones(len(self), dtype=torch.float64) if self.weight is None else self.weight.double()
        return weight.expand(*self.batch, -1)

    def _each_row(self) -> dict[str, Tensor]:
        """Return the fields that have one number for each row, by name."""
        return {
            name: values for name in ("z", "weight", "offset", "labels") if (values := getattr(self, name)) is not None
        }
