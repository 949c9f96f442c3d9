"""How often the verdict is right, and how many fresh rows the intervals hold, on simulated tables."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

import torch_clr as clr
from experiments.config import from_command_line
from experiments.measure import one_thread, print_table

KINDS = ("pure noise", "planted", "only the noise level differs")
VERDICTS = ("beats_global", "quieter", "nothing")
NUMBERS = ["a", "b", "c", "d", "e"]


@dataclass(frozen=True)
class Config:
    tables: int
    rows: int
    fresh_rows: int
    mu: float
    folds: int
    level: float
    seed: int


@dataclass(frozen=True)
class Trial:
    """The verdict, the share of fresh covered rows within their intervals, and whether each figure's interval held."""

    verdict: str
    rows_held: float
    error_held: bool
    coverage_held: bool


def simulate(kind: str, rows: int, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """A table whose segment has two terms and 42% of the rows. Seeds take turns at normal, heavy and skewed noise."""
    random = np.random.default_rng([seed, KINDS.index(kind)])
    inner, outer = random.normal(size=(2, len(NUMBERS)))
    contrast = random.uniform(2, 6)
    frame = pd.DataFrame(random.normal(size=(rows, len(NUMBERS))), columns=NUMBERS)
    numbers = frame.to_numpy()
    frame["group"], frame["flag"] = random.choice(list("pqrs"), rows), random.random(rows) < 0.5
    inside = ((frame["a"] > 0) & frame["flag"]) | ((frame["group"] == "p") & (frame["b"] <= 1.28))
    noises = random.normal(size=rows), random.standard_t(4, rows) / 2**0.5, random.exponential(size=rows) - 1
    noise = noises[seed % len(noises)]
    if kind == "pure noise":
        return frame, noise
    elsewhere = numbers @ (outer if kind == "planted" else inner) + contrast * noise
    return frame, np.where(inside, numbers @ inner + noise, elsewhere)


def run_trial(kind: str, seed: int, config: Config) -> Trial:
    frame, target = simulate(kind, config.rows + config.fresh_rows, seed)
    estimator = clr.ConditionalRegressor(config.mu, folds=config.folds, random_state=seed)
    figures = estimator.fit(frame[: config.rows], target[: config.rows]).figures_
    if figures is None:
        raise ValueError(f"rows must be at least folds = {config.folds}, got {config.rows}")
    fresh, actual = frame[config.rows :], target[config.rows :]
    covered = estimator.covers(fresh)
    low, high = estimator.predict_interval(fresh, config.level)[covered].T
    error = np.sqrt(np.mean((estimator.predict(fresh) - actual)[covered] ** 2))
    return Trial(
        figures.verdict,
        float(np.mean((low <= actual[covered]) & (actual[covered] <= high))),
        figures.error.low <= error <= figures.error.high,
        figures.coverage.low <= covered.mean() <= figures.coverage.high,
    )


def main() -> None:
    config, _ = from_command_line(Config, __doc__)
    seeds = range(config.seed, config.seed + config.tables)
    verdicts, intervals = [], []
    for kind in KINDS:
        with one_thread():
            trials = [run_trial(kind, seed, config) for seed in tqdm(seeds, kind, disable=None)]
        counts = Counter(trial.verdict for trial in trials)
        verdicts.append([kind, *(counts[verdict] for verdict in VERDICTS)])
        held = [trial.rows_held for trial in trials]
        figures_held = sum(trial.error_held for trial in trials), sum(trial.coverage_held for trial in trials)
        intervals.append([kind, f"{np.mean(held):.1%}", f"{min(held):.1%} to {max(held):.1%}", *figures_held])
    print_table(["tables", *VERDICTS], verdicts)
    print_table(["tables", "fresh rows held", "range over tables", "error held", "coverage held"], intervals)


if __name__ == "__main__":
    main()
