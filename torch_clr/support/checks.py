"""Argument checks. Each error names the argument and the value."""

import math
from numbers import Integral, Real

import torch
from torch import Tensor

from torch_clr.support.transforming import transformed, untracked


def require(valid: Tensor, name: str, values: Tensor, must_be: str, batch_dims: int = 0) -> None:
    """Raise for the first entry of `values` that is not `valid`, with its place and its batch item."""
    ndim = valid.ndim

    def check(valid: Tensor, values: Tensor) -> tuple[Tensor, ...]:
        if bool(valid.all()):
            return ()
        index, items = tuple((~valid).nonzero()[0].tolist()), batch_dims + valid.ndim - ndim
        place = f"{name}[{', '.join(map(str, index))}]" if index else name
        item = f" (batch item {', '.join(map(str, index[:items]))})" if items else ""
        raise ValueError(f"{name} must be {must_be}, but {place} is {values[index].item()}{item}")

    if transformed(valid):
        untracked(check, valid, values)
    else:
        check(valid, values)


def require_finite(name: str, values: Tensor, batch_dims: int = 0) -> None:
    require(values.isfinite(), name, values, "finite", batch_dims)


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} must be a torch.Tensor, got {type(value).__name__}")


def require_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")


def require_seed(name: str, value: object) -> None:
    require_count(name, value, least=0)
    if isinstance(value, Integral) and int(value) >= 2**63:
        raise ValueError(f"{name} must be below 2**63, got {value!r}")


def require_positive(name: str, value: object) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive, finite number, got {value!r}")


def require_share(name: str, value: object) -> None:
    """Require a number, or a tensor of numbers, in (0, 1]."""
    if isinstance(value, Tensor):
        require((value > 0) & (value <= 1), name, value, "in (0, 1]", value.ndim)
    elif not isinstance(value, Real) or not 0 < float(value) <= 1:
        raise ValueError(f"{name} must be in (0, 1], got {value!r}")


def batch_shape(**shapes: tuple[int, ...]) -> torch.Size:
    """Broadcast the leading dimensions of the named arguments."""
    try:
        return torch.broadcast_tensors(*(torch.empty(shape, device="meta") for shape in shapes.values()))[0].shape
    except RuntimeError:
        found = ", ".join(f"{name} has {tuple(shape)}" for name, shape in shapes.items())
        raise ValueError(f"batch dimensions do not broadcast: {found}") from None
