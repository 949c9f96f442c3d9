"""What list regression, the per-term starts and the refit each add, where pooling terms should matter most."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import torch_clr as clr
from experiments.config import from_command_line
from experiments.measure import print_table

MU = 0.5
VARIANTS: dict[str, dict[str, Any]] = {
    "list, no refit": {"starts": ["list"], "refit": clr.Refit(0)},
    "ŵ, no refit": {"starts": ["term_weights"], "refit": clr.Refit(0)},
    "per-term fits, no refit": {"starts": ["term_fits"], "refit": clr.Refit(0)},
    "list": {"starts": ["list"]},
    "list and ŵ": {"starts": ["list", "term_weights"]},
    "per-term fits": {"starts": ["term_fits"]},
    "all three": {"starts": ["list", "term_weights", "term_fits"]},
    "all three, polished": {"polishing": clr.Polishing()},
}


@dataclass(frozen=True)
class Config:
    trials: int
    first_seed: int
    cases: list[tuple[str, int, int, float]]


class RunOnce(nn.Module):
    """List regression for variants that share their data: it runs for the first, and the others get its answer."""

    found: Any = None

    def forward(self, *arguments: Any, **options: Any) -> Any:
        self.found = self.found or clr.ListRegression()(*arguments, **options)
        return self.found


def simulate(case: str, rows: int, dim: int, noise: float, seed: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """x, y, z and the planted rows."""
    data = clr.datasets.planted(rows, attributes=6, dim=dim, n_terms=4, mu=MU, noise=noise, seed=seed)
    x, y, z, good = data.x, data.y, data.z, data.condition(data.x)
    if case == "unequal covariances":  # each literal all but hides one predictor, so no term sees them all
        hidden = y * torch.where(torch.cat([x, ~x], 1), 0.02, 1.0)
        y, z = hidden, z + good * ((hidden - y) @ data.weights)
    if case == "adversarial terms":  # the other rows follow four nearby rules exactly, none on enough rows
        shifts = 4 * torch.randn(4, dim, dtype=y.dtype, generator=torch.Generator().manual_seed(seed))
        z = z.where(good, (y * (data.weights + shifts[2 * x[:, 0] + x[:, 1]])).sum(1))
    return x, y, z, good


def main(config: Config) -> None:
    table = []
    for case in config.cases:
        seeds = range(config.first_seed, config.first_seed + config.trials)
        x, y, z, good = map(torch.stack, zip(*(simulate(*case, seed) for seed in seeds), strict=True))
        row, shared = list(case), RunOnce()
        for settings in VARIANTS.values():
            with warnings.catch_warnings(action="ignore", category=clr.FitWarning):
                covered = clr.ConditionalLinearRegression(MU, list_regression=shared, **settings)(x, y, z).covers(x)[
                    :, 0
                ]
            jaccard = (covered & good).sum(1) / (covered | good).sum(1)
            row.append(f"{int((jaccard == 1).sum())} ({jaccard.mean():.2f})")
        table.append([*row, int((~shared.found.valid.any(-1)).sum())])
    print(f"Exact recoveries in {config.trials} trials (mean Jaccard index), by where the covers start:\n")
    print_table(["case", "N", "d", "noise", *VARIANTS, "empty lists"], table)


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
