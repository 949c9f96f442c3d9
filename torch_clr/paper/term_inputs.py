"""Check and flatten the arguments that the SDP, Algorithm 1 and Algorithm 2 share."""

from dataclasses import dataclass
from functools import partial
from numbers import Real

import torch
from torch import Tensor

from torch_clr.losses import TermLosses
from torch_clr.solvers.problem import eigh
from torch_clr.support.checks import batch_shape, require, require_finite
from torch_clr.support.transforming import untracked

Argument = Tensor | float | None

# The trailing dimensions of each argument. Those before them are batch dimensions.
_TRAILING = {
    "trace_penalty": "",
    "trace_bound": "",
    "good_mass": "",
    "outlier_weights": "m",
    "center": "d",
    "weights": "md",
    "warm_start": "md",
}


@dataclass(frozen=True, eq=False)
class TermInputs:
    """Checked arguments in float64, and the batch shape and dtype that the outputs should have."""

    tensors: dict[str, Tensor]
    batch: torch.Size
    dtype: torch.dtype

    @property
    def size(self) -> tuple[int, int, int]:
        """The numbers of problems, of terms and of predictors."""
        terms, order = self.tensors["matrices"].shape[-3:-1]
        return self.batch.numel(), terms, order - 1

    def losses(self) -> TermLosses:
        """Return the losses with one batch dimension, made symmetric and convex to float64's precision."""
        matrices, sizes = self.tensors["matrices"], self.tensors["sizes"]
        matrices = (matrices + matrices.mT) / 2
        matrices = sum(untracked(partial(_convex_repair, self.dtype), matrices), matrices)
        return TermLosses(self._flat(matrices, 3), self._flat(sizes, 1))

    def __getitem__(self, name: str) -> Tensor:
        """Return the argument of this name, with one batch dimension."""
        return self._flat(self.tensors[name], len(_TRAILING[name]))

    def get(self, name: str) -> Tensor | None:
        return self[name] if name in self.tensors else None

    def output(self, tensor: Tensor) -> Tensor:
        """Return a flat result in the caller's batch shape and, if it is floating point, in the caller's dtype."""
        tensor = tensor.reshape(self.batch + tensor.shape[1:])
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

    def name_items(self, chosen: Tensor) -> str:
        """Return words for a warning, which count the problems in the flat mask `chosen` and name the first."""
        if not (batch := chosen.shape[:-1] + self.batch):
            return ""
        first = ", ".join(map(str, chosen.reshape(batch).nonzero()[0].tolist()))
        return f" in {int(chosen.sum())} of {chosen.numel()} problems (first: batch item {first})"

    def failures(self, converged: Tensor) -> str | None:
        """Return `name_items` of the problems that did not converge, or None if all did.

        It works under `torch.func`.
        """
        words = []

        def read(converged: Tensor) -> tuple[Tensor, ...]:
            words.append(None if converged.all() else self.name_items(~converged))
            return ()

        untracked(read, converged)
        return words[0]

    def _flat(self, tensor: Tensor, trailing: int) -> Tensor:
        shape = tensor.shape[tensor.ndim - trailing :]
        return tensor.expand(self.batch + shape).reshape(self.batch.numel(), *shape)


def read_inputs(losses: TermLosses, required: dict[str, Argument], **optional: Argument) -> TermInputs:
    """Check `losses` and the named arguments, whose leading dimensions must broadcast. Nothing is expanded yet."""
    _check_losses(losses)
    matrices, sizes = losses.matrices, losses.sizes
    tensors = {"matrices": matrices.double(), "sizes": sizes.double()}
    shapes = {"losses.matrices": matrices.shape[:-3], "losses.sizes": sizes.shape[:-1]}
    extents = {"m": matrices.shape[-3], "d": matrices.shape[-1] - 1}
    for name, value in (required | {name: value for name, value in optional.items() if value is not None}).items():
        trailing = tuple(extents[axis] for axis in _TRAILING[name])
        tensors[name] = tensor = _as_tensor(name, value, trailing, matrices.device)
        shapes[name] = tensor.shape[: tensor.ndim - len(trailing)]
        _check_values(name, tensor, len(shapes[name]))
    return TermInputs(tensors, batch_shape(**shapes), matrices.dtype)


def _check_losses(losses: TermLosses) -> None:
    if not isinstance(losses, TermLosses):
        raise ValueError(f"losses must be a TermLosses, got {type(losses).__name__}")
    matrices = losses.matrices
    if matrices.shape[-1] < 2 or matrices.shape[-3] < 1:
        raise ValueError(f"losses must have a term and a predictor, got matrices of shape {tuple(matrices.shape)}")
    if not matrices.is_floating_point():
        raise ValueError(f"losses.matrices must be floating point, got {matrices.dtype}")
    losses.check_values()


def _as_tensor(name: str, value: object, trailing: tuple[int, ...], device: torch.device) -> Tensor:
    if not trailing and isinstance(value, Real):
        return torch.full((), float(value), dtype=torch.float64, device=device)
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} must be a {'' if trailing else 'number or a '}tensor, got {type(value).__name__}")
    if value.shape[value.ndim - len(trailing) :] != trailing:
        raise ValueError(f"{name} must have shape (..., {', '.join(map(str, trailing))}), got {tuple(value.shape)}")
    if value.ndim and value.device != device:
        raise ValueError(f"{name} must be on the device of the losses, {device}, but is on {value.device}")
    return value.to(device, torch.float64)


def _check_values(name: str, values: Tensor, batch_dims: int) -> None:
    if name == "trace_bound":
        require(values > 0, name, values, "positive", batch_dims)
    elif name in ("trace_penalty", "good_mass"):
        require(values.isfinite() & (values > 0), name, values, "positive and finite", batch_dims)
    elif name == "outlier_weights":
        require(values.isfinite() & (values >= 0), name, values, "finite and at least 0", batch_dims)
    else:
        require_finite(name, values, batch_dims)


def _convex_repair(dtype: torch.dtype, matrices: Tensor) -> tuple[Tensor, ...]:
    """Return the matrices to add to remove negative curvature that rounding left, or () if there is none.

    More negative curvature than rounding in `dtype` explains raises a ValueError.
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
