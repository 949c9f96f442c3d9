"""A base class for modules that change their own shapes to suit a `state_dict`."""

from collections.abc import Mapping
from copy import copy
from typing import Any, TypeVar

from torch import Tensor, nn

Part = TypeVar("Part")


class ResizableModule(nn.Module):
    """A module that loads a `state_dict` of another size, and is unchanged if the `state_dict` is refused.

    PyTorch copies each entry that fits before it raises for the others, which would leave a module with some parts
    resized and some not. So a state is first loaded into a copy of the module, and any error is raised from there.
    """

    _is_trial = False

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Load a state, as any module does. If the state is refused with a `RuntimeError`, nothing has changed."""
        self._try_loading(state_dict, strict, assign)
        return super().load_state_dict(state_dict, strict, assign)

    def _adapt_to(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Resize this module to suit the entries of `state_dict` under `prefix`. Subclasses override this empty method.

        An override also removes from `state_dict`, in place, the entries that the module does not keep as tensors.
        """

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *arguments: Any
    ) -> None:
        if prefix and not self._is_trial:
            # Inside another module, `load_state_dict` above is not called, and PyTorch does not pass `strict` on.
            own = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
            try:
                self._try_loading(own, False, metadata.get("assign_to_params_buffers", False))
            except RuntimeError as error:
                raise RuntimeError(f"the state of {prefix[:-1]!r} was refused. {error}") from None
        self._adapt_to(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, metadata, *arguments)

    def _try_loading(self, state_dict: Mapping[str, Any], strict: bool, assign: bool) -> None:
        """Load `state_dict` into a copy of this module, so that any error is raised before the module changes."""
        trial = _trial_copy(self)
        missing = nn.Module.load_state_dict(trial, state_dict, strict, assign).missing_keys
        if missing and _shapes(trial) != _shapes(self):
            raise RuntimeError(
                f"a state_dict that resizes a {type(self).__name__} must be complete, but this one lacks {missing}"
            )


def _trial_copy(part: Part) -> Part:
    """Return a copy of `part`, a module or one of its members, on which a `state_dict` can be tried without harm.

    Modules, tensors, dictionaries and sets are copied. All else is shared, since a process group can't be copied.
    """
    copied: Any = part
    if isinstance(part, nn.Parameter):
        copied = nn.Parameter(part.detach().clone(), part.requires_grad)
    elif isinstance(part, Tensor):
        copied = part.detach().clone()
    elif isinstance(part, dict):
        copied = copy(part)
        copied.update({key: _trial_copy(value) for key, value in part.items()})
    elif isinstance(part, set):
        copied = set(part)
    elif isinstance(part, nn.Module):
        copied = object.__new__(type(part))
        vars(copied).update(_trial_copy(vars(part)), _is_trial=True, _load_state_dict_post_hooks={})
    return copied


def _shapes(module: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: values.shape for name, values in module.state_dict().items() if isinstance(values, Tensor)}
