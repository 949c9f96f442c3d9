"""The search on real columns, between a source of rows and a `Result`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from tqdm import tqdm

from torch_clr.data.rows import PatternSums, Rows
from torch_clr.data.source import Layout, Source
from torch_clr.equations.protocol import Equation
from torch_clr.logic.blocks import block_size
from torch_clr.logic.columns import Columns
from torch_clr.logic.packed import PackedTerms
from torch_clr.logic.terms import ColumnTerms
from torch_clr.losses import TermLosses
from torch_clr.results import Result, Start
from torch_clr.search.engine import STAGES, ColumnSearch, Found, Request
from torch_clr.search.least_error import LeastError
from torch_clr.search.local import SHORTFALL
from torch_clr.search.most_gain import MostGain
from torch_clr.search.policy import SearchPolicy
from torch_clr.stages.finishing import coverage_margin, on_all_rows
from torch_clr.stages.list_regression import Level, RegressionList
from torch_clr.support.checks import batch_shape
from torch_clr.support.notices import reported_by_caller
from torch_clr.support.records import map_tensors, take
from torch_clr.support.status import Status
from torch_clr.support.threads import threads_for
from torch_clr.support.transforming import no_derivatives
from torch_clr.warm_start import earlier_terms

OBJECTIVES = {"error": LeastError, "gain": MostGain}
MAX_COLUMNS = 10_000
_GROUP = 2**22  # problems are searched in groups of about this many numbers for each run


@dataclass(frozen=True, eq=False)
class ColumnPath:
    """One call's stages and settings. Each field is the attribute of `ConditionalLinearRegression` of that name."""

    columns: Columns
    equation: Equation
    objective: str
    policy: SearchPolicy
    list_regression: nn.Module
    k: int
    max_terms: int
    starts: tuple[str, ...]
    max_candidates: int
    max_search_rows: int
    memory_limit: float
    progress: bool

    def sums(self, seed: int) -> PatternSums:
        return PatternSums(wanted=False)

    def admit(self, layout: Layout, mu: Tensor) -> None:
        """Raise if a problem of this layout is past a limit."""
        if layout.attributes > MAX_COLUMNS:
            raise ValueError(f"x has {layout.attributes:,} columns, and the limit is {MAX_COLUMNS:,}: drop some")
        if (gigabytes := 8e-9 * 100 * layout.dim**2) > self.memory_limit:
            raise ValueError(
                f"the fits on d={layout.dim} predictors need about {gigabytes:.3g} GB, past "
                f"memory_limit={self.memory_limit:g}: drop some, or raise memory_limit"
            )

    def search(self, source: Source, mu: Tensor, seed: int, start: Start | None, has_blocks: bool) -> Result:
        """The result in float64. With `has_blocks`, a last column of `x` labels related rows."""
        batch = batch_shape(data=source.layout.batch, mu=mu.shape)
        rows, searched = source.rows(self.max_search_rows, seed)
        rows = replace(rows.expand(batch), equation=self.equation, intercept=source.origin.intercept)
        asked = mu.detach().to(rows.mass.device).expand(batch)
        # With fewer rows than this, any equation would fit.
        least = (self.equation.unknowns(source.layout.dim) + 2) / (rows.mass > 0).sum(-1).double()
        mu, is_sample = asked.maximum(least).clamp(max=1), searched < source.count
        margin = coverage_margin(rows, mu) if is_sample else torch.zeros_like(mu)
        engine = self._engine(seed)
        earlier = (None, None) if start is None else earlier_terms(start, self.columns, self.k, self.max_terms, mu)

        with threads_for(mu.numel() * searched * (len(self.columns) + source.layout.dim)):
            parts = list(self._searched(engine, rows, (mu, margin), earlier, has_blocks, fits=not is_sample))
            found, *figures = map_tensors(lambda each: each.reshape(batch + each.shape[1:]), _joined(parts))
            terms, on_sample = ColumnTerms(found.terms, self.columns), False
            if is_sample:
                *figures, on_sample = on_all_rows(source, rows, lambda some: terms.union(some.x, found.chosen))
        weights, loss, coverage = figures

        reached = found.valid & (coverage >= mu[..., None] * (1 - 2 * SHORTFALL))
        valid = reached.where(reached.any(-1, keepdim=True), found.valid)
        valid, order = pad(valid, (0, max(self.max_candidates - valid.shape[-1], 0))).sort(descending=True, stable=True)
        valid, order = valid[..., : self.max_candidates], order.where(valid, order[..., :1])[..., : self.max_candidates]
        weights, loss, coverage, starts, chosen = take((weights, loss, coverage, found.starts, found.chosen), order)
        listed = replace(found.listed, points=source.restored(found.listed.points))
        listed = replace(listed, term_weights=source.restored(listed.term_weights))
        was_listed = engine.list_regression is not None and listed.assigned.shape[-1] > 0
        flags = {
            Status.NOT_CONVERGED: ~listed.converged,
            Status.TRACE_BOUND_MISSED: ~listed.bound_met,
            Status.EMPTY_LIST: ~listed.valid.any(-1) & was_listed,
            Status.COVERAGE_MISSED: ~reached.any(-1),
            Status.FITTED_ON_SAMPLE: on_sample,
            Status.MU_RAISED: mu > asked,
            Status.SCREENED: engine.is_wide(searched, source.layout.dim)
            or source.layout.dim > self.policy.max_start_predictors,
        }
        status = sum((is_set * flag.value for flag, is_set in flags.items()), torch.zeros_like(order[..., 0]))
        weights, starts = source.restored(weights), source.restored(starts)
        return Result(weights, loss, coverage, valid, status, starts, chosen, terms, listed, searched)

    def _engine(self, seed: int) -> ColumnSearch:
        def listing(losses: TermLosses, good_mass: Tensor) -> RegressionList:
            with reported_by_caller():
                return self.list_regression(losses, good_mass, generator=torch.Generator().manual_seed(seed))

        objective = OBJECTIVES[self.objective](self.equation, self.policy)
        sizes, lists = (self.k, self.max_terms, max(self.max_candidates, 3)), set(self.starts) != {"term_fits"}
        stages = ("term_fits" in self.starts, listing if lists else None)
        return ColumnSearch(self.columns, self.equation, objective, self.policy, *sizes, *stages)

    def _searched(
        self,
        engine: ColumnSearch,
        rows: Rows,
        shares: tuple[Tensor, Tensor],
        earlier: tuple[PackedTerms | None, Tensor | None],
        has_blocks: bool,
        fits: bool,
    ) -> Iterator[tuple]:
        """For each group of problems: what was found and, with `fits`, its weights, losses and coverages."""
        batch, (count, width) = rows.mass.shape[:-1] or (1,), rows.moments.shape[-2:]
        columns = min(len(self.columns), self.policy.max_columns)
        each = count * (100 + columns + len(self.columns) // 8 + width * min(width, 32) // 8) + 16 * width**2
        size = max(block_size(_GROUP, rows.mass.device) // each, 1)
        hidden = None if self.progress else True
        with tqdm(desc="searching", total=math.prod(batch) * STAGES, leave=False, delay=1, disable=hidden) as bar:
            for group in torch.arange(math.prod(batch), device=rows.mass.device).split(size):
                part = partial(_part, batch, group)
                some = Rows(part(rows.x, 2), part(rows.mass, 1), part(rows.moments, 2), rows.equation)
                some = replace(some, intercept=None if rows.intercept is None else part(rows.intercept, 1))
                x, values = some.x[..., : len(self.columns)], some.moments.detach()
                given = map_tensors(lambda one, part=part: part(one, one.ndim - rows.mass.ndim + 1), (shares, earlier))
                blocks = some.x[..., -1] if has_blocks else None
                request = Request(x, values[..., 1:], -values[..., 0], some.mass.detach(), *given[0], blocks, *given[1])
                with no_derivatives():
                    found = engine(request, partial(bar.update, len(group)))
                found = map_tensors(torch.clone, found)
                if fits:
                    covered = ColumnTerms(found.terms, self.columns).union(x, found.chosen)
                    yield found, *some.fit(covered), some.share(covered)
                else:
                    yield (found,)


def _part(batch: tuple[int, ...], group: Tensor, values: Tensor, trailing: int) -> Tensor:
    """The problems at the flat places `group`, without laying out the whole batch."""
    strides = [math.prod(batch[place + 1 :]) for place in range(len(batch))]
    index = tuple(group // stride % size for stride, size in zip(strides, batch, strict=True))
    return values.expand(*batch, *values.shape[values.ndim - trailing :])[index]


def _joined(parts: list[tuple]) -> tuple:
    """The groups as one batch. Their sets of categories, their lists and their levels differ in length."""
    if len(parts) == 1:
        return parts[0]
    size = max(found.terms.operands.shape[-1] for found, *_ in parts)
    length = max(found.listed.valid.shape[-1] for found, *_ in parts)
    depth = max(len(found.listed.levels) for found, *_ in parts)

    def padded(found: Found) -> Found:
        listed, more = found.listed, length - found.listed.valid.shape[-1]
        finished: tuple[Level, ...] = map_tensors(torch.zeros_like, listed.levels[:1]) * (depth - len(listed.levels))
        listed = replace(listed, points=pad(listed.points, (0, 0, 0, more)), valid=pad(listed.valid, (0, more)))
        return replace(found, terms=found.terms.widened(size), listed=replace(listed, levels=listed.levels + finished))

    return map_tensors(lambda *tensors: torch.cat(tensors), *((padded(found), *rest) for found, *rest in parts))
