"""Two real processes over gloo. This file is also the program that each of them runs."""

import datetime
import math
import os
import subprocess
import sys

import pytest
import torch
from torch import distributed as dist

import torch_clr as clr

FEW = clr.datasets.planted(rows=900, attributes=4, dim=2, n_terms=2)
MANY = clr.datasets.planted(rows=9000, attributes=14, dim=2, n_terms=2)
# Where rank 0's rows end. In "merged", each rank's patterns are few enough to keep, but not both together.
CASES = {"uneven": (FEW, 7), "empty": (FEW, 0), "sampled": (MANY, 6500), "merged": (MANY, 4500), "last": (MANY, 9000)}
TRAINED = ["uneven", "empty", "last"]
EQUATIONS = [clr.equations.Ridge(9.0), clr.equations.Quantile()]


def model():
    return clr.ConditionalLinearRegression(0.5, max_search_rows=800, max_list_terms=24, max_levels=2)


def summary(result):
    return result.chosen, result.weights, result.loss, result.coverage, result.term_weights


def far_from_zero(equation, x, y, z, group=None):
    search = clr.ConditionalLinearRegression(0.5, equation=equation, list_regression=False)
    best = search(x, torch.cat([y + 1e7, y[:, :1] * 0 + 1], 1), z + 1e9, process_group=group).best
    return best.weights[:-1], best.loss


def on_real_columns(rows, group=None):
    x = (FEW.x + 0.1 * FEW.y[:, :1].tanh()).where(FEW.y[:, 1:].abs() > 0.01, torch.nan)
    search = clr.ConditionalLinearRegression(0.45, columns=clr.Columns(4), max_search_rows=300, list_regression=False)
    result = search(x[rows], FEW.y[rows], FEW.z[rows], process_group=group)
    return result.covers(x)[0], result.weights[0], result.loss[0]


class Encoded(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bend, self.head = torch.nn.Parameter(torch.tensor([0.3, -0.2], dtype=torch.float64)), model()

    def forward(self, x, y, z, group=None):
        result = self.head(x, y + self.bend * y**2, z, process_group=group)
        return result.best.loss + 1e-3 * result.term_weights.square().mean()


def train(network, *data):
    optimiser = torch.optim.SGD(network.parameters(), lr=0.01)
    for _ in range(2):
        optimiser.zero_grad()
        network(*data).backward()
        optimiser.step()
    return next(network.parameters()).detach()


def run_rank(rank, folder):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", timeout, world_size=2, rank=rank)
    group, seen = dist.group.WORLD, {}

    def shard(data, cut):
        return [part.tensor_split([cut])[rank] for part in (data.x, data.y, data.z)]

    for name, case in CASES.items():
        seen[name] = summary(model()(*shard(*case), process_group=group))
    seen["no chunks"] = summary(model().stream([(FEW.x, FEW.y, FEW.z)] if rank else [], process_group=group))
    for cut in (0, 1):
        x, y, z = shard(FEW, cut)
        seen[f"far {cut}"] = [far_from_zero(equation, x, y, z, group) for equation in EQUATIONS]
    seen["real"] = on_real_columns(slice(250, None) if rank else slice(250), group)
    for name in TRAINED:
        network = torch.nn.parallel.DistributedDataParallel(Encoded())
        seen[f"trained {name}"] = train(network, *shard(*CASES[name]), group)
    x, y, z = shard(FEW, 300)
    bad = {"nan": (x, y, z * math.nan), "dtype": (x.float(), y, z), "width": (x, y[:, :1], z), "mu": (x, y, z)}
    for name, data in bad.items():
        with pytest.raises(ValueError, match="rank") as error:
            model()(*(data if rank else (x, y, z)), mu=0.4 if rank and name == "mu" else None, process_group=group)
        seen[name] = str(error.value)
    with pytest.raises(NotImplementedError, match="backward"):
        torch.func.grad(lambda z: model()(x, y, z, process_group=group).best.loss)(z)
    torch.save(seen, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    processes = [subprocess.Popen([sys.executable, __file__, str(rank), folder], env=environment) for rank in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("name", [*CASES, "no chunks"])
def test_every_rank_returns_the_result_of_one_process(ranks, name):
    data = CASES.get(name, [FEW])[0]
    torch.testing.assert_close(ranks[0][name], ranks[1][name], atol=0, rtol=0)
    torch.testing.assert_close(ranks[0][name], summary(model()(data.x, data.y, data.z)), atol=1e-6, rtol=1e-6)


def test_real_columns_with_missing_cells_give_the_result_of_one_process(ranks):
    torch.testing.assert_close([seen["real"] for seen in ranks], 2 * [on_real_columns(slice(None))])


def test_the_ranks_agree_on_the_offsets_for_any_equation(ranks):
    expected = [far_from_zero(equation, FEW.x, FEW.y, FEW.z) for equation in EQUATIONS]
    assert all(loss < 1.2 for _, loss in expected)
    torch.testing.assert_close([seen[f"far {cut}"] for seen in ranks for cut in (0, 1)], 4 * [expected])


@pytest.mark.parametrize(
    ("name", "message"),
    [("nan", "rank 1: z must be finite"), ("dtype", "rank 1: x must be Boolean"), ("width", "shapes"), ("mu", "0.4")],
)
def test_bad_input_on_one_rank_raises_on_all(ranks, name, message):
    assert all(message in seen[name] for seen in ranks)


@pytest.mark.parametrize("name", TRAINED)
def test_distributed_data_parallel_takes_the_steps_of_one_process(ranks, name):
    data = CASES[name][0]
    expected = train(Encoded(), data.x, data.y, data.z)
    assert (expected - Encoded().bend).abs().min() > 1e-3
    for seen in ranks:
        torch.testing.assert_close(seen[f"trained {name}"], expected)


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
    # After DistributedDataParallel, gloo's threads outlive their group. One that frees a tensor while Python shuts
    # down aborts the process (pytorch/pytorch#190489).
    os._exit(0)
