"""Coded rows as the tensors that equations and loss matrices take, and the way back."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torch_clr.equations import Equation
from torch_clr.losses import TermLosses, gram
from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.segment import Segment, Term


@dataclass(frozen=True, eq=False)
class Anchor:
    """The medians of the predictors (d,) and of the target.

    One origin amid the rows, shared by all chunks, keeps the digits of a column that sits far from zero. One wild cell
    would pull a mean far from the rest.
    """

    predictors: np.ndarray
    target: float

    @classmethod
    def of(cls, rows: CodedRows) -> "Anchor":
        table = np.column_stack([rows.predictors, rows.target])
        medians = np.quantile(table, 0.5, axis=0, method="inverted_cdf", weights=rows.weight)
        return cls(medians[:-1], float(medians[-1]))

    def tensors(self, rows: CodedRows) -> tuple[Tensor, Tensor, Tensor]:
        """`y` (N, d + 1), which ends in a column of ones, `z` and the weights, as seen from here."""
        y = np.column_stack([rows.predictors - self.predictors, np.ones(len(rows))])
        return torch.from_numpy(y), torch.from_numpy(rows.target - self.target), torch.from_numpy(rows.weight.copy())

    def segment(self, terms: tuple[Term, ...], weights: Tensor) -> Segment:
        """From weights for `tensors` to an equation in the table's units."""
        values = weights.numpy(force=True).reshape(-1)
        return Segment(terms, values[:-1] + 0.0, float(self.target + values[-1] - values[:-1] @ self.predictors))

    def weights(self, segment: Segment) -> Tensor:
        """The inverse of `segment`."""
        intercept = segment.intercept + segment.coef @ self.predictors - self.target
        return torch.from_numpy(np.append(segment.coef, intercept))


def fitted_segment(terms: tuple[Term, ...], rows: CodedRows, equation: Equation) -> Segment:
    """The `equation` of these rows, under a condition."""
    anchor = Anchor.of(rows)
    return anchor.segment(terms, equation(*anchor.tensors(rows)))


def losses_of(y: Tensor, z: Tensor, weights: list[Tensor]) -> TermLosses:
    """One loss matrix for each (N,) weighting of the rows."""
    values = torch.cat([-z[:, None], y], 1)
    sums = [gram(values[weight > 0], weight[weight > 0]) for weight in weights]
    return TermLosses.from_sums(torch.stack(sums), torch.stack([weight.sum() for weight in weights]))


def products(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The Gram matrix of (N, d) values under (N,) weights."""
    return gram(torch.from_numpy(values * np.sqrt(weight)[:, None])).numpy()


def covariance(values: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean (d,) and the covariance (d, d) of weighted rows. A constant column gets exactly 0."""
    share, offsets = weight / weight.sum(), values - values[0]
    mean = share @ offsets
    return values[0] + mean, products(offsets - mean, share)
