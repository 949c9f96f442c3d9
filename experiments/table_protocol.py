"""How segments are scored on a folder of tables: the splits, the score, and the tables of results."""

import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

import torch_clr as clr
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
    """For all rows, whether they are covered and the prediction; and the rule's number of literals."""

    covered: np.ndarray
    predicted: np.ndarray
    literals: float


Method = Callable[[Task], Answer]


def tasks(folder: Path, seeds: Iterable[int], coverages: Iterable[float], mistyped: float = 0.0) -> Iterator[Task]:
    """Half the rows of each CSV file train. The last column is the target. `mistyped` is as for `spoilt`."""
    paths = sorted(folder.glob("*.csv"))
    if not paths:
        raise SystemExit(f"{folder} holds no CSV file")
    for path in paths:
        table = pd.read_csv(path).dropna()
        for seed in seeds:
            train = np.random.default_rng(seed).permutation(len(table)).argsort() < len(table) // 2
            frame = spoilt(table.iloc[:, :-1], mistyped, np.random.default_rng([seed, 1]))
            for mu in coverages:
                yield Task(path.stem, frame, table.iloc[:, -1].to_numpy(float), train, mu, seed)


def spoilt(frame: pd.DataFrame, share: float, rng: np.random.Generator) -> pd.DataFrame:
    """With a 0, or a decimal point that slipped either way, in this share of the numeric cells."""
    numbers = frame.select_dtypes("number")
    factors = np.where(rng.random(numbers.shape) < share, rng.choice([0, 0.1, 10], numbers.shape), 1)
    return frame.assign(**dict((numbers * factors).items())) if share else frame


def default_estimator(task: Task) -> Answer:
    with warnings.catch_warnings(action="ignore", category=clr.FitWarning):
        fitted = clr.ConditionalRegressor(task.mu, random_state=task.seed)
        fitted.fit(task.frame[task.train], task.target[task.train])
        literals = sum(len(term.literals) for term in fitted.condition_.terms)
        return Answer(fitted.covers(task.frame), fitted.predict(task.frame), literals)


def default_module(task: Task) -> Answer:
    with warnings.catch_warnings(action="ignore", category=clr.FitWarning):
        coding = clr.tabular.Coding.of(task.frame[task.train])
        (x, y), z, train = coding.tensors(task.frame), torch.tensor(task.target), torch.tensor(task.train)
        model = clr.ConditionalLinearRegression(task.mu, seed=task.seed, columns=coding.columns)
        best = model(x[train], y[train], z[train]).best
    return Answer(best.condition(x).numpy(), (y @ best.weights).numpy(), sum(map(len, best.condition.terms)))


def log_score(task: Task, answer: Answer) -> float:
    """The score is the test error on the covered rows, over that of one least-squares fit on all test rows."""
    everywhere = np.mean((task.least_squares(task.train) - task.target)[~task.train] ** 2)
    return float(np.log(np.mean((answer.predicted - task.target)[~task.train & answer.covered] ** 2) / everywhere))


def run(methods: Mapping[str, Method], all_tasks: Iterable[Task]) -> pd.DataFrame:
    """Each method on each task. `overlap` is the Jaccard index of its rows with those of the first method."""
    records = []
    with one_thread():
        for task in tqdm(list(all_tasks), leave=False, disable=None):
            rows = []
            for name, method in methods.items():
                began = time.process_time()
                answer = method(task)
                seconds = time.process_time() - began
                rows.append(answer.covered)
                shares = (
                    answer.covered[~task.train].mean() / task.mu,
                    (rows[0] & rows[-1]).sum() / (rows[0] | rows[-1]).sum(),
                )
                records.append((name, task.name, task.mu, log_score(task, answer), *shares, answer.literals, seconds))
    columns = ["method", "table", "mu", "log_score", "coverage", "overlap", "literals", "seconds"]
    return pd.DataFrame(records, columns=columns)


def print_summary(results: pd.DataFrame, reference: str) -> None:
    """For each method: geometric means of the score, and of its ratio to the `reference` method's."""
    by_table = results.pivot_table("log_score", "table", "method", sort=False)
    ratios = np.exp(by_table.sub(by_table[reference], axis=0))
    means = results.groupby("method", sort=False).mean(numeric_only=True)
    print_table(
        [
            "method",
            "score",
            f"× {reference}",
            "worst table",
            "coverage / μ",
            "literals",
            "overlap",
            f"time × {reference}",
        ],
        [
            [
                name,
                np.exp(row.log_score),
                np.exp(row.log_score - means.log_score[reference]),
                f"{ratios[name].max():.2f} ({ratios[name].idxmax()})",
                row.coverage,
                row.literals,
                row.overlap,
                row.seconds / means.seconds[reference],
            ]
            for name, row in means.iterrows()
        ],
    )
