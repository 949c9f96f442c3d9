"""Choose the terms that the stages see (§1.1.2), and the points that covers start from."""

import torch
from torch import Tensor

from torch_clr.paper.refit import WORKING_ELEMENTS
from torch_clr.rows.patterns import Rows
from torch_clr.rules.terms import Terms
from torch_clr.support.tensors import along, first_occurrences, take, true_first


@torch.no_grad()
def usable_terms(rows: Rows, terms: Terms, sizes: Tensor, least_size: Tensor) -> Tensor:
    """Return the (..., m) mask of the terms of at least `least_size`.

    Of terms with equal rows, only the first counts.
    """
    large = (sizes > 0) & (sizes >= least_size[..., None])
    if rows.x.dtype != torch.bool:
        return large
    return first_occurrences(terms.sums(rows.x, rows.keys()[..., None, :])[..., 0, :], large)


@torch.no_grad()
def screened_terms(own_loss: Tensor, usable: Tensor, count: int) -> Tensor:
    """Return the (..., count) indices of the terms that list regression is given.

    Half are the terms with the least loss under their own fit. The others are spread evenly over the rest of that
    ranking, since the terms of a good condition need not be among the least noisy.
    """
    ranked = _ranked(own_loss, usable)
    if ranked.shape[-1] <= count:
        return ranked.sort(-1).values
    places, half = torch.arange(count, device=ranked.device), count // 2
    rest = usable.sum(-1, keepdim=True).clamp(min=count) - half
    places = places.where(places < half, half + (places - half) * rest // (count - half))
    return ranked.gather(-1, places).sort(-1).values


def equation_fits(
    rows: Rows, terms: Terms, given: Tensor, fits: Tensor, own_loss: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Replace the least-squares `fits` and `own_loss` of the terms `given` by rough fits of the rows' equation.

    Returns both, and the (..., m) mask of those terms.
    """
    size = max(WORKING_ELEMENTS // rows.mass.numel(), 1)
    parts = [rows.roughly().fit(terms.union(rows.x > 0.5, some[..., None])) for some in given.split(size, -1)]
    coefficients, loss = (
        torch.cat([coefficients for coefficients, _ in parts], -2),
        torch.cat([loss for _, loss in parts], -1),
    )
    return (
        fits.scatter(-2, along(given, coefficients).expand_as(coefficients), coefficients),
        own_loss.scatter(-1, given, loss.detach()),
        torch.zeros_like(own_loss, dtype=torch.bool).scatter(-1, given, True),
    )


def starting_points(sources: list[tuple[Tensor, Tensor, Tensor]], count: int) -> tuple[Tensor, Tensor]:
    """Return at most `count` points and their mask, taken from the sources in turn and kept in the sources' order.

    Each source is (..., S, d) points, their (..., S) mask, and a (..., S) cost by which the lowest go first.
    """
    points = torch.cat([points for points, _, _ in sources], -2)
    valid = torch.cat([mask for _, mask, _ in sources], -1)
    turn = torch.cat([_ranked(cost, mask).argsort(-1) for _, mask, cost in sources], -1)
    valid = valid & (_ranked(turn.double(), valid).argsort(-1) < count)
    return take((points, valid), true_first(valid))


def _ranked(cost: Tensor, among: Tensor) -> Tensor:
    return cost.detach().where(among, torch.inf).argsort(dim=-1, stable=True)
