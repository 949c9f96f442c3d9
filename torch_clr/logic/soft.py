"""Soft literals: how far a threshold holds, as a number that gradients pass through."""

import torch
from torch import Tensor


def soft_above(cells: Tensor, threshold: Tensor, scale: Tensor | float) -> Tensor:
    """How far `cells > threshold` holds, from 0 to 1. It tends to the hard literal as `scale` falls."""
    return torch.sigmoid((cells - threshold) / scale)


def column_spreads(x: Tensor, otherwise: Tensor | float = 1.0) -> Tensor:
    """The (..., C) standard deviations of the cells of `x` (..., N, C) that are not missing.

    A column that does not vary gets `otherwise`. No missing cell reaches a gradient.
    """
    present = x.isfinite()
    cells, count = x.where(present, 0), present.sum(-2, keepdim=True).clamp(min=1)
    mean = cells.sum(-2, keepdim=True) / count
    variance = ((cells - mean).where(present, 0).square().sum(-2, keepdim=True) / count)[..., 0, :]
    varies = variance > (8 * torch.finfo(x.dtype).eps * mean[..., 0, :]).square()
    return variance.where(varies, 1).sqrt().where(varies, otherwise)
