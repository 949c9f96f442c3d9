import io
import math

import pytest
import torch

import torch_clr as clr

pytestmark = pytest.mark.filterwarnings("error::torch_clr.FitWarning")
QUIET = pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")
DATA = clr.datasets.planted(rows=1500, attributes=4, dim=3, n_terms=2, seed=1)
X, Y, Z = DATA.x, DATA.y, DATA.z


def fit(x=X, y=Y, z=Z, sample_weight=None, mu=0.5, **settings):
    return clr.ConditionalLinearRegression(mu, **settings)(x, y, z, sample_weight)


@pytest.mark.parametrize("seed", range(3))
def test_the_papers_experiment_at_noise_1(seed):
    data = clr.datasets.planted(seed=seed)
    result = fit(data.x, data.y, data.z)
    assert torch.equal(result.best.condition(data.x), data.condition(data.x))
    torch.testing.assert_close(result.best.weights, data.weights, atol=0.05, rtol=0)
    assert result.status == clr.Status.OK


@pytest.mark.parametrize("seed", range(3))
def test_at_the_papers_noise_the_planted_condition_is_in_the_list(seed):
    data = clr.datasets.planted(noise=10.0, seed=seed)
    assert data.weights.square().sum() > 230
    candidates = fit(data.x, data.y, data.z).candidates
    assert any(torch.equal(one.condition(data.x), data.condition(data.x)) for one in candidates)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"k": 3},
        {"solver": "cvxpylayers", "max_levels": 2},
        {"cover": clr.PaperCover()},
        {"starts": ["term_fits"]},
        {"starts": ["list"]},
        {"max_list_terms": 12},
        {"radius": 30.0, "final_radius": 1.0, "spectral_bound": 0.1},
    ],
    ids=str,
)
def test_every_candidate_is_what_it_claims(settings):
    result = fit(**settings)
    assert torch.equal(result.best.condition(X), DATA.condition(X))
    assert result.weights.shape == (20, 3)
    assert len(result.candidates) == result.valid.sum()
    for candidate, covered in zip(result.candidates, result.covers(X), strict=False):
        assert torch.equal(candidate.condition(X), covered)
        torch.testing.assert_close(candidate.coverage, covered.double().mean())
        torch.testing.assert_close(candidate.loss, (Z - Y @ candidate.weights)[covered].square().mean())
        assert candidate.coverage >= (0.475 if "cover" in settings else 0.5)


def test_integer_weights_act_as_repeated_rows():
    counts = torch.randint(0, 4, (1500,), generator=torch.Generator().manual_seed(0))
    weighted = fit(sample_weight=counts, mu=0.4)
    repeated = fit(*(part.repeat_interleave(counts, 0) for part in (X, Y, Z)), mu=0.4)
    assert torch.equal(weighted.chosen, repeated.chosen)
    torch.testing.assert_close(weighted.weights, repeated.weights)
    torch.testing.assert_close(weighted.term_weights, repeated.term_weights, atol=1e-5, rtol=0)


def test_units_do_not_matter():
    scale = torch.tensor([1e7, 1, 1e-7], dtype=torch.float64)
    plain, scaled = fit(), fit(y=Y * scale, z=1e-4 * Z)
    assert torch.equal(plain.chosen, scaled.chosen)
    torch.testing.assert_close(scaled.term_weights * scale * 1e4, plain.term_weights, atol=1e-5, rtol=0)


def test_a_seed_makes_a_pure_function_and_a_generator_fresh_draws():
    state, model = torch.get_rng_state(), clr.ConditionalLinearRegression(0.5)
    assert torch.equal(model(X, Y, Z).term_weights, model(X, Y, Z).term_weights)
    generator = torch.Generator().manual_seed(0)
    assert not torch.equal(*(model(X, Y, Z, generator=generator).term_weights for _ in range(2)))
    assert torch.equal(state, torch.get_rng_state())


AWKWARD = {
    "constant and zero columns": (X, torch.cat([Y, Y[:, :1] * 0 + 3, Y[:, :1] * 0], 1), Z),
    "duplicated and collinear columns": (X, torch.cat([Y, Y[:, :1], Y.sum(1, keepdim=True)], 1), Z),
    "constant and duplicated attributes": (torch.cat([X, X[:, :1], X[:, :1] | True], 1), Y, Z),
    "no varying attribute": (X & False, Y, Z),
    "constant target": (X, torch.cat([Y, Y[:, :1] * 0 + 1], 1), Z * 0 + 7),
    "zero target": (X, Y, Z * 0),
    "zero predictors": (X, Y * 0, Z),
    "an exact fit everywhere": (X, Y, Y @ DATA.weights),
    "fewer rows than d": (X[:6], Y[:24].reshape(6, 12), Z[:6]),
    "one row": (X[:1], Y[:1], Z[:1]),
    "huge values": (X, Y * 1e40, Z * 1e-40),
    "integers": (X, (10 * Y).long(), Z.long()),
}


@QUIET
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_data_gets_a_finite_answer_and_gradient(name):
    x, y, z = AWKWARD[name]
    y = y.clone().requires_grad_(y.is_floating_point())
    result = fit(x, y, z)
    outputs = [result.weights, result.loss, result.term_weights, result.starts]
    assert all(part.isfinite().all() for part in outputs)
    assert result.best.condition(x).double().mean() >= 0.5
    assert result.best.loss <= z.double().square().mean() + 1e-12
    if y.requires_grad:
        assert torch.autograd.grad(sum(part.sum() for part in outputs), y)[0].isfinite().all()


@QUIET
def test_full_coverage_is_the_global_fit():
    best = fit(mu=1).best
    assert best.condition(X).all()
    torch.testing.assert_close(best.weights, torch.linalg.lstsq(Y, Z[:, None]).solution[:, 0])


def test_an_empty_list_warns_and_goes_on_from_the_per_term_fits():
    with pytest.warns(clr.FitWarning, match="empty list"):
        result = fit(mu=0.9, starts=["list"], final_radius=1e-3, radius=30, spectral_bound=1e-6)
    assert result.status == clr.Status.EMPTY_LIST
    assert result.best.coverage >= 0.9
    own_fits = clr.Rows.of(X, Y, Z).losses(clr.Terms.up_to(4, 2)).least_squares()
    assert (own_fits - result.best.start).norm(dim=1).min() < 1e-9


def test_a_missed_coverage_warns():
    with pytest.warns(clr.FitWarning, match="no condition reached"):
        result = fit(cover=clr.PaperCover(epsilon=1e-6))
    assert result.status == clr.Status.COVERAGE_MISSED
    assert result.best.coverage == 0


def spoiled(values, index, value):
    values = values.clone()
    values[index] = value
    return values


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": X.float()}, "x must be Boolean, got dtype torch.float32"),
        ({"x": X.numpy()}, "x must be a torch.Tensor, got ndarray"),
        ({"x": X[:, 0]}, r"x must have shape \(..., N, n\), got \(1500,\)"),
        ({"y": Y[:9]}, r"y must have shape .* N = 1500 as in x, got \(9, 3\)"),
        ({"y": Y[:, :0]}, r"y must have shape .* got \(1500, 0\)"),
        ({"z": Z[:, None]}, r"z must have shape .* got \(1500, 1\)"),
        ({"y": spoiled(Y, (7, 1), math.nan)}, r"y must be finite.* y\[7, 1\] is nan"),
        ({"z": spoiled(Z.float().expand(2, -1), (1, 3), math.inf)}, r"z\[1, 3\] is inf \(batch item 1\)"),
        ({"sample_weight": spoiled(Z.abs(), 5, -1)}, r"sample_weight\[5\] is -1"),
        ({"sample_weight": Z * 0}, "sample_weight.* must be positive"),
        ({"x": X[:0], "y": Y[:0], "z": Z[:0]}, "at least one row"),
        ({"x": X.expand(2, -1, -1), "z": Z.expand(3, -1)}, r"do not broadcast: x has \(2,\)"),
        ({"mu": 0}, r"mu must be in \(0, 1\], got 0"),
        ({"mu": math.nan}, "mu must be .* nan"),
        ({"mu": torch.tensor([0.5, 1.5])}, r"mu\[1\] is 1.5"),
        ({"k": 0}, "k must be an integer of at least 1, got 0"),
        ({"solver": "scs"}, "solver .*'scs'"),
        ({"starts": ["random"]}, "starts must be"),
        ({"x": X.repeat(1, 100), "k": 3}, "k=3 over 400 attributes"),
        ({"y": Y[:, :1].expand(-1, 10_000)}, r"need 25.6 GB .* past memory_limit=2"),
        ({"x": X * 2.0, "temperature": 0.1}, r"x must be finite and in \[0, 1\]"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        fit(**arguments)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "progress", "shown"), [(Terminal, True, True), (Terminal, False, False), (io.StringIO, True, False)]
)
def test_progress_shows_on_a_terminal_only(monkeypatch, stream, progress, shown):
    monkeypatch.setattr("sys.stderr", errors := stream())
    clr.ConditionalLinearRegression(0.5, progress=progress).stream([(X, Y, Z)])
    assert ("list regression" in errors.getvalue()) == ("pass 1" in errors.getvalue()) == shown


def test_sketched_fits_are_near_the_exact_ones_and_report_their_true_loss():
    data = clr.datasets.planted(rows=20_000, attributes=3, dim=8, n_terms=2)
    exact, sketched = (fit(data.x, data.y, data.z, sketch=share).best for share in (None, 0.05))
    covered = sketched.condition(data.x)
    assert torch.equal(covered, data.condition(data.x))
    torch.testing.assert_close(sketched.loss, (data.z - data.y @ sketched.weights)[covered].square().mean())
    assert 1.001 * exact.loss < sketched.loss < 1.1 * exact.loss


@QUIET
@pytest.mark.parametrize("wild", [1e9, 1e15])
def test_one_wild_target_outside_the_condition_changes_nothing(wild):
    inside = DATA.condition(X)
    result = fit(z=Z.index_fill(0, (~inside).nonzero()[0], wild))
    assert torch.equal(result.best.condition(X), inside)


def test_a_seed_that_torch_cannot_take_is_named():
    with pytest.raises(ValueError, match="seed must be below"):
        fit(seed=2**70)


def shops(shares):
    data = clr.datasets.planted_groups(groups=12, rows=30, dim=3, shares=shares)
    return torch.nn.functional.one_hot(data.group).bool(), data.y, data.z


def test_a_poor_list_is_flagged_unless_a_candidate_mends_it():
    x, y, z = shops([0.33])
    model = clr.ConditionalLinearRegression(0.33, k=1, spectral_bound=100.0)
    with pytest.warns(clr.FitWarning, match=r"no candidate, explains.*\(1 of the batch, from item 1\)") as caught:
        result = model(x, torch.stack([y, shops([])[1]]), torch.stack([z, shops([])[2]]))
    assert len(caught) == 1
    assert result.regression_list.status.tolist() == [clr.Status.POOR_LIST] * 2
    assert result.status.tolist() == [0, clr.Status.POOR_LIST]


def test_polishing_mends_a_poor_list_without_the_refit():
    settings = {"k": 1, "spectral_bound": 100.0, "starts": ["list"], "refit": clr.Refit(0)}
    with pytest.warns(clr.FitWarning, match="polishing="):
        alone = clr.ConditionalLinearRegression(0.33, **settings)(*shops([0.33]))
    polished = clr.ConditionalLinearRegression(0.33, polishing=clr.Polishing(), **settings)(*shops([0.33]))
    assert polished.best.loss < 0.12 < 1 < alone.best.loss


def test_a_missed_bound_warns_once_and_names_the_users_item():
    with pytest.warns(clr.FitWarning) as caught:
        fit(mu=torch.tensor([0.5, 0.4]), trace_factor=1e-9, max_levels=2)
    (message,) = (str(one.message) for one in caught if "trace" in str(one.message))
    assert message.endswith("raise trace_factor (2 of the batch, from item 0, 1)")
