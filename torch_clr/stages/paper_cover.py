"""The greedy set cover of §3.2, as printed."""

import torch
from torch import Tensor, nn

from torch_clr.data.rows import Rows
from torch_clr.logic.terms import Terms
from torch_clr.stages.cover import ROUNDING, Covering, check_slack, greedy, largest, target_share
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_positive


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
