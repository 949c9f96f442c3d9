"""What GroupedRegression claims: one equation, three, or none. And how its time grows with the groups."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np
import torch

import torch_clr as clr
from experiments.config import from_command_line
from experiments.measure import one_thread, print_table

NOISES = {
    "normal": lambda random, size: random.normal(size=size),
    "lognormal": lambda random, size: random.lognormal(0, 2, size),
    "Student's t₂": lambda random, size: random.standard_t(2, size),
}
CLOUDS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "all zero": lambda normal: 0 * normal,
    "normal": lambda normal: 1.5 * normal,
    "sphere": lambda normal: 3 * normal / np.linalg.norm(normal, axis=-1, keepdims=True),
    "lognormal": np.exp,
}
PREDICTORS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "normal": lambda normal: normal,
    "lognormal": np.exp,
    "binary": lambda normal: 1.0 * (normal > 0),
}
Shape = tuple[int, int, int, str]


@dataclass(frozen=True)
class Config:
    trials: int
    first_seed: int
    cases: list[tuple[int, int, int, list[float], float]]
    timed_groups: list[int]
    shapes: list[Shape]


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


def claims(shape: Shape, cloud: str, noise: str, share: float, config: Config) -> int:
    """The trials with a claim or, if a `share` of the groups follow one equation, with a claim of those groups."""
    (groups, rows, dim, predictors), trials = shape, config.trials
    random = np.random.default_rng([config.first_seed, list(CLOUDS).index(cloud), list(NOISES).index(noise)])
    group, planted = np.arange(groups).repeat(rows), np.arange(groups) < share * groups
    own = CLOUDS[cloud](random.normal(size=(trials, groups, dim)))
    own[:, planted] = own[:, :1]
    y = PREDICTORS[predictors](random.normal(size=(trials, len(group), dim - 1)))
    y = np.concatenate([y, np.ones((trials, len(group), 1))], -1)
    z = (y * own[:, group]).sum(-1) + 0.3 * NOISES[noise](random, y.shape[:2])
    found = clr.GroupedRegression(0.1)(*map(torch.from_numpy, (group, y, z)))
    is_right = 2 * found.members[..., planted].sum(-1) > found.members.sum(-1)
    return int((is_right if share else found.valid).any(1).sum())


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
    counts = []
    for cloud, noise in product(CLOUDS, NOISES):
        shares = (0.0,) if cloud == "all zero" else (0.0, 0.25)
        found = [
            " / ".join(str(claims(shape, cloud, noise, share, config)) for share in shares) for shape in config.shapes
        ]
        counts.append([cloud, noise, *found])
    print_table(
        ["own equations", "noise", *("{} groups of {} rows, d = {}, {}".format(*each) for each in config.shapes)],
        counts,
    )
    times = [sorted(seconds(groups, seed) for seed in seeds[:3])[len(seeds[:3]) // 2] for groups in config.timed_groups]
    ratios = ["", *(later / earlier for earlier, later in pairwise(times))]
    print_table(["groups", "CPU seconds", "over the row above"], zip(config.timed_groups, times, ratios, strict=True))


if __name__ == "__main__":
    with one_thread():
        main(from_command_line(Config, __doc__)[0])
