"""The keys of the JSON format in each version, which docs/reference/saved-models.md describes. Pickles hold them too.

A record has the first keys of its kind, and those that later versions added. Every key is required. These tables alone
decide what is stored and under which name, so a class may be renamed, or gain a field, and leave the format as it is.
A value has the type of the field that it fills, as `plain_data.py` describes.
"""

from typing import Any

from torch_clr.stored import kind_of

VERSION = 4

Data = dict[str, Any]

_SCHEMA = "names named columns predictors"
_FIGURES = "folds rows verdict coverage error global_error global_error_all rules curve"
# The keys that each kind of record had when it was first stored.
_FIRST_KEYS = {
    # A "fit" is the content of a model's file, and the fitted state of a pickled estimator. It has no class.
    "fit": "parameters model",
    "parameters": "mu condition_on regress_on k max_terms n_segments outside folds curve solver random_state",
    "model": f"{_SCHEMA} target target_spread rows incomplete_rows rules global_fit candidates figures notices",
    # The table.
    "schema": _SCHEMA,
    "column": "name kind levels zoned typical missing",
    "spelling": "kind decimal thousands units patterns order",
    "predictor": "column level spread largest",
    "distribution": "column cells shares",
    "column profile": "column mean spread ends missing new slope doubts",
    # The rules.
    "rule": "condition coef intercept rows coverage error terms",
    "disjunction": "terms",
    "conjunction": "literals",
    "comparison": "column operator value",
    "term fit": "rows coverage error",
    "domain": "places low high centre whitening distance sway",
    "totals": "exposure observed predicted",
    "contrast": "column level covered rest",
    # The held-out figures.
    "figures": _FIGURES,
    "rule figures": "coverage error global_error term_errors radii",
    "estimate": "value low high",
    "curve point": "mu coverage error global_error",
    "calibration point": "predicted observed",
    "band": "column label share predicted observed event",
    "coefficient": "name value standard_error low high elsewhere elsewhere_standard_error p_value differs",
    "stability": "split trust overlap columns thresholds usually sometimes conditions",
    "threshold range": "column operator value share low high",
    "certificate": "within relative reliability confidence certified mu reached lower_bound path",
    "path point": "mu coverage reached certified",
    # The figures on new rows, which only pickles hold.
    "evaluation": f"{_FIGURES} level intervals_held within share_within unusual held_out model",
    "period": "first last rows error bias",
    "column shift": "column measure before now size",
}


def _added(nulls: str = "", **others: Any) -> Data:
    """Return new keys with their values in older data, which are None for the space-separated keys in `nulls`."""
    return dict.fromkeys(nulls.split()) | others


_FIGURES_IN_2 = _added("plain_error constant_error reason", source="folds", split="at random")
_FIGURES_IN_3 = _added(
    "rest error_all boosted_error auc global_auc boosted_auc max_segments", calibration=(), covers_all=False
)
_FIGURES_IN_4 = _added(
    "accuracy constant_error_all units new_unit_error series later_error exposure_scale",
    exposure_levels=(),
    by_column=(),
)
# The keys that each version added, with the values that say what the data without them meant. For a kind that is no
# record, they are arguments of its constructor.
ADDED: dict[int, dict[str, Data]] = {
    2: {
        "parameters": _added(
            "confirm resamples max_predictors within reliability condition", objective="error", confidence=0.95
        ),
        "model": _added("stability certificate reading", objective="error", searched=True, contrasts=()),
        "column": _added("spelling", duration=False),
        "rule": _added("domain"),
        "figures": _FIGURES_IN_2,
        "evaluation": _FIGURES_IN_2,
        "rule figures": _added(coefficients=()),
    },
    3: {
        "parameters": _added("fitter max_segments", family={"name": "normal"}, select=False, extrapolate=False),
        "model": _added("rest uncovered classes exposure ceiling", family={"name": "normal"}, covers_all=False),
        "predictor": _added("transform", knot=0.0, floor=0.0),
        "rule": _added("limits totals"),
        "domain": _added("levels values"),
        "figures": _FIGURES_IN_3,
        "evaluation": _FIGURES_IN_3,
        "rule figures": _added("observed predicted bias"),
    },
    4: {
        "parameters": _added("monotonic_cst require"),
        "model": _added(distributions=(), profiles=(), exposure_by_name=False),
        "column": _added(unlisted=0.0, fences=(None, None), has_outliers=False),
        "predictor": _added("ends", effects=(), number=1),
        "rule": _added(class_totals=()),
        "domain": _added("special constant"),
        "figures": _FIGURES_IN_4,
        "evaluation": _FIGURES_IN_4
        | _added("refit_error error_at_training", refit_helps=False, has_worsened=False, periods=(), shifts=()),
        "calibration point": _added("event"),
    },
}
# The keys of each kind of record in the current version.
KEYS = {
    kind: (*first.split(), *(key for added in ADDED.values() for key in added.get(kind, ())))
    for kind, first in _FIRST_KEYS.items()
}


def stepped(kind: str, data: Data, version: int) -> Data:
    """Return the `data` of one object of this `kind`, converted to `version` from the version before it.

    The data is a record or, for any other kind, the arguments of its constructor. Records within it stay as they are.
    """
    data = ADDED[version].get(kind, {}) | data
    if version == 3 and kind in ("model", "parameters") and data.get("scale") in ("linear", "log"):
        # The family took the place of the scale, which only version 2 had.
        data |= {"family": {"name": "lognormal"}} if data.pop("scale") == "log" else {}
    if kind == "parameters" and isinstance(fitter := data.get("fitter"), dict):
        # A file holds a fitter as the name of its class and its arguments.
        data["fitter"] = ADDED[version].get(kind_of(str(fitter.get("name"))), {}) | fitter
    return data
