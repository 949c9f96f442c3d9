"""Check rows that come with a group's label."""

from torch import Tensor

from torch_clr.support.checks import batch_shape, require, require_count, require_tensor

_LARGEST_VALUE = 1e50  # so that no product of a few values overflows float64
_MOST_GIGABYTES = 4.0


def check_grouped_rows(group: Tensor, y: Tensor, z: Tensor, weight: Tensor | None, groups: int | None) -> int:
    """Raise ValueError unless the shapes and values are right and the loss matrices fit. Returns the groups' count."""
    require_tensor("y", y)
    if y.ndim < 2 or not y.numel() or y.is_complex():
        raise ValueError(f"y must be real, of shape (..., N, d) and not empty, got {y.dtype} {tuple(y.shape)}")
    named = {"group": group, "z": z} | ({} if weight is None else {"sample_weight": weight})
    for name, tensor in named.items():
        require_tensor(name, tensor)
        if tensor.shape[-1:] != y.shape[-2:-1] or not tensor.numel() or tensor.is_complex():
            raise ValueError(
                f"{name} must be real, of shape (..., N) with N = {y.shape[-2]} as in y, "
                f"got {tensor.dtype} {tuple(tensor.shape)}"
            )
        if tensor.device != y.device:
            raise ValueError(f"{name} must be on the device of y, {y.device}, got {tensor.device}")
    batch = batch_shape(y=y.shape[:-2], **{name: tensor.shape[:-1] for name, tensor in named.items()})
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
    _require_between("y", y, -_LARGEST_VALUE, y.ndim - 2)
    _require_between("z", z, -_LARGEST_VALUE, z.ndim - 1)
    if weight is not None:
        _require_between("sample_weight", weight, 0, weight.ndim - 1)
    return groups


def _require_between(name: str, values: Tensor, low: float, batch_dims: int) -> None:
    wide = values.detach().double()
    within = (wide >= low) & (wide <= _LARGEST_VALUE)
    require(within, name, values, f"finite and in [{low:g}, {_LARGEST_VALUE:g}]", batch_dims)
