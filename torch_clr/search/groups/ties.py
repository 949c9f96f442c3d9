"""Handle exact ties among grouped rows, which a likelihood for continuous noise takes for overwhelming evidence.

All tensors are detached: `group`, `z` and `weight` are (B, N), and `y` is (B, N, d).
"""

import torch
from torch import Tensor

from torch_clr.support.blocks import summed_by

_MOST_VALUES = 16  # the commonest values of the target that are examined


def with_copies_merged(group: Tensor, y: Tensor, z: Tensor, weight: Tensor) -> Tensor:
    """Return the (B, N) sample weights with those of a row's copies added to its own, so that they count as one row.

    A repeated row is a copy if no other group has it. If one has, the values are coarse enough to recur by chance.
    """
    item, place = weight.nonzero(as_tuple=True)
    pattern = item
    for column in (z, *y.unbind(-1)):
        pattern = _refined(pattern, column[item, place])
        if not len(pattern) or pattern.max() == len(pattern) - 1:
            return weight
    within = _refined(pattern, group[item, place])
    is_copy = pattern.bincount()[pattern] == within.bincount()[within]
    row = torch.arange(len(pattern), device=z.device)
    first = torch.zeros_like(row).scatter_reduce(0, within, row, "amin", include_self=False)[within]
    merged = summed_by(first.where(is_copy, row), weight[item, place], len(row))
    return torch.zeros_like(weight).index_put((item, place), merged)


def tied_by_chance(group: Tensor, z: Tensor, counted: Tensor, mass: Tensor, least_mass: Tensor) -> Tensor:
    """Return the (B, G) mask of the groups with a target value so common that chance makes many groups constant.

    A binary target, a small count or an amount that is often 0 has such values, and a constant fits those groups
    exactly. `counted` (B, N) marks the observations, and `mass` (B, G) is each group's share. A value is passed over
    if its constant groups weigh under half of `least_mass` (B,), or are over twice as many as chance would make.
    """
    z, count = z.where(counted, 0), mass.shape[1]
    rows = summed_by(group, counted.double(), count)
    low = torch.full_like(mass, torch.inf).scatter_reduce(1, group, z.where(counted, torch.inf), "amin")
    is_constant = (summed_by(group, (counted & (z == low.gather(1, group))).double(), count) == rows) & (rows > 0)
    levels, order = low.where(is_constant, torch.inf).sort(dim=1, stable=True)
    level = torch.searchsorted(levels, levels)
    heaviest, place = summed_by(level, (mass * is_constant).gather(1, order), count).sort(descending=True, stable=True)
    matters = heaviest[:, :_MOST_VALUES] >= least_mass[:, None] / 2
    found = torch.zeros_like(is_constant)
    for rank in range(int(matters.sum(1).max())):
        value = levels.gather(1, place[:, rank, None])
        hits = summed_by(group, (counted & (z == value)).double(), count)
        others, constant_groups = rows - hits, (is_constant & (low == value)).sum(1)
        # The chance of the value is estimated from rows that have a different value beside them in their group, so
        # that groups which truly are constant don't raise it. One more row, at the overall rate, stands in for none.
        # The estimate is taken about two standard errors high, since a false claim is the worse mistake.
        seen, unseen = (hits * (others > 0)).sum(1), (others * (others > 1)).sum(1)
        unseen, overall = (unseen - 3 * unseen.sqrt()).clamp(min=0), hits.sum(1) / rows.sum(1)
        chance = ((seen + overall) / (seen + unseen + 1))[:, None] ** rows
        expected = (chance / (1 - chance)).where(others > 0, 0).sum(1)
        found |= (hits > 0) & (matters[:, rank] & (2 * expected >= constant_groups))[:, None]
    return found


def _refined(labels: Tensor, values: Tensor) -> Tensor:
    """Return new labels, from 0, that are equal exactly where both `labels` and `values` are equal."""
    return (labels * len(values) + values.unique(return_inverse=True)[1]).unique(return_inverse=True)[1]
