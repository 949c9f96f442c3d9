"""Write "this term is the first to hold" as a sum of cubes.

A coalition takes some columns from a row and the rest from a baseline. A cube is the set of coalitions that contain
certain columns and lack certain others. For one row and one baseline a term is a cube, or never holds: it needs the
columns on which only the row satisfies it, and must lack those on which only the baseline does.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

MAX_CUBES = 2**20
_CHUNK_CELLS = 2**20


class Cubes(NamedTuple):
    pair: Tensor  # (L,) the pair of a row and a baseline to which each cube belongs
    sides: Tensor  # (L, c) int8: 1 for a column in the coalition, -1 for one out of it, 0 for a free one
    sign: Tensor  # (L,) int8

    def take(self, index: Tensor | slice) -> "Cubes":
        return Cubes(self.pair[index], self.sides[index], self.sign[index])


def first_term_cubes(needs: Tensor, possible: Tensor) -> Iterator[tuple[int, Cubes]]:
    """Yield, in bounded chunks, each term with the cubes on which it is the first to hold. Term t stands for none.

    Parameters
    ----------
    needs : (t, pairs, c) int8
        Each term as the sides of a cube.
    possible : (t, pairs) bool
        Whether the term holds on any coalition.
    """
    terms, pairs, columns = needs.shape
    # Disjoint cubes number at most 2^c. Inclusion-exclusion at most doubles them with each term.
    remove = _subtract if terms < columns else _carve
    everything = Cubes(torch.arange(pairs, device=needs.device), needs.new_zeros(pairs, columns), needs.new_ones(pairs))
    made = everything.pair.new_zeros(terms + 1, pairs)
    stack = [(0, everything)]
    while stack:
        term, cubes = stack.pop()
        count = len(cubes.pair)
        if count > 1 and count * columns > _CHUNK_CELLS:
            stack += [(term, cubes.take(slice(count // 2))), (term, cubes.take(slice(count // 2, None)))]
            continue
        made[term] += torch.bincount(cubes.pair, minlength=pairs)
        _require_within_limit(made[term], terms, columns)
        if term == terms:
            yield term, cubes
            continue
        need = needs[term, cubes.pair]
        meets = possible[term, cubes.pair] & ~(need * cubes.sides < 0).any(-1)
        met = cubes.take(meets)
        extra = need[meets] * (met.sides == 0)
        yield term, met._replace(sides=met.sides + extra)
        stack.append((term + 1, _join(cubes.take(~meets), remove(met, extra))))


def _carve(cubes: Cubes, extra: Tensor) -> Cubes:
    """What is left of each cube without its part that has the `extra` sides: one cube for each first side to fail."""
    parent, failing = extra.nonzero(as_tuple=True)
    order = torch.arange(extra.shape[-1], device=extra.device)
    kept = (order < failing[:, None]).to(torch.int8) - (order == failing[:, None]).to(torch.int8)
    children = cubes.take(parent)
    return children._replace(sides=children.sides + kept * extra[parent])


def _subtract(cubes: Cubes, extra: Tensor) -> Cubes:
    """The same set as `_carve` gives, in at most two cubes: the whole, minus the part."""
    long = extra.count_nonzero(-1) > 2
    whole = cubes.take(long)
    part = Cubes(whole.pair, whole.sides + extra[long], -whole.sign)
    return _join(whole, part, _carve(cubes.take(~long), extra[~long]))


def _join(*groups: Cubes) -> Cubes:
    return Cubes(*(torch.cat(parts) for parts in zip(*groups, strict=True)))


def _require_within_limit(made: Tensor, terms: int, columns: int) -> None:
    if made.max() > MAX_CUBES:
        raise ValueError(
            f"the conditions have {terms} terms over {columns} columns, and split one row into more than "
            f"{MAX_CUBES:,} cases, the limit for exact values; estimate them with explain.shapley instead"
        )
