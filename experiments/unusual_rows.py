"""How many ordinary new rows are flagged as unusual, and how many with one mistyped cell."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd

import torch_clr as clr
from experiments import corpus
from experiments.config import from_command_line
from experiments.measure import one_thread, print_table

TYPOS: list[Callable[[np.ndarray], np.ndarray]] = [
    lambda cells: cells * 10,
    lambda cells: cells * 100,
    lambda cells: cells / 10,
    lambda cells: -cells,
    lambda cells: cells * 0,
    lambda cells: cells * 0 - 999,
]


@dataclass(frozen=True)
class Config:
    seeds: int
    mu: float
    harm: float
    tables: tuple[str, ...] = ()
    max_rows: int = 2000


def counts(frame: pd.DataFrame, target: pd.Series, seed: int, config: Config) -> np.ndarray:
    """Flagged and all, of the covered new rows; and of their mistyped copies that stay covered and move by `harm`."""
    train = np.random.default_rng(seed).permutation(len(frame)) % 2 == 0
    with warnings.catch_warnings(action="ignore", category=clr.FitWarning), one_thread():
        estimator = clr.ConditionalRegressor(config.mu, random_state=seed).fit(frame[train], target[train])
        new = frame[~train & estimator.covers(frame)]
        copies = [
            new.assign(**{name: typo(new[name].to_numpy(float))})
            for name in frame.select_dtypes("number")
            for typo in TYPOS
        ]
        mistyped = pd.concat(copies)
        moved = np.abs(estimator.predict(mistyped) - np.tile(estimator.predict(new), len(copies)))
        harmful = mistyped[estimator.covers(mistyped) & (moved >= config.harm * estimator.rules_[0].error)]
        return np.array([estimator.unusual(new).sum(), len(new), estimator.unusual(harmful).sum(), len(harmful)])


def main(config: Config) -> None:
    totals = {
        table.name: np.sum([counts(table.frame, table.target, seed, config) for seed in range(config.seeds)], axis=0)
        for table in corpus.tables("real", config.tables, config.max_rows)
    }
    totals["all"] = np.sum(list(totals.values()), axis=0)
    lines = [
        [name, *(f"{part:,} of {whole:,}" for part, whole in total.reshape(2, 2))] for name, total in totals.items()
    ]
    print_table(["table", "ordinary rows flagged", "harmful typos flagged"], lines)


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
