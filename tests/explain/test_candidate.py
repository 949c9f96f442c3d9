from dataclasses import replace

import pytest
import torch

from torch_clr import Candidate, Columns, Condition, Split
from torch_clr.explain import candidate_shapley, shapley


def problem(terms):
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(9, 4, generator=generator) < 0.5
    y = torch.randn(11, 3, generator=generator, dtype=torch.float64)
    return Candidate(Condition(terms), y[9], torch.zeros(()), torch.ones(()), y[9]), x, y[:9], y[10]


@pytest.mark.parametrize("terms", [[], [[]], [[(0, True), (2, False)], [(1, True), (2, True), (3, False)]]])
def test_matches_enumeration(terms):
    candidate, x, y, otherwise = problem(terms)

    def model(rows):
        holds = candidate.condition(rows[:, :4].bool())
        return torch.where(holds, rows[:, 4:] @ candidate.weights, rows[:, 4:] @ otherwise)

    result = candidate_shapley(candidate, x[:5], y[:5], x[5:], y[5:], otherwise=otherwise)
    expected = shapley(model, *torch.cat([x, y], 1).split(5), "exact")
    torch.testing.assert_close(result.values, expected.values, atol=1e-12, rtol=0)
    torch.testing.assert_close(result.base_value, expected.base_value)
    assert result.names == ("x0", "x1", "x2", "x3", "y0", "y1", "y2")


def test_bad_input_is_named():
    candidate, x, y, _ = problem([[(3, True)]])
    with pytest.raises(ValueError, match=r"baseline_x and baseline_y must have the shapes"):
        candidate_shapley(candidate, x, y, x[0], y[0])
    with pytest.raises(ValueError, match="at least 4 attributes"):
        candidate_shapley(candidate, x[:, :3], y, x, y)


def test_real_columns_with_a_range_a_set_and_missing_cells_match_enumeration():
    columns = Columns(["age", "town", "size", "idle"], categorical=["town"])
    ranged = [Split(0, ">", 0), Split(0, "<=", 2), Split(1, "in", (1, 3))]
    condition = Condition([ranged, [Split(2, "missing")], [Split(1, "not in", (0, 1)), Split(2, ">", 2)]], columns)
    candidate, _, y, otherwise = problem([])
    candidate = replace(candidate, condition=condition)
    x = torch.randint(4, (9, 4), generator=torch.Generator().manual_seed(1)).double()
    x[:3, :2], x[[3, 8], 2], x[4, 1] = torch.tensor([[0.0, 1], [1, 3], [3, 1]]), torch.nan, torch.nan

    def model(rows):
        cells = rows[:, :4].where(rows[:, :4] >= 0, torch.nan)
        return torch.where(condition(cells), rows[:, 4:] @ candidate.weights, rows[:, 4:] @ otherwise)

    result = candidate_shapley(candidate, x[:5], y[:5], x[5:], y[5:], otherwise=otherwise)
    expected = shapley(model, *torch.cat([x.nan_to_num(-1), y], 1).split(5), "exact")
    torch.testing.assert_close(result.values, expected.values, atol=1e-12, rtol=0)
    assert result.names == (*columns.names, "y0", "y1", "y2")
    with pytest.raises(ValueError, match="to match columns"):
        candidate_shapley(candidate, x[:, :3], y, x, y)
