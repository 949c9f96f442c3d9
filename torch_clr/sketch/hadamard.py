"""The fast Walsh-Hadamard transform.

H_{a+b} is the Kronecker product of H_a and H_b, so the transform can take a few bits of the row index at a time, each
group by a small matrix product. That is O(n log n) like the butterfly, with a quarter of its passes over memory.
"""

import math

import torch
from torch import Tensor

from torch_clr.support.checks import require_tensor

_BLOCK_BITS = 4


def fwht(x: Tensor, dim: int = -1) -> Tensor:
    """Multiply by the orthonormal Hadamard matrix, in Sylvester's order. The transform is its own inverse.

    Parameters
    ----------
    x : Tensor
        Its length along `dim` is a power of two.

    Returns
    -------
    Tensor
        Of the shape of `x`.

    Raises
    ------
    ValueError
        If the length along `dim` is not a power of two.

    Examples
    --------
    >>> fwht(torch.tensor([1.0, 1.0, 1.0, 1.0]))
    tensor([2., 0., 0., 0.])
    """
    x = floating("x", x)
    n = x.size(dim)
    if n.bit_count() != 1:
        raise ValueError(f"x must have a power of two as its length along dim {dim}, got {n}; pad it with zeros")
    dim %= x.ndim
    stacked = x.reshape(math.prod(x.shape[:dim]), n, math.prod(x.shape[dim + 1 :]))
    return apply_factors(stacked, hadamard_factors(n, x)).reshape(x.shape) / math.sqrt(n)


def hadamard_factors(n: int, like: Tensor) -> list[Tensor]:
    """Return small matrices of ±1 whose Kronecker product is the Hadamard matrix of order `n`, in `like`'s dtype."""
    bits = n.bit_length() - 1
    count = -(-bits // _BLOCK_BITS)
    index = torch.arange(2**_BLOCK_BITS, device=like.device)
    block = hadamard_signs(index[:, None], index, _BLOCK_BITS).to(like.dtype)
    sizes = (2 ** ((bits + place) // count) for place in range(count))
    return [block[:size, :size].contiguous() for size in sizes]


def hadamard_signs(rows: Tensor, columns: Tensor, bits: int) -> Tensor:
    """Return the ±1 entries of the Hadamard matrix at the indices `rows` and `columns`, which are below 2^`bits`.

    An entry is -1 where the two indices share an odd number of bits.
    """
    shared = rows & columns
    for step in range(max(bits - 1, 0).bit_length()):
        shared = shared ^ (shared >> 2**step)
    return 1 - 2 * (shared & 1)


def apply_factors(x: Tensor, factors: list[Tensor], scratch: Tensor | None = None) -> Tensor:
    """Multiply each matrix of a (batch, n, d) stack `x`, from the left, by the Kronecker product of the `factors`.

    `scratch` is an optional buffer with two rows. The steps overwrite those rows in turn, from the first, and the
    result is then a view of one of them.
    """
    shape = x.shape
    outer, inner = shape[0], shape[1] * shape[2]
    for step, factor in enumerate(factors):
        size = len(factor)
        inner //= size
        if inner == 1:
            # The factors are symmetric, so these matrix-vector products are one matrix product.
            x = torch.mm(x.reshape(outer, size), factor, out=space(scratch, step % 2, outer, size))
        else:
            x = x.reshape(outer, size, inner)
            x = torch.bmm(factor.expand(outer, -1, -1), x, out=space(scratch, step % 2, *x.shape))
        outer *= size
    return x.reshape(shape)


def space(scratch: Tensor | None, row: int, *shape: int) -> Tensor | None:
    """Return a view of this `shape` on the start of a `row` of the buffer `scratch`, or None without a buffer."""
    return None if scratch is None else scratch[row, : math.prod(shape)].view(shape)


def floating(name: str, x: Tensor) -> Tensor:
    """Return `x`, in the default floating dtype if it holds integers or Booleans. `name` is for the error message."""
    require_tensor(name, x)
    return x if x.is_floating_point() or x.is_complex() else x.to(torch.get_default_dtype())
