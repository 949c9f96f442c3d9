"""Other ways to get one linear model on a share μ of a table. All but the black box give a readable condition."""

from importlib.util import find_spec
from itertools import chain, combinations

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.tree import DecisionTreeRegressor

from experiments.table_protocol import Answer, Method, Task

_OCTILES = np.arange(1, 8) / 8


def installed_peers() -> dict[str, Method]:
    peers: dict[str, Method] = {"conjunction": conjunction, "CART leaves": cart_leaves}
    if find_spec("cubist"):
        peers["Cubist"] = cubist_rules
    return peers | {"black box": black_box}


def conjunction(task: Task) -> Answer:
    """Of all ANDs of two literals on the octiles and categories, the one whose own least squares fits best."""
    holds = _literals(task)
    table = np.column_stack([task.design, task.target])[task.train]
    upper = np.triu_indices(table.shape[1])
    products, seen = table[:, upper[0]] * table[:, upper[1]], holds[:, task.train]
    ridge = np.diag(np.full(table.shape[1] - 1, 1e-6))
    least, best = np.inf, (0, 0)
    for first, rows in enumerate(seen):
        partners = first + np.flatnonzero(seen[first:, rows].sum(1) >= task.mu * len(table))
        grams = np.empty((len(partners), table.shape[1], table.shape[1]))
        grams[:, upper[0], upper[1]] = grams[:, upper[1], upper[0]] = seen[partners][:, rows] * 1.0 @ products[rows]
        pull = grams[:, :-1, -1:]
        explained = (pull * np.linalg.solve(grams[:, :-1, :-1] + ridge, pull)).sum((1, 2))
        errors = (grams[:, -1, -1] - explained) / grams[:, 0, 0]
        if errors.min(initial=np.inf) < least:
            least, best = errors.min(), (first, partners[errors.argmin()])
    covered = holds[best[0]] & holds[best[1]]
    return Answer(covered, task.least_squares(covered), len(set(best) - {0}))


def cart_leaves(task: Task) -> Answer:
    """The best leaves of an eight-leaf tree on the size of the residuals, with one fit. Three rounds."""
    features, predicted = pd.get_dummies(task.frame).to_numpy(float), task.least_squares(task.train)
    for _ in range(3):
        tree = DecisionTreeRegressor(max_leaf_nodes=8, min_samples_leaf=task.mu / 4, random_state=0)
        tree.fit(features[task.train], np.sqrt(np.abs(predicted - task.target))[task.train])
        leaf, depth = tree.apply(features), tree.decision_path(features).sum(1).A1 - 1
        answer = _best_union(task, [(leaf == each, depth[leaf == each][0]) for each in np.unique(leaf)])
        predicted = answer.predicted
    return answer


def cubist_rules(task: Task) -> Answer:
    """The best rules of a Cubist model of at most eight, with one fit on their rows."""
    from cubist import Cubist

    frame = pd.get_dummies(task.frame).astype(float)
    frame.columns = [f"x{place}" for place in range(frame.shape[1])]
    model = Cubist(n_rules=8, random_state=0).fit(frame[task.train], task.target[task.train])
    rules = []
    for _, splits in model.splits_.groupby("rule") if len(model.splits_) else ():
        tests = [f"{split.variable} {split.dir} {split.value}" for split in splits.itertuples()]
        rules.append((frame.eval(" and ".join(tests)).to_numpy(), len(tests)))
    return _best_union(task, rules)


def black_box(task: Task) -> Answer:
    """No rule: the rows on which a forest predicts the least error of the linear fit. Three rounds."""
    features, fitted = pd.get_dummies(task.frame).to_numpy(float), np.ones(len(task.target), bool)
    for _ in range(3):
        errors = np.abs(task.least_squares(fitted) - task.target)[task.train]
        forest = ExtraTreesRegressor(50, min_samples_leaf=5, max_features=0.5, random_state=0)
        expected = forest.fit(features[task.train], errors).predict(features)
        fitted = expected <= np.quantile(expected[task.train], task.mu)
    # A forest is too hopeful about its own training rows, so the cut comes from the features of the others.
    return Answer(expected <= np.quantile(expected[~task.train], task.mu), task.least_squares(fitted), np.nan)


def _literals(task: Task) -> np.ndarray:
    """(L, N): always true, each column against its octiles or categories, and the negations."""
    tests = []
    for cells, text in zip(task.cells.T, task.categorical, strict=True):
        seen = cells[task.train]
        cuts = np.unique(seen if text else np.quantile(seen, _OCTILES, method="lower"))[:, None]
        tests.append(cells == cuts if text else cells <= cuts)
    holds = np.concatenate(tests)
    return np.concatenate([np.ones((1, holds.shape[1]), bool), holds, ~holds])


def _best_union(task: Task, terms: list[tuple[np.ndarray, int]]) -> Answer:
    """Of all ORs of up to four terms that cover μ, the one that fits best. A term is its rows and its length."""
    unions = [(np.ones(len(task.target), bool), 0)]
    for chosen in chain.from_iterable(combinations(terms, count) for count in range(1, 5)):
        rows, lengths = zip(*chosen, strict=True)
        if (covered := np.logical_or.reduce(rows))[task.train].mean() >= task.mu:
            unions.append((covered, sum(lengths)))
    table = np.column_stack([task.design, task.target])[task.train]
    covered, literals = min(unions, key=lambda union: _own_error(table[union[0][task.train]]))
    return Answer(covered, task.least_squares(covered), literals)


def _own_error(rows: np.ndarray) -> float:
    """The mean squared residual of the last column on the others."""
    gram = rows.T @ rows
    weights = np.linalg.solve(gram[:-1, :-1] + 1e-6 * np.eye(len(gram) - 1), gram[:-1, -1])
    return float(gram[-1, -1] - weights @ gram[:-1, -1]) / len(rows)
