"""What the search costs on batches, and on wide and long tables."""

import time
import warnings
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch

import torch_clr as clr
from experiments.config import from_command_line
from experiments.measure import in_fresh_process, one_thread, print_table, seconds


@dataclass(frozen=True)
class Config:
    """Each of `tables` is [rows, columns, predictors]."""

    resamples: int
    tables: list[list[int]]


def planted(rows: int, columns: int, predictors: int) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """A table, its target, and the rows of two boxes on which that follows the last columns."""
    rng = np.random.default_rng(0)
    table = rng.normal(size=(rows, columns))
    inside = ((table[:, 0] > 0) & (table[:, 1] > 0)) | ((table[:, 2] > 0.5) & (table[:, 3] < 0))
    line = table[:, -predictors:] @ rng.normal(size=predictors) / np.sqrt(predictors)
    target = np.where(inside, line + 0.1 * rng.normal(size=rows), 2 * rng.normal(size=rows))
    return pd.DataFrame(table).add_prefix("x"), target, inside


def fit(rows: int, columns: int, predictors: int) -> tuple[float, float]:
    """The seconds of a fit after the imports, and the Jaccard index of the covered and the planted rows."""
    warnings.simplefilter("ignore", clr.FitWarning)
    clr.ConditionalRegressor().fit(*planted(50, 4, 1)[:2])
    frame, target, inside = planted(rows, columns, predictors)
    began = time.process_time()
    fitted = clr.ConditionalRegressor(0.3, regress_on=list(frame)[-predictors:]).fit(frame, target)
    spent, covered = time.process_time() - began, fitted.covers(frame)
    return spent, float((covered & inside).sum() / (covered | inside).sum())


def batch_and_loop(resamples: int) -> list[float]:
    flats = clr.datasets.rentals(rows=400)
    rent = torch.tensor(flats.pop("rent").to_numpy())
    coding = clr.tabular.Coding.of(flats)
    run = partial(clr.ConditionalLinearRegression(0.4, columns=coding.columns), *coding.tensors(flats), rent)
    counts = torch.poisson(torch.ones(resamples, 400), torch.Generator().manual_seed(0))
    with one_thread():
        batch, loop = seconds(lambda: run(counts), 1), seconds(lambda: list(map(run, counts)), 1, warm_up=False)
    return [batch, loop, loop / batch]


def main() -> None:
    config, _ = from_command_line(Config, __doc__)
    if config.resamples:
        print_table(["resamples", "batch", "loop", "ratio"], [[config.resamples, *batch_and_loop(config.resamples)]])
    fits = [(shape, *in_fresh_process(fit, *shape)) for shape in config.tables]
    header = ["rows", "columns", "predictors", "seconds", "Jaccard index", "peak GB"]
    print_table(header, [[*shape, *figures, gigabytes] for shape, figures, _, gigabytes in fits])


if __name__ == "__main__":
    main()
