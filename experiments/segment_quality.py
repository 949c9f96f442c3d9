"""The estimator beside its peers, on held-out halves of the corpus's tables with a numeric target."""

from dataclasses import dataclass, field, replace

import pandas as pd

from experiments import corpus
from experiments.config import from_command_line
from experiments.measure import print_table
from experiments.table_peers import installed_peers
from experiments.table_protocol import Method, estimator, over_reference, print_summary, run, tasks

OURS: dict[str, Method] = {
    "default": estimator,
    "another seed": lambda task: estimator(replace(task, seed=task.seed + 1)),
}


@dataclass(frozen=True)
class Config:
    """`methods` are of `OURS` or peers. No `tables` means all."""

    seeds: list[int]
    coverages: list[float]
    methods: list[str]
    tables: list[str] = field(default_factory=list)
    max_rows: int = corpus.MAX_ROWS


def measure(config: Config) -> pd.DataFrame:
    """Each method's figures on each task, over those of the best conjunction."""
    known = OURS | installed_peers()
    if absent := [name for name in config.methods if name not in known]:
        print(f"Left out, as unknown or not installed: {', '.join(absent)}\n")
    methods = {name: known[name] for name in [*config.methods, "conjunction"] if name in known}
    tables = corpus.tables("real", config.tables, config.max_rows)
    return over_reference(run(methods, tasks(tables, config.seeds, config.coverages)), "conjunction")


def report(ratios: pd.DataFrame) -> None:
    """Print the summary, the squared errors at each coverage, and the tables on which each method does worst."""
    print_summary(ratios)
    by_mu, by_table = (
        ratios.dropna(subset="squared").pivot_table("squared", "method", by, corpus.mean_ratio, sort=False)
        for by in ("mu", "table")
    )
    worst = [
        ", ".join(f"{name} {ratio:.2f}" for name, ratio in row.nlargest(4).items()) for _, row in by_table.iterrows()
    ]
    print_table(
        ["method", *(f"μ = {mu}" for mu in by_mu), "median table", "worst tables"],
        zip(by_mu.index, *by_mu.T.to_numpy(), by_table.median(axis=1), worst, strict=True),
    )


if __name__ == "__main__":
    report(measure(from_command_line(Config, __doc__)[0]))
