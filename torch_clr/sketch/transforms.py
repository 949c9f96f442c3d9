"""The sampling matrix S and the subsampled randomised Hadamard transform SHD, applied without forming them."""

import math

import numpy as np
import torch
from torch import Tensor, nn

from torch_clr.sketch.hadamard import apply_factors, floating, hadamard_factors, hadamard_signs, space
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_count
from torch_clr.support.transforming import tracked

# A CPU works on tiles that stay in its cache. An accelerator does better with few, large ones.
_CPU_TILE_CELLS = 2**18
_ACCELERATOR_TILE_CELLS = 2**26


def draw_seed(generator: torch.Generator) -> int:
    """Return an integer seed for one call. The generator advances by one number, whatever the size of the batch."""
    return int(torch.randint(2**62, (), generator=generator, device=generator.device))


class _Sketch(nn.Module):
    """A random (m, n) matrix Π with E[Π'Π] = I. It is drawn in NumPy, so a seed means the same on every device."""

    rows: Tensor

    def __init__(self, n: int, m: int, seed: int = 0) -> None:
        super().__init__()
        require_count("n", n)
        require_count("m", m)
        require_count("seed", seed, least=0)
        self.n, self.m = int(n), int(m)
        self._draw(np.random.default_rng(seed))

    def forward(self, A: Tensor, *, generator: torch.Generator | None = None) -> Tensor:
        """Multiply `A` by the sketch matrix. With a `generator`, a fresh matrix is drawn for this call alone.

        Returns
        -------
        Tensor
            (..., m, d) for `A` of shape (..., n, d), or (m,) for (n,).

        Raises
        ------
        ValueError
            If `A` does not have n rows.
        """
        if generator is not None:
            return type(self)(self.n, self.m, draw_seed(generator))(A)
        A = floating("A", A)
        if A.shape == (self.n,):
            return self._apply_to(A[:, None])[:, 0]
        if A.ndim < 2 or A.shape[-2] != self.n:
            raise ValueError(f"A must have the shape (..., {self.n}, d) or ({self.n},), got {tuple(A.shape)}")
        return self._apply_to(A)

    def extra_repr(self) -> str:
        return f"n={self.n}, m={self.m}"

    def _draw(self, rng: np.random.Generator) -> None:
        raise NotImplementedError

    def _apply_to(self, A: Tensor) -> Tensor:
        raise NotImplementedError


@public("torch_clr.sketch")
class RowSampling(_Sketch):
    """A sketch that keeps m of n rows, sampled uniformly and scaled by √(n / m). It keeps norms if no row dominates.

    Parameters
    ----------
    n, m : int
        Rows in and out. No row is taken twice until all have been taken.
    seed : int
        Fixes the matrix, which is the same for all items of a batch.
    """

    def _draw(self, rng: np.random.Generator) -> None:
        self.register_buffer("rows", _sample_rows(self.n, self.m, rng))

    def _apply_to(self, A: Tensor) -> Tensor:
        return A.index_select(-2, self.rows.to(A.device)) * math.sqrt(self.n / self.m)


@public("torch_clr.sketch")
class SRHT(_Sketch):
    """The subsampled randomised Hadamard transform: flip signs at random, mix the rows by H, and sample m of them.

    Parameters
    ----------
    n, m : int
        Rows in and out. The input counts as padded with zeros to a power of two.
    seed : int
        Fixes the matrix, which is the same for all items of a batch.

    Examples
    --------
    >>> SRHT(1000, 64)(torch.ones(5, 1000, 3)).shape
    torch.Size([5, 64, 3])
    """

    signs: Tensor

    def _draw(self, rng: np.random.Generator) -> None:
        self.register_buffer("signs", torch.from_numpy(2 * rng.integers(2, size=self.n, dtype=np.int8) - 1))
        self.register_buffer("rows", _sample_rows(2 ** (self.n - 1).bit_length(), self.m, rng))

    def _apply_to(self, A: Tensor) -> Tensor:
        # H is the Kronecker product of one across the tiles and one within a tile. Only the second is applied in
        # full. Of the first, each sampled row needs one sign for each tile.
        *batch, n, d = A.shape
        cells = _CPU_TILE_CELLS if A.device.type == "cpu" else _ACCELERATOR_TILE_CELLS
        tile = 2 ** min((n - 1).bit_length(), max(cells // max(d, 1), self.m).bit_length() - 1)
        rows, signs = self.rows.to(A.device), self.signs.to(A.device, A.dtype)[:, None].split(tile)
        tiles = torch.arange(len(signs), device=A.device)
        across = hadamard_signs(tiles[:, None], rows // tile, len(signs).bit_length()).to(A.dtype) / math.sqrt(self.m)
        within, factors = rows % tile, hadamard_factors(tile, A)
        groups = A.reshape(math.prod(batch), n, d).split(max(1, cells // (tile * max(d, 1))))
        # Fresh memory for every tile can cost more than the arithmetic, but autograd does not allow its reuse.
        scratch = None if tracked(A) else A.new_empty(2, len(groups[0]) * max(tile, self.m) * d)

        sketches = []
        for group in groups:
            sketch = A.new_zeros(len(group), self.m, d)
            for part, flips, weights in zip(group.split(tile, dim=1), signs, across, strict=True):
                flipped = torch.mul(part, flips, out=space(scratch, 1, *part.shape))
                if len(flips) < tile:
                    flipped = nn.functional.pad(flipped, (0, 0, 0, tile - len(flips)))
                mixed = apply_factors(flipped, factors, scratch)
                sampled = torch.index_select(mixed, 1, within, out=space(scratch, len(factors) % 2, *sketch.shape))
                sketch.addcmul_(sampled, weights[:, None])
            sketches.append(sketch)
        return torch.cat(sketches).view(*batch, self.m, d)


def _sample_rows(n: int, m: int, rng: np.random.Generator) -> Tensor:
    """Return `m` indices below `n`: every index m // n times, and then a random sample without replacement."""
    return torch.from_numpy(np.concatenate([np.arange(m - m % n) % n, np.sort(rng.choice(n, m % n, replace=False))]))
