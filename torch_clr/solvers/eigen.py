"""Symmetric eigenproblems in batches of any size. cuSOLVER refuses more than about 32,000 matrices in a call."""

import torch
from torch import Tensor

MOST_MATRICES = 2**14


def eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Return `torch.linalg.eigh` of (B, d, d) matrices, computed in chunks if B is large."""
    if len(matrices) <= MOST_MATRICES:
        return torch.linalg.eigh(matrices)
    values, vectors = zip(*map(torch.linalg.eigh, matrices.split(MOST_MATRICES)), strict=True)
    return torch.cat(values), torch.cat(vectors)


def eigvalsh(matrices: Tensor) -> Tensor:
    """Return `torch.linalg.eigvalsh` of (B, d, d) matrices, computed in chunks if B is large."""
    if len(matrices) <= MOST_MATRICES:
        return torch.linalg.eigvalsh(matrices)
    return torch.cat([torch.linalg.eigvalsh(some) for some in matrices.split(MOST_MATRICES)])
