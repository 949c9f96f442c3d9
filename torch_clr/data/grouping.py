"""Sum the rows' outer products by pattern of `x`, near the cost of reading them."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr import sketch
from torch_clr.data.inputs import Inputs
from torch_clr.logic.blocks import added_at
from torch_clr.losses import gram
from torch_clr.support.transforming import transformed

_WORD = 30  # attributes for each round of coding: a code and a pattern's number fit one int64


def pattern_ids(x: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct rows of Boolean (N, n) `x`, sorted, and the number of each row's pattern."""
    ids, count = x.new_zeros(len(x), dtype=torch.int64), 1
    for word in x.split(_WORD, -1):
        bits = word.shape[-1]
        powers = 2 ** torch.arange(bits, dtype=torch.float64, device=x.device)
        codes = (ids << bits) + (word.double() @ powers).long()
        if count << bits <= max(len(x), 2**12):
            seen = x.new_zeros(count << bits).index_fill_(0, codes, True)
            ids, count = (seen.cumsum(0) - 1).index_select(0, codes), int(seen.sum())
        else:
            distinct, ids = codes.unique(return_inverse=True)
            count = len(distinct)
    example = ids.new_zeros(count).scatter_(0, ids, torch.arange(len(x), device=x.device))
    return x[example], ids


def grouped_grams(rows: Inputs, ids: Tensor, groups: int, sketch_share: float | None = None, seed: int = 0) -> Tensor:
    """Each group's weighted Gram matrix of `[-z, y]`, (groups, d + 1, d + 1). `ids` numbers the flattened batch's rows.

    Each group's rows are laid into tiles of one length, padded with zeros, so that one batched product does
    all the work. With `sketch_share`, a Hadamard sketch first shortens every tile to that share of its length.
    """
    length = 2 ** max((len(ids) // max(2 * groups, 1)).bit_length() - 1, 0)
    source, owner = _tiles(ids, groups, length)
    values, width = _padded_values(rows), rows.y.shape[-1] + 1
    shape = (len(owner), length, values.shape[-1])
    tiles, scale = values.index_select(0, source).view(shape), None
    if rows.weight is not None:
        scale = pad(rows.mass().flatten(), (0, 1)).index_select(0, source).view(shape[:2])
    if sketch_share is not None and (kept := max(round(sketch_share * length), 1)) < length:
        if scale is not None:
            tiles, scale = tiles * scale.clamp(min=torch.finfo(scale.dtype).tiny).sqrt()[..., None], None
        tiles = sketch.SRHT(length, kept, seed=seed).to(values.device)(tiles)
    grams = added_at(values.new_zeros(groups, shape[-1], shape[-1]), owner, gram(tiles, scale))
    return grams[:, :width, :width].contiguous()


def _padded_values(rows: Inputs) -> Tensor:
    """`rows.values()`, flattened, with a last row of zeros, and with columns of zeros that fill the vector registers.

    Padding the result of that method would copy the rows twice, and slow the grouping by up to a tenth.
    """
    if transformed(rows.z):  # `vmap` can't write a mapped z into an unmapped copy of y
        return pad(rows.values().flatten(0, -2), (0, 0, 0, 1))
    y = rows.y.double().expand(*rows.batch, -1, -1).flatten(0, -2)
    width = y.shape[1] + 1
    values = pad(y, (1, -width % 4 if width > 8 else 0, 0, 1))
    values[:-1, 0] = -rows.z.double().expand(*rows.batch, -1).flatten()
    return values


def _tiles(ids: Tensor, groups: int, length: int) -> tuple[Tensor, Tensor]:
    """The row for each place of each tile, with N for padding, and the group of each tile."""
    counts = ids.bincount(minlength=groups)
    tiles = (counts + length - 1) // length
    padding = tiles * length - counts
    # The radix sort makes one pass for each byte of the key.
    ordered, order = ids.to(torch.int16 if groups <= 2**15 else torch.int64).sort(stable=True)
    places = torch.arange(len(ids), device=ids.device) + (padding.cumsum(0) - padding).index_select(0, ordered.long())
    owner = torch.repeat_interleave(tiles)
    return ids.new_full((len(owner) * length,), len(ids)).scatter_(0, places, order), owner
