"""Fit on the covered rows, cover again, and repeat."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torch_clr.equations.quadratic import is_least_squares
from torch_clr.paper.covers import ROUNDING, Covering, packed
from torch_clr.rows.patterns import Rows
from torch_clr.rules.terms import Terms
from torch_clr.stored.pickles import public, stored_part
from torch_clr.support.checks import require_count
from torch_clr.support.tensors import Record, along, first_occurrences, map_tensors, take, true_first

Cover = Callable[[Rows, Terms, Tensor, Tensor | float, Tensor | None], Covering]
WORKING_ELEMENTS = 2**22


@stored_part
@dataclass(frozen=True, eq=False)
class Fits:
    """K candidate conditions, each with the linear equation that was fitted on its rows.

    Attributes
    ----------
    weights, start : (..., K, d)
        The equation's coefficients, and the coefficients that its search started from.
    loss, coverage, target : (..., K)
        `target` is the coverage that the cover set out to reach.
    chosen : (..., K, T) int64
        Indices of each condition's terms, padded with -1.
    valid : (..., K) bool
        False for padding, and for a condition with the rows of another.
    """

    weights: Tensor
    start: Tensor
    loss: Tensor
    coverage: Tensor
    target: Tensor
    chosen: Tensor
    valid: Tensor

    @property
    def reached(self) -> Tensor:
        """Whether each condition has its target coverage, to within rounding."""
        return self.coverage >= self.target * (1 - 2 * ROUNDING)

    def ranking(self) -> Tensor:
        """Return the (..., K) indices of the fits, best first.

        Those that reach the coverage are ranked by loss, and the others follow by coverage. Invalid fits are last.
        """
        order = self.loss.where(self.reached, -self.coverage).argsort(dim=-1, stable=True)
        tier = 2 * ~self.valid + ~self.reached
        return order.gather(-1, tier.gather(-1, order).argsort(dim=-1, stable=True))


@public("torch_clr")
class Refit(nn.Module):
    """From each starting equation, alternate a cover with a fit on the covered rows, for as long as the loss falls.

    The coefficients and losses are differentiable in the rows, with the conditions held fixed.

    Parameters
    ----------
    max_rounds : int
        The most rounds of a cover and a fit. 0 covers once and keeps each start's coefficients, as the paper does.
    """

    def __init__(self, max_rounds: int = 10) -> None:
        super().__init__()
        require_count("max_rounds", max_rounds, least=0)
        self.max_rounds = max_rounds

    def forward(
        self,
        cover: Cover,
        rows: Rows,
        terms: Terms,
        starts: Tensor,
        mu: Tensor | float,
        allowed: Tensor | None = None,
        *,
        valid: Tensor | None = None,
        keep: int = 20,
    ) -> Fits:
        """Return the best `keep` distinct fits, best first, from the (..., S, d) starting coefficients `starts`.

        `valid` (..., S) marks the starts to use, and `allowed` (..., m) the terms that a condition may have. `mu` is
        the share of the rows to cover.
        """
        valid = torch.ones_like(starts[..., 0], dtype=torch.bool) if valid is None else valid
        size = max(WORKING_ELEMENTS // rows.mass.numel(), 1)
        rough, refits = rows.roughly(), self.max_rounds > 0

        def one_round(points: Tensor, valid: Tensor) -> tuple[Fits, Tensor]:
            parts = []
            for some, real in zip(points.split(size, -2), valid.split(size, -1), strict=True):
                parts.append(fitted(rough, terms, cover(rows, terms, some, mu, allowed), some, real, refits))
            return _joined(parts, valid.ndim - 1)

        with torch.no_grad():
            best = self._descend(one_round, starts.double(), valid)
        order = best.ranking()[..., :keep]
        kept = take(best, order)
        covering = Covering(packed(kept.chosen), kept.target[..., 0])
        return fitted(rows, terms, covering, take(starts.double(), order), kept.valid, refits)[0]

    def _descend(
        self, one_round: Callable[[Tensor, Tensor], tuple[Fits, Tensor]], starts: Tensor, valid: Tensor
    ) -> Fits:
        """Return each start's best fit, from repeating `one_round` of a cover and a refit until it stops improving.

        `one_round(coefficients, valid)` gives the fits, and a hash of each one's rows. A fit that comes to cover the
        same rows as an earlier one stops, and is marked as not valid.
        """
        best, fingerprints = one_round(starts, valid)
        active = valid = first_occurrences(fingerprints, valid)
        for _ in range(self.max_rounds - 1):
            if not active.any():
                break
            # Only the active fits go round again. They keep their order, so a running count finds each one's own.
            found = one_round(*take((best.weights, active), true_first(active)))
            fits, _ = found = take(found, (active.cumsum(-1) - 1).clamp(min=0))
            lower = (fits.loss < best.loss * (1 - ROUNDING)) & (fits.reached == best.reached)
            active = active & (lower | (fits.reached & ~best.reached))
            best, fingerprints = _where(active, found, (best, fingerprints))
            valid = first_occurrences(fingerprints, valid)
            active = active & valid
        return replace(best, valid=valid)


def fitted(
    rows: Rows, terms: Terms, covering: Covering, starts: Tensor, valid: Tensor, refits: bool = True
) -> tuple[Fits, Tensor]:
    """Fit an equation on each condition's rows. Return the `Fits`, and a (..., K) hash of each one's set of rows.

    Without `refits`, each start stays the equation and is only measured.
    """
    covered = terms.union(rows.x, covering.chosen)
    fingerprints = rows.fingerprints(covered)
    if refits and not is_least_squares(rows.equation):
        # Such a fit reads every row, and many starts lead to the same rows.
        distinct = true_first(first_occurrences(fingerprints, torch.ones_like(valid)))
        twin = (fingerprints[..., None] == take(fingerprints, distinct)[..., None, :]).byte().argmax(-1)
        coefficients, loss = take(rows.fit(take(covered, distinct)), twin)
    else:
        coefficients, loss = rows.fit(covered, None if refits else starts)
    target = covering.target[..., None].expand_as(loss)
    return Fits(coefficients, starts, loss, rows.share(covered), target, covering.chosen, valid), fingerprints


def together(rows: Rows, terms: Terms, *lists: Fits) -> Fits:
    """Concatenate several lists of fits. Of the fits with the same rows, only the first stays valid."""
    fits = _joined(lists, lists[0].valid.ndim - 1)
    return replace(fits, valid=first_occurrences(rows.fingerprints(terms.union(rows.x, fits.chosen)), fits.valid))


def _joined(parts: Sequence[Record], dim: int) -> Record:
    return map_tensors(lambda *tensors: torch.cat(_widened(tensors), dim), *parts)


def _where(mask: Tensor, new: tuple[Fits, Tensor], old: tuple[Fits, Tensor]) -> tuple[Fits, Tensor]:
    def choose(*pair: Tensor) -> Tensor:
        first, second = _widened(pair)
        return first.where(along(mask, first), second)

    return map_tensors(choose, new, old)


def _widened(tensors: tuple[Tensor, ...]) -> list[Tensor]:
    """Pad int64 tensors of term indices with -1 to one length. Tensors of any other dtype are returned unchanged."""
    if tensors[0].dtype != torch.int64:
        return list(tensors)
    width = max(tensor.shape[-1] for tensor in tensors)
    return [pad(tensor, (0, width - tensor.shape[-1]), value=-1) for tensor in tensors]
