"""Search for an ordered list of segments, and apply one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.moments import Moments
from torch_clr.tabular.search.problem import ROUNDING
from torch_clr.tabular.search.table_search import TableSearch
from torch_clr.tabular.segment import Segment

MIN_ROWS = 20


@dataclass(frozen=True)
class Settings:
    """The estimator's arguments that the search obeys."""

    mu: float
    k: int
    max_terms: int
    n_segments: int
    solver: str
    seed: int
    progress: bool


@dataclass(frozen=True, eq=False)
class RuleList:
    """The `segments` in order, the candidates for first place, and what went wrong."""

    segments: list[Segment]
    candidates: list[Segment]
    notices: list[str]


def find_rule_lists(
    rows: CodedRows,
    categorical: np.ndarray,
    settings: Settings,
    weights: np.ndarray,
    mus: np.ndarray,
    blocks: np.ndarray | None = None,
) -> list[RuleList]:
    """One search for each of (B, N) `weights` and (B,) `mus`. A weight of 0 leaves a row out."""
    return [
        find_rule_list(replace(rows, weight=weight)[weight > 0], categorical, replace(settings, mu=float(mu)))
        for weight, mu in zip(weights, mus, strict=True)
    ]


def find_rule_list(rows: CodedRows, categorical: np.ndarray, settings: Settings) -> RuleList:
    """Search canonical rows, and then the rows that are left. Each segment takes `mu` of the whole table."""
    wanted = settings.mu * rows.weight.sum()
    if obstacle := _obstacle(rows):
        everything = [global_segment(Moments.of(rows))]
        return RuleList(everything, everything, [f"{obstacle}, so the condition is always true."])
    candidates = _search(rows, categorical, settings.mu, settings)
    segments = candidates[:1]
    while len(segments) < settings.n_segments:
        rows = rows[~segments[-1].covers(rows.cells)]
        if rows.weight.sum() < wanted * (1 - ROUNDING) or _obstacle(rows):
            notice = (
                f"Found {len(segments)} of the {settings.n_segments} segments: too few rows are left for another "
                "that covers mu of the table. A smaller mu leaves more."
            )
            return RuleList(segments, candidates, [notice])
        segments.append(_search(rows, categorical, min(wanted / rows.weight.sum(), 1.0), settings)[0])
    return RuleList(segments, candidates, [])


def global_segment(moments: Moments) -> Segment:
    """Least squares under the condition that is always true."""
    return Segment(((),), *moments.fit())


def first_match(segments: Sequence[Segment], cells: np.ndarray) -> np.ndarray:
    """The index of the first segment that covers each row, or -1."""
    match = np.full(len(cells), -1)
    for index, segment in reversed(list(enumerate(segments))):
        match[segment.covers(cells)] = index
    return match


def predict(segments: Sequence[Segment], match: np.ndarray, predictors: np.ndarray) -> np.ndarray:
    """Apply to each row the equation of `segments[match]`, so the last one where nothing matched."""
    prediction = np.array([segment.intercept for segment in segments])[match]
    # A matrix product would let a row's last digits depend on the other rows and on the machine.
    for values, coefs in zip(predictors.T, np.array([segment.coef for segment in segments]).T, strict=True):
        prediction += coefs[match] * values
    return prediction


def _obstacle(rows: CodedRows) -> str | None:
    least = max(MIN_ROWS, rows.predictors.shape[1] + 3)
    if len(rows) < least:
        return f"A search needs {least} distinct rows and the table has {len(rows)}"
    return None if rows.cells.shape[1] else "No column can enter the condition"


def _search(rows: CodedRows, categorical: np.ndarray, mu: float, settings: Settings) -> list[Segment]:
    return find_segments(
        rows.cells,
        categorical,
        rows.predictors,
        rows.target,
        rows.weight,
        mu=mu,
        k=settings.k,
        max_terms=settings.max_terms,
        solver=settings.solver,
        seed=settings.seed,
        progress=settings.progress,
    )


def find_segments(
    cells: np.ndarray, categorical: np.ndarray, y: np.ndarray, z: np.ndarray, weight: np.ndarray, **settings: Any
) -> list[Segment]:
    return TableSearch(**settings)(cells, y, z, weight, categorical)
