"""Solve the Newton system by Cholesky, as a matrix of order n = d(d+1)/2."""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

_LARGEST_CACHED = 16


def dense_schur(N: Tensor, p: Tensor, Z: Tensor) -> Callable[[Tensor], Tensor]:
    """The `SchurMethod` for derivatives. It keeps no tensor, since one made under a transform is of no use outside."""
    return DenseSchur(p.shape[2], p.device)(N, p, Z)


def dense_stepper(d: int, device: torch.device) -> "DenseSchur":
    """For inference mode. A small d's tables are kept, since they take as long to make as a third of a step."""
    return _cached(d, device) if d <= _LARGEST_CACHED else DenseSchur(d, device)


class DenseSchur:
    """A `Stepper` for one d, in the basis e_a e_b' + e_b e_a' (a ≤ b) of the symmetric matrices."""

    def __init__(self, d: int, device: torch.device) -> None:
        self.a, self.b = a, b = torch.triu_indices(d, d, device=device)
        n = len(a)
        place = a.new_empty(d, d)
        place[a, b] = place[b, a] = torch.arange(n, device=device)
        self.packed, self.unpacked = a * d + b, place.flatten()
        self.straight = (place[a[:, None], a] * n + place[b[:, None], b]).flatten()
        self.crossed = (place[a[:, None], b] * n + place[b[:, None], a]).flatten()
        self.on_diagonal = (a == b).double()
        self.doubled = 1 + torch.eye(d, dtype=torch.float64, device=device)

    def __call__(self, N: Tensor, p: Tensor, Z: Tensor) -> Callable[[Tensor], Tensor]:
        B, m, d = p.shape
        n = len(self.a)
        columns = p.mT.contiguous()
        outer = columns.index_select(1, self.a) * columns.index_select(1, self.b)
        # Σ N_i ⊗ p_i p_i' + Z ⊗ I over the upper triangles: one product, whose entries are then dealt out.
        kron = torch.bmm(outer, N.flatten(2).gather(2, self.packed.expand(B, m, n)))
        kron = torch.addcmul(kron, self.on_diagonal.unsqueeze(1), self._pack(Z).unsqueeze(1))
        kron = (kron + kron.mT).view(B, n * n)
        schur = kron.gather(1, self.straight.expand(B, -1)) + kron.gather(1, self.crossed.expand(B, -1))
        factor = torch.linalg.cholesky_ex(schur.view(B, n, n))[0]

        def solve(rhs: Tensor) -> Tensor:
            half = torch.linalg.solve_triangular(factor, self._pack(rhs + rhs.mT).unsqueeze(2), upper=False)
            step = torch.linalg.solve_triangular(factor.mT, half, upper=True)
            return step.index_select(1, self.unpacked).view(B, d, d) * self.doubled

        return solve

    def read(self, flag: Tensor) -> bool:
        return bool(flag)

    def keep(self, index: Tensor) -> None:
        """Nothing is held for a problem."""

    def _pack(self, matrix: Tensor) -> Tensor:
        return matrix.flatten(1).index_select(1, self.packed)


_cached = lru_cache(DenseSchur)
