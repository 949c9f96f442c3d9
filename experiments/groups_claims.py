"""What GroupedRegression claims: one equation, three, or none. And how its time grows with the groups."""

import time
from dataclasses import dataclass
from itertools import pairwise

import torch

import torch_clr as clr
from experiments.config import from_command_line
from experiments.measure import one_thread, print_table


@dataclass(frozen=True)
class Config:
    trials: int
    first_seed: int
    cases: list[tuple[int, int, int, list[float], float]]
    timed_groups: list[int]


def trial(groups: int, rows: int, dim: int, shares: list[float], mu: float, seed: int) -> tuple[bool, bool, int, int]:
    """Whether the count of equations is right, whether all are close, and the members that were missed and added."""
    data = clr.datasets.planted_groups(groups, rows, dim, shares, seed=seed)
    found = clr.GroupedRegression(mu)(data.group, data.y, data.z)
    close, missed, added = True, 0, int(found.members.sum())
    for weights, members in zip(data.weights, data.members, strict=True):
        own = members[data.group]
        best = torch.linalg.lstsq(data.y[own], data.z[own, None]).solution[:, 0]
        error, k = (found.weights - weights).norm(dim=1).where(found.valid, torch.inf).min(0)
        close &= bool(error <= 2 * (best - weights).norm())
        missed += int((members & ~found.members[k]).sum())
        added -= int((members & found.members[k]).sum())
    return int(found.valid.sum()) == len(shares), close, missed, added


def seconds(groups: int, seed: int) -> float:
    data = clr.datasets.planted_groups(groups, rows=4, seed=seed)
    began = time.process_time()
    clr.GroupedRegression(0.3)(data.group, data.y, data.z)
    return time.process_time() - began


def main(config: Config) -> None:
    table, seeds = [], range(config.first_seed, config.first_seed + config.trials)
    for case in config.cases:
        count, close, missed, added = map(sum, zip(*(trial(*case, seed) for seed in seeds), strict=True))
        table.append([*case, count, close if case[3] else "", missed / len(seeds), added / len(seeds)])
    print(f"Of {config.trials} trials:\n")
    results = ["right count", "within twice the least error", "members missed", "members added"]
    print_table(["groups", "rows", "d", "shares", "mu", *results], table)
    times = [sorted(seconds(groups, seed) for seed in seeds[:3])[len(seeds[:3]) // 2] for groups in config.timed_groups]
    ratios = ["", *(later / earlier for earlier, later in pairwise(times))]
    print_table(["groups", "CPU seconds", "over the row above"], zip(config.timed_groups, times, ratios, strict=True))


if __name__ == "__main__":
    with one_thread():
        main(from_command_line(Config, __doc__)[0])
