"""`ColumnSearch`: sample the rows, find candidate conditions on real columns, and fit each on all rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from tqdm import tqdm

from torch_clr.equations.generalised import Generalised
from torch_clr.equations.protocol import Equation
from torch_clr.losses import TermLosses
from torch_clr.paper.base_search import BETA, STARTS, Call, RowData, Search
from torch_clr.paper.list_regression import Level, RegressionList
from torch_clr.paper.results import Result
from torch_clr.paper.warm_start import earlier_terms
from torch_clr.rows.inputs import Inputs
from torch_clr.rows.patterns import Rows
from torch_clr.rows.refitting import coverage_margin, on_all_rows, share_of_all_rows
from torch_clr.rows.source import Layout, Source
from torch_clr.rules.columns import Columns
from torch_clr.rules.terms import ColumnTerms
from torch_clr.search.one_rule.engine import STAGES, CandidateTerms, EarlierTerms, RuleFinder, row_data_of
from torch_clr.search.one_rule.objectives import Objective
from torch_clr.search.one_rule.regressions import SearchPolicy
from torch_clr.search.problems import SHORTFALL, batch_groups, require_columns
from torch_clr.solvers import Solver, StructuredSolver
from torch_clr.stored.pickles import public
from torch_clr.support.checks import batch_of_rows, batch_shape, require, require_count
from torch_clr.support.notices import reported_by_caller
from torch_clr.support.objective_names import ObjectiveName, objective_of
from torch_clr.support.status import Status, status_of
from torch_clr.support.tensors import map_tensors, take
from torch_clr.support.threads import threads_for
from torch_clr.support.transforming import no_derivatives


@public("torch_clr")
class ColumnSearch(Search):
    """The search on real columns. It chooses thresholds and sets of categories itself, and never lists all terms.

    Parameters
    ----------
    columns : Columns or None
        Describes `x`, which has NaN in missing cells and codes for categories. None stands for Boolean attributes.
    k : int
        The most literals in a term.
    solver : "native", "cvxpylayers" or a Solver
        The back end of list regression, if that runs.
    max_terms : int
        The most terms in a condition.
    objective : "error", "gain" or Objective
        Look for the rows with the least mean cost, for those that gain most from an equation of their own, or for
        those that cost least by an objective of your own. The last takes no `starts` and no list regression.
    policy : SearchPolicy, optional
        The tuning values of the search.
    list_regression : bool or nn.Module, optional
        True adds a start from the paper's list regression, and a module stands in for that. It costs time and seldom
        helps, so by default it runs only if `solver`, `starts` or one of its constants is given.
    beta : float
        β, passed to `ListRegression`.
    starts : sequence of "list", "term_weights", "term_fits"
        Where covers start, besides the best pair of literals. Either of the first two runs list regression.
    max_candidates : int
        K, the length of the result's list.
    max_search_rows : int
        With more rows, the search sees a sample of this many. Equations and figures still come from all rows.
    memory_limit : float
        A problem whose fits need more GB is refused.
    progress : bool
        Show bars if standard error is a terminal.
    **constants
        The paper's constants, passed to `ListRegression`.

    Raises
    ------
    ValueError
        If a setting is out of its range, or would have no effect.
    TypeError
        If a keyword is neither a setting nor one of the constants.

    Notes
    -----
    As in SQL, no comparison holds on a missing cell. Thresholds lie between training values, so that float32 copies of
    the cells fall on the same side. Between whole numbers a threshold may be the lower one, as in `age > 40`.

    The best condition of a call's `start` must fit within `k` and `max_terms`. Its literals that part no rows are
    dropped, and `==`, `!=` and sets on a numeric column are widened to one threshold.
    """

    max_terms: int
    # The estimators fit equations of their own. They switch this off, and read only the conditions and the statuses.
    _fits_candidates = True

    def __init__(
        self,
        columns: Columns | None,
        k: int = 3,
        solver: str | Solver = "native",
        *,
        max_terms: int = 4,
        objective: str | Objective = "error",
        policy: SearchPolicy | None = None,
        list_regression: nn.Module | bool | None = None,
        beta: float = BETA,
        starts: Sequence[str] = STARTS,
        max_candidates: int = 20,
        max_search_rows: int = 2**15,
        memory_limit: float = 2.0,
        progress: bool = True,
        **constants: Any,
    ) -> None:
        super().__init__(k, max_candidates, max_search_rows, memory_limit, progress)
        for name, value, kind in (("columns", columns, Columns), ("policy", policy, SearchPolicy)):
            if value is not None and not isinstance(value, kind):
                raise ValueError(f"{name} must be an instance of clr.{kind.__name__}, got {value!r:.80}")
        require_count("max_terms", max_terms)
        self.columns, self.max_terms, self.objective = columns, max_terms, objective
        self.policy, self.beta = SearchPolicy() if policy is None else policy, beta
        # A start is refitted at once, so it needs few digits and few levels.
        rough = {"max_levels": 3, "decompositions": 5, "retries": None}
        defaults = {"solver": StructuredSolver(tolerance=0.1, differentiable=False), **rough}
        given = {"solver": solver, **constants} | ({} if beta == BETA else {"beta": beta})
        is_unasked = list_regression is None and given == {"solver": "native"} and starts is STARTS
        self._set_starts(starts, list_regression, given, defaults)
        if is_unasked:
            self._drop_list_regression()
        if isinstance(objective, Objective) and self.lists:
            raise ValueError(
                "list regression would have no effect, since an Objective starts from its own best literals"
            )

    @property
    def objective(self) -> Objective | ObjectiveName:
        """What the search looks for: an `Objective`, or a string enum that equals "error" or "gain"."""
        return self._objective

    @objective.setter
    def objective(self, given: str | Objective) -> None:
        if not isinstance(given, str | Objective):
            raise ValueError(f"objective must be 'error' or 'gain', or an instance of clr.Objective, got {given!r:.80}")
        if isinstance(given, Objective) and isinstance(given.row_data, str):
            raise ValueError(f"the objective's row_data must be a tuple of names, such as ({given.row_data!r},)")
        self._objective = given if isinstance(given, Objective) else objective_of(given)

    def extra_repr(self) -> str:
        return f"k={self.k}, max_terms={self.max_terms}, objective={self.objective!r}"

    def _inputs(
        self, x: Tensor, y: Tensor, z: Tensor, weight: Tensor | None, row_data: RowData | None = None, **others: Any
    ) -> Inputs:
        """Return one chunk of rows, with its shapes checked against the columns.

        The row data become the last columns of `x`, and so follow their rows through samples, chunks and ranks.
        """
        inputs, names = Inputs.of(x, y, z, weight, columns=self.columns, **others), row_data_of(self.objective)
        if not isinstance(row_data, Mapping | None) or set(row_data or ()) != set(names):
            wanted = f"a dict with the keys {list(names)}" if names else "left out"
            found = f"the keys {list(row_data)}" if isinstance(row_data, Mapping) else type(row_data).__name__
            raise ValueError(f"for the objective {self.objective!r}, row_data must be {wanted}, got {found}")
        if not row_data:
            return replace(inputs, real=True)
        data = {f"row_data[{name!r}]": row_data[name] for name in names}
        batch = batch_of_rows({"x": x}, dict(data))
        for name, values in data.items():
            require(~values.isinf(), name, values, "finite, or NaN for a missing value", values.ndim - 1)
        parts = [x, *(values[..., None] for values in data.values())]
        return replace(
            inputs, x=torch.cat([each.detach().double().expand(*batch, -1, -1) for each in parts], -1), real=True
        )

    @property
    def _takes_offsets(self) -> bool:
        """Whether the source may centre the rows. A user's `Objective` must see them as they were given."""
        return not isinstance(self.objective, Objective)

    def _columns_of(self, layout: Layout) -> Columns:
        """Return the search's `columns` or, if those are None, Boolean ones for an `x` of this `layout`."""
        return self.columns or Columns.boolean(layout.attributes - len(row_data_of(self.objective)))

    def _admit(self, layout: Layout, mu: Tensor) -> None:
        """Raise a ValueError if `x` has too many columns, or if the fits would need too much memory."""
        require_columns(self._columns_of(layout))
        if (gigabytes := 8e-9 * 100 * layout.dim**2) > self.memory_limit:
            raise ValueError(
                f"the fits on d={layout.dim} predictors need about {gigabytes:.3g} GB, past "
                f"memory_limit={self.memory_limit:g}: drop some, or raise memory_limit"
            )

    def forward(self, source: Source, call: Call) -> Result:
        """Search the rows of `source`, and return each problem's fitted candidates in float64, best first."""
        assert call.equation is not None
        batch = batch_shape(data=source.layout.batch, mu=call.mu.shape)
        columns, start = self._columns_of(source.layout), call.start
        rows, searched = source.rows(self.max_search_rows, call.seed)
        rows = replace(rows.expand(batch), equation=call.equation, intercept=source.origin.intercept)
        asked = call.mu.detach().to(rows.mass.device).expand(batch)
        # With fewer rows than this, any equation would fit.
        least = (call.equation.unknowns(source.layout.dim) + 2) / (rows.mass > 0).sum(-1).double()
        mu, is_sample = asked.maximum(least).clamp(max=1), searched < source.count
        margin = coverage_margin(rows, mu) if is_sample else torch.zeros_like(mu)
        engine = self._engine(columns, call.equation, call.seed)
        earlier = None if start is None else earlier_terms(start, columns, self.k, self.max_terms, mu)

        with threads_for(mu.numel() * searched * (len(columns) + source.layout.dim)):
            parts = list(
                self._searched(engine, rows, (mu, margin), earlier, fits=self._fits_candidates and not is_sample)
            )
            found, *figures = map_tensors(lambda each: each.reshape(batch + each.shape[1:]), _joined(parts))
            terms, on_sample = ColumnTerms(found.terms, columns), False

            def covers(some: Rows) -> Tensor:
                return terms.union(some.x, found.chosen)

            if not self._fits_candidates:
                shares = share_of_all_rows(source, covers) if is_sample else rows.share(covers(rows))
                figures = [found.starts, torch.zeros_like(shares), None, shares]
            elif is_sample:
                *figures, on_sample = on_all_rows(source, rows, covers)
        coefficients, loss, limits, coverage = figures

        reached = found.valid & (coverage >= mu[..., None] * (1 - 2 * SHORTFALL))
        valid = reached.where(reached.any(-1, keepdim=True), found.valid)
        valid, order = pad(valid, (0, max(self.max_candidates - valid.shape[-1], 0))).sort(descending=True, stable=True)
        valid, order = valid[..., : self.max_candidates], order.where(valid, order[..., :1])[..., : self.max_candidates]
        coefficients, loss, limits, coverage = take((coefficients, loss, limits, coverage), order)
        starts, chosen = take((found.starts, found.chosen), order)
        listed = found.listed.converted(source.restored)
        was_listed = engine.list_regression is not None and listed.assigned.shape[-1] > 0
        flags: dict[Status, Tensor | bool] = {
            Status.NOT_CONVERGED: ~listed.converged,
            Status.TRACE_BOUND_MISSED: ~listed.bound_met,
            Status.EMPTY_LIST: ~listed.valid.any(-1) & was_listed,
            Status.COVERAGE_MISSED: ~reached.any(-1),
            Status.FITTED_ON_SAMPLE: on_sample,
            Status.MU_RAISED: mu > asked,
            Status.SCREENED: engine.is_wide(searched, source.layout.dim),
        }
        status = status_of(flags, order[..., 0])
        coefficients, starts = source.restored(coefficients), source.restored(starts)
        limits = source.restored_limits(limits)
        return Result(
            coefficients, loss, coverage, valid, status, starts, chosen, terms, listed, searched, limits=limits
        )

    def _engine(self, columns: Columns, equation: Equation, seed: int) -> RuleFinder:
        """Return the `RuleFinder` for one call, with this search's current settings."""

        def listing(losses: TermLosses, good_mass: Tensor) -> RegressionList:
            assert self.list_regression is not None
            with reported_by_caller():
                return self.list_regression(losses, good_mass, generator=torch.Generator().manual_seed(seed))

        sizes = (self.k, self.max_terms, max(self.max_candidates, 3))
        stages = ("term_fits" in self.starts, listing if self.lists else None)
        return RuleFinder(columns, equation, self.objective, self.policy, *sizes, *stages)

    def _searched(
        self,
        engine: RuleFinder,
        rows: Rows,
        shares: tuple[Tensor, Tensor],
        earlier: EarlierTerms | None,
        fits: bool,
    ) -> Iterator[tuple]:
        """Search the batch a group of problems at a time, and yield a tuple for each group.

        The tuple has the group's `CandidateTerms` and, with `fits`, their coefficients, losses, limits and coverages.
        `shares` holds μ and the margin for its sampling error, and `earlier` is a condition to start from.
        """
        batch, (count, width) = rows.mass.shape[:-1], rows.moments.shape[-2:]
        columns = min(len(engine.columns), self.policy.max_columns)
        each = count * (100 + columns + len(engine.columns) // 8 + width * min(width, 32) // 8) + 16 * width**2
        hidden = None if self.progress else True
        with tqdm(desc="searching", total=math.prod(batch) * STAGES, leave=False, delay=1, disable=hidden) as bar:
            for some, given in batch_groups(rows, each, (*shares, earlier)):
                blocks = None if some.labels is None else some.labels.unique(return_inverse=True)[1].double()
                detached = map_tensors(Tensor.detach, replace(some, equation=None, labels=blocks))
                with no_derivatives():
                    found = engine(detached, *given, partial(bar.update, len(some.mass)))
                found = map_tensors(torch.clone, found)
                _refuse_negative_costs(some, found.starts)
                if fits:
                    covered = ColumnTerms(found.terms, engine.columns).union(some.x, found.chosen)
                    yield found, *some.fit_with_limits(covered), some.share(covered)
                else:
                    yield (found,)


def _refuse_negative_costs(rows: Rows, coefficients: Tensor) -> None:
    """Raise a ValueError if a user's equation gives a negative cost, since the search takes roots and logarithms."""
    if rows.equation is None or type(rows.equation).costs in (Equation.costs, Generalised.costs):
        return
    if (least := float(rows.costs(coefficients).detach().min())) < -1e-9:
        raise ValueError(
            f"the search on real columns needs costs of at least 0, but {type(rows.equation).__name__}.costs gave "
            f"{least:.3g}: add a constant to them"
        )


def _joined(parts: list[tuple]) -> tuple:
    """Concatenate the groups' results, after padding their sets of categories and their lists to one length.

    The `parts` are the tuples that `ColumnSearch._searched` yields.
    """
    if len(parts) == 1:
        return parts[0]
    size = max(found.terms.operands.shape[-1] for found, *_ in parts)
    length = max(found.listed.valid.shape[-1] for found, *_ in parts)
    depth = max(len(found.listed.levels) for found, *_ in parts)

    def padded(found: CandidateTerms) -> CandidateTerms:
        listed, more = found.listed, length - found.listed.valid.shape[-1]
        finished: tuple[Level, ...] = map_tensors(torch.zeros_like, listed.levels[:1]) * (depth - len(listed.levels))
        listed = replace(listed, points=pad(listed.points, (0, 0, 0, more)), valid=pad(listed.valid, (0, more)))
        return replace(found, terms=found.terms.widened(size), listed=replace(listed, levels=listed.levels + finished))

    return map_tensors(lambda *tensors: torch.cat(tensors), *((padded(found), *rest) for found, *rest in parts))
