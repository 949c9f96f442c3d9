"""A condition, and a fitted candidate, as small modules for serving."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_clr.logic.columns import Columns
from torch_clr.logic.condition import Condition
from torch_clr.logic.packed import PackedTerms, Test

_BUFFERS = ("attribute", "value", "unused", "test", "operands")


class Gate(nn.Module):
    """A condition in buffers. Assign to `condition` to change it. A `state_dict` loads whatever its size.

    The thresholds are stored as the bits of their float64 values, so that `.half()` and its like don't round them.
    """

    attribute: Tensor
    value: Tensor
    unused: Tensor
    test: Tensor
    operands: Tensor
    columns: Columns | None = None

    def __init__(self, condition: Condition, device: torch.device | str = "cpu") -> None:
        super().__init__()
        self._hold(condition, torch.device(device))

    @property
    def condition(self) -> Condition:
        return Condition(self._terms().literals(range(len(self.attribute))), self.columns)

    @condition.setter
    def condition(self, condition: Condition) -> None:
        self._hold(condition, self.attribute.device)

    def covers(self, x: Tensor) -> Tensor:
        """(..., N, n) to (..., N) bool."""
        if self.columns is not None and x.shape[-1] != len(self.columns):
            raise ValueError(f"x must have shape (..., N, {len(self.columns)}) to match columns, got {tuple(x.shape)}")
        return self._terms()(x.unsqueeze(0) if x.ndim == 1 else x).any(-2).reshape(x.shape[:-1])

    def extra_repr(self) -> str:
        return str(self.condition)

    def _terms(self) -> PackedTerms:
        return PackedTerms(self.attribute, self.value, self.unused, self.test, self.operands.view(torch.float64))

    def _hold(self, condition: Condition, device: torch.device) -> None:
        terms, self.columns = PackedTerms.of(condition.terms, device), condition.columns
        for name, values in vars(terms).items():
            self.register_buffer(name, values.view(torch.int64) if name == "operands" else values)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        _add_tests(state_dict, prefix)
        for name in _BUFFERS:
            if prefix + name in state_dict:
                self.register_buffer(name, self.get_buffer(name).new_empty(state_dict[prefix + name].shape))
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        if self.columns is not None:
            # A `state_dict` has no names. These stay unless it is plainly for other columns.
            foreign = (self.test == Test.FLAG.value) | (self.attribute >= len(self.columns))
            self.columns = None if (foreign & ~self.unused).any() else self.columns

    def __setstate__(self, state: dict[str, Any]) -> None:
        _add_tests(state["_buffers"], "")
        super().__setstate__(state)


class GatedLinear(Gate):
    """A linear rule and its `condition`. `torch.compile` and `torch.export` accept it.

    Examples
    --------
    >>> module = GatedLinear(Condition([[(0, False)]]), torch.tensor([2.0]))
    >>> prediction, covered = module(torch.tensor([[True], [False]]), torch.tensor([[1.0], [3.0]]))
    >>> prediction.tolist(), covered.tolist()
    ([2.0, 6.0], [False, True])
    """

    def __init__(self, condition: Condition, weights: Tensor) -> None:
        super().__init__(condition, weights.device)
        self.weights = nn.Parameter(weights.detach().clone())

    def forward(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """(..., N, n) and (..., N, d) to the (..., N) prediction, on every row, and the (..., N) gate."""
        return y @ self.weights, self.covers(x)


def _add_tests(state: dict[str, Any], prefix: str) -> None:
    """Release 0.1 had Boolean attributes only, and stored no tests."""
    if prefix + "attribute" in state and prefix + "test" not in state:
        attribute = state[prefix + "attribute"]
        state[prefix + "test"] = torch.zeros_like(attribute)
        state[prefix + "operands"] = torch.ones_like(attribute[..., None], dtype=torch.float64).view(torch.int64)
