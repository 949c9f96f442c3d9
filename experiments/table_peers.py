"""Other ways to get one linear model on a share μ of a table. All but the black box give a readable condition."""

from importlib.util import find_spec

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.tree import DecisionTreeRegressor

from experiments.table_protocol import Answer, Method, Task

_OCTILES = np.arange(1, 8) / 8


def installed_peers() -> dict[str, Method]:
    peers: dict[str, Method] = {"conjunction": conjunction, "CART leaves": cart_leaves}
    optional = {"Cubist": ("cubist", cubist_rules), "pysubgroup": ("pysubgroup", subgroup)}
    peers |= {name: method for name, (package, method) in optional.items() if find_spec(package)}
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
    """The leaves of a depth-3 tree on the absolute residuals, quietest first, with one fit. Three rounds."""
    features, covered, literals = pd.get_dummies(task.frame).to_numpy(float), np.ones(len(task.target), bool), 0
    for _ in range(3):
        residuals = (task.least_squares(covered) - task.target)[task.train]
        tree = DecisionTreeRegressor(max_depth=3, min_samples_leaf=0.05, random_state=0)
        leaf = tree.fit(features[task.train], np.abs(residuals)).apply(features)
        order = pd.Series(residuals**2).groupby(leaf[task.train]).mean().sort_values().index
        covered, used = _until_covered(task, [leaf == each for each in order])
        depth = tree.decision_path(features).sum(1).A1 - 1
        literals = sum(depth[leaf == each][0] for each in order[:used])
    return Answer(covered, task.least_squares(covered), literals)


def cubist_rules(task: Task) -> Answer:
    """The rules of a Cubist model of at most eight, most accurate first, with one fit on their rows."""
    from cubist import Cubist

    frame = pd.get_dummies(task.frame).astype(float)
    frame.columns = [f"x{place}" for place in range(frame.shape[1])]
    model = Cubist(n_rules=8, random_state=0).fit(frame[task.train], task.target[task.train])
    squares = (model.predict(frame) - task.target) ** 2
    rules = []
    for _, splits in model.splits_.groupby("rule") if len(model.splits_) else ():
        tests = [f"{split.variable} {split.dir} {split.value}" for split in splits.itertuples()]
        rules.append((frame.eval(" and ".join(tests)).to_numpy(), len(tests)))
    rules = sorted(
        (rule for rule in rules if rule[0][task.train].any()), key=lambda rule: squares[rule[0] & task.train].mean()
    )
    covered, used = _until_covered(task, [*(rows for rows, _ in rules), np.ones(len(frame), bool)])
    return Answer(covered, task.least_squares(covered), sum(count for _, count in rules[:used]))


def subgroup(task: Task) -> Answer:
    """pysubgroup's beam search, three literals deep, with a subgroup's own least-squares error as its quality."""
    import pysubgroup as ps

    holds = _literals(task)[1:]
    frame = pd.DataFrame(holds.T, columns=[f"x{place}" for place in range(len(holds))])
    seen, table = frame[task.train], np.column_stack([task.design, task.target])[task.train]

    class OwnFit(ps.AbstractInterestingnessMeasure):
        def calculate_constant_statistics(self, *_: object) -> None:
            pass

        def calculate_statistics(self, group: object, *_: object) -> np.ndarray:
            return table[ps.get_cover_array_and_size(group, len(seen), seen)[0]]

        def evaluate(self, group: object, target: object, data: object, rows: np.ndarray | None = None) -> float:
            rows = self.calculate_statistics(group) if rows is None else rows
            if len(rows) < task.mu * len(table):
                return -np.inf
            gram = rows.T @ rows
            weights = np.linalg.solve(gram[:-1, :-1] + 1e-6 * np.eye(len(gram) - 1), gram[:-1, -1])
            return float(weights @ gram[:-1, -1] - gram[-1, -1]) / len(rows)

    selectors = [ps.EqualitySelector(name, True) for name in frame]
    search = ps.SubgroupDiscoveryTask(seen, None, selectors, OwnFit(), result_set_size=1, depth=3)
    best = ps.BeamSearch(beam_width=10).execute(search).results[0][1]
    covered = best.covers(frame)
    return Answer(covered, task.least_squares(covered), len(best.selectors))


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


def _until_covered(task: Task, parts: list[np.ndarray]) -> tuple[np.ndarray, int]:
    """The union of the fewest leading parts that covers μ of the training rows, and their number."""
    unions = np.logical_or.accumulate(parts)
    last = int(np.argmax(unions[:, task.train].mean(1) >= task.mu))
    return unions[last], last + 1
