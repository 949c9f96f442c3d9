"""What each stage of the search adds: held-out error and planted rules, with one setting changed at a time."""

import time
import warnings
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch

import torch_clr as clr
from experiments import corpus
from experiments.config import from_command_line
from experiments.measure import one_thread, print_table
from experiments.planted_tables import planted_cases
from experiments.table_peers import conjunction
from experiments.table_protocol import Answer, Task, held_out_errors, tasks


@dataclass(frozen=True)
class Config:
    """`variants` maps a name to fields of `SearchPolicy`, or to `list_regression`. Tables are cut to `max_rows`."""

    seeds: list[int]
    coverages: list[float]
    max_rows: int
    planted_tables: list[str]
    variants: dict[str, dict[str, Any]]


def search(all_tasks: list[Task], list_regression: bool = False, **fields: Any) -> list[Answer]:
    """The tasks of one table, which follow each other, are one batch."""
    answers = []
    for _, group in groupby(all_tasks, lambda task: task.name):
        batch = list(group)
        columns = clr.Columns(list(batch[0].frame), batch[0].categorical)
        x, y, z, train = (
            torch.tensor(np.stack(each))
            for each in zip(*((t.cells, t.design, t.target, t.train) for t in batch), strict=True)
        )
        seen = [each[train].unflatten(0, (len(batch), -1)) for each in (x, y, z)]
        mu = torch.tensor([task.mu for task in batch], dtype=torch.float64)
        chosen = clr.ColumnSearch(
            columns, policy=clr.SearchPolicy(**fields), list_regression=list_regression, max_candidates=1
        )
        with warnings.catch_warnings(action="ignore", category=clr.FitWarning):
            result = clr.ConditionalLinearRegression(mu, search=chosen)(*seen)
        for place in range(len(batch)):
            best = result[place].best
            length = sum(map(len, best.condition.terms))
            answers.append(Answer(best.condition(x[place]).numpy(), (y[place] @ best.weights).numpy(), length))
    return answers


def main(config: Config) -> None:
    real = list(tasks(corpus.tables("real", max_rows=config.max_rows), config.seeds, config.coverages))
    planted = list(planted_cases(corpus.tables("real", config.planted_tables, config.max_rows // 2), config.seeds, 0.1))
    table, first = [], 0.0
    with one_thread():
        peer = np.array([held_out_errors(task, conjunction(task)) for task in real])
        for name, settings in config.variants.items():
            began = time.process_time()
            answers = search(real, **settings)
            seconds = time.process_time() - began
            first = first or seconds
            ratios = np.array([held_out_errors(*each) for each in zip(real, answers, strict=True)]) / peer
            found = zip(search([task for _, task, _ in planted], **settings), planted, strict=True)
            whole = sum((a.covered & inside).sum() >= 0.95 * (a.covered | inside).sum() for a, (_, _, inside) in found)
            literals = np.mean([answer.literals for answer in answers])
            table.append([name, *map(corpus.mean_ratio, ratios.T), literals, whole, seconds / first])
    print_table(
        ["variant", "squared error", "absolute error", "literals", f"planted, of {len(planted)}", "time"], table
    )


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
