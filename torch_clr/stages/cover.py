"""The default cover: from a linear rule to a condition on which it fits."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torch_clr.data.rows import Rows
from torch_clr.logic.distinct import true_first
from torch_clr.logic.terms import Terms
from torch_clr.stored.pickles import public, stored_part
from torch_clr.support.checks import require_count, require_share

ROUNDING = 1e-10  # shares and losses this close count as equal


@stored_part
@dataclass(frozen=True, eq=False)
class Covering:
    """A condition for each of K linear rules.

    Attributes
    ----------
    chosen : (..., K, T) int64
        Indices of its terms, padded with -1.
    target : (...)
        The share of the rows that the cover set out to reach: μ, less any slack.
    """

    chosen: Tensor
    target: Tensor


@public("torch_clr")
class GreedyCover(nn.Module):
    """Add the term with the least mean loss on the rows that it would add, until the coverage is reached.

    Parameters
    ----------
    max_terms : int, optional
        With a cap, each step takes only a term that adds its share of the rows still missing.
    slack : float
        γ. The cover stops at (1 - γ/2)μ.
    """

    def __init__(self, max_terms: int | None = None, slack: float = 0.0) -> None:
        super().__init__()
        if max_terms is not None:
            require_count("max_terms", max_terms)
        self.max_terms, self.slack = max_terms, check_slack(slack)

    @torch.no_grad()
    def forward(
        self, rows: Rows, terms: Terms, weights: Tensor, mu: Tensor | float, allowed: Tensor | None = None
    ) -> Covering:
        """Cover for (..., K, d) `weights`, with the terms that the (..., m) mask `allowed` lets in.

        Returns
        -------
        Covering
            The terms chosen for each of the K rules.

        Raises
        ------
        ValueError
            If `mu` is not in (0, 1].
        """
        target = target_share(rows, mu, self.slack)
        costs = rows.costs(weights)
        chosen = cheapest_first(rows, terms, costs, target, allowed, self.max_terms)
        return Covering(without_idle_terms(rows, terms, chosen), target)


def cheapest_first(
    rows: Rows,
    terms: Terms,
    costs: Tensor,
    target: Tensor,
    allowed: Tensor | None,
    max_terms: int | None = None,
    covered: Tensor | None = None,
) -> Tensor:
    """The greedy steps of `GreedyCover` for (..., K, P) `costs`, going on from the rows already `covered`."""
    # Losses within the rounding of the sums tie, as all do on an exact fit.
    noise = 1e-13 * rows.typical_square()[..., None, None]

    def pick(open_rows: Tensor, missing: Tensor, step: int) -> Tensor:
        sums = terms.sums(rows.x, torch.cat([rows.mass[..., None, :] * open_rows, costs * open_rows], -2))
        added, cost = sums.chunk(2, -2)
        eligible = added > 0 if allowed is None else (added > 0) & allowed[..., None, :]
        if max_terms is not None:
            eligible = eligible & (added * (max_terms - step) >= missing[..., None])
        mean = (cost / added).where(eligible, torch.inf)
        return largest(added, eligible & (mean <= mean.amin(-1, keepdim=True) * (1 + ROUNDING) + noise))

    return greedy(rows, terms, pick, torch.zeros_like(costs, dtype=torch.bool) if covered is None else covered, target)


def greedy(
    rows: Rows, terms: Terms, pick: Callable[[Tensor, Tensor, int], Tensor], covered: Tensor, target: Tensor
) -> Tensor:
    """Add the terms that `pick(open rows, missing mass, step)` names, or -1, until the share `target` is covered."""
    steps: list[Tensor] = []
    total = rows.mass.sum(-1, keepdim=True)
    while True:
        missing = (target[..., None] * (1 - ROUNDING) - rows.share(covered)) * total
        if steps and not ((missing > 0) & (steps[-1] >= 0)).any():
            return torch.stack(steps, -1)
        steps.append(pick(~covered, missing, len(steps)).where(missing > 0, -1))
        covered = covered | terms.union(rows.x, steps[-1][..., None])


def largest(added: Tensor, among: Tensor) -> Tensor:
    """The first, and so the shortest, of the terms in the mask that add most rows. -1 if the mask is empty."""
    most = added.where(among, 0).amax(-1, keepdim=True)
    found, index = (among & (added >= most * (1 - ROUNDING))).max(-1)
    return index.where(found, -1)


def without_idle_terms(rows: Rows, terms: Terms, chosen: Tensor) -> Tensor:
    """Remove, one after another, the terms whose rows the others cover."""
    counts = sum(holds.int() for holds in terms.each(rows.x, chosen))
    needed = []
    for holds in terms.each(rows.x, chosen):
        needed.append((holds & (counts == 1) & (rows.mass[..., None, :] > 0)).any(-1))
        counts = counts - (holds & ~needed[-1][..., None]).int()
    return packed(chosen.where(torch.stack(needed, -1), -1))


def packed(chosen: Tensor) -> Tensor:
    """Move the padding to the end, and drop what no condition needs."""
    order = true_first(chosen >= 0)
    return chosen.gather(-1, order) if order.shape[-1] else chosen[..., :1]


def target_share(rows: Rows, mu: Tensor | float, slack: float = 0.0) -> Tensor:
    require_share("mu", mu)
    return torch.as_tensor(mu, dtype=torch.float64, device=rows.mass.device) * (1 - slack / 2)


def check_slack(slack: float) -> float:
    if not 0 <= slack < 1:
        raise ValueError(f"slack must be in [0, 1), got {slack!r}")
    return slack
