"""Sketched least squares against the direct solvers: time by width, and accuracy by condition number."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import torch_clr as clr
from experiments.config import from_command_line
from experiments.measure import one_thread, print_table, seconds


@dataclass(frozen=True)
class Config:
    rows: int
    widths: list[int]
    repeats: int
    accuracy_width: int
    condition_numbers: list[float]
    noises: list[float]
    seed: int


def direct(A: Tensor, b: Tensor) -> Tensor:
    # With its default cut-off, torch would drop the small singular values of the ill-conditioned problems.
    return torch.linalg.lstsq(A, b[:, None], rcond=1e-15).solution[:, 0]


def gram(A: Tensor, b: Tensor) -> Tensor:
    return torch.linalg.solve(A.T @ A, b @ A)


SOLVERS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "torch.linalg.lstsq": direct,
    "solve": partial(clr.sketch.lstsq, method="solve"),
    "precondition": partial(clr.sketch.lstsq, method="precondition"),
    "Gram matrix": gram,
}


def speed(config: Config, d: int, generator: torch.Generator) -> list[object]:
    A = torch.randn(config.rows, d, dtype=torch.float64, generator=generator)
    b = A.sum(1) + torch.randn(config.rows, dtype=torch.float64, generator=generator)
    residuals = {name: float((A @ solve(A, b) - b).square().sum()) for name, solve in SOLVERS.items()}
    reference, *others = (seconds(partial(solve, A, b), config.repeats, warm_up=False) for solve in SOLVERS.values())
    return [d, reference, *(reference / time for time in others), residuals["solve"] / residuals["torch.linalg.lstsq"]]


def accuracy(config: Config, generator: torch.Generator) -> list[list[object]]:
    """The error of x, on problems whose solution is known: the noise is orthogonal to the columns of A."""
    d = config.accuracy_width
    normal = partial(torch.randn, dtype=torch.float64, generator=generator)
    left, right, x = torch.linalg.qr(normal(config.rows, d + 1)).Q, torch.linalg.qr(normal(d, d)).Q, normal(d)
    x /= x.norm()
    table: list[list[object]] = []
    for condition in config.condition_numbers:
        A = left[:, :d] @ (torch.logspace(0, -math.log10(condition), d, dtype=torch.float64)[:, None] * right)
        for noise in config.noises:
            b = A @ x + noise * left[:, d]
            table.append([condition, noise, *(float((solve(A, b) - x).norm()) for solve in SOLVERS.values())])
    return table


def main() -> None:
    config, _ = from_command_line(Config, __doc__)
    generator = torch.Generator().manual_seed(config.seed)
    reference, *others = SOLVERS
    print(f"Speed at {config.rows:,} rows in float64, as a multiple of that of {reference}\n")
    header = ["d", f"seconds of {reference}", *others, "squared residual of solve / optimum"]
    print_table(header, [speed(config, d, generator) for d in config.widths])
    print(f"Relative error of x at d = {config.accuracy_width}\n")
    print_table(["condition number", "residual", *SOLVERS], accuracy(config, generator))


if __name__ == "__main__":
    with one_thread():
        main()
