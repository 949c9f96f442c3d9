"""The segmented model on the tables and folds of the CLARITree paper, beside the results that its authors recorded."""

import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

import torch_clr as clr
from experiments.config import from_command_line
from experiments.corpus import mean_ratio
from experiments.measure import one_thread, print_table

FOLDER = "holds recorded.csv, and TABLE.csv.gz for each table in it, with a column `fold` and the target last"


@dataclass(frozen=True)
class Config:
    """`peers` are methods in recorded.csv. Without `tables`, all that it lists are used."""

    max_segments: list[int]
    peers: list[str]
    tables: tuple[str, ...] = ()


def distinct_slopes(model: clr.SegmentedRegressor) -> int:
    """Count the slopes that a reader meets. One that several segments share counts once."""
    slopes = np.array([rule.coef for rule in model.rules_]).round(10)
    return sum(len(set(each[each != 0])) for each in slopes.T)


def cross_validated(table: pd.DataFrame, max_segments: int) -> np.ndarray:
    """Return the mean over the folds of the unexplained share of the variance, the segments, slopes and seconds."""
    frame, folds = table.drop(columns="fold"), []
    target = frame.pop(frame.columns[-1])
    for fold in table["fold"].unique():
        is_held, began = table["fold"] == fold, time.process_time()
        model = clr.SegmentedRegressor(max_segments).fit(frame[~is_held], target[~is_held])
        seconds, unexplained = time.process_time() - began, 1 - model.score(frame[is_held], target[is_held])
        folds.append((unexplained, len(model.rules_), distinct_slopes(model), seconds))
    return np.mean(folds, 0)


def main(config: Config, folder: Path) -> None:
    warnings.simplefilter("ignore")
    recorded, lines = pd.read_csv(folder / "recorded.csv", index_col=["table", "method"]), {}
    for name in config.tables or recorded.index.unique("table"):
        table, errors = pd.read_csv(folder / f"{name}.csv.gz"), 1 - recorded.loc[name, "r2"]
        line = {f"{peer}: error": errors[peer] / errors["claritree"] for peer in config.peers}
        line |= {f"{peer}: leaves": recorded.loc[(name, peer), "leaves"] for peer in ("claritree", *config.peers)}
        for most in config.max_segments:
            with one_thread():
                figures = cross_validated(table, most) / [errors["claritree"], 1, 1, 1]
            labels = (f"at most {most}: {each}" for each in ("error", "segments", "slopes", "seconds"))
            line |= dict(zip(labels, figures, strict=True))
        lines[name] = line
    results = pd.DataFrame(lines).T
    results.loc["mean"] = [
        mean_ratio(each) if label.endswith("error") else each.mean() for label, each in results.items()
    ]
    print_table(["table", *results.columns], results.itertuples())


if __name__ == "__main__":
    settings, arguments = from_command_line(Config, __doc__, folder=FOLDER)
    main(settings, arguments.folder)
