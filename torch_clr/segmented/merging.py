"""Give leaves that one equation fits to one segment, and move the tests to where the segments' equations meet."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.segmented.growth import Tree
from torch_clr.segmented.node_tests import RankedColumns
from torch_clr.segmented.shrunk_fits import Fits, Grouped
from torch_clr.segmented.split_search import RIDGE_ROWS, RidgeSteps
from torch_clr.support.records import along, map_tensors


def merged(leaves: Grouped, fits: Fits, root: Fits, max_segments: int) -> list[list[int]]:
    """The leaves of each segment. Pairs merge while there are too many, or while one is not worth keeping apart."""
    sums = leaves.sums(fits.weights)
    matrices = _moved(sums.matrices, root.weights - fits.weights)
    curvature, rows, dispersion = sums.curvature, sums.rows, fits.dispersion.clone()
    segments = {leaf: [leaf] for leaf in range(len(rows))}
    worth = dispersion.new_full((len(rows), len(rows)), torch.inf)
    pairs = torch.combinations(torch.arange(len(rows), device=rows.device))
    while len(segments) > 1:
        ridge = RIDGE_ROWS * (curvature[pairs].sum(-1) / rows[pairs].sum(-1))[:, None] / root.relevance
        # The smaller leaf's noise decides how far two fits differ by chance.
        noise = (dispersion[pairs] * rows[pairs].flip(-1)).sum(-1) / rows[pairs].sum(-1)
        worth[pairs[:, 0], pairs[:, 1]] = _worth(matrices[pairs], ridge, noise)
        kept, gone = divmod(int(worth.argmin()), len(worth))
        if len(segments) <= max_segments and worth[kept, gone] > 0:
            break
        segments[kept] += segments.pop(gone)
        dispersion[kept] = (dispersion * rows)[[kept, gone]].sum() / rows[[kept, gone]].sum()
        for values in (matrices, curvature, rows):
            values[kept] += values[gone]
        worth[gone], worth[:, gone] = torch.inf, torch.inf
        pairs = pairs.new_tensor([sorted((kept, other)) for other in segments if other != kept]).view(-1, 2)
    return list(segments.values())


def retested(tree: Tree, cells: RankedColumns, costs: Tensor, dispersion: Tensor, least: float) -> Tree:
    """The tree with each test at its best, given the others and the rows' (leaves, N) `costs` in every leaf."""
    below, regrets = dict(zip(tree.leaves, costs, strict=True)), []
    for split, holds in reversed(list(enumerate(cells.answers(tree.tests)))):
        first, second = below[2 * split + 1], below[2 * split + 2]
        below[tree.parents[split]] = first.where(holds, second)
        regrets.insert(0, first - second)
    members, column = tree.members(cells)[tree.parents], tree.tests.column
    place = cells.rank[column] + cells.ranks * torch.arange(len(column), device=column.device)[:, None]
    noise = (members * dispersion).sum(-1) / members.sum(-1).clamp(min=1)
    tests, is_valid = cells.best_tests(column, place, torch.stack(regrets).where(members, 0), members, noise, least)
    tests = map_tensors(lambda new, old: new.where(along(is_valid, new), old), tests, tree.tests)
    return replace(tree, tests=tests)


def _worth(pairs: Tensor, ridge: Tensor, noise: Tensor) -> Tensor:
    """What two equations gain over one, less a charge for complexity, for (P, 2, d + 1, d + 1) loss matrices."""
    pairs = _moved(pairs, RidgeSteps.of(pairs.sum(1), ridge * 0.3).steps()[:, None])
    apart, together = RidgeSteps.of(pairs, ridge[:, None]), RidgeSteps.of(pairs.sum(1), ridge)
    charge = 1.0 * (apart.complexity.sum(-1) - together.complexity) + 6.0
    return (apart.gain.sum(-1) - together.gain - noise * charge).nan_to_num(0, 0, 0)


def _moved(matrices: Tensor, step: Tensor) -> Tensor:
    """Loss matrices of `[y, residual]`, for the residuals that are left once the weights have taken this `step`."""
    identity = torch.eye(matrices.shape[-1], dtype=step.dtype, device=step.device)
    change = identity - pad(step, (0, 1))[..., None] * identity[-1]
    return change.mT @ matrices @ change
