"""The names under which objects are stored, and the classes that those names stand for.

A kind is a name in lower-case words, and it never changes. The kind of a public class is its name in words, such as
"rule model". The other classes that a user can get hold of, or that a stored object holds, are listed in `PARTS`.
"""

import re
from functools import cache
from importlib import import_module
from typing import Any

# The class of each kind that has no public name. When a class is moved or renamed, only its path changes here.
PARTS = {
    "assigner": "search.groups._Assigner",
    "background": "search.mixture.Background",
    "calibration point": "tabular.model.measures.CalibrationPoint",
    "certificate": "tabular.model.measures.Certificate",
    "coefficient": "tabular.model.measures.Coefficient",
    "column": "tabular.coding.kinds.Column",
    "column terms": "rules.terms.ColumnTerms",
    "comparison": "rules.named.Comparison",
    "conjunction": "rules.named.Conjunction",
    "contrast": "tabular.model.measures.Contrast",
    "covering": "paper.covers.Covering",
    "curve point": "tabular.model.measures.CurvePoint",
    "disjunction": "rules.named.Disjunction",
    "domain": "tabular.model.domain.Domain",
    "fits": "paper.covers.Fits",
    "frame": "paper.whitening.Frame",
    "gated linear": "rules.rule_model.GatedLinear",
    "level": "paper.list_regression.Level",
    "mixture": "search.mixture.Mixture",
    "model": "tabular.model.fitted.Model",
    "origin": "equations.intercept.Origin",
    "packed terms": "rules.literals.PackedTerms",
    "parameters": "tabular.model.parameters.Parameters",
    "path point": "tabular.model.measures.PathPoint",
    "polished list": "paper.polishing.PolishedList",
    "predictor": "tabular.coding.predictors.Predictor",
    "regression list": "paper.list_regression.RegressionList",
    "reweighting": "paper.soft_regression.Reweighting",
    "rule figures": "tabular.model.measures.RuleFigures",
    "schema": "tabular.coding.schema.Schema",
    "sdp solution": "paper.soft_regression.SDPSolution",
    "segment": "tabular.fitting.table_search.Segment",
    "served rules": "tabular.model.served.ServedRules",
    "shared": "search.mixture.SharedEquations",
    "soft regression result": "paper.soft_regression.SoftRegressionResult",
    "spelling": "tabular.coding.spelling.Spelling",
    "stability": "tabular.model.measures.Stability",
    "term fit": "tabular.model.rules.TermFit",
    "threshold range": "tabular.model.measures.ThresholdRange",
    "totals": "tabular.model.rules.Totals",
}


def in_words(name: str) -> str:
    """Return the name of a class as a kind, such as "sdp solution" for `SDPSolution`."""
    return " ".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


@cache
def class_of(kind: str) -> Any:
    """Return the class of a kind, or None if there is no such class."""
    if kind in PARTS:
        module, _, name = PARTS[kind].rpartition(".")
        return getattr(import_module(f"torch_clr.{module}"), name)
    package = import_module("torch_clr")
    for path in ("", *(f".{name}" for name in package._SUBPACKAGES)):
        home = import_module(f"torch_clr{path}")
        for name in getattr(home, "__all__", vars(home)):
            if in_words(name) == kind:
                return getattr(home, name)
    return None


class Part:
    """What a pickle names in place of a class that has no public name, such as that of `to_module()`.

    `Part(kind)` returns an empty object of that kind, which the pickle then fills. Programs have no need to call it.

    Raises
    ------
    ValueError
        If this version of torch-clr has no such kind.
    """

    __module__ = "torch_clr.stored"

    def __new__(cls, kind: str) -> Any:
        if (found := class_of(kind)) is None:
            raise ValueError(f"the pickle holds a {kind!r}, which this torch-clr does not know: upgrade torch-clr")
        return object.__new__(found)
