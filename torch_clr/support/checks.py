"""Checks of arguments. Each error names the argument and the value."""

import math
from numbers import Integral, Real

import torch
from torch import Tensor

from torch_clr.support.transforming import transformed, untracked

LARGEST_VALUE = 1e50  # so that no product of a few values overflows float64
_MOST_GIGABYTES = 4.0


def require(valid: Tensor, name: str, values: Tensor, must_be: str, batch_dims: int = 0) -> None:
    """Raise a ValueError that `name` `must_be` something, if any entry of the mask `valid` is false.

    The message gives the first such entry of `values` and its index, whose first `batch_dims` numbers are a batch item.
    """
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


def require_between(name: str, values: Tensor, low: float, high: float, batch_dims: int) -> None:
    """Raise a ValueError for the first of the `values` that is NaN, or is outside [low, high]."""
    if values.dtype == torch.bool or not values.numel():
        return
    if not transformed(values):
        # One pass, with no copy, settles the usual case. A NaN makes both extremes NaN.
        least, most = torch.stack(values.detach().aminmax()).tolist()
        if low <= least <= most <= high:
            return
    wide = values.detach().double()
    require((wide >= low) & (wide <= high), name, values, f"finite and in [{low:g}, {high:g}]", batch_dims)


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
    """Raise a ValueError unless `value` is a number, or a tensor of numbers, in (0, 1]."""
    if isinstance(value, Tensor):
        require((value > 0) & (value <= 1), name, value, "in (0, 1]", value.ndim)
    elif not isinstance(value, Real) or not 0 < float(value) <= 1:
        raise ValueError(f"{name} must be in (0, 1], got {value!r}")


def batch_shape(**shapes: tuple[int, ...]) -> torch.Size:
    """Return the shape to which the `shapes` broadcast, or raise a ValueError that names them."""
    try:
        return torch.broadcast_tensors(*(torch.empty(shape, device="meta") for shape in shapes.values()))[0].shape
    except RuntimeError:
        found = ", ".join(f"{name} has {tuple(shape)}" for name, shape in shapes.items())
        raise ValueError(f"batch dimensions do not broadcast: {found}") from None


def batch_of_rows(tables: dict[str, Tensor], vectors: dict[str, Tensor | None]) -> torch.Size:
    """Check the shapes of the `tables` x and y and of (..., N) `vectors` on the same rows. Return the batch's shape.

    The keys are the arguments' names, and a vector that is None was not given. No values are read.
    """
    first, leading = next(iter(tables)), {}
    for name, tensor in (tables | {name: each for name, each in vectors.items() if each is not None}).items():
        require_tensor(name, tensor)
        shape, axes = tuple(tensor.shape), {"x": "N, n", "y": "N, d"}[name] if name in tables else "N"
        axis = len(shape) - len(axes.split())
        if axis < 0 or 0 in shape[:axis] + shape[axis + 1 :]:
            raise ValueError(f"{name} must have shape (..., {axes}), got {shape}")
        if shape[axis] != (rows := tables[first].shape[-2]):
            raise ValueError(f"{name} must have shape (..., {axes}) with N = {rows} as in {first}, got {shape}")
        if tensor.is_complex():
            raise ValueError(f"{name} must be real, got dtype {tensor.dtype}")
        if tensor.device != tables[first].device:
            raise ValueError(f"{name} must be on the device of {first}, {tables[first].device}, got {tensor.device}")
        leading[name] = shape[:axis]
    return batch_shape(**leading)


def check_grouped_rows(group: Tensor, y: Tensor, z: Tensor, weight: Tensor | None, groups: int | None) -> int:
    """Check the shapes and values of rows with the integer labels `group`, and return the number of groups.

    That number is `groups`, or for None the largest label plus 1. A ValueError is raised for invalid input, and also
    if the groups' loss matrices would not fit in memory.
    """
    batch = batch_of_rows({"y": y}, {"group": group, "z": z, "sample_weight": weight})
    require_count("the number of rows", y.shape[-2])
    if group.is_floating_point():
        raise ValueError(f"group must hold integer labels, got dtype {group.dtype}")
    labels = group.long()
    if groups is None:
        groups = max(int(labels.max()) + 1, 1)
    require_count("groups", groups)
    require((labels >= 0) & (labels < groups), "group", labels, f"from 0 to {groups - 1}", group.ndim - 1)
    if (gigabytes := 8e-9 * batch.numel() * groups * (y.shape[-1] + 1) ** 2) > _MOST_GIGABYTES:
        raise ValueError(
            f"the loss matrices of groups 0 to {groups - 1:,} with d={y.shape[-1]} need {gigabytes:.3g} GB for "
            f"{batch.numel():,} problem(s), past the limit of {_MOST_GIGABYTES:g}: number the groups without gaps, "
            "as group.unique(return_inverse=True)[1] does, or split the batch"
        )
    require_between("y", y, -LARGEST_VALUE, LARGEST_VALUE, y.ndim - 2)
    require_between("z", z, -LARGEST_VALUE, LARGEST_VALUE, z.ndim - 1)
    if weight is not None:
        require_between("sample_weight", weight, 0, LARGEST_VALUE, weight.ndim - 1)
    return groups
