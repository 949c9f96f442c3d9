"""Tell outlying cells and rows from long tails, and decide from the target whether an outlying cell is real."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_clr.equations.intercept import diagonal
from torch_clr.equations.protocol import effective_rows, in_blocks, joined, shares_of, weighted_mean
from torch_clr.losses import gram, solve
from torch_clr.support.tensors import gathered

GAP = 3.0  # a cell is outlying if it lies this many times as far from the median as every cell that is not
WIDE_GAP = 6.0  # beyond a gap this wide, a cell is outlying past doubt
NORMAL_RATIO = 1.2533  # a normal distribution's standard deviation over its mean absolute value
_SAMPLE = 63  # rows, evenly spaced by weight, that give each column's median and the reach of its bulk
_BULK, _SPARSE = 59, 55  # places in the sample's sorted distances from the median
_GROWTH = 3  # how often the range may grow by the gap's factor, to follow a long tail
TARGET_GAP, _FEW_TARGETS = 10.0, 0.01  # the gap that parts outlying targets, and their largest share if they differ
# The largest amounts that measure a tail, and the multiple of their mean log excess that a real gap passes once in 100.
_TAIL, _TAIL_GAP = 11, 6.0
_EVIDENT = 3.0  # standard errors by which the target must move with a column's outlying cells
# The target must move this many times as far as it does up to the end of the range, or that many against the slope.
_PAST_THE_END, _AGAINST_THE_SLOPE = 1.25, 3.0
MAX_RESIDUAL = 20.0  # standard deviations: a robust fit takes a larger residual for a gross error
THINNEST = 1e-6  # in a distance, a direction with less than this share of a column's variance counts as having that
_FAR = 8.0  # a far row's squared distance is this many times the 95th percentile
_TRIMMINGS = 4


@dataclass(frozen=True, eq=False)
class Ranges:
    """Where the cells of d columns lie, on the rows that have a weight.

    An outlying cell, such as a code of -999, is told from a long tail by the gap that parts it from the other cells.
    About one cell in twenty may be outlying. A column that nearly always has one value, such as a rare category, has
    no outlying cells.

    Attributes
    ----------
    centre : (..., d, 1)
        About the median. It is one of the cells.
    reach : (..., d, 1)
        About the largest distance from the centre to a cell that is not outlying. It is 0 for a constant column.
    outlying : (..., d, N) bool
        False on a row of weight 0.
    """

    centre: Tensor
    reach: Tensor
    outlying: Tensor

    @classmethod
    def of(cls, columns: Tensor, share: Tensor, gap: float = GAP, from_zero: bool = False) -> "Ranges":
        """Return the `Ranges` of `columns` (..., d, N), given the (..., N) `share` of each of N > 0 rows.

        A cell is outlying if it is over `gap` times as far from the median as any ordinary cell. With `from_zero`,
        0 takes the median's place. No gradient passes.
        """
        columns, share = columns.detach(), share.detach()
        # The small shift keeps rounding from deciding between two rows of equal weight.
        first = 0.5 / _SAMPLE + 1e-9
        steps = torch.linspace(first, first + 1 - 1 / _SAMPLE, _SAMPLE, dtype=share.dtype, device=share.device)
        rows = torch.searchsorted(share.cumsum(-1).contiguous(), steps.expand(*share.shape[:-1], -1).contiguous())
        sample = gathered(columns, rows.clamp(max=share.shape[-1] - 1).unsqueeze(-2), -1)
        centre = torch.zeros_like(sample[..., :1]) if from_zero else sample.sort(-1).values.narrow(-1, _SAMPLE // 2, 1)
        nearest = (sample - centre).abs().sort(-1).values
        bulk = nearest.narrow(-1, _BULK, 1).where(nearest.narrow(-1, _SPARSE, 1) > 0, torch.inf)
        counted, parts = (share > 0).unsqueeze(-2), []
        for cells, middle, reach in in_blocks(-2, centre.numel() * share.shape[-1], columns, centre, bulk):
            distances = (cells - middle).abs_().mul_(counted)
            for _ in range(_GROWTH):
                reach = distances.where(distances <= gap * reach, 0).amax(-1, keepdim=True)
            parts.append((reach, distances > gap * reach))
        return cls(centre, *(joined(each, -2) for each in zip(*parts, strict=True)))


def ends(columns: Tensor, ignored: Tensor) -> tuple[Tensor, Tensor]:
    """Return the least and the greatest cell of (..., d, N) `columns` that is not `ignored`, as (..., d, 1) each.

    A column in which every cell is ignored gives its first cell for both.
    """
    columns, ignored = torch.broadcast_tensors(columns, ignored)
    parts = []
    for cells, absent in in_blocks(-2, ignored.numel(), columns.detach(), ignored):
        least, most = cells.where(~absent, torch.inf).argmin(-1), cells.where(~absent, -torch.inf).argmax(-1)
        parts.append(torch.stack([least, most], -1))
    low, high = columns.gather(-1, joined(parts, -2)).chunk(2, -1)
    return low, high


def outlying_targets(z: Tensor, share: Tensor, are_amounts: bool = False) -> Tensor:
    """Return the (..., N) mask of the targets that a wide gap parts from all others.

    The mask is empty unless those targets are few, or are one repeated value such as a code. Many large values that
    differ belong to the mean. `share` is each row's share of the weight. Counts and amounts (`are_amounts`) may nearly
    all be 0, and the others nearly all 1, so the positive ones are compared by their size. The heavier their tail is,
    the wider the gap must be, since the largest of real claims belongs in the total.
    """
    share = shares_of(share * (z > 0)) if are_amounts else share
    outlying = Ranges.of(z.unsqueeze(-2), share, TARGET_GAP, from_zero=are_amounts).outlying
    low, high = ends(z.detach().unsqueeze(-2), ~outlying)
    most = (_FEW_TARGETS * (share > 0).sum(-1, keepdim=True)).clamp(min=2)
    outlying = outlying[..., 0, :] & ((outlying.sum(-1) <= most) | (low == high)[..., 0])
    return outlying & (z > _reach_of_tail(z.detach() * ((share > 0) & ~outlying))) if are_amounts else outlying


def _reach_of_tail(amounts: Tensor) -> Tensor:
    """Return the (..., 1) size that one more of the (..., N) `amounts` would seldom pass, if their tail is Pareto's.

    The tail's index is Hill's estimate, from the largest amounts. Amounts of 0 don't count.
    """
    largest = amounts.topk(min(_TAIL, amounts.shape[-1])).values
    least = largest.where(largest > 0, torch.inf).amin(-1, keepdim=True)
    excess = (largest / least).clamp(min=1).log().sum(-1, keepdim=True)
    return largest[..., :1] * (_TAIL_GAP * excess / (_TAIL - 1)).exp()


@torch.no_grad()
def followed_columns(
    columns: Tensor, outlying: Tensor, z: Tensor, share: Tensor, *, is_working: bool = False
) -> Tensor:
    """Return the (..., d) mask of the columns whose outlying cells the target follows, which shows them to be real.

    A ridge regression on the other rows predicts each row as if its outlying cells were typical. A mistyped cell leaves
    a residual like any other cell's. A real one leaves a residual that grows with the cell, and that is larger than
    the effect of any cell within the column's range.

    Parameters
    ----------
    columns, outlying : (..., d, N), (..., d, N) bool
    z, share : (..., N)
    is_working : bool
        Whether `z` is the working response of a fit that read the outlying cells at the ends of their ranges. A miss
        against the slope is then about the exponential of that on the link's scale.
    """
    has_outlying = outlying.any(-2)
    ordinary = shares_of(share * ~(has_outlying | outlying_targets(z, share)))
    values = torch.cat([z.unsqueeze(-2).expand(*outlying.shape[:-2], -1, -1), columns.expand_as(outlying)], -2)
    values = values - weighted_mean(values, ordinary.unsqueeze(-2))
    covariances, (target, offsets) = gram(values.mT, ordinary), values.tensor_split([1], -2)
    ridge = torch.diag_embed(diagonal(covariances)[..., 1:] / effective_rows(ordinary))
    slopes = solve(covariances[..., 1:, 1:] + ridge, covariances[..., 1:, :1])
    excess = offsets * outlying
    residuals = target - slopes.mT @ (offsets - excess)
    noise = weighted_mean(residuals.square(), ordinary.unsqueeze(-2))
    within = offsets.clamp(*ends(offsets, outlying | (share <= 0).unsqueeze(-2)))
    direction = excess / (excess.square().sum(-1, keepdim=True) + 1e-300).sqrt()
    moved, at_the_end = ((each * direction).sum(-1) for each in (residuals, slopes.mT @ (within * outlying)))
    is_along, size = moved * at_the_end > 0, moved.abs()
    needed = at_the_end.abs() * torch.where(is_along, _PAST_THE_END, _AGAINST_THE_SLOPE)
    return size.where(is_along | (not is_working), size.log1p()) > needed.maximum(_EVIDENT * noise[..., 0].sqrt())


def huber_weights(residuals: Tensor, bound: Tensor) -> Tensor:
    """Return Huber's factor on each row's weight: 1 for a residual within the `bound`, else bound / |residual|."""
    return bound / residuals.abs().maximum(bound)


@dataclass(frozen=True, eq=False)
class Scatter:
    """The trimmed Mahalanobis distance, which tells the rows that lie far from the others in any direction.

    Attributes
    ----------
    centre, whitening : (..., 1, d), (..., d, d)
        The mean and the whitening matrix of the rows that are not far.
        A row's distance is the length of `(row - centre) @ whitening`.
    radius : (..., 1)
        The distance beyond which a new row is far.
    far : (..., N) bool
    """

    centre: Tensor
    whitening: Tensor
    radius: Tensor
    far: Tensor

    @classmethod
    def of(cls, values: Tensor, weight: Tensor, spread: Tensor | float = 1.0, rounds: int = _TRIMMINGS) -> "Scatter":
        """Return the `Scatter` of (..., N, d) `values` with (..., N) weights. A constant column's unit is `spread`.

        Far rows are trimmed and the rest measured again, since the farthest hide the next. The rows are measured at
        most `rounds` times, so with 1 the centre and the whitening are those of all rows. No gradient passes.
        """
        values, weight = values.detach(), weight.detach()
        far = torch.zeros_like(values[..., 0], dtype=torch.bool)
        for _ in range(rounds):
            share = shares_of(weight * ~far)
            centre = share.unsqueeze(-2) @ values
            covariances = gram(values - centre, share)
            varies = diagonal(covariances) > 1e-24 * centre[..., 0, :].square()
            scale = diagonal(covariances).sqrt().where(varies, spread).reciprocal().unsqueeze(-1)
            variances, axes = torch.linalg.eigh(covariances * scale * scale.mT)
            whitening = scale * (axes * variances.clamp(min=THINNEST).rsqrt().unsqueeze(-2)) @ axes.mT
            squares = ((values - centre) @ whitening).square().sum(-1)
            usual = _quantile(squares, 0.95, weight).maximum(varies.sum(-1, keepdim=True).clamp(min=1))
            # In a small table no row can lie very far from a mean that it is part of, so each is left out of it.
            far, before = squares > usual.maximum(_FAR * usual * (1 - share * (1 + squares))), far
            if torch.equal(far, before):
                break
        return cls(centre, whitening, (_FAR * usual).sqrt(), far)

    def distances(self, values: Tensor) -> Tensor:
        """Return the (..., N) Mahalanobis distances of the rows `values` (..., N, d) from the centre."""
        return ((values - self.centre) @ self.whitening).norm(dim=-1)


def _quantile(values: Tensor, level: float, weight: Tensor) -> Tensor:
    """Return the (..., 1) weighted quantile that is one of the values. Rounding does not decide a tie."""
    ordered, order = values.sort(-1)
    below = shares_of(weight).expand_as(values).gather(-1, order).cumsum(-1) < level * (1 - 1e-12)
    return ordered.gather(-1, below.sum(-1, keepdim=True).clamp(max=values.shape[-1] - 1))


def column_units(values: Tensor, share: Tensor) -> Tensor:
    """Return the (..., 1, w) root mean squares of the columns of `values` (..., N, w), or 1 for a column of zeros.

    `share` (..., N) weighs the rows. A cell that is outlying past doubt is read at the end of the others' range. No
    gradient passes.
    """
    values, share = values.detach(), share.detach().unsqueeze(-2)
    ignored = Ranges.of(values.mT, share[..., 0, :], WIDE_GAP).outlying | (share <= 0)
    low, high = (end.mT for end in ends(values.mT, ignored))
    unit = (share @ values.clamp(low, high).square()).sqrt()
    return unit.where(unit > 0, 1)
