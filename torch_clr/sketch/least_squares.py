"""Least squares by sketching: approximately from the sketch alone, or exactly with the sketch as a preconditioner."""

import warnings
from typing import Any, Literal

import torch
from torch import Tensor

from torch_clr.sketch.hadamard import floating
from torch_clr.sketch.transforms import SRHT, draw_seed
from torch_clr.support.checks import batch_shape, require_count, require_finite, require_positive
from torch_clr.support.notices import FitWarning

# One round cannot gain more than about half the digits on an ill-conditioned matrix, so two are run.
_ROUNDS = 2
_TOLERANCE = 1e-8
_SPARE_STEPS = 100
_SUM_BLOCK = 64
# A sketch has lost rank if it takes for null a direction in which A is this many times the cut-off.
_LOST_RANK = 8


class PreconditionedSolve(torch.autograd.Function):
    """Solves the least-squares problem x = A⁺b iteratively from `start`, with an implicit gradient.

    `scaled` is the preconditioner, a matrix P for which AP is well conditioned. The columns of `basis` span A's rows.
    """

    @staticmethod
    def forward(ctx: Any, A: Tensor, b: Tensor, scaled: Tensor, basis: Tensor, start: Tensor) -> Tensor:
        x = start
        for _ in range(_ROUNDS):
            x = x + _solve_normal(A, scaled, _transposed_product(A, b - A @ x))
        ctx.save_for_backward(A, b, scaled, basis, x)
        return x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, None, None, None]:
        A, b, scaled, basis, x = ctx.saved_tensors
        adjoint = _solve_normal(A, scaled, grad)
        adjoint = adjoint + _solve_normal(A, scaled, grad - A.mT @ (A @ adjoint))
        grad_b, grad_A = A @ adjoint, None
        if ctx.needs_input_grad[0]:
            grad_A = (b - A @ x) @ adjoint.mT - grad_b @ x.mT
            if basis.shape[-1] < A.shape[-1] or not basis.any(-2).all():
                # Short of full rank, a change of A also turns the subspace in which the shortest solution lies.
                grad_A = grad_A + A @ _solve_normal(A, scaled, x) @ (grad - basis @ (basis.mT @ grad)).mT
        return grad_A, grad_b, None, None, None


def _solve_normal(A: Tensor, P: Tensor, target: Tensor) -> Tensor:
    """Return (A'A)⁺ target, by conjugate gradients with the preconditioner `P`, whose iterates are those of LSQR.

    Each column of `target` stops by itself. If the steps run out first, a `FitWarning` says so.
    """
    residual = P.mT @ target
    scale = residual.abs().amax(-2, keepdim=True).clamp(min=torch.finfo(A.dtype).tiny)
    residual = direction = residual / scale
    y = torch.zeros_like(residual)
    size = _dot(residual, residual)
    goal = _TOLERANCE**2 * size
    for _ in range(_SPARE_STEPS + A.shape[-1]):
        running = size > goal
        if not running.any():
            break
        image = A @ (P @ direction)
        step = torch.where(running, size / _dot(image, image), 0)
        y = y + step * direction
        residual = residual - step * (P.mT @ (A.mT @ image))
        size, previous = _dot(residual, residual), size
        direction = residual + torch.where(running, size / previous, 0) * direction
    else:
        message = "least squares stopped short of full accuracy; raise sketch_rows or rcond"
        warnings.warn(message, FitWarning, stacklevel=2)
    return P @ (y * scale)


def _transposed_product(A: Tensor, residual: Tensor) -> Tensor:
    """Return A' residual, summed by blocks.

    The rounding error of one long sum would reach x multiplied by the square of the condition number.
    """
    block = max(_SUM_BLOCK, residual.shape[-1])
    whole = A.shape[-2] // block * block
    left, right = (part[..., :whole, :].unflatten(-2, (whole // block, block)) for part in (residual, A))
    return (left.mT @ right).sum(-3).mT + A[..., whole:, :].mT @ residual[..., whole:, :]


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-2, keepdim=True)


def lstsq(
    A: Tensor,
    b: Tensor,
    method: Literal["precondition", "solve"] = "precondition",
    seed: int = 0,
    *,
    sketch_rows: int | None = None,
    rcond: float | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Minimise ‖Ax - b‖. If A is short of full rank, return the shortest minimiser.

    Parameters
    ----------
    A : (..., n, d)
    b : (..., n) or (..., n, k)
    method : {"precondition", "solve"}
        "precondition" iterates to full accuracy. "solve" returns the solution of the sketched problem, whose squared
        residual is about 1 + d / (m - d - 1) times the optimum.
    seed : int
        Fixes the sketch. A problem's solution does not depend on the others in its batch.
    sketch_rows : int, optional
        m, by default 16 (d + 16). A sketch that loses rank is drawn again at twice the size. If m >= n, none is used.
    rcond : float, optional
        Singular values below this share of the largest count as zero. By default 1e-13, or 2e-6 in float32.
    generator : torch.Generator, optional
        Draws a fresh sketch at each call, in place of `seed`.

    Returns
    -------
    (..., d) or (..., d, k)
        Differentiable once in `A` and `b`.

    Raises
    ------
    ValueError
        If the method is unknown, the shapes don't match, the inputs are complex, or a setting is outside its range.

    Examples
    --------
    >>> lstsq(torch.tensor([[1.0, 0.0], [0.0, 2.0], [1.0, 2.0]]), torch.tensor([1.0, 4.0, 5.0]))
    tensor([1., 2.])
    """
    if method not in ("precondition", "solve"):
        raise ValueError(f"method must be 'precondition' or 'solve', got {method!r}")
    require_count("seed", seed, least=0)
    A, b = floating("A", A), floating("b", b)
    is_vector = _is_vector(A, b)
    dtype = torch.promote_types(A.dtype, b.dtype)
    if dtype.is_complex:
        raise ValueError(f"A and b must be real, got {A.dtype} and {b.dtype}")
    d = A.shape[-1]
    sketch_rows = 16 * (d + 16) if sketch_rows is None else sketch_rows
    require_count("sketch_rows", sketch_rows, least=d)
    A, b = (part.to(torch.promote_types(part.dtype, torch.float32)) for part in (A, b))
    rcond = max(1e-13, 16 * torch.finfo(A.dtype).eps) if rcond is None else rcond
    require_positive("rcond", rcond)
    seed = seed if generator is None else draw_seed(generator)
    x = _solve(A, b[..., None] if is_vector else b, method, sketch_rows, rcond, seed).to(dtype)
    return x[..., 0] if is_vector else x


def _is_vector(A: Tensor, b: Tensor) -> bool:
    """Check the shapes, and tell whether `b` is (..., n) rather than (..., n, k)."""
    if A.ndim < 2 or 0 in A.shape[-2:]:
        raise ValueError(f"A must have the shape (..., n, d) with n, d >= 1, got {tuple(A.shape)}")
    n = A.shape[-2]
    as_vector, as_matrix = b.shape[-1:] == (n,), b.shape[-2:-1] == (n,)
    if not (as_vector or as_matrix):
        raise ValueError(f"b must have the shape (..., {n}) or (..., {n}, k) to go with A, got {tuple(b.shape)}")
    is_vector = as_vector and (b.ndim < A.ndim or not as_matrix)
    batch_shape(A=A.shape[:-2], b=b.shape[: -1 if is_vector else -2])
    return is_vector


def _solve(A: Tensor, b: Tensor, method: str, m: int, rcond: float, seed: int) -> Tensor:
    """Return the (..., d, k) solution of `lstsq` from a sketch of `m` rows, or of more if that sketch loses rank."""
    n = A.shape[-2]
    with torch.set_grad_enabled(torch.is_grad_enabled() and method == "solve"):
        sketch = SRHT(n, m, seed) if m < n else torch.nn.Identity()
        small_A, small_b = sketch(A).double(), sketch(b).double()
    _require_finite("A", A, small_A)
    _require_finite("b", b, small_b)

    with torch.no_grad():
        U, sigma, Vh = torch.linalg.svd(small_A, full_matrices=False)
        cutoff = rcond * sigma[..., None, :1]
        kept = sigma[..., None, :] > cutoff
        basis = Vh.mT * kept
        scaled = torch.where(kept, basis / sigma[..., None, :], 0)
        start = scaled @ (U.mT @ small_b)
    problem = (small_A, small_b) if method == "solve" else (A.double(), b.double())
    x = PreconditionedSolve.apply(*problem, scaled, basis, start)
    if not x.isfinite().all():
        raise ValueError("products of A and b overflow in float64; scale them nearer to 1")

    if m < n and not kept.all():
        dropped = (Vh.mT - basis)[..., int(kept.sum(-1).min()) :]
        reach = torch.linalg.vector_norm(A.detach().double() @ dropped, dim=-2, keepdim=True)
        lost = (reach > _LOST_RANK * cutoff).any(-1, keepdim=True)
        if lost.any():
            return torch.where(lost, _solve(A, b, method, 2 * m, rcond, seed + 1), x)
    return x


def _require_finite(name: str, whole: Tensor, sketched: Tensor) -> None:
    """Raise a ValueError if the matrix `whole` is not finite, or if its sketch, `sketched`, has overflowed.

    Every row reaches every row of the sketch, so the large matrix is searched only if the small one is at fault.
    """
    if not sketched.isfinite().all():
        require_finite(name, whole.squeeze(-1) if name == "b" else whole, whole.ndim - 2)
        raise ValueError(f"{name} is too large to sketch in {whole.dtype}; scale it down")
