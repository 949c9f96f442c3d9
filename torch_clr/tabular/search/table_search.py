"""The stages of the table search, wired together."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn
from tqdm.auto import tqdm

from torch_clr.support.checks import require, require_count, require_finite, require_share
from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.search.fit import RobustFit
from torch_clr.tabular.search.literals import Dnf
from torch_clr.tabular.search.local import Costs
from torch_clr.tabular.search.problem import Problem
from torch_clr.tabular.search.proposals import PLATEAU_REWARD, Proposals, Proposer
from torch_clr.tabular.search.selection import HeldOutSelection
from torch_clr.tabular.search.smoothing import SmoothedCosts
from torch_clr.tabular.search.starts import SOURCES, Starts
from torch_clr.tabular.search.table import Table
from torch_clr.tabular.segment import Segment

MAX_CANDIDATES = 10
SEARCH_ROWS = 2**14
# Candidates whose rows have a Jaccard index of this or more are near copies.
_NEAR_COPY = 0.8
# Only the pair that ships has to be exact.
_FOLD_EFFORT = 0.1


class TableSearch(nn.Module):
    """The search behind `ConditionalRegressor`, on numbers, with a switch for each stage.

    Parameters
    ----------
    mu, k, max_terms, solver
        As for `ConditionalRegressor`.
    starts : sequence of "list", "term_fits", "trimmed_fits"
        Where covers start, besides the best pair of literals: Algorithm 4's list, and the terms' own fits.
    refits : int
        How often a cover is repeated with the fit on its own rows.
    smoothing : bool
        Also cover for a forest's estimate of each row's error.
    robust : bool
        Use a shrunken Huber fit in place of least squares.
    selection : bool
        Choose among the contenders on held-out rows. Otherwise the favourite wins.
    seed : int
    progress : bool

    Examples
    --------
    >>> x = np.linspace(-1, 1, 200)[:, None]
    >>> best = TableSearch(mu=0.5)(x, x, np.where(x > 0, 2 * x, np.cos(40 * x))[:, 0])[0]
    >>> best.terms, best.coef.round(3)
    (((Split(column=0, operator='>', value=0.0),),), array([2.]))
    """

    def __init__(
        self,
        mu: float,
        k: int = 3,
        max_terms: int = 4,
        solver: str = "native",
        *,
        starts: Sequence[str] = SOURCES,
        refits: int = 1,
        smoothing: bool = True,
        robust: bool = True,
        selection: bool = True,
        seed: int = 0,
        progress: bool = False,
    ) -> None:
        super().__init__()
        require_share("mu", mu)
        require_count("k", k)
        require_count("max_terms", max_terms)
        require_count("refits", refits, least=0)
        require_count("seed", seed, least=0)
        self.mu, self.k, self.max_terms, self.seed, self.progress = mu, k, max_terms, seed, progress
        self.fit = RobustFit() if robust else RobustFit([(0.0, 0.0)], rounds=0)
        self.proposer = Proposer(Starts(solver, starts), self.fit, SmoothedCosts() if smoothing else None, refits)
        self.selection = HeldOutSelection() if selection else None

    @torch.inference_mode()
    def forward(self, cells: Any, y: Any, z: Any, sample_weight: Any = None, categorical: Any = ()) -> list[Segment]:
        """Up to ten segments, best first. Each has `terms`, `coef`, `intercept` and `covers(cells)`.

        Parameters
        ----------
        cells : (N, C) array
            The columns that a condition may use, with NaN in missing cells.
        y, z, sample_weight : (N, d), (N,), (N,) arrays
            The predictors, without a column of ones; the target; and positive weights.
        categorical : indices, or a (C,) mask
            The columns of `cells` that hold codes of categories.
        """
        # The stages make their tensors on the default device, and the trees need them on the CPU.
        with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
            return self._search(_checked(cells, y, z, sample_weight), categorical)

    def _search(self, rows: CodedRows, categorical: Any) -> list[Segment]:
        is_category = np.zeros(rows.cells.shape[1], bool)
        is_category[list(categorical)] = True
        generator = torch.Generator().manual_seed(int(self.seed) % 2**64)
        table = Table.of(rows, is_category, self.mu, self.k, self.max_terms)
        sample = table.problem[torch.randperm(len(rows), generator=generator)[:SEARCH_ROWS]]
        found, ranking = self._propose_and_rank(sample, generator)
        pair = found.pair if len(sample) == len(rows) else self._pair_of_all_rows(table.problem, found.pair)

        conditions = [pair if each == found.pair else each for each in [*ranking, *found.raw]]
        finished = [self._finish(table, each, sharpen=False) for each in _without_near_copies(sample, conditions, pair)]
        if found.cliff and ranking[0] == found.plateau:
            # The best pair stays a candidate, also where its thresholds move.
            finished[: int(conditions[0] != pair)] = [self._finish(table, found.plateau, sharpen=True)]
        return list({segment.terms: segment for segment in finished}.values())

    def _propose_and_rank(self, problem: Problem, generator: torch.Generator) -> tuple[Proposals, list[Dnf]]:
        with tqdm(desc="searching", unit="run", leave=False, disable=not self.progress) as bar:

            def propose(rows: Problem, effort: float = _FOLD_EFFORT) -> Proposals:
                proposals = self.proposer(rows, generator, effort)
                bar.update()
                return proposals

            found = propose(problem, effort=1.0)
            contenders, evidence = zip(*found.contenders, strict=True)
            if self.selection is None or len(set(contenders)) == 1:
                return found, list(contenders)
            order = self.selection(
                problem, lambda rows: [each for each, _ in propose(rows).contenders], self.fit, evidence
            )
        return found, [contenders[place] for place in order]

    def _pair_of_all_rows(self, problem: Problem, pair_of_sample: Dnf) -> Dnf:
        pairs = self.proposer.pairs
        return pairs(problem, problem.needed).condition(0) if pairs.work(problem) <= pairs.max_work else pair_of_sample

    def _finish(self, table: Table, condition: Dnf, sharpen: bool) -> Segment:
        """Fit on all rows. Thresholds first move on a fine grid, if they are sharp or the coverage falls short."""
        problem = table.problem
        covered = problem.literals.rows(condition)
        fit = self.fit(problem, covered)
        if sharpen or problem.mass(covered) < problem.needed:
            table, condition = table.zoomed(condition)
            problem = table.problem
            costs, charge = Costs.raw(problem, fit.residuals), self.proposer.raw_charge(problem)
            stiffness, reward = ((4.0, math.inf), PLATEAU_REWARD) if sharpen else ((math.inf,), 0.0)
            condition, _ = self.proposer.cover(
                problem, costs, condition, charge, stiffness, reward=reward, least_gain=charge / 4
            )
            fit = self.fit(problem, problem.literals.rows(condition))
        return table.segment(condition, fit.weights)


def _without_near_copies(problem: Problem, conditions: list[Dnf], best_pair: Dnf) -> list[Dnf]:
    """The winner stays, and so does the best pair, unless it has the winner's very rows."""
    covered = torch.stack([problem.literals.rows(condition) for condition in conditions])
    pair = conditions.index(best_pair)
    order = [0, pair, *range(1, len(conditions))]
    kept = {order[place] for place in problem.distinct(covered[order], _NEAR_COPY, MAX_CANDIDATES - 2)}
    return [conditions[place] for place in sorted(kept if covered[pair].equal(covered[0]) else kept | {pair})]


def _checked(cells: Any, y: Any, z: Any, sample_weight: Any) -> CodedRows:
    cells, y, z = (np.asarray(values, np.float64) for values in (cells, y, z))
    weight = np.ones(z.shape) if sample_weight is None else np.asarray(sample_weight, np.float64)
    if (cells.ndim, y.ndim, z.ndim) != (2, 2, 1) or not len(cells) == len(y) == len(z) or weight.shape != z.shape:
        shapes = ", ".join(str(values.shape) for values in (cells, y, z, weight))
        raise ValueError(f"cells, y, z and sample_weight must have shapes (N, C), (N, d), (N,), (N,), got {shapes}")
    if len(z) < 8:
        raise ValueError(f"a search needs at least 8 rows, got {len(z)}")
    require(torch.tensor(~np.isinf(cells)), "cells", torch.tensor(cells), "finite or NaN")
    require_finite("y", torch.tensor(y))
    require_finite("z", torch.tensor(z))
    require(
        torch.tensor((weight > 0) & np.isfinite(weight)), "sample_weight", torch.tensor(weight), "positive and finite"
    )
    return CodedRows(cells, y, z, weight)
