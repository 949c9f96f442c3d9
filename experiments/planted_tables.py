"""Plant a three-term 2-DNF on the quartiles and categories of real tables, and see whose rows match it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from experiments import corpus
from experiments.config import from_command_line
from experiments.measure import one_thread, print_table
from experiments.table_peers import conjunction
from experiments.table_protocol import Method, Task, estimator, tasks


@dataclass(frozen=True)
class Config:
    """`noise` is that of the planted rows, beside a signal of about 1. The `tables` are cut to `rows`."""

    tables: list[str]
    rows: int
    seeds: list[int]
    noise: float


def planted_rows(task: Task, rng: np.random.Generator) -> np.ndarray:
    """A condition on 25% to 60% of the rows, in which each term alone holds on at least 5%."""
    literals = []
    for column, (cells, text) in enumerate(zip(task.cells.T, task.categorical, strict=True)):
        tests = cells == np.unique(cells)[:, None] if text else cells <= np.quantile(cells, [[0.25], [0.5], [0.75]])
        literals += [(column, rows) for rows in [*tests, *~tests] if 0.15 < rows.mean() < 0.85]
    for _ in range(10_000):
        pairs = [(literals[i], literals[j]) for i, j in rng.integers(len(literals), size=(3, 2))]
        terms = np.array([a & b & (first != second) for (first, a), (second, b) in pairs])
        if 0.25 < terms.any(0).mean() < 0.6 and (terms & (terms.sum(0) == 1)).mean(1).min() > 0.05:
            return np.logical_or.reduce(terms)
    raise SystemExit(f"{task.name} has too few columns to plant three terms on")


def planted_tasks(task: Task, noise: float, rng: np.random.Generator) -> tuple[np.ndarray, dict[str, Task]]:
    """The planted rows, and a task on the whole table for each kind of target outside them."""
    inside, predictors = planted_rows(task, rng), task.design[:, 1:]
    line, other = rng.normal(size=(2, predictors.shape[1])) @ predictors.T / np.sqrt(predictors.shape[1])
    small, large = rng.normal(size=(2, len(inside)))
    outsides = {
        "noise": 2 * large,
        "another line": other + large,
        "the real target": (task.target - task.target.mean()) / task.target.std(),
    }
    whole = replace(task, train=np.ones(len(inside), bool), mu=inside.mean())
    return inside, {
        name: replace(whole, target=np.where(inside, line + noise * small, z)) for name, z in outsides.items()
    }


def planted_cases(
    tables: Iterable[corpus.Table], seeds: list[int], noise: float
) -> Iterator[tuple[str, Task, np.ndarray]]:
    """For each table, seed and kind of target outside: that kind, the task and the planted rows."""
    for table in tasks(tables, seeds, [1.0]):
        inside, planted = planted_tasks(table, noise, np.random.default_rng([table.seed, len(table.target)]))
        yield from ((outside, task, inside) for outside, task in planted.items())


def main(config: Config) -> None:
    tables = corpus.tables("real", config.tables, config.rows)
    methods: dict[str, Method] = {"torch-clr": estimator, "conjunction": conjunction}
    records = []
    with one_thread():
        for outside, task, inside in planted_cases(tables, config.seeds, config.noise):
            for name, method in methods.items():
                covered = method(task).covered
                records.append((name, outside, (covered & inside).sum() / (covered | inside).sum()))
    results = pd.DataFrame(records, columns=["method", "outside", "jaccard"])
    means = results.pivot_table("jaccard", "method", "outside", sort=False)
    print_table(
        ["method", *means.columns, "least", "at least 0.95"],
        [
            [name, *means.loc[name], own.min(), f"{(own >= 0.95).sum()} of {len(own)}"]
            for name, own in results.groupby("method", sort=False).jaccard
        ],
    )


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
