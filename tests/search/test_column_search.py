"""The module on real columns."""

import pickle
import threading

import numpy as np
import pytest
import torch

import torch_clr as clr
from experiments.counting import counted
from tests.search.tables import COLUMNS, jaccard, random_tensors
from torch_clr.equations import Huber, LeastSquares, Quantile, Ridge, Sparse
from torch_clr.search import problems


def module(mu=0.3, columns=COLUMNS, **options):
    return clr.ConditionalLinearRegression(mu, columns=columns, **options)


def usual(rows=400, seed=0, columns=4):
    """Where x0 > 0 the target is 2 x1, and elsewhere it is wide noise."""
    generator = torch.Generator().manual_seed(seed)
    x, noise = (torch.randn(rows, width, generator=generator, dtype=torch.float64) for width in (columns, 1))
    inside = x[:, 0] > 0
    y = torch.cat([x[:, :2], torch.ones_like(noise)], 1)
    return x, y, torch.where(inside, 2 * x[:, 1] + 0.1 * noise[:, 0], 3 * noise[:, 0]), inside


def test_it_prints_serves_and_pickles_a_rule_on_a_frame():
    flats = clr.datasets.rentals(rows=1000)
    rent = torch.tensor(flats.pop("rent").to_numpy())
    coding = clr.tabular.Coding.of(flats)
    x, y = coding.tensors(flats)
    result = pickle.loads(pickle.dumps(module(0.3, coding.columns)(x, y, rent)))
    best = result.best
    assert str(best.condition) == "(age > 40 and lift == False) or district == 'campus'"
    assert best.condition(x).tolist() == flats.eval(str(best.condition)).tolist()
    assert dict(zip(coding.predictor_names, best.weights.tolist(), strict=True))["area"] == pytest.approx(9.5, abs=0.3)
    torch.testing.assert_close(best.to_module()(x, y), (y @ best.weights, best.condition(x)))
    for place, candidate in enumerate(result.candidates):
        rows = candidate.condition(x)
        assert torch.equal(result.covers(x)[place], rows)
        torch.testing.assert_close(candidate.loss, (y @ candidate.weights - rent)[rows].square().mean())
        torch.testing.assert_close(candidate.coverage, rows.double().mean())


@pytest.mark.parametrize("seed", range(6))
def test_caps_and_coverage_hold_on_any_table(seed):
    rng = np.random.default_rng(seed)
    x, y, z, weight = random_tensors(seed, rows=int(rng.integers(30, 200)), missing=0.15, weighted=True)
    k, max_terms, mu = seed % 3 + 1, int(rng.integers(1, 4)), torch.tensor([0.25, 0.8, 1.0]).double()
    result = module(mu, k=k, max_terms=max_terms, objective=["error", "gain"][seed % 2])(x, y, z, weight)
    for place, share in enumerate(mu):
        for each in result[place].candidates:
            assert weight[each.condition(x)].sum() >= share * weight.sum() - 1e-9
            assert len(each.condition.terms) <= max_terms
            assert max(map(len, each.condition.terms)) <= k
            assert each.weights.isfinite().all()


@pytest.mark.parametrize("group", [2**22, 2**16], ids=["one group", "several"])
def test_each_item_of_a_batch_covers_the_rows_that_it_covers_alone(monkeypatch, group):
    monkeypatch.setattr(problems, "_GROUP", group)
    tables = [random_tensors(seed, rows=200, missing=0.05 * seed) for seed in range(2)]
    x, y, z, _ = (torch.stack(each)[:, None] for each in zip(*tables, strict=True))
    counts = torch.poisson(torch.ones(3, 200), torch.Generator().manual_seed(0))
    mu = torch.tensor([0.2, 0.4, 0.6])
    batch = module()(x, y, z, counts, mu=mu)
    for table, draw in np.ndindex(2, 3):
        alone = module()(*tables[table][:3], counts[draw], mu=mu[draw])
        assert torch.equal(batch.covers(x)[table, draw], alone.covers(tables[table][0]))
        torch.testing.assert_close(batch[table, draw].weights, alone.weights)


def test_sixteen_resamples_dispatch_at_most_four_times_the_operations_of_one():
    x, y, z, _ = random_tensors(0, rows=400)
    counts = torch.poisson(torch.ones(16, 400), torch.Generator().manual_seed(0))
    one, sixteen = (counted(lambda w=w: module()(x, y, z, w)).operations.total() for w in (counts[0], counts))
    assert sixteen <= 4 * one


def test_a_row_of_no_weight_has_no_say():
    x, y, z, weight = random_tensors(0, rows=300)
    weight = weight * (torch.arange(300) % 3 > 0)
    spoilt = [each.where(weight.view(-1, *[1] * (each.ndim - 1)) > 0, each.flip(0) * 3) for each in (x, y, z)]
    spoilt[1][:, -1] = 1
    first, second = module()(x, y, z, weight).best, module()(*spoilt, weight).best
    assert first.condition == second.condition
    torch.testing.assert_close(first.weights, second.weights)


@pytest.mark.parametrize("equation", [LeastSquares(), Ridge(2.0), Huber(), Sparse(1)], ids=repr)
def test_gradients_match_finite_differences(equation):
    x, y, z, _ = usual(60)
    weight = 1 + torch.rand(60, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    model = module(0.35, clr.Columns(4), equation=equation, list_regression=False, max_candidates=1)

    def run(*inputs):
        result = model(x, *inputs)
        return torch.cat([result.weights[0], result.loss])

    assert torch.autograd.gradcheck(run, [each.requires_grad_() for each in (y, z, weight)], fast_mode=True)


def test_the_cover_uses_the_equations_own_costs():
    """Where x0 > 0 a few rows are far off, which a median forgives. Where x0 < 0 all are somewhat off."""
    x, y, _, inside = usual(600)
    noise = torch.randn(600, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    z = torch.where(inside, 0.01 * noise + 4 * (torch.arange(600) % 12 == 0), 0.8 * noise)
    model = module(0.45, clr.Columns(1), k=1, max_terms=1, equation=Quantile())
    best = model(x[:, :1], y, z).best
    assert jaccard(best.condition(x[:, :1]), inside) > 0.85
    assert best.loss == pytest.approx(((y @ best.weights - z).abs() / 2)[best.condition(x[:, :1])].mean())


@pytest.mark.parametrize("sample", [2**15, 500])
def test_a_stream_gives_the_result_of_its_rows_and_a_sample_reaches_mu_on_all(sample):
    x, y, z, inside = usual(3000)
    model = module(0.4, clr.Columns(4), max_search_rows=sample)
    whole, streamed = model(x, y, z), model.stream(list(zip(x.split(700), y.split(700), z.split(700), strict=True)))
    assert whole.best.condition == streamed.best.condition
    torch.testing.assert_close(whole.weights, streamed.weights)
    assert whole.searched_rows == min(sample, 3000)
    assert jaccard(whole.best.condition(x), inside) > 0.98
    torch.testing.assert_close(whole.coverage, whole.covers(x).double().mean(-1))
    assert (whole.coverage >= 0.4).all()


def test_it_stays_on_the_device_and_in_the_dtype_of_its_inputs(device):
    with torch.device("cpu"):
        x, y, z, _ = random_tensors(0, missing=0.1)
        expected = module()(x.float(), y.float(), z.float())
    x, y, z = (each.to(device, torch.float32) for each in (x, y, z))
    result = module()(x, y, z.requires_grad_(), start=expected, blocks=torch.arange(150, device=device) // 3)
    result.best.loss.backward()
    assert (result.weights.device, result.weights.dtype, z.grad.device) == (device, torch.float32, device)
    assert torch.equal(result.best.to_module()(x, y)[1], result.covers(x)[0])


def test_the_cvxpylayers_back_end_supplies_starts():
    x, y, z, inside = usual(120, columns=2)
    result = module(0.4, clr.Columns(2), solver="cvxpylayers", starts=["list"], max_levels=1)(x, y, z)
    assert result.regression_list.valid.any()
    assert jaccard(result.best.condition(x), inside) > 0.95


def test_an_offset_changes_only_the_intercept():
    x, y, z, _ = usual()
    plain, moved = (
        module(0.4, clr.Columns(4))(x, y + offset * (y != 1).double(), z + offset).best for offset in (0.0, 1e9)
    )
    assert plain.condition == moved.condition
    torch.testing.assert_close(plain.weights[:2], moved.weights[:2], atol=1e-5, rtol=0)
    assert moved.loss.item() == pytest.approx(plain.loss.item(), rel=1e-4)


@pytest.mark.parametrize("afresh", [True, False])
def test_an_earlier_condition_is_kept_where_the_search_would_not_find_it(afresh):
    """No one literal tells anything about this parity, and it is not among the columns that screening keeps."""
    x, y, _, _ = usual(600, columns=12)
    inside = (x[:, 9] > 0) == (x[:, 10] > 0)
    z = torch.where(inside, x[:, 1], 3 * x[:, 11].roll(1))
    terms = [[clr.Split(column, operator, 0) for column in (9, 10)] for operator in ("<=", ">")]
    model = module(0.4, clr.Columns(12), policy=clr.SearchPolicy(afresh=afresh, max_columns=4))
    with pytest.warns(clr.FitWarning, match="is wide"):
        first = model(x, y, z, start=clr.Condition(terms, model.search.columns))
    with pytest.warns(clr.FitWarning, match="is wide"):
        again = model(x, y, z, start=first)
    assert torch.equal(first.covers(x)[0], inside)
    assert torch.equal(again.covers(x)[0], inside)


def test_a_wide_table_is_screened_and_says_so():
    x, y, z, inside = usual(300, columns=300)
    with pytest.warns(clr.FitWarning, match="is wide"):
        result = module(0.4, clr.Columns(300))(x.flip(1), y, z)
    assert result.status == clr.Status.SCREENED
    assert jaccard(result.best.condition(x.flip(1)), inside) > 0.97


def test_mu_is_raised_past_the_rows_that_any_equation_would_fit():
    x, y, z, _ = usual(40)
    with pytest.warns(clr.FitWarning, match="mu was raised"):
        result = module(0.02, clr.Columns(4))(x, y, z)
    assert result.status == clr.Status.MU_RAISED
    assert result.best.condition(x).sum() >= 5


@pytest.mark.parametrize("real", [True, False], ids=["real", "Boolean"])
def test_gain_finds_the_rows_that_differ_and_not_the_quiet_ones(real):
    generator = torch.Generator().manual_seed(0)
    x, noise = (torch.randn(1000, width, generator=generator, dtype=torch.float64) for width in (4, 2))
    y, differs = torch.stack([noise[:, 0], torch.ones(1000)], 1), (x[:, 0] > 0) & (x[:, 1] <= 0)
    z = y[:, 0] * (1 + 2 * differs) + noise[:, 1] * torch.where(x[:, 2] > 0, 0.05, 0.7)
    x, columns = (x, clr.Columns(4)) if real else (x > 0, None)
    assert jaccard(module(0.1, columns, objective="gain")(x, y, z).covers(x)[0], differs) > 0.95


def test_small_work_runs_on_one_thread_and_leaves_the_setting_as_it_was():
    seen = []

    class Watched(LeastSquares):
        def left_out(self, *rows):
            seen.append(torch.get_num_threads())
            return super().left_out(*rows)

    def fit():
        module(columns=clr.Columns(4), equation=Watched())(*usual(100)[:3])

    torch.set_num_threads(3)
    try:
        other = threading.Thread(target=fit)
        other.start()
        fit()
        other.join()
        assert (set(seen), torch.get_num_threads()) == ({1}, 3)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y, z: module(columns=clr.Columns(3))(x, y, z), r"shape \(\.\.\., N, 3\)"),
        (lambda x, y, z: module()(x.index_fill(0, torch.tensor(5), torch.inf), y, z), r"x\[5, 0\] is inf"),
        (lambda x, y, z: module(columns=4), "columns must be an instance"),
        (lambda x, y, z: module(temperature=0.1), "temperature is for"),
        (lambda x, y, z: module(objective="least"), "objective must be"),
        (lambda x, y, z: module(policy=clr.SearchPolicy(bins=1)), "bins must be"),
        (lambda x, y, z: module()(x, y, z, blocks=z), "blocks must be integers"),
        (lambda x, y, z: module()(x, y, z, start=clr.Condition([[(0, True)]])), "start must be on the 4 real"),
        (lambda x, y, z: module(columns=clr.Columns(10_001))(x[:, :1].expand(-1, 10_001), y, z), "limit is 10,000"),
        (lambda x, y, z: module(columns=None)(x, y, z), "columns="),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(*random_tensors(0)[:3])


@pytest.mark.parametrize("form", ["condition", "named", "text", "candidate", "batch"])
def test_a_start_is_matched_to_reordered_columns_by_name(form):
    """Only the start tells of this parity."""
    x, y, _, _ = usual(300)
    inside = (x[:, 0] > 0) == (x[:, 2] > 0)
    z, text = torch.where(inside, x[:, 1], 3 * x[:, 3].roll(1)), "(a > 0 and c > 0) or (a <= 0 and c <= 0)"
    start = clr.Condition.parse(text, clr.Columns(list("abcd")))
    settings = {"policy": clr.SearchPolicy(afresh=False), "max_terms": 2}
    if form in ("candidate", "batch"):
        start = module(0.4, start.columns, **settings)(x, y, z.expand(2, -1), start=start)
    start = {"named": lambda: start.named(), "text": lambda: text, "candidate": lambda: start[0].best}.get(
        form, lambda: start
    )()
    result = module(0.4, clr.Columns(list("dcba")), **settings)(x.flip(1), y, z.expand(2, -1), start=start)
    assert jaccard(result.covers(x.flip(1))[1, 0], inside) > 0.95
    with pytest.raises(ValueError, match="'a'"):
        module(0.4, clr.Columns(list("dcbe")))(x, y, z.expand(2, -1), start=start)


def test_a_boolean_answer_passes_between_the_two_searches():
    data = clr.datasets.planted(rows=300, attributes=3, dim=2, n_terms=2)
    paper, rows = clr.ConditionalLinearRegression(0.5, list_regression=False), (data.x, data.y, data.z)
    on_columns = clr.ConditionalLinearRegression(0.5, search=clr.ColumnSearch(None, k=2))(
        *rows, start=paper(*rows)
    ).best
    assert torch.equal(paper(*rows, start=on_columns).best.condition(data.x), data.condition(data.x))
