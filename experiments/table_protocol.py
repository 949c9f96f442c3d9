"""How segments are scored on the corpus: the splits, the errors, and the tables of results."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

import torch_clr as clr
from experiments import corpus
from experiments.measure import one_thread, print_table


@dataclass(frozen=True)
class Task:
    """A table, of which the rows in the mask `train` may be fitted. `seed` made the split, and is the search's too."""

    name: str
    frame: pd.DataFrame
    target: np.ndarray
    train: np.ndarray
    mu: float
    seed: int = 0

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
    """For all rows, whether they are covered and the prediction; and the size of the rule.

    `seconds` is the time of the fit alone, for a method that predicts in a step of its own.
    """

    covered: np.ndarray
    predicted: np.ndarray
    literals: float
    slopes: float = np.nan
    seconds: float | None = None


Method = Callable[[Task], Answer]


def tasks(tables: Iterable[corpus.Table], seeds: Sequence[int], coverages: Sequence[float]) -> Iterator[Task]:
    """Half the rows of each table train, with missing cells filled for the peers."""
    for table in tables:
        frame = corpus.filled(table.frame)
        for seed, mu in product(seeds, coverages):
            # Each coverage gets a split of its own, so that a mean over them has less noise.
            own = 100 * seed + round(100 * mu)
            yield Task(table.name, frame, table.target.to_numpy(float), corpus.training_half(len(frame), own), mu, own)


def estimator(task: Task, **options: Any) -> Answer:
    """`ConditionalRegressor` with these options."""
    frame, target = task.frame[task.train], task.target[task.train]
    with warnings.catch_warnings(action="ignore", category=clr.FitWarning):
        began = time.process_time()
        fitted = clr.ConditionalRegressor(task.mu, random_state=task.seed, **options).fit(frame, target)
        seconds, literals = time.process_time() - began, sum(len(term.literals) for term in fitted.condition_.terms)
        return Answer(fitted.covers(task.frame), fitted.predict(task.frame), literals, sum(fitted.coef_ != 0), seconds)


def held_out_errors(task: Task, answer: Answer) -> tuple[float, float]:
    """The mean squared and the mean absolute error on the covered test rows."""
    errors = (answer.predicted - task.target)[~task.train & answer.covered]
    return float(np.mean(errors**2)), float(np.mean(np.abs(errors)))


def run(methods: Mapping[str, Method], all_tasks: Iterable[Task]) -> pd.DataFrame:
    """Each method on each task. `overlap` is the Jaccard index of its rows with those of the first method."""
    records = []
    with one_thread():
        for number, task in enumerate(tqdm(list(all_tasks), leave=False, disable=None)):
            rows = []
            for name, method in methods.items():
                began = time.process_time()
                answer = method(task)
                seconds = answer.seconds or time.process_time() - began
                rows.append(answer.covered)
                coverage = answer.covered[~task.train].mean() / task.mu
                overlap = (rows[0] & rows[-1]).sum() / (rows[0] | rows[-1]).sum()
                figures = (*held_out_errors(task, answer), coverage, overlap, answer.literals, answer.slopes, seconds)
                records.append((name, number, task.name, task.mu, *figures))
    columns = ["squared", "absolute", "coverage", "overlap", "literals", "slopes", "seconds"]
    return pd.DataFrame(records, columns=["method", "task", "table", "mu", *columns])


def over_reference(results: pd.DataFrame, reference: str) -> pd.DataFrame:
    """The results of `run`, with the errors and the seconds as multiples of the `reference` method's on each task."""
    base = results[results.method == reference].set_index("task")
    return results.assign(
        **{name: results[name] / results.task.map(base[name]) for name in ("squared", "absolute", "seconds")}
    )


def print_summary(ratios: pd.DataFrame) -> None:
    """A line for each method, from the results of `over_reference`."""
    means = ["coverage", "literals", "slopes", "overlap"]
    print_table(
        ["method", "squared error", "absolute error", "above 1.25", "coverage / μ", *means[1:], "median time"],
        [
            [
                name,
                corpus.mean_ratio(own.squared.dropna()),
                corpus.mean_ratio(own.absolute.dropna()),
                f"{(~(own.squared <= 1.25)).mean():.1%}",
                *own[means].mean(),
                own.seconds.median(),
            ]
            for name, own in ratios.groupby("method", sort=False)
        ],
    )
