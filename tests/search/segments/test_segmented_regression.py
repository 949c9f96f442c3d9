"""`SegmentedRegression` on planted problems, against closed forms, statsmodels and finite differences."""

import pickle

import pytest
import statsmodels.api as sm
import torch

import torch_clr as clr
from torch_clr.equations import LeastSquares, Quantile

COLUMNS = clr.Columns(["a", "b", "c", "town"], categorical={"town": list("pqrstu")})
SEGMENTED = clr.SegmentedRegression(COLUMNS)


def table(rows, seed):
    """`x`, `y` with three predictors and a last column of ones, and standard normal noise."""
    generator = torch.Generator().manual_seed(seed)
    draws = torch.randn(rows, 7, generator=generator, dtype=torch.float64)
    x = torch.cat([draws[:, :3], torch.randint(6, (rows, 1), generator=generator)], -1)
    return x, torch.cat([draws[:, 3:6], torch.ones(rows, 1)], -1), draws[:, 6]


def two_segments(rows=300, seed=0, noise=0.1):
    x, y, errors = table(rows, seed)
    return x, y, torch.where(x[:, 0] > 0.5, 2 * y[:, 0] + 1, -y[:, 0] + y[:, 1]) + noise * errors


def drawn(family, linear, seed):
    generator, mean = torch.Generator().manual_seed(seed), linear.exp()
    if family == "binary":
        return torch.bernoulli(linear.sigmoid(), generator=generator)
    if family == "poisson":
        return torch.poisson(mean, generator)
    sizes = torch.empty_like(mean).exponential_(generator=generator)
    return mean * sizes if family == "gamma" else torch.poisson(mean.sqrt(), generator) * mean.sqrt() * sizes


def jaccard(found, x, rows):
    """That of the segment which matches the rows best."""
    y, exposure = x.new_zeros(len(x), found.weights.shape[-1]), x.new_ones(len(x)) if found.needs_exposure else None
    members = found.to_rule_model()(x, y, exposure=exposure).membership.mT > 0
    return ((members & rows).sum(-1) / (members | rows).sum(-1)).max()


@pytest.mark.parametrize("seed", range(3))
def test_three_planted_segments_come_back_with_their_or(seed):
    x, y, errors = table(3000, seed)
    planted = ["(a > 0.5 and b <= 0) or town in {'p', 'r'}", "c > 0"]
    weights = torch.tensor([[2.0, 0, 0, 1], [-1, 1, 0, 0], [0, -2, 0, -1]]).double()
    truth = clr.RuleModel(planted, weights, columns=COLUMNS)(x, y)
    found = SEGMENTED(x[:1500], y[:1500], (truth.prediction.detach() + 0.3 * errors)[:1500])
    assert min(jaccard(found, x[1500:], truth.rule[1500:] == rule) for rule in range(3)) >= 0.95
    assert len(found.conditions) == 2
    assert sum(len(term) for condition in found.conditions for term in condition.terms) <= 5


@pytest.mark.parametrize("seed", range(3))
def test_the_tariff_of_the_demo_comes_back_as_one_segment(seed):
    flats = clr.datasets.rentals(seed=seed)
    segment = clr.SegmentedRegressor().fit(flats.drop(columns="rent"), flats.pop("rent")).segment_of(flats)
    has_tariff = flats.eval("(age > 40 and not lift) or district == 'campus'").to_numpy()
    assert ((segment == segment[has_tariff][0]) == has_tariff).all()


def test_flats_with_a_lift_join_the_tariff_whose_first_leaf_has_no_lift():
    matches = 0
    for seed in range(6):
        flats = clr.datasets.rentals(600, seed)
        segment = clr.SegmentedRegressor().fit(flats.drop(columns="rent"), flats.pop("rent")).segment_of(flats)
        has_tariff = flats.eval("(age > 40 and not lift) or district == 'campus'").to_numpy()
        matches += max(((segment == each) == has_tariff).mean() for each in set(segment)) >= 0.99
    assert matches >= 4


def test_noise_that_is_far_larger_on_a_few_rows_seldom_makes_segments():
    x, y, errors = map(torch.stack, zip(*(table(200, seed) for seed in range(100)), strict=True))
    found = SEGMENTED(x, y, y[..., 0] + errors * torch.where(x[..., 0] > 1.2, 6, 1))
    assert (found.coverage[:, 0] < 0.999).sum() <= 3


@pytest.mark.parametrize("family", ["normal", "binary", "poisson"])
def test_one_equation_everywhere_gives_one_segment(family):
    claims = 0
    for seed in range(10):
        x, y, errors = table(300, seed)
        linear = 0.7 * y[:, 0] - 0.4 * y[:, 1]
        z = linear + errors if family == "normal" else drawn(family, linear, seed)
        claims += len(clr.SegmentedRegression(COLUMNS, family=family)(x, y, z).conditions) > 0
    assert claims <= 1


@pytest.mark.parametrize("family", ["binary", "poisson", "gamma", "tweedie"])
def test_a_planted_segment_of_a_family_is_found_and_keeps_its_total(family):
    x, y, errors = table(1500, 1)
    inside, exposure = x[:, 1] > 0, None if family == "binary" else (0.5 * errors).exp()
    linear = torch.where(inside, 0.5 - y[:, 0], y[:, 0] - 0.3) + (0 if exposure is None else exposure.log())
    z = drawn(family, linear, 2)
    found = clr.SegmentedRegression(COLUMNS, family=family)(x, y, z, exposure=exposure)
    assert jaccard(found, x, inside) > 0.9
    model = found.to_rule_model()
    out = model(x, y, exposure=exposure)
    torch.testing.assert_close(out.prediction @ out.membership, z @ out.membership, rtol=2e-3, atol=0)
    torch.testing.assert_close(found.loss, model.loss(x, y, z, exposure=exposure))


def test_a_given_equation_matches_statsmodels_in_each_segment():
    x, y, errors = table(600, 3)
    exposure, weight = (0.3 * errors).exp(), 1 + x[:, 2].abs()
    z = drawn("poisson", torch.where(x[:, 0] > 0, 1 - y[:, 0], y[:, 0]) + exposure.log(), 3)
    found = clr.SegmentedRegression(COLUMNS, family="poisson", equation=LeastSquares())(
        x, y, z, weight, exposure=exposure
    )
    assert len(found.conditions) == 1
    membership = found.to_rule_model()(x, y, exposure=exposure).membership
    for weights, rows in zip(found.weights, membership.mT > 0, strict=True):
        own_z, own_y, years, mass = (each[rows].numpy() for each in (z, y, exposure, weight))
        expected = sm.GLM(own_z, own_y, sm.families.Poisson(), exposure=years, var_weights=mass).fit().params
        torch.testing.assert_close(weights, torch.from_numpy(expected), atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["binary", "poisson", "tweedie"])
def test_separation_and_zeros_give_finite_fits(family):
    x, y, _ = table(200, 4)
    for z in (torch.zeros(200), y[:, 0] > 0, (x[:, 0] > 0) & (y[:, 1] > 0)):
        found = clr.SegmentedRegression(COLUMNS, family=family)(x, y, z.double())
        assert found.weights.abs().max() < 50
        assert abs(found.to_rule_model()(x, y).prediction.sum() - z.sum()) < 1 + 0.02 * z.sum()


def test_missing_cells_can_join_a_segment_or_make_one():
    x, y, errors = table(600, 5)
    x[::4, 0] = torch.nan
    for inside in (x[:, 0].isnan(), x[:, 0].isnan() | (x[:, 0] <= -0.5)):
        found = SEGMENTED(x, y, torch.where(inside, y[:, 0], -y[:, 0]) + 0.05 * errors)
        assert jaccard(found, x, inside) > 0.98
        assert sum(map(len, found.conditions[0].terms)) == 1


def test_equations_keep_only_the_true_predictors_among_their_bends():
    x, y, z = two_segments(600)
    bends = (y[:, :1] - torch.tensor([-0.7, 0, 0.7])).clamp(min=0)
    found = SEGMENTED(x, torch.cat([y, bends], -1), z)
    assert sorted((found.weights[:, [0, 1, 2, 4, 5, 6]] != 0).sum(-1).tolist()) == [1, 2]


def test_the_settings_of_the_default_equation():
    x, y, z = two_segments()
    assert (clr.SegmentedRegression(COLUMNS, select=False)(x, y, z).weights != 0).all()
    assert ((clr.SegmentedRegression(COLUMNS, max_predictors=1)(x, y, z).weights[:, :3] != 0).sum(-1) == 1).all()
    assert clr.SegmentedRegression(COLUMNS, extrapolate=True)(x, y, z).limits is None
    assert clr.SegmentedRegression(COLUMNS, 1)(x, y, z).conditions == ()
    found = SEGMENTED(x, y, z)
    torch.testing.assert_close(found.limits[0], torch.stack(y[found.conditions[0](x)].aminmax(dim=0), -1))


def test_wild_cells_and_targets_do_not_wreck_the_fit():
    x, y, z = two_segments(600)
    clean, dirty_y, dirty_z = z.clone(), y.clone(), z.clone()
    dirty_y[:3, 0], dirty_z[3:6] = -999, 1e5
    found = SEGMENTED(x, dirty_y, dirty_z)
    assert (found.to_rule_model()(x, y).prediction - clean).abs().median() < 0.15


@pytest.mark.parametrize("family", ["poisson", "gamma"])
def test_a_code_where_a_log_link_predicts_little_does_not_flatten_its_slope(family):
    y = torch.randn(600, 2, generator=torch.Generator().manual_seed(0)).double().index_fill(1, torch.tensor(1), 1)
    z = drawn(family, y[:, 0], 1)
    peer = sm.families.Poisson() if family == "poisson" else sm.families.Gamma(sm.families.links.Log())
    expected = sm.GLM(z[6:].numpy(), y[6:].numpy(), peer).fit().params[0]
    y[:6, 0] = -999
    found = clr.SegmentedRegression(clr.Columns(1), 1, family=family)(y[:, :1], y, z)
    assert found.weights[0, 0] == pytest.approx(expected, abs=0.05)


def test_units_and_the_place_of_the_intercept_do_not_matter():
    x, y, z = two_segments()
    moved = (y * torch.tensor([1e6, 1e-6, 1, 1]) + torch.tensor([1e9, 0, -5, 0])).roll(1, -1)
    first, second = SEGMENTED(x, y, z), SEGMENTED(x, moved, 1e4 * z + 1e8, torch.full_like(z, 1e-3))
    assert first.conditions == second.conditions
    expected = 1e4 * first.to_rule_model()(x, y).prediction + 1e8
    torch.testing.assert_close(second.to_rule_model()(x, moved).prediction, expected, atol=1.0, rtol=0)


def test_a_batch_equals_its_problems_without_their_rows_of_weight_zero():
    x, y, z = two_segments()
    weight = torch.stack([torch.arange(300) % 3 > 0, x[:, 0] < 0]).double()
    batch = SEGMENTED(x, y, z, weight)
    assert batch.weights.shape == (2, 2, 4)
    assert batch.coverage[1].tolist() == [1, 0]
    for place, kept in enumerate(weight > 0):
        alone = SEGMENTED(x[kept], y[kept], z[kept])
        assert batch[place].conditions == alone.conditions
        for name in ("weights", "limits", "loss", "coverage"):
            torch.testing.assert_close(getattr(batch[place], name), getattr(alone, name))
    with pytest.raises(ValueError, match="use result"):
        batch.to_rule_model()


@pytest.mark.parametrize("family", ["normal", "poisson"])
def test_each_problem_of_a_mixed_batch_gets_what_it_would_alone(family):
    tables = [table(400, seed) for seed in range(6)]
    x, y, errors = (torch.stack(each) for each in zip(*tables, strict=True))
    x[1, ::5, 0], y[2, :, 1] = torch.nan, 3.0
    linear = y[..., 0] * (x[..., 0] > 0) - y[..., 1] * (x[..., 3] < 2) * (torch.arange(6) % 2)[:, None]
    linear[4] = 0
    z = linear + 0.2 * errors if family == "normal" else drawn(family, 1 + linear / 2, 0)
    weight = 1.0 * (torch.arange(400) < torch.tensor([400, 400, 250, 333, 400, 20])[:, None])
    model, shops = clr.SegmentedRegression(COLUMNS, family=family), torch.arange(400) % 97
    batch = model(x, y, z, weight, blocks=shops)
    assert len({len(batch[place].conditions) for place in range(6)}) >= 3
    for place, kept in enumerate(weight > 0):
        alone = model(x[place, kept], y[place, kept], z[place, kept], blocks=shops[kept])
        assert batch[place].conditions == alone.conditions
        torch.testing.assert_close(batch.predict(x[0], y[0])[place], alone.to_rule_model()(x[0], y[0]).prediction)


def test_given_conditions_skip_the_search_and_an_empty_segment_takes_the_fit_of_all_rows():
    x, y, z = two_segments()
    model = clr.SegmentedRegression(COLUMNS, equation=LeastSquares())
    found = model(x, y, torch.stack([z, -z]), conditions=["b > 0", "a > 100"])
    for weights, rows in zip(found.weights[0], (x[:, 1] > 0, slice(None), x[:, 1] <= 0), strict=True):
        torch.testing.assert_close(weights, torch.linalg.lstsq(y[rows], z[rows]).solution)
    assert found.coverage[1, 1] == 0
    searched = SEGMENTED(x, y, z)
    torch.testing.assert_close(SEGMENTED(x, y, z, conditions=searched.conditions).weights, searched.weights)
    torch.testing.assert_close(
        SEGMENTED(x, y, z, conditions=["a > 100"]).weights.diff(dim=0), torch.zeros(1, 4).double()
    )
    with pytest.raises(ValueError, match="must be a list"):
        model(x, y, z, conditions="b > 0")


def test_each_problem_of_a_batch_may_be_given_its_own_conditions():
    x, y, z = two_segments()
    targets, given = torch.stack([z, -z, 2 * z]), [["b > 0", "a > 0.5"], [], ["a > 0.5"]]
    found = SEGMENTED(x, y, targets, conditions=given)
    alone = [SEGMENTED(x, y, each, conditions=own).predict(x, y) for each, own in zip(targets, given, strict=True)]
    torch.testing.assert_close(found.predict(x, y), torch.stack(alone))
    with pytest.raises(ValueError, match="2 lists, but the batch has 3"):
        SEGMENTED(x, y, targets, conditions=given[:2])


def test_a_held_out_loss_has_gradients_in_the_weights_the_features_and_a_penalty():
    (x, y, z), (new_x, new_y, new_z) = two_segments(60), two_segments(30, seed=1)

    def loss(weight, mixing, penalty):
        model = clr.SegmentedRegression(COLUMNS, equation=clr.equations.Ridge(penalty))
        found = model(x, y * mixing, z, weight, conditions=["a > 0.5"])
        return (found.predict(new_x, new_y * mixing) - new_z).square().mean(-1)

    inputs = 1 + x[:, 1:3].mT.square(), torch.ones(4).double(), torch.tensor(0.3).double()
    assert torch.autograd.gradcheck(loss, [each.requires_grad_() for each in inputs], fast_mode=True)


def test_predict_takes_an_exposure_and_refuses_bad_rows():
    x, y, z = two_segments()
    years = 1 + x[:, 2].abs()
    found = clr.SegmentedRegression(COLUMNS, family="poisson")(x, y, drawn("poisson", z / 2, 0), exposure=years)
    torch.testing.assert_close(found.predict(x, y, years), found.to_rule_model()(x, y, years).prediction)
    assert found.predict(x.expand(2, 3, -1, -1), y, years).shape == (2, 3, 300)
    for rows, message in (((x, y), "fitted with an exposure"), ((x, y[:, :2], years), "the 4 columns of the fit")):
        with pytest.raises(ValueError, match=message):
            found.predict(*rows)


def test_a_quantile_finds_a_segment_that_differs_only_in_its_spread():
    x, y, errors = table(1500, 8)
    z = y[:, 0] + errors * torch.where(inside := x[:, 1] > 0.3, 3.0, 1.0)
    assert not SEGMENTED(x, y, z).conditions
    assert jaccard(clr.SegmentedRegression(COLUMNS, equation=Quantile(0.9))(x, y, z), x, inside) > 0.9


def test_autocast_changes_nothing():
    rows = [each.float() for each in two_segments(noise=1.0)]
    with torch.autocast("cpu", torch.bfloat16):
        cast = SEGMENTED(*rows)
    assert cast.conditions == SEGMENTED(*rows).conditions
    assert torch.equal(cast.weights, SEGMENTED(*rows).weights)


def test_blocks_keep_a_groups_own_level_from_making_segments():
    x, y, errors = table(600, 6)
    shop = torch.arange(600) % 30
    z = y[:, 0] + errors[shop] + 0.1 * errors
    assert SEGMENTED(x[shop], y, z).conditions
    assert not SEGMENTED(x[shop], y, z, blocks=shop).conditions


@pytest.mark.parametrize(("family", "equation"), [("normal", None), ("poisson", None), ("normal", LeastSquares())])
def test_gradients_match_finite_differences(family, equation):
    x, y, z = two_segments(120, noise=0.3)
    z = drawn("poisson", 1 + z / 2, 0) + 0.1 if family == "poisson" else z
    model = clr.SegmentedRegression(COLUMNS, 2, family=family, equation=equation)
    assert model(x, y, z).conditions

    def outputs(y, z, weight):
        found = model(x, y, z, weight)
        return torch.cat([found.weights.flatten(), found.loss[None]])

    inputs = [each.requires_grad_() for each in (y, z, 1 + x[:, 2].square())]
    assert torch.autograd.gradcheck(outputs, inputs, atol=1e-6, rtol=1e-4, fast_mode=True)


def test_the_cells_at_the_ends_of_the_range_keep_their_whole_gradient():
    x, y, z = two_segments(120, noise=0.3)
    model = clr.SegmentedRegression(COLUMNS, 2)
    ends = model(x, y, z).limits[:, 0].flatten()
    rows = torch.isin(y[:, 0], ends).nonzero()[:, 0]
    assert len(rows) == 2

    def outputs(cells):
        found = model(x, y.index_put((rows, torch.zeros_like(rows)), cells), z)
        return found.weights, found.loss

    assert torch.autograd.gradcheck(outputs, y[rows, 0].requires_grad_(), atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("equation", [None, LeastSquares()])
def test_a_stream_is_searched_on_a_sample_and_fitted_on_all_rows(equation):
    x, y, z = two_segments(6000, noise=0.5)
    model = clr.SegmentedRegression(COLUMNS, equation=equation, max_search_rows=600)
    found = model.stream(list(zip(x.split(700), y.split(700), z.split(700), strict=True)))
    torch.testing.assert_close(found.weights, model(x, y, z).weights)
    out = found.to_rule_model()(x, y)
    torch.testing.assert_close(found.loss, (out.prediction - z).square().mean())
    torch.testing.assert_close(found.coverage, out.membership.mean(0))
    # On the sample alone, the mean residual would be about 0.03.
    assert ((out.prediction - z) @ out.membership / out.membership.sum(0)).abs().max() < 1e-3


def test_fallbacks_are_flagged():
    x, y, z = two_segments()
    with pytest.warns(clr.FitWarning, match="can't be fitted from sums"):
        found = clr.SegmentedRegression(COLUMNS, equation=Quantile(), max_search_rows=200)(x, y, z)
    assert found.status == clr.Status.FITTED_ON_SAMPLE
    wide = torch.cat([y, torch.randn(300, 200, generator=torch.Generator().manual_seed(0))], -1)
    with pytest.warns(clr.FitWarning, match="more than 200 predictors"):
        assert clr.SegmentedRegression(COLUMNS, 2)(x, wide, z).status == clr.Status.SCREENED


def test_degenerate_problems_are_fitted_exactly():
    x, y, _ = table(80, 7)
    steps = torch.where(x[:, 0] > 0, 3.0, 1.0).double()
    cases = [(x[:1], y[:1], steps[:1]), (x, y, 0 * steps), (x, y[:, 3:], steps), (x, y[:, :2], 2 * y[:, 0])]
    for own_x, own_y, z in [*cases, (x * torch.nan, y, y[:, 1] + 1), (0 * x, y.repeat(1, 2), y[:, 1])]:
        found = SEGMENTED(own_x, own_y, z)
        torch.testing.assert_close(found.to_rule_model()(own_x, own_y).prediction, z, atol=1e-4, rtol=0)
        assert len(found.conditions) == (z is steps)


def test_outputs_take_the_dtype_of_the_inputs_and_pickle():
    found = pickle.loads(pickle.dumps(SEGMENTED(*(each.float() for each in two_segments()))))
    assert {each.dtype for each in (found.weights, found.limits, found.loss)} == {torch.float32}
    assert len(found.conditions) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_segments": 0}, "max_segments must be"),
        ({"family": "multinomial"}, "multinomial"),
        ({"equation": LeastSquares(), "max_predictors": 2}, "drop equation"),
        ({"equation": "huber"}, "instance of clr.equations.Equation"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        clr.SegmentedRegression(COLUMNS, **settings)


def test_bad_rows_are_refused():
    x, y, z = two_segments(50)
    with pytest.raises(ValueError, match=r"poisson family, but z\[\d+\]"):
        clr.SegmentedRegression(COLUMNS, family="poisson")(x, y, z)
    with pytest.raises(ValueError, match="takes no exposure"):
        SEGMENTED(x, y, z, exposure=torch.ones(50))
    with pytest.raises(ValueError, match="limit is 2,000"):
        SEGMENTED(x, y[:, :1].expand(-1, 2001), z)
    with pytest.raises(ValueError, match="read only once"):
        SEGMENTED.stream(iter([(x, y, z)]))


@pytest.mark.parametrize("seed", range(3))
def test_with_more_predictors_than_rows_the_equation_stays_short(seed):
    x, _, errors = table(80, seed)
    y = torch.randn(80, 300, generator=torch.Generator().manual_seed(seed + 10), dtype=torch.float64)
    y[:, -1] = 1
    (weights,) = clr.SegmentedRegression(COLUMNS, max_segments=1)(x, y, 2 * y[:, 0] - y[:, 1] + 0.3 * errors).weights
    assert weights[:2].tolist() == pytest.approx([2, -1], abs=0.15)
    assert weights[2:-1].count_nonzero() <= 1


def test_the_rule_model_has_the_whole_slope_on_every_training_row():
    x, y, z = two_segments()
    found = SEGMENTED(x, y, z)
    out = found.to_rule_model()(x, y.requires_grad_())
    torch.testing.assert_close(torch.autograd.grad(out.prediction.sum(), y)[0], out.membership @ found.weights)
