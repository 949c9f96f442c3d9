"""The stages, wired together."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torch_clr.assembly import assemble, warn_about
from torch_clr.data.collectives import Ranks
from torch_clr.data.inputs import Inputs
from torch_clr.data.rows import PatternSums, Rows, single_rows
from torch_clr.data.source import Layout, Source
from torch_clr.logic.terms import TERM_LIMIT, Terms
from torch_clr.losses import TermLosses
from torch_clr.results import Result
from torch_clr.solvers import Solver
from torch_clr.stages.cover import GreedyCover
from torch_clr.stages.finishing import coverage_margin, finish_sampled, finish_sketched
from torch_clr.stages.list_regression import ListRegression, RegressionList
from torch_clr.stages.refit import Fits, Refit
from torch_clr.stages.screening import screened_terms, starting_points, usable_terms
from torch_clr.stages.sdp import check_size
from torch_clr.stages.soft_cover import SoftCover
from torch_clr.stages.soft_regression import SoftRegression
from torch_clr.support.checks import batch_shape, require_count, require_positive, require_seed, require_share
from torch_clr.support.records import along, take

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Chunks = Iterable[Sequence[Tensor]]
STARTS = ("list", "term_weights", "term_fits")
_STARTS_TIMES_TERMS = 2**16  # bounds the work of the covers
_LEAST_STARTS = 16
_RELAXED_ROUNDS = 2


class ConditionalLinearRegression(nn.Module):
    """Find k-DNF conditions that hold on a share μ of the rows, each with a linear rule that fits well there.

    Parameters
    ----------
    mu : float or Tensor
        The share of the rows' weight to cover. A tensor's dimensions are batch dimensions.
    k : int
        The most literals in a term.
    solver : "native", "cvxpylayers" or a Solver
    seed : int
        Makes each call a pure function of its inputs.
    list_regression, cover, refit : nn.Module, optional
        Stand-ins for `ListRegression(solver)`, `GreedyCover()` and `Refit()`.
    temperature : float, optional
        Turns on the relaxed mode, with `soft_cover = SoftCover(temperature)`. Then `x` may be soft, in [0, 1].
    beta : float
        β. Terms with less than βμN of the weight are deleted.
    starts : sequence of "list", "term_weights", "term_fits"
        Where covers start: Algorithm 4's list, its assigned ŵ, each term's own least squares.
    max_candidates : int
        K, the length of the list.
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

    Examples
    --------
    >>> from torch_clr.datasets import planted
    >>> data = planted(rows=2000, attributes=4, dim=2, n_terms=2)
    >>> best = ConditionalLinearRegression(mu=0.5)(data.x, data.y, data.z).best
    >>> best.condition == data.condition, best.coverage.item()
    (True, 0.5)
    """

    def __init__(
        self,
        mu: float | Tensor,
        k: int = 2,
        solver: str | Solver = "native",
        seed: int = 0,
        *,
        list_regression: nn.Module | None = None,
        cover: nn.Module | None = None,
        refit: nn.Module | None = None,
        temperature: float | None = None,
        beta: float = 0.025,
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
        super().__init__()
        counts = {
            "max_candidates": max_candidates,
            "max_list_terms": max_list_terms,
            "max_search_rows": max_search_rows,
        }
        for name, count in {"k": k, "term_limit": term_limit, **counts}.items():
            require_count(name, count)
        for name, share in {"mu": mu, "beta": beta, "sketch": 1 if sketch is None else sketch}.items():
            require_share(name, share)
        require_seed("seed", seed)
        require_positive("memory_limit", memory_limit)
        if not starts or not set(starts) <= set(STARTS):
            raise ValueError(f"starts must be some of {STARTS}, got {starts!r}")
        if list_regression is None:
            list_regression = ListRegression(solver, beta=beta, progress=progress, **constants)
        elif constants or solver != "native":
            raise ValueError(
                f"with list_regression=, give it the solver and the constants: got {solver!r}, {constants}"
            )
        self.list_regression = list_regression
        self.cover = GreedyCover() if cover is None else cover
        self.refit = Refit() if refit is None else refit
        self.soft_cover = None if temperature is None else SoftCover(temperature)
        # `mu` is no buffer: `.half()` must not round it.
        self.mu, self.k, self.seed, self.beta, self.starts = mu, k, int(seed), beta, tuple(starts)
        self.max_candidates, self.max_list_terms, self.max_search_rows = max_candidates, max_list_terms, max_search_rows
        self.sketch, self.term_limit, self.memory_limit, self.progress = sketch, term_limit, memory_limit, progress

    def forward(
        self,
        x: Tensor,
        y: Tensor,
        z: Tensor,
        sample_weight: Tensor | None = None,
        *,
        mu: float | Tensor | None = None,
        generator: torch.Generator | None = None,
        process_group: "ProcessGroup | None" = None,
    ) -> Result:
        """Solve one problem, or a batch: leading dimensions broadcast.

        Parameters
        ----------
        x : (..., N, n) bool
        y : (..., N, d)
            No intercept is added: append a column of ones for one.
        z, sample_weight : (..., N)
        mu : float or (...), optional
            In place of the module's.
        generator : torch.Generator, optional
            Fresh draws, in place of the seed's.
        process_group : ProcessGroup, optional
            Each rank passes its own rows, and all return the result for the rows together.
        """
        ranks = Ranks(process_group)
        if self.soft_cover is None:
            return self._run(lambda: [Inputs.of(x, y, z, sample_weight)], mu, generator, ranks)
        if process_group is not None:
            raise ValueError("the relaxed mode needs all rows in one process: drop temperature or process_group")
        soft = Inputs.of(x, y, z, sample_weight, soft=True)
        return self._run(lambda: [replace(soft, x=soft.x > 0.5)], mu, generator, ranks, soft=soft)

    def stream(
        self,
        chunks: Chunks | Callable[[], Chunks],
        *,
        mu: float | Tensor | None = None,
        generator: torch.Generator | None = None,
        process_group: "ProcessGroup | None" = None,
    ) -> Result:
        """As `forward`, in at most four passes and in memory that doesn't grow with the rows.

        `chunks` yields `(x, y, z)` or `(x, y, z, sample_weight)` and can be read again: a `DataLoader`, a list, or a
        function that returns an iterator.
        """

        def read() -> Iterator[Inputs]:
            if self.soft_cover is not None:
                raise ValueError("the relaxed mode needs all rows in memory: drop temperature, or call the module")
            if isinstance(chunks, Iterator):
                raise ValueError("chunks is an iterator, which can be read only once: pass a function that returns it")
            for chunk in chunks() if callable(chunks) else chunks:
                if not isinstance(chunk, Sequence) or len(chunk) not in (3, 4):
                    raise ValueError(f"chunks must yield (x, y, z) or (x, y, z, sample_weight), got {chunk!r:.80}")
                yield Inputs.of(*chunk)

        return self._run(read, mu, generator, Ranks(process_group), streaming=True)

    def extra_repr(self) -> str:
        return f"mu={self.mu}, k={self.k}, seed={self.seed}"

    def _run(
        self,
        read: Callable[[], Iterable[Inputs]],
        mu: float | Tensor | None,
        generator: torch.Generator | None,
        ranks: Ranks,
        *,
        soft: Inputs | None = None,
        streaming: bool = False,
    ) -> Result:
        share = _agreed_share(self.mu if mu is None else mu, ranks)
        seed = self.seed
        if generator is not None:
            seed = ranks.gather(lambda: int(torch.randint(2**62, (), generator=generator, device=generator.device)))[0]
        sums = PatternSums(self.sketch, seed)
        source = Source(read, lambda layout: self._admit(layout, share), ranks, sums, self.progress and streaming)
        if soft is not None:
            soft.check_values()
        rows, searched = source.rows(self.max_search_rows, seed)
        batch = batch_shape(data=source.layout.batch, mu=share.shape)
        rows, share = rows.expand(batch), share.to(rows.mass.device).expand(batch)
        soft_rows = None if soft is None else single_rows(soft).expand(batch)

        terms = Terms.up_to(source.layout.attributes, self.k, device=rows.mass.device, term_limit=self.term_limit)
        listed, usable, starts, valid = self._list(soft_rows or rows, terms, share, torch.Generator().manual_seed(seed))
        terms, allowed = terms.with_always_true(), nn.functional.pad(usable, (0, 1), value=True)
        sampled = searched < source.count
        margin = coverage_margin(rows, share, capped=getattr(self.cover, "max_terms", None) is not None)
        asked = share - margin if sampled else share
        fits = self.refit(self.cover, rows, terms, starts, asked, allowed, valid=valid, keep=self.max_candidates)
        if sampled:
            fits = finish_sampled(source, rows, terms, allowed, fits, share, margin)
        elif self.sketch is not None and rows.grouped:
            fits = finish_sketched(source, rows, terms, fits)

        shared = (terms, listed, self.max_candidates, searched, source.layout.dtype)
        result = assemble(fits, *shared)
        if soft_rows is not None:
            relaxed, membership = self._relax(soft_rows, terms, allowed, fits, share)
            result = replace(assemble(relaxed, *shared, membership), _hard=result)
        warn_about(result.status, sketch_unused=self.sketch is not None and not rows.grouped)
        return result

    def _admit(self, layout: Layout, mu: Tensor) -> None:
        terms = Terms.count(layout.attributes, self.k, self.term_limit)
        problems = math.prod(batch_shape(data=layout.batch, mu=mu.shape))
        gigabytes = 8e-9 * problems * terms * (layout.dim + 1) ** 2
        if gigabytes > self.memory_limit:
            raise ValueError(
                f"the loss matrices of {terms:,} terms with d={layout.dim} need {gigabytes:.3g} GB for {problems:,} "
                f"problem(s), past memory_limit={self.memory_limit:g}: lower k, split the batch or raise memory_limit"
            )
        for stage in self.list_regression.modules():
            if isinstance(stage, SoftRegression):
                check_size(stage.solver, problems, min(terms, self.max_list_terms), layout.dim)

    def _list(
        self, rows: Rows, terms: Terms, mu: Tensor, generator: torch.Generator
    ) -> tuple[RegressionList, Tensor, Tensor, Tensor]:
        """List regression laid out over all terms, the mask of usable terms, and the starts with their mask."""
        losses, good_mass = rows.losses(terms), mu * rows.mass.sum(-1)
        usable = usable_terms(rows, terms, losses.sizes, self.beta * good_mass)
        fits = losses.least_squares()
        own_loss = losses.at(fits).detach()
        given = screened_terms(own_loss, usable, self.max_list_terms)
        listed = self.list_regression(
            take(TermLosses(losses.matrices, losses.sizes * usable), given), good_mass, generator=generator
        )
        own, solved = take(fits, given), take(usable, given) & listed.term_weights.isfinite().all(-1)
        estimates = listed.term_weights.where(solved[..., None], own)
        listed = replace(
            listed,
            term_weights=fits.scatter(-2, along(given, own).expand_as(own), estimates),
            assigned=torch.zeros_like(usable).scatter(-1, given, listed.assigned & solved),
        )
        empty = ~listed.valid.any(-1, keepdim=True)
        sources = [
            (listed.points, listed.valid & ("list" in self.starts), torch.zeros_like(listed.points[..., 0])),
            (listed.term_weights, listed.assigned & ("term_weights" in self.starts), own_loss),
            (fits, (usable | ~usable.any(-1, keepdim=True)) & (empty | ("term_fits" in self.starts)), own_loss),
        ]
        return listed, usable, *starting_points(sources, max(_STARTS_TIMES_TERMS // len(terms), _LEAST_STARTS))

    def _relax(self, rows: Rows, terms: Terms, allowed: Tensor, fits: Fits, mu: Tensor) -> tuple[Fits, Tensor]:
        """From the hard fits, alternate the soft cover and weighted least squares, all on the tape."""
        assert self.soft_cover is not None
        weights = fits.weights
        for _ in range(_RELAXED_ROUNDS):
            membership = self.soft_cover(rows, terms, weights, mu, allowed)
            losses = rows.losses_on(membership)
            weights = losses.least_squares()
        loss, coverage = losses.at(weights).clamp(min=0), rows.share(membership)
        return replace(fits, weights=weights, loss=loss, coverage=coverage), membership


def _agreed_share(mu: float | Tensor, ranks: Ranks) -> Tensor:
    """`mu` in float64, once every rank has checked it."""

    def checked() -> Any:
        require_share("mu", mu)
        return mu.tolist() if isinstance(mu, Tensor) else mu

    first, *others = ranks.gather(checked)
    if any(other != first for other in others):
        raise ValueError(f"mu must be the same on every rank, got {[first, *others]}")
    if not isinstance(mu, Tensor):
        return torch.tensor(float(mu), dtype=torch.float64, device="cpu")
    # In float32, 0.3 is a little over 0.3, and a condition on exactly that share would fall short of it.
    inexact = mu.is_floating_point() and mu.dtype != torch.float64
    return (mu.double() * (1 - torch.finfo(mu.dtype).eps / 2)).where(mu < 1, 1) if inexact else mu.double()
