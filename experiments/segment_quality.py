"""The default estimator beside its peers, on held-out halves of the CSV files in a folder."""

from dataclasses import dataclass, replace

import numpy as np

from experiments.config import from_command_line
from experiments.measure import print_table
from experiments.table_peers import installed_peers
from experiments.table_protocol import Answer, Task, default_estimator, default_module, print_summary, run, tasks


@dataclass(frozen=True)
class Config:
    """`peers` may also name "module" and "another seed". `mistyped` is a share of the numeric cells."""

    seeds: list[int]
    coverages: list[float]
    peers: list[str]
    mistyped: float = 0.0


def another_seed(task: Task) -> Answer:
    return default_estimator(replace(task, seed=task.seed + 1000))


def main() -> None:
    config, arguments = from_command_line(Config, __doc__, folder="CSV files whose last column is the target")
    peers = installed_peers() | {"module": default_module, "another seed": another_seed}
    if absent := [name for name in config.peers if name not in peers]:
        print(f"Left out, as unknown or not installed: {', '.join(absent)}\n")
    chosen = {name: peers[name] for name in ["conjunction", *config.peers] if name in peers}
    all_tasks = tasks(arguments.folder, config.seeds, config.coverages, config.mistyped)
    results = run({"torch-clr": default_estimator, **chosen}, all_tasks)
    print_summary(results, "conjunction")
    scores = np.exp(results.pivot_table("log_score", ["table", "mu"], "method", sort=False))
    print_table(["table", "μ", *scores.columns], [[*case, *row] for case, row in scores.iterrows()])


if __name__ == "__main__":
    main()
