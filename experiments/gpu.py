"""Batched solves and batched pipelines on a device, against the CPU with all its threads.

Operations and host waits are counted on the CPU. They say what launching the work costs, on any device.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import torch_clr as clr
from experiments.config import from_command_line
from experiments.counting import counted
from experiments.measure import print_table, seconds

Job = Callable[[], Tensor]


@dataclass(frozen=True)
class Config:
    device: str
    repeats: int
    solves: list[int]
    pipelines: list[int]
    columns: list[int]
    segments: list[int]


def solves(count: int, device: str) -> Job:
    """The first program of the paper's experiment, m = 98 and d = 10, along a path of penalties."""
    data = clr.datasets.planted(noise=10.0)
    rows = clr.Rows.of(data.x.to(device), data.y.to(device), data.z.to(device))
    losses, penalties = rows.losses(clr.Terms.up_to(7, 2, device=device)), torch.logspace(3, 4, count, device=device)
    return lambda: clr.SoftRegressionSDP()(losses, penalties).weights.cpu()


def pipelines(count: int, device: str) -> Job:
    """Resamples of a planted problem with N = 2,000, n = 6 and d = 4."""
    data = clr.datasets.planted(rows=2000, attributes=6, dim=4)
    counts = torch.poisson(torch.ones(count, 2000), torch.Generator().manual_seed(0))
    tensors = [tensor.to(device) for tensor in (data.x, data.y, data.z, counts)]
    return lambda: clr.ConditionalLinearRegression(0.45, progress=False)(*tensors).weights[:, 0].cpu()


def columns(count: int, device: str) -> Job:
    """Resamples of 400 rows with 8 real columns and d = 4, where one rule holds on two boxes."""
    generator = torch.Generator().manual_seed(0)
    x, y, noise = torch.randn(400, 13, generator=generator, dtype=torch.float64).split([8, 4, 1], 1)
    inside = (x[:, 0] > 0) & (x[:, 1] < 0.3) | (x[:, 2] > 1)
    z = torch.where(inside, y.sum(1) + 0.1 * noise[:, 0], 3 * noise[:, 0])
    tensors = [tensor.to(device) for tensor in (x, y, z, torch.poisson(torch.ones(count, 400), generator))]
    model = clr.ConditionalLinearRegression(0.35, columns=clr.Columns(8), progress=False)
    return lambda: model(*tensors).weights[:, 0].cpu()


def segments(count: int, device: str) -> Job:
    """Separate problems of 400 rows with 8 real columns and d = 4, each of which has three segments."""
    generator = torch.Generator().manual_seed(0)
    problems = [torch.randn(400, 13, generator=generator, dtype=torch.float64) for _ in range(count)]
    x, y, noise = torch.stack(problems).split([8, 4, 1], -1)
    slope = torch.where(x[..., 0] > 0, 2.0, torch.where(x[..., 1] > 0.3, -1.0, 0.5))
    z = y.sum(-1) + slope * y[..., 0] + 0.3 * noise[..., 0]
    x, y, z = (tensor.to(device) for tensor in (x, y, z))
    model = clr.SegmentedRegression(clr.Columns(8), progress=False)
    return lambda: model(x, y, z).predict(x, y).cpu()


def compare(config: Config, make: Callable[[int, str], Job], count: int) -> list[object]:
    """Each job ends by copying its answer to the CPU, which waits for the device."""
    jobs = list(map(partial(make, count), ("cpu", config.device)))
    expected, found = (job() for job in jobs)
    host, device = (seconds(job, config.repeats, warm_up=False, clock=time.perf_counter) for job in jobs)
    counts, difference = counted(jobs[0]), float((found - expected).norm() / expected.norm())
    work = counts.operations.total(), counts.waits.total()
    return [make.__name__, count, *work, host, device, host / device, difference]


def main(config: Config) -> None:
    device = torch.device(config.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise SystemExit('PyTorch sees no CUDA device: install a CUDA build, or set device = "cpu" in the config')
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else config.device
    print(f"{name} against the CPU on {torch.get_num_threads()} thread(s), PyTorch {torch.__version__}\n")
    makers = solves, pipelines, columns, segments
    cases = [(make, count) for make in makers for count in getattr(config, make.__name__)]
    print_table(
        ["job", "batch", "operations", "host waits", "CPU s", "device s", "times faster", "relative difference"],
        [compare(config, *case) for case in cases],
    )


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
