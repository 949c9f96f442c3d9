"""Families whose target is a class: one of two, or one of several."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from torch_clr.families.family import Family, times_own_log
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require

# The working response divides by the curvature, which vanishes on a row whose prediction is certain.
_LEAST_CURVATURE = 1e-10


@public("torch_clr.families", weights_only=True)
class Binary(Family):
    """An event, coded as 1, or its absence, coded as 0. The equations give the log-odds, as in logistic regression."""

    name, link_text, inverse_sql = "binary", "log-odds({})", "1 / (1 + EXP(-x))"
    is_quadratic, has_events = False, True
    requirement = "from 0 to 1"
    error_name, ratio_name = "mean deviance", "odds ratio"

    def link(self, z: Tensor) -> Tensor:
        return z.logit()

    def inverse(self, linear: Tensor) -> Tensor:
        return linear.sigmoid()

    def accepts(self, z: Tensor) -> Tensor:
        return (z >= 0) & (z <= 1)

    def deviance(self, linear: Tensor, z: Tensor) -> Tensor:
        z = z.to(linear.dtype)
        return 2 * (times_own_log(z) + times_own_log(1 - z) - z * logsigmoid(linear) - (1 - z) * logsigmoid(-linear))

    def working(self, linear: Tensor, z: Tensor, observed: bool = False) -> tuple[Tensor, Tensor]:
        return _newton_step(linear, linear.sigmoid(), z.to(linear.dtype))


@public("torch_clr.families", weights_only=True)
class Multinomial(Family):
    """One of T classes, labelled 0 to T − 1. There is an equation for each, and their softmax is the prediction.

    `linear` is (..., N, T) and `z` is (..., N). A Newton step takes each class by itself, with the diagonal of the
    curvature.
    """

    name, link_text = "multinomial", "score({})"
    is_quadratic, has_classes = False, True
    requirement = "a class label, counted from 0,"
    error_name = "mean deviance"

    def link(self, z: Tensor) -> Tensor:
        return z.log()

    def inverse(self, linear: Tensor) -> Tensor:
        return linear.softmax(-1)

    def accepts(self, z: Tensor) -> Tensor:
        return (z >= 0) & (z == z.long())

    def deviance(self, linear: Tensor, z: Tensor) -> Tensor:
        return -2 * linear.log_softmax(-1).where(_indicators(linear, z), 0).sum(-1)

    def working(self, linear: Tensor, z: Tensor, observed: bool = False) -> tuple[Tensor, Tensor]:
        return _newton_step(linear, linear.softmax(-1), _indicators(linear, z).to(linear.dtype))


def _indicators(linear: Tensor, z: Tensor) -> Tensor:
    classes = linear.shape[-1]
    if not torch.compiler.is_compiling():
        require(z < classes, "z", z, f"a class label from 0 to {classes - 1}")
    return z[..., None] == torch.arange(classes, device=z.device)


def _newton_step(linear: Tensor, probability: Tensor, outcome: Tensor) -> tuple[Tensor, Tensor]:
    curvature = (probability * (1 - probability)).clamp(min=_LEAST_CURVATURE)
    response = linear + (outcome - probability) / curvature
    return response, curvature.expand_as(response)
