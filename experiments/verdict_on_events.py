"""How often the verdict claims a segment in a yes/no target, where there is one and where there is none."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd

import torch_clr as clr
from experiments.config import from_command_line
from experiments.measure import one_thread, print_table


@dataclass(frozen=True)
class Config:
    tables: int
    rows: int
    folds: int
    mu: float
    seed: int


def simulate(rows: int, seed: int, is_planted: bool) -> tuple[pd.DataFrame, np.ndarray]:
    """One logistic equation. If a segment is planted, one slope is -1.5 there, and 1 on the other 65% of the rows."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(rows, 5)), columns=list("abcde"))
    inside = is_planted & (frame["a"] > 0) & (frame["b"] <= 0.5)
    log_odds = frame["c"] * np.where(inside, -1.5, 1) + 0.5 * frame["d"] - random.uniform(0, 2)
    return frame, (random.logistic(size=rows) < log_odds).to_numpy()


def claims(estimator: clr.SegmentedClassifier | clr.ConditionalClassifier, config: Config, is_planted: bool) -> int:
    seeds = range(config.seed, config.seed + config.tables)
    with warnings.catch_warnings(action="ignore", category=clr.FitWarning), one_thread():
        figures = [estimator.fit(*simulate(config.rows, seed, is_planted)).figures_ for seed in seeds]
    return sum(each is not None and each.verdict == "beats_global" for each in figures)


def main(config: Config) -> None:
    estimators: dict[str, clr.SegmentedClassifier | clr.ConditionalClassifier] = {
        "SegmentedClassifier": clr.SegmentedClassifier(folds=config.folds),
        "ConditionalClassifier, gain": clr.ConditionalClassifier(config.mu, objective="gain", folds=config.folds),
    }
    rows = [
        [name, config.tables, claims(each, config, False), claims(each, config, True)]
        for name, each in estimators.items()
    ]
    print_table(["estimator", "tables", "beats_global: one equation", "beats_global: planted"], rows)


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
