"""What the search costs on batches, on wide and long tables, and beside other programs."""

import contextlib
import io
import multiprocessing
import os
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import torch_clr as clr
from experiments.config import from_command_line
from experiments.measure import in_fresh_process, one_thread, print_table, seconds
from torch_clr.cli import main as torch_clr


@dataclass(frozen=True)
class Config:
    """Each of `tables` is [rows, columns, predictors]. `report` is [rows, columns], or empty."""

    resamples: int
    tables: list[list[int]]
    report: list[int]
    demos: bool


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


def report(rows: int, columns: int) -> float:
    """The seconds of `fit --report` on a table in which two columns of five are categories."""
    frame, target, _ = planted(rows, columns, 5)
    for place, name in enumerate(list(frame)[4 : 4 + 2 * columns // 5]):
        frame[name] = pd.qcut(frame[name], 2 + place % 9, labels=False).map("level {}".format)
    with tempfile.TemporaryDirectory() as folder:
        frame.assign(y=target).to_csv(table := Path(folder, "table.csv"), index=False)
        return command(["fit", str(table), "--target", "y", "--mu", "0.3", "--report", str(Path(folder, "page.html"))])[
            1
        ]


def command(arguments: list[str]) -> tuple[float, float]:
    """The wall and CPU seconds of a command, after the imports."""
    clr.ConditionalRegressor().fit(*planted(50, 4, 1)[:2])
    began = time.perf_counter(), time.process_time()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        if torch_clr(arguments):
            raise RuntimeError(f"torch-clr {' '.join(arguments)} failed")
    return time.perf_counter() - began[0], time.process_time() - began[1]


def demos_at_once(count: int) -> float:
    """The longest wall time of so many demos, each in a process with PyTorch's default threads."""
    with ProcessPoolExecutor(count, mp_context=multiprocessing.get_context("spawn")) as pool:
        return max(wall for wall, _ in pool.map(command, [["demo"]] * count))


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
    if config.demos:
        cores = os.cpu_count() or 1
        alone, together = demos_at_once(1), demos_at_once(cores)
        print_table(["demo alone", f"{cores} at once", "ratio"], [[alone, together, together / alone]])
    if config.resamples:
        print_table(["resamples", "batch", "loop", "ratio"], [[config.resamples, *batch_and_loop(config.resamples)]])
    fits = [(shape, *in_fresh_process(fit, *shape)) for shape in config.tables]
    header = ["rows", "columns", "predictors", "seconds", "Jaccard index", "peak GB"]
    print_table(header, [[*shape, *figures, gigabytes] for shape, figures, _, gigabytes in fits])
    if config.report:
        spent, _, gigabytes = in_fresh_process(report, *config.report)
        print_table(
            ["rows", "columns", "seconds with folds and a report", "peak GB"], [[*config.report, spent, gigabytes]]
        )


if __name__ == "__main__":
    main()
