"""Tell equal sets apart from different ones without comparing them element by element."""

import torch
from torch import Tensor

from torch_clr.support.transforming import drawn


def fingerprint_keys(count: int, device: torch.device) -> Tensor:
    """Return a fixed random whole number for each of `count` elements. The sum over a set identifies the set.

    Any such sum is exact in float64, so it doesn't depend on the order of summation.
    """
    bound = 2 ** (52 - count.bit_length())
    keys = drawn(lambda: torch.randint(1, bound, (count,), generator=torch.Generator().manual_seed(0), device="cpu"))
    return keys.to(device, torch.float64)


def first_occurrences(fingerprints: Tensor, among: Tensor) -> Tensor:
    """Return the mask `among` without the entries whose fingerprint an earlier entry of the last dimension has."""
    ordered, order = fingerprints.where(among, -1).sort(dim=-1, stable=True)
    new = ordered.diff(dim=-1, prepend=ordered[..., :1] - 1) != 0
    return new.scatter(-1, order, new) & among


def true_first(mask: Tensor) -> Tensor:
    """Return the indices of the true entries along the last dimension, in order.

    Shorter rows are padded with the indices of false entries.
    """
    return (~mask).argsort(dim=-1, stable=True)[..., : int(mask.sum(-1).max())]
