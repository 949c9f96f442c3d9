"""Terms, and a condition, held in the buffers of a module."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_clr.rules.columns import Columns
from torch_clr.rules.condition import Condition, as_condition
from torch_clr.rules.packed import PackedTerms, Test
from torch_clr.rules.simplify import Literal
from torch_clr.support.loading import ResizableModule


class HeldTerms(ResizableModule):
    """Terms in buffers. A `state_dict` loads whatever their size.

    The thresholds are stored as the bits of their float64 values, so that `.half()` and its like don't round them.
    """

    attribute: Tensor
    value: Tensor
    unused: Tensor
    test: Tensor
    operands: Tensor
    columns: Columns | None = None
    _resized: tuple[str, ...] = ("attribute", "value", "unused", "test", "operands")

    def _terms(self) -> PackedTerms:
        return PackedTerms(self.attribute, self.value, self.unused, self.test, self.operands.view(torch.float64))

    def _hold_terms(self, terms: Sequence[Sequence[Literal]], device: torch.device) -> None:
        for name, values in vars(PackedTerms.of(terms, device)).items():
            self.register_buffer(name, values.view(torch.int64) if name == "operands" else values)

    def _adapt_to(self, state_dict: dict[str, Any], prefix: str) -> None:
        super()._adapt_to(state_dict, prefix)
        for name in self._resized:
            if prefix + name in state_dict:
                self.register_buffer(name, self.get_buffer(name).new_empty(state_dict[prefix + name].shape))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        if self.columns is not None:
            # A `state_dict` has no names. These stay unless it is plainly for other columns.
            foreign = (self.test == Test.FLAG.value) | (self.attribute >= len(self.columns))
            self.columns = None if (foreign & ~self.unused).any() else self.columns


class Gate(HeldTerms):
    """A condition in buffers. Assign to `condition` to change it."""

    def __init__(self, condition: Condition, device: torch.device | str = "cpu") -> None:
        super().__init__()
        self._hold(condition, torch.device(device))

    @property
    def condition(self) -> Condition:
        return Condition(self._terms().literals(range(len(self.attribute))), self.columns)

    @condition.setter
    def condition(self, condition: Condition) -> None:
        self._hold(as_condition(condition, None), self.attribute.device)

    def covers(self, x: Tensor) -> Tensor:
        """Return the rows on which the condition holds: (..., N, n) to (..., N) bool."""
        if self.columns is not None and x.shape[-1] != len(self.columns):
            raise ValueError(f"x must have shape (..., N, {len(self.columns)}) to match columns, got {tuple(x.shape)}")
        return self._terms()(x.unsqueeze(0) if x.ndim == 1 else x).any(-2).reshape(x.shape[:-1])

    def extra_repr(self) -> str:
        return str(self.condition)

    def _hold(self, condition: Condition, device: torch.device) -> None:
        self.columns = condition.columns
        self._hold_terms(condition.terms, device)
