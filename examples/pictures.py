"""The line and the sine wave, with the segment that the pipeline finds in each."""

from dataclasses import dataclass

import torch

import torch_clr as clr
from experiments.config import from_command_line
from experiments.figures import BLUE, GREY, ORANGE, panels
from experiments.measure import print_table


@dataclass(frozen=True)
class Config:
    seed: int
    figure: str


def main(config: Config) -> None:
    problems = [
        (clr.datasets.line(seed=config.seed), 0.25, None),
        (clr.datasets.sine(seed=config.seed), 0.5, ["y > -π/2", "y > 0", "y > π/2"]),
    ]
    table = []
    with panels(config.figure, 2) as axes:
        for ax, (data, mu, names) in zip(axes, problems, strict=True):
            best = clr.ConditionalLinearRegression(mu)(data.x, data.y, data.z).best
            covered, y = best.condition(data.x), data.y[:, 0]
            ends = torch.stack(y[covered].aminmax())
            ax.scatter(y[~covered], data.z[~covered], 5, GREY)
            ax.scatter(y[covered], data.z[covered], 5, BLUE)
            ax.plot(ends, best.weights * ends, color=ORANGE)
            ax.set(xlabel="y", ylabel="z")
            ax.set_title(f"z = {best.weights.item():.2f} y where\n{best.condition.format(names)}", fontsize=10)
            table.append([data.weights.item(), best.weights.item(), torch.equal(covered, data.condition(data.x))])
    print_table(["true slope", "slope found", "planted rows"], table)


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
