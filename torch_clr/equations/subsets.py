"""Choose a subset of the predictors from covariances alone. Every equation that selects comes here."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad, threshold

from torch_clr.equations.intercept import diagonal
from torch_clr.losses import solve

PENALTY = 2.0  # the usual `Price.penalty`
MAX_SLOPES = 24  # the most that forward selection takes, unless it is asked for more
_COLLINEAR = 1e-9  # a column of which the chosen ones leave less than this share of the variance adds nothing
_GAIN = 1e-12  # a change must lower the loss by this share of the variance of z
_TIES = 1e-9  # of columns that gain this nearly the same, the first is taken
_STRIDE = 8  # steps between two looks at whether any problem still gains, since each look waits for the device
_LARGE = 3000  # more rows than this don't lower the gain that a slope must bring, so that equations stay short


@dataclass(frozen=True, eq=False)
class Price:
    """How far a predictor must lower the loss to earn its place. The two parts add.

    Attributes
    ----------
    least_gain : (...) or float
        In the units of the loss matrices.
    penalty : float
        The k-th predictor out of d candidates must reach an F statistic of this times log(2d / k), or times 2.
        At an F of 2 the estimated error on new rows just breaks even. The logarithm pays for having chosen the best of
        many, so that few useless predictors get in however many are offered.
    rows, candidates : (...) or None
        The effective number of rows, and d. A `penalty` needs them.
    """

    least_gain: Tensor | float = 0.0
    penalty: float = 0.0
    rows: Tensor | None = None
    candidates: Tensor | None = None

    def at(self, loss: Tensor, slopes: Tensor) -> Tensor:
        """The (..., K) price of the last of so many `slopes`, which leave this `loss`."""
        least = self.least_gain.unsqueeze(-1) if isinstance(self.least_gain, Tensor) else self.least_gain
        if self.rows is None or self.candidates is None:
            return least + torch.zeros_like(loss)
        statistic = self.penalty * (2 * self.candidates.unsqueeze(-1) / slopes.clamp(min=1)).log().clamp(min=2)
        freedom = (self.rows.unsqueeze(-1) - slopes - 1).clamp(_GAIN, _LARGE)
        return least + loss * (statistic / freedom).clamp(max=100).expm1()


@torch.no_grad()
def chosen_slots(covariances: Tensor, price: Price, most: int | None = None, revisions: int = 0) -> Tensor:
    """Forward selection, which goes on while a predictor gains its `price`, alone or together with the next one.

    Parameters
    ----------
    covariances : (..., d + 1, d + 1)
        Of `[-z, y]`, as in `Centred.matrices`, on any scale. A column of variance 0 is never chosen.
    price : Price
    most : int, optional
        The most predictors. By default it is `MAX_SLOPES`.
    revisions : int
        How often a chosen predictor may then be dropped as redundant, or exchanged for a better one.

    Returns
    -------
    slots : (..., K) int64
        Places in the matrix, so that predictor j is j + 1. An empty slot holds 0. The predictors that a problem gets
        don't depend on the other problems of the batch.
    """
    variances = diagonal(covariances := covariances.detach())
    scale = variances.where(variances > 0, 1).rsqrt()
    correlations = covariances * scale[..., :, None] * scale[..., None, :]
    price = replace(price, least_gain=price.least_gain * scale[..., 0].square())
    slots = _added(correlations, price, min(MAX_SLOPES if most is None else most, covariances.shape[-1] - 1))
    for _ in range(revisions if slots.shape[-1] > 1 else 0):
        slots, before = _revised(correlations, price, slots), slots
        if torch.equal(slots, before):
            break
    return slots


def chosen_mask(covariances: Tensor, price: Price, most: int | None = None, revisions: int = 0) -> Tensor:
    """The predictors of `chosen_slots`, as a (..., d) mask."""
    slots = chosen_slots(covariances, price, most, revisions)
    return (slots[..., None] == torch.arange(1, covariances.shape[-1], device=slots.device)).any(-2)


def _added(correlations: Tensor, price: Price, most: int) -> Tensor:
    """Forward selection. Each step takes the column that gains most, and regresses it out of all the others."""
    if not most:
        return correlations[..., 0, :0].long()
    counts = torch.arange(correlations.shape[-1], dtype=correlations.dtype, device=correlations.device)
    # This leaves out z itself, and gives a tie to the first column.
    preference, partial = (1 - _TIES * counts) * (counts > 0), correlations.clone()
    # These two are views, so they follow the updates.
    pull, left = partial[..., :1, :], diagonal(partial).unsqueeze(-2)
    steps: list[tuple[Tensor, Tensor]] = []
    while True:
        for _ in range(min(_STRIDE, most - len(steps))):
            variances = threshold(left, _COLLINEAR, torch.inf)
            gain, place = (pull * pull / variances * preference).max(-1, keepdim=True)
            row = partial.gather(-2, place.expand_as(pull))
            partial -= row.mT * (row / variances.gather(-1, place))
            steps.append((gain, place))
        gains, slots = (torch.cat(each, -1).squeeze(-2) for each in zip(*steps, strict=True))
        gains = gains / preference[slots].clamp(min=_TIES)
        surplus = gains - price.at((1 - gains.cumsum(-1)).clamp(min=_GAIN), counts[1 : len(steps) + 1])
        earned = ((gains > _GAIN) & (surplus + pad(surplus[..., 1:], (0, 1)).clamp(min=0) > 0)).cummin(-1).values
        # The last step has not been judged together with its successor yet.
        if len(steps) == most or not earned[..., -2].any():
            return slots * earned


def _revised(correlations: Tensor, price: Price, slots: Tensor) -> Tensor:
    """The slots after the one removal or exchange that gains most, if any does. All are rated in closed form."""
    used, width = slots > 0, correlations.shape[-1]
    rows = correlations.take_along_dim(slots[..., None], -2) * used[..., None]
    block = rows.take_along_dim(slots[..., None, :], -1) * used[..., None, :]
    solved = solve(block, torch.cat([rows, torch.diag_embed(used.to(rows.dtype))], -1))
    explained, inverse = solved[..., :width], diagonal(solved[..., width:])
    pull = correlations[..., :1, :] - rows[..., :1].mT @ explained
    left = (diagonal(correlations) - (rows * explained).sum(-2))[..., None, :]
    # Exchanging a column for the empty slot saves its price.
    saved = price.at(left[..., 0].clamp(min=_GAIN), used.sum(-1, keepdim=True))[..., None].expand(*slots.shape, 1)
    # Dropping a column gives back to z, and to every other column, the part that it alone explained.
    freed = explained * inverse.where(used, 1).rsqrt()[..., None]
    pull, left = pull + freed[..., :1] * freed, left + freed.square()
    gains = torch.cat([saved, (pull.square() / left).where(left > _COLLINEAR, 0)[..., 1:]], -1)
    gains = ((gains - freed[..., :1].square() * (1 + _TIES)) * used[..., None]).flatten(-2)
    gain = gains.amax(-1, keepdim=True)
    place = (gains >= gain * (1 - _TIES)).byte().argmax(-1, keepdim=True)
    replaced = (gain > _GAIN) & (torch.arange(slots.shape[-1], device=slots.device) == place // width)
    return (place % width).where(replaced, slots)
