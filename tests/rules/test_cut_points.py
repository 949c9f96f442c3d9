import numpy as np
import pytest
import torch

from torch_clr.rules.thresholds import short_thresholds


def short(below, above, is_date=False):
    return short_thresholds(*torch.tensor([below, above], dtype=torch.float64), torch.tensor(is_date)).item()


@pytest.mark.parametrize(
    ("below", "above", "expected"),
    [(0.123, 0.456, 0.3), (-0.2, 0.7, 0), (1234, 1987, 1600), (2, 3, 2), (0.29, 0.3, 0.295), (1e-9, 3e-9, 2e-9)],
)
def test_thresholds_are_short(below, above, expected):
    assert short(below, above) == expected


def test_a_date_is_cut_at_a_whole_day_or_hour():
    assert short(100.2, 103.9, True) == 102
    assert short(100.2, 100.3, True) == 100.25


def test_any_gap_holds_its_threshold():
    rng = np.random.default_rng(0)
    below = rng.normal(size=2000) * 10.0 ** rng.integers(-200, 200, 2000)
    above = np.maximum(below + np.abs(below) * 10.0 ** rng.uniform(-18, 2, 2000), np.nextafter(below, np.inf))
    found = short_thresholds(torch.tensor(below), torch.tensor(above), torch.zeros(2000, dtype=torch.bool)).numpy()
    assert ((below <= found) & (found < above)).all()


def test_tenths_stay_on_their_side_in_float32_and_as_products():
    tenths = torch.arange(-40, 200, dtype=torch.float64)
    copies = [tenths / 10, tenths * 0.1, (tenths / 10).float().double()]
    for trained in copies:
        found = short_thresholds(trained[:-1], trained[1:], torch.zeros(239, dtype=torch.bool))
        assert found.tolist() == ((tenths[:-1] * 10 + 5) / 100).tolist()
        assert all(((cells[:-1] < found) & (found < cells[1:])).all() for cells in copies)
