"""Loss matrices on one thread: against one Gram product of the same data, and with a sketch against without."""

import operator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import torch_clr as clr
from experiments.config import from_command_line
from experiments.measure import one_thread, print_table, seconds
from torch_clr.solvers import SolverResult


@dataclass(frozen=True)
class Config:
    repeats: int
    shapes: list[list[int]]
    sketch: float
    sketch_shapes: list[list[int]]


def term_losses(x: Tensor, y: Tensor, z: Tensor) -> clr.TermLosses:
    return clr.Rows.of(x, y, z).losses(clr.Terms.up_to(x.shape[1], 2))


def against_gram(rows: int, attributes: int, dim: int, repeats: int) -> list[object]:
    data = clr.datasets.planted(rows, attributes, dim)
    values = torch.cat([data.z[:, None], data.y], 1)
    # NumPy and PyTorch bring different BLAS libraries, and the peer is the faster one.
    gram = min(seconds(partial(operator.matmul, A.T, A), repeats) for A in (values, values.numpy()))
    ours = seconds(partial(term_losses, data.x, data.y, data.z), repeats)
    return [f"{rows:,}", attributes, dim, clr.Terms.count(attributes, 2), gram, ours, ours / gram]


def own_fits(hessians: Tensor, pulls: Tensor, trace_penalty: Tensor, _: Tensor | None = None) -> SolverResult:
    """In place of the SDP, which at large d would hide the cost of the loss matrices: each term's own fit."""
    offsets = torch.linalg.solve(hessians + 1e-9 * torch.eye(pulls.shape[2]), pulls[..., None])[..., 0]
    return SolverResult(offsets, offsets.mT @ offsets, trace_penalty > 0)


def against_exact(rows: int, attributes: int, dim: int, share: float) -> list[object]:
    data = clr.datasets.planted(rows, attributes, dim, n_terms=1, k=1)

    def fit(sketch: float | None) -> tuple[float, float]:
        model = clr.ConditionalLinearRegression(0.5, 1, own_fits, sketch=sketch, max_levels=1, progress=False)
        call = partial(model, data.x, data.y, data.z)
        return float(call().best.loss), seconds(call, 1, warm_up=False)

    (exact_loss, exact), (loss, sketched) = fit(None), fit(share)
    return [f"{rows:,}", attributes, dim, exact, sketched, exact / sketched, loss / exact_loss]


def main(config: Config) -> None:
    with one_thread():
        print_table(
            ["N", "n", "d", "terms", "Gram seconds", "loss matrices seconds", "ratio"],
            [against_gram(rows, attributes, dim, config.repeats) for rows, attributes, dim in config.shapes],
        )
        print_table(
            ["N", "n", "d", "exact fit seconds", f"with sketch={config.sketch}", "times faster", "loss ÷ exact loss"],
            [against_exact(rows, attributes, dim, config.sketch) for rows, attributes, dim in config.sketch_shapes],
        )


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
