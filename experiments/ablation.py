"""What each part of the search adds: held-out error and planted rules, with one part at a time switched off."""

import time
import warnings
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch

import torch_clr as clr
from experiments.config import from_command_line
from experiments.measure import one_thread, print_table
from experiments.planted_tables import planted_cases
from experiments.table_peers import conjunction
from experiments.table_protocol import Answer, Task, log_score, tasks


@dataclass(frozen=True)
class Config:
    """`variants` maps a name to fields of `SearchPolicy`. Rules are planted on each table's first `planted_rows`."""

    seeds: list[int]
    coverages: list[float]
    planted_seeds: list[int]
    planted_rows: int
    variants: dict[str, dict[str, Any]]


def search(all_tasks: list[Task], policy: clr.SearchPolicy) -> list[Answer]:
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
        model = clr.ConditionalLinearRegression(
            mu, columns=columns, policy=policy, list_regression=policy.list_points > 0
        )
        with warnings.catch_warnings(action="ignore", category=clr.FitWarning):
            result = model(*seen)
        for place in range(len(batch)):
            best = result[place].best
            length = sum(map(len, best.condition.terms))
            answers.append(Answer(best.condition(x[place]).numpy(), (y[place] @ best.weights).numpy(), length))
    return answers


def main() -> None:
    config, arguments = from_command_line(Config, __doc__, folder="CSV files whose last column is the target")
    real = list(tasks(arguments.folder, config.seeds, config.coverages))
    planted = list(planted_cases(arguments.folder, config.planted_seeds, 0.1, config.planted_rows))
    table, first = [], 0.0
    with one_thread():
        peer = np.array([log_score(task, conjunction(task)) for task in real])
        for name, fields in config.variants.items():
            policy, began = clr.SearchPolicy(**fields), time.process_time()
            answers = search(real, policy)
            seconds = time.process_time() - began
            first = first or seconds
            ratio = np.exp(np.mean([log_score(*each) for each in zip(real, answers, strict=True)] - peer))
            found = zip(search([task for _, task, _ in planted], policy), planted, strict=True)
            whole = sum((a.covered & inside).sum() >= 0.95 * (a.covered | inside).sum() for a, (_, _, inside) in found)
            table.append([name, ratio, np.mean([answer.literals for answer in answers]), whole, seconds / first])
    print_table(["variant", "× conjunction", "literals", f"planted rules, of {len(planted)}", "time"], table)


if __name__ == "__main__":
    main()
