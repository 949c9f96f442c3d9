"""What each stage of the table search adds: the same benchmark, with one stage at a time switched off."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch_clr as clr
from experiments.config import from_command_line
from experiments.table_peers import conjunction
from experiments.table_protocol import Answer, Method, Task, print_summary, run, tasks


@dataclass(frozen=True)
class Config:
    """`variants` maps a name to arguments of `TableSearch`."""

    seeds: list[int]
    coverages: list[float]
    variants: dict[str, dict[str, Any]]


def search(task: Task, **settings: Any) -> Answer:
    cells, predictors, train = task.cells, task.design[:, 1:], task.train
    module = clr.TableSearch(task.mu, **settings)
    best = module(cells[train], predictors[train], task.target[train], categorical=task.categorical)[0]
    return Answer(best.covers(cells), predictors @ best.coef + best.intercept, sum(map(len, best.terms)))


def main() -> None:
    config, arguments = from_command_line(Config, __doc__, folder="CSV files whose last column is the target")
    methods: dict[str, Method] = {name: partial(search, **settings) for name, settings in config.variants.items()}
    results = run({**methods, "conjunction": conjunction}, tasks(arguments.folder, config.seeds, config.coverages))
    print_summary(results, "conjunction")


if __name__ == "__main__":
    main()
