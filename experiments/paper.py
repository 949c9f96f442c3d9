"""The synthetic experiment of §4 of the paper."""

from dataclasses import dataclass, field

from tqdm import tqdm

import torch_clr as clr
from experiments.config import from_command_line
from experiments.measure import print_table


@dataclass(frozen=True)
class Data:
    rows: int = 100_000
    attributes: int = 7
    dim: int = 10
    n_terms: int = 4
    mu: float = 0.5


@dataclass(frozen=True)
class Constants:
    """Anything left out takes the package's default."""

    radius: float | None = None
    final_radius: float | None = None
    spectral_bound: float | None = None
    gamma: float | None = None  # if given, the cover of §3.2 from the list alone, with no refit


@dataclass(frozen=True)
class Config:
    trials: int
    noises: list[float]
    first_seed: int = 0
    solver: str = "native"
    data: Data = field(default_factory=Data)
    constants: Constants = field(default_factory=Constants)


@dataclass(frozen=True)
class Trial:
    norm: float  # ‖w*‖²
    rank: int | None  # of the planted rows in the list
    candidates: int
    distance: float  # from w* to Algorithm 4's nearest point
    solves: int


def trial(config: Config, noise: float, seed: int) -> Trial:
    data = clr.datasets.planted(**vars(config.data), noise=noise, seed=seed)
    settings = dict(vars(config.constants))
    if (gamma := settings.pop("gamma")) is not None:
        settings |= {"cover": clr.PaperCover(slack=gamma), "refit": clr.Refit(0), "starts": ["list"]}
        settings["beta"] = gamma / config.data.n_terms
    model = clr.ConditionalLinearRegression(config.data.mu, solver=config.solver, seed=seed, **settings)
    result = model(data.x, data.y, data.z)
    exact = [bool((one.condition(data.x) == data.condition(data.x)).all()) for one in result.candidates]
    listed = result.regression_list
    return Trial(
        norm=float(data.weights.square().sum()),
        rank=exact.index(True) + 1 if any(exact) else None,
        candidates=len(exact),
        distance=min((listed.points[listed.valid] - data.weights).norm(dim=-1).tolist(), default=float("inf")),
        solves=sum(int(level.solves) for level in result.levels),
    )


def main(config: Config) -> None:
    rows, seeds = [], range(config.first_seed, config.first_seed + config.trials)
    for noise in config.noises:
        trials = [trial(config, noise, seed) for seed in tqdm(seeds, f"noise {noise}", disable=None)]
        missed = ", ".join(f"{one.norm:.0f}" for one in trials if one.rank is None)
        rows.append(
            [
                noise,
                f"{sum(one.rank == 1 for one in trials)} of {len(trials)}",
                f"{sum(one.rank is not None for one in trials)} of {len(trials)}",
                missed or "none",
                max(one.candidates for one in trials),
                max(one.distance for one in trials),
                sum(one.solves for one in trials) / len(trials),
            ]
        )
    header = [
        "noise",
        "planted rows first",
        "in the list",
        "‖w*‖² of misses",
        "longest list",
        "worst distance",
        "solves",
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
