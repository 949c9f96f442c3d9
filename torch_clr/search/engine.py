"""The stages of the search on real columns, wired together."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.protocol import Equation
from torch_clr.logic.bins import Bins
from torch_clr.logic.columns import Columns
from torch_clr.logic.packed import PackedTerms
from torch_clr.logic.ranked import Ranked
from torch_clr.losses import TermLosses, gram, least_squares
from torch_clr.search.condition_batch import ConditionBatch
from torch_clr.search.design import Design
from torch_clr.search.local import SHORTFALL, local_search
from torch_clr.search.objective import LocalOptima, Objective
from torch_clr.search.pairs import Pairs, products
from torch_clr.search.policy import SearchPolicy
from torch_clr.search.problems import EXACT, TIE, Problems, distinct, first_least, ranking, related_rows
from torch_clr.search.starts import Starts, find_starts
from torch_clr.search.wide import coarse_pairs, kept_columns, pair_columns
from torch_clr.stages.list_regression import RegressionList
from torch_clr.support.records import map_tensors, take

STAGES = 3  # how often a search reports its progress
_SAME = 1 - 1e-9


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
    starts : (B, K, d)
    """

    terms: PackedTerms
    chosen: Tensor
    valid: Tensor
    starts: Tensor
    listed: RegressionList


@dataclass(frozen=True, eq=False)
class Engine:
    """Bins, pairs, starts, and then local search in turn with the equation. Every stage takes the whole batch."""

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
        """Whether some columns must be left out of the search, or of its pairs."""
        width = min(dim, self.policy.max_start_predictors) + 1
        return len(self.columns) > (self.policy.max_columns if self.k == 1 else pair_columns(rows, width, self.policy))

    def __call__(self, request: Request, advance: Callable[[], object]) -> Found:
        weight, policy = request.weight, self.policy
        weight = weight * ((weight > 0).sum(-1, keepdim=True) / weight.sum(-1, keepdim=True))
        design = Design.of(request.y, request.z, weight, policy.max_start_predictors)
        overall = least_squares(gram(design.values, weight))[:, None]
        residuals = design.residuals(overall)[:, 0]
        summed = products(design.values, weight, residuals)
        request = replace(request, weight=weight, mu=(request.mu + request.margin).clamp(max=1))
        problems, source = self._problems(request, design, summed, residuals)
        ranked, earlier = problems.ranked, _earlier(request, problems.ranked, source)

        if earlier is None or policy.afresh:
            most = pair_columns(weight.shape[1], design.values.shape[-1], policy)
            pairs = coarse_pairs(ranked, summed, self._least_share(problems.mu) * weight.sum(-1), self.k, most)
            guides = self._drafts(problems, pairs, self._best_pair(problems, pairs))
            guides = guides if earlier is None else ConditionBatch.joined(guides, earlier)
            order = ranking(self.objective.rate(pairs))
            starts = find_starts(problems, design, pairs, order, policy, self.own_starts, self.list_regression)
            offered = ConditionBatch.of_terms(*pairs.codes(starts.terms), ranked, self.k, 1)
        else:
            guides, starts, offered = earlier, Starts.none(overall), None
        advance()

        raw = self._descend(problems, design, guides, starts)
        advance()
        best_conditions = self.objective.best_conditions(problems, design, guides, raw, 2 * request.margin)
        first = best_conditions.active.shape[1]
        conditions, ahead = (
            ConditionBatch.joined(best_conditions, guides, raw.conditions),
            first + guides.active.shape[1],
        )
        places, valid = self._candidates(problems, conditions, pad(raw.valid, (ahead, 0), value=True), first, ahead)
        conditions, points = take(conditions, places), take(raw.starts, (places - ahead).clamp(min=0))
        advance()

        is_date = self.columns.mask(self.columns.dates, weight.device)[source]
        terms = [each.packed(ranked, source, is_date) for each in (offered, conditions) if each is not None]
        chosen = torch.arange(len(terms[-1]), device=weight.device) + sum(map(len, terms[:-1]))
        sizes = problems.mass(conditions.term_rows(ranked).flatten(1, 2)).view(conditions.active.shape)
        # The largest term is printed first.
        chosen = chosen.view(-1, self.max_terms).where(conditions.active, -1).gather(2, ranking(-sizes))
        listed = replace(starts.listed, points=design.restored(starts.listed.points))
        listed = replace(listed, term_weights=design.restored(listed.term_weights))
        return Found(PackedTerms.joined(terms, 1), chosen, valid, design.restored(points), listed)

    def _least_share(self, mu: Tensor) -> Tensor:
        """Terms smaller than μ asks for are fitted too: one of them may be part of the condition."""
        return mu / min(self.max_terms, 3) * (1 - SHORTFALL)

    def _problems(self, request: Request, design: Design, summed: Tensor, residuals: Tensor) -> tuple[Problems, Tensor]:
        """The problems on the columns that are searched, and the (B, C) places of those in `x`."""
        cells, weight = request.x.mT, request.weight
        categorical = self.columns.mask(self.columns.labels, cells.device).expand(len(cells), -1)
        source = torch.arange(cells.shape[1], device=cells.device).expand(len(cells), -1)
        if self.is_wide(*request.y.shape[1:]):
            owed = torch.zeros_like(categorical)
            if request.earlier is not None:
                read = request.earlier.attribute.masked_fill(request.earlier.unused, -1)
                owed = (read.flatten(1)[..., None] == source[:, None]).any(1)
            rated = (weight, summed, self._least_share(request.mu), self.objective.rate)
            source = kept_columns(cells, categorical, *rated, owed, self.policy.max_columns)
            cells, categorical = cells.take_along_dim(source[..., None], 1), categorical.gather(1, source)
        ranked = Ranked.of(cells, weight, categorical)
        blocks, rows = related_rows(request.blocks, weight, residuals)
        bins = Bins.of(ranked, ranked.cuts(self.policy.bins))
        return Problems(ranked, bins, request.y, request.z, weight, request.mu, rows, design.spread, blocks), source

    def _best_pair(self, problems: Problems, pairs: Pairs) -> Tensor:
        """(B, 1): the best term that covers μ. Of equal ones, the largest."""
        large = pairs.mass >= problems.needed[:, None] * (1 - SHORTFALL)
        rating = self.objective.rate_as_condition(pairs).where(large, torch.inf)
        return first_least((-pairs.mass).where(rating <= rating.amin(-1, keepdim=True) + TIE, torch.inf))[:, None]

    def _drafts(self, problems: Problems, pairs: Pairs, places: Tensor) -> ConditionBatch:
        return ConditionBatch.of_terms(*pairs.codes(places), problems.ranked, self.k, self.max_terms)

    def _descend(self, problems: Problems, design: Design, guides: ConditionBatch, starts: Starts) -> LocalOptima:
        """Alternate a cover and a fit, from each guide's own fit and from each start."""
        policy, rough, count = self.policy, self.equation.rough(), guides.active.shape[1]
        covered = guides.rows(problems.ranked)
        errors = torch.cat(
            [self.objective.errors(problems, covered, rough), design.residuals(starts.points).clamp(min=EXACT)], 1
        )
        conditions = ConditionBatch.joined(
            guides, take(guides.always_true(), torch.zeros_like(starts.valid, dtype=torch.int64))
        )
        points = torch.cat([design.losses(problems.weight, covered).least_squares(), starts.points], 1)
        going, rounds = pad(starts.valid, (count, 0), value=True), []
        for refit in range(policy.refits + 1):
            task = self.objective.task(problems, errors, afresh=not refit)
            conditions = local_search(problems, task, conditions, going, policy)[0]
            covered = conditions.rows(problems.ranked)
            errors = self.objective.errors(problems, covered, rough)
            score = self.objective.task(problems, errors, afresh=False).value(problems, conditions, covered, policy)
            rounds.append((LocalOptima(conditions, covered, errors, points, going), score.where(going, torch.inf)))
            found = take(rounds[-1][0], ranking(rounds[-1][1]))
            places, going = distinct(found.covered, problems.weight, found.valid, 0.95, policy.survivors)
            conditions, errors, points = take((found.conditions, found.errors, found.starts), places)
        found, score = map_tensors(lambda *tensors: torch.cat(tensors, 1), *rounds)
        return take(found, ranking(score))

    def _candidates(
        self, problems: Problems, conditions: ConditionBatch, is_real: Tensor, best_conditions: int, ahead: int
    ) -> tuple[Tensor, Tensor]:
        """Places of conditions that reach μ. The first `ahead` stay unless they repeat; the rest, unless nearly so."""
        covered = conditions.rows(problems.ranked)
        least = problems.needed * (1 - SHORTFALL)
        reached = problems.mass(covered) >= least[:, None]
        place = torch.arange(covered.shape[1], device=covered.device)
        overlap = least.new_full(place.shape, self.policy.overlap).masked_fill(place < ahead, _SAME)
        count = min(self.max_candidates, ahead + self.policy.survivors)
        # A leader that is short on a sample may yet reach μ on all rows.
        return distinct(covered, problems.weight, is_real & (reached | (place < best_conditions)), overlap, count)


def _earlier(request: Request, ranked: Ranked, source: Tensor) -> ConditionBatch | None:
    if request.earlier is None or request.earlier_active is None:
        return None
    is_kept, place = (request.earlier.attribute[..., None] == source[:, None, None]).max(-1)
    terms = replace(request.earlier, attribute=place, unused=request.earlier.unused | ~is_kept)
    return ConditionBatch.unpacked(terms, request.earlier_active, ranked, request.weight)


ColumnSearch = Engine  # until column_path.py has switched
