"""The growth, merging and listing of the segments' tree, each against brute force on small cases."""

import itertools
import math

import pytest
import torch

import torch_clr as clr
from torch_clr.families import Normal
from torch_clr.rules.condition import Condition
from torch_clr.search.segments.condition_search import Listing, memberships
from torch_clr.search.segments.node_fits import NodeRows, RowTiles, StandardRows, constant_fits
from torch_clr.search.segments.split_search import NodeTests, RankedColumns, scanned
from torch_clr.search.segments.tree import Tree, grown, partitioned, regrown
from torch_clr.support.tensors import map_tensors

COLUMNS = clr.Columns(["a", "b", "kind"], categorical={"kind": list("pqrs")})
ROWS, LEAST = 400, 15
SEEDS = pytest.mark.parametrize("seed", range(3))


def table(seed, missing=0.0):
    """Two columns of 10 values and one of 4 categories, and `y` with two predictors and an intercept."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.stack([torch.randint(size, (ROWS,), generator=generator) for size in (10, 10, 4)], -1).double()
    x[torch.rand(x.shape, generator=generator) < missing] = math.nan
    y = torch.randn(ROWS, 3, generator=generator, dtype=torch.float64).index_fill(1, torch.tensor(2), 1)
    return x, y, RankedColumns.of(COLUMNS, x, y[:, 2]), generator


def planted(y, label, generator):
    """Each label has its own equation, with little noise."""
    equations = torch.tensor([[2, 0, 1], [-2, 1, 0], [0, -3, -1], [1, 3, 2]]).double()
    z = (y * equations[label.long()]).sum(-1) + 0.02 * torch.randn(ROWS, generator=generator)
    return z, StandardRows.of(y, z, y[:, 2], None, Normal())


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


def tree_of(splits, cells, rows=None):
    """A tree from (parent, column, ranks of the first child), with each node fitted if there are `rows`."""
    parents, columns, ranks = zip(*splits, strict=True)
    holds = torch.tensor([[rank in each for rank in range(cells.ranks)] for each in ranks])
    tests = NodeTests(torch.tensor(columns), holds, holds[:, :-1].sum(-1, keepdim=True).expand(-1, 2))
    if rows is None:
        return Tree(list(parents), tests, None)
    members = Tree(list(parents), tests, None).members(cells)
    return Tree(list(parents), tests, NodeRows.of(rows, members).fitted(constant_fits(rows, members), 3))


@SEEDS
def test_the_scan_finds_the_cut_with_the_largest_score_statistic(seed):
    x, y, cells, generator = table(seed)
    leaves = torch.stack([x[:, 2] < 2, x[:, 2] >= 2])
    tiles, score = RowTiles.of(leaves), y[:, :2] + (x[:, :2] > 3)
    information = torch.rand(ROWS, 2, generator=generator).double() / ROWS
    terms = tiles.take(torch.cat([score, information, y[:, 2:]], -1)) * tiles.real[..., None]
    rating, _, first_bins = scanned(tiles, terms.flatten(0, 1).float(), cells, LEAST)

    def statistic(first, inside):
        ridge = 1 - information[inside].sum(0) + 1e-3
        sides = (first & inside, ~first & inside)
        return float(sum((score[side].sum(0) ** 2 / (information[side].sum(0) + ridge)).sum() for side in sides))

    for (leaf, inside), column in itertools.product(enumerate(leaves), (0, 1)):
        cuts = [x[:, column] <= value for value in range(9)]
        allowed = [cut for cut in cuts if min((cut & inside).sum(), (~cut & inside).sum()) >= LEAST]
        best = max(statistic(cut, inside) for cut in allowed)
        assert rating[leaf, column].item() == pytest.approx(best, rel=1e-4)
        assert statistic(first_bins[leaf, column][cells.bin[column]], inside) == pytest.approx(best)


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
    everyone, sharp = torch.ones(1, ROWS).bool(), torch.tensor([1e-6])
    tests, is_valid = cells.best_tests_on(torch.tensor([column]), everyone, regret[None], sharp, LEAST)
    assert is_valid.item()
    torch.testing.assert_close(regret[cells.answers(tests)[0]].sum(), best)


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
    tree = grown(rows, cells, torch.arange(ROWS), 5, 3, LEAST)
    assert as_sets(tree.members(cells)[tree.leaves]) == as_sets(best)


@SEEDS
def test_no_tree_grows_where_one_equation_holds(seed):
    _, y, cells, generator = table(seed)
    assert grown(planted(y, torch.zeros(ROWS), generator)[1], cells, torch.arange(ROWS), 5, 6, LEAST) is None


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
    tree = tree_of([(0, 0, range(5)), (1, 1, range(5)), (2, 1, range(6))], cells, rows)
    assert as_sets(partitioned(tree, rows, cells, max_segments, LEAST).members(cells)) == as_sets(best)


@SEEDS
def test_past_max_segments_the_two_most_alike_leaves_merge(seed):
    x, y, cells, generator = table(seed)
    leaves = [x[:, 0] <= 2, (x[:, 0] > 2) & (x[:, 0] <= 6), x[:, 0] > 6]
    z = planted(y, leaves[1], generator)[0] + 0.5 * y[:, 0] * leaves[2]
    rows = StandardRows.of(y, z, y[:, 2], None, Normal())
    best = min(([leaf, ~leaf] for leaf in leaves), key=lambda parts: squared_error(y, z, parts))
    tree = tree_of([(0, 0, range(3)), (2, 0, range(7))], cells, rows)
    assert as_sets(partitioned(tree, rows, cells, 3, LEAST).members(cells)) == as_sets(leaves)
    assert as_sets(partitioned(tree, rows, cells, 2, LEAST).members(cells)) == as_sets(best)


@SEEDS
def test_the_second_tree_begins_with_the_split_of_least_gini_impurity(seed):
    x, _, cells, _ = table(seed)
    label = torch.where(x[:, seed % 2] <= 4, 0, 1 + (x[:, 2] == 0))
    shares = torch.eye(3).double()[label]

    def impurity(first):
        return sum((shares[side] - shares[side].mean(0)).square().sum() for side in (first, ~first))

    best = min(every_split(x, torch.ones(ROWS).bool()), key=impurity)
    tree = regrown(tree_of([(0, 0, range(1))], cells), cells, shares, 8, LEAST)
    members = tree.members(cells)
    assert as_sets(members[1:3]) == as_sets([best, ~best])
    assert as_sets(members[tree.leaves]) == as_sets(shares.T.bool())


def listed_tree(seed, missing):
    """A tree of five leaves, in which missing cells take the first branch of one test and the second of the others."""
    x, _, cells, _ = table(seed, missing)
    splits = [(0, 0, range(4 + seed)), (1, 2, {0, 3}), (2, 1, {0, 1, 2, cells.ranks - 1}), (6, 0, range(8))]
    tree = tree_of(splits, cells)
    return x, tree, tree.members(cells), cells.branches(tree.tests)


@SEEDS
def test_each_node_holds_the_rows_that_walk_to_it_and_its_terms_select_them(seed):
    x, tree, members, branches = listed_tree(seed, missing=0.15)
    walked = torch.zeros_like(members)
    for row, cells in enumerate(x.tolist()):
        walked[node := 0, row] = True
        while node in tree.parents:
            split = tree.parents.index(node)
            test = map_tensors(lambda values, split=split: values[split], tree.tests)
            rank = -1 if math.isnan(cells[test.column]) else int(cells[test.column])
            walked[node := 2 * split + (1 if test.holds[rank] else 2), row] = True
    assert torch.equal(members, walked)
    paths = Listing(x, torch.zeros(1, ROWS)).paths(tree.parents, branches)
    assert torch.equal(torch.stack([Condition(terms, COLUMNS)(x) for terms in paths]), walked)


@SEEDS
@pytest.mark.parametrize("missing", [0.0, 0.15])
def test_the_list_gives_every_row_its_segment_and_has_nothing_to_spare(seed, missing):
    x, tree, members, branches = listed_tree(seed, missing)
    leaves = [[3, 8], [4], [5, 7]]
    segments = torch.stack([members[each].any(0) for each in leaves])
    listing = Listing(x, 100.0 * ~segments)
    paths = listing.paths(tree.parents, branches)
    found = listing.ordered([[term for leaf in each for term in paths[leaf]] for each in leaves])

    def assigned(conditions):
        return as_sets(memberships([Condition(terms, COLUMNS) for terms in conditions], x))

    assert assigned(found) == as_sets(segments)
    for place, terms in enumerate(found):
        for term in terms:
            others = [each for each in terms if each != term]
            shorter = [[*others, term[:slot] + term[slot + 1 :]] for slot in range(len(term))]
            for fewer in filter(None, [others, *shorter]):
                assert assigned([*found[:place], fewer, *found[place + 1 :]]) != as_sets(segments)


def test_a_literal_goes_if_the_rows_that_it_keeps_out_fit_about_as_well():
    x, _, cells, _ = table(0)
    tree = tree_of([(0, 0, range(5)), (1, 1, range(9))], cells)
    members, lengths = tree.members(cells), []
    for total in (3.0, 5.0):  # what the rows of node 4 would lose in the first segment, beside a tolerance of 4
        costs = torch.stack([100.0 * members[2] + total * members[4] / members[4].sum(), 100.0 * members[3]])
        listing = Listing(x, costs)
        paths = listing.paths(tree.parents, cells.branches(tree.tests))
        (terms,) = listing.ordered([paths[3], paths[2] + paths[4]])
        lengths.append(sum(map(len, terms)))
    assert lengths == [1, 2]
