"""The steps that take plain data from each version to the next, for JSON files and for pickles alike.

A step is called as `step(kind, data)`. The data is a record of `json_schema.py` as a dictionary or, for any other
kind, the arguments of its constructor. A step knows the layout of its own two versions, and nothing of today's classes.
Data of the wrong shape passes through, so that validation can name the fault.
"""

from collections.abc import Callable
from typing import Any

from torch_clr.stored import kind_of

VERSION = 4

Data = dict[str, Any]

# The kinds of the records within each record, by their keys. A key that a later version drops stays listed.
_ERRORS = dict.fromkeys(("coverage", "error", "global_error"), "estimate")
_SCHEMA = {"columns": "column", "predictors": "predictor"}
_FIGURES = _ERRORS | {"rules": "rule figures", "rest": "rule figures", "curve": "curve point"}
_FIGURES |= dict.fromkeys(
    ("global_error_all", "plain_error", "constant_error", "error_all", "boosted_error", "accuracy"), "estimate"
)
_FIGURES |= dict.fromkeys(("constant_error_all", "new_unit_error", "later_error"), "estimate")
_FIGURES |= {"calibration": "calibration point", "by_column": "band"}
WITHIN = {
    "fit": {"parameters": "parameters", "model": "model"},
    "model": _SCHEMA
    | dict.fromkeys(("rules", "global_fit", "candidates", "rest"), "rule")
    | {"figures": "figures", "stability": "stability", "certificate": "certificate"}
    | {"contrasts": "contrast", "uncovered": "totals", "distributions": "distribution", "profiles": "column profile"},
    "schema": _SCHEMA,
    "column": {"spelling": "spelling"},
    "rule": {"condition": "disjunction", "terms": "term fit", "domain": "domain"}
    | dict.fromkeys(("totals", "class_totals"), "totals"),
    "disjunction": {"terms": "conjunction"},
    "conjunction": {"literals": "comparison"},
    "figures": _FIGURES,
    "evaluation": _FIGURES
    | dict.fromkeys(("intervals_held", "share_within", "unusual", "refit_error", "error_at_training"), "estimate")
    | {"model": "model", "periods": "period", "shifts": "column shift"},
    "period": dict.fromkeys(("error", "bias"), "estimate"),
    "rule figures": _ERRORS | {"coefficients": "coefficient", "observed": "estimate", "bias": "estimate"},
    "curve point": _ERRORS,
    "calibration point": {"observed": "estimate"},
    "band": {"observed": "estimate"},
    "stability": {"thresholds": "threshold range", "conditions": "disjunction"},
    "certificate": {"path": "path point"},
}

# The keys that each version added, with the values that say what the data without them meant.
_ADDED_IN_2: dict[str, Data] = {
    "parameters": dict.fromkeys(("confirm", "resamples", "max_predictors", "within", "reliability", "condition"))
    | {"scale": "linear", "objective": "error", "confidence": 0.95},
    "model": dict.fromkeys(("stability", "certificate", "reading"))
    | {"scale": "linear", "objective": "error", "searched": True, "contrasts": ()},
    "column": {"spelling": None, "duration": False},
    "rule": {"domain": None},
    "figures": dict.fromkeys(("plain_error", "constant_error", "reason")) | {"source": "folds", "split": "at random"},
    "rule figures": {"coefficients": ()},
}
_FIGURES_IN_3 = dict.fromkeys(("rest", "error_all", "boosted_error", "auc", "global_auc", "boosted_auc"))
_FIGURES_IN_3 |= {"calibration": (), "covers_all": False, "max_segments": None}
_ADDED_IN_3: dict[str, Data] = {
    "parameters": {"select": False, "extrapolate": False, "fitter": None, "max_segments": None},
    "model": dict.fromkeys(("rest", "uncovered", "classes", "exposure", "ceiling")) | {"covers_all": False},
    "predictor": {"transform": None, "knot": 0.0, "floor": 0.0},
    "rule": {"limits": None, "totals": None},
    "domain": {"levels": None, "values": None},
    "figures": _FIGURES_IN_3,
    "evaluation": _FIGURES_IN_3,
    "rule figures": {"observed": None, "predicted": None, "bias": None},
}
_FIGURES_IN_4 = dict.fromkeys(("accuracy", "constant_error_all", "units", "new_unit_error", "exposure_scale"))
_FIGURES_IN_4 |= {"by_column": (), "exposure_levels": (), "series": None, "later_error": None}
_ADDED_IN_4: dict[str, Data] = {
    "model": {"distributions": (), "profiles": ()},
    "calibration point": {"event": None},
    "rule": {"class_totals": ()},
    "figures": _FIGURES_IN_4,
    "evaluation": _FIGURES_IN_4
    | {"refit_error": None, "error_at_training": None}
    | {"refit_helps": False, "has_worsened": False, "periods": (), "shifts": ()},
    "parameters": {"monotonic_cst": None, "require": None},
    "domain": {"special": None, "constant": None},
    "column": {"unlisted": 0.0, "fences": (None, None), "has_outliers": False},
    "predictor": {"ends": None, "effects": (), "number": 1},
}


def _to_version_2(kind: str, data: Data) -> Data:
    return _ADDED_IN_2.get(kind, {}) | data


def _to_version_3(kind: str, data: Data) -> Data:
    """Return the data with the keys of version 3, in which a family took the place of the scale."""
    data = _ADDED_IN_3.get(kind, {}) | data
    if kind in ("model", "parameters") and data.get("scale") in ("linear", "log"):
        family = {"name": "lognormal" if data.pop("scale") == "log" else "normal"}
        return {"family": family} | data
    return data


def _to_version_4(kind: str, data: Data) -> Data:
    return _ADDED_IN_4.get(kind, {}) | data


_STEPS = {1: _to_version_2, 2: _to_version_3, 3: _to_version_4}


def upgraded(kind: str, data: Any, version: int) -> Any:
    """Return the stored `data` of an object of this `kind`, converted from the format `version` to the current one."""
    for each in range(version, VERSION):
        data = _stepped(_STEPS[each], kind, data)
    return data


def _stepped(step: Callable[[str, Data], Data], kind: str, data: Any) -> Any:
    """Return stored `data` of this `kind`, converted to the next version by `step`, nested records first.

    A list is converted item by item, and becomes a tuple. Anything else but a dictionary is returned unchanged.
    """
    if isinstance(data, list | tuple):
        return tuple(_stepped(step, kind, each) for each in data)
    if not isinstance(data, dict):
        return data
    within = {key: _stepped(step, inner, data[key]) for key, inner in WITHIN.get(kind, {}).items() if key in data}
    if kind == "parameters" and isinstance(fitter := data.get("fitter"), dict):
        # A file holds a fitter as the name of its class and its arguments.
        within["fitter"] = step(kind_of(str(fitter.get("name"))), fitter)
    return step(kind, data | within)
