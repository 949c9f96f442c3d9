"""Maximum likelihood on rows that had no part in choosing the rule, with sandwich standard errors.

The errors are HC3 for independent rows. For rows in groups they are clustered, with the usual small-sample factor.
Those run small with a few dozen groups or fewer, so a claim that a coefficient differs must also pass a jackknife.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import stdtr, stdtrit

from torch_clr.equations import Generalised, LeastSquares
from torch_clr.support.notices import reported_by_caller
from torch_clr.tabular.coding.coded import as_tensor
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import Coefficient
from torch_clr.tabular.model.residuals import constant_fit, working_rows
from torch_clr.tabular.validation.folding import Sample
from torch_clr.tabular.validation.trial import Trial

_ROUNDING = 1e-10
# A row with less than this share of the usual curvature is predicted with certainty.
_CERTAIN = 1e-5
_LEAST_ROWS = 5  # that must bear on a slope, for a standard error and a test


@dataclass(frozen=True, eq=False)
class _Regression:
    """An unpenalised fit: its (1 + d,) coefficients, NaN where not identified, and their degrees of freedom.

    `influences` (G, 1 + d) are each cluster's part of the sandwich, and `shifts` the changes from leaving it out.
    """

    coef: np.ndarray
    influences: np.ndarray
    shifts: np.ndarray
    freedom: float

    @classmethod
    def of(cls, sample: Sample, mask: np.ndarray, places: np.ndarray, controls: np.ndarray) -> "_Regression":
        """Fit the intercept and the slopes of the predictors at the indices `places`, on the rows in `mask`.

        The predictors at the indices `controls` are in the fit too, but not in the result. Too few rows give NaN.
        """
        rows, size = sample.rows[mask], len(places) + 1
        influences, cluster = np.zeros((sample.cluster.max() + 1, size)), sample.cluster[mask]
        if len(rows) < 3 or (clusters := len(np.unique(cluster))) < 2:
            return cls(np.full(size, np.nan), influences, influences, 1.0)
        # At the maximum, the estimate is the weighted least squares of the working response.
        rows = replace(rows, predictors=rows.predictors[:, [*places, *controls]])
        _, y, z, weight = rows.tensors()
        with reported_by_caller():
            fit = Generalised(LeastSquares(), sample.family)(y, z, weight, as_tensor(rows.offset))
        usual = working_rows(sample.family, rows, np.full(len(rows), constant_fit(sample.family, rows))).weight
        rows = working_rows(sample.family, rows, (y @ fit).numpy())
        # Measured from its first cell, a constant column has a variance of exactly 0.
        offsets, share = rows.predictors - rows.predictors[0], rows.weight / rows.weight.sum()
        mean, centred = rows.predictors[0] + share @ offsets, offsets - share @ offsets
        matrix = (centred.T * share) @ centred
        scale = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
        variances, axes = np.linalg.eigh(matrix / scale / scale[:, None])
        kept = variances > _ROUNDING
        root = axes[:, kept] / np.sqrt(variances[kept]) / scale[:, None]
        white = centred @ root
        slopes = white @ root.T
        # Row i moves the coefficients by its line of this matrix, times its target.
        solver = np.column_stack([1 - slopes @ mean, slopes]) * share[:, None]
        level = share @ rows.target
        coef = (rows.target - level) @ solver + level * (np.arange(len(mean) + 1) == 0)
        residual = rows.target - level - centred @ coef[1:]
        free, rank = 1 - share * (1 + np.square(white).sum(1)), int(kept.sum()) + 1

        directions = np.vstack([mean / scale, np.eye(len(mean))])
        is_unknown = np.linalg.norm(directions @ axes[:, ~kept], axis=1) > 1e-4 * np.linalg.norm(directions, axis=1)
        # A row that the fit must pass through has no residual to tell its noise by.
        is_unknown |= np.abs(solver[free < 1e-8]).sum(0) > 1e-6 * np.abs(solver).sum(0)
        # Where a predictor separates the outcomes, its coefficient has no finite estimate.
        is_unknown |= np.abs(solver[rows.weight < _CERTAIN * usual]).sum(0) > 0.01 * np.abs(solver).sum(0)
        is_unknown |= not sample.family.is_quadratic and np.ptp(z.numpy()) == 0
        shifts, solver = influences, solver[:, :size]
        if sample.is_clustered:
            shifts = np.zeros_like(influences)
            np.add.at(shifts, cluster, solver * _left_out(residual, white, share, cluster)[:, None])
            factor = math.sqrt(clusters / (clusters - 1) * (len(rows) - 1) / max(len(rows) - rank, 1))
            residual, freedom = residual * factor, clusters - 1
        else:
            residual, freedom = residual / free.clip(min=1e-8), max(len(rows) - rank, 1)
        np.add.at(influences, cluster, solver * residual[:, None])
        # A level, or the far side of a bend, that only a few rows have can't tell its own noise.
        commonest = np.array([np.unique(each, return_counts=True)[1].max() for each in rows.predictors.T[: size - 1]])
        influences[:, 1:][:, len(rows) - commonest < min(_LEAST_ROWS, len(rows) // 4)] = np.nan
        return cls(np.where(is_unknown, np.nan, coef)[:size], influences, shifts, freedom)

    @property
    def standard_errors(self) -> np.ndarray:
        return np.where(np.isnan(self.coef), np.nan, np.linalg.norm(self.influences, axis=0))


def _measurable_places(schema: Schema, coef: np.ndarray, design: np.ndarray) -> np.ndarray:
    """Return the indices of the predictors whose slopes can be measured on rows with this (n, d) `design`.

    It leaves out those whose `coef` is zero, and trends beyond the training range. Where a category's levels include
    its typical one, they add up to the intercept, so the commonest on these rows is left out as the reference.
    """
    used = {place: each for place, each in enumerate(schema.predictors) if coef[place] and each.transform != "beyond"}
    for column in schema.columns:
        levels = {at: each.level for at, each in used.items() if each.column == column.name and each.level is not None}
        if len(levels) > 1 and column.typical in levels.values():
            del used[max(levels, key=lambda place: design[:, place].sum())]
    return np.array(list(used), int)


def refitted(model: Model, trial: Trial, index: int) -> tuple[Coefficient, ...]:
    """Return the intercept and the slopes of the rule at `index`, refitted on its held-out rows and on the others.

    Each fit is the family's unpenalised GLM, with sandwich standard errors. The fit outside controls for the predictors
    that are 0 on all rows inside, such as a level that the condition excludes. Without those controls, their effects
    would bias the slopes outside, which would then seem to differ.
    """
    sample, everyone = trial.sample, np.arange(len(trial.sample.rows))
    inside = np.isin(everyone, trial.row[trial.rule == index])
    outside = np.isin(everyone, trial.row) & ~inside
    places = _measurable_places(model, model.rules[index].slopes, sample.rows.predictors[inside])
    here, design = _Regression.of(sample, inside, places, places[:0]), sample.rows.predictors
    is_control = ~design[inside].any(0) & (design[outside] != design[outside][:1]).any(0) & bool(len(places))
    there = _Regression.of(sample, outside, places, np.setdiff1d(np.flatnonzero(is_control), places))
    margin = stdtrit(here.freedom, 0.975) * here.standard_errors

    def tested(influences: np.ndarray) -> np.ndarray:
        """Return the p-value of each coefficient's difference, given each cluster's influence on it."""
        # An exact fit leaves differences and errors that are both rounding.
        standard_error = np.linalg.norm(influences, axis=0) + 1e-9 * np.abs(here.coef) + np.finfo(float).tiny
        with np.errstate(over="ignore"):
            return 2 * stdtr(min(here.freedom, there.freedom), -np.abs(here.coef - there.coef) / standard_error)

    p_values = tested(here.influences - there.influences)
    cautious = np.maximum(p_values, tested(here.shifts - there.shifts))
    table = [here.coef, here.standard_errors, here.coef - margin, here.coef + margin, there.coef, there.standard_errors]
    differs = [bool(cautious[0] < 0.05) and not len(places), *_holm(cautious[1:], 0.05).tolist()]
    names = ["intercept", *(model.label(model.predictors[place]) for place in places)]
    lines = zip(names, np.array([*table, p_values]).T.tolist(), differs, strict=True)
    return tuple(Coefficient(name, *numbers, is_different) for name, numbers, is_different in lines)  # type: ignore[call-arg]


def _left_out(residual: np.ndarray, white: np.ndarray, share: np.ndarray, cluster: np.ndarray) -> np.ndarray:
    """Return each row's residual under the fit without its cluster: (I - H)⁻¹ r, for its block H of the hat matrix.

    `white` (n, p) are the centred and whitened predictors, and `share` (n,) is each row's share of the weight.
    """
    root = np.sqrt(share)
    basis, scaled = np.column_stack([root, white * root[:, None]]), residual * root
    order, counts = np.argsort(cluster, kind="stable"), np.bincount(cluster)[cluster]
    for count in np.unique(counts):
        members = order[counts[order] == count].reshape(-1, count)
        axes, sizes, _ = np.linalg.svd(basis[members], full_matrices=False)
        # In a direction that only this cluster spans, the residual is zero and stays so.
        growth = np.divide(sizes**2, 1 - sizes**2, out=np.zeros_like(sizes), where=1 - sizes**2 > 1e-8)
        scaled[members] += np.einsum("gik,gk->gi", axes, growth * np.einsum("gi,gik->gk", scaled[members], axes))
    return scaled / root


def _holm(p_values: np.ndarray, level: float) -> np.ndarray:
    """Return the mask of the tests that Holm's procedure rejects. Tests without a p-value are not counted."""
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    rejects = np.zeros(len(p_values), bool)
    rejects[order] = np.logical_and.accumulate(p_values[order] * np.arange(len(order), 0, -1) <= level)
    return rejects
