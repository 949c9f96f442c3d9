"""The released view of one rule: its equation on every row, and its condition beside it."""

from typing import Any

from torch import Tensor, nn

from torch_clr.families import Family, Normal
from torch_clr.logic.condition import Condition
from torch_clr.logic.gate import Gate
from torch_clr.model.prediction import equation_values


class GatedLinear(Gate):
    """A linear rule and its `condition`. `torch.compile` and `torch.export` accept it.

    Examples
    --------
    >>> import torch
    >>> module = GatedLinear(Condition([[(0, False)]]), torch.tensor([2.0]))
    >>> prediction, covered = module(torch.tensor([[True], [False]]), torch.tensor([[1.0], [3.0]]))
    >>> prediction.tolist(), covered.tolist()
    ([2.0, 6.0], [False, True])
    """

    limits: Tensor | None

    def __init__(
        self, condition: Condition, weights: Tensor, family: Family | None = None, limits: Tensor | None = None
    ) -> None:
        super().__init__(condition, weights.device)
        self.weights, self.family = nn.Parameter(weights.detach().clone()), family or Normal()
        self.register_buffer("limits", None if limits is None else limits.detach().clone())

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (..., N) prediction, on every row, and the (..., N) gate, for (..., N, n) and (..., N, d)."""
        return self.family.inverse(equation_values(y, self.weights, self.limits)), self.covers(x)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Releases 0.1 and 0.2 had neither families nor limits."""
        state["_buffers"].setdefault("limits", None)
        super().__setstate__({"family": Normal()} | state)
