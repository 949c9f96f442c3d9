"""Algorithm 3, padded decomposition, and the steps of Algorithm 4 that work on clusters of points.

Those steps are the distinct clusters (2a), the vote among decompositions (2c), and the list (3), as numbered in
`list_regression.py`.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from torch_clr.stored.pickles import public
from torch_clr.support.checks import require, require_count
from torch_clr.support.tensors import fingerprint_keys, summed_by, true_first
from torch_clr.support.transforming import drawn


@public("torch_clr")
class PaddedDecomposition(nn.Module):
    """Cut a set of points into random balls, so that a group of close points is seldom split (Algorithm 3).

    Parameters
    ----------
    seed : int
        Seeds the partitions when the call has no `generator`. All problems of a batch share the random numbers.

    Examples
    --------
    >>> points = torch.tensor([[0.0], [0.1], [50.0]])
    >>> labels = PaddedDecomposition()(points, padding=1.0, ratio=4.0)[0]
    >>> bool(labels[0] == labels[1]), bool(labels[0] == labels[2])
    (True, False)
    """

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self.seed = seed

    @torch.no_grad()
    def forward(
        self,
        points: Tensor,
        padding: Tensor | float,
        ratio: Tensor | float,
        count: int = 1,
        *,
        present: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Draw `count` random partitions of the points into clusters.

        Parameters
        ----------
        points : (..., m, d)
        padding, ratio : float or (...)
            τ and ρ. A partition's balls have radius kτ, with k uniform between 2 and ρ.
        present : (..., m) bool, optional
            The points to partition.

        Returns
        -------
        (..., count, m) int64
            For each point, the index of the centre of its ball, or -1 if it is not present.

        Raises
        ------
        ValueError
            If `points` has no rows and columns, `count` is below 1, `padding` is negative or `ratio` is below 2.
        """
        require_count("count", count)
        if points.ndim < 2:
            raise ValueError(f"points must have shape (..., m, d), got {tuple(points.shape)}")
        m, device = points.shape[-2], points.device
        padding, ratio = (torch.as_tensor(value, dtype=torch.float64, device=device) for value in (padding, ratio))
        require(padding >= 0, "padding", padding, "at least 0", padding.ndim)
        require(ratio >= 2, "ratio", ratio, "at least 2", ratio.ndim)
        source = generator or torch.Generator().manual_seed(self.seed)
        uniform = drawn(lambda: torch.rand(count, 1 + m, generator=source, dtype=torch.float64, device=source.device))
        uniform = uniform.to(device)
        radii = padding[..., None] * (2 + (ratio[..., None] - 2) * uniform[:, 0])
        turn = uniform[:, 1:].float()
        apart = distances(points.double(), points.double())
        if present is not None:
            apart = apart.masked_fill(~(present[..., :, None] & present[..., None, :]), torch.inf)
        # Taking the centres in a random order, each point joins the first whose ball holds it.
        inside = apart[..., None, :, :] <= radii[..., None, None]
        first, labels = turn[:, None, :].where(inside, torch.inf).min(-1)
        return labels.where(first.isfinite(), -1)


def distances(a: Tensor, b: Tensor) -> Tensor:
    """Return the Euclidean distances between all pairs of points.

    They are computed from differences, since a matrix product loses distances that are small next to the norms.
    """
    return torch.cdist(a.detach(), b.detach(), compute_mode="donot_use_mm_for_euclid_dist")


class Clusters:
    """The C distinct clusters of terms that reach a least weight, from H decompositions of each of B problems.

    They are collected from the (B, H, m) `labels` that the decompositions gave the terms. `sizes` (B, m) are the terms'
    weights, and a cluster that weighs less than `least_mass` (B,) is left out.

    Attributes
    ----------
    problem : (C,) int64
        The index of the problem that each cluster belongs to.
    members : (C, m) bool
        The terms in each cluster.
    of_term : (B, H, m) int64
        The cluster that each decomposition gives each term, or -1.
    """

    def __init__(self, labels: Tensor, sizes: Tensor, least_mass: Tensor) -> None:
        present, centre = labels >= 0, labels.clamp(min=0)

        def total(values: Tensor) -> Tensor:
            return summed_by(centre, values * present, labels.shape[-1])

        mass = total(sizes.detach()[:, None])
        heavy = (mass >= least_mass[:, None, None]) & (mass > 0)
        problem, decomposition, label = heavy.nonzero().unbind(-1)
        fingerprints = total(fingerprint_keys(labels.shape[-1], labels.device))[heavy].unique(return_inverse=True)[1]
        distinct, ids = (problem * len(problem) + fingerprints).unique(return_inverse=True)
        one = torch.zeros_like(distinct).scatter(0, ids, torch.arange(len(ids), device=ids.device))
        of_centre = torch.full_like(labels, -1).index_put((problem, decomposition, label), ids)
        self.problem, self.of_term = problem[one], of_centre.gather(-1, centre).where(present, -1)
        self.members = labels[self.problem, decomposition[one]] == label[one, None]

    def __len__(self) -> int:
        return len(self.problem)

    def groups(self, most: Callable[[int], int]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the clusters in groups of like size, at most `most(W)` at a time where the largest has W terms.

        A group is (G,) indices of clusters, and (G, W) indices of their terms, padded with other terms to one length.
        """
        counts, order = self.members.sum(-1).sort(descending=True, stable=True)
        widths, start = counts.tolist(), 0
        while start < len(widths):
            group = order[start : start + most(widths[start])]
            yield group, true_first(self.members[group])
            start += len(group)

    def unpack(self, estimates: Tensor) -> Tensor:
        """Return what each decomposition proposes for each term, (B, m, H, d), from the clusters' (C, m, d) fits."""
        cluster = self.of_term.mT.clamp(min=0)
        return estimates[cluster, torch.arange(cluster.shape[1], device=cluster.device)[:, None]]


def vote(proposals: Tensor, made: Tensor, tolerance: Tensor) -> tuple[Tensor, Tensor]:
    """Choose each term's coefficients by a vote among the H proposals that the decompositions made for it.

    `proposals` is (B, m, H, d), and `made` (B, m, H) marks those that exist. A proposal gets a vote from each proposal
    within the distance `tolerance` (B,), itself included. Returns the (B, m, d) winners, and the (B, m) mask of the
    terms whose winner has at least H/2 votes.
    """
    close = distances(proposals, proposals) <= tolerance[:, None, None, None]
    votes, winner = ((close & made[..., None, :]).sum(-1) * made).max(-1)
    return proposals.take_along_dim(winner[..., None, None], -2)[..., 0, :], 2 * votes >= made.shape[-1]


def final_list(
    points: Tensor, costs: Tensor, sizes: Tensor, final_radius: Tensor, least_mass: Tensor
) -> tuple[Tensor, Tensor]:
    """Choose the list of Algorithm 4 from the terms' (B, m, d) estimated coefficients `points`.

    A point qualifies if the terms whose points lie within 2 `final_radius` of it weigh at least `least_mass`. `sizes`
    (B, m) are the terms' weights, with 0 for unassigned terms. Points are taken by rising `costs` (B, m), and one
    within 4 `final_radius` of a chosen point is skipped. Returns the (B, L) indices of the chosen points, and a mask
    that is false for padding.
    """
    apart = distances(points, points) / final_radius[:, None, None]
    mass = ((apart <= 2) * sizes.detach()[:, None]).sum(-1)
    return spaced_points(costs, apart > 4, (sizes > 0) & (mass >= least_mass[:, None]))


def spaced_points(costs: Tensor, is_apart: Tensor, free: Tensor, count: int = 0) -> tuple[Tensor, Tensor]:
    """Choose points greedily by rising `costs` (B, m), skipping any that is too close to a point already chosen.

    `free` (B, m) marks the points that may be chosen, and `is_apart` (B, m, m) the pairs that are far enough apart.
    Returns the (B, L) indices of the chosen points, and a mask that is false for padding. L is `count`, or with 0 the
    most that any problem has, and at least 1.
    """
    picks: list[Tensor] = []
    valid = []
    while len(picks) < count if count else not picks or free.any():
        picks.append(costs.where(free, torch.inf).argmin(-1))
        valid.append(free.any(-1))
        free = free & is_apart.take_along_dim(picks[-1][:, None, None], 1)[:, 0]
    return torch.stack(picks, -1), torch.stack(valid, -1)
