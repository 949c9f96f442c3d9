"""The flags that say what went wrong with a problem, and their warnings."""

import enum
from collections.abc import Mapping

import torch
from torch import Tensor

from torch_clr.stored.pickles import public
from torch_clr.support.notices import warn_if_outermost


@public("torch_clr")
class Status(enum.IntFlag):
    """What went wrong with a problem. A result's `status` holds these flags as integers, and each also warns.

    Under any flag but `OVERFLOW`, the losses and coverages are still exact.

    Attributes
    ----------
    NOT_CONVERGED, TRACE_BOUND_MISSED
        An SDP went unsolved, or Algorithm 1 ended above its bound on the ellipsoid's trace.
    EMPTY_LIST
        No heavy group of terms agrees on an equation, so the covers started from the terms' own fits.
    POOR_LIST
        Neither the list nor a candidate fits a share `mu` of the rows to within their noise.
    COVERAGE_MISSED
        No condition reached `mu`.
    OVERFLOW
        A loss or a coefficient is too large for the inputs' dtype.
    FITTED_ON_SAMPLE
        The equation can't be fitted from sums, so its coefficients are those of the rows that were searched.
    MU_RAISED
        The search covered more than `mu`, to have two more rows than the equation has unknowns.
    SCREENED
        `x` or `y` is wide, so the search kept to its most promising columns.
    """

    OK = 0
    NOT_CONVERGED = 1
    TRACE_BOUND_MISSED = 2
    EMPTY_LIST = 4
    COVERAGE_MISSED = 8
    OVERFLOW = 16
    FITTED_ON_SAMPLE = 32
    MU_RAISED = 64
    SCREENED = 128
    POOR_LIST = 256


def status_of(flags: Mapping[Status, Tensor | bool], like: Tensor) -> Tensor:
    """Return an int64 tensor of the shape of `like`, which combines the `Status` flags whose masks in `flags` are true.

    A plain bool in place of a mask applies to the whole batch.
    """
    status = torch.zeros_like(like, dtype=torch.int64)
    for flag, is_set in flags.items():
        status = status + is_set * flag.value
    return status


def warn_of_flags(status: Tensor, advice: Mapping[Status, str]) -> None:
    """Warn with the text in `advice`, once for each flag that is set in `status`, and name the first few such problems.

    Inside `reported_by_caller` nothing is issued.
    """
    status = status.cpu()
    for flag, words in advice.items():
        if places := (status & flag.value).nonzero().tolist():
            items = ", ".join(str(place[0] if len(place) == 1 else tuple(place)) for place in places[:5])
            where = f" ({len(places)} of the batch, from item {items})" if status.ndim else ""
            warn_if_outermost(words + where)
