"""What sketching the loss matrices saves in time and costs in loss, on one thread."""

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
    sketch: float
    shapes: list[list[int]]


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
            ["N", "n", "d", "exact fit seconds", f"with sketch={config.sketch}", "times faster", "loss ÷ exact loss"],
            [against_exact(rows, attributes, dim, config.sketch) for rows, attributes, dim in config.shapes],
        )


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
