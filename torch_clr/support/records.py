"""Apply one tensor operation to every tensor of a result."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

Record = TypeVar("Record")


def map_tensors(change: Callable[..., Tensor], record: Record, *others: Record) -> Record:
    """Rebuild nested dataclasses and tuples, with `change` of the matching tensors of `record` and `others`.

    A dataclass whose `shared_by_batch` is true has no batch dimensions, and is left as it is.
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
    """Return `record` with every tensor gathered at the (..., J) `index`, along the dimension after the batch."""

    def gather(values: Tensor) -> Tensor:
        return values.take_along_dim(along(index, values), index.ndim - 1)

    return map_tensors(gather, record)


def along(leading: Tensor, values: Tensor) -> Tensor:
    """Return `leading` with trailing dimensions of size 1, so that it lines up with the first ones of `values`."""
    return leading.reshape(leading.shape + (1,) * (values.ndim - leading.ndim))
