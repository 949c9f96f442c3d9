"""The search on Boolean `x`: the paper's stages, wired together."""

import math
import warnings
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torch_clr.data.inputs import Inputs
from torch_clr.data.rows import PatternSums, Rows, single_rows
from torch_clr.data.source import Layout, Source
from torch_clr.equations.protocol import Equation
from torch_clr.equations.quadratic import is_quadratic
from torch_clr.logic.terms import Terms
from torch_clr.losses import TermLosses
from torch_clr.results import Result, Start
from torch_clr.stages.agreement import explains
from torch_clr.stages.cover import Covering, GreedyCover
from torch_clr.stages.finishing import coverage_margin, finish_sampled, finish_sketched, topped_up
from torch_clr.stages.list_regression import RegressionList
from torch_clr.stages.refit import Fits, Refit, fitted, together
from torch_clr.stages.screening import own_fits, screened_terms, starting_points, usable_terms
from torch_clr.stages.sdp import check_size
from torch_clr.stages.soft_regression import SoftRegression
from torch_clr.support.checks import batch_shape
from torch_clr.support.notices import FitWarning, reported_by_caller
from torch_clr.support.records import along, take
from torch_clr.support.status import Status
from torch_clr.support.threads import threads_for
from torch_clr.warm_start import earlier_conditions

STARTS = ("list", "term_weights", "term_fits")
_STARTS_TIMES_TERMS = 2**16  # bounds the work of the covers
_LEAST_STARTS = 16
_RELAXED_ROUNDS = 2


@dataclass(frozen=True, eq=False)
class BooleanPath:
    """One call's stages and settings. Each field is the attribute of `ConditionalLinearRegression` of that name."""

    equation: Equation | None
    list_regression: nn.Module
    polishing: nn.Module | None
    cover: nn.Module
    refit: nn.Module
    soft_cover: nn.Module | None
    k: int
    beta: float
    starts: tuple[str, ...]
    max_candidates: int
    max_list_terms: int
    max_search_rows: int
    sketch: float | None
    term_limit: int
    memory_limit: float

    @property
    def lists(self) -> bool:
        """Whether a start needs list regression."""
        return set(self.starts) != {"term_fits"}

    def sums(self, seed: int) -> PatternSums:
        return PatternSums(self.sketch, seed, wanted=is_quadratic(self.equation))

    def admit(self, layout: Layout, mu: Tensor) -> None:
        """Raise if a problem of this layout is past a limit."""
        terms = Terms.count(layout.attributes, self.k, self.term_limit)
        problems = math.prod(batch_shape(data=layout.batch, mu=mu.shape))
        gigabytes = 8e-9 * problems * terms * (layout.dim + 1) ** 2
        if gigabytes > self.memory_limit:
            raise ValueError(
                f"the loss matrices of {terms:,} terms with d={layout.dim} need {gigabytes:.3g} GB for {problems:,} "
                f"problem(s), past memory_limit={self.memory_limit:g}: lower k, split the batch or raise memory_limit"
            )
        for stage in self.list_regression.modules() if self.lists else ():
            if isinstance(stage, SoftRegression):
                check_size(stage.solver, problems, min(terms, self.max_list_terms), layout.dim)

    def search(self, source: Source, mu: Tensor, seed: int, start: Start | None, soft: Inputs | None) -> Result:
        """The result in float64. `soft` holds the rows of the relaxed mode, which `source` has hardened."""
        layout = source.layout
        terms = Terms.count(layout.attributes, self.k, self.term_limit)
        numbers = source.count * (layout.attributes + layout.dim) + terms * layout.dim**3
        with threads_for(math.prod(batch_shape(data=layout.batch, mu=mu.shape)) * numbers):
            return self._search(source, mu, seed, start, soft)

    def _search(self, source: Source, mu: Tensor, seed: int, start: Start | None, soft: Inputs | None) -> Result:
        if soft is not None:
            soft.check_values()
        batch = batch_shape(data=source.layout.batch, mu=mu.shape)
        terms = Terms.up_to(source.layout.attributes, self.k, device=source.layout.device, term_limit=self.term_limit)
        all_terms, mu = terms.with_always_true(), mu.to(source.layout.device).expand(batch)
        earlier = None if start is None else earlier_conditions(start, source, all_terms, batch)

        def prepared(rows: Rows) -> Rows:
            return replace(rows.expand(batch), equation=self.equation, intercept=source.origin.intercept)

        rows, searched = source.rows(self.max_search_rows, seed)
        rows, soft_rows = prepared(rows), None if soft is None else prepared(single_rows(source.moved(soft)))
        listed, usable, starts = self._starts(soft_rows or rows, terms, mu, torch.Generator().manual_seed(seed))
        allowed = pad(usable, (0, 1), value=True)
        status = ~listed.converged * Status.NOT_CONVERGED.value + ~listed.bound_met * Status.TRACE_BOUND_MISSED.value
        status = status + (~listed.valid.any(-1) & self.lists) * Status.EMPTY_LIST.value

        if searched == source.count:
            fits = self._fits(rows, all_terms, starts, mu, allowed, earlier)
            if self.sketch is not None and rows.grouped:
                fits = finish_sketched(source, rows, all_terms, fits)
        else:
            fits, on_sample = self._sampled_fits(source, rows, all_terms, starts, mu, allowed, earlier)
            status = status + on_sample * Status.FITTED_ON_SAMPLE.value
        if (poor := listed.status & Status.POOR_LIST.value != 0).any():
            status = status + (poor & ~self._mended(rows, terms, usable, fits, mu)) * Status.POOR_LIST.value
        if self.sketch is not None and not rows.grouped:
            cause = (
                "the rows have too many patterns" if is_quadratic(self.equation) else "this equation needs single rows"
            )
            warnings.warn(f"sketch was not used: {cause}, so they were not summed by pattern", FitWarning, stacklevel=2)

        listed = replace(listed, points=source.restored(listed.points))
        listed = replace(listed, term_weights=source.restored(listed.term_weights))

        def result(fits: Fits, membership: Tensor | None = None) -> Result:
            fits, membership = _ranked(fits, membership, self.max_candidates)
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
            )

        if soft_rows is None:
            return result(fits)
        return replace(result(*self._relaxed(soft_rows, all_terms, allowed, fits, mu)), _hard=result(fits))

    def _starts(
        self, rows: Rows, terms: Terms, mu: Tensor, generator: torch.Generator
    ) -> tuple[RegressionList, Tensor, tuple[Tensor, Tensor]]:
        """List regression laid out over all terms, the mask of usable terms, and the starts with their mask."""
        losses, good_mass = rows.losses(terms), mu * rows.mass.sum(-1)
        usable = usable_terms(rows, terms, losses.sizes, self.beta * good_mass)
        fits = rows.solve(losses)
        own_loss = losses.at(fits).detach()
        given = screened_terms(own_loss, usable, self.max_list_terms)
        offered = usable | ~usable.any(-1, keepdim=True)
        if not is_quadratic(self.equation):
            fits, own_loss, refitted = own_fits(rows, terms, given, fits, own_loss)
            offered = offered & refitted
        if self.lists:
            listed = self._listed(TermLosses(losses.matrices, losses.sizes * usable), given, fits, good_mass, generator)
        else:
            listed = RegressionList.left_out(fits)
        empty = ~listed.valid.any(-1, keepdim=True)
        sources = [
            (listed.points, listed.valid & ("list" in self.starts), torch.zeros_like(listed.points[..., 0])),
            (listed.term_weights, listed.assigned & ("term_weights" in self.starts), own_loss),
            (fits, offered & (empty | ("term_fits" in self.starts)), own_loss),
        ]
        if self.polishing is not None:
            polished = self.polishing(
                TermLosses(losses.matrices, losses.sizes * usable), good_mass, listed.points, listed.valid
            )
            sources.append((polished.points, polished.valid, polished.loss))
        return listed, usable, starting_points(sources, max(_STARTS_TIMES_TERMS // len(terms), _LEAST_STARTS))

    def _listed(
        self, losses: TermLosses, given: Tensor, fits: Tensor, good_mass: Tensor, generator: torch.Generator
    ) -> RegressionList:
        """List regression on the terms `given`. The others, and any that it leaves unsolved, keep their own `fits`."""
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

    def _mended(self, rows: Rows, terms: Terms, usable: Tensor, fits: Fits, mu: Tensor) -> Tensor:
        """Whether some candidate's rule passes the test that the list failed."""
        losses = rows.losses(terms)
        flat, mass, batch = TermLosses(losses.matrices, losses.sizes * usable).flattened(mu * rows.mass.sum(-1))
        passes = explains(flat, mass, fits.weights.reshape(len(mass), *fits.weights.shape[-2:]))
        return (passes.view(*batch, -1) & fits.valid).any(-1)

    def _fits(
        self,
        rows: Rows,
        terms: Terms,
        starts: tuple[Tensor, Tensor],
        mu: Tensor,
        allowed: Tensor,
        earlier: tuple[Tensor, Tensor, Tensor | None] | None,
    ) -> Fits:
        points, valid = starts
        if earlier is None:
            return self.refit(self.cover, rows, terms, points, mu, allowed, valid=valid, keep=self.max_candidates)
        chosen, real, weights = earlier
        refitted = rows.roughly().fit(terms.union(rows.x, chosen))[0].detach()
        weights = refitted if weights is None else weights
        starts = torch.cat([weights, refitted, points], -2), torch.cat([real, real, valid], -1)
        fits = self._fits(rows, terms, starts, mu, allowed, None)
        # A cover of the user's own may have rules that the earlier conditions break.
        if type(self.cover) is not GreedyCover:
            return fits
        real = real & ((chosen >= 0).sum(-1) <= (self.cover.max_terms or chosen.shape[-1]))
        kept = fitted(
            rows, terms, Covering(chosen, fits.target[..., 0]), weights, real, self._refits(rows, terms, fits)
        )
        return together(rows, terms, kept[0], fits)

    def _sampled_fits(
        self,
        source: Source,
        sample: Rows,
        terms: Terms,
        starts: tuple[Tensor, Tensor],
        mu: Tensor,
        allowed: Tensor,
        earlier: tuple[Tensor, Tensor, Tensor | None] | None,
    ) -> tuple[Fits, bool]:
        def asking(share: Tensor) -> Fits:
            fits = self._fits(sample, terms, starts, share, allowed, earlier)
            return replace(fits, target=fits.target * (mu / share)[..., None])

        margin = coverage_margin(sample, mu)
        fits = asking(mu - margin)
        refits = self._refits(sample, terms, fits)
        if type(self.cover) is GreedyCover and self.cover.max_terms is None:
            fits = replace(fits, chosen=topped_up(source, sample, terms, allowed, fits, margin))
        else:
            # Terms added here might break that cover's rules. So it also covers with rows to spare.
            fits = together(sample, terms, fits, asking((mu + margin).clamp(max=1)))
        return finish_sampled(source, sample, terms, fits, refits)

    def _refits(self, rows: Rows, terms: Terms, fits: Fits) -> bool:
        """Whether the refit stage gives each condition the equation's own fit, which may then be made on other rows."""
        if type(self.refit) is Refit:
            return self.refit.max_rounds > 0
        own = rows.fit(terms.union(rows.x, fits.chosen))[0]
        return torch.allclose(fits.weights, own, atol=0)

    def _relaxed(self, rows: Rows, terms: Terms, allowed: Tensor, fits: Fits, mu: Tensor) -> tuple[Fits, Tensor]:
        """From the hard fits, alternate the soft cover and a weighted fit, all on the tape."""
        assert self.soft_cover is not None
        weights = fits.weights
        for _ in range(_RELAXED_ROUNDS):
            membership = self.soft_cover(rows, terms, weights, mu, allowed)
            weights, loss = rows.fit(membership)
        return replace(fits, weights=weights, loss=loss, coverage=rows.share(membership)), membership


def _ranked(fits: Fits, membership: Tensor | None, length: int) -> tuple[Fits, Tensor | None]:
    """The best `length` fits, padded with the first. Fits that miss the coverage are kept only if all do."""
    order = fits.ranking()[..., :length]
    valid = take(fits.valid & (fits.reached | ~(fits.reached & fits.valid).any(-1, keepdim=True)), order)
    valid = pad(valid, (0, length - order.shape[-1]))
    fits, membership = take((fits, membership), pad(order, (0, length - order.shape[-1])).where(valid, order[..., :1]))
    return replace(fits, valid=valid), membership
