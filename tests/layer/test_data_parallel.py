"""Two real processes over gloo. This file is also the program that each of them runs."""

import datetime
import os
import subprocess
import sys

import torch
from torch import distributed as dist

import torch_clr as clr

DATA = clr.datasets.planted(rows=2400, attributes=4, dim=2, n_terms=2, noise=0.1)
BATCHES = torch.arange(2400).split(200)


class Network(torch.nn.Module):
    def __init__(self, **settings):
        super().__init__()
        self.bend = torch.nn.Parameter(torch.tensor([0.3, -0.2], dtype=torch.float64))
        self.head = clr.ConditionalLinear(None, 2, mu=0.45, warmup=2, search_every=4, memory=500, **settings)

    def forward(self, rows):
        return self.head(DATA.x[rows], DATA.y[rows] + self.bend * DATA.y[rows] ** 2, DATA.z[rows])


def train(network, batches, rate):
    optimiser = torch.optim.Adam(network.parameters(), rate)
    for rows in batches:
        optimiser.zero_grad()
        network(rows).loss.backward()
        optimiser.step()
    return getattr(network, "module", network).state_dict()


def run_rank(rank, folder):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", timeout, world_size=2, rank=rank)
    # The shares are uneven, and at first rank 0 has no rows.
    shares = [rows.tensor_split([15 * step])[rank] for step, rows in enumerate(BATCHES)]
    parallel = torch.nn.parallel.DistributedDataParallel
    seen = {"trained": train(parallel(Network()), shares, 0.03), "frozen": train(Network(store_rows=True), shares, 0.0)}
    resumed = Network()
    if not rank:
        resumed.load_state_dict(seen["trained"])
    seen["resumed"] = train(parallel(resumed), shares[:3], 0.03)
    if rank:
        seen["alone"] = train(Network(process_group=False, store_rows=True), BATCHES, 0.0)
    torch.save(seen, f"{folder}/{rank}.pt")
    dist.barrier()


def test_all_ranks_keep_the_state_of_one_process(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    processes = [
        subprocess.Popen([sys.executable, __file__, str(rank), tmp_path], env=environment) for rank in range(2)
    ]
    assert [process.wait() for process in processes] == [0, 0]
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first["trained"], second["trained"], rtol=0, atol=0)
    torch.testing.assert_close(first["resumed"], second["resumed"], rtol=0, atol=0)
    assert second["resumed"]["head.memory.steps"] == len(BATCHES) + 3
    (network := Network()).load_state_dict(first["trained"])
    assert network.head.condition == DATA.condition
    assert network.bend.norm() < Network().bend.norm() / 2
    torch.testing.assert_close(
        [first["frozen"], second["frozen"], second["alone"]], 3 * [train(Network(store_rows=True), BATCHES, 0.0)]
    )


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), sys.argv[2])
    # After DistributedDataParallel, gloo's threads outlive their group, and can abort a process that shuts down.
    os._exit(0)
