"""What every stage of the search works on."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torch_clr.equations.protocol import Equation, predictions
from torch_clr.search.bins import Bins, Ranked
from torch_clr.support.blocks import summed_by

EXACT = 1e-7  # errors below this share of the target's spread all count as the same exact fit
TIE = 1e-5  # logarithms this close differ by rounding, and the first of them wins
NEAR_COPY = 0.8  # the Jaccard index of the rows of two conditions from which only the better one is kept
PLAIN_LEVELS = 3  # with so few categories, `==` and `!=` express every set
_WORST = 30.0  # in a cover, no row's error counts for more than this many typical ones
_BLOCK_FOLDS = 4
OUTLIER = 5.0  # where errors are winsorised, it is at this many times a typical one


@dataclass(frozen=True, eq=False)
class Problems:
    """B tables of N rows, on each of which a condition is to cover a share `mu` (B,) of the `weight` (B, N).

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
        """(B,): the weight that a condition must cover."""
        return self.mu * self.weight.sum(-1)

    @cached_property
    def unit(self) -> Tensor:
        """(B,): 1/√(covered rows), which is about the relative standard error of a mean cost."""
        return (self.mu * self.rows).rsqrt()

    @cached_property
    def set_sizes(self) -> list[int]:
        """The most columns of a problem that have sets of categories, and one more than the most categories."""
        levels = self.ranked.levels
        return torch.stack([(levels > PLAIN_LEVELS).sum(-1).max(), levels.max() + 1]).tolist()

    def mass(self, covered: Tensor) -> Tensor:
        """The (B, S) weighted sums of (B, S, N) masks or values."""
        return (covered * self.weight[:, None]).sum(-1)

    def mean(self, values: Tensor, covered: Tensor) -> Tensor:
        """The (B, S) weighted means of (B, S, N) values on the covered rows."""
        return self.mass(values.where(covered, 0)) / self.mass(covered)

    def typical(self, errors: Tensor, covered: Tensor) -> Tensor:
        """(B, S, 1): a winsorised mean of the errors on the covered rows, which a few outliers can't move far."""
        share = covered * self.weight[:, None]
        share = share / share.sum(-1, keepdim=True)
        robust = (errors.sqrt() * share).sum(-1, keepdim=True).square()
        return (errors.minimum(OUTLIER * robust) * share).sum(-1, keepdim=True)

    def capped(self, errors: Tensor, covered: Tensor) -> Tensor:
        """The (B, S, N) errors, limited so that no condition is bent around one mistyped cell."""
        return errors.minimum(_WORST * self.typical(errors, covered))


@dataclass(frozen=True, eq=False)
class Regressions(Problems):
    """`Problems` whose costs come from the `equation` for `z` (B, N) on `y` (B, N, d).

    A row's error is the root of its cost, such as an absolute residual or the root of a deviance, over `spread` (B,).

    Attributes
    ----------
    offset : (B, N) or None
        Added to every prediction, on the scale of the family's link.
    blocks : (B, N) int64 or None
        Rows with one label are related, and are held out together.
    """

    equation: Equation
    y: Tensor
    z: Tensor
    offset: Tensor | None
    spread: Tensor
    blocks: Tensor | None

    @cached_property
    def overall_errors(self) -> Tensor:
        """The (B, 1, N) held-out errors of one equation for all rows."""
        return self.held_out_errors(torch.ones_like(self.z[:, None], dtype=torch.bool))

    def held_out_errors(self, covered: Tensor) -> Tensor:
        """Fit each of (B, S, N) sets of rows, and give every row's error as if that fit had not seen the row."""
        y, z, weight = self.y[:, None], self.z[:, None], covered * self.weight[:, None]
        offset = {} if self.offset is None else {"offset": self.offset[:, None]}
        if self.blocks is None:
            return self._errors(self.equation.left_out(y, z, weight, **offset)[1])
        fold = (self.blocks % _BLOCK_FOLDS)[:, None, None]
        seen = fold != torch.arange(_BLOCK_FOLDS, device=fold.device)[:, None]
        each = self.equation.left_out(y, z, (weight[:, :, None] * seen).flatten(1, 2), **offset)[1]
        return self._errors(each.unflatten(1, (-1, _BLOCK_FOLDS)).take_along_dim(fold, 2)[:, :, 0])

    def errors_of(self, weights: Tensor) -> Tensor:
        """The (B, S, N) errors of (B, S, d) weights."""
        linear = predictions(self.y[:, None], weights)
        return self._errors(linear if self.offset is None else linear + self.offset[:, None])

    def _errors(self, prediction: Tensor) -> Tensor:
        """The errors of (B, S, N) predictions, within the range that sums of them can hold."""
        roots = self.equation.costs(prediction, self.z[:, None]).clamp(min=0) ** (1 / self.equation.degree)
        return (roots / self.spread[:, None, None]).nan_to_num(1 / EXACT).clamp(EXACT, 1 / EXACT)


def related_rows(labels: Tensor | None, weight: Tensor, residuals: Tensor) -> tuple[Tensor | None, Tensor]:
    """The `blocks` and `rows` of `Regressions`. Correlated `residuals` within a block lower the effective size."""
    rows = weight.sum(-1).square() / weight.square().sum(-1)
    if labels is None:
        return None, rows
    ranked = Ranked.of(labels[:, None], weight, torch.ones_like(labels[:, :1], dtype=torch.bool))
    # A lone block can't be held out, since nothing would be left to fit. Its rows then stand for themselves.
    blocks = ranked.rank[:, 0].where(ranked.count > 1, (weight > 0).cumsum(-1))
    roots = residuals.sqrt()
    offsets = weight * (roots - (roots * weight).sum(-1, keepdim=True) / weight.sum(-1, keepdim=True))
    by_block = summed_by(blocks, offsets, offsets.shape[1] + 2)
    return blocks, rows / (by_block.square().sum(-1) / offsets.square().sum(-1)).nan_to_num(1).clamp(min=1)


def first_least(values: Tensor) -> Tensor:
    """The place of the least along the last dimension. Of those within `TIE` of it, the first wins."""
    return (values <= values.amin(-1, keepdim=True) + TIE).max(-1).indices


def ranking(values: Tensor) -> Tensor:
    """Places by rising value, with ties as in `first_least`."""
    return (values / TIE).round().argsort(dim=-1, stable=True)


def distinct(
    covered: Tensor, weight: Tensor, among: Tensor, overlap: float | Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """The first `count` of (B, S, N) sets, in the mask, whose Jaccard index with each before is below `overlap`.

    `overlap` may differ by set, (S,). Returns their (B, count) places, and which of those are real.
    """
    members = covered.double()
    shared = members * weight[:, None] @ members.mT
    own = shared.diagonal(dim1=1, dim2=2)
    unlike = shared * (1 + 1e-12) < overlap * (own[:, None] + own[..., None] - shared)
    problem, places, real = torch.arange(len(own), device=own.device), [], []
    for _ in range(count):
        found, place = among.max(-1)
        among = among & unlike[problem, place]
        places.append(place)
        real.append(found)
    return torch.stack(places, -1), torch.stack(real, -1)


def some_rows(rows: int, most: int, device: torch.device) -> Tensor:
    """At most `most` of the rows, spread evenly. Steps of the golden ratio avoid any period that the table may have."""
    place = torch.arange(min(rows, most), device=device)
    return place if rows <= most else ((place + place.double() * ((5**0.5 - 1) / 2) % 1) * (rows / most)).long()
