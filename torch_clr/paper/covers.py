"""Covers: from a linear equation to a condition on whose rows the equation fits.

`PaperCover` is the greedy set cover of §3.2, as printed. `GreedyCover` is the default, and needs no ε. `SoftCover` is
differentiable in the attributes and in the equation.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torch_clr.rows.patterns import Rows
from torch_clr.rules.terms import Terms
from torch_clr.stored.pickles import public, stored_part
from torch_clr.support.checks import require_count, require_positive, require_share
from torch_clr.support.tensors import true_first

ROUNDING = 1e-10  # shares and losses this close count as equal
_COLD = 0.01  # below this temperature the last term opens further than the coverage needs, and in the end fully
_PRIOR = 0.01  # times the temperature: the share of average rows that is mixed into every term's mean loss
_TINY = 1e-100


@stored_part
@dataclass(frozen=True, eq=False)
class Covering:
    """The condition that a cover found for each of K linear equations.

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
    """Build a condition by adding the term with the least mean loss on its new rows, until a share μ is covered.

    Parameters
    ----------
    max_terms : int, optional
        The most terms in a condition. Each step then takes only a term whose new rows are at least the rows still
        missing, divided by the steps that are left.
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
        """Find a condition for each of the (..., K, d) `weights`, among the terms in the (..., m) mask `allowed`.

        Returns
        -------
        Covering
            The terms chosen for each of the K equations, whose coefficients are `weights`.

        Raises
        ------
        ValueError
            If `mu` is not in (0, 1].
        """
        target = target_share(rows, mu, self.slack)
        costs = rows.costs(weights)
        chosen = cheapest_first(rows, terms, costs, target, allowed, self.max_terms)
        return Covering(without_idle_terms(rows, terms, chosen), target)


@public("torch_clr")
class PaperCover(nn.Module):
    """The cover of §3.2, which adds the term with most new rows until (1 - γ/2)μN rows are covered.

    Only terms with a total loss of at most (1 + γ)μεN are eligible.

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
        """Find a condition for each of the (..., K, d) `weights`, among the terms in the (..., m) mask `allowed`.

        Returns
        -------
        Covering
            The terms chosen for each of the K equations, whose coefficients are `weights`.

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


@public("torch_clr")
class SoftCover(nn.Module):
    """A differentiable greedy cover, in which each step takes a weighted mean of the terms in place of one term.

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
        """Find soft memberships for each of the (..., K, d) `weights`, from the terms in the (..., m) mask `allowed`.

        Returns
        -------
        (..., K, P) Tensor
            The membership, in [0, 1], of each of the P groups of `rows`, for each of the K equations.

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


def cheapest_first(
    rows: Rows,
    terms: Terms,
    costs: Tensor,
    target: Tensor,
    allowed: Tensor | None,
    max_terms: int | None = None,
    covered: Tensor | None = None,
) -> Tensor:
    """Return the (..., K, T) indices of the terms of K greedy covers, padded with -1.

    Each step adds the `allowed` term whose new rows have the least mean cost, until the share `target` is covered.
    `costs` (..., K, P) is the total cost of each of P groups of rows. The groups in the mask `covered` count as covered
    from the start.
    """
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
    """Add one term at a time until the share `target` is covered, and return the terms' (..., K, T) indices.

    `covered` (..., K, P) marks the groups of rows that count as covered from the start. `pick(mask of the uncovered
    groups, weight still missing, step)` gives each condition's next term, or -1 if it has none. The indices are padded
    with -1.
    """
    steps: list[Tensor] = []
    total = rows.mass.sum(-1, keepdim=True)
    while True:
        missing = (target[..., None] * (1 - ROUNDING) - rows.share(covered)) * total
        if steps and not ((missing > 0) & (steps[-1] >= 0)).any():
            return torch.stack(steps, -1)
        steps.append(pick(~covered, missing, len(steps)).where(missing > 0, -1))
        covered = covered | terms.union(rows.x, steps[-1][..., None])


def largest(added: Tensor, among: Tensor) -> Tensor:
    """Return the index of the term in the mask `among` with the most `added` weight, or -1 if the mask is empty.

    Of tied terms the first wins, which is the shortest.
    """
    most = added.where(among, 0).amax(-1, keepdim=True)
    found, index = (among & (added >= most * (1 - ROUNDING))).max(-1)
    return index.where(found, -1)


def without_idle_terms(rows: Rows, terms: Terms, chosen: Tensor) -> Tensor:
    """Return the (..., K, T) term indices `chosen`, padded with -1, without the redundant terms.

    A term is redundant if the other remaining terms of its condition cover all its rows. Terms are tested in order.
    """
    counts = sum(holds.int() for holds in terms.each(rows.x, chosen))
    needed = []
    for holds in terms.each(rows.x, chosen):
        needed.append((holds & (counts == 1) & (rows.mass[..., None, :] > 0)).any(-1))
        counts = counts - (holds & ~needed[-1][..., None]).int()
    return packed(chosen.where(torch.stack(needed, -1), -1))


def packed(chosen: Tensor) -> Tensor:
    """Return (..., T) indices of terms with their padding of -1 moved to the end, and cut to the longest list."""
    order = true_first(chosen >= 0)
    return chosen.gather(-1, order) if order.shape[-1] else chosen[..., :1]


def target_share(rows: Rows, mu: Tensor | float, slack: float = 0.0) -> Tensor:
    """Return the coverage at which a cover stops, (1 - slack/2)μ. A `mu` outside (0, 1] raises a ValueError."""
    require_share("mu", mu)
    return torch.as_tensor(mu, dtype=torch.float64, device=rows.mass.device) * (1 - slack / 2)


def check_slack(slack: float) -> float:
    """Return `slack` unchanged, or raise a ValueError if it is outside [0, 1)."""
    if not 0 <= slack < 1:
        raise ValueError(f"slack must be in [0, 1), got {slack!r}")
    return slack


def _least_bound(rows: Rows, terms: Terms, totals: Tensor, target: Tensor) -> Tensor:
    """Return the (..., K, 1) least bound on a term's total loss at which the terms within it cover the share `target`.

    `totals` (..., K, m) holds each term's total loss under each of K equations. If no bound reaches `target`, the
    result is the largest total.
    """
    ordered = totals.sort(-1).values
    low = torch.zeros_like(ordered[..., :1], dtype=torch.int64)
    high = low + len(terms) - 1
    for _ in range(len(terms).bit_length()):
        middle = (low + high) // 2
        reachable = terms.mix(rows.x, (totals <= ordered.gather(-1, middle)).double()) > 0
        enough = (rows.share(reachable) >= target[..., None] * (1 - ROUNDING))[..., None]
        low, high = torch.where(enough, low, (middle + 1).minimum(high)), middle.where(enough, high)
    return ordered.gather(-1, high)
