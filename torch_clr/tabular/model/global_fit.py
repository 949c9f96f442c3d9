"""One equation for all rows: least squares, guarded against wild predictor cells and nearly collinear columns.

On a table that has neither, it is plain least squares.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from torch_clr.equations import LeastSquares
from torch_clr.equations.protocol import FitBySums
from torch_clr.losses import TermLosses
from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.model.domain import Scatter
from torch_clr.tabular.model.sums import Anchor, covariance, losses_of
from torch_clr.tabular.segment import Segment

# A combination of standardised predictors with less variance than this is nearly constant.
_THIN = 1e-3
# The target may depend on such a combination, as on the difference of two times. It takes this many standard errors.
_EVIDENT = 4.0
# A row is wild if the fit of the other rows misses it by this many times their error, and it lies this many times as
# far out as the nearest far row could. Nearer ones are usually a column's own long tail, which new rows will have too.
_WILD, _REMOTE = 10.0, 3.0
# With fewer rows than this for each predictor, no row can be told from the rest, and any columns look collinear.
_ROWS_EACH = 3


@dataclass(frozen=True, eq=False)
class GlobalFit:
    """How to fit all rows, as learned from some of them.

    Attributes
    ----------
    by_sums : FitBySums
        For the tensors of the anchor. Its damping is 0 on a wild row.
    collinear : list of lists of int
        The sets of predictors that are nearly collinear.
    """

    anchor: Anchor
    by_sums: FitBySums
    collinear: list[list[int]]

    @classmethod
    def of(cls, rows: CodedRows, anchor: Anchor, equation: LeastSquares) -> "GlobalFit":
        y, z, weight = anchor.tensors(rows)
        values, dim = y.numpy()[:, :-1], y.shape[1] - 1
        intercept = torch.arange(dim + 1) == dim
        numbers = np.flatnonzero(((rows.predictors != 0) & (rows.predictors != 1)).any(0))
        if len(rows) < _ROWS_EACH * (dim + 1) or not dim:
            return cls(anchor, FitBySums(lambda losses: equation.from_losses(losses, intercept)), [])
        # A rare category is not a wild cell.
        scatter = Scatter.of(values[:, numbers], rows.weight)
        ordinary = ~scatter.far
        basis, collinear = _sound_directions(values[ordinary], rows.target[ordinary], rows.weight[ordinary])
        # A short equation keeps one of several collinear columns, and must not share its effect out again.
        is_plain = basis is None or type(equation) is not LeastSquares

        def solve(losses: TermLosses) -> Tensor:
            if is_plain or basis is None:
                return equation.from_losses(losses, intercept)
            one = torch.ones(1, 1, dtype=torch.float64)
            lift = torch.block_diag(one, torch.from_numpy(basis), one)
            reduced = TermLosses(lift.T @ losses.matrices @ lift, losses.sizes)
            return equation.from_losses(reduced, intercept[-basis.shape[1] - 1 :]) @ lift[1:, 1:].T

        losses = losses_of(y, z, [weight * torch.from_numpy(ordinary)])
        trimmed = solve(losses)
        limit = _WILD * float(losses.at(trimmed).clamp(min=1e-12 * losses.matrices[0, 0, 0]).sqrt())

        def damping(y: Tensor, z: Tensor) -> Tensor:
            is_far = torch.from_numpy(scatter.remoteness(y.numpy()[:, numbers]) > _REMOTE)
            return (~is_far | ((y @ trimmed[0] - z).abs() <= limit)).double()

        return cls(anchor, FitBySums(solve, damping), collinear)

    def kept(self, rows: CodedRows) -> np.ndarray:
        """The (N,) mask of the rows that are not wild."""
        damping = self.by_sums.damping
        return np.ones(len(rows), bool) if damping is None else damping(*self.anchor.tensors(rows)[:2]).numpy() > 0

    def segment(self, rows: CodedRows) -> Segment:
        """The fit of these rows, under the condition that is always true."""
        y, z, weight = self.anchor.tensors(rows[self.kept(rows)])
        return self.anchor.segment(((),), self.by_sums.solve(losses_of(y, z, [weight])))


def _sound_directions(
    values: np.ndarray, target: np.ndarray, weight: np.ndarray
) -> tuple[np.ndarray | None, list[list[int]]]:
    """A (d, k) basis of the coefficients that these rows can tell, or None if all, and the collinear sets."""
    matrix = covariance(np.column_stack([values, target]), weight)[1]
    varies = np.flatnonzero(matrix.diagonal()[:-1] > 0)
    scale = np.sqrt(matrix.diagonal()[varies])
    variances, axes = np.linalg.eigh(matrix[np.ix_(varies, varies)] / scale / scale[:, None])
    thin = variances < _THIN
    if not thin.any():
        return None, []
    explained = np.square(matrix[-1, varies] / scale @ axes) / np.where(variances > 1e-12, variances, np.inf)
    noise = max(matrix[-1, -1] - explained.sum(), 1e-12 * matrix[-1, -1]) / max(len(target) - len(varies) - 1, 1)
    kept = ~thin | (explained > _EVIDENT**2 * noise)
    basis = np.eye(values.shape[1])
    basis[np.ix_(varies, varies)] = axes * kept / scale[:, None]

    # Two predictors belong together if they meet in the thin directions, however those happen to be rotated.
    projection = np.abs(axes[:, thin] @ axes[:, thin].T)
    involved = np.flatnonzero(projection.diagonal() > 2 * _THIN)
    count, labels = connected_components(projection[np.ix_(involved, involved)] > 2 * _THIN)
    return basis[:, basis.any(0)], [varies[involved[labels == label]].tolist() for label in range(count)]
