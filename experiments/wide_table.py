"""The time and peak memory of a default fit on a long, wide table with a planted rule."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

import torch_clr as clr
from experiments.config import from_command_line
from experiments.measure import in_fresh_process, print_table


@dataclass(frozen=True)
class Config:
    rows: int
    columns: int
    seed: int = 0


def fit(config: Config) -> float:
    """The Jaccard index of the covered and the planted rows."""
    rng = np.random.default_rng(config.seed)
    table = rng.normal(size=(config.rows, config.columns))
    inside = ((table[:, 0] > 0) & (table[:, 1] > 0)) | ((table[:, 2] > 0.5) & (table[:, 3] < 0))
    line = table @ rng.normal(size=config.columns) / np.sqrt(config.columns)
    target = np.where(inside, line + 0.1 * rng.normal(size=config.rows), 2 * rng.normal(size=config.rows))
    frame = pd.DataFrame(table).add_prefix("x")
    covered = clr.ConditionalRegressor(0.35).fit(frame, target).covers(frame)
    return float((covered & inside).sum() / (covered | inside).sum())


def main() -> None:
    config, _ = from_command_line(Config, __doc__)
    jaccard, seconds, gigabytes = in_fresh_process(fit, config)
    print_table(
        ["rows", "columns", "seconds", "peak GB", "Jaccard index"],
        [[config.rows, config.columns, seconds, gigabytes, jaccard]],
    )


if __name__ == "__main__":
    main()
