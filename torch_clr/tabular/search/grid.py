"""The literals that a search may use, made from the columns of a coded table."""

import math
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import torch

from torch_clr.tabular.search.literals import BinnedLiterals
from torch_clr.tabular.segment import Split

COARSE_BINS = 8
MAX_LEVELS = 32


@dataclass(frozen=True, eq=False)
class Grid:
    """Literals as tensors, and what each one says. `splits[0]` is None: that literal is always true."""

    literals: BinnedLiterals
    splits: tuple[Split | None, ...]


class _Literal(NamedTuple):
    """A split as a run of its own column's bins, numbered from 0."""

    split: Split
    low: int
    high: int
    hole: int | None = None
    coarse: bool = True


def make_grid(coded: np.ndarray, categorical: np.ndarray, weight: np.ndarray, resolution: dict[int, int]) -> Grid:
    """Thresholds at the quantiles of numeric columns, equalities on categories, and a literal for missing cells.

    Parameters
    ----------
    coded : (N, C) float64, with NaN in missing cells
    categorical : (C,) bool
    weight : (N,) positive
    resolution : dict
        The columns to use, each with its number of quantile bins, a multiple of 8.
    """
    # The first column has a single bin, and carries the literal that is always true.
    bins = [np.ones(len(coded), np.int64)]
    splits: list[Split | None] = [None]
    fields = [(0, 1, 2, 0, True)]
    ordered, missing, first = [False], [0], 2
    for column, quantiles in resolution.items():
        local, literals = _column_literals(column, coded[:, column], weight, bool(categorical[column]), quantiles)
        if not literals:
            continue
        for split, low, high, hole, coarse in literals:
            splits.append(split)
            fields.append((len(bins), first + low, first + high, 0 if hole is None else first + hole, coarse))
        bins.append(first + local)
        ordered.append(not categorical[column])
        missing.append(first + int(local.max()) if np.isnan(coded[:, column]).any() else 0)
        first += int(local.max()) + 1
    place, lows, highs, holes, is_coarse = torch.from_numpy(np.array(fields, np.int64).T.copy())
    columns = (torch.from_numpy(np.stack(bins)).int(), torch.tensor(ordered), torch.tensor(missing))
    return Grid(BinnedLiterals(*columns, place, lows, highs, holes, is_coarse.bool()), tuple(splits))


def short_threshold(below: float, above: float) -> float:
    """The shortest decimal t with below <= t < above, and of those the nearest to the middle."""
    middle, gap = below / 2 + above / 2, above / 2 - below / 2
    if not math.isfinite(middle) or middle in (below, above):
        return below
    # Stay clear of `above`, which may be a short decimal plus a rounding error.
    ceiling = above - gap * 1e-3
    exact, top = Decimal(middle), Decimal(max(abs(below), abs(above))).adjusted() + 1
    for exponent in range(top, top - 18, -1):
        down = math.floor(exact.scaleb(-exponent))
        inside = [t for t in (float(f"{digits}e{exponent}") for digits in (down, down + 1)) if below <= t < ceiling]
        if inside:
            return min(inside, key=lambda t: round(abs(t - middle) / gap, 3))
    return below


def _column_literals(
    column: int, cells: np.ndarray, weight: np.ndarray, categorical: bool, quantiles: int
) -> tuple[np.ndarray, list[_Literal]]:
    """Each cell's bin, and the column's literals. Missing cells take the last bin."""
    present = ~np.isnan(cells)
    bins = np.zeros(len(cells), np.int64)
    if not present.any():
        return bins, []
    values, index = np.unique(cells[present], return_inverse=True)
    mass = np.bincount(index, weight[present])
    bin_of_value, literals = (
        _levels(column, values, mass) if categorical else _thresholds(column, values, mass, quantiles)
    )
    bins[present] = bin_of_value[index]
    if not present.all():
        last = int(bin_of_value.max()) + 1
        bins[~present] = last
        literals.append(_Literal(Split(column, "missing"), last, last + 1))
        if len(values) == 1:
            literals.append(_Literal(Split(column, "==", float(values[0])), 0, last))
    return bins, literals


def _thresholds(column: int, values: np.ndarray, mass: np.ndarray, count: int) -> tuple[np.ndarray, list[_Literal]]:
    # With whole weights these are the "lower" quantiles of the repeated rows.
    running = np.cumsum(mass / min(mass.min(), 1.0))
    quantiles = np.searchsorted(running, (running[-1] - 1) * np.arange(1, count) / count, side="right")
    step = count // COARSE_BINS
    coarse = set(quantiles[step - 1 :: step].tolist())
    # A value that fills a whole quantile needs a cut below it as well as above.
    heavy = np.flatnonzero(mass >= mass.sum() / count)
    cuts = np.union1d(quantiles, heavy - 1)
    cuts = cuts[(cuts >= 0) & (cuts < len(values) - 1)]
    literals = []
    for edge, cut in enumerate(cuts.tolist(), 1):
        threshold = short_threshold(float(values[cut]), float(values[cut + 1]))
        is_coarse = cut in coarse or len(cuts) == 1
        literals.append(_Literal(Split(column, "<=", threshold), 0, edge, coarse=is_coarse))
        literals.append(_Literal(Split(column, ">", threshold), edge, len(cuts) + 1, coarse=is_coarse))
    return np.searchsorted(cuts, np.arange(len(values))), literals


def _levels(column: int, values: np.ndarray, mass: np.ndarray) -> tuple[np.ndarray, list[_Literal]]:
    """The heaviest levels get a bin each, and the rest share one."""
    named = np.sort(np.argsort(-mass, kind="stable")[:MAX_LEVELS]) if len(values) > 1 else np.empty(0, np.int64)
    bin_of_value = np.full(len(values), len(named))
    bin_of_value[named] = np.arange(len(named))
    end = int(bin_of_value.max()) + 1
    literals = []
    for place, level in enumerate(values[named].tolist()):
        literals.append(_Literal(Split(column, "==", level), place, place + 1))
        if len(values) > 2:
            literals.append(_Literal(Split(column, "!=", level), 0, end, hole=place))
    return bin_of_value, literals
