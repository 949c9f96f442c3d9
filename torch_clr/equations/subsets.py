"""Choose a subset of the predictors from covariances alone. Every equation that selects comes here."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.intercept import diagonal
from torch_clr.losses import solve
from torch_clr.support.tensors import gathered

PENALTY = 2.0  # the usual `Price.penalty`
_COLLINEAR = 1e-9  # a column of which the chosen ones leave less than this share of the variance adds nothing
# Columns that nearly coincide on one segment's rows may part on its next row, so there a term must have this much left.
_COLLINEAR_IN_A_SEGMENT = 1e-3
_GAIN = 1e-12  # a change must lower the loss by this share of the variance of z
_TIES = 1e-9  # of columns that gain this nearly the same, the first is taken
_STRIDE = 8  # steps between two looks at whether any problem still gains, since each look waits for the device
_FEW_TERMS = 128  # the covariances of so few terms cost less all at once than a row at a time
LARGE = 3000  # more rows than this don't lower the gain that a slope must bring, so that equations stay short


@dataclass(frozen=True, eq=False)
class Covariances:
    """The covariances of the target and of all candidate terms. Their rows are worked out only when they are needed.

    A term is one of D columns on the rows of one of A scopes, and 0 on the other rows. A scope is a set of segments.
    The term of column j in scope a has the place a D + j. The target is the term at place 0.

    Attributes
    ----------
    products : (..., S, D, D)
        The columns' sums of products within each of S segments.
    scopes : (A, S)
        1 where a scope includes a segment. The first scope includes all.
    explained : tuple of two (..., F, A D), optional
        The covariances are the products less `first.mT @ second`, which is the part that other effects explain.
    table : (..., A D, A D), optional
        All the covariances.
    """

    products: Tensor
    scopes: Tensor
    explained: tuple[Tensor, Tensor] | None = None
    table: Tensor | None = None

    @cached_property
    def squares(self) -> Tensor:
        """Return each term's (..., 1, A D) sum of squares, before any of it is explained."""
        return (self.scopes @ diagonal(self.products)).flatten(-2).unsqueeze(-2)

    @cached_property
    def variances(self) -> Tensor:
        """Return the (..., 1, A D) diagonal of the covariances."""
        return self.squares if self.explained is None else self.squares - torch.mul(*self.explained).sum(-2, True)

    @property
    def varies(self) -> Tensor:
        """Return the (..., 1, A D) mask of the terms that are not wholly explained."""
        return self.variances > _COLLINEAR * self.squares

    def rows(self, places: Tensor) -> Tensor:
        """Return the (..., K, A D) covariances of the terms at the (..., K, 1) indices `places` with all terms."""
        return self._worked_out(places) if self.table is None else gathered(self.table, places, -2)

    def tabulated(self) -> "Covariances":
        """Return a copy that holds the whole covariance matrix, or these covariances if the terms are many."""
        if (count := len(self.scopes) * self.products.shape[-1]) > _FEW_TERMS:
            return self
        return replace(self, table=self._worked_out(torch.arange(count, device=self.scopes.device).unsqueeze(-1)))

    def _worked_out(self, places: Tensor) -> Tensor:
        """Return what `rows` does, computed from the `products` and not read from the `table`."""
        if len(self.scopes) == 1:
            rows = gathered(self.products[..., 0, :, :], places, -2)
        else:
            width = self.products.shape[-1]
            by_segment = gathered(self.products, (places % width).unsqueeze(-3), -2).transpose(-2, -3)
            rows = (self.scopes[places // width] * self.scopes @ by_segment).flatten(-2)
        if self.explained is None:
            return rows
        return rows - gathered(self.explained[0], places.mT, -1).mT @ self.explained[1]

    def less(self, first: Tensor, second: Tensor) -> "Covariances":
        """Return these covariances less `first.mT @ second`."""
        if self.explained is not None:
            first, second = (torch.cat(both, -2) for both in zip(self.explained, (first, second), strict=True))
        return replace(self, explained=(first, second), table=None)

    def given(self, slots: Tensor) -> "Covariances":
        """Return the partial covariances, given the terms at the (..., K) indices `slots`. An index of 0 is padding."""
        rows, block = _among(self, slots)
        return self.less(rows, solve(block, rows))


@dataclass(frozen=True, eq=False)
class Price:
    """The drop in squared error that a term must bring to be selected, by an F-test. By default any drop is enough.

    Attributes
    ----------
    penalty : float
        The k-th term out of d candidates must reach an F statistic of this times log(2d / k), or times 2.
        At an F of 2 the estimated error on new rows just breaks even. The logarithm pays for having chosen the best of
        many, so that few useless predictors get in however many are offered.
    rows, candidates : (..., 1) or None
        The effective number of rows, and d. A `penalty` needs them.
    surcharges : (A D,) or None
        What each term must add to that F statistic.
    added_loss : (..., 1) or float
        Counts as a part of the loss that remains, when the F statistic estimates the noise.
    signs : (A D,) or None
        A term gains nothing if its coefficient would have the opposite of this sign.
    """

    penalty: float = 0.0
    rows: Tensor | None = None
    candidates: Tensor | None = None
    surcharges: Tensor | None = None
    added_loss: Tensor | float = 0.0
    signs: Tensor | None = None

    def at(self, loss: Tensor, counts: Tensor, slots: Tensor) -> Tensor:
        """Return the drop in squared error that each term at the (..., K) `slots` must bring to be selected.

        Each is priced as the last of `counts` chosen terms, which together leave the squared error `loss`.
        """
        if self.rows is None or self.candidates is None:
            return torch.zeros_like(slots, dtype=loss.dtype)
        statistic = self.penalty * (2 * self.candidates / counts.clamp(min=1)).log().clamp(min=2)
        statistic = statistic + (torch.zeros_like(slots) if self.surcharges is None else self.surcharges[slots])
        freedom = (self.rows - counts - 1).clamp(_GAIN, LARGE)
        return (loss + self.added_loss) * (statistic / freedom).clamp(max=100).expm1()

    @cached_property
    def handicaps(self) -> Tensor | None:
        """Return the (..., 1, A D) `surcharges` as shares of the remaining loss, or None if there are none."""
        if self.surcharges is None or self.rows is None:
            return None
        return self.surcharges / self.rows.clamp(max=LARGE).unsqueeze(-1)


@torch.no_grad()
def chosen_slots(covariances: Covariances, price: Price, most: int, revisions: int = 0) -> Tensor:
    """Return the indices of terms chosen by forward selection, while each gains its `price`, alone or with the next.

    Parameters
    ----------
    covariances : Covariances
        On any scale. A column of variance 0 is never chosen.
    price : Price
    most : int
        The most terms.
    revisions : int
        How often a chosen term may then be dropped as redundant, or exchanged for a better one.

    Returns
    -------
    slots : (..., K) int64
        The places of the terms, so that predictor j in the first scope is j + 1. An empty slot holds 0. The terms that
        a problem gets don't depend on the other problems of the batch.
    """
    covariances = covariances.tabulated()
    floors, width = _COLLINEAR * covariances.squares, covariances.products.shape[-1]
    floors[..., width:] += _COLLINEAR_IN_A_SEGMENT * covariances.variances[..., width:].clamp(min=0)
    floors[..., ::width] = torch.inf  # the target is no candidate in any scope
    slots = _added(covariances, floors, price, min(most, floors.shape[-1] - 1))
    for _ in range(revisions if slots.shape[-1] > 1 else 0):
        slots, before = _revised(covariances, floors, price, slots), slots
        if torch.equal(slots, before):
            break
    return slots


def chosen_mask(covariances: Tensor, price: Price, most: int, revisions: int = 0) -> Tensor:
    """Return the predictors of `chosen_slots` as a (..., d) mask, for the covariances of `[-z, y]` as a tensor."""
    in_one_scope = Covariances(covariances.detach().unsqueeze(-3), covariances.new_ones(1, 1))
    slots = chosen_slots(in_one_scope, price, most, revisions)
    return (slots[..., None] == torch.arange(1, covariances.shape[-1], device=slots.device)).any(-2)


def _added(covariances: Covariances, floors: Tensor, price: Price, most: int) -> Tensor:
    """Return the (..., K) indices of at most `most` terms chosen by forward selection, with 0 for an empty slot.

    Each step takes the term that gains most, among those whose unexplained variance is above their `floors`.
    """
    left = covariances.variances.clone()
    if not most:
        return left[..., 0, :0].long()
    counts = torch.arange(left.shape[-1], dtype=left.dtype, device=left.device)
    pull = covariances.rows(torch.zeros_like(left[..., :1], dtype=torch.int64)).clone()
    factor, preference = left.new_empty(*left.shape[:-2], most, left.shape[-1]), 1 - _TIES * counts
    # The loss is a view, so it follows the updates.
    loss, total = left[..., :1], left[..., 0, :1].clone()
    places: list[Tensor] = []
    never = left.new_full((), torch.inf)
    while True:
        for step in range(len(places), min(len(places) + _STRIDE, most)):
            variances = left.where(left > floors, never)
            if price.signs is not None:
                variances = variances.where(pull * price.signs >= 0, never)
            gains = pull * pull / variances * preference
            if price.handicaps is not None:
                gains.addcmul_(price.handicaps, loss, value=-1)
            place, earlier = gains.argmax(-1, keepdim=True), factor.narrow(-2, 0, step)
            row = covariances.rows(place) - earlier.gather(-1, place.expand(*earlier.shape[:-1], 1)).mT @ earlier
            factor.narrow(-2, step, 1).copy_(row.div_(variances.gather(-1, place).sqrt_()))
            pull.addcmul_(row.narrow(-1, 0, 1), row, value=-1)
            left.addcmul_(row, row, value=-1)
            places.append(place)
        gains, slots, least = factor[..., : len(places), 0].square(), torch.cat(places, -1)[..., 0, :], _GAIN * total
        surplus = gains - price.at((total - gains.cumsum(-1)).maximum(least), counts[1 : len(places) + 1], slots)
        earned = ((gains > least) & (surplus + pad(surplus[..., 1:], (0, 1)).clamp(min=0) > 0)).cummin(-1).values
        # The last step has not been judged together with its successor yet.
        if len(places) == most or not earned[..., -2].any():
            return slots * earned


def _revised(covariances: Covariances, floors: Tensor, price: Price, slots: Tensor) -> Tensor:
    """Return the (..., K) indices `slots` after the one removal or exchange of a term that gains most, if any does.

    A removed term leaves a 0. A term may enter only if its unexplained variance is above its entry in `floors`.
    """
    used, width, least = slots > 0, floors.shape[-1], _GAIN * covariances.variances[..., 0]
    rows, block = _among(covariances, slots)
    solved = solve(block, torch.cat([rows, torch.diag_embed(used.to(rows.dtype))], -1))
    explained, inverse = solved[..., :width], diagonal(solved[..., width:])
    pull = covariances.rows(torch.zeros_like(slots[..., :1, None])) - rows[..., :1].mT @ explained
    left = covariances.variances - (rows * explained).sum(-2, keepdim=True)
    loss = left[..., 0].maximum(least)
    # Exchanging a term for the empty slot saves its price.
    saved = price.at(loss, used.sum(-1, keepdim=True), slots)[..., None]
    # Dropping a term gives back to z, and to every other term, the part that it alone explained.
    freed = explained * inverse.where(used, 1).rsqrt()[..., None]
    pull, left = pull + freed[..., :1] * freed, left + freed.square()
    is_allowed = left > floors if price.signs is None else (left > floors) & (pull * price.signs >= 0)
    gains = (pull.square() / left).where(is_allowed, -torch.inf)
    if price.handicaps is not None:
        gains = gains + (gathered(price.handicaps, slots[..., None], -1) - price.handicaps) * loss[..., None]
    gains = torch.cat([saved, gains[..., 1:]], -1) - freed[..., :1].square() * (1 + _TIES)
    gains = gains.where(used[..., None], 0).flatten(-2)
    gain = gains.amax(-1, keepdim=True)
    place = (gains >= gain * (1 - _TIES)).byte().argmax(-1, keepdim=True)
    replaced = (gain > least) & (torch.arange(slots.shape[-1], device=slots.device) == place // width)
    return (place % width).where(replaced, slots)


def _among(covariances: Covariances, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Return the covariances of the terms at `slots` with all terms, (..., K, A D), and with each other, (..., K, K).

    An empty slot gives zeros.
    """
    used = (slots > 0).unsqueeze(-1)
    rows = covariances.rows(slots.unsqueeze(-1)) * used
    return rows, gathered(rows, slots.unsqueeze(-2), -1) * used.mT
