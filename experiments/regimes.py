"""Plant three regimes of unequal size, one of them a set of shops, and see whether three segments recover them."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

import torch_clr as clr
from experiments.config import from_command_line
from experiments.measure import one_thread, print_table


@dataclass(frozen=True)
class Config:
    seeds: list[int]
    rows: list[int]
    mu: float


def three_regimes(rows: int, rng: np.random.Generator) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """A table, its target, and each row's regime or -1. They are 16 of 40 shops, and two boxes among the other rows."""
    frame = pd.DataFrame(rng.normal(size=(rows, 5)), columns=list("abcde"))
    numbers, shop = frame.to_numpy(), rng.integers(40, size=rows)
    frame["shop"] = [f"shop {number}" for number in shop]
    tests = [np.isin(shop, rng.permutation(40)[:16]), frame["a"] > 0.25, frame["b"] <= -0.1]
    regime = np.select(tests, [0, 1, 2], -1)
    lines = numbers @ rng.normal(size=(5, 3)) + rng.normal(size=3) + 0.1 * rng.normal(size=(rows, 1))
    return frame, np.where(regime < 0, 3 * rng.normal(size=rows), lines[np.arange(rows), regime]), regime


def matches(segment: np.ndarray, regime: np.ndarray) -> list[float]:
    """For each regime, the Jaccard index of the segment that is most like it."""
    found, planted = segment == np.arange(3)[:, None, None], regime == np.arange(3)[:, None]
    return ((found & planted).sum(-1) / (found | planted).sum(-1)).max(0).tolist()


def main() -> None:
    config, _ = from_command_line(Config, __doc__)
    table = []
    with one_thread():
        for rows in config.rows:
            scores, literals = [], []
            for seed in config.seeds:
                frame, target, regime = three_regimes(rows, np.random.default_rng(seed))
                fitted = clr.ConditionalRegressor(config.mu, n_segments=3).fit(frame, target)
                scores += matches(fitted.segment_of(frame), regime)
                literals.append(sum(len(term.literals) for rule in fitted.rules_ for term in rule.condition.terms))
            table.append([rows, float(np.mean(scores)), min(scores), float(np.mean(literals))])
    print_table(["rows", "mean Jaccard index", "least", "literals in all"], table)


if __name__ == "__main__":
    main()
