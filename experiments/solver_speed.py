"""The SDP's speed, accuracy and memory on one thread, against Moreau and Clarabel."""

import statistics
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_clr as clr
from experiments.clarabel_peer import paper_problem, solve_with_clarabel
from experiments.config import from_command_line
from experiments.measure import in_fresh_process, one_thread, print_table, seconds
from experiments.moreau_peer import Problem, Solve, in_best_units, moreau_layer


@dataclass(frozen=True)
class Config:
    seeds: list[int]
    repeats: int
    moreau_batch: int
    moreau: list[dict[str, Any]]
    sizes: list[list[int]]
    large: list[list[int]]


def random_losses(terms: int, dim: int) -> clr.TermLosses:
    """Terms of 2·dim rows each, whose rules scatter about a common one."""
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    y = normal(terms, 2 * dim, dim)
    rows = torch.cat([-y @ (normal(dim, 1) + 0.3 * normal(terms, dim, 1)), y], 2)
    return clr.TermLosses(rows.mT @ rows / (2 * dim), torch.ones(terms, dtype=torch.float64))


def offsets_of(solver: clr.solvers.Solver) -> Solve:
    return lambda H, g, lam: solver(H, g, lam).offsets


def with_gradient(solve: Solve, problem: Problem) -> tuple[Tensor, Tensor]:
    """The offsets, and the gradient of a function of them in all of H, g and λ."""
    inputs = [tensor.clone().requires_grad_() for tensor in problem]
    offsets = solve(*inputs)
    return offsets.detach(), torch.cat([each.flatten() for each in torch.autograd.grad(offsets.sin().sum(), inputs)])


def timed(solve: Solve, problem: Problem) -> float:
    """Seconds for a solve with its gradient. A quick one is the best of five, since the first finds cold caches."""
    work = partial(with_gradient, solve, problem)
    once = seconds(work, 1, warm_up=False)
    return once if once > 0.2 else min(seconds(work, 1, warm_up=False) for _ in range(5))


def on_the_papers_problem(config: Config) -> None:
    drawn = [paper_problem(seed) for seed in config.seeds]
    problems = [in_best_units(*each) for each in drawn]
    exact = [with_gradient(offsets_of(clr.solvers.StructuredSolver(tolerance=1e-12)), each) for each in problems]
    solves = {
        "native": offsets_of(clr.solvers.StructuredSolver()),
        "the cvxpylayers back end": offsets_of(clr.solvers.CvxpyLayersSolver()),
        **{f"Moreau {each or 'defaults'}": moreau_layer(98, 10, **each) for each in config.moreau},
    }
    errors = {
        name: [
            [
                float((found - true).norm() / true.norm())
                for found, true in zip(with_gradient(solve, problem), answer, strict=True)
            ]
            for problem, answer in zip(problems, exact, strict=True)
        ]
        for name, solve in solves.items()
    }
    # The solvers take turns, and each one's best round counts, since other programs only ever add time.
    rounds = [[[timed(solve, each) for solve in solves.values()] for each in problems] for _ in range(config.repeats)]
    times = torch.tensor(rounds).amin(0).mean(0).tolist()
    rows = [
        (name, time, time / times[0], *map(max, zip(*errors[name], strict=True)))
        for name, time in zip(solves, times, strict=True)
    ]
    print_table(["m = 98, d = 10", "seconds", "over native", "offsets' error", "gradient's error"], rows)
    clarabel = statistics.mean(solve_with_clarabel(*each).seconds for each in drawn)
    native = statistics.mean(seconds(partial(solves["native"], *each), 7) for each in problems)
    print(
        f"With no gradient, Clarabel takes {clarabel:.3g} s, {clarabel / native:.3g} times the native {native:.3g} s.\n"
    )


def by_size(config: Config) -> None:
    rows, native = [], offsets_of(clr.solvers.StructuredSolver())
    for terms, dim, batch in config.sizes:
        drawn = paper_problem(config.seeds[0]) if (terms, dim) == (98, 10) else (random_losses(terms, dim), terms / 100)
        H, g, lam = in_best_units(*drawn)
        problem = H.repeat(batch, 1, 1, 1), g.repeat(batch, 1, 1), lam * 2 ** torch.linspace(-1, 1, batch + 2)[1:-1]
        peer = moreau_layer(terms, dim, **config.moreau[0])
        step = config.moreau_batch if terms > 50 else batch
        parts = list(zip(*(tensor.split(step) for tensor in problem), strict=True))
        with torch.no_grad():
            peer(*parts[0])  # The first call with a batch size sets Moreau up, which is not counted.
        times = [(timed(native, problem), timed(peer, part)) for part in parts]
        ours, theirs = statistics.median(each for each, _ in times) / batch, sum(each for _, each in times) / batch
        clarabel = solve_with_clarabel(*drawn)
        rows.append((terms, dim, batch, 1000 * ours, theirs / ours, clarabel.seconds / ours))
    print_table(["m", "d", "batch", "native ms a problem", "Moreau over native", "Clarabel over native"], rows)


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
        for table in (on_the_papers_problem, by_size, large_problems):
            table(config)


if __name__ == "__main__":
    main()
