"""Pictures of found rules: the paper's line and sine wave, and the README's rule for wines."""

from dataclasses import dataclass

import numpy as np
import torch
from sklearn.datasets import load_wine

import torch_clr as clr
from experiments.config import from_command_line
from experiments.figures import BLUE, GREY, ORANGE, panels
from experiments.measure import print_table


@dataclass(frozen=True)
class Config:
    seed: int
    figure: str
    wine_figure: str


def draw_wines(path: str) -> None:
    """Draw one line through all wines, beside the rule's line through the wines that it covers."""
    wines = load_wine(as_frame=True).data.rename(columns={"od280/od315_of_diluted_wines": "od_ratio"})
    flavanoids, colour = wines.pop("flavanoids"), wines["color_intensity"]
    rule = clr.ConditionalRegressor(mu=0.6, regress_on=["color_intensity"]).fit(wines, flavanoids)
    covered = rule.covers(wines)
    with panels(path, 2, width=4.5, share_y=True) as (left, right):
        left.scatter(colour, flavanoids, 14, GREY)
        ends = np.array([colour.min(), colour.max()])
        left.plot(ends, np.polyval(np.polyfit(colour, flavanoids, 1), ends), color="black", linewidth=2)
        left.set(xlabel="color_intensity", ylabel="flavanoids", title=f"One line for all {len(wines)} wines")

        right.scatter(colour[covered], flavanoids[covered], 14, BLUE, label=f"{covered.sum()} covered wines")
        right.scatter(colour[~covered], flavanoids[~covered], 14, GREY, label=f"{(~covered).sum()} others")
        in_order = wines[covered].sort_values("color_intensity")
        right.plot(in_order["color_intensity"], rule.predict(in_order), color=ORANGE, linewidth=2.5)
        right.set(xlabel="color_intensity", title=f"Where {rule.condition_}")
        right.legend(loc="upper right", handletextpad=0)


def main(config: Config) -> None:
    draw_wines(config.wine_figure)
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
