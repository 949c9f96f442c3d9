import copy
import pickle

import pytest
import torch
from torch import nn

import torch_clr as clr
from torch_clr.layer.revision import with_margin

pytestmark = pytest.mark.filterwarnings("error::torch_clr.FitWarning")
COLUMNS = clr.Columns(["age", "shop", "idle"], categorical={"shop": "abcdef"})
GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.rand(2048, 5, generator=GENERATOR).mul(torch.tensor([80, 6, 1, 2, 2])).split([3, 2], 1)
X[:, 1], X[::9, 2], Y = X[:, 1].floor(), torch.nan, Y - 1
INSIDE, NOISE = (X[:, 0] > 25.3) & (X[:, 1] % 3 != 1), torch.randn(2048, generator=GENERATOR)
Z = torch.where(INSIDE, (3 * Y[:, 0]).sin() + 2 * Y.prod(1) + 0.1 * NOISE, 2 * (4 * Y[:, 1]).cos() + NOISE)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(2, 24), nn.Tanh(), nn.Linear(24, 6))
        self.head = clr.ConditionalLinear(COLUMNS, 6, mu=0.4, warmup=50, search_every=50, memory=1024, store_rows=True)

    def forward(self, x, y, z=None):
        return self.head(x, self.encoder(y), z)


def train(network, optimiser, steps):
    for step in steps:
        rows = slice(step % 4 * 256, step % 4 * 256 + 256)
        with torch.autocast("cpu"):
            loss = network(X[rows], Y[rows], Z[rows]).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()


@pytest.fixture(scope="module")
def trained():
    """The network at step 190, and its state and its optimiser's at step 140, which is before its last search."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = Network()
    optimiser = torch.optim.Adam(network.parameters(), 0.02)
    train(network, optimiser, range(140))
    checkpoint = copy.deepcopy([network.state_dict(), optimiser.state_dict()])
    train(network, optimiser, range(140, 190))
    return network.eval(), checkpoint


def test_it_learns_a_curved_segment_and_names_its_columns(trained):
    out = trained[0](X[1024:], Y[1024:])
    assert (out.prediction - Z[1024:])[out.covered].square().mean() < 4 * 0.1**2
    assert out.covered.float().mean() > 0.37
    assert all(word in str(trained[0].head.condition) for word in ("age > ", "shop"))


def test_a_resumed_run_continues_exactly(trained):
    optimiser = torch.optim.Adam((resumed := Network()).parameters())
    for target, state in zip((resumed, optimiser), trained[1], strict=True):
        target.load_state_dict(state)
    train(resumed, optimiser, range(140, 190))
    torch.testing.assert_close(resumed.state_dict(), trained[0].state_dict(), rtol=0, atol=0)
    assert [each.shape for each in resumed.buffers()] == [each.shape for each in Network().buffers()]


def test_it_is_exported_pickled_and_cast_with_its_rows_unchanged(trained):
    network, rows = trained[0], {0: torch.export.Dim("rows")}
    exported = torch.export.export(network, (X[:9], Y[:9]), dynamic_shapes=(rows, rows)).module()
    expected = network(X, Y)
    assert torch.equal(expected.covered, network.head.condition(X))
    for other in (exported, pickle.loads(pickle.dumps(network))):
        torch.testing.assert_close(vars(other(X, Y)), vars(expected))
    assert torch.equal(copy.deepcopy(network).bfloat16()(X, Y.bfloat16()).covered, expected.covered)


def test_a_search_stays_on_the_device(device):
    with torch.device(device):
        layer = clr.ConditionalLinear(COLUMNS, 2, mu=0.4, warmup=1)
    for _ in range(2):
        out = layer(*(each[:200].to(device) for each in (X, Y, Z)))
    assert 0.4 <= out.covered.float().mean() < 1
    assert out.loss.device == device


@pytest.mark.parametrize(("mu", "moves"), [(0.2, True), (0.25, False)])
def test_spare_coverage_becomes_a_margin_on_columns_without_steps(mu, moves):
    grid = torch.arange(1000.0).double()
    x = torch.stack([grid, grid % 10, grid.flip(0)], 1)
    condition = clr.Condition([[clr.Split(0, ">", 249), clr.Split(1, "<=", 4), clr.Split(2, "<=", 499.5)]])
    found = with_margin(condition, x, torch.ones(1000), mu)
    assert str(found) == ("x0 > 260 and x1 <= 4 and x2 <= 490" if moves else str(condition))
