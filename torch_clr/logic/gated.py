"""A fitted candidate as a small module, for serving."""

import torch
from torch import Tensor, nn

from torch_clr.logic.condition import Condition


class GatedLinear(nn.Module):
    """A linear rule and its condition. `torch.compile` and `torch.export` accept it.

    Examples
    --------
    >>> module = GatedLinear(Condition([[(0, False)]]), torch.tensor([2.0]))
    >>> prediction, covered = module(torch.tensor([[True], [False]]), torch.tensor([[1.0], [3.0]]))
    >>> prediction.tolist(), covered.tolist()
    ([2.0, 6.0], [False, True])
    """

    attribute: Tensor
    value: Tensor
    unused: Tensor

    def __init__(self, condition: Condition, weights: Tensor) -> None:
        super().__init__()
        self.weights = nn.Parameter(weights.detach().clone())
        shape = (len(condition.terms), max(map(len, condition.terms), default=0), 3)
        cells = [[(*literal, 0) for literal in term] + [(0, 0, 1)] * (shape[1] - len(term)) for term in condition.terms]
        table = torch.tensor(cells, dtype=torch.int64, device=weights.device).view(shape)
        self.register_buffer("attribute", table[..., 0].clone())
        self.register_buffer("value", table[..., 1].bool())
        self.register_buffer("unused", table[..., 2].bool())

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """(..., N, n) bool and (..., N, d) to the (..., N) prediction, on every row, and the (..., N) gate."""
        return y @ self.weights, ((x[..., self.attribute] == self.value) | self.unused).all(-1).any(-1)
