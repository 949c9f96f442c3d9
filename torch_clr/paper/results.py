"""What `ConditionalLinearRegression` returns, and the warnings for its statuses."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from torch_clr.families import Family, Normal
from torch_clr.paper.list_regression import Level, RegressionList
from torch_clr.rules.condition import Condition
from torch_clr.rules.named import Disjunction
from torch_clr.rules.prediction import Cost, batch_predictions
from torch_clr.rules.rule_model import GatedLinear, RuleModel
from torch_clr.rules.terms import ColumnTerms, Terms
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_tensor
from torch_clr.support.status import Status
from torch_clr.support.tensors import map_tensors, places_in_batch

ADVICE = {
    Status.NOT_CONVERGED: "a soft-regression solve did not converge, so the starts may be poor: "
    "pass a solver with a larger max_steps",
    Status.TRACE_BOUND_MISSED: "Algorithm 1 stopped above its bound on the trace: raise trace_factor",
    Status.EMPTY_LIST: "list regression returned an empty list, so the search went on from the per-term fits: "
    "no group of terms that large agrees on one rule. Lower mu or raise final_radius",
    Status.POOR_LIST: "no rule of Algorithm 4's list, and no candidate, explains terms with a share mu of the rows to "
    "within their noise: lower mu, or pass polishing=Polishing()",
    Status.COVERAGE_MISSED: "no condition reached the coverage mu: lower mu, or loosen the cover's settings",
    Status.OVERFLOW: "a loss or a weight is not finite in the dtype of y and z: pass a wider one, or rescale them",
    Status.FITTED_ON_SAMPLE: "this equation can't be fitted from sums, so the weights come from the rows that were "
    "searched. The losses and coverages are those of all rows. To fit on more, raise max_search_rows",
    Status.MU_RAISED: "mu was raised, since any equation would fit so few rows: raise mu, or drop predictors",
    Status.SCREENED: "x or y is wide, so parts of the search kept to their most promising columns: to widen them, "
    "raise max_columns, pair_work and max_start_predictors in policy",
}


@public("torch_clr")
@dataclass(frozen=True, eq=False)
class Candidate:
    """One candidate answer: a condition, and the linear equation that was fitted on its rows.

    Attributes
    ----------
    condition : Condition
    weights : (d,)
    loss, coverage : ()
        The mean cost of the covered rows, by default their squared error, and their share of the rows' weight.
    start : (d,)
        The coefficients from which the search for this candidate started.
    family : Family
        The coefficients, `weights`, are on the scale of its link.
    limits : (d, 2) or None
        The range to which the equation clamps each predictor, if it clamps any.
    needs_exposure : bool
        Whether the rule was fitted with an exposure. The modules that it makes then need one too.
    cost : callable or None
        The equation's `costs`, if those are not squared errors or deviances.
    """

    condition: Condition
    weights: Tensor
    loss: Tensor
    coverage: Tensor
    start: Tensor
    family: Family = field(default=Normal(), repr=False)
    limits: Tensor | None = field(default=None, repr=False)
    needs_exposure: bool = field(default=False, repr=False)
    cost: Cost | None = field(default=None, repr=False)

    def to_rule_model(self, predictor_names: Sequence[str] | None = None) -> RuleModel:
        """Return the rule as a `RuleModel`, with a copy of the weights. Its equation also predicts the other rows.

        A search knows only the names of the columns of `x`. Those of `y` print as `predictor_names`, or else as y0, y1
        and so on.
        """
        limits = None if self.limits is None else self.limits.expand(2, -1, -1)
        settings: dict[str, Any] = {"needs_exposure": self.needs_exposure, "cost": self.cost}
        settings["predictor_names"] = predictor_names
        return RuleModel([self.condition], self.weights.expand(2, -1), self.family, limits, **settings)

    def to_module(self) -> GatedLinear:
        """Return a module with a copy of the weights, which gives the prediction and the covered rows as a pair."""
        return GatedLinear(self.condition, self.weights, self.family, self.limits, needs_exposure=self.needs_exposure)


@public("torch_clr")
@dataclass(frozen=True, eq=False)
class Result:
    """The list of candidates for each problem of a batch, best first.

    K is `max_candidates`. A shorter list is padded with copies of its best candidate, so every entry is finite.

    Attributes
    ----------
    weights, starts : (..., K, d)
        Each candidate's coefficients, and the coefficients from which its search started.
    loss, coverage : (..., K)
    valid : (..., K) bool
        False for padding.
    status : (...) int64
        `Status` flags, 0 if all went well.
    chosen : (..., K, T) int64
        Each condition as indices into `terms`, padded with -1.
    terms : Terms
        All m terms, and last the one that is always true. On real columns, each problem has its own: the m that list
        regression was offered, and then those of its conditions.
    regression_list : RegressionList
        What Algorithm 4 returned, laid out over all m terms. If it was left out, its list is empty.
    searched_rows : int
        The rows that the search saw: all of them, unless it had to take a sample.
    membership : (..., K, N) or None
        In the relaxed mode, how far each row belongs to each candidate.
    family : Family
    limits : (..., K, d, 2) or None
    needs_exposure, cost : bool, callable or None
        As in `Candidate`.

    Notes
    -----
    No two candidates cover the same rows. The paper's search orders them by loss. `ColumnSearch` puts its choice for
    new rows first, so later candidates may have a lower `loss`.

    `starts`, `term_weights` and `regression_list` pass gradients only in the paper's search, where those go through the
    SDP. With `refit=Refit(0)`, so do the gradients of `weights` and `loss`.
    """

    weights: Tensor
    loss: Tensor
    coverage: Tensor
    valid: Tensor
    status: Tensor
    starts: Tensor = field(repr=False)
    chosen: Tensor = field(repr=False)
    terms: Terms | ColumnTerms = field(repr=False)
    regression_list: RegressionList = field(repr=False)
    searched_rows: int
    membership: Tensor | None = field(default=None, repr=False)
    _hard: "Result | None" = field(default=None, repr=False)
    family: Family = field(default=Normal(), repr=False)
    limits: Tensor | None = field(default=None, repr=False)
    needs_exposure: bool = field(default=False, repr=False)
    cost: Cost | None = field(default=None, repr=False)

    @property
    def term_weights(self) -> Tensor:
        """List regression's (..., m, d) estimates ŵ. A term that it was not given has its own least-squares fit."""
        return self.regression_list.term_weights

    @property
    def levels(self) -> tuple[Level, ...]:
        """The radius and the counts of each level of Algorithm 4."""
        return self.regression_list.levels

    @property
    def candidates(self) -> list[Candidate]:
        """Return the list of one problem, best first. On a batch it raises a `ValueError`."""
        limits = repeat(None) if self.limits is None else self.limits
        listed = zip(self._conditions, self.weights, self.loss, self.coverage, self.starts, limits, strict=False)
        return [
            Candidate(condition, weights, loss, coverage, start, self.family, own, self.needs_exposure, self.cost)
            for condition, weights, loss, coverage, start, own in listed
        ]

    @property
    def best(self) -> Candidate:
        """The best candidate of one problem, which is the first of `candidates`."""
        return self.candidates[0]

    def covers(self, x: Tensor) -> Tensor:
        """Return the (..., K, N) mask of the rows of `x` (..., N, n) on which each candidate's condition holds."""
        require_tensor("x", x)
        self.terms.check(x)
        batch = torch.broadcast_tensors(self.status, x.new_empty(x.shape[:-2]))[0].shape
        return self.terms.union(x, self.chosen.expand(*batch, -1, -1) if isinstance(self.terms, Terms) else self.chosen)

    def predict(self, x: Tensor, y: Tensor, exposure: Tensor | None = None) -> Tensor:
        """Predict new rows with each problem's best candidate. Leading dimensions broadcast against the result's batch.

        Parameters
        ----------
        x : (..., N, n)
        y : (..., N, d)
        exposure : (..., N), optional

        Returns
        -------
        (..., N) Tensor
            In the target's own units, and differentiable in `y` and in all that `weights` are. Every row gets the
            candidate's equation, which is meant for the rows in `covers(x)[..., 0, :]`.

        Raises
        ------
        ValueError
            If a shape is wrong, or an exposure is missing, not positive or not wanted.
        """
        require_tensor("x", x)
        self.terms.check(x if self.membership is None else x > 0.5)
        rule = x.new_zeros(x.shape[:-1], dtype=torch.int64)
        return batch_predictions(self.family, self.weights, self.limits, rule, y, exposure, self.needs_exposure)

    def harden(self) -> "Result":
        """Return the result that a relaxed search found on the Boolean attributes `x > 0.5`, with the same conditions.

        A result that is not from the relaxed mode returns itself.
        """
        return self._hard or self

    def __getitem__(self, index: Any) -> "Result":
        """Return the result of one problem of a batch, or of several."""
        place = places_in_batch(self.status, index, "use .candidates or .best")
        return map_tensors(lambda values: values.flatten(0, self.status.ndim - 1)[place], self)

    @cached_property
    def _conditions(self) -> list[Condition]:
        if self.status.ndim:
            raise ValueError(
                f"best and candidates need one problem, but this is a batch of shape {tuple(self.status.shape)}: "
                "use result[i].best, or the tensors result.weights and result.loss"
            )
        return [self.terms.condition(chosen) for chosen in self.chosen[self.valid].tolist()]


Start = Result | Candidate | Condition | Disjunction | str


def delivered(result: Result, dtype: torch.dtype, family: Family, needs_exposure: bool, cost: Cost | None) -> Result:
    """Return a copy of `result` with its real numbers in `dtype`, and with `family`, `needs_exposure` and `cost` set.

    A problem whose losses or coefficients are not finite in `dtype` gets `Status.OVERFLOW`.
    """
    terms = result.terms  # their thresholds must not be rounded
    result = map_tensors(lambda values: values.to(dtype) if values.is_floating_point() else values, result)
    finite = (result.loss.isfinite() & result.weights.isfinite().all(-1)).all(-1)
    status = result.status | (~finite * Status.OVERFLOW.value)
    hard = result._hard and delivered(result._hard, dtype, family, needs_exposure, cost)
    return replace(
        result, status=status, terms=terms, _hard=hard, family=family, needs_exposure=needs_exposure, cost=cost
    )
