"""`find_effect` on effects that are planted in public tables: the rows it finds, beside peers, and its intervals."""

import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import expit, ndtri
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.tree import DecisionTreeRegressor
from tqdm.auto import tqdm

import torch_clr as clr
from experiments import corpus
from experiments.config import from_command_line
from experiments.measure import one_thread, print_table

MU = 0.2


@dataclass(frozen=True)
class Config:
    """A strength is the t statistic that the planted difference would have if its rows were known.

    The tables of at least `least_rows` rows are cut to `rows` for the `seeds`, and to `trial_rows` for the intervals.
    """

    least_rows: int
    rows: int
    seeds: list[int]
    strengths: list[float]
    methods: list[str]
    trial_rows: int
    trial_seeds: list[int]
    designs: list[str]


@dataclass(frozen=True)
class Table:
    """A table, with a boosted model's held-out predictions of its target."""

    frame: pd.DataFrame
    target: np.ndarray
    predicted: np.ndarray


def held_out(frame: pd.DataFrame, target: np.ndarray) -> np.ndarray:
    model = HistGradientBoostingRegressor(max_iter=60, min_samples_leaf=10)
    return cross_val_predict(model, frame, target, cv=KFold(3, shuffle=True, random_state=0))


def tables(least_rows: int, rows: int) -> Iterator[Table]:
    for table in tqdm([each for each in corpus.tables("real") if len(each.frame) >= least_rows], disable=None):
        some = np.random.default_rng(0).permutation(len(table.frame))[:rows]
        frame, target = corpus.filled(table.frame).iloc[some], table.target.to_numpy(float)[some]
        yield Table(frame, target, held_out(frame, target))


def planted(table: Table, random: np.random.Generator) -> tuple[np.ndarray, float]:
    """An AND of two literals on 20% to 35% of the rows, and the standard error of a difference in the effect there."""
    tests = []
    for _, cells in table.frame.items():
        if cells.dtype == "category":
            tests += [(cells == level).to_numpy() for level in cells.unique()]
        else:
            tests += [
                cells.to_numpy() <= cut for cut in np.unique(np.quantile(cells, [0.25, 0.5, 0.75], method="lower"))
            ]
    literals = np.unique(np.concatenate([tests, np.logical_not(tests), np.ones((1, len(table.frame)), bool)]), axis=0)
    inside = np.zeros(len(table.frame), bool)
    while not 0.2 < inside.mean() < 0.35:
        inside = np.logical_and(*literals[random.choice(len(literals), 2, replace=False)])
    return inside, 2 * (table.target - table.predicted).std() / np.sqrt(len(inside) * inside.var())


def ours(frame: pd.DataFrame, outcome: np.ndarray, treated: np.ndarray) -> tuple[np.ndarray, float]:
    """Each method returns its rows, and whether it confirms them, or NaN if it has no test."""
    found = clr.tabular.find_effect(frame, outcome, treated, MU, propensity=0.5)
    return found.covers(frame), found.is_confirmed


def tree(frame: pd.DataFrame, outcome: np.ndarray, treated: np.ndarray) -> tuple[np.ndarray, float]:
    """Of a tree of depth 2 on each row's estimated effect, the leaf with the largest mean. It sees all rows."""
    effects, cells = 4 * (treated - 0.5) * (outcome - held_out(frame, outcome)), pd.get_dummies(frame)
    fitted = DecisionTreeRegressor(max_depth=2, min_samples_leaf=MU, random_state=0).fit(cells, effects).predict(cells)
    return fitted == fitted.max(), np.nan


def tree_interpreter(frame: pd.DataFrame, outcome: np.ndarray, treated: np.ndarray) -> tuple[np.ndarray, float]:
    """The best leaf of econml's tree of depth 2 on a causal forest, which has the same outcome model and all rows."""
    from econml.cate_interpreter import SingleTreeCateInterpreter
    from econml.dml import CausalForestDML
    from sklearn.dummy import DummyClassifier

    cells, model = (
        pd.get_dummies(frame).to_numpy(float),
        HistGradientBoostingRegressor(max_iter=60, min_samples_leaf=10),
    )
    forest = CausalForestDML(
        model_y=model, model_t=DummyClassifier(), discrete_treatment=True, cv=3, random_state=0, n_jobs=1
    )
    interpreter = SingleTreeCateInterpreter(max_depth=2, min_samples_leaf=MU, random_state=0)
    fitted = interpreter.interpret(forest.fit(outcome, treated, X=cells), cells).tree_model_.predict(cells)
    return fitted == fitted.max(), np.nan


METHODS = {"find_effect": ours, "tree": tree, "econml": tree_interpreter}


def recovery(config: Config) -> None:
    records: list[tuple] = []
    for table, seed in product(tables(config.least_rows, config.rows), config.seeds):
        random = np.random.default_rng([seed, len(records)])
        (inside, error), treated = planted(table, random), random.random(len(table.target)) < 0.5
        for strength, name in product(config.strengths, config.methods):
            began, outcome = time.process_time(), table.target + treated * error * (4 + strength * inside)
            rows, is_confirmed = METHODS[name](table.frame, outcome, treated)
            overlap = (rows & inside).sum() / (rows | inside).sum()
            records.append((strength, name, overlap, float(is_confirmed), time.process_time() - began))
    results = pd.DataFrame(records, columns=["strength", "method", "jaccard", "confirmed", "seconds"])
    print_table(
        ["strength", "method", "Jaccard index", "standard error", "confirmed", "seconds"],
        [
            [*key, own.jaccard.mean(), own.jaccard.sem(), own.confirmed.mean(), own.seconds.median()]
            for key, own in results.groupby(["strength", "method"], sort=False)
        ],
    )


def normal_scores(values: np.ndarray | pd.Series) -> np.ndarray:
    return ndtri((pd.Series(values).rank().to_numpy() - 0.5) / len(values))


def trial(table: Table, design: str, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The outcome, the treatment and each row's true effect. The words of the `design` say how they are made.

    A "confounded" treatment depends on the two columns that tell most about the target, smoothly on one and by a step
    on the other. A "boosted" one follows a boosted model's prediction of the target: the worst case for bias.
    """
    inside, error = planted(table, random)
    level, columns = normal_scores(table.predicted), pd.get_dummies(table.frame).astype(float)
    telling = columns.rank().corrwith(pd.Series(level, columns.index)).abs().nlargest(2).index
    first, second = (normal_scores(columns[name]) for name in telling)
    odds = 0.8 * first + np.sign(second) / 2 if "confounded" in design else level * ("boosted" in design)
    treated = random.random(len(inside)) < expit(odds)
    if "events" in design:
        effect = 0.05 + 0.15 * inside * ("planted" in design)
        return random.random(len(inside)) < 0.05 + 0.4 * expit(2 * level - 1) + treated * effect, treated, effect
    effect = error * (4 + 8 * inside * ("planted" in design))
    return table.target + treated * effect, treated, effect


def intervals(config: Config) -> None:
    records: list[tuple] = []
    for table, seed, design in product(
        tables(config.least_rows, config.trial_rows), config.trial_seeds, config.designs
    ):
        outcome, treated, effect = trial(table, design, np.random.default_rng([seed, len(records)]))
        propensity = 0.5 if "coin" in design else None
        found = clr.tabular.find_effect(table.frame, outcome, treated, MU, propensity=propensity, random_state=seed)
        rows = found.covers(table.frame)
        inside, outside = effect[rows].mean(), effect[~rows].mean() if not rows.all() else np.nan
        truths = zip([found.inside, found.outside, found.difference], [inside, outside, inside - outside], strict=True)
        holds = [each.low <= truth <= each.high for each, truth in [*truths, (found.overall, effect.mean())]]
        records.append((design, found.is_confirmed, *holds))
    results = pd.DataFrame(records, columns=["design", "confirmed", "inside", "outside", "difference", "overall"])
    parts = [*results.groupby("design", sort=False), ("all", results)]
    print_table(
        ["design", "trials", *results.columns[1:]],
        [[name, len(own), *(f"{share:.1%}" for share in own.iloc[:, 1:].mean())] for name, own in parts],
    )


def main(config: Config) -> None:
    with one_thread(), warnings.catch_warnings(action="ignore"):
        if config.methods:
            recovery(config)
        if config.designs:
            intervals(config)


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
