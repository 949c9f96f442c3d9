"""Operations on tensors that PyTorch lacks: work in blocks of rows, ordered sums, distinct sets, maps over records."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torch_clr.support.transforming import drawn, transformed

BLOCK_ELEMENTS = 2**20
GOLDEN_RATIO = (5**0.5 - 1) / 2  # the fractions of its multiples spread evenly over any regular pattern of rows
_LEAST_ROWS = 256
_ACCELERATOR_FACTOR = 16
Record = TypeVar("Record")


def block_size(on_cpu: int, device: torch.device) -> int:
    """Return the size of a block of work: `on_cpu`, which suits a CPU's cache, or a multiple on another `device`.

    A GPU pays a fixed cost for each block, so it does better with fewer.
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


def constant(values: Sequence[object], like: Tensor) -> Tensor:
    """Return `like.new_tensor(values)`, without making the copy to a GPU wait for the work that is queued there."""
    return torch.tensor(values, dtype=like.dtype, device="cpu").to(like.device, non_blocking=True)


def fingerprint_keys(count: int, device: torch.device) -> Tensor:
    """Return a fixed random whole number for each of `count` elements. The sum over a set identifies the set.

    Any such sum is exact in float64, so it doesn't depend on the order of summation.
    """
    bound = 2 ** (52 - count.bit_length())
    keys = drawn(lambda: torch.randint(1, bound, (count,), generator=torch.Generator().manual_seed(0), device="cpu"))
    return keys.to(device, torch.float64)


def first_occurrences(fingerprints: Tensor, among: Tensor) -> Tensor:
    """Return the mask `among`, with only the first of its true entries that have the same value in `fingerprints`.

    Entries are compared along the last dimension. Fingerprints must not be negative.
    """
    ordered, order = fingerprints.where(among, -1).sort(dim=-1, stable=True)
    new = ordered.diff(dim=-1, prepend=ordered[..., :1] - 1) != 0
    return new.scatter(-1, order, new) & among


def true_first(mask: Tensor) -> Tensor:
    """Return the indices of the true entries of `mask` along its last dimension, in order.

    The result is as long as the largest count of true entries. Shorter rows are padded with indices of false entries.
    """
    return (~mask).argsort(dim=-1, stable=True)[..., : int(mask.sum(-1).max())]


def map_tensors(change: Callable[..., Tensor], record: Record, *others: Record) -> Record:
    """Return a copy of `record`, a nest of dataclasses and tuples, in which `change` is applied to each tensor.

    `others` are records of the same structure, whose matching tensors are passed to `change` as further arguments.
    Other values are kept as they are, and so is a dataclass whose `shared_by_batch` is true.
    """
    value: Any = record
    if isinstance(value, Tensor):
        value = change(value, *others)
    elif isinstance(value, tuple):
        value = tuple(map_tensors(change, *parts) for parts in zip(value, *others, strict=True))
    elif dataclasses.is_dataclass(value) and not getattr(value, "shared_by_batch", False):
        fields = {
            field.name: map_tensors(change, *(getattr(one, field.name) for one in (record, *others)))
            for field in dataclasses.fields(value)
        }
        value = type(record)(**fields)
    return value


def take(record: Record, index: Tensor) -> Record:
    """Return `record`, a tensor or a nest of them, with each tensor gathered at the (..., J) `index`.

    The leading dimensions of `index` are the batch, and the gather is along the next dimension.
    """

    def gather(values: Tensor) -> Tensor:
        return values.take_along_dim(along(index, values), index.ndim - 1)

    return map_tensors(gather, record)


def places_in_batch(like: Tensor, index: Any, advice: str) -> Tensor:
    """Return the flat positions of the problems that `index` takes from a batch with the shape of `like`.

    If `like` is a scalar there is no batch, and an IndexError is raised, whose message ends with `advice`.
    """
    if not like.ndim:
        raise IndexError(f"this result holds one problem, not a batch: {advice}")
    return torch.arange(like.numel(), device=like.device).view(like.shape)[index]


def along(leading: Tensor, values: Tensor) -> Tensor:
    """Return `leading` with trailing dimensions of size 1, so that it lines up with the first ones of `values`."""
    return leading.reshape(leading.shape + (1,) * (values.ndim - leading.ndim))


def gathered(values: Tensor, places: Tensor, dim: int) -> Tensor:
    """Return the `values` at these `places` along `dim`, which is negative. The other dimensions broadcast."""
    pairs = zip_longest(reversed(values.shape), reversed(places.shape), fillvalue=1)
    shape = [other if own == 1 else own for own, other in pairs][::-1]
    shape[dim] = -1
    return values.expand(shape).gather(dim, places.expand(shape))


def quotient(part: Tensor, whole: Tensor) -> Tensor:
    """Return `part / whole`, or `part` itself where `whole` is 0.

    Adding a tiny number to `whole` instead would overflow the second derivatives.
    """
    return part / (whole + (whole == 0))


def floating(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of the outputs for inputs of this `dtype`: itself if it is floating, and otherwise float64."""
    return dtype if dtype.is_floating_point else torch.float64
