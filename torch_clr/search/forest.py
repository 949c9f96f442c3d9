"""A boosted forest of soft trees, grown a level at a time on the histograms of the literals."""

import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag

from torch_clr.logic.bins import Bins
from torch_clr.search.problems import first_least

_TREES, _DEPTH, _RATE = 20, 3, 0.35
_PRIOR_ROWS = 10.0  # each leaf is shrunk as if it had this many more rows that ask for no change
_MOST_CHANGE = 4.0  # a row asks for at most this much more than its estimate, as a multiple of that


def expected_errors(bins: Bins, errors: Tensor, weight: Tensor) -> Tensor:
    """Estimate the mean of (B, N) positive `errors` at each row, by gradient boosting with multiplicative steps.

    Nothing in it is random.
    """
    estimate = ((errors * weight).sum(-1, keepdim=True) / weight.sum(-1, keepdim=True)).expand_as(errors)
    (problems, columns, _, size), rows = bins.table.shape, errors.shape[1]
    problem = torch.arange(problems, device=errors.device)[:, None]
    # The second half of a column's literals are the complements of the first, but for its missing cells.
    table = bins.table[..., : size // 2 + 1].flatten(0, 1).contiguous()
    size = table.shape[-1]
    by_bin, of_row = table.float().mT.flatten(0, 1), bins.of_row.flatten(0, 1)
    places = (bins.rows + rows * problem.int()).flatten()
    firsts, first_literal = (bins.firsts + columns * rows * problem.int()).flatten(), problem * columns * size
    root = torch.ones_like(errors[:, None], dtype=torch.float32)
    for _ in range(_TREES):
        change = (errors / estimate - 1).clamp_(max=_MOST_CHANGE)
        wide = torch.stack([change * weight, weight], -1)
        channels, leaves = wide.float().unsqueeze(-1), root
        for level in range(_DEPTH):
            weighted = (leaves.mT.contiguous().unsqueeze(2) * channels).view(problems * rows, -1)
            histogram = embedding_bag(places, weighted, firsts, mode="sum").view(len(table), -1, 2 << level)
            inside = histogram.double().mT.bmm(table).view(problems, columns, 2, -1, size)
            sums, mass = torch.stack([inside, inside[:, :1, ..., :1] - inside]).unbind(3)
            gain = (sums.square() / (mass + _PRIOR_ROWS)).sum(0).transpose(1, 2).flatten(2)
            best = first_least(gain / gain.amax(-1, keepdim=True).add_(1e-9).neg_()) + first_literal
            chosen = leaves * embedding(best, by_bin).gather(-1, embedding(best // size, of_row))
            leaves = torch.cat([chosen, leaves - chosen], 1)
        leaves = leaves.double()
        sums, mass = leaves.bmm(wide).unbind(-1)
        estimate = estimate.addcmul(
            estimate, (sums / (mass + _PRIOR_ROWS)).unsqueeze(1).bmm(leaves).squeeze(1), value=_RATE
        )
    return estimate
