"""Work through the rows in blocks, so that no rows × terms matrix exists for all of them at once."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_clr.support.transforming import transformed

BLOCK_ELEMENTS = 2**20
_LEAST_ROWS = 256
_ACCELERATOR_FACTOR = 16


def block_size(on_cpu: int, device: torch.device) -> int:
    """Return the size of a block of work: `on_cpu`, which suits a CPU's cache, or more on other devices.

    Those pay for each block that they launch.
    """
    return on_cpu if device.type == "cpu" else _ACCELERATOR_FACTOR * on_cpu


def added_at(total: Tensor, index: Tensor, values: Tensor) -> Tensor:
    """Return `total.index_add(0, index, values)` in a fixed order of summation, which on CUDA needs `index_put`."""
    return total.index_add(0, index, values) if total.is_cpu else total.index_put((index,), values, accumulate=True)


def summed_by(label: Tensor, values: Tensor, count: int) -> Tensor:
    """Return the (..., count) sums of (..., N) `values` by their `label`: `scatter_add`, in a fixed order."""
    label, values = torch.broadcast_tensors(label, values)
    batch = label.shape[:-1]
    if values.is_cpu:
        return values.new_zeros(*batch, count).scatter_add(-1, label, values)
    places = label + count * torch.arange(batch.numel(), device=label.device).view(*batch, 1)
    return added_at(values.new_zeros(batch.numel() * count), places.flatten(), values.flatten()).view(*batch, count)


def map_blocks(work: Callable[..., Tensor], width: int, *tensors: Tensor) -> Iterator[Tensor]:
    """Yield `work` on each block of the `tensors`, whose last dimension is the rows.

    `width` is the number of elements that `work` holds for each row. With several blocks, the backward pass
    computes each again instead of keeping them all, except under `torch.func`, which has no checkpoints.
    """
    size = max(block_size(BLOCK_ELEMENTS, tensors[0].device) // max(width, 1), _LEAST_ROWS)
    taped = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors) and not transformed(*tensors)
    for blocks in zip(*(tensor.split(size, -1) for tensor in tensors), strict=True):
        if taped and tensors[0].shape[-1] > size:
            yield checkpoint(work, *blocks, use_reentrant=False, preserve_rng_state=False)
        else:
            yield work(*blocks)


def sum_blocks(work: Callable[..., Tensor], width: int, *tensors: Tensor) -> Tensor:
    """Return the sum of `work` over blocks of the rows. The arguments are those of `map_blocks`."""
    parts = map_blocks(work, width, *tensors)
    return sum(parts, next(parts))
