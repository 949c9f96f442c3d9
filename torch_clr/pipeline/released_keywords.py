"""The search's settings as releases 0.1 and 0.2 had them: keywords, attributes and stored state of the module."""

from collections.abc import Iterator
from inspect import signature
from typing import TYPE_CHECKING, Any

from torch import nn

from torch_clr.logic.columns import Columns
from torch_clr.pipeline.base_search import NoEffectError, Search
from torch_clr.pipeline.column_search import ColumnSearch
from torch_clr.pipeline.paper_search import PaperSearch
from torch_clr.support.notices import warn_if_outermost
from torch_clr.support.objectives import Objective, objective_of

_STAGES = ("list_regression", "polishing", "cover", "refit", "soft_cover")
_ATTRIBUTES = {*signature(PaperSearch).parameters, *signature(ColumnSearch).parameters, *_STAGES}
_ATTRIBUTES -= {"solver", "temperature", "constants"}


def search_from(keywords: dict[str, Any]) -> Search:
    """The search for the keywords that are not at their defaults. Those without effect are warned of, and dropped."""
    try:
        return _search_from(keywords)
    except NoEffectError as error:
        warn_if_outermost(f"{' and '.join(error.names)} had no effect, since {error.reason}")
        return search_from({name: value for name, value in keywords.items() if name not in error.names})


def _search_from(keywords: dict[str, Any]) -> Search:
    if not _is_on_columns(keywords):
        if "policy" in keywords:
            raise ValueError("policy tunes the search on real columns: give columns= too")
        return PaperSearch(**keywords)
    for name in keywords.keys() & {"polishing", "cover", "refit", "temperature", "sketch"}:
        raise ValueError(f"{name} is for the paper's search, and can't be set with columns or this objective")
    if idle := sorted(keywords.keys() & {"max_list_terms", "term_limit"}):
        raise NoEffectError(idle, "the search on real columns does not list all terms")
    return ColumnSearch(**dict[str, Any](columns=None) | keywords)


def _is_on_columns(settings: dict[str, Any]) -> bool:
    return settings.get("columns") is not None or objective_of(settings.get("objective", "error")) != Objective.ERROR


class HoldsSearch(nn.Module):
    """Lets the settings and stages of `search` be read, set, named and stored as if they were the module's own."""

    search: Search
    k: int
    max_terms: int | None
    columns: Columns | None

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            modules = vars(self).get("_modules", ())
            if name not in _ATTRIBUTES or name in modules or "search" not in modules:
                return super().__getattr__(name)
            if (value := getattr(self.search, name, None)) is not None:
                return value
            # What this search does not use reads as its default.
            unused = ColumnSearch(None) if name in ("columns", "objective", "policy") else PaperSearch()
            return getattr(unused, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _ATTRIBUTES and hasattr(self, "search"):
            if hasattr(self.search, name):
                setattr(self.search, name, value)
                return
            warn_if_outermost(f"setting {name} had no effect, since {type(self.search).__name__} does not use it")
        super().__setattr__(name, value)

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        """Yield the modules and their names. A stage is `cover`, not `search.cover`, as are its parameters."""
        own = f"{prefix}." if prefix else ""
        for name, module in super().named_modules(memo, prefix, remove_duplicate):
            yield _flattened(name, own), module

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        """Return the state, under the names of `named_modules`."""
        state, prefix = super().state_dict(*arguments, **keywords), keywords.get("prefix", "")
        for key in [key for key in state if key.startswith(f"{prefix}search.")]:
            state[_flattened(key, prefix)] = state.pop(key)
        return state

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *arguments: Any) -> None:
        for key in [key for key in state if key.removeprefix(prefix).split(".")[0] in _STAGES]:
            name, value = key.removeprefix(prefix), state.pop(key)
            # Earlier releases also stored the stages that never ran.
            if getattr(self.search, name.split(".")[0], None) is not None:
                state[f"{prefix}search.{name}"] = value
        super()._load_from_state_dict(state, prefix, *arguments)

    def __setstate__(self, state: dict[str, Any]) -> None:
        modules = state["_modules"]
        if "search" not in modules:
            old = {name: home.pop(name) for home in (state, modules) for name in _ATTRIBUTES & home.keys()}
            search = ColumnSearch(None) if _is_on_columns(old) else PaperSearch()
            for name in filter(lambda name: hasattr(search, name), old):
                setattr(search, name, old[name])
            if not search.lists:
                search._drop_list_regression()
            modules["search"] = search
            if "equation" not in modules:
                state["equation"] = None
        super().__setstate__(state)


def _flattened(name: str, prefix: str) -> str:
    inner = f"{prefix}search."
    return prefix + name.removeprefix(inner) if name.startswith(inner) else name
