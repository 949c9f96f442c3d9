"""The default estimators beside a ridge regression, in twelve ordinary situations that are made from real tables."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeCV
from tqdm import tqdm

import torch_clr as clr
from experiments import corpus
from experiments.config import from_command_line
from experiments.measure import one_thread, print_table

_TIME_COLUMN = re.compile(r"year|yr|time|trend|week|days?|date|period|quarter", re.IGNORECASE)


@dataclass(frozen=True)
class Config:
    """Tables are cut to `max_rows`. Without `situations` or `tables`, all of them are used."""

    estimators: list[str]
    seeds: list[int]
    max_rows: int = 2000
    situations: tuple[str, ...] = ()
    tables: tuple[str, ...] = ()


@dataclass(frozen=True)
class Task:
    """A table, the mask of its training rows, and any weights of those rows."""

    frame: pd.DataFrame
    target: np.ndarray
    train: np.ndarray
    weight: np.ndarray | None = None


Random = np.random.Generator


def later_rows(task: Task, random: Random) -> Task | None:
    """The last quarter of a panel or a series is new. A table without a column of time has no such task."""
    for name, cells in task.frame.select_dtypes("number").items():
        is_early = (cells <= cells.quantile(0.75)).to_numpy()
        if _TIME_COLUMN.fullmatch(name) and cells.nunique() >= 5 and (~is_early).sum() >= 20:
            return replace(task, train=is_early)
    return None


def trend(task: Task, random: Random) -> Task:
    """The target rises by three standard deviations over a span of dates, whose last quarter is new."""
    elapsed = random.permutation(len(task.target)) / len(task.target)
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.round(elapsed * len(elapsed)), "D")
    return Task(task.frame.assign(recorded=dates), task.target + 3 * task.target.std() * elapsed, elapsed < 0.75)


def survey(task: Task, random: Random) -> Task:
    """The three most telling columns have a few values each, and the answer is from 0 to 4."""
    answer = pd.Series(task.target).rank(method="first").sub(1).mul(5).floordiv(len(task.target))
    questions = {}
    for name, cells in task.frame.items():
        is_fine = cells.dtype.kind == "f" and cells.nunique() > 6
        cells = pd.qcut(cells, 4, labels=False, duplicates="drop").map("q{}".format) if is_fine else cells.astype(str)
        if 2 <= cells.nunique() <= 6:
            questions[name] = cells
    ranked = sorted(questions, key=lambda name: answer.groupby(questions[name]).transform("mean").var())
    return Task(pd.DataFrame({name: questions[name] for name in ranked[-3:]}), answer.to_numpy(float), task.train)


def frequencies(task: Task, random: Random) -> Task:
    """That survey has its training rows counted up, with the counts as weights."""
    task = survey(task, random)
    whole = task.frame.assign(_answer=task.target)
    counts = whole[task.train].value_counts()
    rows = pd.concat([counts.index.to_frame(index=False), whole[~task.train]], ignore_index=True)
    target = rows.pop("_answer").to_numpy()
    return Task(rows, target, np.arange(len(rows)) < len(counts), counts.to_numpy(float))


def rare_ones(task: Task, random: Random) -> Task:
    """The target is the number 1 on its top tenth, and otherwise 0."""
    return replace(task, target=1.0 * (task.target.argsort(kind="stable").argsort() >= 0.9 * len(task.target)))


def mostly_zero(task: Task, random: Random) -> Task:
    """The target is what exceeds its seventh decile."""
    return replace(task, target=(task.target - np.quantile(task.target, 0.7)).clip(min=0))


def uneven_weights(task: Task, random: Random) -> Task:
    """The weights' logarithms have a standard deviation of 2."""
    return replace(task, weight=np.exp(2 * random.normal(size=task.train.sum())))


def many_levels(task: Task, random: Random) -> Task:
    """Each row belongs to a shop of about ten rows, and the shops differ as much as the target does."""
    shops = len(task.target) // 10
    shop, effects = random.integers(shops, size=len(task.target)), random.normal(0, task.target.std(), shops)
    return Task(task.frame.assign(shop=[f"shop {each}" for each in shop]), task.target + effects[shop], task.train)


def large_values(task: Task, random: Random) -> Task:
    """The target follows an order's size, and 3% of the orders are a hundred times the usual size."""
    size = random.uniform(1, 10, len(task.target)) * random.choice([1, 100], len(task.target), p=[0.97, 0.03])
    return Task(task.frame.assign(order_size=size), task.target + 0.1 * task.target.std() * size, task.train)


def odd_names(task: Task, random: Random) -> Task:
    """Every column's name ends as an identifier's might."""
    return replace(task, frame=task.frame.add_suffix("_number"))


def mistyped(task: Task, random: Random) -> Task:
    """One number in 200 is a hundred times too large, in the training rows and in the new rows."""
    numbers = task.frame.select_dtypes("number")
    slipped = numbers * random.choice([1, 100], numbers.shape, p=[0.995, 0.005])
    return replace(task, frame=task.frame.assign(**dict(slipped.items())))


SITUATIONS: dict[str, Callable[[Task, Random], Task | None]] = {"halves": lambda task, _: task} | {
    each.__name__: each
    for some in [
        (later_rows, trend, survey, frequencies, rare_ones, mostly_zero),
        (uneven_weights, many_levels, large_values, odd_names, mistyped),
    ]
    for each in some
}


def ridge(task: Task) -> np.ndarray:
    """Predict every row by a ridge regression on all numbers, dates and levels, tuned by leave-one-out error."""
    dates = task.frame.select_dtypes("datetime")
    frame = task.frame.assign(**{name: (cells - cells.min()).dt.days for name, cells in dates.items()})
    design = pd.get_dummies(frame).to_numpy(float)
    spread = design[task.train].std(0)
    # An indicator keeps one scale however rare its level is, so that a rare level is shrunk more.
    spread = np.where(np.isin(design, (0, 1)).all(0) | (spread == 0), 0.5, spread)
    design = (design - design[task.train].mean(0)) / spread
    return RidgeCV(np.logspace(-3, 4, 15)).fit(design[task.train], task.target[task.train], task.weight).predict(design)


def measured(estimator: str, task: Task) -> tuple[float, float]:
    """Return the squared error on the new rows over the ridge's, and the training bias in standard deviations."""
    fitted = getattr(clr, estimator)().fit(task.frame[task.train], task.target[task.train], task.weight)
    own, peer = (each - task.target for each in (fitted.predict(task.frame), ridge(task)))
    bias = abs(np.average(own[task.train], weights=task.weight)) / task.target[task.train].std()
    return np.mean(own[~task.train] ** 2) / np.mean(peer[~task.train] ** 2), bias


def tasks(situation: str, tables: list[corpus.Table], config: Config) -> list[Task]:
    found = []
    for seed in config.seeds:
        for place, table in enumerate(tables):
            random = np.random.default_rng([seed, place])
            rows = random.permutation(len(table.frame))[: config.max_rows]
            frame, target = corpus.filled(table.frame).iloc[rows], table.target.to_numpy(float)[rows]
            task = Task(frame.reset_index(drop=True), target, np.arange(len(rows)) < len(rows) // 2)
            found.append(SITUATIONS[situation](task, random))
    return [task for task in found if task is not None and task.target[task.train].std() > 0]


def main(config: Config) -> None:
    warnings.simplefilter("ignore")
    tables = list(corpus.tables("real", config.tables))
    for estimator in config.estimators:
        lines = []
        for situation in tqdm(config.situations or SITUATIONS, leave=False, disable=None):
            with one_thread():
                ratios, biases = np.array([measured(estimator, task) for task in tasks(situation, tables, config)]).T
            above = f"{(ratios > 1.25).sum()} of {len(ratios)}"
            lines.append((situation, corpus.mean_ratio(ratios), above, ratios.max(), f"{biases.max():.3f}"))
        print_table([estimator, "error over the ridge's", "above 1.25", "worst", "largest bias"], lines)


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
