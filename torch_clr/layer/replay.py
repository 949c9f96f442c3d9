"""Let a training call be repeated exactly, since activation checkpointing calls the layer again going backward."""

from collections import deque
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_clr.rules.literals import PackedTerms

_REMEMBERED = 64  # training calls
_TOLERANCE = 1e-3  # kernels that are not deterministic give a recomputed batch slightly other features


@dataclass(eq=False)
class Step:
    """All that the output of a training call depends on, besides its arguments.

    Attributes
    ----------
    fingerprint : Tensor
        The sum of the absolute values in each column of the batch.
    penalises_collapse : bool
        Whether the gradient has the penalty on features that collapse.
    replayed_in : int
        The backward pass that last repeated this step.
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
        """Return the earlier step that this batch repeats, during a backward pass. At other times return None.

        Among calls with the same batch it takes the latest first, as the backward pass does.
        """
        # The same test as `torch.utils.module_tracker.ModuleTracker.is_bw`, which does not give the pass's number.
        if (backward_pass := torch._C._current_graph_task_id()) == -1:
            return None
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
    return float(((first - second).abs() / (first + second)).nan_to_num(0).max())
