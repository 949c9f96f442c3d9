"""Sample uniformly from rows that come in pieces, in one pass and in memory that doesn't grow with the rows."""

from collections.abc import Callable, Sized
from typing import Generic, TypeVar

import numpy as np

Piece = TypeVar("Piece", bound=Sized)

_SLACK = 1.25  # the rows that are held, over the size of the sample, at which the surplus is dropped
_MOST_PIECES = 256
_NUMBERS_AT_ONCE = 2**18
# Keys from the seed alone would be a column of data simulated with that seed, and keep only its lowest values.
_OWN_STREAM = 0x5A3B1E


class Reservoir(Generic[Piece]):
    """A uniform sample of `size` rows from a stream: each row gets a random key, and the lowest keys are kept.

    The sample does not depend on how the rows are cut into pieces.

    Parameters
    ----------
    pick : callable
        Takes a piece and an array of positions, and returns those rows as a piece.
    join : callable
        Concatenates a list of pieces.
    """

    def __init__(
        self, size: int, seed: int, pick: Callable[[Piece, np.ndarray], Piece], join: Callable[[list[Piece]], Piece]
    ) -> None:
        self._size, self._pick, self._join = size, pick, join
        self._generator, self._cutoff = np.random.default_rng([seed, _OWN_STREAM]), 1.0
        self._pieces: list[Piece] = []
        self._keys: list[np.ndarray] = []

    def add(self, piece: Piece) -> None:
        keys = self._generator.random(len(piece))
        low = np.flatnonzero(keys < self._cutoff)
        self._pieces.append(self._pick(piece, low))
        self._keys.append(keys[low])
        if sum(map(len, self._keys)) > _SLACK * self._size or len(self._keys) > _MOST_PIECES:
            self.sample()

    def sample(self) -> Piece:
        """Return the sample of the rows so far, in their order, and drop the other rows that are held.

        At least one piece must have been added. More may be added afterwards.
        """
        keys = np.concatenate(self._keys)
        if len(keys) > self._size:
            self._cutoff = np.partition(keys, self._size)[self._size]
        kept = np.flatnonzero(keys < self._cutoff)
        self._pieces, self._keys = [self._pick(self._join(self._pieces), kept)], [keys[kept]]
        return self._pieces[0]


def sampled_numbers(count: int, size: int, seed: int) -> np.ndarray:
    """Return the sorted indices of the at most `size` rows that a `Reservoir` keeps out of `count` rows."""
    reservoir = Reservoir[np.ndarray](size, seed, np.take, np.concatenate)
    for first in range(0, count, _NUMBERS_AT_ONCE):
        reservoir.add(np.arange(first, min(first + _NUMBERS_AT_ONCE, count)))
    return reservoir.sample()
