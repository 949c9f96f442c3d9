"""How segments are scored on a folder of tables: the splits, the score, and the tables of results."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from tqdm import tqdm

import torch_clr as clr
from experiments.measure import one_thread, print_table


@dataclass(frozen=True)
class Task:
    """A table, of which the rows in the mask `train` may be fitted."""

    name: str
    frame: pd.DataFrame
    target: np.ndarray
    train: np.ndarray
    mu: float

    @property
    def categorical(self) -> np.ndarray:
        return ~self.frame.columns.isin(self.frame.select_dtypes("number").columns)

    @property
    def cells(self) -> np.ndarray:
        """The table as numbers, with codes for the categories."""
        columns = zip(self.frame.columns, self.categorical, strict=True)
        return np.column_stack([self.frame[c].factorize()[0] if text else self.frame[c] for c, text in columns]) * 1.0

    @property
    def design(self) -> np.ndarray:
        """A column of ones, and the numeric columns, standardised."""
        numbers = self.frame.select_dtypes("number").to_numpy(float)
        spread = numbers[self.train].std(0)
        standard = (numbers - numbers[self.train].mean(0)) / np.where(spread > 0, spread, 1)
        return np.column_stack([np.ones(len(standard)), standard])

    def least_squares(self, covered: np.ndarray) -> np.ndarray:
        """Predictions for all rows, from a fit on the covered training rows."""
        design, rows = self.design, covered & self.train
        return design @ np.linalg.lstsq(design[rows], self.target[rows], rcond=1e-8)[0]


@dataclass(frozen=True)
class Answer:
    """For all rows, whether they are covered and the prediction; and the rule's number of literals."""

    covered: np.ndarray
    predicted: np.ndarray
    literals: float


Method = Callable[[Task], Answer]


def tasks(folder: Path, seeds: Iterable[int], coverages: Iterable[float]) -> Iterator[Task]:
    """Half the rows of each CSV file train. The last column is the target."""
    paths = sorted(folder.glob("*.csv"))
    if not paths:
        raise SystemExit(f"{folder} holds no CSV file")
    for path in paths:
        table = pd.read_csv(path).dropna()
        for seed in seeds:
            train = np.random.default_rng(seed).permutation(len(table)).argsort() < len(table) // 2
            for mu in coverages:
                yield Task(path.stem, table.iloc[:, :-1], table.iloc[:, -1].to_numpy(float), train, mu)


def default_estimator(task: Task) -> Answer:
    with warnings.catch_warnings(action="ignore", category=clr.FitWarning):
        fitted = clr.ConditionalRegressor(task.mu).fit(task.frame[task.train], task.target[task.train])
    literals = sum(len(term.literals) for term in fitted.condition_.terms)
    return Answer(fitted.covers(task.frame), fitted.predict(task.frame), literals)


def run(methods: Mapping[str, Method], all_tasks: Iterable[Task]) -> pd.DataFrame:
    """The score is the test error on the covered rows, over that of one least-squares fit on all test rows."""
    records = []
    with one_thread():
        for task in tqdm(list(all_tasks), leave=False, disable=None):
            test = ~task.train
            everywhere = np.mean((task.least_squares(task.train) - task.target)[test] ** 2)
            for name, method in methods.items():
                began = time.process_time()
                answer = method(task)
                seconds = time.process_time() - began
                score = np.mean((answer.predicted - task.target)[test & answer.covered] ** 2) / everywhere
                coverage = answer.covered[test].mean() / task.mu
                records.append((name, task.name, task.mu, np.log(score), coverage, answer.literals, seconds))
    return pd.DataFrame(records, columns=["method", "table", "mu", "log_score", "coverage", "literals", "seconds"])


def print_summary(results: pd.DataFrame, reference: str) -> None:
    """For each method: geometric means of the score, and of its ratio to the `reference` method's."""
    by_table = results.pivot_table("log_score", "table", "method", sort=False)
    ratios = np.exp(by_table.sub(by_table[reference], axis=0))
    means = results.groupby("method", sort=False).mean(numeric_only=True)
    print_table(
        ["method", "score", f"× {reference}", "worst table", "coverage / μ", "literals", f"time × {reference}"],
        [
            [
                name,
                np.exp(row.log_score),
                np.exp(row.log_score - means.log_score[reference]),
                f"{ratios[name].max():.2f} ({ratios[name].idxmax()})",
                row.coverage,
                row.literals,
                row.seconds / means.seconds[reference],
            ]
            for name, row in means.iterrows()
        ],
    )
