"""Tables of Python numbers as tensors, for use inside loops."""

from collections.abc import Sequence

import torch
from torch import Tensor


def constant(values: Sequence[object], like: Tensor) -> Tensor:
    """Return `like.new_tensor(values)`, without making the copy to a GPU wait for the work that is queued there."""
    return torch.tensor(values, dtype=like.dtype, device="cpu").to(like.device, non_blocking=True)
