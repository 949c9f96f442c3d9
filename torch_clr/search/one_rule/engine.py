"""The stages of the search on real columns, wired together."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.protocol import Equation
from torch_clr.losses import TermLosses
from torch_clr.paper.list_regression import RegressionList
from torch_clr.rules.columns import Columns
from torch_clr.rules.packed import PackedTerms
from torch_clr.search.bins import Bins, Ranked
from torch_clr.search.condition_batch import ConditionBatch
from torch_clr.search.cover import local_search
from torch_clr.search.cover_goal import HARD, LOOSE, SHORTFALL, STIFF
from torch_clr.search.one_rule.design import Design
from torch_clr.search.one_rule.pairs import Pairs, coarse_pairs, kept_columns, pair_columns, products
from torch_clr.search.one_rule.policy import SearchPolicy
from torch_clr.search.one_rule.starts import Starts, find_starts
from torch_clr.search.one_rule.strategy import Fitted, Objective
from torch_clr.search.problems import (
    NEAR_COPY,
    TIE,
    Problems,
    Regressions,
    distinct,
    first_least,
    ranking,
    related_rows,
)
from torch_clr.support.records import map_tensors, take

STAGES = 3  # how often a search reports its progress


@dataclass(frozen=True, eq=False)
class Request:
    """B problems, in float64: `x` (B, N, C), `y` (B, N, d), `z` and `weight` (B, N), and `mu` (B,).

    Attributes
    ----------
    margin : (B,)
        If the rows are a sample, how far a share of them may be from the share of all. Otherwise 0.
    blocks : (B, N) or None
        Labels of related rows.
    earlier, earlier_active : (B, T, k) terms and their (B, T) mask, or None
        A condition to start from.
    offset : (B, N) or None
        The log of each row's exposure, for an equation with a family.
    """

    x: Tensor
    y: Tensor
    z: Tensor
    weight: Tensor
    mu: Tensor
    margin: Tensor
    blocks: Tensor | None
    earlier: PackedTerms | None
    earlier_active: Tensor | None
    offset: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Found:
    """K conditions for each of B problems, best first.

    Attributes
    ----------
    terms : PackedTerms
        Those that list regression was offered, and then those of the conditions.
    chosen, valid : (B, K, T) int64, (B, K) bool
        The places of each condition's terms, padded with -1, and which conditions are real.
    starts : (B, K, d)
        The weights from which the search for each began.
    """

    terms: PackedTerms
    chosen: Tensor
    valid: Tensor
    starts: Tensor
    listed: RegressionList


@dataclass(frozen=True, eq=False)
class Engine:
    """Rates all pairs of literals, finds starting equations, covers for each, and lets the objective choose.

    Every stage takes the whole batch.
    """

    columns: Columns
    equation: Equation
    objective: Objective
    policy: SearchPolicy
    k: int
    max_terms: int
    max_candidates: int
    own_starts: bool
    list_regression: Callable[[TermLosses, Tensor], RegressionList] | None

    def is_wide(self, rows: int, dim: int) -> bool:
        """Whether some columns or predictors must be left out of the search, or of its pairs."""
        plain = self.equation.plain_predictors(dim)
        return self._screens_columns(rows, dim) or len(plain) > self.policy.max_start_predictors

    def __call__(self, request: Request, advance: Callable[[], object]) -> Found:
        """Search every problem of the request. `advance` is called `STAGES` times, to report progress."""
        weight, policy, objective = request.weight, self.policy, self.objective
        weight = weight * ((weight > 0).sum(-1, keepdim=True) / weight.sum(-1, keepdim=True))
        design = Design.of(self.equation, request.y, request.z, weight, request.offset, policy.max_start_predictors)
        summed = products(design.values, weight, design.residuals, design.deviance)
        request = replace(request, weight=weight, mu=(request.mu + request.margin).clamp(max=1))
        problems, source = self._problems(request, design, summed)
        ranked, earlier = problems.ranked, _earlier(request, problems.ranked, source)

        initial, starts, offered = [] if earlier is None else [earlier], Starts.none(design), []
        if earlier is None or policy.afresh:
            most = pair_columns(weight.shape[1], design.values.shape[-1], policy)
            pairs = coarse_pairs(ranked, summed, self._least_share(problems.mu) * weight.sum(-1), self.k, most)
            best_pair = pairs.codes(self._best_pair(problems, pairs))
            initial.insert(0, ConditionBatch.of_terms(*best_pair, ranked, self.k, self.max_terms))
            ratings = objective.rate(pairs)
            starts = find_starts(problems, design, pairs, ratings, policy, self.own_starts, self.list_regression)
            if starts.terms.shape[1]:
                offered = [ConditionBatch.of_terms(*pairs.codes(starts.terms), ranked, self.k, 1)]
        advance()

        fitted, optima = self._covers(problems, design, ConditionBatch.joined(*initial), starts)
        advance()
        best = objective.best_conditions(problems, design, fitted, optima, 2 * request.margin)
        conditions, points, valid = self._candidates(problems, best, fitted, optima)
        advance()

        is_date = self.columns.mask(self.columns.dates, weight.device)[source]
        terms = [each.packed(ranked, source, is_date) for each in (*offered, conditions)]
        chosen = torch.arange(len(terms[-1]), device=weight.device) + sum(map(len, terms[:-1]))
        sizes = problems.mass(conditions.term_rows(ranked).flatten(1, 2)).view(conditions.active.shape)
        # The largest term is printed first.
        chosen = chosen.view(-1, self.max_terms).where(conditions.active, -1).gather(2, ranking(-sizes))
        listed = replace(starts.listed, points=design.restored(starts.listed.points))
        listed = replace(listed, term_weights=design.restored(listed.term_weights))
        return Found(PackedTerms.joined(terms, 1), chosen, valid, design.restored(points), listed)

    def _screens_columns(self, rows: int, dim: int) -> bool:
        plain = len(self.equation.plain_predictors(dim))
        width = min(plain + (plain < dim), self.policy.max_start_predictors) + 1
        return len(self.columns) > (self.policy.max_columns if self.k == 1 else pair_columns(rows, width, self.policy))

    def _least_share(self, mu: Tensor) -> Tensor:
        """Terms smaller than μ asks for are fitted too: one of them may be part of the condition."""
        return mu / min(self.max_terms, 3) * (1 - SHORTFALL)

    def _problems(self, request: Request, design: Design, summed: Tensor) -> tuple[Regressions, Tensor]:
        """The problems on the columns that are searched, and the (B, C) places of those in `x`."""
        cells, weight = request.x.mT, request.weight
        categorical = self.columns.mask(self.columns.labels, cells.device).expand(len(cells), -1)
        source = torch.arange(cells.shape[1], device=cells.device).expand(len(cells), -1)
        if self._screens_columns(*request.y.shape[1:]):
            required = torch.zeros_like(categorical)
            if request.earlier is not None:
                read = request.earlier.attribute.masked_fill(request.earlier.unused, -1)
                required = (read.flatten(1)[..., None] == source[:, None]).any(1)
            rated = (weight, summed, self._least_share(request.mu), self.objective.rate)
            source = kept_columns(cells, categorical, *rated, required, self.policy.max_columns)
            cells, categorical = cells.take_along_dim(source[..., None], 1), categorical.gather(1, source)
        ranked = Ranked.of(cells, weight, categorical)
        blocks, rows = related_rows(request.blocks, weight, design.deviance.clamp(min=0).sqrt())
        bins = Bins.of(ranked, ranked.cuts(self.policy.bins))
        regression = (self.equation.rough(), request.y, request.z, request.offset, design.spread, blocks)
        return Regressions(ranked, bins, weight, request.mu, rows, *regression), source

    def _best_pair(self, problems: Problems, pairs: Pairs) -> Tensor:
        """(B, 1): the best term that covers μ. Of equal ones, the largest."""
        large = pairs.mass >= problems.needed[:, None] * (1 - SHORTFALL)
        rating = self.objective.rate_as_condition(pairs).where(large, torch.inf)
        return first_least((-pairs.mass).where(rating <= rating.amin(-1, keepdim=True) + TIE, torch.inf))[:, None]

    def _covers(
        self, problems: Regressions, design: Design, initial: ConditionBatch, starts: Starts
    ) -> tuple[Fitted, Fitted]:
        """Cover for the errors of every starting equation, and refit. Return the initial conditions, and the covers.

        An initial condition starts from itself and its own least squares, and any other start from no condition.
        """
        count, covered = initial.active.shape[1], initial.rows(problems.ranked)
        points = torch.cat([design.losses(problems.weight, covered).least_squares(), starts.points], 1)
        valid = pad(starts.valid, (count, 0), value=True)
        blank = take(initial.always_true(), torch.zeros_like(starts.valid, dtype=torch.int64))
        errors = problems.errors_of(design.restored(points))
        goal = self.objective.goal(problems, errors, pad(covered, (0, 0, 0, starts.valid.shape[1]), value=True))
        goal = replace(goal, phases=(LOOSE, STIFF, HARD))
        conditions = local_search(problems, goal, ConditionBatch.joined(initial, blank), valid)[0]

        conditions = ConditionBatch.joined(initial, conditions)
        covered = conditions.rows(problems.ranked)
        points, valid = torch.cat([points[:, :count], points], 1), pad(valid, (count, 0), value=True)
        fitted = Fitted(conditions, covered, problems.held_out_errors(covered), points, valid)
        value = self.objective.goal(problems, fitted.errors, covered).value(problems, conditions, covered)
        order = count + ranking(value.where(valid, torch.inf)[:, count:])
        return map_tensors(lambda each: each[:, :count], fitted), take(fitted, order)

    def _candidates(
        self, problems: Problems, best: ConditionBatch, initial: Fitted, optima: Fitted
    ) -> tuple[ConditionBatch, Tensor, Tensor]:
        """The result's conditions, the weights that their searches started from, and the mask of the real ones.

        The objective's best come first, then the initial ones unless they repeat, then covers that are no near copies.
        """
        conditions, first = ConditionBatch.joined(best, initial.conditions, optima.conditions), best.active.shape[1]
        covered = torch.cat([best.rows(problems.ranked), initial.covered, optima.covered], 1)
        ahead, place = first + initial.valid.shape[1], torch.arange(covered.shape[1], device=covered.device)
        # One of the best that is short of μ on a sample may yet reach it on all rows.
        reaches = (problems.mass(covered) >= problems.needed[:, None] * (1 - SHORTFALL)) | (place < first)
        overlap = problems.mu.new_full(place.shape, NEAR_COPY).masked_fill(place < ahead, 1 - 1e-9)
        among = pad(optima.valid, (ahead, 0), value=True) & reaches
        places, valid = distinct(covered, problems.weight, among, overlap, min(self.max_candidates, ahead + 2))
        return take(conditions, places), take(optima.starts, (places - ahead).clamp(min=0)), valid


def _earlier(request: Request, ranked: Ranked, source: Tensor) -> ConditionBatch | None:
    """The request's earlier condition, if any, on the columns that are searched."""
    if request.earlier is None or request.earlier_active is None:
        return None
    is_kept, place = (request.earlier.attribute[..., None] == source[:, None, None]).max(-1)
    terms = replace(request.earlier, attribute=place, unused=request.earlier.unused | ~is_kept)
    return ConditionBatch.unpacked(terms, request.earlier_active, ranked, request.weight)
