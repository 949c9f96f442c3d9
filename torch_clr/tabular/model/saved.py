"""Save and load models as JSON files, in the format that `stored/json_schema.py` defines."""

import hashlib
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic_core import to_json

from torch_clr.rules.columns import Value
from torch_clr.rules.named import Comparison
from torch_clr.stored.json_schema import VERSION
from torch_clr.stored.plain_data import from_plain, to_plain, upgraded, validated
from torch_clr.support.files import MODEL_FILE, replacing
from torch_clr.tabular.coding.kinds import Column
from torch_clr.tabular.coding.predictors import Predictor
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.parameters import Parameters, check_storable, record_of
from torch_clr.tabular.model.profiles import LEVELS
from torch_clr.tabular.model.rules import Rule

FORMAT = "torch-clr model"


def json_values(record: Any) -> Any:
    """Return dataclasses and tuples as dictionaries and lists, with None for a number that is not finite."""
    return json.loads(to_json(record, inf_nan_mode="null"))


def save(path: str | os.PathLike[str], parameters: Parameters, model: Model) -> None:
    """Write the parameters and the model as JSON with a checksum. An existing file is replaced only by a whole one."""
    check_storable(model.family, parameters.fitter, model.classes)
    fit = to_plain("fit", {"parameters": parameters, "model": model}, for_json=True)
    content = json.loads(json.dumps(fit, default=_as_json), parse_constant=lambda _: None)
    document = {"format": FORMAT, "version": VERSION, "checksum": _checksum(content), **content}
    with replacing(path, MODEL_FILE) as draft:
        draft.write_text(json.dumps(document, indent=1, ensure_ascii=False, allow_nan=False) + "\n", encoding="utf-8")


def load(path: str | os.PathLike[str]) -> tuple[Parameters, Model]:
    """Return the parameters and the model in a saved file. A file that is damaged or too new raises a `ValueError`."""
    try:
        document = json.loads(Path(path).read_bytes(), parse_int=_whole_number)
    except OverflowError as error:
        raise ValueError(f"{path} is damaged: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is damaged, or is not a saved model: it is not valid JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'{path} is not a saved model: it lacks "format": "{FORMAT}"')
    version = document.get("version")
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"{path} was saved by a newer torch-clr: its format is version {version}, and this one reads up to "
            f"version {VERSION}. Upgrade torch-clr to load it"
        )
    try:
        return _read(document)
    except (ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def _as_json(value: Any) -> Any:
    """Return a NumPy scalar, a family or a fitter as plain data that `json` can write."""
    return value.item() if isinstance(value, np.generic) else record_of(value)


def _whole_number(text: str) -> int:
    """Parse an integer, and raise an OverflowError if it is too large for a float, as which it may later be used."""
    if abs(float(text)) > sys.float_info.max:
        raise OverflowError(f"the number {text[:10]}… has {len(text):,} digits, which is too large")
    return int(text)


def _read(document: dict[str, Any]) -> tuple[Parameters, Model]:
    """Return the parameters and the model in a parsed file of any version. Damage raises a ValueError."""
    content = {key: document.get(key) for key in ("parameters", "model")}
    if type(version := document.get("version")) is not int or version < 1:
        raise ValueError(f"version must be a whole number from 1, got {version!r:.40}")
    fit = from_plain("fit", validated(upgraded("fit", content, version)))
    model, arguments = fit["model"], fit["parameters"].arguments()
    if model.family.has_classes:
        # Only the number of classes brings the multinomial family, which is refused as an argument.
        parameters = replace(Parameters.checked(arguments | {"family": "binary"}), family=model.family)
    else:
        parameters = Parameters.checked(arguments)
    signs, required = fit["parameters"].monotonic_cst, fit["parameters"].require
    parameters = parameters.with_constraints(dict(signs or ()), required, list(model.names))
    if flaw := next(_flaws(model), None):
        raise ValueError(flaw)
    if document.get("checksum", "") not in (None, _checksum(content)):
        raise ValueError(
            'its content does not match its checksum. If you changed it on purpose, set "checksum" to null'
        )
    return parameters, model


def _checksum(content: dict[str, Any]) -> str:
    """Return a hash of the content that is blind to spaces, to the order of keys, and to 3.0 written as 3."""

    def number(text: str) -> float:
        return float(text) + 0.0

    uniform = json.loads(json.dumps(content), parse_int=number, parse_float=number)
    return hashlib.sha256(json.dumps(uniform, sort_keys=True).encode()).hexdigest()


def _flaws(model: Model) -> Iterator[str]:
    """Yield each way in which a loaded model's parts do not fit together. An unknown column or value raises instead."""
    names = [column.name for column in model.columns]
    if len(set(model.names)) < len(model.names) or len(set(names)) < len(names) or not set(names) <= set(model.names):
        yield "the names of its columns repeat or disagree"
    if not model.rules or not model.candidates:
        yield "it has no rule"
    if min([model.target_spread, *(predictor.largest for predictor in model.predictors)]) < 0:
        yield "a spread or a magnitude is negative"
    for column in model.columns:
        column.code(column.typical)
        low, high = column.fences
        if column.categorical and column.fences != (None, None):
            yield f"the {column.kind} column {column.name!r} has fences"
        if low is not None and high is not None and low > high:
            yield f"the fences of the column {column.name!r} are not in rising order"
    for predictor in model.predictors:
        column = model.column(predictor.column)
        yield from (f"the predictor {predictor.label!r} {flaw}" for flaw in _predictor_flaws(predictor, column))
    tables = [predictor.label for predictor in model.predictors if predictor.effects]
    if len(set(tables)) < len(tables):
        yield "two tables of effects of one column have the same number"
    every_rule = (*model.rules, model.global_fit, *model.candidates, *filter(None, [model.rest]))
    for rule in every_rule:
        if rule.limits is not None and (
            len(rule.limits) != len(model.predictors) or any(low > high for low, high in filter(None, rule.limits))
        ):
            yield "the limits of a rule do not suit its predictors"
        each = (len(model.classes or ()),) if model.family.has_classes else ()
        if (np.shape(rule.intercept), len(rule.class_totals)) != (each, sum(each)):
            yield "a rule does not have one intercept for each of its outputs"
        if (shape := np.array(rule.coef, object).shape) != (*each, len(model.predictors)):
            yield f"a rule has {' by '.join(map(str, shape))} coefficients for {len(model.predictors)} predictors"
        if not 0 < len(rule.condition.terms) == len(rule.terms):
            yield f"a rule has {len(rule.condition.terms)} terms, and figures for {len(rule.terms)}"
        if not _has_sound_domain(rule, names):
            yield "the domain of a rule does not suit its predictors"
    resampled = model.stability.conditions if model.stability else ()
    for condition in (*(rule.condition for rule in every_rule), *resampled):
        for literal in condition.literals:
            if not _sound(literal, model):
                yield f"the literal {literal.column!r} {literal.operator} {literal.value!r} makes no sense"
    if model.covers_all and model.rules[-1].condition.names:
        yield "its last segment does not always hold"
    if (count := len(model.classes or ())) and not model.family.predicts_probabilities:
        yield "it has classes, but its family has none"
    if (count > 2) != model.family.has_classes or count == 1 or (count > 2 and not model.covers_all):
        yield "its classes do not suit its family"
    for histogram in model.distributions:
        column, cells = model.column(histogram.column), set(histogram.cells) - {None}
        is_known = cells <= set(range(-1, max(len(column.levels), 2))) if column.categorical else bool(cells)
        if not is_known or [*map(len, histogram.shares)] != [len(histogram.cells)] * (len(model.rules) + 1):
            yield f"the distribution of the column {histogram.column!r} does not suit its levels or its rules"
    if model.stability and not (resampled and all(condition.terms for condition in resampled)):
        yield "its stability comes from no resample"
    for profile in model.profiles:
        model.column(profile.column)
        has_levels = {len(profile.missing), len(profile.new)} <= {0, len(LEVELS)}
        if not has_levels or (profile.ends is not None and profile.ends[0] >= profile.ends[1]):
            yield f"the profile of the column {profile.column!r} makes no sense"
    if model.figures is not None:
        if model.figures.exposure_scale is not None and model.figures.exposure_scale[0] <= 0:
            yield "the usual exposure is not above zero"
        if any(len(each) != 1 + len(LEVELS) for each in model.figures.exposure_levels):
            yield "a band of exposures lacks its levels"
        if [len(rule.term_errors) for rule in model.figures.rules] != [len(rule.terms) for rule in model.rules]:
            yield "its held-out figures are not those of its rules"
        if any([0, *rule.radii] != sorted([0, *rule.radii]) for rule in model.figures.rules):
            yield "the radii of its prediction intervals do not rise from zero"


def _predictor_flaws(predictor: Predictor, column: Column) -> Iterator[str]:
    """Yield what is wrong with a predictor of this column, as the rest of a sentence about it."""
    transform, ends = predictor.transform, predictor.ends
    if transform == "effects":
        suits = column.kind in ("category", "number")
    else:
        suits = transform == "missing" or column.kind == "number" or column.categorical != (predictor.level is None)
    if not suits:
        yield f"does not suit a {column.kind} column"
    if transform == "log" and predictor.floor <= 0:
        yield "has no floor above zero"
    if transform == "beyond" and (ends is None or ends[0] > ends[1]):
        yield "needs the two ends of a range, in rising order"
    if transform == "effects" and not predictor.effects:
        yield "has an empty table of effects"
    fields = {"a level": (predictor.level, None), "ends": (ends, "beyond")}
    for noun, (value, owner) in (fields | {"a table of effects": (predictor.effects or None, "effects")}).items():
        if value is not None and transform != owner:
            yield f"has {noun}, which its transform does not take"
    codes = column.codes([level for level, _ in predictor.effects])
    if len(set(codes)) < len(codes):
        yield "lists a level twice"
    if predictor.level is not None:
        column.code(predictor.level)


def _has_sound_domain(rule: Rule, names: list[str]) -> bool:
    if (domain := rule.domain) is None:
        return True
    size = len(domain.centre)
    return (
        size <= len(domain.places) == len(domain.low) == len(domain.high)
        and set(domain.places) <= set(range(len(rule.slopes)))
        and [len(row) for row in domain.whitening] == [size] * size
        and domain.distance > 0
        and {*(domain.levels or ()), *(domain.special or ())} <= set(names)
    )


def _sound(literal: Comparison, model: Model) -> bool:
    """Return whether a literal's operator suits its value and its column. An unknown one of either raises instead."""
    column = model.column(literal.column)
    if literal.operator.endswith("missing"):
        return literal.value is None
    column.codes(literal.values)
    if literal.operator in ("in", "not in"):
        return isinstance(literal.value, tuple) and len(literal.value) > 0
    return isinstance(literal.value, Value) and not (column.categorical and literal.operator in ("<=", ">"))
