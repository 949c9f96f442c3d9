"""The whole pipeline on one thread: a trial of the paper's experiment, batches, and the backward pass."""

import statistics
from dataclasses import dataclass
from functools import partial

import torch

import torch_clr as clr
from experiments.config import from_command_line
from experiments.measure import in_fresh_process, one_thread, print_table, seconds


@dataclass(frozen=True)
class Config:
    seeds: int
    repeats: int
    resamples: int


def trial(seed: int) -> clr.Result:
    data = clr.datasets.planted(noise=10.0, seed=seed)
    return clr.ConditionalLinearRegression(0.5, progress=False)(data.x, data.y, data.z)


def paper_trial(config: Config) -> None:
    # Imported here so that the process whose memory is measured doesn't load cvxpy.
    from experiments.clarabel_peer import clarabel_seconds

    unit = clarabel_seconds(config.seeds)
    times = [seconds(partial(trial, seed), config.repeats) for seed in range(config.seeds)]
    rows = [("Clarabel, one solve", unit), ("a trial, median", statistics.median(times)), ("slowest", max(times))]
    print_table(["the paper's experiment", "seconds", "Clarabel solves"], [(*row, row[1] / unit) for row in rows])
    print(f"A process that runs one trial peaks at {in_fresh_process(peak_of_trial)[2]:.2f} GB.\n")


def peak_of_trial() -> None:
    trial(0)


def bootstrap(config: Config) -> None:
    model, rows = clr.ConditionalLinearRegression(0.45, progress=False), []
    for seed in range(config.seeds):
        data = clr.datasets.planted(rows=2000, attributes=6, dim=4, seed=seed)
        draws = torch.randint(2000, (config.resamples, 2000), generator=torch.Generator().manual_seed(seed))
        counts = torch.zeros_like(draws).scatter_add(1, draws, torch.ones_like(draws))
        fit = partial(model, data.x, data.y, data.z)
        batch = seconds(partial(fit, counts), config.repeats)
        loop = sum(seconds(partial(fit, one), 1, warm_up=False) for one in counts)
        rows.append((seed, loop, batch, loop / batch))
    print_table([f"{config.resamples} resamples, seed", "loop seconds", "batch seconds", "times faster"], rows)


def passes(data: clr.datasets.PlantedProblem, repeats: int) -> tuple[float, float]:
    """Seconds forward, and backward through every solve and every refit."""
    model = clr.ConditionalLinearRegression(0.5, progress=False)
    leaves = [tensor.clone().requires_grad_() for tensor in (data.y, data.z, torch.ones_like(data.z))]

    def forward() -> torch.Tensor:
        result = model(data.x, *leaves)
        return result.loss.sum() + result.term_weights.sin().sum()

    return seconds(forward, repeats), seconds(partial(torch.autograd.grad, forward(), leaves, None, True), repeats)


def backward(config: Config) -> None:
    rows = []
    for shape in [(2000, 6, 4), (100_000, 7, 10)]:
        ahead, back = passes(clr.datasets.planted(*shape), config.repeats)
        rows.append((*shape, ahead, back, back / ahead))
    print_table(["N", "n", "d", "forward seconds", "backward seconds", "ratio"], rows)


def main(config: Config) -> None:
    with one_thread():
        for table in (paper_trial, bootstrap, backward):
            table(config)


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
