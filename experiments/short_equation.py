"""Whether `max_predictors` finds a few true predictors among many, and the rows on which they hold."""

import warnings
from dataclasses import dataclass

import numpy as np
from tqdm.auto import tqdm

import torch_clr as clr
from experiments.config import from_command_line
from experiments.measure import one_thread, print_table


@dataclass(frozen=True)
class Config:
    trials: int
    rows: int
    columns: int
    true: int
    mu: float


def run_trial(seed: int, config: Config) -> tuple[bool, float]:
    """Whether the predictors are exactly the true ones, and the Jaccard index of the rows. The segment has 42%."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(config.rows, config.columns))
    first, second, *true = random.choice(config.columns, config.true + 2, replace=False)
    inside = (x[:, first] > -0.5) & (x[:, second] <= 0.3)
    own = x[:, true] @ (random.uniform(1, 2, config.true) * random.choice([-1, 1], config.true))
    target = np.where(inside, own + random.normal(0, 0.3, config.rows), random.normal(0, 4, config.rows))
    with warnings.catch_warnings(action="ignore", category=clr.FitWarning), one_thread():
        estimator = clr.ConditionalRegressor(config.mu, max_predictors=config.true, random_state=seed).fit(x, target)
    covered = estimator.covers(x)
    return set(np.flatnonzero(estimator.coef_)) == set(true), (covered & inside).sum() / (covered | inside).sum()


def main(config: Config) -> None:
    exact, overlap = np.array([run_trial(seed, config) for seed in tqdm(range(config.trials), disable=None)]).T
    row = [config.trials, int(exact.sum()), float(overlap.mean()), float(overlap.min())]
    print_table(["trials", "exactly the true predictors", "mean Jaccard index of the rows", "least"], [row])


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
