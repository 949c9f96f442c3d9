"""Algorithm 4 of the paper: list regression.

`ListRegression._run_levels` is the algorithm. The paper does not number its lines, so the steps are numbered here, and
the comments in that method repeat the numbers.

1. Run Algorithm 1 on all terms, about the origin and with the radius r. This gives each term i an estimate ŵ_i.
2. Then, at each level ℓ = 1, 2, … at which r ≥ r_final/2:
   a. Draw H padded decompositions of the assigned ŵ_i, with the padding τ = 2r (Algorithm 3, `decomposition.py`).
   b. Run Algorithm 1 on each cluster T, about its mean and with the radius ρ (`soft_regression.py`). So decomposition h
      proposes w̄_i(h) for term i.
   c. Let ŵ_i be a proposal that is within r/3 of at least half of the H proposals. If there is none, term i becomes
      unassigned (`decomposition.vote`).
   d. Halve r.
3. List a maximal set of the ŵ_i that are more than 4 r_final apart, and have terms of weight (1 − β)μN within 2 r_final
   (`decomposition.final_list`). These are the paper's u_1, …, u_s.

| paper       | here             | paper | here                  |
|-------------|------------------|-------|-----------------------|
| ŵ_i         | `estimates`      | μN    | `good_mass`           |
| w̄_i(h)      | `proposals`      | μ′    | `share`               |
| u_j         | `points`         | ρ     | `ball`                |
| r           | `radius`         | ρ/τ   | `ratio`               |
| r_final     | `final_radius`   | λρ/r  | `penalty`             |
| H           | `decompositions` | S     | `spectral_bound`      |

The paper copies a row for each term that holds on it. Here N′ = Σ|t_j| and μ′ = μN/N′ stand in for those copies.

Three things go beyond the paper. `forward` whitens the coordinates, `_constants` estimates r, r_final and S from the
data, and `_retry` runs the algorithm again with other values of S if `agreement.explains` finds the list poor.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from tqdm import tqdm

from torch_clr.losses import TermLosses
from torch_clr.paper.agreement import explains
from torch_clr.paper.decomposition import Clusters, PaddedDecomposition, final_list, vote
from torch_clr.paper.polishing import trimmed_loss
from torch_clr.paper.soft_regression import SoftRegression, SoftRegressionResult, most_problems
from torch_clr.paper.term_inputs import TermInputs
from torch_clr.paper.whitening import Frame, spread_of
from torch_clr.solvers import Solver
from torch_clr.stored.pickles import public, stored_part
from torch_clr.support.checks import require_count, require_positive, require_share
from torch_clr.support.notices import reported_by_caller
from torch_clr.support.status import Status, warn_of_flags
from torch_clr.support.tensors import block_size, constant, map_tensors, take
from torch_clr.support.transforming import refuse_vmap, uncompiled

# Clusters are solved in groups of about this many entries in their loss matrices, or as many as the solver admits.
_GROUP_ENTRIES = 2**19
_RETRIES = (2.0, 1.4, 0.6, 0.25)
_ADVICE = {
    Status.NOT_CONVERGED: "a solve of list regression did not converge: pass a solver with a larger max_steps",
    Status.TRACE_BOUND_MISSED: "Algorithm 1 stopped above its bound on the trace: raise trace_factor",
    Status.EMPTY_LIST: "list regression returned an empty list, since no group of terms as heavy as good_mass agrees "
    "on one rule. Lower good_mass or raise final_radius; for terms with few rows, use Polishing",
    Status.POOR_LIST: "no point of the list explains terms as heavy as good_mass to within their noise. "
    "Lower good_mass, or pass the list to Polishing",
}


@stored_part
@dataclass(frozen=True, eq=False)
class Level:
    """Counts from one level of Algorithm 4. Each has the batch's shape, and is 0 for a problem that had finished.

    Attributes
    ----------
    radius
        The radius r at this level.
    clusters
        The distinct clusters that Algorithm 1 ran on.
    solves
        The SDPs that this took, counting each round of reweighting.
    assigned
        The terms that came out with an estimate.
    """

    radius: Tensor
    clusters: Tensor
    solves: Tensor
    assigned: Tensor


@stored_part
@dataclass(frozen=True, eq=False)
class RegressionList:
    """The list of candidate equations that Algorithm 4 returns, with its estimate for each term.

    Attributes
    ----------
    points : (..., L, d)
        The listed coefficients, where the (..., L) mask `valid` holds. They are ordered by their loss on the terms
        that each fits best, up to a total weight of μN.
    term_weights : (..., m, d)
        Each term's estimated coefficients ŵ. A term outside the (..., m) mask `assigned` keeps its last estimate.
    final_radius : (...)
        r_final. Radii are in whitened units, unless one of the constants was given.
    converged, bound_met : (...) bool
        Whether every solve converged, and whether every run of Algorithm 1 met its bound on the trace.
    levels : tuple of Level
        The first is the run on all terms. `clusters` and `solves` count the retries too.
    explains : (...) bool
        Whether some point fits terms of mass μN to within their noise. None if the list was not judged.
    """

    points: Tensor
    valid: Tensor
    term_weights: Tensor
    assigned: Tensor
    final_radius: Tensor
    converged: Tensor
    bound_met: Tensor
    levels: tuple[Level, ...]
    explains: Tensor | None = None

    @property
    def status(self) -> Tensor:
        """The (...) int64 `Status` flags of each problem, 0 if all went well."""
        listed = self.valid.any(-1)
        return (
            ~self.converged * Status.NOT_CONVERGED.value
            + ~self.bound_met * Status.TRACE_BOUND_MISSED.value
            + ~listed * Status.EMPTY_LIST.value
            + (listed & ~(listed if self.explains is None else self.explains)) * Status.POOR_LIST.value
        )

    def converted(self, convert: Callable[[Tensor], Tensor]) -> "RegressionList":
        """Return the list in other coordinates, to which `convert` takes (..., S, d) coefficients."""
        return replace(self, points=convert(self.points), term_weights=convert(self.term_weights))

    @classmethod
    def left_out(cls, fits: Tensor) -> "RegressionList":
        """Return the empty list of a search that skips Algorithm 4. The terms keep their own (..., m, d) `fits`."""
        none, zero = fits.new_zeros(fits.shape[:-1], dtype=torch.bool), fits.new_zeros(fits.shape[:-2])
        return cls(fits[..., :0, :], none[..., :0], fits, none, zero, zero == 0, zero == 0, ())


@dataclass(frozen=True, eq=False)
class _Constants:
    """The constants of Algorithm 4 for each of B problems, each of shape (B,).

    Attributes
    ----------
    good_mass
        μN, the weight that a condition must cover.
    share
        μ′, which is `good_mass` over the sum of the terms' sizes, and at most 1.
    radius, final_radius
        The radius r of the first level, and r_final, which sets the level at which the halving of r stops.
    ratio
        ρ/τ, the radius of a cluster's ball over the padding of the decomposition.
    penalty
        λρ/r, for the trace penalty λ. It is the same at every level, because the spectral bound shrinks with r.
    """

    good_mass: Tensor
    share: Tensor
    radius: Tensor
    final_radius: Tensor
    ratio: Tensor
    penalty: Tensor


@public("torch_clr")
class ListRegression(nn.Module):
    """Find a short list of linear equations, one near that of any large group of terms that agree (Algorithm 4).

    Constants left at None come from the data, in whitened coordinates, so the columns' units don't matter. Once
    `radius`, `final_radius` or `spectral_bound` is given, all three are in the user's units, about the origin 0.

    Parameters
    ----------
    solver : "native", "cvxpylayers" or a Solver
    radius, final_radius : float, optional
        r and r_final. By default r is the distance to the farthest of the terms' own fits, and r_final is their typical
        standard error, kept between 3r / 2^`max_levels` and r.
    spectral_bound : float or Tensor, optional
        S at the first level. It shrinks with the radius. An `nn.Parameter` here can be learned.
    good_terms : int
        t, the number of terms that the condition is taken to have.
    beta : float
        β. Clusters and balls lighter than (1 - β)μN are skipped.
    trace_factor : float
        Algorithm 1 reweights while tr Y is above `trace_factor` · ρ²/μ′.
    decompositions : int or "proof"
        Padded decompositions at each level. "proof" draws 112 log(ℓ(ℓ + 1)/δ).
    ratio : float or "proof", optional
        ρ/τ in Algorithm 3: by default log(2/μ′), and 8 log(1/μ′) for "proof". Never below 2.
    delta : float
        δ, for `decompositions="proof"`.
    max_levels : int
        Without a `final_radius`, the radius is halved at most this often.
    retries : sequence of float, or None
        Where the list is empty or explains no terms of mass μN, it is made again, as one batch, with these multiples
        of the estimated S. The list with the least loss is returned. A given `spectral_bound` is never changed.
        With None, the list is not even judged.
    soft_regression, decomposition : nn.Module, optional
        Stand-ins for Algorithms 1 and 3. A `soft_regression` brings its own solver.
    seed : int
        Seeds the decompositions when the call has no `generator`.
    progress : bool
        Show a bar if standard error is a terminal.
    """

    def __init__(
        self,
        solver: str | Solver = "native",
        *,
        radius: float | None = None,
        final_radius: float | None = None,
        spectral_bound: float | Tensor | None = None,
        good_terms: int = 4,
        beta: float = 0.025,
        trace_factor: float = 6.0,
        decompositions: int | Literal["proof"] = 10,
        ratio: float | Literal["proof"] | None = None,
        delta: float = 0.1,
        max_levels: int = 5,
        retries: Sequence[float] | None = _RETRIES,
        soft_regression: nn.Module | None = None,
        decomposition: nn.Module | None = None,
        seed: int = 0,
        progress: bool = False,
    ) -> None:
        super().__init__()
        bound = spectral_bound.item() if isinstance(spectral_bound, Tensor) else spectral_bound
        numbers = {"radius": radius, "final_radius": final_radius, "spectral_bound": bound}
        for name, value in {**numbers, "trace_factor": trace_factor, "ratio": ratio}.items():
            if value is not None and (name, value) != ("ratio", "proof"):
                require_positive(name, value)
        if not isinstance(retries, Sequence | None):
            raise ValueError(f"retries must be a sequence of multiples, or () for none, got {retries!r}")
        for multiple in retries or ():
            require_positive("each of retries", multiple)
        require_count("good_terms", good_terms)
        require_count("max_levels", max_levels)
        require_count("decompositions", 1 if decompositions == "proof" else decompositions)
        require_share("beta", beta)
        require_share("delta", delta)
        self.radius, self.final_radius, self.spectral_bound = radius, final_radius, spectral_bound
        self.good_terms, self.beta, self.trace_factor = good_terms, beta, trace_factor
        self.decompositions, self.ratio, self.delta, self.max_levels = decompositions, ratio, delta, max_levels
        self.soft_regression = SoftRegression(solver) if soft_regression is None else soft_regression
        self.decomposition = PaddedDecomposition() if decomposition is None else decomposition
        self.retries, self.seed, self.progress = None if retries is None else tuple(retries), seed, progress

    @uncompiled
    def forward(
        self, losses: TermLosses, good_mass: Tensor | float, *, generator: torch.Generator | None = None
    ) -> RegressionList:
        """Run Algorithm 4 on the terms of `losses`. `good_mass` is μN, the weight that a condition must cover.

        Returns
        -------
        RegressionList
            The listed `points`, the mask of the `valid` ones, and a `status` for each problem.

        Raises
        ------
        ValueError
            If a shape or a value is invalid, or a batch of programs is past the solver's limits.
        """
        refuse_vmap("ListRegression", losses.matrices, losses.sizes, good_mass, self.spectral_bound)
        inputs = TermInputs(losses, good_mass=good_mass)
        flat, given = inputs.losses(), (self.radius, self.final_radius, self.spectral_bound)
        frame = Frame.whitened(flat) if all(value is None for value in given) else Frame.identity(flat)
        flat = frame.enter(flat)
        constants = self._constants(flat, inputs["good_mass"])
        generator = generator or torch.Generator().manual_seed(self.seed)
        replayed = generator.clone_state()
        with reported_by_caller():
            found = self._run_levels(flat, constants, generator)
            if self.spectral_bound is None and self.retries:
                found = self._retry(found, flat, constants, replayed)
        found = inputs.output(found.converted(frame.leave))
        warn_of_flags(found.status, _ADVICE)
        return found

    def _constants(self, losses: TermLosses, good_mass: Tensor) -> _Constants:
        """Return the constants that the user gave, and estimates from the data for the others."""
        radius, standard_error, covariance = spread_of(losses)
        duplicated = losses.sizes.sum(-1).maximum(good_mass)
        share, one = good_mass / duplicated, torch.ones_like(radius)
        radius = radius if self.radius is None else self.radius * one
        bound = self.spectral_bound
        per_radius = _spectral_bound_per_radius(losses, covariance, good_mass) if bound is None else bound / radius
        final_radius = standard_error.minimum(radius).maximum(3 * radius / 2**self.max_levels)
        final_radius = final_radius if self.final_radius is None else self.final_radius * one
        ratio = -8 * share.log() if isinstance(self.ratio, str) else (self.ratio or (2 / share).log()) * one
        penalty = (8 * share).sqrt() * duplicated * self.good_terms * per_radius
        return _Constants(good_mass, share, radius, final_radius.detach(), ratio.clamp(min=2), penalty)

    def _run_levels(self, losses: TermLosses, constants: _Constants, generator: torch.Generator) -> RegressionList:
        """Run steps 1 to 3 of Algorithm 4 on a batch with one dimension. The module's docstring has the steps."""
        radius, least_mass = constants.radius, (1 - self.beta) * constants.good_mass.detach()

        # Step 1.
        first = self._soft_regression(losses, constants, radius, radius)
        estimates, assigned = first.weights, (losses.sizes > 0) & first.weights.isfinite().all(-1)
        converged, bound_met = first.converged, first.bound_met
        levels = [Level(radius.detach(), torch.ones_like(first.solves), first.solves, assigned.sum(-1))]

        # Step 2. Each problem of the batch has its own number of levels.
        halvings = (2 * radius.detach() / constants.final_radius).log2().floor().long() + 1
        numbers, hidden = range(1, int(halvings.max()) + 1), None if self.progress else True
        for level in tqdm(numbers, "list regression", unit="level", leave=False, disable=hidden):
            is_active = level <= halvings
            # Step 2a. Equal clusters are solved only once, and those too light to hold the condition not at all.
            present, count = assigned & is_active[:, None], self._decomposition_count(level)
            padding, ratio = 2 * radius, constants.ratio
            labels = self.decomposition(estimates, padding, ratio, count, present=present, generator=generator)
            clusters = Clusters(labels, losses.sizes, least_mass)
            solves, agreed = torch.zeros_like(halvings), torch.zeros_like(assigned)
            if len(clusters):
                # Step 2b.
                proposals, solves, failed, missed = self._solve_clusters(losses, constants, clusters, estimates, radius)
                # Step 2c.
                chosen, agreed = vote(proposals, (clusters.of_term >= 0).mT, radius / 3)
                estimates = chosen.where(agreed[..., None], estimates)
                converged, bound_met = converged & (failed == 0), bound_met & (missed == 0)
            assigned = agreed.where(is_active[:, None], assigned)
            counts = clusters.problem.bincount(minlength=len(is_active))
            levels.append(Level(radius.detach() * is_active, counts, solves, agreed.sum(-1)))
            # Step 2d.
            radius = radius / 2

        # Step 3. The greedy choice takes the points with the least trimmed loss first.
        costs = trimmed_loss(*map_tensors(Tensor.detach, (losses, constants.good_mass, estimates)))
        places, valid = final_list(estimates, costs, losses.sizes * assigned, constants.final_radius, least_mass)
        points = take(estimates, places)
        good = None if self.retries is None else (explains(losses, constants.good_mass, points) & valid).any(-1)
        return RegressionList(
            points, valid, estimates, assigned, constants.final_radius, converged, bound_met, tuple(levels), good
        )

    def _retry(
        self, first: RegressionList, losses: TermLosses, constants: _Constants, generator: torch.Generator
    ) -> RegressionList:
        """Return each problem's best list, after further runs where the `first` list is empty or poor.

        The runs multiply the trace penalty by each of `retries`. The best list is one without a status flag, and then
        the one with the least trimmed loss. A problem whose first run did not converge is not run again.
        """
        failed = first.status & (Status.EMPTY_LIST | Status.POOR_LIST).value != 0
        (items,) = (failed & first.converged).nonzero(as_tuple=True)
        if not len(items):
            return first
        # Every failed problem runs at every multiple, in one batch. `problem` says which one each run belongs to.
        problem = items.repeat(len(retries := self.retries or ()))
        part, own = take((losses, constants), problem)
        multiples = constant(retries, own.penalty).repeat_interleave(len(items))
        runs = _joined(first, self._run_levels(part, replace(own, penalty=own.penalty * multiples), generator))
        problem = torch.cat([torch.arange(len(failed), device=failed.device), problem])
        loss = trimmed_loss(*take((losses, constants.good_mass), problem), runs.points[:, :1])[:, 0].detach()
        # Rank the runs, those without a flag first and then by loss, and take each problem's best.
        order = loss.where(runs.valid[:, 0], torch.inf).argsort(stable=True)
        order = order[(runs.status[order] != 0).argsort(stable=True)]
        turn = torch.zeros_like(failed, dtype=order.dtype).scatter_reduce(
            0, problem, order.argsort(), "amin", include_self=False
        )
        best = take(runs, order[turn])

        def total(counts: Tensor) -> Tensor:
            return torch.zeros_like(turn).index_add(0, problem, counts)

        levels = zip(best.levels, runs.levels, strict=True)
        counted = (replace(one, clusters=total(every.clusters), solves=total(every.solves)) for one, every in levels)
        return replace(best, levels=tuple(counted))

    def _solve_clusters(
        self, losses: TermLosses, constants: _Constants, clusters: Clusters, estimates: Tensor, radius: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Run Algorithm 1 on every cluster, about the mean of its terms' estimates (step 2b).

        Returns the (B, m, H, d) coefficients that each of the H decompositions proposes for each term, and three (B,)
        counts: of solves, of runs that did not converge, and of runs that ended above the bound on the trace.
        """
        found = estimates.new_zeros(len(clusters), *estimates.shape[1:])
        tallies = clusters.problem.new_zeros(3, len(estimates))
        for group, terms in clusters.groups(lambda width: self._group_size(width, estimates)):
            problem = clusters.problem[group]
            index = (problem[:, None], terms)
            sizes = losses.sizes[index] * clusters.members[group[:, None], terms]
            center = (sizes[..., None] * estimates[index]).sum(-2) / sizes.sum(-1, keepdim=True)
            own, own_radius = take((constants, radius), problem)
            part, ball = TermLosses(losses.matrices[index], sizes), 2 * own_radius * own.ratio
            run = self._soft_regression(part, own, own_radius, ball, center, estimates[index].detach())
            found[group[:, None], terms] = run.weights
            tallies.index_add_(1, problem, torch.stack([run.solves, ~run.converged, ~run.bound_met]))
        return clusters.unpack(found), tallies[0], tallies[1], tallies[2]

    def _group_size(self, terms: int, estimates: Tensor) -> int:
        """Return how many clusters, each with this number of `terms`, to solve in one batch."""
        dim = estimates.shape[-1]
        count = max(block_size(_GROUP_ENTRIES, estimates.device) // (terms * (dim + 1) ** 2), 1)
        for stage in self.soft_regression.modules():
            if isinstance(stage, SoftRegression):
                count = most_problems(stage.solver, count, terms, dim)
        return count

    def _soft_regression(
        self,
        losses: TermLosses,
        constants: _Constants,
        radius: Tensor,
        ball: Tensor,
        center: Tensor | None = None,
        warm_start: Tensor | None = None,
    ) -> SoftRegressionResult:
        """Run Algorithm 1 about `center`, with the trace penalty and the bound on the trace that this level needs.

        `radius` is the level's radius r. `ball` is the radius ρ of the ball about `center` that is searched.
        """
        return self.soft_regression(
            losses,
            constants.penalty * radius / ball,
            trace_bound=(self.trace_factor * ball.square() / constants.share).detach(),
            good_mass=constants.good_mass,
            center=center,
            warm_start=warm_start,
        )

    def _decomposition_count(self, level: int) -> int:
        """Return H, the number of padded decompositions at this level."""
        if isinstance(self.decompositions, str):
            return math.ceil(112 * math.log(level * (level + 1) / self.delta))
        return self.decompositions


def _spectral_bound_per_radius(losses: TermLosses, covariance: Tensor, good_mass: Tensor) -> Tensor:
    """Return the (B,) default ratio S/r of the paper's spectral bound S to its radius r.

    `covariance` is s, the typical difference between a term's second moments and the pooled ones, from `spread_of`. S
    is the norm of a matrix with a row for each of the n terms that make up the weight `good_mass`, over √n. With
    independent rows of length rs that is rs(1/√d + 1/√n). The result is a quarter of this, because Lemma 1.4 bounds
    every term's size by `good_mass`, which at the default of four good terms overstates the trace penalty fourfold.
    """
    sizes = losses.sizes
    squares = sizes.square().sum(-1)
    count = (good_mass * sizes.sum(-1) / squares.where(squares > 0, 1)).clamp(min=1)
    return covariance * ((losses.matrices.shape[-1] - 1) ** -0.5 + count.rsqrt()) / 4


def _joined(first: RegressionList, second: RegressionList) -> RegressionList:
    """Concatenate two batches of lists, padded to one length. The second has no more levels than the first."""
    length = max(first.valid.shape[1], second.valid.shape[1])
    finished = map_tensors(torch.zeros_like, second.levels[0])
    second = replace(second, levels=second.levels + (finished,) * (len(first.levels) - len(second.levels)))

    def padded(one: RegressionList) -> RegressionList:
        more = length - one.valid.shape[1]
        points = torch.cat([one.points, one.points[:, :1].expand(-1, more, -1)], 1)
        return replace(one, points=points, valid=pad(one.valid, (0, more)))

    return map_tensors(lambda *parts: torch.cat(parts), padded(first), padded(second))
