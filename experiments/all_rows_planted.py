"""The segmented model on simulated tables: false segments, planted ones, and its time against the rows."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

import torch_clr as clr
from experiments.config import from_command_line
from experiments.measure import one_thread, print_table, seconds

# The conditions of the first two of three segments.
LISTS = [
    ("(a > 0.5 and b <= 0) or g in ['p', 'r']", "c > 0"),
    ("a > 1 or b < -1", "g in ['p', 'q']"),
    ("a > 0.7", "(b > 0 and g in ['p', 'q', 'r']) or (c > 0.5 and b <= -0.5)"),
    ("(a > 0 and b > 0) or (c > 0 and d > 0)", "g in ['p', 'q', 'r']"),
]


@dataclass(frozen=True)
class Config:
    """The trials of each table's rows, and the sizes of the timed tables."""

    families: list[str]
    plain_trials: int
    planted_trials: int
    timed_rows: list[int]
    seed: int


def table(random: np.random.Generator, rows: int) -> pd.DataFrame:
    frame = pd.DataFrame(random.normal(size=(rows, 5)), columns=list("abcde"))
    return frame.assign(g=random.choice(list("pqrstu"), rows))


def fitted(
    random: np.random.Generator, family: str, frame: pd.DataFrame, linear: pd.Series, noise: float = 1.0
) -> clr.SegmentedClassifier | clr.SegmentedRegressor:
    """A model of targets that are drawn around this linear predictor."""
    if family == "binary":
        return clr.SegmentedClassifier().fit(frame, random.logistic(size=len(frame)) < linear)
    if family == "normal":
        z = linear + noise * random.normal(size=len(frame))
    elif family == "poisson":
        z = random.poisson(np.exp(linear))
    else:  # a Poisson sum of exponential amounts is Tweedie with the power 1.5
        z = random.gamma(random.poisson(np.exp(linear / 2)), np.exp(linear / 2))
    return clr.SegmentedRegressor(family=family).fit(frame, z)


def jaccard(found: np.ndarray, rows: np.ndarray) -> float:
    """That of the segment which matches the rows best."""
    return max(((found == each) & rows).sum() / ((found == each) | rows).sum() for each in np.unique(found))


def claims_a_segment(random: np.random.Generator, family: str, rows: int) -> bool:
    frame = table(random, rows)
    return len(fitted(random, family, frame, 0.6 * frame.a - 0.4 * frame.b + 0.2 * frame.c).rules_) > 1


def one_planted(random: np.random.Generator, family: str) -> float:
    frame, new = table(random, 2000), table(random, 5000)
    linear = (0.5 - 0.7 * frame.b).where(frame.a > 0.5, 0.7 * frame.b + 0.3 * frame.c - 0.3)
    return jaccard(fitted(random, family, frame, linear).segment_of(new), (new.a > 0.5).to_numpy())


def three_planted(random: np.random.Generator, conditions: tuple[str, str], rows: int = 3000) -> float:
    """The least of the three Jaccard indices, on new rows."""
    frame, new = table(random, rows), table(random, 5000)
    own, fresh = (np.select([each.eval(text) for text in conditions], [0, 1], 2) for each in (frame, new))
    linear = (frame[["d", "e"]].assign(one=1) * random.normal(0, 1.5, (3, 3))[own]).sum(axis=1)
    found = fitted(random, "normal", frame, linear, noise=0.3).segment_of(new)
    return min(jaccard(found, fresh == segment) for segment in range(3))


def main(config: Config) -> None:
    random, plain, planted = np.random.default_rng(config.seed), config.plain_trials, config.planted_trials
    with one_thread():
        rows = []
        for family in config.families:
            claims = sum(claims_a_segment(random, family, (300, 1500)[trial % 2]) for trial in range(plain))
            found = sum(one_planted(random, family) >= 0.8 for _ in range(planted))
            rows.append((family, f"{claims} of {plain}", f"{found} of {planted}"))
        print_table(["family", "false segments", "a planted one is found"], rows)
        indices = [np.array([three_planted(random, each) for _ in range(planted)]) for each in LISTS]
        rows = [(*each, f"{(own >= 0.95).sum()} of {planted}") for each, own in zip(LISTS, indices, strict=True)]
        print_table(["first condition", "second condition", "all three at 0.95 or more"], rows)

        def time_of(size: int) -> float:
            return seconds(lambda: three_planted(np.random.default_rng(config.seed), LISTS[0], size), 1, warm_up=False)

        print_table(["rows", "CPU seconds"], [(size, time_of(size)) for size in config.timed_rows])


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
