"""Count a call's operations, and the times that it would make the host wait for a GPU. No GPU is needed."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

# Operations that give the host a value, whose result has a shape that depends on values, or that check for an error.
_WAITING = {
    *("item", "is_nonzero", "_local_scalar_dense", "equal"),
    *("nonzero", "nonzero_numpy", "argwhere", "masked_select", "bincount", "repeat_interleave", "one_hot"),
    *("_unique2", "unique_dim", "unique_consecutive"),
    *("linalg_eigh", "linalg_eigvalsh", "_linalg_eigh", "_linalg_svd", "_linalg_check_errors"),
    *("linalg_solve", "linalg_cholesky", "linalg_inv"),
}
_COPIES_TO_THE_HOST = {"tolist", "numpy", "cpu"}


@dataclass
class Counts:
    """How often each operation ran, and each that waits. Views count as operations: they cost the host as much."""

    operations: Counter[str] = field(default_factory=Counter)
    waits: Counter[str] = field(default_factory=Counter)


def counted(work: Callable[[], object]) -> Counts:
    counts = Counts()

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name = func.overloadpacket.__name__
            counts.operations[name] += 1
            masked = name.startswith("index") and isinstance(args[1], list) and any(map(_is_mask, args[1]))
            if masked or name in _WAITING:
                counts.waits[name] += 1
            return func(*args, **(kwargs or {}))

    class Copies(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func.__name__ in _COPIES_TO_THE_HOST:
                counts.waits[func.__name__] += 1
            return func(*args, **(kwargs or {}))

    with Copies(), Operations():
        work()
    return counts


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype == torch.bool
