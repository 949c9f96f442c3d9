"""One rule as a module: its equation on every row, and its condition beside it."""

from typing import Any

from torch import Tensor, nn

from torch_clr.families import Family, Normal
from torch_clr.rules.condition import Condition
from torch_clr.rules.gate import Gate
from torch_clr.rules.prediction import ExposedModule, equation_values
from torch_clr.stored.pickles import stored_part


@stored_part
class GatedLinear(Gate, ExposedModule):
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
        self,
        condition: Condition,
        weights: Tensor,
        family: Family | None = None,
        limits: Tensor | None = None,
        *,
        needs_exposure: bool = False,
    ) -> None:
        super().__init__(condition, weights.device)
        self.weights, self.family = nn.Parameter(weights.detach().clone()), family or Normal()
        self.register_buffer("limits", None if limits is None else limits.detach().clone())
        self._set_needs_exposure(needs_exposure)

    def forward(self, x: Tensor, y: Tensor, exposure: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the (..., N) prediction, on every row, and the (..., N) gate, for (..., N, n) and (..., N, d).

        A rule that was fitted with an exposure raises a `ValueError` without the `exposure` (..., N).
        """
        linear = self._with_exposure(equation_values(y, self.weights, self.limits), exposure, self.weights.ndim == 2)
        return self.family.inverse(linear), self.covers(x)

    def _stored_arguments(self) -> dict[str, Any]:
        """The `state_dict` has the terms of the condition."""
        return {"condition": Condition([[]], self.columns)}
