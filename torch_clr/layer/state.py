"""What the layer remembers. Each part is a module whose buffers keep their shapes and their precision."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torch_clr.equations.quadratic import LeastSquares
from torch_clr.logic.condition import Condition
from torch_clr.logic.gated import Gate
from torch_clr.losses import TermLosses, gram

_ROWS_PER_WEIGHT = 16  # however small the batches, a running matrix stands for at least this many rows for each weight


class PaddedGate(Gate):
    """A gate with room for any condition of `shape`: (terms, literals, members of a set).

    Then a new condition changes no buffer's shape, so that nothing is compiled again and weight averaging can copy it.
    """

    def __init__(self, condition: Condition, shape: tuple[int, int, int]) -> None:
        self.shape = shape
        super().__init__(condition, torch.get_default_device())

    def _hold(self, condition: Condition, device: torch.device) -> None:
        super()._hold(condition, device)
        count, literals, members = self.operands.shape
        more = [max(room - size, 0) for room, size in zip(self.shape, (count, literals, members), strict=True)]
        terms = torch.arange(count + more[0], device=device).clamp(max=count - 1)
        for name in ("attribute", "value", "unused", "test"):
            self.register_buffer(name, pad(self.get_buffer(name), (0, more[1]), value=name == "unused")[terms])
        operands = pad(self.operands.view(torch.float64), (0, more[2], 0, more[1]), value=torch.inf)
        self.register_buffer("operands", operands[terms].view(torch.int64))


class RecentRows(nn.Module):
    """The last `capacity` rows, as the bits of their float64 values, which no cast or averaging of weights touches.

    Without a `width`, the first rows set it.
    """

    cells: Tensor
    seen: Tensor

    def __init__(self, capacity: int, width: int | None) -> None:
        super().__init__()
        self.register_buffer("cells", torch.zeros(capacity, width or 0, dtype=torch.int64))
        self.register_buffer("seen", torch.tensor(0))

    def add(self, rows: Tensor) -> None:
        capacity = len(self.cells)
        if not self.cells.shape[1]:
            with torch.inference_mode(False):
                self.cells = self.cells.new_zeros(capacity, rows.shape[1])
        if len(rows) > capacity:
            rows = rows[torch.arange(capacity, device=rows.device) * len(rows) // capacity]
        places = (self.seen + torch.arange(len(rows), device=rows.device)) % capacity
        self.cells.index_copy_(0, places, rows.view(torch.int64))
        self.seen.add_(len(rows))

    def rows(self) -> Tensor:
        """Oldest first."""
        seen = int(self.seen)
        return self.cells[:seen].roll(-seen, 0).view(torch.float64)

    def extra_repr(self) -> str:
        return f"capacity={len(self.cells)}"

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        stored = state_dict.get(prefix + "cells")
        if stored is not None and 0 in (stored.shape[1], self.cells.shape[1]):
            self.cells = self.cells.new_zeros(len(self.cells), stored.shape[1])
        super()._load_from_state_dict(state_dict, prefix, *arguments)


class RunningFits(nn.Module):
    """Decaying loss matrices of the covered rows and of all rows, and what was last solved from them.

    Attributes
    ----------
    origin : (d + 1,)
        A typical `[z, features]` of the first batch. The sums are taken about it, so that offsets cost no precision.
    sums, sizes, counts : (2, d + 2, d + 2), (2,), (2,)
        The outer products of the rows `[z, features, 1]`, their weight and their number. A penalty is set against the
        number, so that the scale of the weights doesn't matter.
    weights, errors : (2, d + 1), (2,)
        The equation's fits, with the intercept last, and their mean squared errors.
    """

    origin: Tensor
    sums: Tensor
    sizes: Tensor
    counts: Tensor
    weights: Tensor
    errors: Tensor

    def __init__(self, dim: int, momentum: float) -> None:
        super().__init__()
        self.momentum = momentum
        shapes = {"origin": (dim + 1,), "sums": (2, dim + 2, dim + 2), "sizes": (2,), "counts": (2,)}
        for name, shape in {**shapes, "weights": (2, dim + 1), "errors": (2,)}.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    def add(self, rows: Tensor, mass: Tensor) -> None:
        """Take in a batch: (N, d + 1) rows `[z, features]`, and their (2, N) weights in each matrix."""
        counts = mass.sign().sum(-1)
        kept = 1 - (counts / (_ROWS_PER_WEIGHT * rows.shape[1])).clamp(max=self.momentum)
        self.sums.mul_(kept[:, None, None]).add_(gram(pad(rows - self.origin, (0, 1), value=1.0), mass))
        self.sizes.mul_(kept).add_(mass.sum(-1))
        self.counts.mul_(kept).add_(counts)

    def restart_covered(self, rows: Tensor, mass: Tensor) -> None:
        """Replace the first matrix by that of these rows, with (N,) weights."""
        self.sums[0] = gram(pad(rows - self.origin, (0, 1), value=1.0), mass)
        self.sizes[0], self.counts[0] = mass.sum(), mass.sign().sum()

    def solve(self, equation: LeastSquares) -> None:
        # A loss matrix is of [-z, y]. This one is of [z, y], so its fit is the negative of ours.
        losses = TermLosses(TermLosses.from_sums(self.sums, self.sizes).matrices, self.counts)
        last = torch.arange(len(self.origin), device=self.origin.device) == len(self.origin) - 1
        weights = equation.from_losses(losses, last)
        errors = losses.at(weights).clamp(min=0)
        weights[:, -1] -= self.origin[0] + weights[:, :-1] @ self.origin[1:]
        # Until a row is covered, the fit on all rows stands in.
        has_rows = self.sizes > 0
        self.weights.copy_(-weights.where(has_rows[:, None], weights[1]))
        self.errors.copy_(errors.where(has_rows, errors[1]))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the model to its device, but not to its dtype."""

        def moved(values: Tensor) -> Tensor:
            changed = fn(values)
            return changed if changed.dtype == values.dtype else values.to(changed.device)

        return super()._apply(moved, recurse)
