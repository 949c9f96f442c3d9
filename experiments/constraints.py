"""The cost of a monotonic constraint on each table's most telling column, beside that in scikit-learn's boosting."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss, mean_poisson_deviance, mean_squared_error
from tqdm import tqdm

import torch_clr as clr
from experiments import corpus
from experiments.config import from_command_line
from experiments.measure import one_thread, print_table

_ERRORS = {"real": mean_squared_error, "binary": log_loss, "count": mean_poisson_deviance}


@dataclass(frozen=True)
class Config:
    """Tables of each of `kinds` are cut to `max_rows`. The grid is `grid_points` values on `grid_rows` rows."""

    kinds: list[str]
    seeds: list[int]
    max_rows: int = 2000
    grid_points: int = 400
    grid_rows: int = 50
    tables: tuple[str, ...] = ()


def most_telling(frame: pd.DataFrame, target: pd.Series) -> dict[str, int]:
    """The number with the largest rank correlation with the target, and that correlation's sign. Empty if none."""
    numbers = frame.select_dtypes("number")
    correlations = numbers.loc[:, numbers.nunique() > 2].corrwith(target, method="spearman").dropna()
    return {name: int(np.sign(correlations[name])) for name in correlations.abs().nlargest(1).index}


def models(kind: str, constraint: dict[str, int] | None) -> tuple[Any, Any]:
    """Our estimator, and boosting that stops early."""
    boosting: dict[str, Any] = {"max_iter": 500, "early_stopping": True, "learning_rate": 0.05, "random_state": 0}
    boosting |= {"monotonic_cst": constraint, "categorical_features": "from_dtype"}
    if kind == "binary":
        return clr.SegmentedClassifier(monotonic_cst=constraint), HistGradientBoostingClassifier(**boosting)
    family, loss = ("poisson", "poisson") if kind == "count" else ("normal", "squared_error")
    own = clr.SegmentedRegressor(family=family, monotonic_cst=constraint)
    return own, HistGradientBoostingRegressor(loss=loss, **boosting)


def predicted(model: Any, frame: pd.DataFrame) -> np.ndarray:
    return model.predict_proba(frame)[:, 1] if hasattr(model, "predict_proba") else model.predict(frame)


def broken_share(model: Any, frame: pd.DataFrame, constraint: dict[str, int], config: Config) -> float:
    """The share of the rows whose prediction moves the wrong way at all, anywhere on the grid.

    Half of the grid lies within the column's range, and the other half reaches 1,000 widths beyond each end.
    """
    ((name, sign),) = constraint.items()
    low, high = frame[name].min(), frame[name].max()
    beyond = (high - low) * np.geomspace(0.01, 1000, config.grid_points // 4)
    grid = np.concatenate([low - beyond[::-1], np.linspace(low, high, config.grid_points // 2), high + beyond])
    rows = frame[: config.grid_rows]
    swept = rows.loc[rows.index.repeat(len(grid))].assign(**{name: np.tile(grid, len(rows))})
    curves = sign * predicted(model, swept).reshape(len(rows), -1)
    with np.errstate(invalid="ignore"):
        return float((np.diff(curves) < 0).any(1).mean())


def measured(table: corpus.Table, seed: int, config: Config) -> list[float] | None:
    """The errors of our free and constrained models and then of boosting's, and the share of broken rows of each."""
    frame, train = corpus.filled(table.frame), corpus.training_half(len(table.frame), seed)
    frame = frame.drop(columns=[name for name in frame.select_dtypes("category") if frame[name].nunique() > 255])
    target = table.target.astype("category").cat.codes if table.kind == "binary" else table.target.astype(float)
    if table.exposure is not None:
        frame = frame.assign(log_exposure=np.log(table.exposure))
    if not (constraint := most_telling(frame[train], target[train])):
        return None
    pairs = zip(models(table.kind, None), models(table.kind, constraint), strict=True)
    fitted = [model.fit(frame[train], target[train]) for pair in pairs for model in pair]
    errors = [_ERRORS[table.kind](target[~train], predicted(model, frame[~train])) for model in fitted]
    return errors + [broken_share(model, frame[~train], constraint, config) for model in fitted]


def main(config: Config) -> None:
    warnings.simplefilter("ignore")
    costs, breaks = [], []
    for kind in config.kinds:
        found = {}
        for table in tqdm(list(corpus.tables(kind, config.tables, config.max_rows)), leave=False, disable=None):
            with one_thread():
                if runs := [run for seed in config.seeds if (run := measured(table, seed, config))]:
                    found[table.name] = np.mean(runs, axis=0)
        free, own, boosted, peer, *broken = np.array(list(found.values())).T
        worst = f"{max(own / free):.2f} ({list(found)[np.argmax(own / free)]})"
        ratios = own / free, peer / boosted, own / peer
        costly = [np.count_nonzero(each > 1.05) for each in ratios[:2]]
        costs.append((kind, len(found), *(f"{corpus.mean_ratio(each):.3f}" for each in ratios), *costly, worst))
        breaks.append((kind, *(f"{np.count_nonzero(each)} of {len(found)}" for each in broken)))
    ratio_names = [
        "ours: constrained over free",
        "boosting: constrained over free",
        "ours over boosting, both constrained",
    ]
    print_table(["target", "tables", *ratio_names, "ours above 1.05", "boosting above 1.05", "our worst"], costs)
    print_table(
        ["tables with a broken row", "ours, free", "ours, constrained", "boosting, free", "boosting, constrained"],
        breaks,
    )


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
