"""The segmented model beside its peers, on every row of the corpus's public tables."""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import lightgbm
import numpy as np
import pandas as pd
from cubist import Cubist
from interpret.glassbox import ExplainableBoostingRegressor
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LogisticRegression, RidgeCV, TweedieRegressor
from sklearn.metrics import log_loss, mean_tweedie_deviance
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import torch_clr as clr
from experiments import corpus
from experiments.config import from_command_line
from experiments.measure import one_thread, print_table

FAMILIES = {"real": "normal", "binary": "binary", "count": "poisson", "cost": "tweedie"}
POWERS = {"real": 0.0, "count": 1.0, "cost": 1.5}


@dataclass(frozen=True)
class Config:
    """`kinds` are those of the corpus. Without `tables`, all of each kind are used that have at most `longest` rows.

    With `ebm`, InterpretML's EBM joins the peers for numbers.
    """

    kinds: list[str]
    seeds: list[int]
    tables: tuple[str, ...] = ()
    longest: int = corpus.MAX_ROWS
    ebm: bool = False


@dataclass(frozen=True)
class Task:
    """A table with the mask of its training rows. A yes/no target is 0 or 1."""

    table: corpus.Table
    z: np.ndarray
    train: np.ndarray

    @property
    def exposure(self) -> np.ndarray:
        return np.ones(len(self.z)) if self.table.exposure is None else self.table.exposure

    def loss(self, prediction: np.ndarray) -> float:
        """The held-out squared error or deviance."""
        z, prediction = self.z[~self.train], prediction[~self.train]
        if self.table.kind == "binary":
            return 2 * log_loss(z, prediction)
        return mean_tweedie_deviance(z, prediction, power=POWERS[self.table.kind])

    def design(self) -> np.ndarray:
        """Standardised numbers and indicators of the categories, for peers that take only numbers."""
        frame = corpus.filled(self.table.frame)
        indicators = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
        coder = make_column_transformer(
            (StandardScaler(), make_column_selector(dtype_include="number")), remainder=indicators
        )
        return coder.fit(frame[self.train]).transform(frame)


Answer = tuple[np.ndarray, float, float]  # a prediction for every row, the slopes in all, and the segments


def segmented(task: Task, max_segments: int = 6) -> Answer:
    frame, train, exposure = task.table.frame, task.train, task.table.exposure
    if task.table.kind == "binary":
        model = clr.SegmentedClassifier(max_segments=max_segments).fit(frame[train], task.z[train])
        prediction = model.predict_proba(frame)[:, 1]
    else:
        model = clr.SegmentedRegressor(max_segments=max_segments, family=FAMILIES[task.table.kind])
        model.fit(frame[train], task.z[train], exposure=None if exposure is None else exposure[train])
        prediction = model.predict(frame, exposure=exposure)
    return prediction, terms_of(model), len(model.rules_)


def terms_of(model: clr.SegmentedClassifier | clr.SegmentedRegressor) -> int:
    """Count each shared slope once and each segment's own, but no block of levels and no slope beyond the range."""
    slopes = zip(model.predictor_names_, np.array([rule.coef for rule in model.rules_]).T, strict=True)
    columns = [label.split(" == ")[0] for label in model.predictor_names_ if " == " in label]
    in_blocks = tuple(f"{name} == " for name in columns if columns.count(name) > 2)
    others = ("beyond(", "effect(", *(f"effect{number}(" for number in range(2, 14)), *in_blocks)
    return sum(len(set(coef[coef != 0])) for label, coef in slopes if not label.startswith(others))


def cubist(task: Task) -> Answer:
    """With its defaults. It takes neither odd characters nor a level that it has not seen, so those are recoded."""
    plain = {}
    for place, (_, cells) in enumerate(corpus.filled(task.table.frame).items()):
        if not pd.api.types.is_numeric_dtype(cells):
            seen = cells.astype(str)[task.train].value_counts().index
            cells = pd.Series([f"l{max(code, 0)}" for code in seen.get_indexer(cells.astype(str))], dtype=object)
        plain[f"c{place}"] = cells
    frame = pd.DataFrame(plain)
    model = Cubist(random_state=0).fit(frame[task.train], task.z[task.train])
    return model.predict(frame), int(model.coeffs_.filter(regex=r"^c\d").notna().sum().sum()), len(model.coeffs_)


def ridge(task: Task) -> Answer:
    """A ridge regression or a ridge GLM, with its penalty chosen on held-out rows."""
    design, train, kind = task.design(), task.train, task.table.kind
    if kind == "real":
        return RidgeCV(np.logspace(-3, 4, 15)).fit(design[train], task.z[train]).predict(design), design.shape[1], 1
    folds = KFold(4, shuffle=True, random_state=0)
    if kind == "binary":
        grid = {"C": np.logspace(-3, 2, 6)}
        search = GridSearchCV(LogisticRegression(solver="newton-cholesky"), grid, scoring="neg_log_loss", cv=folds)
        return search.fit(design[train], task.z[train]).predict_proba(design)[:, 1], design.shape[1], 1
    glm = TweedieRegressor(power=POWERS[kind], link="log", solver="newton-cholesky")
    search = GridSearchCV(glm, {"alpha": np.logspace(-4, 1, 6)}, cv=folds)
    search.fit(design[train], (task.z / task.exposure)[train], sample_weight=task.exposure[train])
    return search.predict(design) * task.exposure, design.shape[1], 1


def boosting(task: Task) -> Answer:
    """scikit-learn's, with early stopping. It has no Tweedie loss, so costs are fitted with Poisson's."""
    frame, train, kind = corpus.filled(task.table.frame), task.train, task.table.kind
    settings = {"early_stopping": True, "validation_fraction": 0.2, "max_iter": 500, "random_state": 0}
    if kind == "binary":
        model = HistGradientBoostingClassifier(**settings).fit(frame[train], task.z[train])
        return model.predict_proba(frame)[:, 1], np.nan, np.nan
    model = HistGradientBoostingRegressor(loss="squared_error" if kind == "real" else "poisson", **settings)
    model.fit(frame[train], (task.z / task.exposure)[train], sample_weight=task.exposure[train])
    return model.predict(frame) * task.exposure, np.nan, np.nan


def linear_trees(task: Task) -> Answer:
    """LightGBM's boosted trees with linear leaves, stopped early on a fifth of the training rows."""
    design, rows = task.design(), np.random.default_rng(0).permutation(np.flatnonzero(task.train))
    z = (task.z - task.z[rows].mean()) / task.z[rows].std()
    held, kept = (lightgbm.Dataset(design[part], z[part]) for part in np.split(rows, [len(rows) // 5]))
    settings = {"linear_tree": True, "linear_lambda": 1.0, "num_leaves": 6, "num_threads": 1, "verbose": -1}
    model = lightgbm.train(settings, kept, 500, [held], callbacks=[lightgbm.early_stopping(10, verbose=False)])
    return model.predict(design) * task.z[rows].std() + task.z[rows].mean(), np.nan, np.nan


def ebm(task: Task) -> Answer:
    """InterpretML's explainable boosting machine, with its defaults, in one process."""
    frame = corpus.filled(task.table.frame)
    model = ExplainableBoostingRegressor(n_jobs=1, random_state=0).fit(frame[task.train], task.z[task.train])
    return model.predict(frame), np.nan, np.nan


def methods(kind: str, with_ebm: bool) -> dict[str, Callable[[Task], Answer]]:
    """The first is the yardstick."""
    ours = {"segmented": segmented, "`max_segments=1`": lambda task: segmented(task, 1)}
    if kind != "real":
        return {"ridge GLM": ridge, **ours, "histogram boosting": boosting}
    peers = {"ridge": ridge, "histogram boosting": boosting, "LightGBM, linear": linear_trees}
    return {"Cubist": cubist, **ours, **peers, **({"EBM": ebm} if with_ebm else {})}


def measured(table: corpus.Table, seed: int, with_ebm: bool) -> pd.DataFrame:
    """Each method's figures on one split. The errors and the time are ratios to the yardstick's."""
    z = table.target == max(table.target.unique()) if table.kind == "binary" else table.target
    task, rows = Task(table, z.to_numpy(float), corpus.training_half(len(z), seed)), []
    for name, method in methods(table.kind, with_ebm).items():
        began = time.process_time()
        prediction, slopes, segments = method(task)
        seconds, absolute = time.process_time() - began, np.abs(prediction - task.z)[~task.train].mean()
        total = abs(prediction[task.train].sum() / task.z[task.train].sum() - 1)
        rows.append((table.name, name, task.loss(prediction), absolute, seconds, slopes, segments, total))
    names = ["table", "method", "loss", "absolute", "time", "slopes", "segments", "total"]
    figures = pd.DataFrame(rows, columns=names)
    figures[names[2:5]] /= figures[names[2:5]].iloc[0]
    return figures


def held_by_intervals(table: corpus.Table, seed: int) -> float:
    """The share of the held-out rows that lie within their 90% prediction intervals."""
    z, train = table.target.to_numpy(float), corpus.training_half(len(table.target), seed)
    model = clr.SegmentedRegressor(folds=3).fit(table.frame[train], z[train])
    low, high = model.predict_interval(table.frame[~train], 0.9).T
    return float(((low <= z[~train]) & (z[~train] <= high)).mean())


def main(config: Config) -> None:
    warnings.simplefilter("ignore")
    ratios = dict.fromkeys(["loss", "absolute", "time"], corpus.mean_ratio)
    for kind in config.kinds:
        tables = [table for table in corpus.tables(kind, config.tables) if len(table.frame) <= config.longest]
        with one_thread():
            splits = [measured(table, seed, config.ebm) for table in tables for seed in config.seeds]
        figures = pd.concat(splits)
        summary = figures.groupby("method", sort=False).agg(ratios | {"slopes": "mean", "segments": "mean"})
        summary["worst training total"] = figures.groupby("method")["total"].max()
        print_table([f"{len(tables)} {kind} tables", *summary.columns], summary.itertuples())
        ours = figures[figures.method == "segmented"].groupby("table").agg(ratios).sort_values("loss")
        print_table(["where the segmented model loses", *ours.columns], ours[ours.loss > 1].itertuples())
        if kind == "real":
            with one_thread():
                shares = [held_by_intervals(table, config.seeds[0]) for table in tables]
            print_table(["intervals hold", "least", "most"], [(np.mean(shares), min(shares), max(shares))])


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
