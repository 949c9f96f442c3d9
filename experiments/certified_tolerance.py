"""How often a certified rule misses its reliability on fresh rows, and how much of a qualifying segment it covers."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.stats import norm
from tqdm.auto import tqdm

import torch_clr as clr
from experiments.config import from_command_line
from experiments.measure import one_thread, print_table

# The share of the planted rows that the true equation predicts to within 1, or None for noise that grows smoothly.
KINDS = {"a segment that qualifies": 0.97, "a segment just short": 0.78, "noise that grows with a column": None}


@dataclass(frozen=True)
class Config:
    tables: list[int]
    rows: int
    fresh_rows: int
    reliability: float


def simulate(kind: str, rows: int, seed: int) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    random = np.random.default_rng([seed, list(KINDS).index(kind)])
    frame = pd.DataFrame(random.normal(size=(rows, 4)), columns=list("abcd"))
    inside = ((frame["a"] > -0.5) & (frame["b"] <= 0.3)).to_numpy()
    own, other = random.normal(size=(2, 4)) @ frame.to_numpy().T
    noise = random.normal(size=rows)
    if (share := KINDS[kind]) is None:
        return frame, own + 0.9 * np.exp(frame["a"].to_numpy()) * noise, np.zeros(rows, bool)
    return frame, np.where(inside, own + noise / norm.ppf((1 + share) / 2), other + 4 * noise), inside


def run_trial(kind: str, seed: int, config: Config) -> tuple[bool, float, float, float]:
    """Whether a rule was certified; and on fresh rows its reliability, its coverage and its share of the segment."""
    frame, target, inside = simulate(kind, config.rows + config.fresh_rows, seed)
    estimator = clr.ConditionalRegressor(within=1.0, reliability=config.reliability, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=clr.FitWarning), one_thread():
        certificate = estimator.fit(frame[: config.rows], target[: config.rows]).certificate_
    fresh = np.arange(len(frame)) >= config.rows
    covered, close = estimator.covers(frame), np.abs(estimator.predict(frame) - target) <= 1
    found = (covered & inside & fresh).sum() / max((inside & fresh).sum(), 1)
    return bool(certificate and certificate.certified), close[covered & fresh].mean(), covered[fresh].mean(), found


def main(config: Config) -> None:
    rows = []
    for kind, tables in zip(KINDS, config.tables, strict=True):
        trials = np.array([run_trial(kind, seed, config) for seed in tqdm(range(tables), kind, disable=None)])
        _, reached, coverage, found = trials[trials[:, 0] > 0].T
        means = [f"{each.mean():.1%}" if len(each) else "" for each in (reached, coverage)]
        least = f"{found.min():.1%}" if found.any() else ""
        rows.append([kind, tables, len(reached), int((reached < config.reliability).sum()), *means, least])
    header = [
        "kind",
        "tables",
        "certified",
        "of those, missed",
        "reliability",
        "coverage",
        "least share of the segment",
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
