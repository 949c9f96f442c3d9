import math

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import torch_clr as clr

FEW = clr.datasets.planted(rows=3000, attributes=4, dim=2, n_terms=2)
MANY = clr.datasets.planted(rows=12_000, attributes=14, dim=2, n_terms=3)
SETTINGS = {"max_search_rows": 1500, "max_list_terms": 32, "max_levels": 2}


class Counted:
    def __init__(self, data, size):
        self.chunks, self.passes = list(zip(*(part.split(size) for part in (data.x, data.y, data.z)), strict=True)), 0

    def __iter__(self):
        self.passes += 1
        return iter(self.chunks)


@pytest.mark.parametrize(("data", "passes", "searched"), [(FEW, 1, 3000), (MANY, 4, 1500)])
def test_a_stream_gives_the_in_memory_result_with_figures_from_all_rows(data, passes, searched):
    model, source = clr.ConditionalLinearRegression(0.5, **SETTINGS), Counted(data, 701)
    streamed, whole = model.stream(source), model(data.x, data.y, data.z)
    assert (source.passes, streamed.searched_rows) == (passes, searched)
    assert torch.equal(streamed.chosen, whole.chosen)
    assert torch.equal(streamed.best.condition(data.x), data.condition(data.x))
    for candidate in streamed.candidates:
        covered = candidate.condition(data.x)
        expected = torch.linalg.lstsq(data.y[covered], data.z[covered, None], driver="gelsd")
        assert candidate.coverage == covered.double().mean() >= 0.5
        torch.testing.assert_close(candidate.weights, expected.solution[:, 0])
        torch.testing.assert_close(candidate.loss, expected.residuals[0] / covered.sum())


@pytest.mark.filterwarnings("ignore:list regression")
def test_the_coverage_is_met_on_all_rows_whatever_the_sample_shows(device):
    x, y, z = (part.to(device) for part in (MANY.x, MANY.y, MANY.z))
    mu = torch.tensor([0.5, 0.501, 0.9, 1.0], dtype=torch.float64, device=device)
    result = clr.ConditionalLinearRegression(mu, k=1, **SETTINGS)(x, y, z)
    assert (result.covers(x).double().mean(-1) >= mu[:, None]).all()


def test_gradients_reach_the_rows_outside_the_sample():
    z = MANY.z.clone().requires_grad_()
    best = clr.ConditionalLinearRegression(0.5, **SETTINGS)(MANY.x, MANY.y, z).best
    covered = best.condition(MANY.x)
    expected = 2 * (z - MANY.y @ best.weights) * covered / covered.sum()
    torch.testing.assert_close(torch.autograd.grad(best.loss, z)[0], expected)


def test_a_data_loader_with_weights_and_a_function():
    weight = FEW.y[:, 0].abs()
    loader = DataLoader(TensorDataset(FEW.x, FEW.y, FEW.z, weight), batch_size=512)
    model = clr.ConditionalLinearRegression(0.4, max_levels=2)
    expected = model(FEW.x, FEW.y, FEW.z, weight).weights
    torch.testing.assert_close(model.stream(loader).weights, expected)
    torch.testing.assert_close(model.stream(lambda: iter(loader)).weights, expected)


def test_bad_sources():
    model, good = clr.ConditionalLinearRegression(0.5, **SETTINGS), (FEW.x, FEW.y, FEW.z)
    once = iter(Counted(MANY, 5000))
    for source, message in [
        (iter([good]), "read only once"),
        ([], "at least one row"),
        ([FEW.y], "must yield"),
        ([good, (FEW.x, FEW.y[:, :1], FEW.z)], "in every chunk"),
        ([good, (FEW.x, FEW.y, FEW.z * math.nan)], r"z\[0\] is nan, in the chunk that starts at row 3000"),
        (lambda: once, "got 12000 and then 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.stream(source)


@pytest.mark.parametrize(
    ("solver", "limit"),
    [
        (clr.solvers.StructuredSolver(max_dim=1), "max_dim"),
        (clr.solvers.CvxpyLayersSolver(max_entries=9), "max_entries"),
    ],
)
def test_a_problem_past_the_solvers_limits_is_refused_at_the_first_chunk(solver, limit):
    def chunks():
        yield FEW.x, FEW.y, FEW.z
        pytest.fail("a second chunk was read")

    with pytest.raises(ValueError, match=limit):
        clr.ConditionalLinearRegression(0.5, solver=solver).stream(chunks)


@pytest.mark.parametrize(("mu", "cap"), [(0.25, 1), (0.3, 1), (0.55, 2), (0.99, 2)])
def test_a_sampled_search_keeps_to_the_cap_on_terms(mu, cap):
    model = clr.ConditionalLinearRegression(mu, cover=clr.GreedyCover(max_terms=cap), **SETTINGS)
    for candidate in model(MANY.x, MANY.y, MANY.z).candidates:
        assert len(candidate.condition.terms) <= cap
        assert candidate.condition(MANY.x).double().mean() >= mu
