"""Where an equation was fitted, and how far outside of that a row lies."""

from dataclasses import dataclass

import numpy as np

from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.coding.schema import Predictor
from torch_clr.tabular.model.sums import covariance

# Only this many predictors, those with the largest effects, are judged together. All are held to their ranges.
_JOINT = 64
# Each of the two joint measures may pass this quantile of the training rows', each left out in turn, by a margin.
# Few rows tell that quantile badly, so the margin grows by this many rows over their number.
_QUANTILE, _MARGIN, _FEW_ROWS = 0.995, 1.05, 20
# A far row's squared distance is this many times the 95th percentile.
_FAR = 8.0
# An absurd cell lies this many times the range of the other rows away from them.
_ABSURD = 10.0
# Directions with less than this share of a column's variance count as having that much.
_THINNEST = 1e-6


@dataclass(frozen=True, eq=False)
class Scatter:
    """The `centre` (d,) of the rows that are not `far` (N,), and the (d, d) `whitening` that makes them round.

    A row is far if its squared distance is above the `limit`.
    """

    centre: np.ndarray
    whitening: np.ndarray
    limit: float
    far: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, weight: np.ndarray, spread: np.ndarray | float = 1.0) -> "Scatter":
        """Trim far rows and measure again, since the farthest hide the next. `spread` scales a constant column."""
        far = np.zeros(len(values), bool)
        for _ in range(4):
            centre, matrix = covariance(values[~far], weight[~far])
            scale = np.sqrt(matrix.diagonal())
            scale = np.where(scale > 0, scale, spread)
            variances, axes = np.linalg.eigh(matrix / scale / scale[:, None])
            whitening = (axes / np.sqrt(variances.clip(min=_THINNEST))) @ axes.T / scale[:, None]
            squares = np.square((values - centre) @ whitening).sum(1)
            # In a small table no row can lie very far from a mean that it is part of, so leave each one out.
            share = weight * ~far / weight[~far].sum()
            usual = max(quantile(squares, 0.95, weight), values.shape[1], 1)
            now_far = squares > np.maximum(usual, _FAR * usual * (1 - share * (1 + squares)))
            if (now_far == far).all():
                break
            far = now_far
        return cls(centre, whitening, _FAR * usual, far)

    def remoteness(self, values: np.ndarray) -> np.ndarray:
        """Each row's distance, in multiples of that at which it is far."""
        return np.sqrt(np.square((values - self.centre) @ self.whitening).sum(1) / self.limit)


@dataclass(frozen=True)
class Domain:
    """The rows that a rule was fitted on, as bounds that nearly all of them keep.

    Attributes
    ----------
    places : tuple of int
        The predictors that are watched, by falling effect.
    low, high : tuple of float
        The range of each, with a margin.
    centre, whitening : (m,), (m, m)
        Of the first m of them. A row's Mahalanobis distance is the length of `(row - centre) @ whitening`.
    distance : float
        The most that it may be.
    sway : float
        The most that one cell may move the prediction by differing from what the row's other cells suggest.
    """

    places: tuple[int, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    centre: tuple[float, ...]
    whitening: tuple[tuple[float, ...], ...]
    distance: float
    sway: float

    @classmethod
    def of(
        cls, rows: CodedRows, coef: np.ndarray, intercept: float, predictors: tuple[Predictor, ...], is_sparse: bool
    ) -> "Domain | None":
        """From the distinct rows of a rule. None if there is no number to watch."""
        spread = np.array([predictor.spread or 1.0 for predictor in predictors])
        watched = np.array([predictor.level is None for predictor in predictors], bool)
        if is_sparse:
            watched &= coef != 0
        places = np.argsort(-np.abs(coef) * spread, kind="stable")
        places = places[watched[places]]
        if not len(places) or len(rows) < 3:
            return None
        residuals = np.abs(rows.target - intercept - rows.predictors @ coef)
        error = 1.5 * quantile(residuals, 0.5, rows.weight)
        joint = places[: min(_JOINT, max(len(rows) // 3, 1))]
        values = rows.predictors[:, joint]
        scatter = Scatter.of(values, rows.weight, spread[joint])
        distances, sways = _measures(values - scatter.centre, scatter.whitening, coef[joint])
        share = rows.weight * ~scatter.far / rows.weight[~scatter.far].sum()
        free = (1 - share * (1 + distances**2)).clip(min=_THINNEST)
        # A far row is no precedent for new ones if the equation also fails on it, or if one of its cells is absurd.
        width = np.ptp(values[~scatter.far], axis=0)
        is_absurd = (np.abs(values - scatter.centre) > _ABSURD * np.where(width > 0, width, np.inf)).any(1)
        sound = ~(scatter.far & (is_absurd | (residuals > 5 * error)))
        distance, sway = (
            (_MARGIN + _FEW_ROWS / len(rows)) * quantile(measure[sound], _QUANTILE, rows.weight[sound])
            for measure in (distances / np.sqrt(free), sways / free)
        )
        low, high = rows.predictors[sound].min(0)[places], rows.predictors[sound].max(0)[places]
        harmless = np.divide(error, np.abs(coef[places]), out=spread[places].copy(), where=coef[places] != 0)
        margin = np.maximum((high - low) / 2, np.minimum(harmless, 100 * spread[places])) + 1e-9 * spread[places]
        return cls(
            tuple(places.tolist()),
            tuple((low - margin).tolist()),
            tuple((high + margin).tolist()),
            tuple(scatter.centre.tolist()),
            tuple(map(tuple, scatter.whitening.tolist())),
            max(distance, 1.0),
            max(sway, error),
        )

    @classmethod
    def of_magnitudes(cls, predictors: tuple[Predictor, ...]) -> "Domain":
        """What a model of format version 1 knows: twice each predictor's largest magnitude."""
        high = tuple(2 * predictor.largest for predictor in predictors)
        return cls(tuple(range(len(high))), tuple(-each for each in high), high, (), (), 1.0, 0.0)

    def oddness(self, design: np.ndarray, coef: np.ndarray) -> np.ndarray:
        """How far out each row of (N, d) predictors lies, in multiples of what is allowed: above 1 it is unusual."""
        values, low, high = design[:, list(self.places)], np.array(self.low), np.array(self.high)
        size = len(self.centre)
        whitening, joint = np.reshape(self.whitening, (size, size)), list(self.places[:size])
        distances, sways = _measures(values[:, :size] - self.centre, whitening, coef[joint])
        ranges = np.abs(2 * values - low - high) / np.where(high > low, high - low, np.inf)
        return np.max([ranges.max(1, initial=0), distances / self.distance, sways / (self.sway or np.inf)], axis=0)


def quantile(values: np.ndarray, level: float, weight: np.ndarray) -> float:
    """A weighted quantile that is one of the values. The allowance keeps a tie from turning on rounding."""
    return float(np.quantile(values, level * (1 - 1e-12), method="inverted_cdf", weights=weight))


def _measures(offsets: np.ndarray, whitening: np.ndarray, coef: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's distance and sway. A cell's residual on the other cells is (P x)_j / P_jj, for the precision P."""
    # Unlike a matrix product, this gives a row the same last digits whatever other rows come with it.
    white = np.einsum("ni,ij->nj", np.ascontiguousarray(offsets), whitening)
    surprise = np.einsum("nj,ij->ni", white, whitening) / np.square(whitening).sum(1).clip(min=np.finfo(float).tiny)
    return np.linalg.norm(white, axis=1), np.abs(surprise * coef).max(1, initial=0)
