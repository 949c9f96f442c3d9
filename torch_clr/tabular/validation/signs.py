"""Signs that a table wants other arguments: another family, or folds that keep related rows together."""

import re

import numpy as np
from scipy.spatial.distance import cdist
from scipy.stats import rankdata

from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.residuals import quantile

_LEAST_ROWS, _MOST_ROWS = 60, 1000
# Residuals whose ranks correlate this much between related rows make random folds too hopeful.
_ALIKE = 0.5
# A count is usually no larger than this, and has the first share of zeros at least. A cost has the second.
_SMALL_COUNT, _FEW_ZEROS, _MANY_ZEROS = 20, 0.05, 0.1
_UNITS = "id|nr|no|unit|firm|company|subject|patient|person|store|shop|site|school|state|county|country"
_UNIT = re.compile(rf"(?i:(^|[\W_])({_UNITS})$)|[a-z]I[dD]$")
_REMEDY = "Random folds then flatter the figures and the intervals for {}: pass {}."
_BY_GROUP, _BY_TIME = _REMEDY.format("new units", "groups (--group)"), _REMEDY.format("later rows", "time (--time)")


def family_notice(rows: CodedRows) -> list[str]:
    """Return a notice, in a list, if a target that is fitted as a plain number looks like an event, count or cost."""
    target, zeros = rows.target, np.average(rows.target == 0, weights=rows.weight)
    if len(rows) < _LEAST_ROWS or target.min() != 0 or zeros == 1:
        return []
    typical = quantile(target[target > 0], 0.5, rows.weight[target > 0])
    is_skewed = np.average(target, weights=rows.weight) > quantile(target, 0.5, rows.weight)
    if np.isin(target, (0, 1)).all():
        kind, flaw, name = "a yes or a no", "probabilities outside 0 to 1", "binary"
    elif is_skewed and (target == target.round()).all() and typical <= _SMALL_COUNT and zeros >= _FEW_ZEROS:
        kind, flaw, name = "a count", "negative counts", "poisson"
    elif is_skewed and zeros >= _MANY_ZEROS:
        kind, flaw, name = "a cost, with many zeros", "negative amounts", "tweedie"
    else:
        return []
    return [
        f"The target looks like {kind}. It is fitted as a plain number, which can predict {flaw}. "
        f'If it is one, use family="{name}" (--family {name}).'
    ]


def skew_notice(rows: CodedRows) -> list[str]:
    """Return a notice, in a list, that suggests the log scale if the target is skewed and its logarithm is not."""
    if len(rows) < _LEAST_ROWS or rows.target.min() <= 0:
        return []
    points = np.quantile(rows.target, [0.05, 0.5, 0.95], method="inverted_cdf", weights=rows.weight)
    (below, above), (log_below, log_above) = np.diff(points), np.diff(np.log(points))
    if not (above > 2 * below > 0 and above / below > 1.4 * max(log_above / log_below, log_below / log_above)):
        return []
    return [
        "The target is positive and skewed, so the least error may just pick its small values. "
        'For relative errors, use scale="log" (--log).'
    ]


def panel_notice(rows: CodedRows, model: Model, residual: np.ndarray) -> list[str]:
    """Return a notice, in a list, if the global fit's residuals are alike within a unit, in time or on near copies."""
    if len(rows) < _LEAST_ROWS or np.ptp(residual) <= 1e-7 * model.target_spread:
        return []
    for column, cells in zip(model.columns, rows.cells.T, strict=True):
        if _lists_units(model, column.name):
            continue
        is_unit = (column.kind == "category" or _UNIT.search(column.name)) and len(np.unique(cells)) >= 10
        if is_unit or column.kind == "date":
            # The rows come in random order, so a stable sort pairs each with a random one of its unit.
            order = np.argsort(cells, kind="stable")[: np.isfinite(cells).sum()]
            paired = (cells[order[1:]] == cells[order[:-1]]) | (not is_unit)
            if paired.sum() > len(rows) / 2 and _correlation(residual, order[1:][paired], order[:-1][paired]) > _ALIKE:
                kind, related = ("a panel", "share a value of") if is_unit else ("a time series", "are close in")
                sign = f"This looks like {kind}: rows that {related} {column.name!r} have similar residuals."
                return [f"{sign} {_BY_GROUP if is_unit else _BY_TIME}"]
    if _has_near_copies(rows.predictors[:_MOST_ROWS], residual[:_MOST_ROWS]):
        return [f"This looks like a panel: most rows have near copies, with similar residuals. {_BY_GROUP}"]
    return []


def _lists_units(model: Model, name: str) -> bool:
    """Return whether every term names its values of this column, so that the rules cover no new unit."""
    terms = (term for rule in model.rules for term in rule.condition.terms)
    return all(any(each.column == name and each.operator in ("==", "in") for each in term.literals) for term in terms)


def _has_near_copies(values: np.ndarray, residual: np.ndarray) -> bool:
    """Return whether rows have neighbours far nearer than a smooth cloud's, and with similar residuals."""
    ranks = rankdata(values[:, :50], axis=0)
    ranks = ranks[:, [len(np.unique(column)) > 10 for column in ranks.T]]
    if ranks.shape[1] < 2:
        return False
    distances = cdist(ranks, ranks)
    np.fill_diagonal(distances, np.inf)
    rank = min(40, len(ranks) // 4)
    ratio = distances.min(1) / np.partition(distances, rank, axis=1)[:, rank].clip(min=1)
    is_tight = np.median(ratio) < 0.6 / np.sqrt(rank)
    return bool(is_tight and _correlation(residual, np.arange(len(ranks)), distances.argmin(1)) > _ALIKE)


def _correlation(residual: np.ndarray, first: np.ndarray, second: np.ndarray) -> float:
    """Return the rank correlation of the residuals between the rows `first` and their partners `second`."""
    ranks = rankdata(residual) - (len(residual) + 1) / 2
    return float(np.mean(ranks[first] * ranks[second]) / (np.mean(ranks**2) or 1))
