"""Objectives that are written outside the package, with public names only."""

import pickle

import pytest
import torch

import torch_clr as clr

COLUMNS = clr.Columns(["a", "b", "c", "d"])


class CoefficientDiffers(clr.Objective):
    """Where one coefficient differs: what a row gains if only that one takes the rule's value."""

    total = True

    def __init__(self, place):
        self.place = place

    def costs(self, fit):
        change = (fit.weights - fit.overall.weights)[..., self.place, None]
        residual = fit.z - fit.overall.linear
        return (residual - change * fit.y[..., self.place]).square() - residual.square()


class TreatmentHelps(clr.Objective):
    row_data = ("treated",)

    def costs(self, fit):
        return (0.5 - fit.row_data["treated"]) * (fit.z - fit.overall.linear)


class Costing(clr.Objective):
    def __init__(self, costs):
        self.costs = costs


def module(objective, columns=COLUMNS, mu=0.2, **settings):
    return clr.ConditionalLinearRegression(mu, search=clr.ColumnSearch(columns, objective=objective, **settings))


def table(batch, rows, columns=4):
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(*batch, rows, columns, generator=generator).double()
    y, noise = torch.randn(*batch, rows, 4, generator=generator).double().split([3, 1], -1)
    y[..., 2] = 1
    return x, y, 0.3 * noise[..., 0], torch.rand(*batch, rows, generator=generator) < 0.5


def jaccard(found, planted):
    return (found & planted).sum(-1) / (found | planted).sum(-1)


def test_one_coefficient_is_followed_beside_a_larger_change_in_a_batch_of_samples():
    x, y, noise, _ = table((3,), 4000)
    small, large = (x[..., 0] > 0.5) & (x[..., 1] <= 0.55), x[..., 2] > 0.6
    z = y[..., 0] * (1 + torch.tensor([[1], [-1], [1]]) * small) + y[..., 1] * (1 + 2 * large) + noise
    result = module(CoefficientDiffers(0), max_search_rows=2000)(x, y, z)
    assert result.searched_rows == 2000
    assert (jaccard(result.covers(x)[:, 0], small) > 0.9).all()
    assert (
        result[1].best.condition == module(CoefficientDiffers(0), max_search_rows=2000)(x[1], y[1], z[1]).best.condition
    )
    for objective in ("gain", CoefficientDiffers(1)):
        assert jaccard(module(objective, max_search_rows=2000)(x[0], y[0], z[0]).covers(x[0])[0], large[0]) > 0.9


def test_row_data_follow_their_rows_through_batches_folds_samples_and_chunks():
    x, y, noise, treated = table((), 2400)
    treated, planted = torch.stack([treated, treated.roll(1)]), torch.stack([x[:, 0] > 0.7, x[:, 3] <= 0.3])
    z, folds = y[:, 0] + treated * planted + noise, torch.arange(2400) % 3 != torch.arange(2)[:, None, None]
    search = module(TreatmentHelps(), max_search_rows=1500)
    result = search(x, y, z, folds, row_data={"treated": treated})
    assert (jaccard(result.covers(x)[..., 0, :], planted) > 0.9).all()
    chunks = [(x[at], y[at], z[0, at], None, None, {"treated": treated[0, at]}) for at in torch.arange(2400).split(700)]
    whole = search(x, y, z[0], row_data={"treated": treated[0]})
    assert pickle.loads(pickle.dumps(search)).stream(chunks).best.condition == whole.best.condition


def test_a_wide_table_is_screened_by_the_objective_itself():
    x, y, noise, treated = table((), 600, columns=30)
    z = 2 * treated * (x[:, 27] > 0.7) + noise
    with pytest.warns(clr.FitWarning, match="wide"):
        result = module(TreatmentHelps(), clr.Columns(30), policy=clr.SearchPolicy(max_columns=4))(
            x, y, z, row_data={"treated": treated}
        )
    assert jaccard(result.covers(x)[0], x[:, 27] > 0.7) > 0.9


def test_boolean_attributes_take_row_data_too():
    x, y, noise, treated = table((), 600)
    x = x > 0.5
    found = clr.ConditionalLinearRegression(0.2, objective=TreatmentHelps())
    best = found(x, y, 2 * treated * (x[:, 0] & ~x[:, 2]) + noise, row_data={"treated": treated}).best
    assert torch.equal(best.condition(x), x[:, 0] & ~x[:, 2])


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_the_costs_unit_does_not_matter_and_the_target_keeps_its_offset(unit):
    x, y, noise, _ = table((), 300)
    z, seen = 1e6 + (x[:, 1] > 0.7) + noise / 3, []

    def costs(fit):
        seen.append(fit.z.min())
        return -unit * fit.z

    assert jaccard(module(Costing(costs))(x, y, z).covers(x)[0], x[:, 1] > 0.7) > 0.95
    assert set(map(float, seen)) == {z.min().item()}


def test_an_objective_may_compare_the_covered_rows_with_the_others():
    def costs(fit):
        others = (fit.z * ~fit.covered).sum(-1, keepdim=True) / (~fit.covered).sum(-1, keepdim=True)
        return others - fit.z

    x, y, noise, _ = table((), 300)
    assert jaccard(module(Costing(costs))(x, y, (x[:, 1] > 0.7) + noise / 3).covers(x)[0], x[:, 1] > 0.7) > 0.95


@pytest.mark.parametrize(
    ("objective", "row_data", "message"),
    [
        (TreatmentHelps(), None, r"must be a dict with the keys \['treated'\]"),
        (TreatmentHelps(), {"treated": torch.ones(5)}, r"row_data\['treated'\] must have shape"),
        (TreatmentHelps(), {"treated": torch.full((60,), torch.inf)}, r"row_data\['treated'\] must be finite"),
        ("gain", {"treated": torch.ones(60)}, "row_data must be left out"),
        (Costing(lambda fit: torch.ones(60)), None, "Costing.costs must return a tensor of shape"),
        (Costing(lambda fit: (fit.z - fit.linear).log()), None, "must be finite on every row"),
        (TreatmentHelps, None, "an instance of clr.Objective"),
    ],
)
def test_mistakes_are_named(objective, row_data, message):
    with pytest.raises(ValueError, match=message):
        module(objective)(*table((), 60)[:3], row_data=row_data)


def test_what_would_have_no_effect_is_refused():
    x, y, z, treated = table((), 60)
    with pytest.raises(ValueError, match="list regression would have no effect"):
        module(TreatmentHelps(), list_regression=True)
    with pytest.raises(ValueError, match="row_data is for"):
        clr.ConditionalLinearRegression(0.5)(x > 0.5, y, z, row_data={"treated": treated})
    with pytest.raises(ValueError, match="objective of your own goes to"):
        clr.ConditionalRegressor(objective=TreatmentHelps()).fit(x.numpy(), z.numpy())
