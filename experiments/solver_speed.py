"""The SDP's speed and memory on one thread, against Clarabel and the cvxpylayers layer."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import torch_clr as clr
from experiments.clarabel_peer import objective, paper_problem, solve_with_clarabel
from experiments.config import from_command_line
from experiments.measure import in_fresh_process, one_thread, print_table, seconds


@dataclass(frozen=True)
class Config:
    seeds: int
    batch: int
    repeats: int
    terms: list[int]
    large: list[list[int]]


def random_losses(terms: int, dim: int) -> clr.TermLosses:
    """Terms of 2·dim rows each, whose rules scatter about a common one."""
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    y = normal(terms, 2 * dim, dim)
    rows = torch.cat([-y @ (normal(dim, 1) + 0.3 * normal(terms, dim, 1)), y], 2)
    return clr.TermLosses(rows.mT @ rows / (2 * dim), torch.ones(terms, dtype=torch.float64))


def passes(solver: str, losses: clr.TermLosses, penalty: float, repeats: int) -> tuple[float, float, Tensor]:
    """Seconds for the forward and the backward pass, and the gradient in the loss matrices."""
    layer, matrices = clr.SoftRegressionSDP(solver), losses.matrices.clone().requires_grad_()
    gradients: list[Tensor] = []

    def forward() -> Tensor:
        return layer(clr.TermLosses(matrices, losses.sizes), penalty).weights.sin().sum()

    # This first call also compiles the cvxpylayers layer, which is not counted.
    value = forward()
    backward = seconds(
        lambda: gradients.extend(torch.autograd.grad(value, matrices, retain_graph=True)), repeats, warm_up=False
    )
    return seconds(forward, repeats, warm_up=False), backward, gradients[0]


def against_clarabel(config: Config) -> None:
    layer = clr.SoftRegressionSDP()
    problems = [paper_problem(seed) for seed in range(config.seeds)]
    peers, times, errors = [], [], []
    for losses, penalty in problems:
        peer, solution = solve_with_clarabel(losses, penalty), layer(losses, penalty)
        peers.append(peer.seconds)
        times.append(seconds(partial(layer, losses, penalty), config.repeats))
        errors.append(abs(objective(losses, penalty, solution.weights, solution.ellipsoid) / peer.objective - 1))
    unit, single = statistics.median(peers), statistics.median(times)
    chosen = [problems[item % config.seeds] for item in range(config.batch)]
    batch = clr.TermLosses(
        torch.stack([losses.matrices for losses, _ in chosen]), torch.stack([losses.sizes for losses, _ in chosen])
    )
    penalties = torch.tensor([penalty for _, penalty in chosen]) * torch.logspace(-0.3, 0.3, config.batch)
    batched = seconds(partial(layer, batch, penalties), config.repeats) / config.batch
    rows = [("Clarabel's own time", unit), ("one solve", single), (f"each of a batch of {config.batch}", batched)]
    print_table(["m = 98, d = 10", "seconds", "times faster than Clarabel"], [(*row, unit / row[1]) for row in rows])
    print(f"Largest relative difference from Clarabel's objective: {max(errors):.1e}\n")


def against_cvxpylayers(config: Config) -> None:
    losses, penalty = paper_problem()
    native, layer = passes("native", losses, penalty, config.repeats), passes("cvxpylayers", losses, penalty, 1)
    rows = [
        (name, forward, backward, (layer[0] + layer[1]) / (forward + backward))
        for name, (forward, backward, _) in (("native", native), ("cvxpylayers", layer))
    ]
    print_table(["back end", "forward seconds", "backward seconds", "both: times faster than cvxpylayers"], rows)
    print(f"Relative difference between their gradients: {(native[2] - layer[2]).norm() / native[2].norm():.1e}\n")


def warm_starts(config: Config) -> None:
    layer, (losses, penalty) = clr.SoftRegressionSDP(), paper_problem()
    weights = layer(losses, penalty).weights
    reweight = partial(clr.OutlierReweighting(), losses, weights, good_mass=50_000.0)
    cases: dict[str, Callable[..., object]] = {
        "the same problem": partial(layer, losses, penalty),
        "λ larger by a tenth": partial(layer, losses, 1.1 * penalty),
        "after Algorithm 2": partial(layer, losses, penalty, reweight().outlier_weights),
        "a new centre": partial(layer, losses, penalty, center=weights.mean(0)),
    }
    rows = []
    for name, solve in cases.items():
        cold, warm = seconds(solve, config.repeats), seconds(partial(solve, warm_start=weights), config.repeats)
        rows.append((name, cold, warm, warm / cold))
    print_table(["next solve", "cold seconds", "warm seconds", "ratio"], rows)
    print(f"Algorithm 2 takes {seconds(reweight, config.repeats) / rows[0][1]:.2g} times as long as a cold solve.\n")


def growth_in_terms(config: Config) -> None:
    layer = clr.SoftRegressionSDP()
    solves = [partial(layer, random_losses(m, 10), m / 100) for m in config.terms]
    # The sizes take turns, so that a slow spell of the machine falls on all of them.
    rounds = [[seconds(solve, 1) for solve in solves] for _ in range(config.repeats)]
    times = [statistics.median(column) for column in zip(*rounds, strict=True)]
    rows = zip(config.terms, times, [times[0], *times], strict=False)
    print_table(["terms, d = 10", "seconds", "ratio to the row above"], [(m, now, now / last) for m, now, last in rows])


def solve_and_differentiate(terms: int, dim: int) -> tuple[bool, float, float]:
    losses = random_losses(terms, dim)
    losses.matrices.requires_grad_()
    found = []
    forward = seconds(lambda: found.append(clr.SoftRegressionSDP()(losses, terms / 100)), 1, warm_up=False)
    return bool(found[0].converged), forward, seconds(found[0].weights.sin().sum().backward, 1, warm_up=False)


def large_problems(config: Config) -> None:
    rows = []
    for terms, dim in config.large:
        result, _, gigabytes = in_fresh_process(solve_and_differentiate, terms, dim)
        rows.append((terms, dim, *result, gigabytes))
    print_table(["m", "d", "converged", "forward seconds", "backward seconds", "peak GB of the process"], rows)


def main() -> None:
    config, _ = from_command_line(Config, __doc__)
    with one_thread():
        for table in (against_clarabel, warm_starts, growth_in_terms, large_problems, against_cvxpylayers):
            table(config)


if __name__ == "__main__":
    main()
