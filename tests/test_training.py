"""The pipeline inside a training loop: gradients, batches, the relaxed mode and the duties of a module."""

import copy
import pickle

import pytest
import torch

import torch_clr as clr

DATA = clr.datasets.planted(rows=400, attributes=3, dim=2, n_terms=2, seed=0)
X, Y, Z = DATA.x, DATA.y, DATA.z
WEIGHT = 0.5 + torch.rand(400, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
SOFT = (X + 0.4 * (WEIGHT[:, None] - 1)).clamp(0.02, 0.98)


def leaves(*tensors):
    return [tensor.clone().requires_grad_() for tensor in tensors]


def assert_same(found, expected):
    assert [one.condition for one in found.candidates] == [one.condition for one in expected.candidates]
    assert found.status == expected.status
    for name in ("weights", "loss", "coverage", "valid"):
        torch.testing.assert_close(getattr(found, name), getattr(expected, name))
    for name in ("term_weights", "starts"):
        torch.testing.assert_close(getattr(found, name), getattr(expected, name), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("output", ["weights", "loss", "coverage", "term_weights", "starts"])
def test_gradcheck(output):
    model = clr.ConditionalLinearRegression(0.45, max_levels=3)
    assert torch.autograd.gradcheck(
        lambda *data: getattr(model(X, *data), output), leaves(Y, Z, WEIGHT), eps=1e-4, atol=1e-6, fast_mode=True
    )


def test_the_back_ends_agree_on_gradients_through_the_solves():
    gradients = []
    for solver in ("native", "cvxpylayers"):
        (z,), bound = leaves(Z), torch.nn.Parameter(torch.tensor(0.3, dtype=torch.float64))
        model = clr.ConditionalLinearRegression(0.45, solver=solver, spectral_bound=bound, max_levels=2)
        result = model(X, Y, z)
        gradients.append(
            torch.autograd.grad(result.best.start.sum() + result.term_weights.sum(), [z, *model.parameters()])
        )
    for native, layer in zip(*gradients, strict=True):
        assert (native - layer).norm() < 1e-3 * native.norm()


def test_relaxed_gradcheck():
    model = clr.ConditionalLinearRegression(0.45, temperature=0.2, max_levels=2)

    def outputs(*data):
        result = model(*data)
        return torch.cat([result.weights[0], result.loss[:1], result.term_weights.flatten()])

    assert torch.autograd.gradcheck(outputs, leaves(SOFT, Y, Z, WEIGHT), eps=1e-4, atol=1e-6, fast_mode=True)


def test_a_relaxed_result_meets_the_coverage_and_hardens():
    relaxed = clr.ConditionalLinearRegression(0.5, temperature=0.1)(SOFT, Y, Z)
    membership, hard = relaxed.membership[0], relaxed.harden()
    assert relaxed.best.coverage.item() == pytest.approx(0.5) == membership.mean().item()
    torch.testing.assert_close(relaxed.best.loss, membership @ (Z - Y @ relaxed.best.weights) ** 2 / membership.sum())
    assert hard.membership is None
    assert torch.equal(hard.best.condition(X), DATA.condition(X))
    torch.testing.assert_close(hard.best.weights, clr.ConditionalLinearRegression(0.5)(X, Y, Z).best.weights)


def test_a_cold_relaxed_result_is_the_hard_one():
    relaxed = clr.ConditionalLinearRegression(0.45, temperature=1e-6)(X.double(), Y, Z)
    torch.testing.assert_close(relaxed.membership[0], DATA.condition(X).double())
    torch.testing.assert_close(relaxed.best.loss, clr.ConditionalLinearRegression(0.45)(X, Y, Z).best.loss)


@pytest.mark.parametrize("temperature", [None, 0.1])
def test_a_batch_of_data_sets_agrees_with_each_alone(temperature):
    sets = [clr.datasets.planted(300, 5, 2, 3, noise=noise, seed=seed) for seed, noise in enumerate([0.01, 1, 10])]
    x, y, z = (torch.stack([getattr(data, name) for data in sets]) for name in "xyz")
    model = clr.ConditionalLinearRegression(0.5, temperature=temperature)
    batch = model(x, y, z)
    for i in range(3):
        assert_same(batch[i], model(x[i], y[i], z[i]))
        assert torch.equal(batch.covers(x)[i, 0], batch[i].best.condition(x[i]))


def test_resamples_and_coverages_broadcast_and_share_their_solves():
    counts = torch.poisson(torch.ones(2, 1, 400), torch.Generator().manual_seed(0))
    mu, sizes = torch.tensor([0.2, 0.4, 0.6], dtype=torch.float64), []

    def counting(hessians, *rest):
        sizes.append(len(hessians))
        return clr.solvers.StructuredSolver()(hessians, *rest)

    batch = clr.ConditionalLinearRegression(mu, solver=counting)(X, Y, Z, counts)
    assert batch.weights.shape == (2, 3, 20, 2)
    assert sizes[0] == 6
    assert len(sizes) <= len(batch.levels)
    for i, j in [(0, 0), (1, 1), (1, 2)]:
        alone = clr.ConditionalLinearRegression(0.5)(X, Y, Z, counts[i, 0], mu=mu[j].item())
        assert_same(batch[i, j], alone)
        assert_same(batch[i][j], alone)
    with pytest.raises(ValueError, match="need one problem"):
        _ = batch.best


def test_a_float32_mu_means_the_decimal_that_was_typed():
    data = clr.datasets.planted(1000, 4, 2, 2, mu=0.3)
    assert clr.ConditionalLinearRegression(torch.tensor([0.3]))(data.x, data.y, data.z).coverage[0, 0] == 0.3


def test_a_failed_item_spoils_no_other():
    def failing_on_the_first_call(*problem):
        solved = clr.solvers.StructuredSolver()(*problem)
        if problem[3] is None:
            solved.converged[1] = False
        return solved

    with pytest.warns(clr.FitWarning, match="did not converge"):
        batch = clr.ConditionalLinearRegression(0.5, solver=failing_on_the_first_call)(X, Y, Z.expand(3, -1))
    assert batch.status.tolist() == [0, clr.Status.NOT_CONVERGED, 0]
    assert_same(batch[2], clr.ConditionalLinearRegression(0.5)(X, Y, Z))


@pytest.mark.parametrize("solver", ["native", "cvxpylayers"])
def test_module_duties(solver):
    model = clr.ConditionalLinearRegression(0.5, k=1, solver=solver, max_levels=1)
    y, z = Y.float(), Z.float()
    expected = model(X, y, z)
    assert expected.weights.dtype == expected.term_weights.dtype == expected.best.loss.dtype == torch.float32
    model.load_state_dict(model.state_dict())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.to(torch.float16)):
        assert_same(twin(X, y, z), expected)
    for context in (torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.bfloat16)):
        with context():
            assert_same(model(X, *leaves(y, z)), expected)
    assert_same(pickle.loads(pickle.dumps(expected)), expected)


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0.1}, {"cover": clr.PaperCover()}, {"sketch": 0.5}, {"trace_factor": 0.05}],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")
def test_everything_stays_on_the_inputs_device(device, settings):
    x, (y, z) = X.to(device), leaves(Y.to(device), Z.to(device))
    result = clr.ConditionalLinearRegression(0.5, max_levels=2, **settings)(x, y, z)
    (result.loss.sum() + result.term_weights.sum()).backward()
    assert result.weights.device == result.status.device == y.grad.device == device
    assert torch.equal(result.best.to_module()(x, y)[1], DATA.condition(x))


class CountedReads(torch.overrides.TorchFunctionMode):
    """Counts the calls that make the host wait for a device."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in {"__bool__", "__int__", "__float__", "item", "tolist", "nonzero", "cpu"}
        return function(*args, **(kwargs or {}))


def test_the_host_waits_no_more_often_for_more_problems():
    counts = []
    for problems in (1, 8):
        with CountedReads() as reads:
            clr.ConditionalLinearRegression(0.5, max_levels=3)(X, Y, Z.expand(problems, -1))
        counts.append(reads.count)
    assert 0 < counts[1] <= 1.1 * counts[0]


def test_a_candidate_compiles_and_exports():
    best = clr.ConditionalLinearRegression(0.5)(X, Y, Z).best
    module, rows = best.to_module(), torch.export.Dim("rows")
    exported = torch.export.export(module, (X, Y), dynamic_shapes=({0: rows}, {0: rows})).module()
    for form in (module, exported, torch.compile(module, fullgraph=True, backend="aot_eager")):
        prediction, covered = form(X[:50], Y[:50])
        torch.testing.assert_close(prediction, Y[:50] @ best.weights)
        assert torch.equal(covered, best.condition(X[:50]))
