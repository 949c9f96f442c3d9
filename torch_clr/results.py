"""What the pipeline returns."""

import enum
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from torch_clr.logic.condition import Condition
from torch_clr.logic.gated import GatedLinear
from torch_clr.logic.terms import Terms
from torch_clr.stages.list_regression import Level, RegressionList
from torch_clr.support.records import map_tensors


class Status(enum.IntFlag):
    """What went wrong with a problem. `Result.status` holds these flags as integers, and each also warns."""

    OK = 0
    NOT_CONVERGED = 1
    TRACE_BOUND_MISSED = 2
    EMPTY_LIST = 4
    COVERAGE_MISSED = 8


@dataclass(frozen=True, eq=False)
class Candidate:
    """A condition and its linear rule.

    Attributes
    ----------
    condition : Condition
    weights : (d,)
    loss, coverage : ()
        The mean squared error on the covered rows, and their share of the rows' weight.
    start : (d,)
        The point that this candidate grew from.
    """

    condition: Condition
    weights: Tensor
    loss: Tensor
    coverage: Tensor
    start: Tensor

    def to_module(self) -> GatedLinear:
        """A module with a copy of the weights, which predicts and gates new rows."""
        return GatedLinear(self.condition, self.weights)


@dataclass(frozen=True, eq=False)
class Result:
    """The list of candidates for each problem of a batch, best first.

    K is `max_candidates`. A shorter list is padded with copies of its head, so every entry is finite.

    Attributes
    ----------
    weights, starts : (..., K, d)
    loss, coverage : (..., K)
    valid : (..., K) bool
        False for padding.
    status : (...) int64
        `Status` flags, 0 if all went well.
    chosen : (..., K, T) int64
        Each condition as indices into `terms`, padded with -1.
    terms : Terms
        All m terms, and last the one that is always true.
    regression_list : RegressionList
        What Algorithm 4 returned, laid out over all m terms.
    searched_rows : int
        The rows that the search saw: all of them, unless it had to take a sample.
    membership : (..., K, N) or None
        In the relaxed mode, how far each row belongs to each candidate.
    """

    weights: Tensor
    loss: Tensor
    coverage: Tensor
    valid: Tensor
    status: Tensor
    starts: Tensor = field(repr=False)
    chosen: Tensor = field(repr=False)
    terms: Terms = field(repr=False)
    regression_list: RegressionList = field(repr=False)
    searched_rows: int
    membership: Tensor | None = field(default=None, repr=False)
    _hard: "Result | None" = field(default=None, repr=False)

    @property
    def term_weights(self) -> Tensor:
        """(..., m, d): list regression's ŵ. A term that it was not given has its own least-squares fit."""
        return self.regression_list.term_weights

    @property
    def levels(self) -> tuple[Level, ...]:
        return self.regression_list.levels

    @property
    def candidates(self) -> list[Candidate]:
        return [
            Candidate(condition, self.weights[i], self.loss[i], self.coverage[i], self.starts[i])
            for i, condition in enumerate(self._conditions)
        ]

    @property
    def best(self) -> Candidate:
        return self.candidates[0]

    def covers(self, x: Tensor) -> Tensor:
        """The rows of every candidate of every problem: (..., N, n) bool to (..., K, N) bool."""
        attributes = int(self.terms.literals.max())
        if x.dtype != torch.bool or x.ndim < 2 or x.shape[-1] != attributes:
            raise ValueError(f"x must be Boolean, of shape (..., N, {attributes}), got {x.dtype} {tuple(x.shape)}")
        batch = torch.broadcast_tensors(self.status, x.new_empty(x.shape[:-2]))[0].shape
        return self.terms.union(x, self.chosen.expand(*batch, -1, -1))

    def harden(self) -> "Result":
        """The ordinary result for `x > 0.5`, with the same conditions. An ordinary result returns itself."""
        return self._hard or self

    def __getitem__(self, index: Any) -> "Result":
        """One problem of a batch, or some."""
        batch = self.status.shape
        if not batch:
            raise IndexError("this result holds one problem, not a batch: use .candidates or .best")
        place = torch.arange(batch.numel(), device=self.status.device).view(batch)[index]
        return map_tensors(lambda values: values.flatten(0, len(batch) - 1)[place], self)

    @cached_property
    def _conditions(self) -> list[Condition]:
        if self.status.ndim:
            raise ValueError(
                f"best and candidates need one problem, but this is a batch of shape {tuple(self.status.shape)}: "
                "use result[i].best, or the tensors result.weights and result.loss"
            )
        return [self.terms.condition(chosen) for chosen in self.chosen[self.valid].tolist()]
