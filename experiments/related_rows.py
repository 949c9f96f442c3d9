"""How many rows of new units the 90% prediction intervals hold, where each unit's rows are nearly identical."""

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
    units: int
    rows_each: int
    fresh_units: int


def simulate(units: int, rows_each: int, seed: int) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Each unit has nearly identical rows, and an effect of its own that no column explains."""
    random, unit = np.random.default_rng(seed), np.repeat(np.arange(units), rows_each)
    numbers = random.normal(size=(units, 4))[unit] + 0.05 * random.normal(size=(len(unit), 4))
    target = numbers[:, 0] - numbers[:, 1] + random.normal(size=units)[unit] + 0.1 * random.normal(size=len(unit))
    return pd.DataFrame(numbers, columns=list("abcd")), target, unit


def held(frame: pd.DataFrame, target: np.ndarray, train: np.ndarray, **related: np.ndarray) -> list[float]:
    """The share of the other covered rows that the intervals hold, their median width, and 1 if copies were found."""
    estimator = clr.ConditionalRegressor(0.4, folds=5)
    with warnings.catch_warnings(action="ignore", category=clr.FitWarning), one_thread():
        estimator.fit(frame[train], target[train], **{name: values[train] for name, values in related.items()})
        new = ~train & estimator.covers(frame)
        low, high = estimator.predict_interval(frame[new]).T
    noticed = any("Near copies" in notice for notice in estimator.notices_)
    return [float(np.mean((low <= target[new]) & (target[new] <= high))), float(np.median(high - low)), noticed]


def line(table: str, new: str, folds: str, trials: list[list[float]]) -> list[object]:
    share, width, noticed = np.array(trials).T
    return [table, new, folds, f"{share.mean():.1%}", float(np.median(width)), f"{noticed.sum():.0f} of {len(trials)}"]


def main(config: Config) -> None:
    tables = [simulate(config.units + config.fresh_units, config.rows_each, seed) for seed in range(config.tables)]
    rows = [
        line("simulated", "units", "at random", [held(x, z, unit < config.units) for x, z, unit in tables]),
        line("simulated", "units", "by group", [held(x, z, unit < config.units, groups=unit) for x, z, unit in tables]),
    ]
    print_table(["table", "new", "folds", "covered rows held", "median width", "near copies found"], rows)


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
