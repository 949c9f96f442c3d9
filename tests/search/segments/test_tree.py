"""The growth, merging and listing of the segments' tree, each against brute force on small cases."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

import torch_clr as clr
from torch_clr.families import Normal
from torch_clr.rules.condition import Condition
from torch_clr.search.segments.listing import branches, memberships, ordered, with_short_thresholds, written
from torch_clr.search.segments.node_fits import NodeFits, NodeRows, RowTiles, StandardRows
from torch_clr.search.segments.node_tests import NodeTests, RankedColumns
from torch_clr.search.segments.partition import Merging, Partition
from torch_clr.search.segments.split_search import scanned
from torch_clr.search.segments.tree import Growth, Splits, Trees, grown

COLUMNS = clr.Columns(["a", "b", "kind"], categorical={"kind": list("pqrs")})
ROWS, LEAST = 400, 15
SEEDS = pytest.mark.parametrize("seed", range(3))


def table(seed, missing=0.0):
    """Two columns of 10 values and one of 4 categories, and `y` with two predictors and an intercept."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.stack([torch.randint(size, (ROWS,), generator=generator) for size in (10, 10, 4)], -1).double()
    x[torch.rand(x.shape, generator=generator) < missing] = math.nan
    y = torch.randn(ROWS, 3, generator=generator, dtype=torch.float64).index_fill(1, torch.tensor(2), 1)
    return x, y, RankedColumns.of(COLUMNS, x[None], y[None, :, 2]), generator


def planted(y, label, generator):
    """Each label has its own equation, with little noise."""
    equations = torch.tensor([[2, 0, 1], [-2, 1, 0], [0, -3, -1], [1, 3, 2]]).double()
    z = (y * equations[label.long()]).sum(-1) + 0.02 * torch.randn(ROWS, generator=generator)
    return z, standard(y, z)


def standard(y, z):
    return StandardRows.of(y[None], z[None], y[None, :, 2], None, Normal(), None)


def growth(max_segments):
    return Growth(torch.arange(ROWS)[None], *torch.tensor([[5], [3], [LEAST]]), max_segments)


def every_split(x, inside):
    """The first child of every threshold and set of categories that leaves both children enough of the rows."""
    sides = [x[:, column] <= value for column in (0, 1) for value in range(9)]
    sets = (each for size in (1, 2, 3) for each in itertools.combinations(range(3), size))
    sides += [torch.isin(x[:, 2], torch.tensor(each)) for each in sets]
    return [side & inside for side in sides if min((side & inside).sum(), (~side & inside).sum()) >= LEAST]


def squared_error(y, z, parts):
    """The total squared residual if each part has its own least squares."""
    return sum(float((z[p] - y[p] @ torch.linalg.lstsq(y[p], z[p]).solution).square().sum()) for p in parts)


def as_sets(parts):
    return {frozenset(part.nonzero()[:, 0].tolist()) for part in parts}


def tree_of(splits, cells, rows):
    """A tree from (node, column, ranks of the first child). Split j has the children 2j and 2j + 1."""
    nodes, columns, ranks = zip(*splits, strict=True)
    holds = torch.tensor([[rank in each for rank in range(cells.ranks)] for each in ranks])
    seen = torch.stack([cells.rank[column].bincount(minlength=cells.ranks) > 0 for column in columns])
    tests = NodeTests(torch.tensor(columns), holds, seen, holds[:, :-1].sum(-1, keepdim=True).expand(-1, 2))
    tiles, zeros = RowTiles.of(torch.arange(ROWS), torch.zeros(ROWS), 1), torch.zeros(len(nodes)).long()
    root = NodeRows.of(rows, tiles, tiles.real).fitted(constant := NodeFits.constant(rows), constant.coefficients, 3)
    members, answers = {-1: torch.ones(ROWS).bool()}, holds.gather(1, cells.rank[tests.column].long())
    for split, node in enumerate(nodes):
        members |= {2 * split: members[node] & answers[split], 2 * split + 1: members[node] & ~answers[split]}
    own = [torch.linalg.pinv(rows.y[0, each]) @ rows.z[0, each] for each in list(members.values())[1:]]
    made = Splits(zeros, zeros - 1, torch.tensor(nodes), zeros, tests, torch.stack(own).view(len(nodes), 2, 1, -1))
    return Trees(made, zeros[:, None] == 0, torch.zeros(1, 1), root, torch.tensor([100.0]))


def parts_of(found, cells):
    segment = found.segment[0, found.leaves(cells)[0]]
    return as_sets(segment == each for each in segment.unique())


@SEEDS
def test_the_scan_finds_the_cut_with_the_largest_score_statistic(seed):
    x, y, cells, generator = table(seed)
    leaves = torch.stack([x[:, 2] < 2, x[:, 2] >= 2])
    tiles, score = RowTiles.of(torch.arange(ROWS), leaves[1], 2), y[:, :2] + (x[:, :2] > 3)
    information = torch.rand(ROWS, 2, generator=generator).double() / ROWS
    terms = tiles.take(torch.cat([score, information, y[:, 2:]], -1)) * tiles.real[..., None]
    rating, _, first_bins = scanned(tiles, terms.float(), cells, torch.tensor([LEAST] * 2))

    def statistic(first, inside):
        ridge = 1 - information[inside].sum(0) + 1e-3
        sides = (first & inside, ~first & inside)
        return float(sum((score[side].sum(0) ** 2 / (information[side].sum(0) + ridge)).sum() for side in sides))

    for (leaf, inside), column in itertools.product(enumerate(leaves), (0, 1)):
        cuts = [x[:, column] <= value for value in range(9)]
        allowed = [cut for cut in cuts if min((cut & inside).sum(), (~cut & inside).sum()) >= LEAST]
        best = max(statistic(cut, inside) for cut in allowed)
        assert rating[leaf, column].item() == pytest.approx(best, rel=1e-4)
        assert statistic(first_bins[leaf, column][cells.bin[column].long()], inside) == pytest.approx(best)


@SEEDS
@pytest.mark.parametrize("column", range(3))
def test_a_node_gets_the_test_with_the_least_regret(seed, column):
    x, y, cells, _ = table(seed, missing=0.1)
    cell, regret = x[:, column], y[:, 0] + (x[:, column] > 1.5).double() - 0.5
    if column == 2:
        sets = (each for size in range(5) for each in itertools.combinations(range(4), size))
        sides = [torch.isin(cell, torch.tensor(each)) for each in sets]
    else:
        sides = [cell < value for value in range(11)]
    sides += [side | cell.isnan() for side in sides]
    best = min(regret[side].sum() for side in sides if LEAST <= side.sum() <= ROWS - LEAST)
    columns, least = torch.tensor([[column], [LEAST]])
    place = cells.places(columns, torch.tensor([0]), torch.arange(ROWS))
    tests, is_valid = cells.best_tests(columns, place, 1000 * regret, torch.ones_like(regret), least)
    assert is_valid.item()
    torch.testing.assert_close(regret[tests.holds.take(place)].sum(), best)


@SEEDS
def test_the_tree_has_the_best_leaves_of_all_trees_with_two_splits(seed):
    x, y, cells, generator = table(seed)
    z, rows = planted(y, torch.where(x[:, 0] <= 3 + seed, 0, 1 + x[:, 2] % 2), generator)
    everyone = torch.ones(ROWS).bool()
    trees = [
        (first, side & ~first, ~side)
        for root in every_split(x, everyone)
        for side in (root, ~root)
        for first in every_split(x, side)
    ]
    best = min(trees, key=lambda leaves: squared_error(y, z, leaves))
    assert parts_of(Partition.of(grown(rows, cells, growth(3)), ROWS), cells) == as_sets(best)


def test_looking_ahead_finds_the_tree_that_the_best_single_split_misses():
    a, b, noise, chance = torch.rand(4, ROWS, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    is_high = (a > 0.35) ^ (b > 0.35)
    # The last column is a poor guide to the target, but alone it is a better one than either true column.
    x, ones = torch.stack([a, b, 1.0 * (is_high ^ (chance < 0.25))], -1)[None], torch.ones(1, ROWS).double()
    rows = StandardRows.of(ones[..., None], (is_high + 0.05 * noise)[None], ones, None, Normal(), None)
    cells = RankedColumns.of(clr.Columns(3), x, ones)

    def columns(rivals):
        trees = grown(rows, cells, replace(growth(4), rivals=torch.tensor([rivals])))
        return trees.splits.tests.column[trees.kept[:, 0]].tolist()

    assert columns(1)[0] == 2
    assert columns(3) in ([0, 1, 1], [1, 0, 0])


@SEEDS
def test_no_tree_grows_where_one_equation_holds(seed):
    _, y, cells, generator = table(seed)
    trees = grown(planted(y, torch.zeros(ROWS), generator)[1], cells, growth(6))
    assert trees is None or not trees.kept.any()


@SEEDS
@pytest.mark.parametrize(("equations", "max_segments"), [((0, 1, 1, 0), 4), ((0, 1, 2, 0), 4), ((0, 1, 2, 0), 3)])
def test_leaves_merge_into_the_best_of_all_groupings(seed, equations, max_segments):
    x, y, cells, generator = table(seed)
    quadrant = 2 * (x[:, 0] > 4) + (x[:, 1] > 4)
    z, rows = planted(y, torch.tensor(equations)[quadrant], generator)
    labellings = (torch.tensor(each)[quadrant] for each in itertools.product(range(4), repeat=4))
    groupings = [[label == each for each in label.unique()] for label in labellings]
    best = min(groupings, key=lambda parts: ROWS * math.log(squared_error(y, z, parts)) + 30 * len(parts))
    # The last test starts one rank away from the true edge.
    tree = tree_of([(-1, 0, range(5)), (0, 1, range(5)), (1, 1, range(6))], cells, rows)
    assert parts_of(Merging(rows, cells, tree, growth(max_segments)).partition(), cells) == as_sets(best)


@SEEDS
def test_merged_leaves_get_their_joint_equation_though_the_larger_leaf_lacks_a_slope(seed):
    x, y, cells, generator = table(seed)
    is_middle = (x[:, 0] > 4) & (x[:, 0] <= 6)
    y[x[:, 0] <= 4, 0] = 0
    rows = planted(y, is_middle, generator)[1]
    tree = tree_of([(-1, 0, range(5)), (1, 0, range(7))], cells, rows)
    # A robust refit that started from the first leaf's equation would take the last leaf for outliers.
    merging = Merging(rows, cells, tree, growth(2))
    found = merging._merged(*merging._refitted(Partition.of(tree, ROWS)))
    assert parts_of(found, cells) == as_sets([is_middle, ~is_middle])
    # A column is 0 throughout, and the default driver's answer to that varies from run to run.
    joint = torch.linalg.lstsq(rows.y[0, ~is_middle], rows.z[0, ~is_middle], driver="gelsd").solution[:, 0]
    own = found.segment[0, found.leaves(cells)[0, ~is_middle][0]]
    torch.testing.assert_close(found.coefficients[0, own, 0], joint, atol=0.02, rtol=0)


@SEEDS
def test_past_max_segments_the_two_most_alike_leaves_merge(seed):
    x, y, cells, generator = table(seed)
    leaves = [x[:, 0] <= 2, (x[:, 0] > 2) & (x[:, 0] <= 6), x[:, 0] > 6]
    z = planted(y, leaves[1], generator)[0] + 0.5 * y[:, 0] * leaves[2]
    rows = standard(y, z)
    best = min(([leaf, ~leaf] for leaf in leaves), key=lambda parts: squared_error(y, z, parts))
    tree = tree_of([(-1, 0, range(3)), (1, 0, range(7))], cells, rows)
    assert parts_of(Merging(rows, cells, tree, growth(3)).partition(), cells) == as_sets(leaves)
    assert parts_of(Merging(rows, cells, tree, growth(2)).partition(), cells) == as_sets(best)


@SEEDS
@pytest.mark.parametrize("part", ["low values", "high values", "categories", "two parts"])
def test_a_part_of_a_leaf_joins_the_segment_whose_equation_it_follows(seed, part):
    x, y, cells, generator = table(seed)
    parts = {"low values": x[:, 1] <= 1, "high values": x[:, 1] > 7, "categories": x[:, 2] == 2}
    parts["two parts"] = parts["high values"] | (x[:, 0] > 8)
    inside = (x[:, 0] <= 2) | parts[part]
    rows = planted(y, inside, generator)[1]
    found = Merging(rows, cells, tree_of([(-1, 0, range(3))], cells, rows), growth(2)).partition()
    assert parts_of(found, cells) == as_sets([inside, ~inside])


def listed(found, cells, costs):
    """The terms of each condition, given each row's cost in each leaf."""
    found, thresholds = with_short_thresholds(found, cells)
    paths, turn = ordered(found, found.answers(cells), costs[None].double(), torch.ones(1, ROWS).bool())
    return written(paths, turn, branches(found, cells, thresholds))[0]


def five_leaves(seed, missing):
    """A tree in which missing cells take the first branch of one test and the second of the others."""
    x, y, cells, _ = table(seed, missing)
    splits = [(-1, 0, range(4 + seed)), (0, 1, range(6)), (1, 1, {0, 1, 2, cells.ranks - 1}), (5, 2, {0, 3})]
    return x, splits, cells, Partition.of(tree_of(splits, cells, standard(y, y[:, 0])), ROWS)


@SEEDS
def test_each_leaf_holds_the_rows_that_walk_to_it_and_its_terms_select_them(seed):
    x, splits, cells, found = five_leaves(seed, missing=0.15)
    walked, nodes = [], [node for node, *_ in splits]
    for row in x.tolist():
        node = -1
        while node in nodes:
            _, column, ranks = splits[split := nodes.index(node)]
            node = 2 * split + ((cells.ranks - 1 if math.isnan(row[column]) else int(row[column])) not in ranks)
        walked.append(node)
    walked = as_sets(torch.tensor(walked) == node for node in set(walked))
    assert parts_of(found, cells) == walked
    (terms,) = written(found.paths, found.segment, branches(found, cells, with_short_thresholds(found, cells)[1]))
    assert as_sets(Condition(each, COLUMNS)(x) for each in terms) == walked


@SEEDS
@pytest.mark.parametrize("missing", [0.0, 0.15])
def test_the_list_gives_every_row_its_segment_and_has_nothing_to_spare(seed, missing):
    x, _, cells, found = five_leaves(seed, missing)
    found = replace(found, segment=torch.tensor([[0, 1, 2, 2, 0]]))
    conditions = listed(found, cells, 100.0 * (found.segment.mT != found.segment[0, found.leaves(cells)]))

    def assigned(conditions):
        return as_sets(memberships([conditions], COLUMNS, x[None])[0])

    assert assigned(conditions) == (segments := parts_of(found, cells))
    for place, terms in enumerate(conditions):
        for term in terms:
            others = [each for each in terms if each != term]
            shorter = [[*others, term[:slot] + term[slot + 1 :]] for slot in range(len(term))]
            for fewer in filter(None, [others, *shorter]):
                assert assigned([*conditions[:place], fewer, *conditions[place + 1 :]]) != segments


def test_a_literal_goes_if_the_rows_that_it_keeps_out_fit_about_as_well():
    _, y, cells, _ = table(0)
    found = Partition.of(tree_of([(-1, 0, range(5)), (0, 1, range(9))], cells, standard(y, y[:, 0])), ROWS)
    found, lengths = replace(found, segment=torch.tensor([[0, 1, 0]])), []
    beyond, inside, edge = found.leaves(cells) == torch.arange(3)[:, None]
    for total in (3.0, 5.0):  # what the rows of the edge would lose in the inner segment, beside a tolerance of 4
        costs = torch.stack([100.0 * inside, 100.0 * beyond + total * edge / edge.sum(), 100.0 * inside])
        (terms,) = listed(found, cells, costs)
        lengths.append(sum(map(len, terms)))
    assert lengths == [1, 2]
