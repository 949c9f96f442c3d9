"""One rule as a module: its equation on every row, and its condition beside it."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_clr.families import Family, Normal
from torch_clr.rules.columns import Columns
from torch_clr.rules.condition import Condition, as_condition
from torch_clr.rules.packed import PackedTerms, Test
from torch_clr.rules.prediction import ExposedModule, equation_values
from torch_clr.stored.pickles import stored_part

_TERM_BUFFERS = ("attribute", "value", "unused", "test", "operands")


@stored_part
class GatedLinear(ExposedModule):
    """One condition and its equation. `torch.compile` and `torch.export` accept this module.

    It evaluates both with the same code as a `RuleModel`, but a call returns the prediction and the covered rows as a
    pair, and `weights` is a single (d,) parameter. The buffers are the fields of the condition's `PackedTerms`.
    Thresholds are held as the bits of their float64 values, so that `.half()` and its like don't round them.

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
    test: Tensor
    operands: Tensor
    limits: Tensor | None
    columns: Columns | None

    def __init__(
        self,
        condition: Condition,
        weights: Tensor,
        family: Family | None = None,
        limits: Tensor | None = None,
        *,
        needs_exposure: bool = False,
    ) -> None:
        super().__init__()
        self._hold(condition, weights.device)
        self.weights, self.family = nn.Parameter(weights.detach().clone()), family or Normal()
        self.register_buffer("limits", None if limits is None else limits.detach().clone())
        self._set_needs_exposure(needs_exposure)

    @property
    def condition(self) -> Condition:
        """The rule's condition. Assign another to change it."""
        return Condition(self._terms().literals(range(len(self.attribute))), self.columns)

    @condition.setter
    def condition(self, condition: Condition) -> None:
        self._hold(as_condition(condition, None), self.attribute.device)

    def covers(self, x: Tensor) -> Tensor:
        """Return the rows on which the condition holds: (..., N, n) to (..., N) bool."""
        if self.columns is not None and x.shape[-1] != len(self.columns):
            raise ValueError(f"x must have shape (..., N, {len(self.columns)}) to match columns, got {tuple(x.shape)}")
        return self._terms()(x.unsqueeze(0) if x.ndim == 1 else x).any(-2).reshape(x.shape[:-1])

    def forward(self, x: Tensor, y: Tensor, exposure: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the prediction on every row and the mask of the covered rows, each (..., N).

        `x` is (..., N, n), and `y` is (..., N, d).

        A rule that was fitted with an exposure raises a `ValueError` without the `exposure` (..., N).
        """
        linear = self._with_exposure(equation_values(y, self.weights, self.limits), exposure, self.weights.ndim == 2)
        return self.family.inverse(linear), self.covers(x)

    def extra_repr(self) -> str:
        return str(self.condition)

    def _terms(self) -> PackedTerms:
        return PackedTerms(self.attribute, self.value, self.unused, self.test, self.operands.view(torch.float64))

    def _hold(self, condition: Condition, device: torch.device) -> None:
        self.columns = condition.columns
        for name, values in vars(PackedTerms.of(condition.terms, device)).items():
            self.register_buffer(name, values.view(torch.int64) if name == "operands" else values)

    def _adapt_to(self, state_dict: dict[str, Any], prefix: str) -> None:
        super()._adapt_to(state_dict, prefix)
        for name in _TERM_BUFFERS:
            if prefix + name in state_dict:
                self.register_buffer(name, self.get_buffer(name).new_empty(state_dict[prefix + name].shape))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        if self.columns is not None:
            # A `state_dict` has no names. The columns stay unless the loaded terms can't be about them.
            foreign = (self.test == Test.FLAG.value) | (self.attribute >= len(self.columns))
            self.columns = None if (foreign & ~self.unused).any() else self.columns

    def _stored_arguments(self) -> dict[str, Any]:
        """Return a blank condition for a pickle's arguments, since the `state_dict` holds the real terms."""
        return {"condition": Condition([[]], self.columns)}
