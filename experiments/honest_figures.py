"""How often the verdict is right, and how often the intervals hold, on simulated tables."""

import warnings
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

import torch_clr as clr
from experiments.config import from_command_line
from experiments.measure import one_thread, print_table

KINDS = (
    "pure noise",
    "planted",
    "only the noise level differs",
    "planted, one extreme target outside",
    "planted, lognormal targets outside",
    "one additive equation with a category",
)
VERDICTS = ("beats_global", "quieter", "nothing")
NUMBERS = ["a", "b", "c", "d", "e"]


@dataclass(frozen=True)
class Config:
    tables: int
    rows: int
    fresh_rows: int
    mu: float
    folds: int
    confirm: float
    level: float
    seed: int
    select: bool = True


@dataclass(frozen=True)
class Trial:
    """The verdict, the share of fresh covered rows within their intervals, and whether each figure's interval held.

    `error_width` is the upper end of the error's interval over the lower. `slopes_held` is empty without `confirm`.
    """

    verdict: str
    rows_held: float
    error_held: bool
    coverage_held: bool
    error_width: float
    slopes_held: list[bool]


def simulate(kind: str, rows: int, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """A table whose segment has two terms and 42% of the rows. Seeds take turns at normal, heavy and skewed noise."""
    random = np.random.default_rng([seed, KINDS.index(kind)])
    inner, outer = random.normal(size=(2, len(NUMBERS)))
    contrast = random.uniform(2, 6)
    frame = pd.DataFrame(random.normal(size=(rows, len(NUMBERS))), columns=NUMBERS)
    numbers = frame.to_numpy()
    frame["group"], frame["flag"] = random.choice(list("pqrs"), rows), random.random(rows) < 0.5
    inside = (((frame["a"] > 0) & frame["flag"]) | ((frame["group"] == "p") & (frame["b"] <= 1.28))).to_numpy()
    noises = random.normal(size=rows), random.standard_t(4, rows) / 2**0.5, random.exponential(size=rows) - 1
    noise = noises[seed % len(noises)]
    if kind == "pure noise":
        return frame, noise
    if kind == "one additive equation with a category":
        steps = dict(zip("pqrs", contrast * random.normal(size=4), strict=True))
        return frame, numbers @ inner + frame["group"].map(steps).to_numpy(float) + noise
    elsewhere = numbers @ (outer if kind.startswith("planted") else inner) + contrast * noise
    if "lognormal" in kind:
        elsewhere = random.lognormal(1, 1.5, rows)
    if "extreme" in kind:
        elsewhere[np.flatnonzero(~inside)[0]] = 9999
    return frame, np.where(inside, numbers @ inner + noise, elsewhere)


def run_trial(kind: str, seed: int, config: Config, confirm: bool = False) -> Trial:
    frame, target = simulate(kind, config.rows + config.fresh_rows, seed)
    share = config.confirm if confirm else None
    estimator = clr.ConditionalRegressor(
        config.mu, folds=config.folds, confirm=share, select=config.select, random_state=seed
    )
    with warnings.catch_warnings(action="ignore", category=clr.FitWarning):
        figures = estimator.fit(frame[: config.rows], target[: config.rows]).figures_
    if figures is None:
        raise ValueError(f"rows must be at least folds = {config.folds}, got {config.rows}")
    fresh, actual = frame[config.rows :], target[config.rows :]
    covered = estimator.covers(fresh)
    low, high = estimator.predict_interval(fresh, config.level)[covered].T
    error = np.sqrt(np.mean((estimator.predict(fresh) - actual)[covered] ** 2))
    used = np.flatnonzero(estimator.coef_)
    design = estimator.coding_.tensors(fresh[covered])[1].numpy()[:, [*used, -1]]
    slopes = dict(zip(estimator.predictor_names_[used], np.linalg.lstsq(design, actual[covered])[0], strict=False))
    return Trial(
        figures.verdict,
        float(np.mean((low <= actual[covered]) & (actual[covered] <= high))),
        figures.error.low <= error <= figures.error.high,
        figures.coverage.low <= covered.mean() <= figures.coverage.high,
        figures.error.high / figures.error.low,
        [each.low <= slopes[each.name] <= each.high for each in figures.coefficients[1:] if np.isfinite(each.value)],
    )


def main(config: Config) -> None:
    seeds = range(config.seed, config.seed + config.tables)
    for confirm in (False, True):
        rows = []
        for kind in KINDS[: 3 if confirm else None]:
            with one_thread():
                trials = [run_trial(kind, seed, config, confirm) for seed in tqdm(seeds, kind, disable=None)]
            counts, slopes = (
                Counter(trial.verdict for trial in trials),
                [each for t in trials for each in t.slopes_held],
            )
            row = [kind, *(counts[verdict] for verdict in VERDICTS)]
            row += [sum(trial.coverage_held for trial in trials), sum(trial.error_held for trial in trials)]
            row += [float(np.median([trial.error_width for trial in trials]))]
            row += [f"{np.mean([trial.rows_held for trial in trials]):.1%}"]
            rows.append(row + [f"{sum(slopes)} of {len(slopes)}"] * confirm)
        header = ["coverage held", "error held", "error, high over low", "fresh rows held", *["slopes held"] * confirm]
        print_table(["with confirm" if confirm else "with folds", *VERDICTS, *header], rows)


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
