"""Learn cut points by gradient, where the planted ones lie between the points of the quantile grid."""

from dataclasses import dataclass

import torch
from torch import Tensor

import torch_clr as clr
from experiments.config import from_command_line
from experiments.figures import BLUE, GREEN, ORANGE, panels
from experiments.measure import print_table

NAMES = ["a", "b", "c"]
CONDITION = clr.Condition([[(0, True), (1, False)], [(2, True)]])


@dataclass(frozen=True)
class Config:
    seeds: int
    rows: int
    cuts: list[float]  # of three columns, each uniform in [0, 1]
    noise: float
    temperature: float
    softness: list[float]  # at the first step and at the last
    steps: int
    learning_rate: float
    figure: str


def learn(config: Config, seed: int) -> tuple[Tensor, str, float]:
    """The (steps, 3) path of the cuts, the hardened condition, and its Jaccard index with the planted rows."""
    generator = torch.Generator().manual_seed(seed)
    columns, y, junk = torch.rand(config.rows, 7, generator=generator, dtype=torch.float64).split(3, 1)
    good = CONDITION(columns > torch.tensor(config.cuts))
    noise = config.noise * torch.randn(config.rows, generator=generator, dtype=torch.float64)
    z = torch.where(good, y @ y.new_tensor([3, -2, 1]) + noise, 10 * junk[:, 0] - 5)
    mu = good.double().mean().item()

    thresholds = clr.LearnableThresholds(columns)
    model = clr.ConditionalLinearRegression(
        mu, temperature=config.temperature, max_candidates=1, max_levels=2, progress=False
    )
    # The loss has a crease where the coverage is just met, and much momentum would ring across it.
    optimiser = torch.optim.Adam(thresholds.parameters(), config.learning_rate, betas=(0.5, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, config.steps, config.learning_rate / 5)
    first, last = config.softness
    path = []
    for step in range(config.steps):
        thresholds.softness = first * (last / first) ** (step / (config.steps - 1))
        optimiser.zero_grad()
        model(thresholds(columns), y, z).best.loss.log().backward()
        optimiser.step()
        schedule.step()
        path.append(thresholds.cuts.detach()[:, 0])
    # The learned cuts may miss a few rows. Asking for all of μ would then add a whole term to make them up.
    condition = model(thresholds(columns), y, z, mu=0.97 * mu).harden().best.condition
    covered = condition(thresholds.harden(columns))
    return (
        torch.stack(path),
        condition.format(thresholds.names(NAMES)),
        float((covered & good).sum() / (covered | good).sum()),
    )


def main(config: Config) -> None:
    runs = [learn(config, seed) for seed in range(config.seeds)]
    with panels(config.figure, 1, width=6.5) as (ax,):
        for i, colour in enumerate((BLUE, ORANGE, GREEN)):
            ax.axhline(config.cuts[i], color=colour, linestyle=":")
            for seed, (path, _, _) in enumerate(runs):
                ax.plot(path[:, i], color=colour, linewidth=1, label=None if seed else f"column {NAMES[i]}")
        ax.set(xlabel="step", ylabel="cut point (dotted: planted)", ylim=(0, 1))
        ax.legend(frameon=False, ncols=3, loc="lower right")
    print_table(
        ["seed", "worst miss, % of the range", "Jaccard index", "condition"],
        [
            [seed, 100 * float((path[-1] - torch.tensor(config.cuts)).abs().max()), jaccard, f"`{text}`"]
            for seed, (path, text, jaccard) in enumerate(runs)
        ],
    )


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
