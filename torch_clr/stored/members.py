"""List the members of an object or of its state, wherever PyTorch keeps them."""

from functools import cache
from typing import Any

from torch import nn

CONTAINERS = ("_parameters", "_buffers", "_modules")


def homes(thing: Any) -> dict[str, str]:
    """Return a mapping from each member's name to its container, such as "_buffers", or "" for a plain attribute.

    `thing` is an object, or a dictionary that is laid out as its `vars`. The attributes that every `nn.Module` has are
    left out.
    """
    state = thing if isinstance(thing, dict) else vars(thing)
    # An estimator may have an attribute `_parameters` too.
    containers = [name for name in CONTAINERS if isinstance(state.get(name), dict)]
    found = {name: "" for name in state if not containers or name not in _of_every_module()}
    return found | {name: container for container in containers for name in state[container]}


def members(thing: Any) -> dict[str, Any]:
    """Return an object's attributes by name, including a module's parameters, buffers and submodules."""
    state = thing if isinstance(thing, dict) else vars(thing)
    return {name: state[home][name] if home else state[name] for name, home in homes(state).items()}


@cache
def _of_every_module() -> set[str]:
    """Return the names of the attributes that PyTorch keeps on every `nn.Module`."""
    return {*vars(nn.Module()), "_compiled_call_impl"}
