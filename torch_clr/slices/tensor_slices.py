"""`find_slice` on tensors."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_clr.data.inputs import LARGEST_VALUE
from torch_clr.equations import Equation, LeastSquares
from torch_clr.logic.columns import Columns
from torch_clr.logic.condition import Condition
from torch_clr.pipeline import ColumnSearch, ConditionalLinearRegression
from torch_clr.results import Result
from torch_clr.slices.slice_cover import MOST_COLUMNS, SliceCover
from torch_clr.stored.pickles import public
from torch_clr.support.checks import batch_shape, require, require_tensor
from torch_clr.support.notices import reported_by_caller
from torch_clr.support.status import Status, warn_of_flags
from torch_clr.support.transforming import uncompiled

_ADVICE = {
    Status.COVERAGE_MISSED: "the slice was found on a sample, and covers less than mu of all rows: raise mu a little",
    Status.MU_RAISED: "mu was raised, since a slice needs at least three rows",
    Status.SCREENED: f"only the {MOST_COLUMNS} columns that tell most about the costs, each by itself, were searched",
}


@public("torch_clr")
@dataclass(frozen=True, eq=False)
class Slice:
    """A condition for each problem of a batch, with the mean cost of its rows.

    Attributes
    ----------
    mean, overall : (...)
        The weighted mean cost of the slice, and of all rows. Both are differentiable in the costs and the weights. The
        slice was chosen for its mean, so on new rows that will be nearer the overall one.
    coverage : (...)
        The slice's share of the rows' weight.
    status : (...) int64
        `Status` flags, 0 if all went well.
    """

    mean: Tensor
    overall: Tensor
    coverage: Tensor
    status: Tensor
    _result: Result = field(repr=False)

    @property
    def condition(self) -> Condition:
        """The condition of one problem. On a batch it raises a `ValueError`, so index that first."""
        if self.status.ndim:
            raise ValueError(f"this is a batch of shape {tuple(self.status.shape)}: use found[i].condition")
        return self._result.best.condition

    def covers(self, x: Tensor) -> Tensor:
        """Return the rows of each problem's slice: (..., N, C) to (..., N) bool."""
        return self._result.covers(x)[..., 0, :]

    def __getitem__(self, index: Any) -> "Slice":
        """Return one problem of a batch, or some."""
        if not self.status.ndim:
            raise IndexError("this slice is for one problem, not a batch: use .condition")
        return Slice(
            self.mean[index], self.overall[index], self.coverage[index], self.status[index], self._result[index]
        )


@uncompiled
def find_slice(
    x: Tensor,
    costs: Tensor,
    mu: float | Tensor = 0.1,
    *,
    columns: Columns | None = None,
    worst: bool = True,
    sample_weight: Tensor | None = None,
    k: int = 3,
    max_terms: int = 4,
    seed: int = 0,
) -> Slice:
    """Find a readable condition, on at least a share `mu` of the rows, where the mean cost is highest or lowest.

    The search aims at the mean on new rows, so it passes over conditions that owe theirs to a few rows' noise. Leading
    dimensions broadcast.

    Parameters
    ----------
    x : (..., N, C)
        Boolean, or real with NaN in missing cells.
    costs : (..., N)
        Any finite number for each row, such as a model's loss. Adding a constant to them changes no condition.
    mu : float or (...)
        The share of the rows' weight to cover.
    columns : Columns, optional
        The names and categories of `x`. By default every column of a real `x` holds numbers.
    worst : bool
        False looks for the lowest mean.
    sample_weight : (..., N), optional
    k, max_terms : int
        The most literals in a term, and the most terms in the condition.
    seed : int
        With more than 32,768 rows, it draws the sample that is searched. The figures come from all rows.

    Returns
    -------
    Slice

    Raises
    ------
    ValueError
        If a tensor has the wrong shape or values, or a setting is out of its range.

    Examples
    --------
    >>> x = torch.arange(200.0)[:, None]
    >>> found = find_slice(x, (x[:, 0] > 175).double(), mu=0.1, columns=Columns(["age"]))
    >>> print(found.condition, found.mean.item(), found.coverage.item())
    age > 175 1.0 0.12
    """
    require_tensor("x", x)
    require_tensor("costs", costs)
    if x.ndim < 2 or costs.shape[-1:] != x.shape[-2:-1] or not x.numel():
        shapes = f"{tuple(x.shape)} and {tuple(costs.shape)}"
        raise ValueError(f"x and costs must have shapes (..., N, C) and (..., N), with no size of 0, got {shapes}")
    if costs.is_complex() or costs.device != x.device:
        raise ValueError(f"costs must be real and on the device of x, got {costs.dtype} on {costs.device}")
    if worst not in (True, False):
        raise ValueError(f"worst must be True or False, got {worst!r}")
    batch_shape(x=x.shape[:-2], costs=costs.shape[:-1])
    wide = costs.double()
    require(wide.abs() <= LARGEST_VALUE, "costs", wide, f"finite and at most {LARGEST_VALUE:g} in size", costs.ndim - 1)
    if columns is None and x.dtype != torch.bool:
        columns = Columns(x.shape[-1])
    search = _SliceSearch(columns, k, max_terms=max_terms, max_candidates=1, progress=False)
    module = ConditionalLinearRegression(mu, seed=seed, search=search, equation=LeastSquares())
    with reported_by_caller():
        result = module(x, wide.new_ones(x.shape[-2], 1), wide.detach() * (1 if worst else -1), sample_weight)
    weight = torch.ones_like(wide) if sample_weight is None else sample_weight.double()
    inside, everywhere = torch.broadcast_tensors(weight * result.covers(x)[..., 0, :], weight)
    figures = [(each * wide).sum(-1) / each.sum(-1) for each in (inside, everywhere)]
    mean, overall, coverage = (
        each.to(costs.dtype if costs.is_floating_point() else torch.float64)
        for each in (*figures, result.coverage[..., 0])
    )
    status = result.status & sum(_ADVICE)
    warn_of_flags(status, _ADVICE)
    return Slice(mean, overall, coverage, status, result)


class _SliceSearch(ColumnSearch):
    """Checks, samples and batches the rows as the search on real columns does. It takes the target for the cost."""

    def _engine(self, columns: Columns, equation: Equation, seed: int) -> Any:
        return SliceCover(columns, self.k, self.max_terms)
