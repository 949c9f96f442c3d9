import itertools
import random

import pytest
import torch

import torch_clr as clr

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
