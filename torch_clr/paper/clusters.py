"""Parts of Algorithm 4: the distinct clusters (step 2a), the vote among decompositions (2c), and the list (3).

The steps are numbered in `list_regression.py`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_clr.paper.decomposition import distances
from torch_clr.support.tensors import fingerprint_keys, summed_by, true_first


@dataclass(frozen=True, eq=False)
class Clusters:
    """The C distinct clusters that are heavy enough, from H decompositions of each of B problems.

    Attributes
    ----------
    problem : (C,) int64
    members : (C, m) bool
    of_term : (B, H, m) int64
        The cluster that each decomposition gives each term, or -1.
    """

    problem: Tensor
    members: Tensor
    of_term: Tensor

    @classmethod
    def of(cls, labels: Tensor, sizes: Tensor, least_mass: Tensor) -> "Clusters":
        """Collect the distinct clusters from the (B, H, m) `labels` that H decompositions gave the terms.

        `sizes` (B, m) are the terms' weights. A cluster that weighs less than `least_mass` (B,) is left out.
        """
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
        members = labels[problem[one], decomposition[one]] == label[one, None]
        return cls(problem[one], members, of_centre.gather(-1, centre).where(present, -1))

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
    """Return for each term the proposal that most others are close to, and whether at least half of all H are.

    `proposals` is (B, m, H, d), and `made` (B, m, H) marks those that exist. Close means within `tolerance` (B,).
    """
    close = distances(proposals, proposals) <= tolerance[:, None, None, None]
    votes, winner = ((close & made[..., None, :]).sum(-1) * made).max(-1)
    return proposals.take_along_dim(winner[..., None, None], -2)[..., 0, :], 2 * votes >= made.shape[-1]


def final_list(
    points: Tensor, costs: Tensor, sizes: Tensor, final_radius: Tensor, least_mass: Tensor
) -> tuple[Tensor, Tensor]:
    """Choose a maximal set of points over 4 r_final apart, each with terms of `least_mass` within 2 r_final.

    The (B, m, d) `points` are taken in the order of their `costs` (B, m). `sizes` (B, m) is 0 for unassigned terms.
    Returns the (B, L) indices of the chosen points, and a mask that is false for padding.
    """
    apart = distances(points, points) / final_radius[:, None, None]
    mass = ((apart <= 2) * sizes.detach()[:, None]).sum(-1)
    free = (sizes > 0) & (mass >= least_mass[:, None])
    picks: list[Tensor] = []
    valid = []
    while not picks or free.any():
        picks.append(costs.where(free, torch.inf).argmin(-1))
        valid.append(free.any(-1))
        free = free & (apart.take_along_dim(picks[-1][:, None, None], 1)[:, 0] > 4)
    return torch.stack(picks, -1), torch.stack(valid, -1)
