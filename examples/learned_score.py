"""A network learns a score for the rule to read, where no condition on the raw columns follows the segment's edge."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

import torch_clr as clr
from experiments.config import from_command_line
from experiments.figures import BLUE, GREY, panels
from experiments.measure import print_table

NOISE, SCORE = 0.1, clr.Columns(["score"])
Rows = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Config:
    seeds: list[int]
    rows: int
    mu: float
    steps: int
    learning_rate: float
    figure: str


def searched(config: Config, train: Rows, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Each way returns its predictions for the new rows, and the mask of those that it covers."""
    best = clr.ConditionalLinearRegression(config.mu, columns=clr.Columns(5), progress=False)(*train).best
    return y @ best.weights, best.condition(x)


def softened(config: Config, train: Rows, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    score, overall = nn.Linear(5, 1), torch.linalg.lstsq(train[1], train[2][:, None]).solution.mT
    model = clr.RuleModel(["score > 0"], overall.expand(2, -1), columns=SCORE).soften(score(train[0]))
    optimiser = torch.optim.Adam([*score.parameters(), *model.parameters()], config.learning_rate)
    for step, rows in enumerate(torch.randint(config.rows, (config.steps, 256))):
        model.width = 0.3 * 0.1 ** (step / config.steps)
        optimiser.zero_grad()
        model.loss(score(train[0][rows]), train[1][rows], train[2][rows], mu=config.mu).backward()
        optimiser.step()
    out = model.eval()(score(x), y)
    return out.prediction.detach(), out.rule == 0


def with_the_layer(config: Config, train: Rows, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    score, layer = nn.Linear(5, 1), clr.ConditionalLinear(SCORE, in_features=2, mu=config.mu, width=0.3, warmup=10)
    optimiser = torch.optim.Adam(score.parameters(), config.learning_rate)
    for step, rows in enumerate(torch.randint(config.rows, (config.steps, 256))):
        layer.width = 0.3 * 0.1 ** (step / config.steps)
        optimiser.zero_grad()
        out = layer(score(train[0][rows]), train[1][rows, :2], train[2][rows])
        cast(Tensor, out.loss).backward()
        optimiser.step()
    out = layer.eval()(score(x), y[:, :2])
    return out.prediction, out.covered


def main(config: Config) -> None:
    ways = {
        "search on the raw columns": searched,
        "softened rule on a score": softened,
        "layer on a score": with_the_layer,
    }
    figures = torch.zeros(len(ways), 2, len(config.seeds))
    with panels(config.figure, len(ways), width=3.4, share_y=True) as axes:
        for run, seed in enumerate(config.seeds):
            torch.manual_seed(seed)
            x, y, noise = torch.randn(2 * config.rows, 8).split([5, 2, 1], 1)
            y, distance = (
                nn.functional.pad(y, (0, 1), value=1.0),
                x @ nn.functional.normalize(torch.randn(5), dim=0) - 0.1,
            )
            z = torch.where(distance > 0, 2 * y[:, 0] - y[:, 1] + NOISE * noise[:, 0], 2 * noise[:, 0])
            train, new = slice(config.rows), slice(config.rows, None)
            for place, (ax, (name, way)) in enumerate(zip(axes, ways.items(), strict=True)):
                prediction, covered = way(config, (x[train], y[train], z[train]), x[new], y[new])
                errors = prediction - z[new]
                figures[place, 0, run] = errors[covered].square().mean() / NOISE**2
                figures[place, 1, run] = covered.float().mean() / config.mu
                if run == 0:
                    ax.scatter(distance[new][~covered], errors[~covered], 3, GREY, label="other rows")
                    ax.scatter(distance[new][covered], errors[covered], 3, BLUE, label="covered")
                    ax.set_title(name, fontsize=10)
                    ax.set_xlabel("distance from the planted edge")
        axes[0].set_ylabel("held-out error")
        axes[0].legend(frameon=False, markerscale=3, loc="upper right")
    ranges = [[f"{each.min():.2f} to {each.max():.2f}" for each in way] for way in figures]
    print_table(
        ["", "held-out error / noise", "coverage / μ"], [[name, *row] for name, row in zip(ways, ranges, strict=True)]
    )


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
