"""Write the segments of trees as short, ordered conditions, and evaluate such lists on a batch.

A row takes the first condition that holds, so a condition need not exclude the rows of those before it, and the last
segment needs none.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations, compress, product

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.rules.columns import Columns
from torch_clr.rules.literals import PackedTerms, Split
from torch_clr.rules.terms import ColumnTerms
from torch_clr.rules.thresholds import short_thresholds
from torch_clr.search.segments.node_tests import RankedColumns
from torch_clr.search.segments.partition import Partition, failures
from torch_clr.support.tensors import map_tensors

Term = tuple[Split, ...]
_TOLERANCE = 4.0  # dispersions that the cost may rise for a literal or a term less


def rows_of(lists: Sequence[Sequence[Sequence[Term]]], columns: Columns, x: Tensor) -> Tensor:
    """Return the (B, R, N) mask of the rows of (B or 1, N, C) `x` on which each condition of B lists holds.

    A condition is given by its terms. R is the length of the longest list, and a place past a list's end holds on none.
    """
    most = max(map(len, lists))
    width = max((len(terms) for each in lists for terms in each), default=0)
    if not width:
        return x.new_zeros(len(lists), most, x.shape[-2], dtype=torch.bool)
    terms = [[term for terms in each for term in terms] for each in lists]
    size, chosen = max(map(len, terms)), []
    for each in lists:
        numbers = iter(range(size))
        places = [[next(numbers) for _ in terms] for terms in each] + [[]] * (most - len(each))
        chosen.append([own + [-1] * (width - len(own)) for own in places])
    packed = PackedTerms.of([term for own in terms for term in own + [()] * (size - len(own))], x.device, 1)
    packed = map_tensors(lambda values: values.unflatten(0, (len(lists), size)), packed)
    return ColumnTerms(packed, columns).union(x, torch.tensor(chosen, device=x.device))


def memberships(lists: Sequence[Sequence[Sequence[Term]]], columns: Columns, x: Tensor) -> Tensor:
    """Return the (B, R + 1, N) mask of the rows on which each condition of `rows_of` is the first to hold.

    The place after a list's last condition has all its other rows.
    """
    holds = pad(rows_of(lists, columns, x), (0, 0, 0, 1))
    holds[range(len(lists)), list(map(len, lists))] = True
    return holds & (holds.cumsum(1, dtype=torch.uint8) == 1)


def with_short_thresholds(found: Partition, cells: RankedColumns) -> tuple[Partition, Tensor]:
    """Return the partition with each threshold at a short decimal among its plausible cuts, and the (B, J) decimals.

    A test that is no threshold has NaN for its decimal.
    """
    tests, all_cuts = found.tests, found.tests.cuts.tolist()
    for columns, cuts, is_real in zip(tests.column.tolist(), all_cuts, found.paths.any(1).tolist(), strict=True):
        # Tests of one column share a threshold if their cuts nearly overlap.
        pairs = combinations(compress(range(len(cuts)), is_real), 2)
        for first, second in 2 * [pair for pair in pairs if columns[pair[0]] == columns[pair[1]]]:
            low, high = max(cuts[first][0], cuts[second][0]), min(cuts[first][1], cuts[second][1])
            if low <= high + min(cuts[first][1] - cuts[first][0], cuts[second][1] - cuts[second][0]) / 2:
                cuts[first] = cuts[second] = sorted((low, high))
    values = pad(cells.values[found.problems[:, None], tests.column], (1, 1), value=torch.inf)
    ranks = tests.cuts.new_tensor(all_cuts).clamp(min=1).minimum(values.isfinite().sum(-1, True) - 1).clamp(min=0)
    low, high = values.gather(-1, ranks + torch.arange(2, device=ranks.device)).unbind(-1)
    thresholds = short_thresholds(low, high, cells.columns.mask(cells.columns.dates, values.device)[tests.column])
    # A test that holds on the highest rank asks only whether a cell is missing.
    is_threshold = cells.ordered[tests.column] & ~tests.holds[..., -2]
    below = torch.cat([values[..., 1:-1] <= thresholds[..., None], tests.holds[..., -1:]], -1)
    tests = replace(tests, holds=below.where(is_threshold[..., None], tests.holds))
    return replace(found, tests=tests), thresholds.where(is_threshold, torch.nan)


def branches(found: Partition, cells: RankedColumns, thresholds: Tensor) -> list[dict[int, list[Split]]]:
    """Return, for the sides 1 and -1 of each test, the literals on the user's values whose OR leads to that side.

    The list has a dict for each of the B J tests. Side 1 is where the test holds, and `thresholds` come from
    `with_short_thresholds`.
    """
    values = cells.values[found.problems[:, None], found.tests.column]
    tests, values, thresholds = map_tensors(lambda each: each.flatten(0, 1), (found.tests, values, thresholds))
    sets: list[dict[int, set[float]]] = [{1: set(), -1: set()} for _ in range(len(thresholds))]
    split, rank = (tests.seen[:, :-1] & ~cells.ordered[tests.column, None]).nonzero().unbind(1)
    for own, holds, code in torch.stack([split, tests.holds[split, rank], values[split, rank]], 1).tolist():
        sets[int(own)][1 if holds else -1].add(code)
    fields = torch.stack([tests.column, thresholds, tests.seen[:, -1], 2 * tests.holds[:, -1] - 1], 1).tolist()
    sides = []
    for (place, threshold, has_missing, side_of_missing), codes in zip(fields, sets, strict=True):
        column = int(place)
        if threshold == threshold:
            literals = {1: [Split(column, "<=", threshold)], -1: [Split(column, ">", threshold)]}
        elif codes[1] and codes[-1]:
            # A set is written as "in" or as "not in", whichever names fewer categories.
            named = {side: side if len(codes[side]) <= len(codes[-side]) else -side for side in codes}
            literals = {side: [Split.of_set(column, frozenset(codes[own]), own == side)] for side, own in named.items()}
        else:
            literals = {side: [Split(column, "not missing")] * (side != side_of_missing) for side in codes}
        literals[int(side_of_missing)] += [Split(column, "missing")] * bool(has_missing)
        sides.append(literals)
    return sides


def ordered(found: Partition, answers: Tensor, costs: Tensor, is_open: Tensor) -> tuple[Tensor, Tensor]:
    """Put the segments in order, the shortest condition first, and drop the tests and the leaves that matter little.

    Parameters
    ----------
    answers : (B, J, N)
        From `Partition.answers`.
    costs : (B, L, N)
        Each row's cost under the equation of each leaf's segment, in dispersions.
    is_open : (B, N) bool
        The rows that have a weight.

    Returns
    -------
    paths : (B, L, J)
        The shortened paths, each of which is a term of a condition.
    turn : (B, L) int64
        The place in the list of the condition that has each term, or -1 if none has.
    """
    paths, segment, tests = found.paths, found.segment, found.tests
    leaf = failures(paths, answers).min(1, keepdim=True).indices
    side_of_missing = ((2 * tests.holds[..., -1] - 1) * tests.seen[..., -1])[:, None]
    # What a row loses in each segment. A gain is not counted, since that would fit the conditions to noise.
    losses, is_alike = (costs - costs.gather(1, leaf)).clamp(min=0), segment[..., None] == segment[:, None]
    is_own = segment[..., None] == segment.gather(1, leaf[:, 0])[:, None]
    is_left, turn, problem = paths.any(-1), torch.full_like(segment, -1), torch.arange(len(paths), device=leaf.device)
    for place in range(paths.shape[1]):
        is_going = (~is_alike & is_left[:, None] & is_left[..., None]).any(-1)
        if not is_going.any():
            break
        drafts = _shortened(paths * is_going[..., None], answers, losses * is_open[:, None])
        covers = (failures(drafts, answers) == 0) & is_open[:, None]
        elsewhere = losses.where(is_left[..., None], 0).amax(1, keepdim=True) * is_own
        is_kept = _fewest(covers, elsewhere, is_alike, is_going)
        length = (drafts.abs().sum(-1) + 0.5) * 2 ** (drafts * side_of_missing > 0).sum(-1) * is_kept
        length = (is_alike * length[:, None]).sum(-1)
        is_chosen = is_alike[problem, length.where(is_going, torch.inf).argmin(1)] & is_going
        paths, turn = drafts.where(is_chosen[..., None], paths), turn.masked_fill(is_chosen & is_kept, place)
        is_open, is_left = is_open & ~(covers & (is_chosen & is_kept)[..., None]).any(1), is_left & ~is_chosen
    return paths, turn


def _shortened(paths: Tensor, answers: Tensor, losses: Tensor) -> Tensor:
    """Return the (B, L, J) `paths` without the tests that matter little. Each path keeps at least one test.

    A test is dropped if the rows that would then enter the leaf have small (B, L, N) `losses` there in total. `answers`
    come from `Partition.answers`.
    """
    losses = losses.where((failed := failures(paths, answers)) > 0, 0)
    while True:
        beside = losses.where(failed == 1, 0)
        lost = (beside.sum(-1, keepdim=True) - paths * (beside @ answers.mT)) / 2
        lost = (lost + losses.where(failed == 0, 0).sum(-1, keepdim=True)).round(decimals=6)
        lost, split = lost.where(paths != 0, torch.inf).min(-1, keepdim=True)
        goes = (lost <= _TOLERANCE) & (paths.abs().sum(-1, keepdim=True) > 1)
        if not goes.any():
            return paths
        paths = paths.scatter(-1, split, paths.gather(-1, split) * ~goes)
        failed = failures(paths, answers)


def _fewest(covers: Tensor, losses: Tensor, is_alike: Tensor, is_kept: Tensor) -> Tensor:
    """Return the (B, L) mask of the terms that their conditions need, among those in the mask `is_kept`.

    `covers` (B, L, N) marks each term's rows, and `is_alike` (B, L, L) the pairs of terms of one segment. The smallest
    terms go first, while the `losses` of the segment's rows that no term covers any more stay small.
    """
    alike, count = is_alike.double(), covers.shape[1]
    size = covers.sum(-1) * count - torch.arange(count, device=covers.device)
    while True:
        own = (covers & is_kept[..., None]).double()
        lost = losses.where(alike @ own == own, 0).sum(-1)
        may_go = is_kept & (lost <= _TOLERANCE) & ((is_alike & is_kept[:, None]).sum(-1) > 1)
        if not may_go.any():
            return is_kept
        has_smaller = (is_alike & may_go[:, None] & (size[:, None] < size[..., None])).any(-1)
        is_kept = is_kept & (~may_go | has_smaller)


def written(paths: Tensor, turn: Tensor, sides: list[dict[int, list[Split]]]) -> list[list[list[Term]]]:
    """Return for each problem its ordered conditions, each as a list of terms of `Split`s.

    `paths` and `turn` come from `ordered`, and `sides` from `branches`. A branch that also takes missing cells doubles
    a term.
    """
    lists = []
    for problem, (own_paths, turns) in enumerate(zip(paths.long().tolist(), turn.tolist(), strict=True)):
        conditions: list[list[Term]] = [[] for _ in range(max(turns) + 1)]
        for path, place in zip(own_paths, turns, strict=True):
            if place >= 0:
                first = problem * len(path)
                conditions[place] += product(*(sides[first + split][side] for split, side in enumerate(path) if side))
        lists.append(conditions)
    return lists
