"""What `SegmentedRegression` returns."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from torch_clr.families import Family
from torch_clr.rules.columns import Columns
from torch_clr.rules.condition import Condition
from torch_clr.rules.rule_model import RuleModel
from torch_clr.stored.pickles import public


@public("torch_clr")
@dataclass(frozen=True, eq=False)
class Segmentation:
    """All rows, divided among S segments that each have an equation. `result[i]` takes problems from a batch.

    In a batch S is the largest number of segments. A problem with fewer repeats its last equation, with no coverage.

    Attributes
    ----------
    weights : (..., S, d)
        On the scale of the family's link. They are differentiable in `y`, `z` and the rows' weights.
    limits : (..., S, d, 2) or None
        The range within which each equation reads `y`, or None if the equations extrapolate.
    coverage : (..., S)
        Each segment's share of the rows' weight.
    loss : (...)
        The mean cost of all rows: their squared error or deviance, unless the `equation` has other costs.
    status : (...) int64
        The `Status` flags.
    family : Family
    columns : Columns
    needs_exposure : bool
        Whether the equations were fitted with an exposure. The `RuleModel` then needs one too.
    """

    weights: Tensor
    limits: Tensor | None
    coverage: Tensor
    loss: Tensor
    status: Tensor
    family: Family
    columns: Columns
    _lists: tuple[tuple[Condition, ...], ...] = field(repr=False)
    needs_exposure: bool = field(default=False, repr=False)

    @property
    def conditions(self) -> tuple[Condition, ...]:
        """The S - 1 conditions. A row takes the first that holds, or else the last segment. A batch raises."""
        if self.status.ndim:
            raise ValueError(
                f"conditions belong to one problem, but this is a batch of shape {tuple(self.status.shape)}: "
                "use result[i], or the tensors result.weights and result.loss"
            )
        return self._lists[0]

    def to_rule_model(self) -> RuleModel:
        """Make the model that predicts with these rules.

        Returns
        -------
        RuleModel
            It holds a detached copy of the weights.

        Raises
        ------
        ValueError
            If this is a batch.
        """
        settings: dict[str, Any] = {"columns": self.columns, "needs_exposure": self.needs_exposure}
        return RuleModel(self.conditions, self.weights, self.family, self.limits, **settings)

    def __getitem__(self, index: Any) -> "Segmentation":
        """One problem of a batch, or some."""
        batch = self.status.shape
        if not batch:
            raise IndexError("this result holds one problem, not a batch: use .conditions and .weights")
        place = torch.arange(batch.numel(), device=self.status.device).view(batch)[index]
        lists = tuple(self._lists[each] for each in place.flatten().tolist())
        count = max(map(len, lists), default=0) + 1

        def each_segment(values: Tensor) -> Tensor:
            return values.flatten(0, len(batch) - 1)[:, :count][place]

        return replace(
            self,
            weights=each_segment(self.weights),
            limits=None if self.limits is None else each_segment(self.limits),
            coverage=each_segment(self.coverage),
            loss=self.loss.flatten()[place],
            status=self.status.flatten()[place],
            _lists=lists,
        )
