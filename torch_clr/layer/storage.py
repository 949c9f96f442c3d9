"""Two base classes that keep the layer's state safe from what training scripts do to a model's buffers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from torch import Tensor, nn


class ExactModule(nn.Module):
    """A module that follows the model to its device, but not to its dtype."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def moved(values: Tensor) -> Tensor:
            changed = fn(values)
            return changed if changed.dtype == values.dtype else values.to(changed.device)

        return super()._apply(moved, recurse)


class TrainingState(ExactModule):
    """A module whose tensor attributes are moved, saved and loaded as buffers are, but are not among `buffers()`.

    Weight averaging and mixed precision change all buffers in place, which would ruin stored rows, sums and counts.
    """

    def tensors(self) -> dict[str, Tensor]:
        """Return all the tensors by name, even those that the `state_dict` leaves out."""
        return {name: value for name, value in sorted(vars(self).items()) if isinstance(value, Tensor)}

    @contextmanager
    def _as_buffers(self) -> Iterator[None]:
        self._buffers.update({name: vars(self).pop(name) for name in self.tensors()})
        try:
            yield
        finally:
            vars(self).update(self._buffers)
            self._buffers.clear()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with self._as_buffers():
            return super()._apply(fn, recurse)

    def _save_to_state_dict(self, *arguments: Any) -> None:
        with self._as_buffers():
            super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        with self._as_buffers():
            super()._load_from_state_dict(*arguments)
