"""The loss that the layer hands to the optimiser."""

import torch
from torch import Tensor

_PRIOR_ROWS = 2  # rows with the running error that join a batch's own, so that a batch with few has a sound mean
_SMALL_VARIANCE = 1e-2  # a direction of the features with less variance than this counts as collapsing
_NO_VARIANCE = 1e-8
_TINY = 1e-200


def balanced_error(costs: Tensor, mass: Tensor, running: Tensor, outside: float) -> Tensor:
    """The weighted geometric mean of the errors on the covered rows and on all rows.

    Its gradient is that of each error divided by its own value, so the large error of all rows can't drown the other.
    `costs` and `mass` are (2, N), and `running` holds the (2,) running errors.
    """
    sizes = mass.sum(-1)
    prior = sizes[1] * (_PRIOR_ROWS / max(mass.shape[1], 1)) + _TINY
    errors = torch.linalg.vecdot(costs, mass).addcmul(prior, running) / (sizes + prior)
    covered, everywhere = (errors + _TINY).log()
    return covered.lerp(everywhere, outside).exp()


def collapse(features: Tensor) -> Tensor:
    """The mean of log(1 + 0.01 / variance) over the principal directions of (N, d) features.

    Least squares doesn't mind features that shrink or merge. This does, and leaves well-spread ones alone.
    """
    centred = features - features.mean(0)
    covariance = centred.mT @ centred / len(features)
    rounding = 1e-12 * covariance.detach().diagonal()
    floors = torch.stack([rounding + _SMALL_VARIANCE, rounding + _NO_VARIANCE])
    wide, narrow = torch.linalg.slogdet(covariance + torch.diag_embed(floors)).logabsdet
    return (wide - narrow) / features.shape[1]
