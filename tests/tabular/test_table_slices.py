import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import torch_clr as clr
from torch_clr.tabular.table_slices import _mean_estimate, _p_value

FLATS = clr.datasets.rentals(rows=1200)
INSIDE = ((FLATS.age > 40) & ~FLATS.lift).to_numpy()
COSTS = np.random.default_rng(0).exponential(1 + 4 * INSIDE)


def test_it_finds_measures_and_prints_a_planted_slice():
    found = pickle.loads(pickle.dumps(clr.tabular.find_slice(FLATS, COSTS, 0.1)))
    covered = found.covers(FLATS[FLATS.columns[::-1]])
    assert (found.covers(FLATS[list(found.condition.named().names)]) == covered).all()
    assert covered.tolist() == FLATS.eval(str(found.condition)).tolist()
    assert INSIDE[covered].mean() > 0.95
    assert (found.mean, found.overall, found.coverage) == pytest.approx(
        (COSTS[covered].mean(), COSTS.mean(), covered.mean())
    )
    assert found.overall < found.held_out.low < 5 < found.held_out.high
    assert "unlikely to be chance" in str(found)
    assert "Too few of its rows" in str(clr.tabular.find_slice(FLATS, COSTS, 0.1, confirm=None))


def test_costs_and_weights_may_be_tensors_in_a_graph():
    costs, weight = torch.tensor(COSTS, requires_grad=True).bfloat16(), torch.ones(1200, requires_grad=True)
    found = clr.tabular.find_slice(FLATS, costs, sample_weight=weight)
    assert found.mean == pytest.approx(COSTS[found.covers(FLATS)].mean(), rel=0.01)


def test_the_held_out_costs_have_no_say_in_the_condition():
    kept_back = np.random.default_rng(3).permutation(len(FLATS))[:360]
    changed = COSTS.copy()
    changed[kept_back] = 100 * FLATS.distance[kept_back]
    first, second = (clr.tabular.find_slice(FLATS, costs, random_state=3) for costs in (COSTS, changed))
    assert first.condition == second.condition
    assert second.held_out.value == pytest.approx(changed[kept_back][second.covers(FLATS)[kept_back]].mean())


def test_noise_is_seldom_claimed_and_the_coverage_holds_on_all_rows():
    random, claims = np.random.default_rng(0), 0
    for trial in range(12):
        frame, weight = pd.DataFrame(random.normal(size=(200, 2))), random.integers(3, size=200)
        found = clr.tabular.find_slice(
            frame, random.lognormal(size=200), 0.2, worst=trial % 2 == 0, sample_weight=weight
        )
        assert weight @ found.covers(frame) >= 0.2 * weight.sum() - 1e-6
        assert found.is_confirmed != ("could be chance" in str(found))
        claims += found.is_confirmed
    assert claims <= 1


def test_the_p_value_is_that_of_an_exact_permutation_test():
    random = np.random.default_rng(0)
    values, inside = random.lognormal(size=14), np.arange(14) < 5

    def welch(first, second, axis):
        spread = sum(each.var(axis) / each.shape[axis] for each in (first, second))
        return (first.mean(axis) - second.mean(axis)) / np.sqrt(spread)

    exact = stats.permutation_test((values[inside], values[~inside]), welch, alternative="greater").pvalue
    assert _p_value(values, np.ones(14), inside, np.arange(14), random) == pytest.approx(exact, abs=0.03)


def test_the_interval_holds_the_mean_of_skewed_costs():
    samples = np.random.default_rng(0).exponential(size=(1000, 40))
    intervals = [_mean_estimate(costs, np.ones(40), np.arange(40)) for costs in samples]
    assert np.mean([each.high < 1 for each in intervals]) < 0.04
    assert np.mean([each.low > 1 for each in intervals]) < 0.03


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"costs": COSTS[:5]}, "one value for each of the 1200 rows"),
        ({"costs": FLATS.district}, "which is not a number, and a cost must be one"),
        ({"costs": np.where(INSIDE, np.nan, 1)}, "row 0 .* holds nan, but a cost must not be missing"),
        ({"sample_weight": -COSTS}, "a weight must be zero or more"),
        ({"sample_weight": 0 * COSTS}, "no rows whose weight"),
        ({"confirm": 1}, "confirm must be"),
        ({"condition_on": ["agee"]}, "agee"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        clr.tabular.find_slice(FLATS, **{"costs": COSTS} | arguments)


@pytest.mark.parametrize("kind", ["copies", "stamped", "jittered", "groups"])
def test_related_rows_confirm_no_slice_of_noise_and_a_real_one_all_the_same(kind):
    rows, confirmed = np.repeat(np.arange(200), 5), 0
    for random in map(np.random.default_rng, range(5)):
        cells, costs = random.normal(size=(200, 4))[rows], random.exponential(size=200)[rows]
        if kind == "stamped":
            cells = np.column_stack([cells, random.random(1000)])
        cells = cells + {"jittered": 0.01, "groups": 0.2}.get(kind, 0) * random.normal(size=cells.shape)
        settings = {"k": 2, "max_terms": 2, "groups": rows if kind == "groups" else None}
        confirmed += clr.tabular.find_slice(cells, costs, **settings).is_confirmed
    assert confirmed <= 1
    assert clr.tabular.find_slice(cells, costs + 4 * (cells[:, 0] > 0.7), **settings).is_confirmed
