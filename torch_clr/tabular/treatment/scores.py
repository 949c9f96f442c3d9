"""Estimate a treatment's effect on each row, and on sets of rows, by augmented inverse probability weighting (AIPW).

The outcome and the chance of treatment are predicted by the estimators of every row. No row is predicted by a model
that has seen it, and no model sees a row that is kept back.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import stdtr
from sklearn.base import is_classifier
from sklearn.dummy import DummyRegressor

from torch_clr.support.notices import listing
from torch_clr.tabular.estimators.every_row import SegmentedClassifier, SegmentedRegressor
from torch_clr.tabular.model.measures import Estimate
from torch_clr.tabular.treatment.study import MOST_WITHOUT_OVERLAP, RARE, Study
from torch_clr.tabular.validation.estimates import Mean

_FOLDS = 3
_LEAST_EVENTS = 5  # with fewer events in a fold, or fewer other rows, its model is their share
_ROUNDING = 1e-9  # of the outcome's standard deviation: no standard error is smaller
_EXPLAINED_ROWS = 500


@dataclass(frozen=True, eq=False)
class MeanEffect:
    """An estimated effect, and each cluster's part in its error: the (G,) totals of the influence function.

    `unseen` is a further variance, for the events that a small arm may lack by chance.
    """

    value: float
    influence: np.ndarray
    unseen: float

    def __sub__(self, other: "MeanEffect") -> "MeanEffect":
        return MeanEffect(self.value - other.value, self.influence - other.influence, self.unseen + other.unseen)

    def estimate(self) -> Estimate:
        """Return the effect with its 95% interval, which is NaN if an arm has too few rows."""
        margin = self._mean().margin(0.975)
        return Estimate(self.value, self.value - margin, self.value + margin)

    def p_value(self, sign: int) -> float:
        """Return the one-sided p-value for an effect of this `sign`, 1 or -1. It is 1 if an arm has too few rows."""
        mean = self._mean()
        statistic = sign * self.value / mean.standard_error
        return 1.0 if math.isnan(statistic) else float(stdtr(mean.freedom, -statistic))

    def _mean(self) -> Mean:
        parts = self.influence[self.influence != 0]
        mean = Mean.of(len(parts) * parts, np.ones(len(parts))) if len(parts) > 1 else Mean(0.0, 0.0, 1.0)
        # Satterthwaite's degrees of freedom, for a sum of an estimated variance and a known one.
        variance = mean.standard_error**2 + self.unseen
        estimated = max(mean.standard_error**2 / variance, 1e-3)
        return Mean(self.value, math.sqrt(variance), mean.freedom / estimated**2)


@dataclass(frozen=True, eq=False)
class RowEffects:
    """The held-out predictions for the rows of a `study`.

    Attributes
    ----------
    modelled : (N,)
        The effect according to the model of the outcome.
    residual : (N,)
        The outcome, less its prediction for the arm that the row is in.
    inverse_chance : (N,)
        1 over the row's chance of the arm that it is in.
    """

    study: Study
    modelled: np.ndarray
    residual: np.ndarray
    inverse_chance: np.ndarray

    @classmethod
    def of(cls, study: Study, searched: np.ndarray, seed: int) -> "RowEffects":
        """Return the held-out predictions for all rows, from models cross-fitted on the rows at the indices `searched`.

        Any other row gets the mean prediction of the folds' models. Too little overlap raises a ValueError.
        """
        labels = np.random.default_rng([seed, 1]).permutation(np.unique(study.cluster[searched]))
        fold = np.full(study.cluster.max() + 1, -1)
        fold[labels] = np.arange(len(labels)) % _FOLDS
        fold, frame = fold[study.cluster], study.frame
        chance = _estimated_chances(study, fold, seed) if study.chance is None else study.chance

        name = "treated" + "_" * max(map(len, frame.columns))
        observed, *both = (frame.assign(**{name: arm}) for arm in (1.0 * study.treated, 0.0, 1.0))
        models = _fold_models(study, observed, study.outcome, study.has_events, fold, seed)
        control, treated = (_held_out(models, each, fold) for each in both)
        residual = study.outcome - np.where(study.treated, treated, control)
        return cls(study, treated - control, residual, 1 / np.where(study.treated, chance, 1 - chance))

    def scores(self, searched: np.ndarray, seed: int) -> np.ndarray:
        """Return the (N,) effects that the search compares, which are 0 outside the places `searched`.

        Each is the row's AIPW score, with its noise scaled down where that is expected to be larger than on average.
        Otherwise the noisiest rows would decide the condition.
        """
        study, scores = self.study, np.zeros(len(self.residual))
        noise = ((2 * study.treated - 1) * self.inverse_chance * self.residual)[searched]
        weight = study.weight[searched]
        noise = noise - np.average(noise, weights=weight)
        frame, usual = study.frame.iloc[searched], np.average(np.abs(noise), weights=weight)
        if usual > 0:
            expected = SegmentedRegressor(1, random_state=seed).fit(frame, np.abs(noise), weight).predict(frame)
            noise = noise * usual / expected.clip(min=usual)
        scores[searched] = self.modelled[searched] + noise
        return scores

    def mean_on(self, rows: np.ndarray) -> MeanEffect:
        """Return the AIPW estimate of the mean effect on the (N,) mask `rows`. It is NaN if an arm has too few rows.

        Within each arm, the inverse probability weights are scaled to sum to 1.
        """
        study = self.study
        arms = [rows & study.treated, rows & ~study.treated]
        if min(len(np.unique(study.cluster[arm])) for arm in arms) < 2:
            return MeanEffect(math.nan, np.zeros(study.cluster.max() + 1), math.nan)
        share = study.weight * rows / study.weight[rows].sum()
        value = float(share @ self.modelled)
        influence = np.bincount(study.cluster, share * (self.modelled - value))
        unseen = (_ROUNDING * study.outcome.std()) ** 2
        for sign, arm in zip((1, -1), arms, strict=True):
            share = study.weight * self.inverse_chance * arm
            share /= share.sum()
            mean, sizes = float(share @ self.residual), np.bincount(study.cluster, share)
            # A cluster's residuals are smaller for having helped to set the arm's mean.
            correction = 1 / np.sqrt(1 - sizes.clip(max=0.99))
            influence += sign * correction * np.bincount(study.cluster, share * (self.residual - mean))
            # As in Agresti and Caffo's interval, each arm counts as if it had one more event.
            value, unseen = value + sign * mean, unseen + study.has_events * float(share @ share) ** 2
        return MeanEffect(value, influence, unseen)


def _fold_models(
    study: Study, frame: pd.DataFrame, target: np.ndarray, has_events: bool, fold: np.ndarray, seed: int
) -> list[Any]:
    """Return a model of the `target` for each fold, fitted on the other folds. Rows that are kept back have fold -1."""
    is_clustered, models = len(np.unique(study.cluster)) < len(study.cluster), []
    for number in range(_FOLDS):
        train = (fold >= 0) & (fold != number)
        values, weight, groups = target[train], study.weight[train], study.cluster[train] if is_clustered else None
        if not np.ptp(values) or (has_events and min(values.sum(), (1 - values).sum()) < _LEAST_EVENTS):
            models.append(DummyRegressor().fit(frame[train], values, weight))
        else:
            estimator = (SegmentedClassifier if has_events else SegmentedRegressor)(random_state=seed)
            models.append(estimator.fit(frame[train], values, weight, groups=groups))
    return models


def _held_out(models: list[Any], frame: pd.DataFrame, fold: np.ndarray) -> np.ndarray:
    """Return the (N,) predictions of each row of the `frame` by the model of its `fold`.

    A row that is kept back has the fold -1, and gets the mean of all the models.
    """
    total = np.zeros(len(fold))
    for number, model in enumerate(models):
        rows = (fold == number) | (fold < 0)
        total[rows] += model.predict_proba(frame[rows])[:, 1] if is_classifier(model) else model.predict(frame[rows])
    return total / np.where(fold < 0, len(models), 1)


def _estimated_chances(study: Study, fold: np.ndarray, seed: int) -> np.ndarray:
    """Return each row's chance of treatment, kept away from 0 and 1. Too little overlap raises a ValueError."""
    models = _fold_models(study, study.frame, 1.0 * study.treated, True, fold, seed)
    chance = _held_out(models, study.frame, fold)
    lacking, usual = np.average(study.lacks_overlap(chance), weights=study.weight), study.treated_share
    if lacking > MOST_WITHOUT_OVERLAP:
        columns = ""
        if (model := next(filter(is_classifier, models), None)) is not None:
            sizes = np.abs(model.explain(study.frame.iloc[:_EXPLAINED_ROWS]).values).mean(0)
            columns = f", mostly by {listing(list(study.frame.columns[sizes >= sizes.max() / 3]))}"
        raise ValueError(
            f"there is too little overlap: the treatment of {lacking:.0%} of the rows is almost certain{columns}. Keep "
            "the rows that could have had either arm, or leave out a column that was measured after the treatment"
        )
    return chance.clip(RARE * usual / 2, 1 - RARE * (1 - usual) / 2)
