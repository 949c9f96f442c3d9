"""What every stage of the search works on."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_clr.equations.protocol import Equation, predictions
from torch_clr.logic.bins import Bins
from torch_clr.logic.blocks import summed_by
from torch_clr.logic.ranked import Ranked

EXACT = 1e-7  # errors below this share of the target's spread all count as the same exact fit
TIE = 1e-5  # logarithms this close differ by rounding, and the first of them wins
_GOLDEN = 0.6180339887498949
_BLOCK_FOLDS = 4
_WILD = 5.0


@dataclass(frozen=True, eq=False)
class Problems:
    """B problems of N rows.

    Attributes
    ----------
    y, z, weight : (B, N, d), (B, N), (B, N)
        Rows that count weigh 1 on average.
    mu : (B,)
    rows : (B,)
        The number of independent rows of equal weight that would tell as much.
    spread : (B,)
        Of the target.
    blocks : (B, N) int64 or None
        Rows with one label are related, and are held out together.
    """

    ranked: Ranked
    bins: Bins
    y: Tensor
    z: Tensor
    weight: Tensor
    mu: Tensor
    rows: Tensor
    spread: Tensor
    blocks: Tensor | None

    @property
    def needed(self) -> Tensor:
        """(B,): the weight that a condition must cover."""
        return self.mu * self.weight.sum(-1)

    @property
    def unit(self) -> Tensor:
        """(B,): 1/√(covered rows), about the relative standard error of a mean cost."""
        return (self.mu * self.rows).rsqrt()

    def mass(self, covered: Tensor) -> Tensor:
        """(B, S, N) to (B, S)."""
        return (covered * self.weight[:, None]).sum(-1)

    def mean(self, values: Tensor, covered: Tensor) -> Tensor:
        """The weighted mean of (B, S, N) values on the covered rows."""
        return self.mass(values.where(covered, 0)) / self.mass(covered)

    def usual(self, errors: Tensor, covered: Tensor) -> Tensor:
        """(B, S, 1): about the mean of the errors on the covered rows, but for a few wild ones."""
        rough = self.mean(errors.sqrt(), covered).square()[..., None]
        return self.mean(errors.minimum(_WILD * rough), covered)[..., None]

    def errors(self, equation: Equation, covered: Tensor) -> Tensor:
        """Fit each of (B, S, N) sets of rows, and give the root of every row's cost, as if the fit had not seen it."""
        y, z, weight = self.y[:, None], self.z[:, None], covered * self.weight[:, None]
        if self.blocks is None:
            prediction = equation.left_out(y, z, weight)[1]
        else:
            fold = (self.blocks % _BLOCK_FOLDS)[:, None, None]
            seen = fold != torch.arange(_BLOCK_FOLDS, device=fold.device)[:, None]
            each = predictions(y, equation(y, z, (weight[:, :, None] * seen).flatten(1, 2)))
            prediction = each.unflatten(1, (-1, _BLOCK_FOLDS)).take_along_dim(fold, 2)[:, :, 0]
        return self.floored(equation.costs(prediction, z) ** (1 / equation.degree))

    def floored(self, errors: Tensor) -> Tensor:
        """(B, S, N) errors over the target's spread, within the range that sums of them can hold."""
        return (errors / self.spread[:, None, None]).nan_to_num(1 / EXACT).clamp(EXACT, 1 / EXACT)


def related_rows(labels: Tensor | None, weight: Tensor, residuals: Tensor) -> tuple[Tensor | None, Tensor]:
    """The `blocks` and `rows` of `Problems`. Rows count for less as far as a block's `residuals` go together."""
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
    """The place of the least along the last dimension. The first of those within `TIE` wins, whatever the units."""
    return (values <= values.amin(-1, keepdim=True) + TIE).view(torch.uint8).argmax(-1)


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
    """At most `most` of the rows, spread evenly but with no period that the table could share."""
    place = torch.arange(min(rows, most), device=device)
    return place if rows <= most else ((place + place.double() * _GOLDEN % 1) * (rows / most)).long()
