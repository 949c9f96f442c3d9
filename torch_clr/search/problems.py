"""The binned tables that a cover is searched on, and the small tools that the searches share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from torch_clr.rows.patterns import Rows
from torch_clr.rules.columns import MAX_COLUMNS, Columns
from torch_clr.search.bins import Bins, Ranked
from torch_clr.support.tensors import GOLDEN_RATIO, Record, block_size, map_tensors

SHORTFALL = 1e-6  # the sums are in float32, so a coverage this close to μ counts as reached
TIE = 1e-5  # logarithms this close differ by rounding, and the first of them wins
FEW_LEVELS = 3  # with so few categories, `==` and `!=` express every set
_WORST = 30.0  # in a cover, no row's error counts for more than this many typical ones
_GROUP = 2**22  # problems are searched in groups of about this many numbers for each run
OUTLIER = 5.0  # where errors are winsorised, it is at this many times a typical one


@dataclass(frozen=True, eq=False)
class CoverProblems:
    """B binned tables of N rows. On each, a condition must cover a share `mu` (B,) of the sample `weight` (B, N).

    Attributes
    ----------
    rows : (B,)
        The effective sample size: the number of independent rows of equal weight that would tell as much.
    """

    ranked: Ranked
    bins: Bins
    weight: Tensor
    mu: Tensor
    rows: Tensor

    @cached_property
    def needed(self) -> Tensor:
        """The (B,) total weight of the rows that a condition must cover."""
        return self.mu * self.weight.sum(-1)

    @cached_property
    def unit(self) -> Tensor:
        """The (B,) unit of the penalties: 1/√(covered rows), about the relative standard error of a mean cost."""
        return (self.mu * self.rows).rsqrt()

    @cached_property
    def set_sizes(self) -> list[int]:
        """Two sizes for the tensors that hold sets of categories, each the largest over the problems.

        The first counts the columns with more than `FEW_LEVELS` categories, since only those need sets. The second is 1
        plus the most categories in any one column.
        """
        levels = self.ranked.levels
        return torch.stack([(levels > FEW_LEVELS).sum(-1).max(), levels.max() + 1]).tolist()

    def mass(self, covered: Tensor) -> Tensor:
        """Return the (B, S) weighted sums over the rows of (B, S, N) masks or values."""
        return (covered * self.weight[:, None]).sum(-1)

    def mean(self, values: Tensor, covered: Tensor) -> Tensor:
        """Return the (B, S) weighted means of (B, S, N) values on the covered rows."""
        return self.mass(values.where(covered, 0)) / self.mass(covered)

    def typical(self, errors: Tensor, covered: Tensor) -> Tensor:
        """Return the (B, S, 1) winsorised mean of the (B, S, N) `errors` on the covered rows: see `typical_error`."""
        return typical_error(errors, covered * self.weight[:, None])


def typical_error(errors: Tensor, weight: Tensor) -> Tensor:
    """Return the (..., 1) winsorised mean of (..., N) errors with these weights, which outliers can't move far.

    The errors must not be negative. They are capped at `OUTLIER` times the square of their mean square root.
    """
    share = weight / weight.sum(-1, keepdim=True)
    robust = (errors.sqrt() * share).sum(-1, keepdim=True).square()
    return (errors.minimum(OUTLIER * robust) * share).sum(-1, keepdim=True)


def capped_errors(errors: Tensor, weight: Tensor) -> Tensor:
    """Return the (..., N) errors, capped at a multiple of the typical one to limit the pull of outliers."""
    return errors.minimum(_WORST * typical_error(errors, weight))


def first_least(values: Tensor) -> Tensor:
    """Return the argmin along the last dimension. Of the values within `TIE` of the least, the first wins."""
    return (values <= values.amin(-1, keepdim=True) + TIE).max(-1).indices


def ranking(values: Tensor) -> Tensor:
    """Return the argsort along the last dimension. Values that round to one multiple of `TIE` keep their order."""
    return (values / TIE).round().argsort(dim=-1, stable=True)


def some_rows(rows: int, most: int, device: torch.device) -> Tensor:
    """Return the indices of at most `most` rows, spread evenly and with no period that the table might share."""
    place = torch.arange(min(rows, most), device=device)
    return place if rows <= most else ((place + place.double() * GOLDEN_RATIO % 1) * (rows / most)).long()


def relative_weights(weight: Tensor) -> Tensor:
    """Return the (B, N) sample weights, rescaled so that those above 0 have a mean of 1."""
    return weight * ((weight > 0).sum(-1, keepdim=True) / weight.sum(-1, keepdim=True))


def require_columns(columns: object) -> None:
    """Raise a ValueError unless `columns` is a `Columns` with no more columns than a search takes."""
    if not isinstance(columns, Columns):
        raise ValueError(f"columns must be an instance of clr.Columns, got {columns!r:.80}")
    if len(columns) > MAX_COLUMNS:
        raise ValueError(f"x has {len(columns):,} columns, and the limit is {MAX_COLUMNS:,}: drop some")


def share_in_float64(mu: float | Tensor) -> Tensor:
    """Return `mu` as a float64 tensor. A share below 1 in a narrower float is lowered by its rounding error."""
    if not isinstance(mu, Tensor):
        return torch.tensor(float(mu), dtype=torch.float64, device="cpu")
    # In float32, 0.3 is a little over 0.3, and a condition on exactly that share would fall short of it.
    inexact = mu.is_floating_point() and mu.dtype != torch.float64
    return (mu.double() * (1 - torch.finfo(mu.dtype).eps / 2)).where(mu < 1, 1) if inexact else mu.double()


def batch_groups(rows: Rows, numbers: int, others: Record) -> Iterator[tuple[Rows, Record]]:
    """Yield the `rows` and `others` of a batch a few problems at a time, so as to bound the memory.

    `numbers` is about how many numbers one problem needs. `others` holds further tensors with the batch of `rows.mass`.
    All that is yielded has one batch dimension.
    """
    batch, device = rows.mass.shape[:-1] or (1,), rows.mass.device

    def part(group: Tensor, trailing: int, values: Tensor) -> Tensor:
        """Return some problems of a broadcast batch without copying it all. Each has the `trailing` dimensions."""
        # `torch.unravel_index` would take over a second to import SymPy.
        index = tuple(group // math.prod(batch[place + 1 :]) % size for place, size in enumerate(batch))
        return values.expand(*batch, *values.shape[values.ndim - trailing :])[index]

    for group in torch.arange(math.prod(batch), device=device).split(max(block_size(_GROUP, device) // numbers, 1)):
        vectors: tuple[Any, ...] = (rows.mass, rows.intercept, rows.offset, rows.labels)
        mass, *rest = map_tensors(partial(part, group, 1), vectors)
        some = Rows(part(group, 2, rows.x), mass, part(group, 2, rows.moments), rows.equation, *rest)
        yield some, map_tensors(lambda each, at=group: part(at, each.ndim - rows.mass.ndim + 1, each), others)
