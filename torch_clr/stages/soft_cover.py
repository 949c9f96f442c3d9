"""A cover that is differentiable in the attributes and in the linear rule."""

import torch
from torch import Tensor, nn

from torch_clr.data.rows import Rows
from torch_clr.logic.terms import Terms
from torch_clr.stages.cover import ROUNDING, target_share
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_count, require_positive

_COLD = 0.01  # below this temperature the last term opens further than the coverage needs, and in the end fully
_PRIOR = 0.01  # times the temperature: the share of average rows that is mixed into every term's mean loss
_TINY = 1e-100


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
