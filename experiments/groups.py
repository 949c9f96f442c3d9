"""Find the equation that groups share: Algorithm 4, trimmed fits, a mixture fitted by EM, and GroupedRegression."""

import math
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

import torch_clr as clr
from experiments.config import from_command_line
from experiments.measure import one_thread, print_table

NOISE = 0.3
RESTARTS, EM_STEPS, MOST_COMPONENTS = 20, 60, 10


@dataclass(frozen=True)
class Config:
    trials: int
    first_seed: int
    cases: list[tuple[str, int, int, int, float]]


@dataclass(frozen=True)
class Problem:
    group: Tensor
    y: Tensor
    z: Tensor
    mu: float

    @cached_property
    def losses(self) -> clr.TermLosses:
        return clr.TermLosses.of_groups(self.group, self.y, self.z)

    @property
    def mass(self) -> float:
        return self.mu * len(self.z)

    @cached_property
    def listed(self) -> tuple[Any, float]:
        """Algorithm 4's result and its seconds, which several methods share."""
        began = time.process_time()
        with warnings.catch_warnings(action="ignore", category=clr.FitWarning):
            return clr.ListRegression()(self.losses, self.mass), time.process_time() - began


def simulate(kind: str, groups: int, rows: int, dim: int, share: float, seed: int) -> tuple[Problem, Tensor, Tensor]:
    """The problem, w*, and the rows that follow it. `kind` says how the other groups, or the predictors, differ."""
    data = clr.datasets.planted_groups(groups, rows, dim, [share], NOISE, seed)
    group, y, weights, good = data.group, data.y, data.weights[0], data.members[0][data.group]
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape: int) -> Tensor:
        return torch.randn(*shape, generator=generator, dtype=y.dtype)

    vectors, noise = 3 * torch.nn.functional.normalize(normal(groups, dim), dim=1), NOISE
    if kind == "unequal covariances":  # each group stretches its predictors by factors of its own
        y = y * normal(groups, dim).exp()[group] / math.e
    elif kind == "decoys":  # the others follow a few equations with less noise, each on 80% of the share
        rank = (~data.members[0]).cumsum(0) - 1
        vectors, noise = vectors[rank // int(0.8 * share * groups)], NOISE / 3
    elif kind == "quiet":  # the others have small predictors, and so a small loss under any equation
        y = y.where(good[:, None], y / 5)
    elif kind == "one side":  # the others are all off w* in one direction, by 3 to 10 times the noise
        vectors = weights + vectors[0] * torch.linspace(1 / 3, 1, groups)[:, None]
    elif kind == "plane":  # the others vary in a plane through w*
        vectors = weights + normal(groups, 2) @ vectors[:2] / 2**0.5
    elif kind != "plain":
        raise ValueError(f"unknown kind of case {kind!r}")
    error = normal(len(y))
    z = (y @ weights + NOISE * error).where(good, (y * vectors[group]).sum(1) + noise * error)
    return Problem(group, y, z, share), weights, good


def list_alone(problem: Problem) -> Tensor:
    listed = problem.listed[0]
    return listed.points[listed.valid]


def polished_list(problem: Problem) -> Tensor:
    listed = problem.listed[0]
    return clr.Polishing()(problem.losses, problem.mass, listed.points, listed.valid).points


def polished_estimates(problem: Problem) -> Tensor:
    """From the SDP alone: its estimate for each group takes the place of the group's own fit."""
    return clr.Polishing(term_starts=0)(problem.losses, problem.mass, problem.listed[0].term_weights).points


def trimmed_fits(problem: Problem) -> Tensor:
    return clr.Polishing()(problem.losses, problem.mass).points


def mixture(problem: Problem) -> Tensor:
    """The likeliest of several runs of EM. Each group belongs to one of about 1/μ regressions, each with its noise."""
    losses, count = problem.losses, min(math.ceil(1 / problem.mu), MOST_COMPONENTS)
    sizes, generator = losses.sizes, torch.Generator().manual_seed(0)
    # Half of the runs start from the fits of single groups, and half from a random partition.
    draws = torch.rand(RESTARTS, count, len(sizes), generator=generator, dtype=sizes.dtype)
    single, partition = draws == draws.amax(2, keepdim=True), draws == draws.amax(1, keepdim=True)
    weights = clr.TermLosses(
        losses.pooled(torch.cat([single[::2], partition[1::2]]).double()), draws[..., 0]
    ).least_squares()
    overall = losses.pooled()[0, 0]
    noise, shares = overall.expand(RESTARTS, count), torch.full_like(draws[..., 0], 1 / count)
    for _ in range(EM_STEPS):
        joint = (
            shares.log()[..., None] - sizes * (noise.log()[..., None] + losses.at_each(weights) / noise[..., None]) / 2
        )
        chances = joint.softmax(1)
        fitted = clr.TermLosses(losses.pooled(chances), chances @ sizes)
        weights, shares = fitted.least_squares(), chances.mean(2)
        # A prior worth one row keeps a component from collapsing onto a few groups that it fits exactly.
        noise = (fitted.sizes * fitted.at(weights).clamp(min=0) + overall / 100) / (fitted.sizes + 1)
    return weights[joint.logsumexp(1).sum(1).argmax()]


def grouped(problem: Problem) -> Tensor:
    found = clr.GroupedRegression(problem.mu)(problem.group, problem.y, problem.z)
    return found.weights[found.valid]


METHODS: dict[str, Callable[[Problem], Tensor]] = {
    "list": list_alone,
    "polished list": polished_list,
    "polished ŵ": polished_estimates,
    "trimmed fits": trimmed_fits,
    "EM": mixture,
    "GroupedRegression": grouped,
}
WITH_SDP = (list_alone, polished_list, polished_estimates)


def run(method: Callable[[Problem], Tensor], problem: Problem) -> tuple[Tensor, float]:
    """The method's points, and its CPU seconds."""
    shared = problem.listed[1] if method in WITH_SDP else 0
    began = time.process_time()
    return method(problem), time.process_time() - began + shared


def nearest(points: Tensor, weights: Tensor) -> float:
    return min((points - weights).norm(dim=-1).tolist(), default=math.inf)


def main(config: Config) -> None:
    table, times = [], []
    for case in config.cases:
        best, silent = [], 0
        results: dict[str, list[tuple[float, float]]] = {name: [] for name in METHODS}
        for seed in range(config.first_seed, config.first_seed + config.trials):
            problem, weights, good = simulate(*case, seed)
            best.append(nearest(torch.linalg.lstsq(problem.y[good], problem.z[good, None]).solution.mT, weights))
            for name, method in METHODS.items():
                points, seconds = run(method, problem)
                results[name].append((nearest(points, weights), seconds))
            silent += results["list"][-1][0] > 0.5 and not problem.listed[0].status
        cells, medians = [], []
        for errors, spent in (zip(*each, strict=True) for each in results.values()):
            close = sum(error <= 2 * least for error, least in zip(errors, best, strict=True))
            cells.append(f"{close} ({statistics.median(errors):.2f})".replace("inf", "none"))
            medians.append(statistics.median(spent))
        table.append([*case, f"{statistics.median(best):.2f}", *cells, silent])
        times.append([*case, *(each / medians[list(METHODS).index("trimmed fits")] for each in medians)])
    head = ["others", "groups", "rows", "d", "share"]
    print(f"Trials of {config.trials} within twice the error of least squares on the true groups (median error):\n")
    print_table([*head, "true groups", *METHODS, "lists off by 0.5, with status 0"], table)
    print("CPU time over that of the trimmed fits:\n")
    print_table([*head, *METHODS], times)


if __name__ == "__main__":
    with one_thread():
        main(from_command_line(Config, __doc__)[0])
