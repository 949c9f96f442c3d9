"""Costs that chance has less say in: a boosted forest's estimate of each row's error."""

import torch
from torch import Tensor

from torch_clr.logic.bins import Bins
from torch_clr.search.policy import SearchPolicy
from torch_clr.search.problems import first_least


def expected_errors(bins: Bins, errors: Tensor, weight: Tensor, policy: SearchPolicy) -> Tensor:
    """Learn (B, N) positive `errors` from the literals, by trees that each multiply the estimate. Nothing is random."""
    estimate = ((errors * weight).sum(-1, keepdim=True) / weight.sum(-1, keepdim=True)).expand_as(errors)
    count = bins.code.shape[2]
    if policy.smoother == "none":
        return errors
    if policy.smoother == "sk":
        from sklearn.ensemble import ExtraTreesRegressor

        X = bins.of_row[0].T.numpy()
        return torch.tensor(
            ExtraTreesRegressor(64, min_samples_leaf=int(policy.leaf), max_features=0.7, random_state=0)
            .fit(X, errors[0].numpy())
            .predict(X)
        )[None]
    for _ in range(policy.trees):
        pull = (errors / estimate - 1).clamp(max=policy.clip)
        channels = torch.stack([pull * weight, weight], -1).float()
        leaves = torch.ones_like(channels[:, None, :, 0])
        for _ in range(policy.depth):
            inside = bins.sums((leaves.mT[:, :, None] * channels[..., None]).flatten(2)).unflatten(2, (2, -1))
            outside = inside[:, :1, ..., :1] - inside
            gain = sum(each[:, :, 0].square() / (each[:, :, 1] + policy.leaf) for each in (inside, outside))
            gain = gain.transpose(1, 2).flatten(2)
            best = first_least(-gain / (gain.amax(-1, keepdim=True) + 1e-9))
            left = leaves * bins.holds(best // count, best % count)
            leaves = torch.cat([left, leaves - left], 1)
        leaves = leaves.double()
        pulls, mass = (leaves @ channels.double()).unbind(-1)
        step = (pulls / (mass + policy.leaf))[:, None] @ leaves
        estimate = estimate * (1 + policy.rate * step[:, 0])
    return estimate
