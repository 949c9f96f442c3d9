"""Tables of Python numbers as tensors, for use inside loops."""

from collections.abc import Sequence

import torch
from torch import Tensor


def constant(values: Sequence[object], like: Tensor) -> Tensor:
    """`like.new_tensor(values)`, except that the copy to a GPU does not wait for the work that is queued there."""
    return torch.tensor(values, dtype=like.dtype, device="cpu").to(like.device, non_blocking=True)
