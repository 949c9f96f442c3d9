"""The stages of the search for one rule, in the order in which they run."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.protocol import Equation
from torch_clr.losses import TermLosses
from torch_clr.paper.list_regression import RegressionList
from torch_clr.rows.patterns import Rows
from torch_clr.rules.columns import Columns
from torch_clr.rules.literals import PackedTerms
from torch_clr.search.bins import Bins, ConditionBatch, Ranked
from torch_clr.search.cover import HARD, LOOSE, ROUGHLY, STIFF, cover
from torch_clr.search.one_rule.objectives import Objective, Regressions
from torch_clr.search.one_rule.regressions import (
    NEAR_COPY,
    Design,
    FittedConditions,
    SearchPolicy,
    dissimilar_sets,
    related_rows,
)
from torch_clr.search.one_rule.starts import (
    StartingFits,
    coarse_pairs,
    find_starts,
    kept_columns,
    pair_columns,
    products,
)
from torch_clr.search.one_rule.strategies import Strategy
from torch_clr.search.problems import SHORTFALL, CoverProblems, ranking, relative_weights
from torch_clr.support.objective_names import ObjectiveName
from torch_clr.support.tensors import map_tensors, take

EarlierTerms = tuple[PackedTerms, Tensor]  # the (B, T, k) terms of a condition, and the (B, T) mask of the real ones
STAGES = 3  # how often a search reports its progress


@dataclass(frozen=True, eq=False)
class CandidateTerms:
    """The K candidate conditions of each of B problems, best first, as terms on the user's own values.

    Attributes
    ----------
    terms : PackedTerms
        The terms that list regression was offered, and then the terms of the conditions.
    chosen, valid : (B, K, T) int64, (B, K) bool
        The places of each condition's terms, padded with -1, and which conditions are real.
    starts : (B, K, d)
        The coefficients from which the search for each began.
    """

    terms: PackedTerms
    chosen: Tensor
    valid: Tensor
    starts: Tensor
    listed: RegressionList


@dataclass(frozen=True, eq=False)
class RuleFinder:
    """Finds the candidate conditions of a batch of problems. Every stage takes the whole batch.

    It fits every pair of literals, derives starting equations from those fits, and calls `cover` on each equation's
    errors. The objective's `Strategy` then refines the covers and chooses among them. `own_starts` says whether
    starting equations come from the terms' own fits, besides any from `list_regression`.
    """

    columns: Columns
    equation: Equation
    objective: Objective | ObjectiveName
    policy: SearchPolicy
    k: int
    max_terms: int
    max_candidates: int
    own_starts: bool
    list_regression: Callable[[TermLosses, Tensor], RegressionList] | None

    def is_wide(self, rows: int, dim: int) -> bool:
        """Return whether, with so many `rows` and `dim` predictors, some stage must leave out columns or predictors."""
        plain = self.equation.plain_predictors(dim)
        return self._screens_columns(rows, dim) or len(plain) > self.policy.max_start_predictors

    def __call__(
        self, rows: Rows, mu: Tensor, margin: Tensor, earlier: EarlierTerms | None, advance: Callable[[], object]
    ) -> CandidateTerms:
        """Find the candidate conditions of B problems.

        Parameters
        ----------
        rows : Rows
            Single rows, detached, with one batch dimension. The objective's row data are the last columns of `x`.
        mu, margin : (B,)
            The share to cover and, if the rows are a sample, how far a share of them may be from the share of all.
        earlier : EarlierTerms or None
            A condition to start from.
        advance : callable
            It is called `STAGES` times, to report progress.
        """
        weight, policy = relative_weights(rows.mass), self.policy
        y, z = rows.moments[..., 1:], -rows.moments[..., 0]
        design = Design.of(self.equation, y, z, weight, rows.offset, policy.max_start_predictors)
        summed = products(design.values, weight, design.residuals, design.deviance)
        mu = (mu + margin).clamp(max=1)
        blocks, size = related_rows(rows.labels, weight, design.deviance.clamp(min=0).sqrt())
        data = dict(zip(row_data_of(self.objective), rows.x[..., len(self.columns) :].unbind(-1), strict=True))
        regressions = Regressions(y, z, weight, rows.offset, blocks, data, self.equation.rough(), design.spread)
        strategy = Strategy.of(self.objective, regressions, policy)
        ranked, source = self._ranked(strategy, rows.x[..., : len(self.columns)], mu, summed, earlier)
        problems = CoverProblems(ranked, Bins.of(ranked, ranked.cuts(policy.bins)), weight, mu, size)

        initial = [] if earlier is None else [_on_searched_columns(earlier, problems, source)]
        starts, offered = StartingFits.none(design), []
        if earlier is None or policy.afresh:
            most = pair_columns(weight.shape[1], design.values.shape[-1], policy)
            least = self._least_share(problems.mu) * weight.sum(-1)
            pairs = coarse_pairs(ranked, summed, least, self.k if strategy.rates_pairs else 1, most)
            ratings = strategy.rate(pairs)
            first = pairs.codes(strategy.first_terms(problems, pairs, ratings))
            initial.insert(0, ConditionBatch.of_terms(*first, ranked, self.k, self.max_terms))
            if strategy.rates_pairs:
                starts = find_starts(problems, design, pairs, ratings, policy, self.own_starts, self.list_regression)
            if starts.terms.shape[1]:
                offered = [ConditionBatch.of_terms(*pairs.codes(starts.terms), ranked, self.k, 1)]
        advance()

        fitted, optima = self._covers(strategy, problems, design, ConditionBatch.joined(*initial), starts)
        advance()
        best = strategy.best_conditions(problems, design, fitted, optima, 2 * margin)
        conditions, points, valid = self._candidates(problems, best, fitted, optima)
        advance()

        is_date = self.columns.mask(self.columns.dates, weight.device)[source]
        terms = [each.packed(ranked, source, is_date) for each in (*offered, conditions)]
        chosen = torch.arange(len(terms[-1]), device=weight.device) + sum(map(len, terms[:-1]))
        sizes = problems.mass(conditions.term_rows(ranked).flatten(1, 2)).view(conditions.active.shape)
        # The largest term is printed first.
        chosen = chosen.view(-1, self.max_terms).where(conditions.active, -1).gather(2, ranking(-sizes))
        listed = starts.listed.converted(design.restored)
        return CandidateTerms(PackedTerms.joined(terms, 1), chosen, valid, design.restored(points), listed)

    def _screens_columns(self, rows: int, dim: int) -> bool:
        """Return whether, with so many `rows` and `dim` predictors, there are too many columns to rate them all fully.

        The limit is what `pair_work` allows if pairs of literals are fitted, and otherwise `max_columns`.
        """
        plain = len(self.equation.plain_predictors(dim))
        width = min(plain + (plain < dim), self.policy.max_start_predictors) + 1
        has_pairs = self.k > 1 and not isinstance(self.objective, Objective)
        return len(self.columns) > (pair_columns(rows, width, self.policy) if has_pairs else self.policy.max_columns)

    def _least_share(self, mu: Tensor) -> Tensor:
        """Return the least share of the rows on which a term is fitted: below μ, as several terms may add up to μ."""
        return mu / min(self.max_terms, 3) * (1 - SHORTFALL)

    def _ranked(
        self, strategy: Strategy, x: Tensor, mu: Tensor, summed: Tensor, earlier: EarlierTerms | None
    ) -> tuple[Ranked, Tensor]:
        """Return the ranks of the columns that are searched, and the (B, C) indices of those columns in `x`.

        Of too many columns, those whose single literals rate best are kept, and those that the `earlier` condition
        reads. `summed` is from `products`.
        """
        weight = strategy.rows.weight
        source = torch.arange(len(self.columns), device=weight.device).expand(len(weight), -1)
        if self._screens_columns(weight.shape[-1], strategy.rows.y.shape[-1]):
            required = source < 0
            if earlier is not None:
                read = earlier[0].attribute.masked_fill(earlier[0].unused, -1)
                required = (read.flatten(1)[..., None] == source[:, None]).any(1)
            rated = (weight, summed, self._least_share(mu), strategy.rate)
            source = kept_columns(x, self.columns, *rated, required, self.policy.max_columns)
        return Ranked.among(x, weight, self.columns, source), source

    def _covers(
        self, strategy: Strategy, problems: CoverProblems, design: Design, initial: ConditionBatch, starts: StartingFits
    ) -> tuple[FittedConditions, FittedConditions]:
        """Run `cover` on the errors of every starting equation, and refit the equation on the rows found.

        Return the `initial` conditions with their fits, and the covers with their fits, best first. Each initial
        condition gives a cover that starts from that condition and its least squares. Each of the `starts` gives one
        that starts from no condition.
        """
        count, covered = initial.active.shape[1], initial.rows(problems.ranked)
        points = torch.cat([design.losses(problems.weight, covered).least_squares(), starts.points], 1)
        valid = pad(starts.valid, (count, 0), value=True)
        blank = take(initial.always_true(), torch.zeros_like(starts.valid, dtype=torch.int64))
        fit = strategy.rows.under(design.restored(points), pad(covered, (0, 0, 0, starts.valid.shape[1]), value=True))
        goal = replace(strategy.goal(problems, fit), phases=(LOOSE, STIFF, HARD), tolerance=ROUGHLY)
        conditions = cover(goal, problems, ConditionBatch.joined(initial, blank), valid)[0]

        conditions = ConditionBatch.joined(initial, conditions)
        covered = conditions.rows(problems.ranked)
        points, valid = torch.cat([points[:, :count], points], 1), pad(valid, (count, 0), value=True)
        fitted = FittedConditions(conditions, strategy.rows.fitted(covered), points, valid)
        value = strategy.goal(problems, fitted.fit).value(problems, conditions, covered)
        order = count + ranking(value.where(valid, torch.inf)[:, count:])
        return map_tensors(lambda each: each[:, :count], fitted), take(fitted, order)

    def _candidates(
        self, problems: CoverProblems, best: ConditionBatch, initial: FittedConditions, optima: FittedConditions
    ) -> tuple[ConditionBatch, Tensor, Tensor]:
        """Return the (B, K) candidate conditions, their (B, K, D) starting coefficients, and the mask of real ones.

        The `best` come first, then the `initial` conditions unless they repeat, and then the covers in `optima` that
        are no near copies. The first two kinds are given the starting coefficients of the best cover.
        """
        conditions, first = ConditionBatch.joined(best, initial.conditions, optima.conditions), best.active.shape[1]
        covered = torch.cat([best.rows(problems.ranked), initial.fit.covered, optima.fit.covered], 1)
        ahead, place = first + initial.valid.shape[1], torch.arange(covered.shape[1], device=covered.device)
        # One of the best that is short of μ on a sample may yet reach it on all rows.
        reaches = (problems.mass(covered) >= problems.needed[:, None] * (1 - SHORTFALL)) | (place < first)
        overlap = problems.mu.new_full(place.shape, NEAR_COPY).masked_fill(place < ahead, 1 - 1e-9)
        among = pad(optima.valid, (ahead, 0), value=True) & reaches
        places, valid = dissimilar_sets(covered, problems.weight, among, overlap, min(self.max_candidates, ahead + 2))
        return take(conditions, places), take(optima.starts, (places - ahead).clamp(min=0)), valid


def row_data_of(objective: Objective | ObjectiveName) -> tuple[str, ...]:
    """Return the names of the further values that the objective needs for each row."""
    return tuple(objective.row_data) if isinstance(objective, Objective) else ()


def _on_searched_columns(earlier: EarlierTerms, problems: CoverProblems, source: Tensor) -> ConditionBatch:
    """Return the caller's `earlier` condition as a (B, 1) batch on the ranks of the searched columns.

    `source` (B, C) has those columns' indices in `x`. Literals on any other column are dropped.
    """
    terms, active = earlier
    is_kept, place = (terms.attribute[..., None] == source[:, None, None]).max(-1)
    terms = replace(terms, attribute=place, unused=terms.unused | ~is_kept)
    return ConditionBatch.unpacked(terms, active, problems.ranked, problems.weight)
