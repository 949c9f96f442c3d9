"""`ConditionalLinear` on the corpus's larger tables, beside a plain network with `find_slice`, and a variance head."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

import torch_clr as clr
from experiments import corpus
from experiments.config import from_command_line
from experiments.layer_training import Problem, Rows, Training, with_a_slice, with_a_variance_head, with_the_layer
from experiments.measure import one_thread, print_table


@dataclass(frozen=True)
class Config:
    tables: list[str]
    seeds: list[int]
    shares: list[float]
    training: Training


def problem_of(table: corpus.Table, seed: int) -> Problem:
    """Half of the rows are known. The condition may use every column, and the encoder gets them standardised."""
    known, new = torch.from_numpy(np.random.default_rng(seed).permutation(len(table.frame))).tensor_split(2)
    coding = clr.tabular.Coding.of(table.frame.iloc[known.numpy()])
    cells = torch.tensor(np.column_stack([pd.get_dummies(corpus.filled(table.frame)), table.target]).astype(float))
    spread, mean = torch.std_mean(cells[known], 0)
    cells = ((cells - mean) / spread.where(spread > 0, 1)).float()
    rows = Rows(coding.tensors(table.frame)[0], cells[:, :-1], cells[:, -1])
    return Problem(coding.columns, rows[known], rows[new], seed)


def measured(config: Config, table: corpus.Table, seed: int) -> list[dict[str, object]]:
    """One record for each share. Both peers are trained once."""
    problem, records = problem_of(table, seed), []
    slices, plain_seconds = with_a_slice(config.training, problem, config.shares)
    surest = with_a_variance_head(config.training, problem, config.shares)
    for mu, sliced, sure in zip(config.shares, slices, surest, strict=True):
        layer, seconds = with_the_layer(config.training, problem, mu)
        figures = {
            "error / find_slice's": layer.error / sliced.error,
            "error / variance head's": layer.error / sure.error,
            "coverage / μ": layer.coverage / mu,
            "find_slice's coverage / μ": sliced.coverage / mu,
            "step / linear head's": seconds / plain_seconds,
        }
        records.append({"μ": mu, "table": table.name, **figures})
    return records


def report(records: list[dict[str, object]]) -> None:
    for mu, runs in pd.DataFrame(records).groupby("μ"):
        figures = runs.drop(columns="μ").set_index("table")
        means = figures.groupby("table", sort=False).agg(corpus.mean_ratio)
        means.loc["geometric mean"] = figures.agg(corpus.mean_ratio)
        print_table([f"μ = {mu}", *means.columns], [[name, *row] for name, row in means.iterrows()])


def main(config: Config) -> None:
    tables = tqdm(corpus.tables("real", config.tables), total=len(config.tables), leave=False, disable=None)
    with one_thread():
        report([record for table in tables for seed in config.seeds for record in measured(config, table, seed)])


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
