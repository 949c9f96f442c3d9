"""Keep the module paths of earlier releases importable. Pickles name the modules of their classes."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ROOT = "torch_clr."
_STAGES = ("fit", "local", "pairs", "proposals", "selection", "smoothing", "starts", "table_search")
_SEARCH_STAGES = ["tabular.search", *(f"tabular.search.{name}" for name in _STAGES)]
# Each released path, and the modules that now hold its names.
MOVED = {
    "assembly": "results",
    "checks": "support.checks",
    "cli.inputs": "cli.opening",
    "explain.rules": "explain.rule_lists",
    "files": "support.files",
    "finishing": "stages.finishing",
    "gated": "logic.gate model.gated_linear",
    "logic.gated": "logic.gate model.gated_linear",
    "grouping": "data.grouping",
    "inputs": "data.inputs",
    "notices": "support.notices",
    "ranks": "data.collectives",
    "records": "support.records",
    "rows": "data.rows",
    "solvers.layer": "solvers.cvxpy_layer",
    "solvers.protocol": "solvers.interface",
    "source": "data.source",
    "stages.constants": "stages.whitening",
    "tabular.attribution": "tabular.model.attribution",
    "tabular.canonical": "tabular.coding.canonical",
    "tabular.cells": "tabular.coding.cells",
    "tabular.chunks": "tabular.coding.chunks",
    "tabular.coded": "tabular.coding.coded",
    "tabular.columns": "tabular.coding.kinds",
    "tabular.crossfit": "tabular.validation.crossfit",
    "tabular.estimates": "tabular.validation.estimates",
    "tabular.figures": "tabular.model.measures",
    "tabular.frames": "tabular.coding.frames",
    "tabular.labels": "tabular.coding.labels",
    "tabular.markup": "tabular.present.markup",
    "tabular.plots": "tabular.present.plots",
    "tabular.reading.advice": "cli.reading.advice",
    "tabular.reading.formats": "cli.reading.formats",
    "tabular.reading.layout": "cli.reading.layout",
    "tabular.reading.options": "cli.reading.options",
    "tabular.reading.spelling": "cli.reading.spelling",
    "tabular.reading.table": "cli.reading.table",
    "tabular.reading.values": "cli.reading.values",
    "tabular.report": "tabular.present.report",
    "tabular.rule_list": "tabular.fitting.rule_search",
    "tabular.rules": "tabular.model.rules logic.named",
    "tabular.saved": "tabular.model.saved",
    "tabular.schema": "tabular.coding.schema",
    "tabular.scoring": "tabular.validation.scoring",
    "tabular.selection": "tabular.coding.usable",
    "tabular.model.sql": "tabular.sql.query",
    "tabular.summary": "tabular.present.summary",
    "tabular.tally": "tabular.fitting.tally",
    "tabular.thresholds": "tabular.fitting.date_thresholds",
    "tabular.reading": "cli.reading",
    **dict.fromkeys(_SEARCH_STAGES, "tabular.fitting.table_search"),
    "tabular.estimator": "tabular.estimators.conditional",
    "tabular.evaluation": "tabular.present.evaluation",
    "tabular.parameters": "tabular.model.parameters",
    "tabular.segment": "tabular.model.coded_rule",
    "tabular.table_search": "tabular.fitting.table_search",
}


class _MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_moved = name.startswith(_ROOT) and name.removeprefix(_ROOT) in MOVED
        return ModuleSpec(name, self, is_package=True) if is_moved else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: find(MOVED[module.__name__.removeprefix(_ROOT)], name)


def find(homes: str, name: str) -> Any:
    """`name` in the first of the modules that has it. `homes` lists their paths, with spaces between."""
    for home in [] if name.startswith("__") else homes.split():
        if name in vars(module := import_module(_ROOT + home)):
            return getattr(module, name)
    raise AttributeError(f"{name!r} is not in {homes}")


def install() -> None:
    sys.meta_path.append(_MovedModules())
