"""The form of a pickle, and the two decorators that give a class that form.

The state in a pickle is a dictionary. Its entry "torch_clr" holds what belongs to our class:

- "version", which is that of `json_schema.py`;
- "arguments", as `plain_data.py` describes them;
- "settings", the attributes in the class's `_stored_settings`, which are assigned after the constructor has run;
- "state_dict" and "training", for a module;
- "fit", for a class with `_stored_fit()` and `_adopt(**fit)`, as the data of a model's file.

The other entries are the attributes that a subclass, a user or PyTorch added, laid out as in `vars`. Loading builds a
new object from the arguments, so no pickle depends on a private attribute. Copies never leave the process, so `copy`
and `deepcopy` go by the attributes as they are.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import is_dataclass
from enum import Enum
from functools import cached_property
from inspect import signature
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from torch_clr.stored import CLASSES, Part, kind_of
from torch_clr.stored.json_schema import VERSION
from torch_clr.stored.members import CONTAINERS, homes, members
from torch_clr.stored.old_names import old_paths
from torch_clr.stored.old_pickles import converted, finish
from torch_clr.stored.old_state_dicts import upgrade_state_dict

Named = TypeVar("Named")

_KINDS: dict[type, str] = {}


def public(home: str, *, weights_only: bool = False) -> Callable[[Named], Named]:
    """Decorate a public class or function, so that pickles name it as a member of the module `home`.

    With `weights_only`, `torch.load` accepts the class even under `weights_only=True`, since a checkpoint may hold an
    instance among its hyperparameters.
    """

    def decorate(thing: Any) -> Any:
        if isinstance(thing, type) and not issubclass(thing, Enum):
            _give_form(thing)
        CLASSES[kind_of(thing.__name__)] = thing
        # The examples in a docstring run in the module that has its source: see conftest.py.
        thing._source_module = thing.__module__
        thing.__module__ = home
        if weights_only:
            torch.serialization.add_safe_globals([thing, *((thing, path) for path in old_paths(thing.__name__))])
        return thing

    return decorate


def stored_part(owner: Named) -> Named:
    """Decorate a class that has no public name, so that pickles refer to it by its kind, and not by its module."""
    own: Any = owner
    _give_form(own)
    own.__reduce_ex__ = _reduce_part
    return owner


def _give_form(owner: Any) -> None:
    """Give a class the methods by which it is pickled, copied and, if it is a module, loaded from older keys."""
    kind = _KINDS[owner] = kind_of(owner.__name__)
    CLASSES[kind] = owner
    owner.__getstate__, owner.__setstate__ = _get_state, _set_state
    owner.__copy__, owner.__deepcopy__ = _copy, _deep_copy
    if issubclass(owner, nn.Module):
        own_load = vars(owner).get("_load_from_state_dict")

        def load(self: nn.Module, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
            upgrade_state_dict(kind, self, state_dict, prefix)
            if own_load is None:
                super(owner, self)._load_from_state_dict(state_dict, prefix, *arguments)
            else:
                own_load(self, state_dict, prefix, *arguments)

        owner._load_from_state_dict = load


def _owner_of(thing: Any) -> Any:
    """Return the class of `thing`, or its nearest base class, that is decorated with `public` or `stored_part`."""
    return next(each for each in type(thing).__mro__ if each in _KINDS)


def _reduce_part(self: Any, protocol: int) -> Any:
    if type(self) not in _KINDS:
        return object.__reduce_ex__(self, protocol)
    return Part, (_KINDS[type(self)],), self.__getstate__()


def _get_state(self: Any) -> dict[str, Any]:
    """Return the dictionary that a pickle holds of an object. This is the `__getstate__` of every decorated class.

    Its entry "torch_clr" has the format's version, the constructor's arguments, and any settings, fit or `state_dict`.
    The other entries are attributes that a subclass, a user or PyTorch added.
    """
    from torch_clr.stored.plain_data import to_plain  # pydantic loads only once it is needed

    owner = _owner_of(self)
    kind = _KINDS[owner]
    arguments = to_plain(kind, self)
    if is_dataclass(owner) and not hasattr(owner, "_stored_fit"):
        added = {} if type(self) is owner else _added(self, dict.fromkeys(owner.__dataclass_fields__, ""))
        return added | {"torch_clr": {"version": VERSION, "arguments": arguments}}

    settings = {name: getattr(self, name) for name in getattr(owner, "_stored_settings", ())}
    arguments = {name: value for name, value in arguments.items() if name not in settings}
    try:
        twin = _new(owner, arguments, settings)
    except (TypeError, ValueError):
        # An attribute has been given a value that the constructor refuses, such as a Parameter in place of a number.
        optional = {name for name, each in signature(owner).parameters.items() if each.default is not each.empty}
        settings |= {name: arguments.pop(name) for name in sorted(optional & arguments.keys() & homes(self).keys())}
        twin = _new(owner, arguments, settings)
    stored = {"version": VERSION, "arguments": arguments} | ({"settings": settings} if settings else {})
    if hasattr(owner, "_stored_fit") and (fit := owner._stored_fit(self)) is not None:
        stored["fit"] = to_plain("fit", fit)
        twin._adopt(**fit)
    added = _added(self, homes(twin))
    if isinstance(self, nn.Module):
        given, own = arguments | settings, members(self)
        passed = {name for name, value in given.items() if name in own and own[name] is value}
        ours = homes(twin).keys() - passed - members(added).keys()
        state_dict = nn.Module.state_dict(self, keep_vars=True)
        stored["state_dict"] = {key: value for key, value in state_dict.items() if key.split(".")[0] in ours}
        stored["training"] = self.training
        added |= _hooks(self)
    return added | {"torch_clr": stored}


def _set_state(self: Any, state: dict[str, Any]) -> None:
    """Fill an empty object from the state in a pickle of any release."""
    from torch_clr.stored.plain_data import from_plain, upgraded

    owner = _owner_of(self)
    kind, is_old = _KINDS[owner], "torch_clr" not in state
    added = converted(kind, self, state) if is_old else dict(state)
    stored = added.pop("torch_clr")
    if (version := stored["version"]) > VERSION:
        raise ValueError(
            f"this {owner.__name__} was pickled by a newer torch-clr: its format is version {version}, and this one "
            f"reads up to version {VERSION}. Upgrade torch-clr to load it"
        )
    arguments, settings = upgraded(kind, stored["arguments"], version), stored.get("settings", {})
    twin = _new(owner, from_plain(kind, arguments), settings)
    if "fit" in stored:
        twin._adopt(**from_plain("fit", upgraded("fit", stored["fit"], version)))
    if isinstance(twin, nn.Module):
        _restore_module(twin, stored, arguments | settings)
        for name in members(added).keys() & homes(twin).keys():
            for home in (vars(twin), *(vars(twin)[each] for each in CONTAINERS)):
                home.pop(name, None)
        for container in CONTAINERS:
            vars(twin)[container].update(added.pop(container, {}))
    vars(self).update(vars(twin) | added)
    if is_old:
        finish(kind, self)


def _new(owner: type, arguments: dict[str, Any], settings: dict[str, Any]) -> Any:
    """Return an instance of `owner`, built from the `arguments` and then assigned the attributes in `settings`.

    `owner` is the package's own class, so that no code of a user's subclass runs on a half-built object.
    """
    from torch_clr.stored.plain_data import built

    if not issubclass(owner, nn.Module):
        twin = built(owner, arguments)
    else:
        with torch.device("cpu"), torch.inference_mode(False):
            twin = built(owner, arguments)
    for name, value in settings.items():
        if isinstance(vars(twin).get("_modules", {}).get(name), nn.Module) and not isinstance(value, nn.Module):
            delattr(twin, name)
        setattr(twin, name, value)
    return twin


def _restore_module(module: nn.Module, stored: dict[str, Any], given: dict[str, Any]) -> None:
    """Load the training mode and the `state_dict` in `stored` into `module`, built from the arguments `given`.

    A submodule among those arguments keeps its own mode and tensors. The tensors are not copied, since an optimiser may
    share them.
    """
    passed = {each for value in given.values() if isinstance(value, nn.Module) for each in value.modules()}
    for each in set(module.modules()) - passed:
        each.training = stored["training"]
    state_dict = stored.get("state_dict", {})
    if any(each.is_meta for each in state_dict.values() if isinstance(each, torch.Tensor)):
        module.to("meta")
    elif state_dict:
        kept = {key: value for key, value in module.state_dict(keep_vars=True).items() if key.split(".")[0] in given}
        state_dict = kept | state_dict
        flags = [(each, each.requires_grad) for each in state_dict.values() if isinstance(each, nn.Parameter)]
        module.load_state_dict(state_dict, assign=True)
        for parameter, requires_grad in flags:
            parameter.requires_grad_(requires_grad)


def _added(thing: Any, ours: dict[str, str]) -> dict[str, Any]:
    """Return the members that a user or a subclass added to `thing`, as a dictionary that is laid out as its `vars`.

    `ours` lists the package's own members, as `homes` returns them. Cached properties are left out too.
    """
    added: dict[str, Any] = {}
    values = members(thing)
    for name, home in homes(thing).items():
        if ours.get(name) != home and not isinstance(getattr(type(thing), name, None), cached_property):
            (added.setdefault(home, {}) if home else added)[name] = values[name]
    return added


def _hooks(module: nn.Module) -> dict[str, Any]:
    """Return the hooks of a module, and whatever else PyTorch keeps on it that differs from a new module's."""
    fresh = {name: value for name, value in vars(nn.Module()).items() if name not in (*CONTAINERS, "training")}
    return {name: vars(module)[name] for name, value in fresh.items() if vars(module).get(name, value) != value}


def _copy(self: Any) -> Any:
    return _copied(self, object.__new__(type(self)), lambda state: state)


def _deep_copy(self: Any, memo: dict[int, Any]) -> Any:
    copied = memo[id(self)] = object.__new__(type(self))
    return _copied(self, copied, lambda state: deepcopy(state, memo))


def _copied(original: Any, copied: Any, duplicate: Callable[[Any], Any]) -> Any:
    """Fill the empty object `copied` with the attributes of `original`, and return `copied`.

    The dictionary of attributes first passes through `duplicate`, which makes the copy deep or leaves it shallow. A
    subclass that defines its own pickling is copied through its `__getstate__` and `__setstate__`.
    """
    has_own_form = (type(original).__getstate__, type(original).__setstate__) != (_get_state, _set_state)
    if has_own_form and not (isinstance(original, nn.Module) and is_parametrized(original)):
        copied.__setstate__(duplicate(original.__getstate__()))
    else:
        state = {name: value for name, value in vars(original).items() if name != "_compiled_call_impl"}
        vars(copied).update(duplicate(state))
    return copied
