"""Each row's influence on the coefficients, by backward passes, against leaving the row out."""

from dataclasses import dataclass

import torch

import torch_clr as clr
from experiments.config import from_command_line
from experiments.figures import BLUE, GREY, panels
from experiments.measure import print_table


@dataclass(frozen=True)
class Config:
    rows: int
    dim: int
    mu: float
    seed: int
    figure: str


def main(config: Config) -> None:
    data = clr.datasets.planted(config.rows, attributes=4, dim=config.dim, n_terms=2, seed=config.seed)
    model = clr.ConditionalLinearRegression(config.mu, max_levels=3)
    weight = torch.ones_like(data.z, requires_grad=True)
    best = model(data.x, data.y, data.z, weight).best
    influence = torch.stack([torch.autograd.grad(w, weight, retain_graph=True)[0] for w in best.weights], 1)

    # Every leave-one-out refit, search included, as one batch.
    refits = model(data.x, data.y, data.z, 1 - torch.eye(config.rows))
    actual, covered = refits.weights[:, 0] - best.weights.detach(), best.condition(data.x)
    inside = data.y * covered[:, None]
    leverage = (inside @ torch.linalg.inv(inside.T @ inside) * inside).sum(1, keepdim=True)

    with panels(config.figure, 1, width=4.6) as (ax,):
        ax.axline((0, 0), slope=1, color=GREY, linewidth=1)
        ax.scatter(-influence, actual, 6, BLUE)
        ax.locator_params(nbins=5)
        ax.set(xlabel="change predicted by the gradient", ylabel="change on leaving the row out")
    print_table(
        ["measure", "value"],
        [
            [
                "refits that keep the condition",
                f"{int((refits.covers(data.x)[:, 0] == covered).all(1).sum())} of {config.rows}",
            ],
            ["relative error of the gradient's prediction", float((actual + influence).norm() / actual.norm())],
            ["the same, divided by 1 - leverage", float((actual + influence / (1 - leverage)).norm() / actual.norm())],
            ["largest influence of a row outside the condition", float(influence[~covered].abs().max())],
        ],
    )


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
