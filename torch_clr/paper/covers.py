"""The default cover: from a linear rule to a condition on which it fits.

The greedy set cover of §3.2, as printed.

A cover that is differentiable in the attributes and in the linear rule.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torch_clr.rows.patterns import Rows
from torch_clr.rules.terms import Terms
from torch_clr.stored.pickles import public, stored_part
from torch_clr.support.checks import require_count, require_positive, require_share
from torch_clr.support.distinct import true_first

ROUNDING = 1e-10  # shares and losses this close count as equal
_COLD = 0.01  # below this temperature the last term opens further than the coverage needs, and in the end fully
_PRIOR = 0.01  # times the temperature: the share of average rows that is mixed into every term's mean loss
_TINY = 1e-100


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


@public("torch_clr")
class PaperCover(nn.Module):
    """Among terms with a total loss of at most (1 + γ)μεN, add the one with most new rows, up to (1 - γ/2)μN.

    Parameters
    ----------
    epsilon : float, optional
        ε, the mean loss of the best condition. By default each rule gets the least ε that reaches the coverage.
    slack : float
        γ.
    """

    def __init__(self, epsilon: float | None = None, slack: float = 0.1) -> None:
        super().__init__()
        if epsilon is not None:
            require_positive("epsilon", epsilon)
        self.epsilon, self.slack = epsilon, check_slack(slack)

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
        totals = terms.sums(rows.x, costs)
        if allowed is not None:
            totals = totals.where(allowed[..., None, :], torch.inf)
        if self.epsilon is None:
            bound = _least_bound(rows, terms, totals, target)
        else:
            bound = ((1 + self.slack) * self.epsilon * target_share(rows, mu) * rows.mass.sum(-1))[..., None, None]
        eligible = (totals <= bound) & totals.isfinite()

        def pick(open_rows: Tensor, missing: Tensor, step: int) -> Tensor:
            added = terms.sums(rows.x, rows.mass[..., None, :] * open_rows)
            return largest(added, eligible & (added > 0))

        return Covering(greedy(rows, terms, pick, torch.zeros_like(costs, dtype=torch.bool), target), target)


def _least_bound(rows: Rows, terms: Terms, totals: Tensor, target: Tensor) -> Tensor:
    """Bisect the (..., K, m) total losses for the least under which the terms together cover `target`."""
    ordered = totals.sort(-1).values
    low = torch.zeros_like(ordered[..., :1], dtype=torch.int64)
    high = low + len(terms) - 1
    for _ in range(len(terms).bit_length()):
        middle = (low + high) // 2
        reachable = terms.mix(rows.x, (totals <= ordered.gather(-1, middle)).double()) > 0
        enough = (rows.share(reachable) >= target[..., None] * (1 - ROUNDING))[..., None]
        low, high = torch.where(enough, low, (middle + 1).minimum(high)), middle.where(enough, high)
    return ordered.gather(-1, high)


@public("torch_clr")
class SoftCover(nn.Module):
    """The greedy cover with a weighted mean of the terms in place of each choice.

    A step weights each term by `rows added × (their mean loss) ** (-1 / temperature)`. The last step is taken
    only in part, so the coverage is exactly μ. Below a temperature of 0.01 that part grows, and on Boolean `x`
    the memberships tend to the rows of `GreedyCover`.

    Parameters
    ----------
    temperature : float
        May be changed between calls.
    max_steps : int
        Coverage that is still missing after so many steps is spread evenly over the rows that are left.
    """

    def __init__(self, temperature: float = 0.1, max_steps: int = 32) -> None:
        super().__init__()
        require_positive("temperature", temperature)
        require_count("max_steps", max_steps)
        self.temperature, self.max_steps = temperature, max_steps

    def forward(
        self, rows: Rows, terms: Terms, weights: Tensor, mu: Tensor | float, allowed: Tensor | None = None
    ) -> Tensor:
        """Cover softly for (..., K, d) `weights`, with the terms that the (..., m) mask `allowed` lets in.

        Returns
        -------
        (..., K, P) Tensor
            The membership, in [0, 1], of each group of rows.

        Raises
        ------
        ValueError
            If `mu` is not in (0, 1], or the temperature is not positive.
        """
        require_positive("temperature", self.temperature)
        target = target_share(rows, mu)[..., None]
        total = rows.mass.sum(-1)[..., None, None]
        mass, costs = rows.mass[..., None, :] / total, rows.costs(weights) / total
        average = costs.sum(-1, keepdim=True) + _TINY
        prior = _PRIOR * self.temperature
        open_rows = torch.ones_like(costs)
        for step in range(self.max_steps + 1):
            missing = target - rows.share(1 - open_rows)
            short = missing > ROUNDING * target
            if not short.any():
                break
            gain = open_rows
            if step < self.max_steps:
                added, cost = terms.sums(rows.x, torch.cat([mass * open_rows, costs * open_rows], -2)).chunk(2, -2)
                mean = (cost.clamp(min=0) + prior * average) / (added + prior)
                logits = added.clamp(min=_TINY).log() - mean.log() / self.temperature
                eligible = added > 0 if allowed is None else (added > 0) & allowed[..., None, :]
                gain = gain * terms.mix(rows.x, logits.where(eligible, -1 / _TINY).softmax(-1)).clamp(max=1)
            part = missing * max(1, _COLD / self.temperature) / rows.share(gain).clamp(min=_TINY)
            open_rows = open_rows - (part.clamp(max=1) * short)[..., None] * gain
        return 1 - open_rows
