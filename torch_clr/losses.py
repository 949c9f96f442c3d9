"""Per-term quadratic loss matrices (§1.2 of the paper), and least squares from them."""

import os
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.stored.pickles import public
from torch_clr.support.checks import check_grouped_rows, require, require_finite, require_tensor
from torch_clr.support.files import LOSSES_FILE, replacing
from torch_clr.support.tensors import added_at, block_size
from torch_clr.support.transforming import uncompiled

FORMAT_VERSION = 1
RIDGE = 1e-11
_PRODUCTS = 2**21  # outer products are summed in blocks of about this many elements


@public("torch_clr")
@dataclass(frozen=True, eq=False)
class TermLosses:
    """The mean squared error of any linear rule on each of m terms, as one batched tensor.

    `Rows.losses` and `of_groups` make them from data, and `a + b` gives the losses of two shards together.

    Attributes
    ----------
    matrices : (..., m, d + 1, d + 1)
        A_j, with `[1, w] A_j [1, w]'` the mean loss of w on term j.
    sizes : (..., m)
        |t_j|, the total weight of the term's rows. A term of size 0 is ignored by every stage.
    """

    matrices: Tensor
    sizes: Tensor

    def __post_init__(self) -> None:
        require_tensor("matrices", self.matrices)
        require_tensor("sizes", self.sizes)
        shape = tuple(self.matrices.shape)
        if len(shape) < 3 or shape[-1] != shape[-2]:
            raise ValueError(f"matrices must have shape (..., m, d + 1, d + 1), got {shape}")
        if self.sizes.shape[-1:] != shape[-3:-2]:
            raise ValueError(f"sizes must have shape (..., {shape[-3]}), got {tuple(self.sizes.shape)}")

    @classmethod
    def from_sums(cls, sums: Tensor, sizes: Tensor) -> "TermLosses":
        """Return the mean losses of terms with these `sizes`, from `sums`, the matrices of their total loss."""
        return cls(sums / sizes.where(sizes > 0, 1)[..., None, None], sizes)

    @classmethod
    @uncompiled
    def of_groups(
        cls, group: Tensor, y: Tensor, z: Tensor, sample_weight: Tensor | None = None, *, groups: int | None = None
    ) -> "TermLosses":
        """Return one term for each group of rows, in float64. Leading dimensions broadcast.

        Parameters
        ----------
        group : (..., N) integer
            Each row's group, from 0. A label that no row has gives a term of size 0.
        y : (..., N, d)
        z, sample_weight : (..., N)
        groups : int, optional
            The number of terms: by default the largest label plus 1. Shards that are to be added need the same.
        """
        groups = check_grouped_rows(group, y, z, sample_weight, groups)
        weight = torch.ones_like(z) if sample_weight is None else sample_weight
        group, z, weight, _ = torch.broadcast_tensors(group.long(), z.double(), weight.double(), y[..., 0])
        batch, width = group.shape[:-1], y.shape[-1] + 1
        values = torch.cat([-z[..., None], y.double().expand(*batch, -1, -1)], -1).reshape(-1, width)
        slots = group + groups * torch.arange(batch.numel(), device=group.device).view(*batch, 1)
        slots, weight = slots.flatten(), weight.flatten()
        sums = values.new_zeros(batch.numel() * groups, width, width)
        sizes = added_at(weight.new_zeros(len(sums)), slots, weight)
        step = max(_block_rows(values), len(sums))  # each block copies the sums, so none is smaller than they are
        for slot, block, mass in zip(slots.split(step), values.split(step), weight.split(step), strict=True):
            sums = added_at(sums, slot, block[:, :, None] * block[:, None] * mass[:, None, None])
        return cls.from_sums(sums.view(*batch, groups, width, width), sizes.view(*batch, groups))

    def sums(self) -> Tensor:
        """Return the matrices of the total loss, which add over rows."""
        return self.matrices * self.sizes[..., None, None]

    def __add__(self, other: "TermLosses") -> "TermLosses":
        if self.matrices.shape[-3:] != other.matrices.shape[-3:]:
            raise ValueError(
                "only losses of the same terms and predictors add, got matrices of shapes "
                f"{tuple(self.matrices.shape)} and {tuple(other.matrices.shape)}"
            )
        return TermLosses.from_sums(self.sums() + other.sums(), self.sizes + other.sizes)

    def check_values(self) -> None:
        """Raise a ValueError unless the matrices are finite, and the sizes are finite and not negative."""
        require_finite("losses.matrices", self.matrices, self.matrices.ndim - 3)
        valid = self.sizes.isfinite() & (self.sizes >= 0)
        require(valid, "losses.sizes", self.sizes, "finite and not negative", self.sizes.ndim - 1)

    def at(self, weights: Tensor) -> Tensor:
        """Return each term's mean loss at its own coefficients: (..., m, d) to (..., m)."""
        v = homogeneous(weights)
        return ((self.matrices @ v[..., None])[..., 0] * v).sum(-1)

    def at_each(self, points: Tensor) -> Tensor:
        """Return every term's mean loss at each of S vectors of coefficients, `points`: (..., S, d) to (..., S, m)."""
        v = homogeneous(points)
        return (v[..., None] * v[..., None, :]).flatten(-2) @ self.matrices.flatten(-2).mT

    def pooled(self, shares: Tensor | None = None) -> Tensor:
        """Return the (..., d + 1, d + 1) matrix of the mean loss of all terms together, weighted by their sizes.

        With (..., S, m) `shares`, return S such matrices, each of which counts that share of every term.
        """
        mass = self.sizes[..., None, :] if shares is None else shares * self.sizes[..., None, :]
        total = mass.sum(-1, keepdim=True)
        means = (mass @ self.matrices.flatten(-2) / total.where(total > 0, 1)).unflatten(-1, self.matrices.shape[-2:])
        return means[..., 0, :, :] if shares is None else means

    def least_squares(self) -> Tensor:
        """Return each term's own least-squares coefficients, (..., m, d)."""
        return least_squares(self.matrices)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a NumPy `.npz` archive with `version`, `matrices` and `sizes`, under exactly this name.

        Raises
        ------
        FileExistsError
            If a file of another kind has this name.
        """
        with replacing(path, LOSSES_FILE) as temporary, open(temporary, "wb") as file:
            matrices, sizes = self.matrices.numpy(force=True), self.sizes.numpy(force=True)
            np.savez(file, version=FORMAT_VERSION, matrices=matrices, sizes=sizes)

    @classmethod
    def load(cls, path: str | os.PathLike[str], device: torch.device | str = "cpu") -> "TermLosses":
        """Return the losses that `save` wrote.

        Raises
        ------
        ValueError
            If the file is damaged, or has a newer format.
        """
        with open(path, "rb") as file:
            try:
                archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
                if (version := int(archive["version"])) <= FORMAT_VERSION:
                    return cls(*(torch.from_numpy(archive[name]).to(device) for name in ("matrices", "sizes")))
            except (zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
                raise ValueError(f"{path} is damaged, or is not a file of loss matrices: {error}") from None
        raise ValueError(f"{path} has format version {version}, and this torch-clr reads {FORMAT_VERSION}: upgrade")


def gram(values: Tensor, weight: Tensor | None = None) -> Tensor:
    """Return the weighted sum of the rows' outer products: (..., N, w) and (..., N) to (..., w, w).

    Where the last batch dimension of `values` is 1, its rows serve all the weightings along that dimension at once.
    """
    if weight is None:
        return values.mT @ values
    width, weightings = values.shape[-1], weight.shape[-2] if weight.ndim > 1 else 1
    if weightings < width / 2 or (values.ndim > 2 and values.shape[-3] > 1):
        return (values.mT * weight[..., None, :]) @ values
    columns = (values[..., 0, :, :] if values.ndim > 2 else values).mT
    blocks = zip(*(each.split(_block_rows(values), -1) for each in (columns, weight)), strict=True)
    parts = (some @ outer_products(block).mT for block, some in blocks)
    return unpacked(sum(parts, next(parts)), width)


def quadratic_forms(values: Tensor, matrices: Tensor) -> Tensor:
    """Return `v A v'` for each row v: (..., N, w) values and symmetric (..., w, w) matrices to (..., N).

    As in `gram`, a last batch dimension of 1 in `values` shares the rows among all the matrices.
    """
    width, count = values.shape[-1], matrices.shape[-3] if matrices.ndim > 2 else 1
    if count < width / 2 or (values.ndim > 2 and values.shape[-3] > 1):
        return (values @ matrices * values).sum(-1)
    i, j = torch.triu_indices(width, width, device=values.device)
    triangles = matrices[..., i, j] * (1 + (i < j))
    blocks = (values[..., 0, :, :] if values.ndim > 2 else values).mT.split(_block_rows(values), -1)
    return torch.cat([triangles @ outer_products(block) for block in blocks], -1)


def _block_rows(values: Tensor) -> int:
    """Return how many rows of `values` (..., N, w) have their outer products formed at once."""
    return max(block_size(_PRODUCTS, values.device) // values.shape[-1] ** 2, 256)


def outer_products(columns: Tensor, weight: Tensor | None = None) -> Tensor:
    """Return the upper triangle of each row's weighted outer product: (..., w, N) to (..., w(w + 1)/2, N)."""
    columns = columns.contiguous()
    i, j = torch.triu_indices(*2 * [columns.shape[-2]], device=columns.device)
    weighted = columns if weight is None else columns * weight[..., None, :]
    return weighted.index_select(-2, i) * columns.index_select(-2, j)


def unpacked(triangles: Tensor, width: int) -> Tensor:
    """Return the symmetric matrices of the upper triangles from `outer_products`: (..., w(w + 1)/2) to (..., w, w)."""
    index = torch.arange(width, device=triangles.device)
    i, j = index.minimum(index[:, None]), index.maximum(index[:, None])
    place = (i * (2 * width - i - 1) // 2 + j).flatten()
    return triangles.gather(-1, place.expand(*triangles.shape[:-1], -1)).unflatten(-1, (width, width))


def homogeneous(coefficients: Tensor) -> Tensor:
    """Return the coefficients w with a 1 in front, `[1, w]`, which is the vector that a loss matrix multiplies."""
    return pad(coefficients, (1, 0), value=1.0)


def least_squares(matrices: Tensor) -> Tensor:
    """Return the w that minimises `[1, w] A [1, w]'`: (..., d + 1, d + 1) to (..., d)."""
    return PenalisedFit(matrices.double()).coefficients.to(matrices.dtype)


def solve(curvature: Tensor, pull: Tensor) -> Tensor:
    """Return the (..., d, r) solutions X of `curvature @ X = pull`, for (..., d, d) semidefinite matrices.

    A singular matrix raises no error: a tiny ridge keeps its solution finite.
    """
    return _Factors(curvature).solved(pull)


class PenalisedFit:
    """The ridge regressions of (..., d + 1, d + 1) loss matrices A, which minimise `[1, w] A [1, w]' + Σ λ_j w_j²`.

    The `penalties` λ are (..., d), or None for least squares. A column of zeros gets the coefficient 0 and takes no
    part in the other figures, which are worked out only on request. All of them are differentiable.
    """

    def __init__(self, matrices: Tensor, penalties: Tensor | None = None) -> None:
        self.matrices, self.penalties = matrices, penalties
        curvature, self._slope = matrices[..., 1:, 1:], matrices[..., 1:, 0]
        self._factors = _Factors(curvature if penalties is None else curvature + torch.diag_embed(penalties))
        self.coefficients = -self._factors.solved(self._slope.unsqueeze(-1)).squeeze(-1)

    def loss(self) -> Tensor:
        """Return the (...) loss that remains, without the penalty."""
        slope = self._slope if self.penalties is None else self._slope - self.penalties * self.coefficients
        return self.matrices[..., 0, 0] + (self.coefficients * slope).sum(-1)

    def inverse(self) -> Tensor:
        """Return the (..., d, d) inverse of the predictors' second moments plus the penalties."""
        factors = self._factors
        return factors.divided(torch.diag_embed(factors.scale.squeeze(-1) * factors.is_used)) * factors.scale


class _Factors:
    """The LU factors of (..., d, d) semidefinite matrices, with their columns scaled to a unit diagonal.

    A ridge of 1e-11 on those columns keeps singular problems finite, close to the shortest solution. One step of
    refinement removes its bias from the others, unless the dtype rounds that bias away.
    """

    def __init__(self, curvature: Tensor) -> None:
        diagonal = curvature.detach().diagonal(dim1=-2, dim2=-1)
        self.is_used = diagonal > 0
        self.scale = diagonal.where(self.is_used, 1).rsqrt().unsqueeze(-1)
        scaled = curvature * (self.scale * self.scale.mT)
        scaled.diagonal(dim1=-2, dim2=-1).add_(RIDGE)
        # The matrices are symmetric, and their transposes have the layout that LAPACK takes.
        self._lu, self._order, _ = torch.linalg.lu_factor_ex(scaled.mT)

    def divided(self, scaled_pull: Tensor) -> Tensor:
        """Return the solutions for the scaled matrices with their ridge, for right-hand sides already scaled."""
        return torch.linalg.lu_solve(self._lu, self._order, scaled_pull)

    def solved(self, pull: Tensor) -> Tensor:
        """Return the (..., d, r) solutions for the original matrices and the right-hand sides `pull`."""
        first = self.divided(pull * self.scale)
        return (first.add(self.divided(first), alpha=RIDGE) if first.dtype == torch.float64 else first) * self.scale


def whitening(curvature: Tensor, floor: float) -> Tensor:
    """Return an upper triangular W for which `W' C W` is about the identity, for (..., d, d) semidefinite C.

    C is `curvature`. Its diagonal is first raised by the share `floor` of itself, so that W is finite for a singular C.
    """
    diagonal = curvature.diagonal(dim1=-2, dim2=-1)[..., None]
    scale = diagonal.where(diagonal > 0, 1).rsqrt()
    eye = torch.eye(scale.shape[-2], dtype=scale.dtype, device=scale.device)
    factor = torch.linalg.cholesky_ex(curvature * scale * scale.mT + floor * eye).L
    return scale * torch.linalg.solve_triangular(factor.mT, eye, upper=True)


def factored(matrices: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that solves linear systems with these matrices, which are factored once.

    It replaces `torch.linalg.solve`, whose forward mode has a wrong derivative.
    """
    return partial(torch.linalg.lu_solve, *torch.linalg.lu_factor_ex(matrices)[:2])
