"""`find_slice` beside its peers on a boosted model's absolute errors, and how often it claims a slice in pure noise."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.tree import DecisionTreeRegressor
from tqdm.auto import tqdm

import torch_clr as clr
from experiments import corpus
from experiments.config import from_command_line
from experiments.measure import one_thread, print_table

# A method takes the table, its costs, the mask of the training rows and mu. It gives its rows and its literals.
Found = tuple[np.ndarray, int]
Method = Callable[[pd.DataFrame, np.ndarray, np.ndarray, float], Found]


@dataclass(frozen=True)
class Config:
    """Tables with fewer rows than `least_rows` are left out. Each kind of noise gets `noise_trials` trials."""

    seeds: list[int]
    mu: float
    least_rows: int
    methods: list[str]
    noise_trials: int


def absolute_errors(frame: pd.DataFrame, target: pd.Series) -> np.ndarray:
    """Each row's error under a model that was fitted on the other half of the rows."""
    model = HistGradientBoostingRegressor(early_stopping=True, random_state=0)
    coded = frame.apply(lambda cells: cells.cat.codes if cells.dtype == "category" else cells)
    return np.abs(
        cross_val_predict(model, coded, target, cv=KFold(2, shuffle=True, random_state=0)) - target.to_numpy()
    )


def ours(frame: pd.DataFrame, costs: np.ndarray, train: np.ndarray, mu: float) -> Found:
    found = clr.tabular.find_slice(frame[train], costs[train], mu, confirm=None)
    return found.covers(frame), sum(map(len, found.condition.terms))


def thresholds(cells: pd.Series, bins: int) -> np.ndarray:
    return np.unique(np.quantile(cells, np.arange(1, bins) / bins, method="lower"))


def best_pair(bins: int) -> Method:
    """Of all ANDs of two literals on at least mu of the rows, the one with the highest mean."""

    def method(frame: pd.DataFrame, costs: np.ndarray, train: np.ndarray, mu: float) -> Found:
        tests = [np.ones(len(frame), bool)]
        for _, cells in frame.items():
            if cells.dtype == "category":
                tests += [(cells == level).to_numpy() for level in cells[train].unique()]
            else:
                tests += [cells.to_numpy() <= cut for cut in thresholds(cells[train], bins)]
        literals = np.concatenate([tests, np.logical_not(tests)])
        seen = literals[:, train].astype(float)
        counts, totals = seen @ seen.T, seen * costs[train] @ seen.T
        means = np.where(counts >= mu * train.sum(), totals / counts.clip(1), -np.inf)
        first, second = np.unravel_index(means.argmax(), means.shape)
        return literals[first] & literals[second], 2

    return method


def tree(frame: pd.DataFrame, costs: np.ndarray, train: np.ndarray, mu: float) -> Found:
    """The worst leaves of a regression tree, until they hold mu of the rows. Categories are ordered by their mean."""

    def ordered(cells: pd.Series) -> pd.Series:
        if cells.dtype != "category":
            return cells
        means = pd.Series(costs[train]).groupby(cells.cat.codes[train].to_numpy()).mean()
        return cells.cat.codes.map(means).fillna(costs[train].mean())

    cells = frame.apply(ordered)
    model = DecisionTreeRegressor(max_leaf_nodes=16, min_samples_leaf=mu / 4, random_state=0)
    model.fit(cells[train], costs[train])
    means = model.predict(cells)
    covered = means >= np.quantile(means[train], 1 - mu, method="inverted_cdf")
    return covered, int((model.tree_.compute_node_depths()[np.unique(model.apply(cells[covered]))] - 1).sum())


def beam_search(frame: pd.DataFrame, costs: np.ndarray, train: np.ndarray, mu: float) -> Found:
    """pysubgroup's AND of up to three literals. It is asked for the highest mean on at least mu of the rows."""
    import pysubgroup as ps

    data, selectors = frame.assign(cost=costs), []
    for name, cells in frame.items():
        if cells.dtype == "category":
            equal = [ps.EqualitySelector(name, level) for level in cells[train].unique()]
            selectors += [*equal, *map(ps.NegatedSelector, equal)]
        else:
            cuts = thresholds(cells[train], 16)
            selectors += [ps.IntervalSelector(name, *ends) for cut in cuts for ends in ((-np.inf, cut), (cut, np.inf))]
    least = [ps.MinSupportConstraint(int(np.ceil(mu * train.sum())))]
    quality = ps.StandardQFNumeric(0)
    task = ps.SubgroupDiscoveryTask(data[train], ps.NumericTarget("cost"), selectors, quality, 1, 3, constraints=least)
    best = ps.BeamSearch(beam_width=20).execute(task).to_descriptions()[0][1]
    return best.covers(data), best.depth


METHODS = {
    "best pair, 8 bins": best_pair(8),
    "best pair, 32 bins": best_pair(32),
    "regression tree": tree,
    "pysubgroup": beam_search,
    "find_slice": ours,
}


def compare(config: Config) -> None:
    records = []
    large = [table for table in corpus.tables("real") if len(table.frame) >= config.least_rows]
    for table in tqdm(large, desc="tables", disable=None):
        frame = corpus.filled(table.frame)
        costs = absolute_errors(frame, table.target)
        for seed, name in product(config.seeds, config.methods):
            train, began = corpus.training_half(len(frame), seed), time.process_time()
            covered, literals = METHODS[name](frame, costs, train, config.mu)
            seconds, held_out = time.process_time() - began, covered[~train]
            mean = costs[~train][held_out].mean() / costs[~train].mean()
            records.append((name, table.name, seed, mean, held_out.mean() / config.mu, literals, seconds))
    results = pd.DataFrame(records, columns=["method", "table", "seed", "mean", "coverage", "literals", "seconds"])
    means = results.pivot_table("mean", ["table", "seed"], "method", sort=False)
    ratios = means.div(means[config.methods[0]], axis=0)
    by_table = np.log(ratios).groupby("table").mean()
    print(f"{len(large)} tables. Ratios are to {config.methods[0]}.\n")
    print_table(
        ["method", "held-out mean, ratio", "tables lost by 2%", "coverage / μ", "literals", "seconds"],
        [
            [name, f"{corpus.mean_ratio(ratios[name]):.3f}", int((by_table[name] < -0.02).sum()), *own.mean()]
            for name, own in results.groupby("method", sort=False)[["coverage", "literals", "seconds"]]
        ],
    )


def false_claims(config: Config) -> None:
    noises = {
        "normal": lambda random, rows: random.normal(size=rows),
        "squared normal": lambda random, rows: random.normal(size=rows) ** 2,
        "lognormal": lambda random, rows: random.lognormal(0, 1.5, rows),
        "0 or 1, 10% ones": lambda random, rows: random.random(rows) < 0.1,
    }
    table = []
    for name, noise in noises.items():
        claims = 0
        for trial in tqdm(range(config.noise_trials), desc=name, disable=None):
            random = np.random.default_rng([config.seeds[0], trial])
            frame = pd.DataFrame(random.normal(size=(1000, 5)))
            claims += clr.tabular.find_slice(frame, noise(random, 1000), config.mu, worst=trial % 2 == 0).is_confirmed
        table.append([name, f"{claims} of {config.noise_trials}"])
    print_table(["costs", "slices claimed"], table)


def main(config: Config) -> None:
    with one_thread():
        if config.methods:
            compare(config)
        if config.noise_trials:
            false_claims(config)


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
