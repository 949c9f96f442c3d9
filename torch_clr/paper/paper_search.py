"""`PaperSearch`, which runs the stages of `paper/` in order on Boolean `x`.

It deletes small terms (§1.1.2), runs Algorithm 4 on the loss matrices of the others, covers rows with the terms that
each listed equation fits (§3.2), and refits.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torch_clr.equations.quadratic import is_least_squares
from torch_clr.losses import TermLosses
from torch_clr.paper.agreement import explains
from torch_clr.paper.base_search import BETA, STARTS, Call, Search
from torch_clr.paper.covers import ROUNDING, Covering, GreedyCover, SoftCover, cheapest_first, packed
from torch_clr.paper.list_regression import RegressionList
from torch_clr.paper.refit import WORKING_ELEMENTS, Fits, Refit, fitted, together
from torch_clr.paper.results import Result
from torch_clr.paper.soft_regression import SoftRegression, check_size
from torch_clr.paper.term_inputs import TermInputs
from torch_clr.paper.warm_start import earlier_conditions
from torch_clr.rows.inputs import Inputs
from torch_clr.rows.patterns import PatternSums, Rows, single_rows
from torch_clr.rows.refitting import coverage_margin, on_all_rows
from torch_clr.rows.source import Layout, Source
from torch_clr.rules.terms import TERM_LIMIT, Terms
from torch_clr.solvers import Solver
from torch_clr.stored.pickles import public
from torch_clr.support.checks import batch_shape, require_count, require_share
from torch_clr.support.notices import reported_by_caller, warn_if_outermost
from torch_clr.support.status import Status
from torch_clr.support.tensors import along, first_occurrences, take, true_first
from torch_clr.support.threads import threads_for

_STARTS_TIMES_TERMS = 2**16  # bounds the work of the covers
_LEAST_STARTS = 16
_RELAXED_ROUNDS = 2


@public("torch_clr")
class PaperSearch(Search):
    """The paper's search on Boolean `x`: list regression on all terms, then a cover and a refit from each start.

    Parameters
    ----------
    k : int
        The most literals in a term.
    solver : "native", "cvxpylayers" or a Solver
        The back end of list regression.
    max_terms : int, optional
        The most terms in a condition. By default there is no limit.
    list_regression, cover, refit : nn.Module, optional
        Stand-ins for `ListRegression(solver)`, `GreedyCover()` and `Refit()`. `list_regression=False` leaves list
        regression out.
    polishing : nn.Module, optional
        Such as `Polishing()`. It refits the list and the terms' own fits, and its results are further starts.
    temperature : float, optional
        Turns on the relaxed mode, with `soft_cover = SoftCover(temperature)`. Then `x` may be soft, in [0, 1].
    beta : float
        β. Terms with less than βμN of the weight are deleted.
    starts : sequence of "list", "term_weights", "term_fits"
        Where covers start: Algorithm 4's list, its assigned ŵ, each term's own fit. Without the first two, list
        regression is left out.
    max_candidates : int
        K, the length of the result's list.
    max_list_terms : int
        With more terms, list regression gets a screened subset. The cover still sees them all.
    max_search_rows : int
        Where the patterns of `x` are too many to keep, the search sees a sample of this many rows.
    sketch : float, optional
        Build the loss matrices from a Hadamard sketch with this share of the rows. It pays only for very wide `y`.
    term_limit, memory_limit : int, float
        A problem with more terms, or more GB of loss matrices, is refused.
    progress : bool
        Show bars if standard error is a terminal.
    **constants
        The paper's constants, passed to `ListRegression`: `radius`, `final_radius`, `spectral_bound` and others.

    Raises
    ------
    ValueError
        If a setting is out of its range, or would have no effect.
    TypeError
        If a keyword is neither a setting nor one of the constants.

    Notes
    -----
    With least squares, `Ridge` or `Sparse`, the rows are first summed by their pattern of `x`, and the rest of the work
    doesn't depend on N. If the patterns are too many, the cover asks a sample for μ less four standard errors, and then
    adds the fewest terms that reach μ on all rows.

    With a `GreedyCover`, the conditions of a call's `start` join the list, so the answer is at least as good as they
    are after a refit.

    The relaxed mode finds ordinary candidates on `x > 0.5`, which `Result.harden` returns. From each, it alternates a
    weighted fit with `SoftCover`, so that gradients reach `x` and any `LearnableThresholds` that made it. It needs all
    rows in one process.
    """

    _stored_settings = (*Search._stored_settings, "soft_cover")

    def __init__(
        self,
        k: int = 2,
        solver: str | Solver = "native",
        *,
        max_terms: int | None = None,
        list_regression: nn.Module | bool | None = None,
        polishing: nn.Module | None = None,
        cover: nn.Module | None = None,
        refit: nn.Module | None = None,
        temperature: float | None = None,
        beta: float = BETA,
        starts: Sequence[str] = STARTS,
        max_candidates: int = 20,
        max_list_terms: int = 256,
        max_search_rows: int = 2**15,
        sketch: float | None = None,
        term_limit: int = TERM_LIMIT,
        memory_limit: float = 2.0,
        progress: bool = True,
        **constants: Any,
    ) -> None:
        super().__init__(k, max_candidates, max_search_rows, memory_limit, progress)
        require_count("max_list_terms", max_list_terms)
        require_count("term_limit", term_limit)
        require_share("beta", beta)
        require_share("sketch", 1 if sketch is None else sketch)
        if cover is not None and max_terms is not None:
            raise ValueError("with cover=, give it max_terms")
        self._set_starts(starts, list_regression, {"solver": solver, **constants}, {"beta": beta, "progress": progress})
        self.polishing = polishing
        self.cover = GreedyCover(max_terms) if cover is None else cover
        self.refit = Refit() if refit is None else refit
        self.soft_cover = None if temperature is None else SoftCover(temperature)
        self.max_terms, self.beta, self.sketch = max_terms, beta, sketch
        self.max_list_terms, self.term_limit = max_list_terms, term_limit

    def extra_repr(self) -> str:
        return f"k={self.k}"

    def _inputs(self, x: Tensor, y: Tensor, z: Tensor, weight: Tensor | None, **others: Any) -> Inputs:
        if others.get("blocks") is not None:
            raise ValueError("blocks guide only the search on real columns: give the module columns=, or drop them")
        if others.pop("row_data", None) is not None:
            raise ValueError("row_data is for a clr.Objective: give the module objective=, or drop it")
        return Inputs.of(x, y, z, weight, soft=self.soft_cover is not None, **others)

    def _sums(self, call: Call) -> PatternSums:
        return PatternSums(self.sketch, call.seed, wanted=is_least_squares(call.equation))

    def _admit(self, layout: Layout, mu: Tensor) -> None:
        terms = Terms.count(layout.attributes, self.k, self.term_limit)
        problems = math.prod(batch_shape(data=layout.batch, mu=mu.shape))
        gigabytes = 8e-9 * problems * terms * (layout.dim + 1) ** 2
        if gigabytes > self.memory_limit:
            raise ValueError(
                f"the loss matrices of {terms:,} terms with d={layout.dim} need {gigabytes:.3g} GB for {problems:,} "
                f"problem(s), past memory_limit={self.memory_limit:g}: lower k, split the batch or raise memory_limit"
            )
        for stage in self.list_regression.modules() if self.list_regression is not None and self.lists else ():
            if isinstance(stage, SoftRegression):
                check_size(stage.solver, problems, min(terms, self.max_list_terms), layout.dim)

    def forward(self, source: Source, call: Call, soft: Inputs | None = None) -> Result:
        """Run the search on the rows of `source`, and return its `Result` in float64.

        In the relaxed mode, `soft` holds the rows with `x` in [0, 1], and `source` holds them with `x` made Boolean.
        """
        layout = source.layout
        terms = Terms.count(layout.attributes, self.k, self.term_limit)
        numbers = source.count * (layout.attributes + layout.dim) + terms * layout.dim**3
        with threads_for(math.prod(batch_shape(data=layout.batch, mu=call.mu.shape)) * numbers):
            return _PaperRun(self, source, call, soft).result()


class _PaperRun:
    """One call of a `PaperSearch`. The constructor screens the terms and finds starting equations. `result` goes on.

    Attributes
    ----------
    rows, soft_rows : Rows, Rows or None
        The rows that are searched, which stand for `searched` of the source's, and in the relaxed mode their soft form.
    terms, all_terms : Terms
        The m terms, and those followed by the one that is always true.
    usable, allowed : (..., m), (..., m + 1) bool
        Those of `terms` and of `all_terms` that a condition may use.
    listed : RegressionList
        The result of list regression, laid out over all m terms.
    starts, is_start : (..., S, d), (..., S) bool
        The coefficients from which covers start, and a mask that is false for padding.
    """

    def __init__(self, search: PaperSearch, source: Source, call: Call, soft: Inputs | None) -> None:
        self.search, self.source, layout = search, source, source.layout
        batch = batch_shape(data=layout.batch, mu=call.mu.shape)
        self.terms = Terms.up_to(layout.attributes, search.k, device=layout.device, term_limit=search.term_limit)
        self.all_terms, self.mu = self.terms.with_always_true(), call.mu.to(layout.device).expand(batch)
        self.earlier = None if call.start is None else earlier_conditions(call.start, source, self.all_terms, batch)

        def prepared(rows: Rows) -> Rows:
            return replace(rows.expand(batch), equation=call.equation, intercept=source.origin.intercept)

        rows, self.searched = source.rows(search.max_search_rows, call.seed)
        self.rows, self.soft_rows = prepared(rows), None if soft is None else prepared(single_rows(source.moved(soft)))
        self._find_starts(self.soft_rows or self.rows, torch.Generator().manual_seed(call.seed))

    def result(self) -> Result:
        """Cover and refit from each start, and return the ranked candidates."""
        search, source, rows, on_sample = self.search, self.source, self.rows, False
        if self.searched < source.count:
            fits, on_sample = self._sampled_fits()
        else:
            fits = self._fits(self.mu)
            if search.sketch is not None and rows.grouped:
                # The sketch's own estimate of each loss is biased low.
                fits = replace(fits, loss=on_all_rows(source, rows, partial(self._covered, fits), fits.weights)[1])
        if search.sketch is not None and not rows.grouped:
            is_summable = is_least_squares(rows.equation)
            cause = "the rows have too many patterns" if is_summable else "this equation needs single rows"
            warn_if_outermost(f"sketch was not used: {cause}, so they were not summed by pattern")
        status = self.listed.status * search.lists + on_sample * Status.FITTED_ON_SAMPLE.value
        if (poor := status & Status.POOR_LIST.value).any():
            status = status - poor * self._mends_the_list(fits)
        hard = self._result_of(fits, status)
        if self.soft_rows is None or search.soft_cover is None:
            return hard
        # The relaxed mode alternates the soft cover and a weighted fit, differentiably.
        for _ in range(_RELAXED_ROUNDS):
            membership = search.soft_cover(self.soft_rows, self.all_terms, fits.weights, self.mu, self.allowed)
            coefficients, loss = self.soft_rows.fit(membership)
            fits = replace(fits, weights=coefficients, loss=loss, coverage=self.soft_rows.share(membership))
        return replace(self._result_of(fits, status, membership), _hard=hard)

    def _find_starts(self, rows: Rows, generator: torch.Generator) -> None:
        """Screen the terms, run list regression, and choose the equations that the covers start from."""
        search, losses, good_mass = self.search, rows.losses(self.terms), self.mu * rows.mass.sum(-1)
        self.usable = usable = usable_terms(rows, self.terms, losses.sizes, search.beta * good_mass)
        self.allowed, fits = pad(usable, (0, 1), value=True), rows.solve(losses)
        own_loss, offered = losses.at(fits).detach(), usable | ~usable.any(-1, keepdim=True)
        given = screened_terms(own_loss, usable, search.max_list_terms)

        def with_given(of_all: Tensor, of_given: Tensor) -> Tensor:
            """Return the values of all terms, with those of the `given` terms replaced."""
            return of_all.scatter(given.ndim - 1, along(given, of_given).expand_as(of_given), of_given)

        if not is_least_squares(rows.equation):
            # Such a fit reads every row, so only the given terms get one, and only those are starts.
            groups = given[..., None].split(max(WORKING_ELEMENTS // rows.mass.numel(), 1), -2)
            parts = [rows.roughly().fit(self.terms.union(rows.x > 0.5, some)) for some in groups]
            coefficients, loss = (torch.cat(each, given.ndim - 1) for each in zip(*parts, strict=True))
            fits, own_loss = with_given(fits, coefficients), with_given(own_loss, loss.detach())
            offered = with_given(torch.zeros_like(offered), take(offered, given))
        losses = TermLosses(losses.matrices, losses.sizes * usable)
        if search.list_regression is None or not search.lists:
            listed = RegressionList.left_out(fits)
        else:
            with reported_by_caller():
                found = search.list_regression(some_losses := take(losses, given), good_mass, generator=generator)
            # A term that list regression left unsolved keeps its own fit, as those do that it was not given.
            solved = (some_losses.sizes > 0) & found.term_weights.isfinite().all(-1)
            estimates = with_given(fits, found.term_weights.where(solved[..., None], take(fits, given)))
            assigned = with_given(torch.zeros_like(usable), found.assigned & solved)
            listed = replace(found, term_weights=estimates, assigned=assigned)
        sources = [
            (listed.points, listed.valid & ("list" in search.starts), torch.zeros_like(listed.points[..., 0])),
            (listed.term_weights, listed.assigned & ("term_weights" in search.starts), own_loss),
            (fits, offered & (~listed.valid.any(-1, keepdim=True) | ("term_fits" in search.starts)), own_loss),
        ]
        if search.polishing is not None:
            polished = search.polishing(losses, good_mass, listed.points, listed.valid)
            sources.append((polished.points, polished.valid, polished.loss))
        count = max(_STARTS_TIMES_TERMS // len(self.terms), _LEAST_STARTS)
        self.listed, (self.starts, self.is_start) = listed, starting_points(sources, count)

    def _fits(self, share: Tensor) -> Fits:
        """Return the fits of a cover of this `share` of the rows and a refit, from each start.

        The earlier conditions of a warm start add starts. With a `GreedyCover` they also compete as they are.
        """
        search, rows, terms, starts, valid = self.search, self.rows, self.all_terms, self.starts, self.is_start
        if self.earlier is not None:
            chosen, real, given = self.earlier
            refitted = rows.roughly().fit(terms.union(rows.x, chosen))[0].detach()
            coefficients = refitted if given is None else given
            starts, valid = torch.cat([coefficients, refitted, starts], -2), torch.cat([real, real, valid], -1)
        cover, keep = search.cover, search.max_candidates
        fits = search.refit(cover, rows, terms, starts, share, self.allowed, valid=valid, keep=keep)
        # A cover of the user's own may have rules that the earlier conditions break.
        if self.earlier is None or type(cover) is not GreedyCover:
            return fits
        real = real & ((chosen >= 0).sum(-1) <= (cover.max_terms or chosen.shape[-1]))
        earlier = fitted(rows, terms, Covering(chosen, fits.target[..., 0]), coefficients, real, self._refits(fits))[0]
        return together(rows, terms, earlier, fits)

    def _sampled_fits(self) -> tuple[Fits, bool]:
        """Cover and refit on the sample, then complete and measure the fits on all rows of the source.

        Returns the fits, and a flag that is True if their coefficients could be fitted only on the sample.
        """

        def asking(share: Tensor) -> Fits:
            fits = self._fits(share)
            return replace(fits, target=fits.target * (self.mu / share)[..., None])

        sample, cover, margin = self.rows, self.search.cover, coverage_margin(self.rows, self.mu)
        refits = self._refits(fits := asking(self.mu - margin))
        if type(cover) is GreedyCover and cover.max_terms is None:
            fits = replace(fits, chosen=self._topped_up(fits, margin))
        else:
            # Terms added here might break that cover's rules. So it also covers with rows to spare.
            fits = together(sample, self.all_terms, fits, asking((self.mu + margin).clamp(max=1)))
        covers, kept = partial(self._covered, fits), None if refits else fits.weights
        coefficients, loss, _, coverage, on_sample = on_all_rows(self.source, sample, covers, kept)
        fits = replace(fits, weights=coefficients, loss=loss, coverage=coverage)
        return together(sample, self.all_terms, fits), on_sample

    @torch.no_grad()
    def _topped_up(self, fits: Fits, margin: Tensor) -> Tensor:
        """Return the (..., K, T) indices of each condition's terms, with more added until it has its target coverage.

        Further terms are chosen greedily on the sample, up to the target plus the share `margin`. One pass over all
        rows then shows how many of those terms each condition needs.
        """
        sample, terms, goal = self.rows, self.all_terms, (fits.target[..., 0] + margin).clamp(max=1)
        costs, covered = sample.costs(fits.weights), self._covered(fits, sample)
        # The sample may lack rows that the coverage needs. The last term, which is always true, has them.
        reserve = cheapest_first(sample, terms, costs, goal, self.allowed, covered=covered)
        reserve = pad(reserve, (0, 1), value=len(terms) - 1)

        def masses(rows: Rows) -> Tensor:
            covered, steps = self._covered(fits, rows), []
            for holds in terms.each(rows.x, reserve):
                steps.append(covered.double() @ rows.mass[..., None])
                covered |= holds
            return torch.cat([*steps, covered.double() @ rows.mass[..., None]], -1)

        before = self.source.total("measuring coverage", masses)
        short = before[..., :-1] < (before[..., -1] * fits.target * (1 - ROUNDING))[..., None]
        return packed(torch.cat([fits.chosen, reserve.where(short, -1)], -1))

    def _covered(self, fits: Fits, rows: Rows) -> Tensor:
        """Return the (..., K, N) mask of the `rows` that each fit's condition covers."""
        return self.all_terms.union(rows.x, fits.chosen)

    def _refits(self, fits: Fits) -> bool:
        """Return whether the coefficients in `fits` are fitted on their conditions' rows, and not just kept starts.

        Only fitted coefficients may be fitted again on other rows.
        """
        if type(refit := self.search.refit) is Refit:
            return refit.max_rounds > 0
        return torch.allclose(fits.weights, self.rows.fit(self._covered(fits, self.rows))[0], atol=0)

    def _mends_the_list(self, fits: Fits) -> Tensor:
        """Return, for each problem, whether some valid equation in `fits` passes the test `agreement.explains`.

        If one does, the search has made up for a list from Algorithm 4 that failed the same test.
        """
        losses, good_mass = self.rows.losses(self.terms), self.mu * self.rows.mass.sum(-1)
        inputs = TermInputs(replace(losses, sizes=losses.sizes * self.usable), good_mass=good_mass, starts=fits.weights)
        return (inputs.output(explains(inputs.losses(), inputs["good_mass"], inputs["starts"])) & fits.valid).any(-1)

    def _result_of(self, fits: Fits, status: Tensor, membership: Tensor | None = None) -> Result:
        """Return the best of the `fits` for the user's uncentred rows, with the relaxed mode's `membership`."""
        restored = self.source.restored
        fits, membership = _ranked(fits, membership, self.search.max_candidates)
        if self.soft_rows is None or membership is None:
            limits = self.rows.limits(self._covered(fits, self.rows))
        else:
            limits = self.soft_rows.limits(membership)
        return Result(
            restored(fits.weights),
            fits.loss,
            fits.coverage,
            fits.valid,
            status + ~fits.reached[..., 0] * Status.COVERAGE_MISSED.value,
            restored(fits.start),
            fits.chosen,
            self.all_terms,
            self.listed.converted(restored),
            self.searched,
            membership,
            limits=self.source.restored_limits(limits),
        )


def _ranked(fits: Fits, membership: Tensor | None, length: int) -> tuple[Fits, Tensor | None]:
    """Return the best `length` fits, and the rows' soft `membership` of each in the same order, or None without it.

    Fits below the target coverage are kept only if no fit reaches it. A shorter list is padded with copies of the best
    fit, which are marked as not valid.
    """
    order = fits.ranking()[..., :length]
    valid = take(fits.valid & (fits.reached | ~(fits.reached & fits.valid).any(-1, keepdim=True)), order)
    valid = pad(valid, (0, length - order.shape[-1]))
    fits, membership = take((fits, membership), pad(order, (0, length - order.shape[-1])).where(valid, order[..., :1]))
    return replace(fits, valid=valid), membership


@torch.no_grad()
def usable_terms(rows: Rows, terms: Terms, sizes: Tensor, least_size: Tensor) -> Tensor:
    """Return the (..., m) mask of the terms whose `sizes` are positive and at least `least_size`.

    A size is the total weight of a term's rows. If `x` is Boolean, only the first of several terms with the same rows
    is kept.
    """
    large = (sizes > 0) & (sizes >= least_size[..., None])
    if rows.x.dtype != torch.bool:
        return large
    return first_occurrences(terms.sums(rows.x, rows.keys()[..., None, :])[..., 0, :], large)


@torch.no_grad()
def screened_terms(own_loss: Tensor, usable: Tensor, count: int) -> Tensor:
    """Return the sorted indices of the terms that list regression is given: all, or `count` if there are more.

    Half are the `usable` terms with the least `own_loss`, the loss of a term's own fit. The others are spread evenly
    over the rest of that ranking, since the terms of a good condition need not be among the least noisy.
    """
    ranked = _order_by(own_loss, usable)
    if ranked.shape[-1] <= count:
        return ranked.sort(-1).values
    places, half = torch.arange(count, device=ranked.device), count // 2
    rest = usable.sum(-1, keepdim=True).clamp(min=count) - half
    places = places.where(places < half, half + (places - half) * rest // (count - half))
    return ranked.gather(-1, places).sort(-1).values


def starting_points(sources: list[tuple[Tensor, Tensor, Tensor]], count: int) -> tuple[Tensor, Tensor]:
    """Choose at most `count` starting equations: the best of each source, then the second best of each, and so on.

    Each source is (..., S, d) coefficients, their (..., S) mask, and a (..., S) cost, of which the lowest is best.
    Returns the chosen coefficients, in the order in which the sources hold them, and a mask that is false for padding.
    """
    points = torch.cat([points for points, _, _ in sources], -2)
    valid = torch.cat([mask for _, mask, _ in sources], -1)
    turn = torch.cat([_order_by(cost, mask).argsort(-1) for _, mask, cost in sources], -1)
    valid = valid & (_order_by(turn.double(), valid).argsort(-1) < count)
    return take((points, valid), true_first(valid))


def _order_by(cost: Tensor, among: Tensor) -> Tensor:
    """Return the indices that sort `cost` in rising order, with the entries outside the mask `among` last."""
    return cost.detach().where(among, torch.inf).argsort(dim=-1, stable=True)
