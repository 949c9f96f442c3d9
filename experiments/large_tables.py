"""The estimators' time and peak memory on large tables, beside scikit-learn's histogram boosting."""

import time
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import torch_clr as clr
from experiments.config import from_command_line
from experiments.measure import in_fresh_process, print_table

_NEW_ROWS = 5000


@dataclass(frozen=True)
class Config:
    """Each of `fits` is [estimator, rows, columns]."""

    seed: int
    fits: list[tuple[str, int, int]]


def simulated(rows: int, columns: int, has_labels: bool, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Normal columns, and a target with ten slopes, one curve, and two slopes that each hold in a part of the rows."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns))
    signal = x[:, :10] @ rng.normal(size=10) / 2 + np.abs(x[:, 10])
    signal += 2 * x[:, 0] * (x[:, 11] > 0) - 2 * x[:, 1] * ((x[:, 12] > 0.5) & (x[:, 13] < 0))
    target = signal + rng.logistic(size=rows) > 1 if has_labels else signal + rng.normal(size=rows)
    return pd.DataFrame(x, columns=[f"x{place}" for place in range(columns)], copy=False), target


def fit(name: str, rows: int, columns: int, is_peer: bool, seed: int) -> tuple[float, float]:
    """The seconds of a fit after the imports, and its squared error on new rows. For labels that is the Brier score."""
    warnings.simplefilter("ignore", clr.FitWarning)
    has_labels = name.endswith("Classifier")
    peer = HistGradientBoostingClassifier if has_labels else HistGradientBoostingRegressor
    model = (peer if is_peer else getattr(clr, name))(random_state=0)
    model.fit(*simulated(100, 14, has_labels, seed))
    frame, target = simulated(rows + _NEW_ROWS, columns, has_labels, seed)
    began = time.process_time()
    model.fit(frame[:rows], target[:rows])
    spent = time.process_time() - began
    predicted = model.predict_proba(frame[rows:])[:, 1] if has_labels else model.predict(frame[rows:])
    return spent, float(np.mean((predicted - target[rows:]) ** 2))


def compare(name: str, rows: int, columns: int, seed: int) -> list[object]:
    """Each fit has a process of its own, whose peak includes the libraries and the table."""
    ((own, error), _, peak), ((other, other_error), _, other_peak) = (
        in_fresh_process(fit, name, rows, columns, is_peer, seed) for is_peer in (False, True)
    )
    return [name, rows, columns, own, own / other, peak, other_peak, error / other_error]


def main(config: Config) -> None:
    figures = ["seconds", "over boosting's", "peak GB", "boosting's peak GB", "squared error over boosting's"]
    print_table(["estimator", "rows", "columns", *figures], (compare(*each, config.seed) for each in config.fits))


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
