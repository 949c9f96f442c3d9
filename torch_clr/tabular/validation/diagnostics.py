"""Describe a fit beyond its errors.

The resamples tell how stable its rules are, and the contrasts how the covered rows differ from the rest. The notices
report signs that the table wants other arguments: another family, or the log scale.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from torch_clr.rules.literals import Split, covered_rows
from torch_clr.rules.named import Disjunction
from torch_clr.tabular.coding.coded import CodedCondition, CodedRows
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Contrast, Stability, ThresholdRange
from torch_clr.tabular.model.residuals import quantile

# The rows are stable from this mean Jaccard index on, and a column if this share of the resamples use it.
_SAME_ROWS, _USUALLY = 0.75, 0.8
# So many columns are compared, of those in which some share of the rows differs by this much.
_CONTRASTS, _LEAST_GAP = 6, 0.05
_LEAST_ROWS = 60
# A count is usually no larger than this, and has the first share of zeros at least. A cost has the second.
_SMALL_COUNT, _FEW_ZEROS, _MANY_ZEROS = 20, 0.05, 0.1


def stability_of(model: Model, rows: CodedRows, resampled: Sequence[Sequence[CodedCondition]], split: str) -> Stability:
    """Return how far the conditions of the resamples agree with the model's, in their rows, columns and thresholds.

    `resampled` holds each resample's list of conditions, and `split` says in words what was resampled.
    """
    final, *others = (sum(conditions, ()) for conditions in (model.conditions, *resampled))
    in_final, covered = covered_rows(final, rows.cells), np.array([covered_rows(other, rows.cells) for other in others])
    overlap = float(np.mean((covered & in_final) @ rows.weight / ((covered | in_final) @ rows.weight)))
    uses = Counter(place for other in others for place in sorted({split.column for split in _splits(other)}))
    uses.update({split.column: 0 for split in _splits(final)})
    columns = {model.columns[place].name: count / len(others) for place, count in uses.most_common()}
    has_same_columns = all(columns[name] >= _USUALLY for name in model.in_conditions)
    often, share = covered.mean(0), rows.weight / rows.weight.sum()
    bounds = [split for split in _splits(final) if split.operator in ("<=", ">")]
    return Stability(
        split=split,
        trust="neither" if overlap < _SAME_ROWS else "rule" if has_same_columns else "rows",
        overlap=overlap,
        columns=columns,
        thresholds=tuple(_range_of(bound, others, model) for bound in bounds),
        usually=float(share @ (often >= _USUALLY)),
        sometimes=float(share @ ((often < _USUALLY) & (often > 1 - _USUALLY + 1e-9))),
        conditions=tuple(Disjunction.of(other, model.all_columns) for other in others),
    )


def contrasts_of(model: Model, rows: CodedRows, covered: np.ndarray) -> tuple[Contrast, ...]:
    """Return how the covered rows differ from the rest: in the target, and then in the columns that differ most.

    The result is empty if the mask `covered` has all rows or none. A number is shown by its medians or, if those are
    equal, as a category is: by the value whose share differs most.
    """
    if covered.all() or not covered.any():
        return ()
    sides = [rows.weight * side / (rows.weight @ side) for side in (covered, ~covered)]
    found = []
    for column, cells in zip(model.columns, rows.cells.T, strict=True):
        present = ~np.isnan(cells)
        if not (present[covered].any() and present[~covered].any()):
            continue
        values, index = np.unique(cells[present], return_inverse=True)
        gaps = np.bincount(index, (sides[0] - sides[1])[present])
        middle, other = (quantile(cells[present], 0.5, side[present]) for side in sides)
        if column.categorical or middle == other:
            code = values[np.abs(gaps).round(9).argmax()]
            here, there = (float(side @ (cells == code)) for side in sides)
            contrast = Contrast(column.name, column.decode(code), here, there)
        else:
            gaps, contrast = gaps.cumsum(), Contrast(column.name, None, column.decode(middle), column.decode(other))
        if (gap := np.abs(gaps).max().round(9)) >= _LEAST_GAP:
            found.append((gap, contrast))
    middle, other = (quantile(rows.target, 0.5, side) for side in sides)
    found.sort(key=lambda each: -each[0])
    return Contrast(model.target, None, middle, other), *(contrast for _, contrast in found[:_CONTRASTS])


def _splits(condition: CodedCondition) -> list[Split]:
    return list(dict.fromkeys(split for term in condition for split in term))


def _range_of(bound: Split, others: Sequence[CodedCondition], model: Model) -> ThresholdRange:
    """Return the range in which the resamples' conditions, `others`, put the threshold `bound` of the final rule.

    Each resample gives its nearest threshold on the same side of the same column, if it has one.
    """
    column, value = model.columns[bound.column], np.array(bound.value).item()
    side, nearest = (bound.column, bound.operator), []
    for other in others:
        alike = [each.value for each in _splits(other) if (each.column, each.operator) == side]
        if alike:
            nearest.append(alike[np.abs(np.array(alike) - value).argmin()])
    low, high = map(column.decode, np.quantile(nearest, [0.05, 0.95], method="nearest")) if nearest else (None, None)
    return ThresholdRange(column.name, bound.operator, column.decode(value), len(nearest) / len(others), low, high)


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
