"""The game v(S) = f(x^S): check a user's function and arrays, and evaluate coalitions in bounded batches."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_clr.explain.explanation import Array


@dataclass(frozen=True)
class Game:
    """The function to explain, with the (m, d) `background` rows whose cells replace the columns outside a coalition.

    The function is given at most `batch_size` rows at once, as a NumPy array if `takes_numpy` and otherwise as a
    tensor.
    """

    function: Callable[[Any], Any]
    background: Tensor
    takes_numpy: bool
    batch_size: int

    def players(self, rows: Tensor) -> np.ndarray:
        """Return the (n, d) mask of the cells of `rows` that can have a Shapley value other than zero.

        A cell that equals every baseline's is left out, unless gradients are needed.
        """
        if rows.requires_grad or self.background.requires_grad:
            # The value is zero there, but its derivative is not.
            return np.ones(rows.shape, bool)
        first = self.background[0]
        return ((rows != first) | (self.background != first).any(0)).numpy(force=True)

    def worth(self, rows: Tensor, coalitions: Tensor, seats: Tensor) -> Tensor:
        """Return the (n, k) float64 values of k coalitions for the (n, d) `rows`.

        A value is the function's mean over the background, where the row keeps only the coalition's cells. `coalitions`
        is a (k, players) mask, and `seats` (n, d) gives the column of that mask that governs each cell of `rows`.
        """
        baselines = min(self.background.shape[0], self.batch_size)
        sets = min(coalitions.shape[0], self.batch_size // baselines)
        step = self.batch_size // (baselines * sets)
        worth = [
            torch.cat([self._sum(own, part, seat) for part in pieces(coalitions, sets)])
            for own, seat in zip(pieces(rows, step), pieces(seats, step), strict=True)
        ]
        return torch.cat(worth, 1).T / self.background.shape[0]

    def _sum(self, rows: Tensor, coalitions: Tensor, seats: Tensor) -> Tensor:
        """Return the function's (k, n) sums over the baselines, where the rows keep the cells of each coalition."""
        kept = coalitions.index_select(1, seats.flatten()).unflatten(1, seats.shape)
        parts = pieces(self.background[:, None, None], self.batch_size)
        return reduce(torch.add, (self._call(torch.where(kept, rows, part)).sum(0) for part in parts))

    def _call(self, inputs: Tensor) -> Tensor:
        batch = inputs.flatten(0, -2).contiguous()
        output = _real_tensor("the output of f", self.function(batch.numpy() if self.takes_numpy else batch))
        if output.shape not in (batch.shape[:1], (batch.shape[0], 1)):
            raise ValueError(
                f"f must return one number for each row, but mapped {tuple(batch.shape)} to {tuple(output.shape)}; "
                "to explain one output of several, select it inside f"
            )
        return output.to(inputs.device, torch.float64).reshape(inputs.shape[:-1])


def read_inputs(x: Any, baseline: Any) -> tuple[Tensor, Tensor]:
    """Return the (..., d) rows and the (m, d) background, with one dtype and on the device of `x`."""
    own, other = labels(x), labels(baseline)
    if own and other and own != other:
        raise ValueError(f"x has the columns {own}, but baseline has {other}")
    rows, background = _real_tensor("x", x), _real_tensor("baseline", baseline)
    if rows.ndim == 0 or rows.shape[-1] == 0:
        raise ValueError(f"x must have the shape (..., d) with d >= 1, got {tuple(rows.shape)}")
    d = rows.shape[-1]
    if background.ndim not in (1, 2) or background.shape[-1] != d or background.numel() == 0:
        raise ValueError(f"baseline must have the shape ({d},), or (m, {d}) with m >= 1, got {tuple(background.shape)}")
    dtype = rows.dtype if rows.is_floating_point() else torch.promote_types(rows.dtype, background.dtype)
    return rows.to(dtype), background.to(rows.device, dtype).reshape(-1, d)


def labels(table: Any) -> list[Any] | None:
    """Return the column names of a data frame, or of one of its rows. Anything without names gives None."""
    if hasattr(table, "axes"):
        return list(table.axes[-1])
    return list(table.columns) if hasattr(table, "columns") else None


def _real_tensor(name: str, value: Any) -> Tensor:
    """Return a tensor as it is, and anything else as one. Other than real numbers raise a ValueError about `name`."""
    if isinstance(value, Tensor):
        return value
    array = np.array(value, order="C")
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, got the dtype {array.dtype}")
    return torch.from_numpy(array)


def pieces(array: Array, size: int) -> list[Array]:
    """Return `array` as a list of slices along its first dimension, each of at most `size` entries."""
    length = array.shape[0]
    return [array] if length <= size else [array[start : start + size] for start in range(0, length, size)]
