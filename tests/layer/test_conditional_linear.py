"""The layer in training loops, on Boolean x."""

import copy
import io
import math

import pytest
import torch
from torch import nn

import torch_clr as clr

pytestmark = pytest.mark.filterwarnings("error::torch_clr.FitWarning")
DATA = clr.datasets.planted(rows=2048, attributes=4, dim=2, n_terms=2, noise=0.1)
X, Y, Z, INSIDE = DATA.x, DATA.y.float(), DATA.z.float(), DATA.condition(DATA.x)
NOISE = torch.randn(2048, generator=torch.Generator().manual_seed(0))
CURVED = torch.where(INSIDE, (3 * Y[:, 0]).sin() + 2 * Y.prod(1) + 0.1 * NOISE, (4 * Y[:, 1]).cos() + NOISE)


def layer(in_features=2, columns=4, mu=0.45, **settings):
    return clr.ConditionalLinear(
        columns, in_features, mu, **{"warmup": 3, "search_every": 5, "memory": 600, "store_rows": True, **settings}
    )


def feed(head, steps, x=X, y=Y, z=Z, size=256):
    for step in range(steps):
        rows = slice(step * size % 2048, step * size % 2048 + size)
        out = head(x[rows], y[rows], z[rows])
    return out


class Network(nn.Module):
    def __init__(self, seed=0, **settings):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.encoder = nn.Sequential(nn.Linear(2, 24), nn.Tanh(), nn.Linear(24, 6))
        self.head = layer(6, **settings)

    def forward(self, x, y, z=None):
        return self.head(x, self.encoder(y), z)


def train(network, steps, optimiser=None, dtype=torch.float32, autocast=False, rows=1024):
    optimiser, losses = optimiser or torch.optim.Adam(network.parameters(), 0.02), []
    for step in steps:
        batch = slice(step * 256 % rows, step * 256 % rows + 256)
        with torch.autocast("cpu", enabled=autocast):
            loss = network(X[batch], Y[batch].to(dtype), CURVED[batch].to(dtype)).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses)


def assert_same_state(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["float32", "autocast", "bfloat16"])
def test_it_learns_a_curved_segment_from_minibatches(kind):
    dtype = torch.bfloat16 if kind == "bfloat16" else torch.float32
    network = Network(warmup=30, search_every=40).to(dtype)
    losses = train(network, range(160), dtype=dtype, autocast=kind == "autocast")
    out = network.eval()(X[1024:], Y[1024:].to(dtype))
    assert torch.equal(out.covered, INSIDE[1024:])
    assert (out.prediction - CURVED[1024:])[out.covered].square().mean() < 4 * 0.1**2
    assert (out.prediction.dtype, losses.dtype, out.loss) == (dtype, torch.float32, None)
    assert 0 < losses[-10:].mean() < losses[:10].mean() / 3
    assert network.head.weights.dtype == torch.float64


def test_the_equation_is_that_of_the_decaying_rows_whatever_their_offsets(device):
    x, y, z = (each.to(device) for each in (DATA.x, DATA.y + 1e6, DATA.z + 1e9))
    weight, equation = y[:, 0] - 1e6 + 9, clr.equations.Ridge(30.0)
    with torch.device(device):
        head = layer(condition=DATA.condition, search_every=None, momentum=0.25, equation=equation)
    for rows in torch.arange(1280, device=device).split(256):
        head(x[rows], y[rows], z[rows], weight[rows])
    decay = 0.75 ** (4 - torch.arange(1280, device=device) // 256).double()
    counts = decay * head.condition(x[:1280])
    mass = counts * weight[:1280]
    expected = equation(nn.functional.pad(y[:1280], (0, 1), value=1), z[:1280], mass * counts.sum() / mass.sum())
    torch.testing.assert_close(torch.cat([head.weights, head.intercept[None]]), expected)
    assert not head.search()


def test_the_gradient_is_that_of_the_two_errors_each_over_its_own_value():
    head = layer(condition=DATA.condition, spread=0, outside=0.3, equation=clr.equations.LeastSquares())
    y = DATA.y.clone().requires_grad_()
    found = torch.autograd.grad(head(X, y, DATA.z).loss.log(), y)[0]
    design = nn.functional.pad(y, (0, 1), value=1)
    errors = [
        (design[rows] @ torch.linalg.lstsq(design[rows], DATA.z[rows, None]).solution - DATA.z[rows, None])
        .square()
        .mean()
        for rows in (INSIDE, INSIDE | True)
    ]
    expected = torch.autograd.grad(0.7 * errors[0].log() + 0.3 * errors[1].log(), y)[0]
    torch.testing.assert_close(found, expected, rtol=0.003, atol=1e-7)


def test_eval_mode_needs_no_labels_and_learns_nothing_from_any():
    head = layer()
    feed(head, 6)
    before, blind = copy.deepcopy(head.eval()), head(X, Y)
    for z in (Z, -Z):
        out = head(X, Y, z)
        assert torch.equal(out.prediction, blind.prediction)
        torch.testing.assert_close(out.loss, (out.prediction - z)[INSIDE].square().mean())
    assert_same_state(head, before)
    assert head(X[~INSIDE], Y[~INSIDE], Z[~INSIDE]).loss.isnan()
    assert torch.equal(head(X.view(8, -1, 4), Y.view(8, -1, 2)).covered.flatten(), INSIDE)


def test_the_condition_changes_for_a_clear_gain_or_a_lost_coverage_and_not_for_less():
    first, second = (clr.Condition([[(attribute, True)]]) for attribute in (0, 1))
    x = torch.rand(2048, 2, generator=torch.Generator().manual_seed(1)) < 0.5

    def after(ratio, x=x):
        head = layer(columns=2, mu=0.4, k=1, condition=first, memory=2048, warmup=8)
        feed(head, 9, x=x, z=NOISE.sign() * torch.where(x[:, 1], 1, ratio))
        return head.condition

    assert [after(1.07), after(1.3)] == [first, second]
    assert after(1.07, x & ((torch.arange(2048) % 2 == 0)[:, None] | torch.tensor([False, True]))) != first


def test_among_equally_good_conditions_it_keeps_one():
    generator, head, seen = torch.Generator().manual_seed(0), layer(2, 6, mu=0.25, memory=1024, search_every=4), set()
    for _ in range(60):
        x, y, noise = torch.randn(256, 9, generator=generator).split([6, 2, 1], 1)
        head(x > 0, y, torch.where(x[:, 0] > 0, y[:, 0], 9 * y[:, 1].roll(1)) + noise[:, 0])
        seen.add(head.condition)
    assert len(seen) == 2  # the first is always true


@pytest.mark.parametrize("rows", [[], [True], [False], [False] * 40, [True] + [False] * 40], ids=len)
@pytest.mark.parametrize("steps", [0, 8])
def test_a_batch_with_few_covered_rows_or_none(rows, steps):
    head = layer(condition=DATA.condition, search_every=None)
    steps and feed(head, steps)
    before, index = head.weights, [int((each == INSIDE).nonzero()[place]) for place, each in enumerate(rows)]
    for _ in range(9):
        y = Y[index].requires_grad_()
        out = head(X[index], y, Z[index])
        assert out.loss.isfinite()
        assert torch.autograd.grad(out.loss, y)[0].isfinite().all()
    assert not steps or (head.weights - before).abs().max() < 0.05


def test_constant_features_and_targets_stay_finite():
    y = torch.zeros(2048, 2, requires_grad=True)
    for z in (Z, Z * 0):
        loss = feed(layer(), 5, y=y, z=z).loss
        assert loss.isfinite()
        assert torch.autograd.grad(loss, y)[0].isfinite().all()


def test_it_holds_off_the_collapse_that_weight_decay_brings():
    def variances(spread):
        network = Network(spread=spread, condition=DATA.condition, search_every=None)
        train(network, range(120), torch.optim.Adam(network.parameters(), 0.02, weight_decay=0.05))
        return torch.linalg.eigvalsh(network.encoder(Y).double().T.cov())

    assert variances(0.1)[0] > 20 * variances(0)[0]


@pytest.mark.parametrize("columns", [4, None])
@pytest.mark.parametrize("stop", [0, 2, 9])
def test_a_resumed_run_continues_exactly(stop, columns):
    whole, resumed = Network(columns=columns), Network(seed=1, columns=columns)
    first, second = (torch.optim.Adam(each.parameters(), 0.02) for each in (whole, resumed))
    stop and train(whole, range(stop), first)
    torch.save([whole.state_dict(), first.state_dict()], file := io.BytesIO())
    file.seek(0)
    for target, state in zip((resumed, second), torch.load(file), strict=True):
        target.load_state_dict(state)
    assert resumed.head.condition == whole.head.condition
    assert torch.equal(train(whole, range(stop, 15), first), train(resumed, range(stop, 15), second))
    assert_same_state(whole, resumed)


def test_its_state_keeps_its_size_so_that_weights_can_be_averaged():
    network = Network()
    average, shapes = torch.optim.swa_utils.AveragedModel(network), [each.shape for each in network.buffers()]
    train(network, range(10))
    average.update_parameters(network)
    assert [each.shape for each in network.buffers()] == shapes
    assert average.module.head.condition == network.head.condition != clr.Condition([[]])


def test_a_condition_longer_than_the_room_for_it_is_kept_and_loaded():
    parity = clr.Condition([[(i, bool(code >> i & 1)) for i in range(5)] for code in range(32) if code.bit_count() % 2])
    fresh, x = layer(columns=5), torch.cat([X, X[:, :1].roll(1)], 1)
    fresh.load_state_dict(layer(columns=5, condition=parity).state_dict())
    assert torch.equal(fresh.eval()(x, Y).covered, x.sum(1) % 2 == 1)
    feed(fresh.train(), 4, x=x)
    assert torch.equal(fresh.condition(x), INSIDE)


def test_inference_mode_and_two_calls_before_one_backward_pass():
    network = Network(columns=None)
    with torch.inference_mode():
        feed(network, 5)
    network.load_state_dict(network.state_dict())
    sum(network(X[:256], Y[:256], Z[:256]).loss for _ in range(5)).backward()
    assert all(each.grad.isfinite().all() for each in network.parameters())


def test_compile_and_export_take_it_whole_in_eval_mode_and_a_compiled_step_is_the_eager_one():
    eager, network = Network(), Network()
    losses = train(torch.compile(network, backend="aot_eager"), range(10))
    torch.testing.assert_close(losses, train(eager, range(10)))
    expected = vars(network.eval()(X, Y, Z))
    torch.testing.assert_close(vars(torch.compile(network, backend="aot_eager", fullgraph=True)(X, Y, Z)), expected)
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(network, (X[:9], Y[:9]), dynamic_shapes=(rows, rows))
    torch.export.save(program, file := io.BytesIO())
    torch.testing.assert_close(vars(torch.export.load(file).module()(X, Y)), expected | {"loss": None})


def test_a_bad_batch_leaves_the_state_as_it_was():
    head = layer()
    feed(head, 3)
    before, spoiled = copy.deepcopy(head), torch.where(torch.arange(2048) == 7, math.inf, 1)
    with pytest.warns(clr.FitWarning, match="features are not finite"):
        assert not head(X, Y * spoiled[:, None], Z).loss.isfinite()
    for arguments, message in [
        ((X, Y), "z is needed in training mode"),
        ((X, Y, Z * spoiled), r"z\[7\] is -?inf"),
        ((X, Y, Z, -Z.abs()), "sample_weight must be finite and not negative"),
        ((X, Y, Z[:, None]), r"z must have shape \(2048,\), got \(2048, 1\)"),
        ((X[:, :3], Y, Z), r"x must have shape \(2048, 4\)"),
        ((X, Y[:, :1], Z), r"features must be floats of shape \(..., N, 2\)"),
        ((X.float(), Y, Z), "give the layer a clr.Columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            head(*arguments)
    with pytest.raises(NotImplementedError, match="use backward"):
        torch.func.grad(lambda y: head(X, y, Z).loss)(Y)
    assert_same_state(head, before)


@pytest.mark.parametrize(
    "settings",
    [
        {"mu": 0},
        {"memory": 0},
        {"outside": 2},
        {"objective": "gain"},
        {"columns": ["a"]},
        {"equation": clr.equations.Quantile()},
        {"condition": clr.Condition([[(4, True)]])},
        {"condition": clr.Condition([[clr.Split(0, ">", 1)]])},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ValueError, match=f"^{next(iter(settings))}"):
        layer(**settings)
