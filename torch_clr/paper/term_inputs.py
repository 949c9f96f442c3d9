"""Check the arguments of a stage that works on loss matrices, and give them one batch dimension."""

from functools import partial
from numbers import Real

import torch
from torch import Tensor

from torch_clr.losses import TermLosses
from torch_clr.solvers.problem import eigh
from torch_clr.support.checks import batch_shape, require, require_finite
from torch_clr.support.notices import warn_if_outermost
from torch_clr.support.tensors import Record, map_tensors
from torch_clr.support.transforming import untracked

# The trailing dimensions of the arguments that have any. Those before them are batch dimensions.
_TRAILING = {"outlier_weights": "m", "center": "d", "weights": "md", "warm_start": "md", "starts": "Sd", "valid": "S"}
_OPTIONAL = ("outlier_weights", "center", "warm_start", "valid")


class TermInputs:
    """A stage's `losses` and named arguments, whose leading dimensions broadcast to the shape `batch`.

    The constructor checks them, and raises a ValueError that names any invalid one. Nothing is expanded until it is
    read, so a stage can first refuse a `size`, the counts of problems, terms and predictors, that is too large.
    """

    def __init__(self, losses: TermLosses, **arguments: Tensor | float | None) -> None:
        if not isinstance(losses, TermLosses):
            raise ValueError(f"losses must be a TermLosses, got {type(losses).__name__}")
        matrices, terms, dim = losses.matrices, losses.matrices.shape[-3], losses.matrices.shape[-1] - 1
        if not terms or dim < 1:
            raise ValueError(f"losses must have a term and a predictor, got matrices of shape {tuple(matrices.shape)}")
        if not matrices.is_floating_point():
            raise ValueError(f"losses.matrices must be floating point, got {matrices.dtype}")
        losses.check_values()
        self._losses, self._tensors = losses, {}
        shapes = {"losses.matrices": matrices.shape[:-3], "losses.sizes": losses.sizes.shape[:-1]}
        for name, value in arguments.items():
            if value is not None or name not in _OPTIONAL:
                trailing = [{"m": terms, "d": dim}.get(axis, axis) for axis in _TRAILING.get(name, "")]
                self._tensors[name] = tensor = _checked(name, value, trailing, matrices.device)
                shapes[name] = tensor.shape[: tensor.ndim - len(trailing)]
        self.batch = batch_shape(**shapes)
        self.size = self.batch.numel(), terms, dim

    def losses(self, convex: bool = False) -> TermLosses:
        """Return the losses in float64, with one batch dimension.

        With `convex`, the matrices are made symmetric and positive semidefinite. More negative curvature than rounding
        explains raises a ValueError.
        """
        matrices = self._losses.matrices.double()
        if convex:
            matrices = (matrices + matrices.mT) / 2
            matrices = sum(untracked(partial(_convex_repair, self._losses.matrices.dtype), matrices), matrices)
        return TermLosses(self._flat(matrices, 3), self._flat(self._losses.sizes.double(), 1))

    def __getitem__(self, name: str) -> Tensor:
        """Return the argument of this name, in float64 and with one batch dimension."""
        return self._flat(self._tensors[name], len(_TRAILING.get(name, "")))

    def get(self, name: str) -> Tensor | None:
        return self[name] if name in self._tensors else None

    def output(self, result: Record) -> Record:
        """Return `result` with its one batch dimension unfolded to `batch`, and its floats in the losses' dtype."""

        def restored(values: Tensor) -> Tensor:
            dtype = self._losses.matrices.dtype if values.is_floating_point() else None
            return values.reshape(self.batch + values.shape[1:]).to(dtype)

        return map_tensors(restored, result)

    def warn_of(self, failed: Tensor, trouble: str, advice: str) -> None:
        """Warn if any problem is in the flat mask `failed`, and name the first. This works under `torch.func`."""

        def warn(failed: Tensor) -> tuple[Tensor, ...]:
            if places := failed.reshape(failed.shape[:-1] + self.batch).nonzero().tolist():
                first = ", ".join(map(str, places[0]))
                items = f" in {len(places)} of {failed.numel()} problems (first: batch item {first})" if first else ""
                warn_if_outermost(f"{trouble}{items}: {advice}")
            return ()

        untracked(warn, failed)

    def _flat(self, tensor: Tensor, trailing: int) -> Tensor:
        shape = tensor.shape[tensor.ndim - trailing :]
        return tensor.expand(self.batch + shape).reshape(self.batch.numel(), *shape)


def _checked(name: str, value: object, trailing: list[int | str], device: torch.device) -> Tensor:
    """Return the argument called `name` as a float64 tensor, or raise a ValueError if its shape or a value is invalid.

    `trailing` lists the sizes of its last dimensions, where a letter stands for any size. `name` decides which values
    are valid. A tensor with dimensions must already be on `device`.
    """
    if not trailing and isinstance(value, Real):
        value = torch.full((), float(value), dtype=torch.float64, device=device)
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} must be a {'' if trailing else 'number or a '}tensor, got {type(value).__name__}")
    batch_dims = value.ndim - len(trailing)
    pairs = zip(value.shape[batch_dims:], trailing, strict=True)
    if batch_dims < 0 or any(size != wanted for size, wanted in pairs if isinstance(wanted, int)):
        raise ValueError(f"{name} must have shape (..., {', '.join(map(str, trailing))}), got {tuple(value.shape)}")
    if value.ndim and value.device != device:
        raise ValueError(f"{name} must be on the device of the losses, {device}, but is on {value.device}")
    value = value.to(device, torch.float64)
    if name == "trace_bound":
        require(value > 0, name, value, "positive", batch_dims)
    elif name in ("trace_penalty", "good_mass"):
        require(value.isfinite() & (value > 0), name, value, "positive and finite", batch_dims)
    elif name == "outlier_weights":
        require(value.isfinite() & (value >= 0), name, value, "finite and at least 0", batch_dims)
    elif name != "starts":  # those that are not `valid` may hold anything
        require_finite(name, value, batch_dims)
    return value


def _convex_repair(dtype: torch.dtype, matrices: Tensor) -> tuple[Tensor, ...]:
    """Return a tuple of one tensor which, added to the loss `matrices`, removes their slightly negative eigenvalues.

    The tuple is empty if there are none. An eigenvalue that is more negative than rounding in `dtype` explains raises a
    ValueError.
    """
    H = matrices[..., 1:, 1:]
    scale = H.diagonal(0, -2, -1).abs().amax(-1)
    eye = torch.eye(H.shape[-1], dtype=H.dtype, device=H.device)
    bent = torch.linalg.cholesky_ex(H + (1e-15 * scale)[..., None, None] * eye)[1].bool() & H.flatten(-2).any(-1)
    if not bent.any():
        return ()
    values, vectors = eigh(H[bent])
    lowest = torch.zeros_like(scale).masked_scatter(bent, values[:, 0])
    allowed = max(torch.finfo(dtype).eps ** 0.5, 1e-4) * scale.amax(-1, keepdim=True)
    if (concave := lowest < -allowed).any():
        index = concave.nonzero()[0].tolist()
        item = f" (batch item {', '.join(map(str, index[:-1]))})" if index[:-1] else ""
        raise ValueError(
            f"losses.matrices must be positive semidefinite, but losses.matrices{index} "
            f"has an eigenvalue of {float(lowest[tuple(index)]):.3g} or less{item}"
        )
    repair = torch.zeros_like(matrices)
    repair[..., 1:, 1:][bent] = vectors * (-values).clamp(min=0)[:, None] @ vectors.mT
    return (repair,)
