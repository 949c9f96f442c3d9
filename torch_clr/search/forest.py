"""A boosted forest of soft trees, grown a level at a time on the histograms of the literals."""

import torch
from torch import Tensor

from torch_clr.logic.bins import Bins
from torch_clr.search.policy import SearchPolicy
from torch_clr.search.problems import first_least

_MOST_PULL = 4.0  # a row asks for at most this much more than its estimate, as a multiple of that


def expected_errors(bins: Bins, errors: Tensor, weight: Tensor, policy: SearchPolicy) -> Tensor:
    """Learn (B, N) positive `errors` by trees that each multiply the estimate. Nothing in it is random."""
    estimate = ((errors * weight).sum(-1, keepdim=True) / weight.sum(-1, keepdim=True)).expand_as(errors)
    count = bins.code.shape[2]
    for _ in range(policy.trees):
        pull = (errors / estimate - 1).clamp(max=_MOST_PULL)
        channels = torch.stack([pull * weight, weight], -1).float()
        leaves = torch.ones_like(channels[:, None, :, 0])
        for _ in range(policy.depth):
            inside = bins.sums((leaves.mT[:, :, None] * channels[..., None]).flatten(2)).unflatten(2, (2, -1))
            outside = inside[:, :1, ..., :1] - inside
            left, right = (each[:, :, 0].square() / (each[:, :, 1] + policy.leaf) for each in (inside, outside))
            gain = (left + right).transpose(1, 2).flatten(2)
            best = first_least(-gain / (gain.amax(-1, keepdim=True) + 1e-9))
            chosen = leaves * bins.holds(best // count, best % count)
            leaves = torch.cat([chosen, leaves - chosen], 1)
        pulls, mass = (leaves.double() @ channels.double()).unbind(-1)
        estimate = estimate * (1 + policy.rate * ((pulls / (mass + policy.leaf))[:, None] @ leaves.double())[:, 0])
    return estimate
