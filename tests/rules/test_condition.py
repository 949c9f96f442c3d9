import itertools
import math
import random

import pytest
import torch

import torch_clr as clr
from torch_clr.rules.rule_model import GatedLinear

CUBE = torch.tensor(list(itertools.product([False, True], repeat=4)))


@pytest.mark.parametrize("seed", range(30))
def test_simplifying_and_printing_keep_the_truth_table(seed):
    draw = random.Random(seed)
    terms = [[(draw.randrange(4), draw.random() < 0.5) for _ in range(draw.randint(1, 3))] for _ in range(4)]
    expected = [any(all(row[i] == value for i, value in term) for term in terms) for row in CUBE.tolist()]
    condition = clr.Condition(terms)
    assert condition(CUBE).tolist() == expected
    assert [eval(str(condition), {f"x{i}": v for i, v in enumerate(row)}) for row in CUBE.tolist()] == expected
    assert not any(set(a) <= set(b) for a, b in itertools.permutations(condition.terms, 2))
    assert condition == clr.Condition(reversed(terms))


def test_constant_conditions():
    assert str(clr.Condition([[(0, True)], [(0, False)]])) == "True"
    assert str(clr.Condition([[(0, True), (0, False)]])) == "False"
    assert clr.Condition([[]])(CUBE).all()
    assert not clr.Condition([])(CUBE).any()


def test_names():
    assert clr.Condition([[(0, True), (1, False)]]).format(["old", "smoker"]) == "old and not smoker"


@pytest.mark.parametrize(
    ("x", "message"),
    [(CUBE.float(), "Boolean"), (CUBE.numpy(), "torch.Tensor"), (CUBE[:, :2], "at least 4 attributes")],
)
def test_bad_rows(x, message):
    with pytest.raises(ValueError, match=message):
        clr.Condition([[(3, True)]])(x)


def random_terms(rng):
    splits = [clr.Split(0, operator, value) for operator in ("<=", ">") for value in (0.5, 1.5)]
    splits += [clr.Split(1, operator, value) for operator in ("==", "!=") for value in (0, 1, 2)]
    splits += [clr.Split(1, operator, value) for operator in ("in", "not in") for value in ((0, 1), (1, 2, 7))]
    splits += [clr.Split(0, "missing"), clr.Split(1, "missing")]
    return [[rng.choice(splits) for _ in range(rng.randint(1, 3))] for _ in range(rng.randint(1, 4))]


def holds_by_hand(split, row):
    cell = row[split.column]
    if split.operator == "missing" or math.isnan(cell):
        return split.operator == "missing" and math.isnan(cell)
    return eval(f"{cell} {split.operator} {split.value}")


CELLS = list(itertools.product([-1, 0, 1, 2, 7, math.nan], repeat=2))


def test_splits_hold_as_they_read_and_simplifying_keeps_their_rows():
    rng, x = random.Random(0), torch.tensor(CELLS)
    for _ in range(300):
        terms = random_terms(rng)
        expected = [any(all(holds_by_hand(split, row) for split in term) for term in terms) for row in CELLS]
        condition = clr.Condition(terms, clr.Columns(2, categorical=[1]))
        assert condition(x).tolist() == condition.named()(x.numpy()).tolist() == expected
        assert sum(map(len, condition.terms)) <= sum(map(len, terms))
        assert clr.Condition(condition.terms, condition.columns) == condition


def test_real_columns_print_with_names_labels_and_dates():
    columns = clr.Columns(["floor area", "shop", "sold"], {"shop": list("abcdefghij")}, dates={"sold": False})
    split = clr.Split
    terms = [[split(0, ">", 40), split(0, "<=", 75.5), split(0, ">", 3)], [split(1, "!=", 0), split(1, "!=", 2)]]
    condition = clr.Condition([*terms, [split(2, ">", 365)]], columns)
    assert str(condition) == "40 < `floor area` <= 75.5 or shop not in {'a', 'c'} or sold > '1971-01-01'"
    long = clr.Condition([[split(1, "in", range(9))]], columns).named().terms[0]
    assert long.phrases(brief=True) == ["shop in {'a', 'b', 'c', 'd', 'e', 'f', … 3 more}"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: clr.Columns(["a", "a"]), "distinct names"),
        (lambda: clr.Columns(0), "at least 1"),
        (lambda: clr.Columns(["a"], categorical=["b"]), "categorical has 'b'"),
        (lambda: clr.Columns(2, categorical=[True]), "must have 2 entries"),
        (lambda: clr.Split(0, ">=", 1), "operator must be one of"),
        (lambda: clr.Split(0, "in", 1), "takes several codes"),
        (lambda: clr.Condition([[clr.Split(2, ">", 1)]], clr.Columns(2)), "reads column 2"),
        (lambda: clr.Condition([[(0, True)]], clr.Columns(2)), "must all be Splits"),
    ],
)
def test_bad_columns_and_splits_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_a_served_module_loads_any_other_and_keeps_its_thresholds_in_half_precision():
    rng, x, columns = random.Random(1), torch.tensor(CELLS), clr.Columns(2, categorical=[1])
    module = GatedLinear(clr.Condition([[]], columns), torch.ones(1))
    for _ in range(20):
        condition = clr.Condition([*random_terms(rng), [clr.Split(0, ">", 6.9999999)]], columns)
        module.load_state_dict(GatedLinear(condition, torch.ones(1)).state_dict())
        assert module.half().condition == condition
        assert torch.equal(module(x, torch.ones(36, 1).half())[1], condition(x))
    exported = torch.export.export(module.float(), (x, torch.ones(36, 1))).module()
    assert torch.equal(exported(x, torch.ones(36, 1))[1], condition(x))


def test_one_split_holds_as_it_reads_on_tensors_and_arrays():
    rng, x = random.Random(2), torch.tensor(CELLS)
    for split in {split for _ in range(100) for term in random_terms(rng) for split in term}:
        expected = [holds_by_hand(split, row) for row in CELLS]
        assert split.holds(x).tolist() == split.holds(x.numpy()).tolist() == expected
        assert split.holds(x.view(6, 6, 2)).flatten().tolist() == expected
    assert torch.equal(clr.Split(0, "not missing").holds(x), ~x[:, 0].isnan())
    assert not clr.Split(0, "in", ()).holds(x).any()
