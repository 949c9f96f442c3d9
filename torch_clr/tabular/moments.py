"""Least squares from sums that add over chunks of rows."""

from dataclasses import dataclass

import numpy as np

from torch_clr.tabular.coding.coded import CodedRows

# Directions with less variance than this, next to the columns' own, are rounding error.
_NEGLIGIBLE = 1e-12


@dataclass(frozen=True, eq=False)
class Moments:
    """The weighted Gram matrix of the rows [1, predictors, target], less `origin`, and the number of rows.

    One origin amid the rows, shared by all chunks, keeps the digits of a column that sits far from zero.
    """

    origin: np.ndarray
    gram: np.ndarray
    rows: int

    @classmethod
    def of(cls, rows: CodedRows) -> "Moments":
        origin = origin_of(rows)
        return cls.of_table(weighted_table(rows, origin), origin)

    @classmethod
    def of_table(cls, table: np.ndarray, origin: np.ndarray) -> "Moments":
        """The moments of some rows of a `weighted_table`."""
        return cls(origin, table.T @ table, len(table))

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.origin, self.gram + other.gram, self.rows + other.rows)

    @property
    def weight(self) -> float:
        return float(self.gram[0, 0])

    def precision(self) -> tuple[np.ndarray, np.ndarray]:
        """The predictors' mean (d,), and the pseudo-inverse of their covariance (d, d)."""
        second = self.gram[1:-1, 1:-1] / self.weight
        mean = self.gram[0, 1:-1] / self.weight
        scale = np.sqrt(second.diagonal())
        scale = np.where(scale > 0, scale, np.inf)
        values, vectors = np.linalg.eigh((second - np.outer(mean, mean)) / scale / scale[:, None])
        kept = values > _NEGLIGIBLE
        root = vectors[:, kept] / np.sqrt(values[kept]) / scale[:, None]
        return self.origin[:-1] + mean, root @ root.T

    def fit(self) -> tuple[np.ndarray, float]:
        """Coefficients (d,) and intercept. Collinear predictors share their effect."""
        mean = self.gram[0, 1:] / self.weight
        coef = self.precision()[1] @ (self.gram[1:-1, -1] / self.weight - mean[:-1] * mean[-1])
        centre = self.origin + mean
        return coef, float(centre[-1] - centre[:-1] @ coef)

    def error(self, coef: np.ndarray, intercept: float) -> float:
        """The root mean squared error of a linear model on these rows, or NaN if there are none."""
        if not self.rows:
            return np.nan
        residual = np.r_[intercept + coef @ self.origin[:-1] - self.origin[-1], coef, -1]
        return float(np.sqrt(max(residual @ self.gram @ residual, 0) / self.weight))


def origin_of(rows: CodedRows) -> np.ndarray:
    """The medians of the predictors and the target, (d + 1,). One wild cell would pull a mean far from the rest."""
    table = np.column_stack([rows.predictors, rows.target])
    return np.quantile(table, 0.5, axis=0, method="inverted_cdf", weights=rows.weight)


def weighted_table(rows: CodedRows, origin: np.ndarray) -> np.ndarray:
    """The rows [1, predictors, target], less `origin` and times the root of their weight: (N, d + 2)."""
    table = np.ones((len(rows), len(origin) + 1))
    table[:, 1:-1], table[:, -1] = rows.predictors - origin[:-1], rows.target - origin[-1]
    table *= np.sqrt(rows.weight)[:, None]
    return table
