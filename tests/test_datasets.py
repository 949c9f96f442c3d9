import numpy as np
import pytest
import torch

import torch_clr as clr


@pytest.mark.parametrize("seed", range(3))
def test_planted_is_what_it_says(seed):
    data = clr.datasets.planted(rows=20_000, mu=0.3, noise=2.0, seed=seed)
    good = data.condition(data.x)
    assert good.sum() == 6000
    assert [len(term) for term in data.condition.terms] == [2] * 4
    assert (data.z - data.y @ data.weights)[good].std() == pytest.approx(2, rel=0.05)
    assert data.z[~good].var() == pytest.approx(100 / 3, rel=0.05)
    assert torch.equal(data.z, clr.datasets.planted(rows=20_000, mu=0.3, noise=2.0, seed=seed).z)


@pytest.mark.parametrize(("make", "mu"), [(clr.datasets.line, 0.25), (clr.datasets.sine, 0.5)])
def test_the_pipeline_recovers_the_small_problems(make, mu):
    data = make()
    best = clr.ConditionalLinearRegression(mu)(data.x, data.y, data.z).best
    assert torch.equal(best.condition(data.x), data.condition(data.x))
    torch.testing.assert_close(best.weights, data.weights, atol=0.03, rtol=0)


def test_rentals_follow_the_stated_tariff():
    flats = clr.datasets.rentals().query("(age > 40 and not lift) or district == 'campus'")
    assert len(flats) / 2000 == pytest.approx(0.43, abs=0.03)
    assert np.std(flats.eval("rent - (180 + 9.5 * area + 40 * rooms - 12 * distance)")) == pytest.approx(25, rel=0.1)


@pytest.mark.parametrize("arguments", [{"rows": 0}, {"mu": 2}, {"noise": -1}, {"attributes": 2, "n_terms": 5}])
def test_bad_arguments(arguments):
    with pytest.raises(ValueError, match=list(arguments)[-1]):
        clr.datasets.planted(**arguments)
