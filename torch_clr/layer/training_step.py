"""One training call: the loss that it hands to the optimiser, and its exact repetition under checkpointing."""

from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from torch_clr.rules.literals import PackedTerms
from torch_clr.rules.prediction import coverage_charge, soft_or
from torch_clr.rules.thresholds import column_spreads

_REMEMBERED = 64  # training calls
_TOLERANCE = 1e-3  # kernels that are not deterministic give a recomputed batch slightly other features
SOLVE_EVERY = 4  # steps. The solve and the penalty on collapse cost as much as all else in a step
_PRIOR_ROWS = 2  # rows with the running error that join a batch's own, so that a batch with few has a sound mean
_SMALL_VARIANCE = 1e-2  # a direction of the features with less variance than this counts as collapsing
_NO_VARIANCE = 1e-8
_TINY = 1e-200


@dataclass(eq=False)
class Step:
    """All that the output of a training call depends on, besides its arguments.

    Attributes
    ----------
    fingerprint : Tensor
        The sum of the absolute values in each column of the batch, by which a repeated call is recognised.
    coefficients, errors : (2, d + 1, T), (2,)
        The fits on the covered rows and on all rows, and their running mean costs.
    penalises_collapse : bool
        Whether the gradient has the penalty on features that collapse.
    replayed_in : int
        The number of the backward pass that last repeated this step, or -1 if none has.
    """

    fingerprint: Tensor
    terms: PackedTerms
    coefficients: Tensor
    errors: Tensor
    width: float | None
    penalises_collapse: bool
    replayed_in: int = -1


class RecentSteps:
    """The last training calls. A copy or a pickle of the layer starts without them."""

    def __init__(self) -> None:
        self._steps: deque[Step] = deque(maxlen=_REMEMBERED)

    def add(self, step: Step) -> None:
        self._steps.appendleft(step)

    def repeated(self, fingerprint: Tensor) -> Step | None:
        """Return the earlier step that a call repeats under activation checkpointing, or None outside a backward pass.

        The step is found by its batch's `fingerprint`, and is marked as replayed. Among calls with the same batch the
        latest is taken first, as in the backward pass. A batch that matches no step raises a NotImplementedError.
        """
        if not ModuleTracker().is_bw:
            return None
        # torch has no public way to tell one backward pass from the next. Only checkpointing reaches this line.
        backward_pass = torch._C._current_graph_task_id()
        steps = sorted(self._steps, key=lambda step: step.replayed_in == backward_pass)
        gaps = [_gap(step.fingerprint, fingerprint) for step in steps]
        if min(gaps, default=1) > _TOLERANCE:
            raise NotImplementedError(
                f"the layer was called in a backward pass, on a batch that is not among its last {_REMEMBERED}: under "
                "activation checkpointing, call backward() sooner, or checkpoint only the network before the layer"
            )
        step = steps[gaps.index(min(gaps))]
        step.replayed_in = backward_pass
        return step

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return RecentSteps, ()


def _gap(first: Tensor, second: Tensor) -> float:
    """Return the largest relative difference between the entries of two fingerprints."""
    return float(((first - second).abs() / (first + second)).nan_to_num(0).max())


def soft_membership(step: Step, x: Tensor, covered: Tensor) -> Tensor:
    """Return each row's membership of the step's condition, in [0, 1]. Without a `step.width`, return `covered`."""
    return covered if step.width is None else soft_or(step.terms.soft(x, step.width * column_spreads(x.double())))


def step_loss(
    step: Step, costs: Tensor, mass: Tensor, features: Tensor, mu: float, outside: float, spread: float
) -> Tensor:
    """Return the layer's scalar training loss.

    `costs` and `mass` (2, N) are the rows' costs and weights, first under the fit on the covered rows and then under
    that on all rows. The loss is a geometric mean of the two errors, in which the second has the weight `outside`. With
    soft thresholds it grows if less than the share `mu` is covered. Every few steps its gradient, but not its value,
    also has a penalty of strength `spread` on `features` that lose their variance.
    """
    loss = _balanced_error(costs, mass, step.errors, outside)
    if step.width is not None:
        coverage = (mass[0].sum() / mass[1].sum().clamp(min=_TINY)).where(mass[1].any(), 1)
        loss = loss * (1 + coverage_charge(coverage, mu, step.width))
    if step.penalises_collapse:
        # This adds a gradient and no value, so that the loss stays an error that can be read and compared.
        collapsed = _collapse(features)
        loss = loss + SOLVE_EVERY * spread * loss.detach() * (collapsed - collapsed.detach())
    return loss


def _balanced_error(costs: Tensor, mass: Tensor, running: Tensor, outside: float) -> Tensor:
    """Return the geometric mean of the errors on the covered rows and on all rows. `outside` weights the second.

    `costs` and `mass` (2, N) are the rows' costs and weights for the two. Each error is shrunk slightly towards its
    `running` (2,) value. The gradient is that of each error divided by its own value, so the large error of all rows
    can't drown the other.
    """
    sizes = mass.sum(-1)
    prior = sizes[1] * (_PRIOR_ROWS / max(mass.shape[1], 1)) + _TINY
    errors = torch.linalg.vecdot(costs, mass).addcmul(prior, running) / (sizes + prior)
    covered, everywhere = (errors + _TINY).log()
    return covered.lerp(everywhere, outside).exp()


def _collapse(features: Tensor) -> Tensor:
    """Return the mean of log(1 + 0.01 / variance) over the principal directions of (N, d) features.

    Least squares is indifferent to features that shrink or become collinear. This penalises them, and is near 0 for
    features that are well spread.
    """
    centred = features - features.mean(0)
    covariance = centred.mT @ centred / len(features)
    rounding = 1e-12 * covariance.detach().diagonal()
    floors = torch.stack([rounding + _SMALL_VARIANCE, rounding + _NO_VARIANCE])
    wide, narrow = torch.linalg.slogdet(covariance + torch.diag_embed(floors)).logabsdet
    return (wide - narrow) / features.shape[1]
