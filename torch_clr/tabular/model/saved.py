"""Models as JSON files. docs/saved-models.md describes the format.

The fields of `Parameters`, of `Model` and of the dataclasses within it are the keys of the file. Changing one changes
the format: raise `VERSION`, and convert the older documents in `load`.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch_clr.logic.named import Comparison
from torch_clr.support.files import replacing
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.json_values import from_json, to_json
from torch_clr.tabular.parameters import Parameters

FORMAT = "torch-clr model"
VERSION = 1


def save(path: str | os.PathLike[str], parameters: Parameters, model: Model) -> None:
    content = {"parameters": to_json(parameters), "model": to_json(model)}
    document = {"format": FORMAT, "version": VERSION, "checksum": _checksum(content), **content}
    with replacing(path) as draft:
        draft.write_text(json.dumps(document, indent=1, ensure_ascii=False, allow_nan=False) + "\n", encoding="utf-8")


def load(path: str | os.PathLike[str]) -> tuple[Parameters, Model]:
    try:
        document = json.loads(Path(path).read_bytes())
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
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from None


def _read(document: dict[str, Any]) -> tuple[Parameters, Model]:
    if from_json(int, document.get("version"), "version") < 1:
        raise ValueError(f"there is no format version {document['version']}")
    content = {key: document.get(key) for key in ("parameters", "model")}
    parameters = Parameters.checked(from_json(Parameters, content["parameters"], "parameters").arguments())
    model = from_json(Model, content["model"], "model")
    if flaw := next(_flaws(model), None):
        raise ValueError(flaw)
    if document.get("checksum", "") not in (None, _checksum(content)):
        raise ValueError(
            'its content does not match its checksum. If you changed it on purpose, set "checksum" to null'
        )
    return parameters, model


def _checksum(content: dict[str, Any]) -> str:
    """A hash that survives reformatting: of spaces, of the order of keys, and of 3.0 as 3."""

    def number(text: str) -> float:
        return float(text) + 0.0

    uniform = json.loads(json.dumps(content), parse_int=number, parse_float=number)
    return hashlib.sha256(json.dumps(uniform, sort_keys=True).encode()).hexdigest()


def _flaws(model: Model) -> Iterator[str]:
    """Parts that have the right types and yet don't fit together. An unknown column or value raises by itself."""
    names = [column.name for column in model.columns]
    if len(set(model.names)) < len(model.names) or len(set(names)) < len(names) or not set(names) <= set(model.names):
        yield "the names of its columns repeat or disagree"
    if not model.rules or not model.candidates:
        yield "it has no rule"
    if min([model.target_spread, *(predictor.largest for predictor in model.predictors)]) < 0:
        yield "a spread or a magnitude is negative"
    for column in model.columns:
        column.code(column.typical)
    for predictor in model.predictors:
        column = model.column(predictor.column)
        if column.categorical == (predictor.level is None):
            yield f"the predictor {predictor.label!r} does not suit a {column.kind} column"
        if predictor.level is not None:
            column.code(predictor.level)
    for rule in (*model.rules, model.global_fit, *model.candidates):
        if len(rule.coef) != len(model.predictors):
            yield f"a rule has {len(rule.coef)} coefficients for {len(model.predictors)} predictors"
        if not 0 < len(rule.condition.terms) == len(rule.terms):
            yield f"a rule has {len(rule.condition.terms)} terms, and figures for {len(rule.terms)}"
        for term in rule.condition.terms:
            yield from (
                f"the literal {literal} makes no sense" for literal in term.literals if not _sound(literal, model)
            )
        rule.segment(model)
    if model.figures is not None:
        if [len(rule.term_errors) for rule in model.figures.rules] != [len(rule.terms) for rule in model.rules]:
            yield "its held-out figures are not those of its rules"
        if any([0, *rule.radii] != sorted([0, *rule.radii]) for rule in model.figures.rules):
            yield "the radii of its prediction intervals do not rise from zero"


def _sound(literal: Comparison, model: Model) -> bool:
    is_threshold = literal.operator in ("<=", ">")
    has_value = literal.value is not None
    return has_value == (literal.operator != "missing") and not (
        is_threshold and model.column(literal.column).categorical
    )
