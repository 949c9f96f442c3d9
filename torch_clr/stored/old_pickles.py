"""Convert the state in a pickle of releases 0.1 to 0.3, which was an object's `vars`, to the form of `pickles.py`.

The result is marked as version 1, since the steps add only the keys that data lacks. A converter reads the objects
within an old state only through `_old`, or by their public attributes. So it does not matter whether such an object has
become an inert record, or an instance of a class that has changed since.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from torch_clr.stored import class_of
from torch_clr.stored.json_schema import ADDED, KEYS, Data
from torch_clr.stored.members import CONTAINERS, homes, members
from torch_clr.stored.old_names import InertRecord

_ESTIMATORS = ("conditional regressor", "conditional classifier", "segmented regressor", "segmented classifier")
# The arguments that some of those releases lacked, with the values that say what their objects did.
_LACKED: dict[str, Data] = {
    "conditional regressor": ADDED[2]["parameters"]
    | {"scale": "linear", "family": None, "fitter": None, "select": False, "extrapolate": False},
    "conditional linear": {"out_features": None, "family": "normal", "width": None, "store_rows": True},
    "conditional linear regression": {"family": "normal", "equation": None},
    "list regression": {"retries": (2.0, 1.4, 0.6, 0.25)},
    "structured solver": {"differentiable": True},
}
# The old attributes that are worked out again, or that nothing reads any more.
_DROPPED = {
    **dict.fromkeys(
        _ESTIMATORS,
        "coding_ rules_ global_fit_ figures_ notices_ predictor_names_ n_features_in_ feature_names_in_ candidates_ "
        "stability_ certificate_ condition_ coef_ intercept_ classes_",
    ),
    "columns": "_places",
    "conditional linear": "_recent_steps",
    "generalised": "degree _is_rough",
    "grouped regression": "_majority",
    "result": "_conditions",
    "search policy": "list_terms list_points survivors overlap fresh_stems aim stiffness set_price worst_error trees "
    "depth rate leaf blur own_share risk heavy_tails tolerance cliff cliff_doubt luck",
    "select": "_is_rough",
}

# The kind and the old state of each converted object that is still alive, by its `id`.
_CONVERTED: dict[int, tuple[str, Data]] = {}


@dataclass
class _Conversion:
    """An old pickle's state while it is converted. Converters move its members out of `rest`, in place.

    `arguments` collects the constructor's arguments, and `others` the other entries of the new form, such as
    "state_dict". Whatever is left in `rest` at the end was added by the object's user, and is kept as attributes.
    """

    rest: Data
    arguments: Data
    others: Data = field(default_factory=dict)

    def take(self, names: str) -> Data:
        """Remove from `rest` the members in the space-separated `names`, and return them. Absent ones are skipped.

        The keys of the result have no leading underscore.
        """
        return {name.lstrip("_"): self.rest.pop(name) for name in names.split() if name in self.rest}

    def take_tensors(self, names: str) -> Data:
        """Remove the members in the space-separated `names`, and make their tensors the new form's `state_dict`.

        Returns that `state_dict` itself, so that the caller can add to it.
        """
        self.others["state_dict"] = _tensors(self.take(names))
        return self.others["state_dict"]


def converted(kind: str, thing: Any, state: Data) -> Data:
    """Return a `state` from a pickle of releases 0.1 to 0.3 in today's form, for the empty `thing` of this `kind`.

    What the kind's converter leaves of the old attributes goes to the class's settings and arguments of the same names.
    The old state is also remembered while `thing` lives, for the converters of the objects that hold it.
    """
    from torch_clr.stored.plain_data import parameters_of  # pydantic loads only once it is needed

    _CONVERTED[id(thing)] = kind, state
    weakref.finalize(thing, _CONVERTED.pop, id(thing), None)
    if kind in KEYS:
        return {"torch_clr": {"version": 1, "arguments": _plain(thing)}}
    old = _Conversion(members(state), dict(_LACKED.get(kind, {})))
    old.take(_DROPPED.get(kind, ""))
    if kind in _CONVERTERS:
        _CONVERTERS[kind](old)
    old.others["settings"] = old.take(" ".join(getattr(class_of(kind), "_stored_settings", ())))
    arguments = old.take(" ".join(f"{key} _{key}" for key in parameters_of(class_of(kind))))
    old.arguments |= {key: _name_of(value) for key, value in arguments.items()}
    where = homes(state)
    added = {name: value for name, value in old.rest.items() if not where[name]}
    if isinstance(thing, nn.Module):
        old.others["training"] = state["training"]
        added |= {name: value for name, value in state.items() if name not in where}
        added |= {home: {name: old.rest[name] for name in old.rest if where[name] == home} for home in CONTAINERS}
    return added | {"torch_clr": {"version": 1, "arguments": old.arguments, **old.others}}


def finish(kind: str, thing: Any) -> None:
    """Add to a converted `thing`, in place, any attribute that the rest of its old pickle reads while it loads.

    Only the `kind` "coding" needs one.
    """
    if kind == "coding":
        # The conditions of release 0.3 held this method by its name. `_plain` only follows it back to the coding.
        vars(thing)["_x"] = thing.tensors


def _old(thing: Any) -> Data:
    """Return by name the members that an object had in its old pickle, before any conversion."""
    return members(_CONVERTED[id(thing)][1] if id(thing) in _CONVERTED else thing)


def _name_of(value: Any) -> Any:
    """Return the string that a pickled member of an enumeration stands for, and any other value unchanged.

    Release 0.3 pickled an objective as such a member.
    """
    if isinstance(value, InertRecord) and hasattr(value, "arguments"):
        return value.arguments[0]
    return value.value if isinstance(value, StrEnum) else value


def _plain(value: Any) -> Any:
    """Return an object from an old pickle as nested dictionaries, with the keys of its release's JSON format.

    Only the parts of a fitted `Model` are converted, also within tuples. Any other value is returned unchanged.
    """
    value = _name_of(value)
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if not isinstance(value, InertRecord) and not (id(value) in _CONVERTED and _CONVERTED[id(value)][0] in KEYS):
        return value
    data = {key: _plain(each) for key, each in _old(value).items()}
    if (read := data.pop("_read", None)) is not None:
        data["coding"] = read.func.__self__
    return data


def _tensors(parts: Data, prefix: str = "") -> dict[str, Tensor]:
    """Return the tensors among the old members `parts` and within their modules, by `state_dict` key after `prefix`."""
    found = {}
    for name, value in parts.items():
        if isinstance(value, Tensor):
            found[prefix + name] = value
        elif isinstance(value, nn.Module | InertRecord):
            found |= _tensors(_old(value), f"{prefix}{name}.")
    return found


def _public() -> Any:
    """Return the package `torch_clr` itself, which can't be imported when this file is."""
    return import_module("torch_clr")


def _blank_rules(count: int, columns: Any) -> list[Any]:
    """Return `count` conditions that always hold, as places for a `state_dict` to fill."""
    return [_public().Condition([[]], columns)] * count


def _estimator(old: _Conversion) -> None:
    if fit := old.take("_parameters model_ held_out_"):
        content = {"parameters": _plain(fit["parameters"]), "model": _plain(fit["model_"])}
        old.others["fit"] = content | {"held_out": fit["held_out_"]}


def _columns(old: _Conversion) -> None:
    old.arguments["categorical"] = old.rest.pop("labels")


def _regression(old: _Conversion) -> None:
    """Convert an old `ConditionalLinearRegression`, which until release 0.2 held its search's settings itself."""
    if "search" in old.rest:
        return
    shared = old.take("k max_candidates max_search_rows memory_limit progress")
    settings = old.take("max_terms beta starts list_regression soft_cover")
    real, paper = (
        old.take("columns objective policy"),
        old.take("polishing cover refit max_list_terms sketch term_limit"),
    )
    if real.get("columns") is not None or real.get("objective", "error") != "error":
        search = _public().ColumnSearch(**shared, **real)
        del settings["soft_cover"]
    else:
        search = _public().PaperSearch(**shared, **paper)
    if set(settings["starts"]) == {"term_fits"}:
        del search.list_regression
        settings["list_regression"] = None
    for name, value in settings.items():
        setattr(search, name, value)
    old.arguments["search"] = search


def _table_search(old: _Conversion) -> None:
    """Convert a `TableSearch`. Release 0.1 kept its switches in stages of its own."""
    if "policy" in old.rest:
        return
    stages = old.take("proposer fit selection")
    proposer = _old(stages["proposer"])
    starts = _old(proposer["starts"])
    solver = starts["list_regression"].soft_regression.solver
    old.arguments |= {
        "solver": "native" if isinstance(solver, _public().solvers.StructuredSolver) else solver,
        "starts": starts["sources"],
        "refits": proposer["refits"],
        "smoothing": proposer["smoothing"] is not None,
        "selection": stages["selection"] is not None,
        "robust": _old(stages["fit"])["rounds"] > 0,
    }


def _thresholds(old: _Conversion) -> None:
    cuts = old.take_tensors("location scale standard_cuts")["standard_cuts"]
    old.arguments |= {"columns": torch.zeros(1, len(cuts), device="cpu"), "cuts": cuts.shape[1]}


def _sketch(old: _Conversion) -> None:
    old.take_tensors("rows signs")


def _slice(old: _Conversion) -> None:
    """Convert an old `Slice`, which held a regression's result whose one candidate was the condition."""
    result = _old(old.rest.pop("_result"))
    old.arguments |= {"terms": result["terms"], "chosen": result["chosen"][..., 0, :]}


def _rule_model(old: _Conversion) -> None:
    gates = _old(old.rest["gates"])
    state = old.take_tensors("gates weights limits ceiling")
    if gates["width"] is not None:
        state["gates.width"] = torch.tensor(gates["width"], dtype=torch.float64, device="cpu")
    conditions = _blank_rules(len(state["weights"]) - 1, gates["columns"])
    old.arguments |= {"conditions": conditions, "weights": torch.zeros_like(state["weights"])}
    old.arguments["columns"] = gates["columns"]


def _gated_linear(old: _Conversion) -> None:
    state = old.take_tensors("attribute value unused test operands weights limits")
    (condition,) = _blank_rules(1, old.rest.pop("columns", None))
    old.arguments |= {"condition": condition, "weights": state["weights"], "limits": state.get("limits")}


def _served_rules(old: _Conversion) -> None:
    """Convert the module of `to_module()`. Release 0.2 had a scale in place of the family."""
    count, named = len(_old(old.rest["rules"])), old.take("family scale")
    family = named.get("family", "lognormal" if named.get("scale") == "log" else "normal")
    state = old.take_tensors("rules global_weights limits ceiling")
    weights = torch.zeros_like(state["global_weights"]).expand(count + 1, -1)
    conditions = _blank_rules(count, old.rest["coding"].columns)
    old.arguments["model"] = _public().RuleModel(
        conditions, weights, family, state.get("limits"), ceiling=state.get("ceiling")
    )


def _layer(old: _Conversion) -> None:
    searcher, first = old.rest.pop("searcher"), old.rest.pop("_first_condition", None)
    old.arguments["momentum"] = _old(old.rest["running"])["momentum"]
    state = old.take_tensors("gate rule memory running usual steps")
    state |= searcher.state_dict(prefix="searcher.", keep_vars=True)
    old.arguments |= {"search": searcher.search, "equation": searcher.equation, "seed": searcher.seed}
    old.arguments |= {"memory": len(state["memory.cells"]), "condition": first if first and any(first.terms) else None}


_CONVERTERS: dict[str, Callable[[_Conversion], None]] = {
    **dict.fromkeys(_ESTIMATORS, _estimator),
    "columns": _columns,
    "conditional linear": _layer,
    "conditional linear regression": _regression,
    "gated linear": _gated_linear,
    "learnable thresholds": _thresholds,
    "row sampling": _sketch,
    "rule model": _rule_model,
    "served rules": _served_rules,
    "slice": _slice,
    "srht": _sketch,
    "table search": _table_search,
}
