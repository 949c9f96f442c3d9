"""How closely the table of `effects()`, read as the manual says, gives the predictions on real tables."""

import re
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from tqdm import tqdm

import torch_clr as clr
from experiments import corpus
from experiments.config import from_command_line
from experiments.measure import one_thread, print_table

_FAMILIES = {"real": "normal", "count": "poisson", "cost": "tweedie"}


@dataclass(frozen=True)
class Config:
    """Tables are cut to `max_rows`. Half of the rows train, and all are looked up."""

    kinds: list[str]
    max_rows: int = 2000


def as_number(value: Any, is_date: bool) -> float:
    """Return a cell or a listed value as a number, which for a date is in days."""
    return (pd.Timestamp(value) - pd.Timestamp(0)) / pd.Timedelta(days=1) if is_date else float(value)


def looked_up(lines: pd.DataFrame, cells: pd.Series) -> np.ndarray:
    """Return the effect of each cell, from the lines of one column in one segment."""
    effects, is_date = dict(zip(lines["value"], lines["effect"], strict=True)), cells.dtype.kind == "M"
    if cells.dtype.kind not in "fiM":
        levels = (cell.strip() if isinstance(cell, str) else cell for cell in cells)
        listed = np.array([effects.get(level, effects.get("(other)", np.nan)) for level in levels])
        return np.where(cells.isna(), effects["(missing)"], listed)
    knots = {as_number(value, is_date): effect for value, effect in effects.items() if str(value)[0] != "("}
    numbers = np.array([as_number(cell, is_date) for cell in cells])
    found = np.interp(numbers, list(knots), list(knots.values()))
    for side, distance in [("below", min(knots) - numbers), ("above", numbers - max(knots))]:
        left = distance.clip(min=0)
        for value, effect in zip(map(str, lines["value"]), lines["effect"], strict=True):
            if band := re.fullmatch(rf"\(each \w+ {side}(?:, for the next (.+))?\)", value):
                taken = left.clip(max=float(band[1] or "inf"))
                found, left = found + effect * taken, left - taken
            elif fence := re.fullmatch(rf"\(more than (.+) \w+ {side}\)", value):
                found[distance > float(fence[1])] = effect
    return np.where(cells.isna(), effects["(missing)"], found)


def added_up(effects: pd.DataFrame, frame: pd.DataFrame, segments: np.ndarray) -> np.ndarray:
    """Return each row's base plus the effects of its cells, given the number of its segment."""
    total = np.zeros(len(frame))
    for (segment, column), lines in effects.groupby(["segment", "column"]):
        own = segments == segment
        total[own] += lines["effect"].item() if column == "(base)" else looked_up(lines, frame[column][own])
    return total


def gaps(table: corpus.Table) -> tuple[float, ...]:
    """Return the lines of a default model's table, and the largest gap of `effects()` and of `effects(X)`."""
    frame, target, train = table.frame, table.target, corpus.training_half(len(table.frame), 0)
    if table.kind == "binary":
        estimator = clr.SegmentedClassifier().fit(frame[train], target[train])
        linear = estimator.decision_function(frame)
    else:
        exposure = None if table.exposure is None else table.exposure[train]
        estimator = clr.SegmentedRegressor(family=_FAMILIES[table.kind])
        estimator.fit(frame[train], target[train], exposure=exposure)
        linear = estimator.predict(frame, exposure=None if exposure is None else 1)
        linear = linear if table.kind == "real" else np.log(linear)
    unit, segments = target[train].std() if table.kind == "real" else 1, estimator.segment_of(frame) + 1
    listed, exact = estimator.effects(), estimator.effects(frame)
    return len(listed), *(np.abs(added_up(each, frame, segments) - linear).max() / unit for each in (listed, exact))


def main(config: Config) -> None:
    rows = []
    with one_thread(), warnings.catch_warnings(action="ignore", category=clr.FitWarning):
        for kind in config.kinds:
            found = np.array([gaps(each) for each in tqdm(corpus.tables(kind, max_rows=config.max_rows), kind)])
            largest = (f"{each:.1e}" for each in found[:, 1:].max(0))
            rows.append([kind, len(found), f"{np.median(found[:, 0]):.0f}", *largest])
    print_table(["targets", "tables", "median lines", "largest gap, effects()", "largest gap, effects(X)"], rows)


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
