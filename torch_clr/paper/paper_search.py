"""`PaperSearch`, which runs the stages of `paper/` in order on Boolean `x`.

It deletes small terms (§1.1.2), runs Algorithm 4 on the loss matrices of the others, covers rows with the terms that
each listed equation fits (§3.2), and refits.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torch_clr.equations.quadratic import is_quadratic
from torch_clr.losses import TermLosses
from torch_clr.paper.agreement import explains
from torch_clr.paper.base_search import BETA, STARTS, Call, Search
from torch_clr.paper.covers import ROUNDING, Covering, GreedyCover, SoftCover, cheapest_first, packed
from torch_clr.paper.list_regression import RegressionList
from torch_clr.paper.refit import WORKING_ELEMENTS, Fits, Refit, fitted, together
from torch_clr.paper.results import Result
from torch_clr.paper.soft_regression import SoftRegression, check_size
from torch_clr.paper.term_inputs import TermInputs
from torch_clr.paper.warm_start import Earlier, earlier_conditions
from torch_clr.rows.inputs import Inputs
from torch_clr.rows.patterns import PatternSums, Rows, single_rows
from torch_clr.rows.refitting import Covers, coverage_margin, on_all_rows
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
        return PatternSums(self.sketch, call.seed, wanted=is_quadratic(call.equation))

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
            return self._search(source, call, soft)

    def _search(self, source: Source, call: Call, soft: Inputs | None) -> Result:
        """Run the stages in order: find starting equations, cover and refit from each, and rank the candidates."""
        batch = batch_shape(data=source.layout.batch, mu=call.mu.shape)
        terms = Terms.up_to(source.layout.attributes, self.k, device=source.layout.device, term_limit=self.term_limit)
        all_terms, mu = terms.with_always_true(), call.mu.to(source.layout.device).expand(batch)
        earlier = None if call.start is None else earlier_conditions(call.start, source, all_terms, batch)

        def prepared(rows: Rows) -> Rows:
            return replace(rows.expand(batch), equation=call.equation, intercept=source.origin.intercept)

        rows, searched = source.rows(self.max_search_rows, call.seed)
        rows, soft_rows = prepared(rows), None if soft is None else prepared(single_rows(source.moved(soft)))
        listed, usable, starts = self._starts(soft_rows or rows, terms, mu, torch.Generator().manual_seed(call.seed))
        allowed, status = pad(usable, (0, 1), value=True), listed.status * self.lists

        fits_covering = partial(self._fits, rows, all_terms, starts, allowed, earlier)
        if searched == source.count:
            fits = fits_covering(mu)
            if self.sketch is not None and rows.grouped:
                # The sketch's own estimate of each loss is biased low.
                fits = replace(fits, loss=on_all_rows(source, rows, _rows_of(all_terms, fits), fits.weights)[1])
        else:
            fits, on_sample = self._sampled_fits(source, rows, all_terms, mu, allowed, fits_covering)
            status = status + on_sample * Status.FITTED_ON_SAMPLE.value
        if (poor := status & Status.POOR_LIST.value).any():
            status = status - poor * _mends_the_list(rows, terms, usable, fits, mu)
        if self.sketch is not None and not rows.grouped:
            is_summable = is_quadratic(rows.equation)
            cause = "the rows have too many patterns" if is_summable else "this equation needs single rows"
            warn_if_outermost(f"sketch was not used: {cause}, so they were not summed by pattern")

        listed = replace(listed, points=source.restored(listed.points))
        listed = replace(listed, term_weights=source.restored(listed.term_weights))

        def result(fits: Fits, membership: Tensor | None = None) -> Result:
            fits, membership = _ranked(fits, membership, self.max_candidates)
            covered = all_terms.union(rows.x, fits.chosen) if membership is None else membership
            return Result(
                source.restored(fits.weights),
                fits.loss,
                fits.coverage,
                fits.valid,
                status + ~fits.reached[..., 0] * Status.COVERAGE_MISSED.value,
                source.restored(fits.start),
                fits.chosen,
                all_terms,
                listed,
                searched,
                membership,
                limits=source.restored_limits((rows if membership is None else soft_rows or rows).limits(covered)),
            )

        if soft_rows is None:
            return result(fits)
        return replace(result(*self._relaxed(soft_rows, all_terms, allowed, fits, mu)), _hard=result(fits))

    def _starts(
        self, rows: Rows, terms: Terms, mu: Tensor, generator: torch.Generator
    ) -> tuple[RegressionList, Tensor, tuple[Tensor, Tensor]]:
        """Screen the terms, run list regression, and choose the equations that the covers start from.

        Returns list regression's result laid out over all terms, the (..., m) mask of the terms that a condition may
        use, and a pair of the (..., S, d) starting coefficients and their (..., S) mask.
        """
        losses, good_mass = rows.losses(terms), mu * rows.mass.sum(-1)
        usable = usable_terms(rows, terms, losses.sizes, self.beta * good_mass)
        fits = rows.solve(losses)
        own_loss = losses.at(fits).detach()
        given = screened_terms(own_loss, usable, self.max_list_terms)
        offered = usable | ~usable.any(-1, keepdim=True)
        if not is_quadratic(rows.equation):
            fits, own_loss, refitted = equation_fits(rows, terms, given, fits, own_loss)
            offered = offered & refitted
        losses = TermLosses(losses.matrices, losses.sizes * usable)
        listed = (
            self._listed(losses, given, fits, good_mass, generator) if self.lists else RegressionList.left_out(fits)
        )
        empty = ~listed.valid.any(-1, keepdim=True)
        sources = [
            (listed.points, listed.valid & ("list" in self.starts), torch.zeros_like(listed.points[..., 0])),
            (listed.term_weights, listed.assigned & ("term_weights" in self.starts), own_loss),
            (fits, offered & (empty | ("term_fits" in self.starts)), own_loss),
        ]
        if self.polishing is not None:
            polished = self.polishing(losses, good_mass, listed.points, listed.valid)
            sources.append((polished.points, polished.valid, polished.loss))
        return listed, usable, starting_points(sources, max(_STARTS_TIMES_TERMS // len(terms), _LEAST_STARTS))

    def _listed(
        self, losses: TermLosses, given: Tensor, fits: Tensor, good_mass: Tensor, generator: torch.Generator
    ) -> RegressionList:
        """Return list regression's result on the terms at the indices `given`, laid out over all terms.

        `fits` (..., m, d) are the terms' own coefficients. They are the estimates of the other terms, and of any term
        that list regression left unsolved.
        """
        assert self.list_regression is not None
        some = take(losses, given)
        with reported_by_caller():
            listed = self.list_regression(some, good_mass, generator=generator)
        own, solved = take(fits, given), (some.sizes > 0) & listed.term_weights.isfinite().all(-1)
        estimates = listed.term_weights.where(solved[..., None], own)
        return replace(
            listed,
            term_weights=fits.scatter(-2, along(given, own).expand_as(own), estimates),
            assigned=torch.zeros_like(losses.sizes, dtype=torch.bool).scatter(-1, given, listed.assigned & solved),
        )

    def _fits(
        self,
        rows: Rows,
        terms: Terms,
        starts: tuple[Tensor, Tensor],
        allowed: Tensor,
        earlier: Earlier | None,
        mu: Tensor,
    ) -> Fits:
        """Return the fits of a cover and a refit from each of the `starts`, which are coefficients with their mask.

        The `earlier` conditions of a warm start add starts. With a `GreedyCover` they also compete as they are.
        """
        points, valid = starts
        if earlier is None:
            return self.refit(self.cover, rows, terms, points, mu, allowed, valid=valid, keep=self.max_candidates)
        chosen, real, coefficients = earlier
        refitted = rows.roughly().fit(terms.union(rows.x, chosen))[0].detach()
        coefficients = refitted if coefficients is None else coefficients
        starts = torch.cat([coefficients, refitted, points], -2), torch.cat([real, real, valid], -1)
        fits = self._fits(rows, terms, starts, allowed, None, mu)
        # A cover of the user's own may have rules that the earlier conditions break.
        if type(self.cover) is not GreedyCover:
            return fits
        real = real & ((chosen >= 0).sum(-1) <= (self.cover.max_terms or chosen.shape[-1]))
        covering, refits = Covering(chosen, fits.target[..., 0]), self._refits(rows, terms, fits)
        return together(rows, terms, fitted(rows, terms, covering, coefficients, real, refits)[0], fits)

    def _sampled_fits(
        self,
        source: Source,
        sample: Rows,
        terms: Terms,
        mu: Tensor,
        allowed: Tensor,
        covering: Callable[[Tensor], Fits],
    ) -> tuple[Fits, bool]:
        """Cover and refit on a `sample`, then complete and measure the fits on all rows of `source`.

        `covering(share)` gives the fits that cover that share of the sample. Returns the fits, and a flag that is True
        if their coefficients could be fitted only on the sample.
        """

        def asking(share: Tensor) -> Fits:
            fits = covering(share)
            return replace(fits, target=fits.target * (mu / share)[..., None])

        margin = coverage_margin(sample, mu)
        fits = asking(mu - margin)
        refits = self._refits(sample, terms, fits)
        if type(self.cover) is GreedyCover and self.cover.max_terms is None:
            fits = replace(fits, chosen=_topped_up(source, sample, terms, allowed, fits, margin))
        else:
            # Terms added here might break that cover's rules. So it also covers with rows to spare.
            fits = together(sample, terms, fits, asking((mu + margin).clamp(max=1)))
        coefficients, loss, _, coverage, on_sample = on_all_rows(
            source, sample, _rows_of(terms, fits), None if refits else fits.weights
        )
        return together(sample, terms, replace(fits, weights=coefficients, loss=loss, coverage=coverage)), on_sample

    def _refits(self, rows: Rows, terms: Terms, fits: Fits) -> bool:
        """Return whether the coefficients in `fits` are fitted on their conditions' rows, and not just kept starts.

        Only fitted coefficients may be fitted again on other rows.
        """
        if type(self.refit) is Refit:
            return self.refit.max_rounds > 0
        own = rows.fit(terms.union(rows.x, fits.chosen))[0]
        return torch.allclose(fits.weights, own, atol=0)

    def _relaxed(self, rows: Rows, terms: Terms, allowed: Tensor, fits: Fits, mu: Tensor) -> tuple[Fits, Tensor]:
        """Alternate the soft cover and a weighted fit, differentiably, from the hard `fits`.

        Returns the new fits and the rows' memberships.
        """
        assert self.soft_cover is not None
        coefficients = fits.weights
        for _ in range(_RELAXED_ROUNDS):
            membership = self.soft_cover(rows, terms, coefficients, mu, allowed)
            coefficients, loss = rows.fit(membership)
        return replace(fits, weights=coefficients, loss=loss, coverage=rows.share(membership)), membership


def _mends_the_list(rows: Rows, terms: Terms, usable: Tensor, fits: Fits, mu: Tensor) -> Tensor:
    """Return, for each problem, whether some valid equation in `fits` passes the test `agreement.explains`.

    If one does, the search has made up for a list from Algorithm 4 that failed the same test.
    """
    losses = rows.losses(terms)
    losses = TermLosses(losses.matrices, losses.sizes * usable)
    inputs = TermInputs(losses, good_mass=mu * rows.mass.sum(-1), starts=fits.weights)
    return (inputs.output(explains(inputs.losses(), inputs["good_mass"], inputs["starts"])) & fits.valid).any(-1)


def _rows_of(terms: Terms, fits: Fits) -> Covers:
    """Return a function from a chunk of rows to the (..., K, N) mask of the rows that each fit's condition covers."""
    return lambda rows: terms.union(rows.x, fits.chosen)


@torch.no_grad()
def _topped_up(source: Source, sample: Rows, terms: Terms, allowed: Tensor, fits: Fits, margin: Tensor) -> Tensor:
    """Return the (..., K, T) indices of each condition's terms, with more added until it reaches its target coverage.

    Further terms are chosen greedily on the `sample`, up to the target plus the share `margin`. One pass over all rows
    of `source` then shows how many of those terms each condition needs.
    """
    goal, covered = (fits.target[..., 0] + margin).clamp(max=1), terms.union(sample.x, fits.chosen)
    reserve = cheapest_first(sample, terms, sample.costs(fits.weights), goal, allowed, covered=covered)
    # The sample may lack rows that the coverage needs. The last term, which is always true, has them.
    reserve = pad(reserve, (0, 1), value=len(terms) - 1)

    def masses(rows: Rows) -> Tensor:
        covered, steps = terms.union(rows.x, fits.chosen), []
        for holds in terms.each(rows.x, reserve):
            steps.append(covered.double() @ rows.mass[..., None])
            covered |= holds
        return torch.cat([*steps, covered.double() @ rows.mass[..., None]], -1)

    before = source.total("measuring coverage", masses)
    before, total = before[..., :-1], before[..., -1]
    short = before < (total * fits.target * (1 - ROUNDING))[..., None]
    return packed(torch.cat([fits.chosen, reserve.where(short, -1)], -1))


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


def equation_fits(
    rows: Rows, terms: Terms, given: Tensor, fits: Tensor, own_loss: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Refit the terms at the indices `given` by a quick form of `rows.equation`, in place of least squares.

    `fits` (..., m, d) and `own_loss` (..., m) are the coefficients and the loss of each term on its own rows. Returns
    copies of both with the given terms replaced, and the (..., m) mask of those terms.
    """
    size = max(WORKING_ELEMENTS // rows.mass.numel(), 1)
    parts = [rows.roughly().fit(terms.union(rows.x > 0.5, some[..., None])) for some in given.split(size, -1)]
    coefficients, loss = (torch.cat(each, own_loss.ndim - 1) for each in zip(*parts, strict=True))
    return (
        fits.scatter(-2, along(given, coefficients).expand_as(coefficients), coefficients),
        own_loss.scatter(-1, given, loss.detach()),
        torch.zeros_like(own_loss, dtype=torch.bool).scatter(-1, given, True),
    )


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
