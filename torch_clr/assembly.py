"""Rank and pad the fits into a `Result`, and say what went wrong."""

import warnings

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.logic.terms import Terms
from torch_clr.results import Result, Status
from torch_clr.stages.list_regression import RegressionList
from torch_clr.stages.refit import Fits
from torch_clr.support.notices import FitWarning
from torch_clr.support.records import map_tensors, take

_ADVICE = {
    Status.NOT_CONVERGED: "a soft-regression solve did not converge, so the starts may be poor: "
    "give the solver more steps, or try the other one",
    Status.TRACE_BOUND_MISSED: "Algorithm 1 stopped above its bound on the trace: raise radius or trace_factor",
    Status.EMPTY_LIST: "list regression returned an empty list, so the search went on from the per-term fits: "
    "no group of terms that large agrees on one rule. Lower mu or raise final_radius",
    Status.COVERAGE_MISSED: "no condition reached the coverage mu: lower mu, or loosen the cover's settings",
}


def assemble(
    fits: Fits,
    terms: Terms,
    listed: RegressionList,
    length: int,
    searched_rows: int,
    dtype: torch.dtype,
    membership: Tensor | None = None,
) -> Result:
    """Fits that miss the coverage are kept only if all do."""
    order = fits.ranking()[..., :length]
    valid = take(fits.valid & (fits.reached | ~(fits.reached & fits.valid).any(-1, keepdim=True)), order)
    valid = pad(valid, (0, length - order.shape[-1]))
    fits, membership = take((fits, membership), pad(order, (0, length - order.shape[-1])).where(valid, order[..., :1]))
    status = (
        ~listed.converged * Status.NOT_CONVERGED.value
        + ~listed.bound_met * Status.TRACE_BOUND_MISSED.value
        + ~listed.valid.any(-1) * Status.EMPTY_LIST.value
        + ~fits.reached[..., 0] * Status.COVERAGE_MISSED.value
    )
    result = Result(
        fits.weights,
        fits.loss,
        fits.coverage,
        valid,
        status,
        fits.start,
        fits.chosen,
        terms,
        listed,
        searched_rows,
        membership,
    )
    return map_tensors(lambda values: values.to(dtype) if values.is_floating_point() else values, result)


def warn_about(status: Tensor, sketch_unused: bool) -> None:
    messages = ["sketch was not used: x has too many patterns to sum the rows by pattern"] if sketch_unused else []
    status = status.cpu()
    for flag, advice in _ADVICE.items():
        if places := (status & flag.value).nonzero().tolist():
            items = ", ".join(str(place[0] if len(place) == 1 else tuple(place)) for place in places[:5])
            messages.append(advice + (f" ({len(places)} of the batch, from item {items})" if status.ndim else ""))
    for message in messages:
        warnings.warn(message, FitWarning, stacklevel=2)
