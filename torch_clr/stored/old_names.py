"""The finder of the classes that pickles of releases 0.1 to 0.3 name by their internal paths.

A name leads to today's class of its kind, whose `__setstate__` passes the old state to `old_pickles.py`. A name without
such a class leads to an inert record, which the converter of the object that holds it reads. The table is closed, since
later pickles name only public paths.
"""

import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torch_clr.stored import class_of, kind_of

# Each module of those releases, and the names in it that a pickle can hold.
_NAMES = {
    "data.rows": "Rows",
    "datasets": "PlantedGroups PlantedProblem",
    "equations.generalised": "Generalised",
    "equations.guarded": "GuardedLeastSquares",
    "equations.huber": "Huber",
    "equations.intercept": "Origin",
    "equations.protocol": "Equation FitBySums",
    "equations.quadratic": "LeastSquares Ridge",
    "equations.quantile": "Quantile",
    "equations.select": "Select",
    "equations.sparse": "Sparse",
    "explain.explanation": "Explanation RuleExplanation",
    "families.classes": "Binary Multinomial",
    "families.family": "Family",
    "families.gaussian": "LogNormal Normal",
    "families.power_variance": "Gamma Poisson Tweedie",
    "gated": "GatedLinear",
    "grouped": "GroupedRegression GroupedResult _Assigner",
    "layer.conditional_linear": "ConditionalLinear LayerOutput",
    "layer.held_rule": "HeldRule",
    "layer.replay": "RecentSteps",
    "layer.state": "PaddedGate RecentRows RunningFits UsualRange",
    "logic.columns": "Columns",
    "logic.condition": "Condition",
    "logic.gated": "GatedLinear",
    "logic.named": "Comparison Conjunction Disjunction",
    "logic.packed": "PackedTerms",
    "logic.splits": "Split",
    "logic.terms": "ColumnTerms Terms",
    "logic.thresholds": "LearnableThresholds",
    "losses": "TermLosses",
    "model.gated_linear": "GatedLinear",
    "model.rule_gates": "RuleGates",
    "model.rule_model": "RuleModel RuleOutput",
    "notices": "FitWarning",
    "pipeline": "ConditionalLinearRegression",
    "pipeline.column_search": "ColumnSearch",
    "pipeline.paper_search": "PaperSearch",
    "pipeline.regression_module": "ConditionalLinearRegression",
    "results": "Candidate Result Status",
    "rows": "Rows",
    "search.policy": "SearchPolicy",
    "segmented.segmentation": "Segmentation",
    "segmented.segmented_regression": "SegmentedRegression",
    "sketch.transforms": "RowSampling SRHT",
    "slices.tensor_slices": "Slice",
    "solvers.cvxpy_layer": "CvxpyLayersSolver",
    "solvers.interface": "SolverResult",
    "solvers.layer": "CvxpyLayersSolver",
    "solvers.protocol": "SolverResult",
    "solvers.structured": "StructuredSolver",
    "stages.claims": "Mixture",
    "stages.cover": "Covering GreedyCover",
    "stages.decomposition": "PaddedDecomposition",
    "stages.list_regression": "Level ListRegression RegressionList",
    "stages.mixture": "Background Shared",
    "stages.paper_cover": "PaperCover",
    "stages.polishing": "PolishedList Polishing",
    "stages.refit": "Fits Refit",
    "stages.reweighting": "OutlierReweighting Reweighting",
    "stages.sdp": "SDPSolution SoftRegressionSDP",
    "stages.soft_cover": "SoftCover",
    "stages.soft_regression": "SoftRegression SoftRegressionResult",
    "stages.whitening": "Frame",
    "support.notices": "FitWarning",
    "support.objectives": "Objective",
    "support.status": "Status",
    "tabular.auditing.table_slices": "TableSlice",
    "tabular.coding.coding": "Coding",
    "tabular.coding.kinds": "Column",
    "tabular.coding.predictors": "Predictor",
    "tabular.coding.schema": "Predictor Schema",
    "tabular.coding.spelling": "Spelling",
    "tabular.columns": "Column",
    "tabular.estimator": "ConditionalRegressor",
    "tabular.estimators.conditional": "ConditionalClassifier ConditionalRegressor",
    "tabular.estimators.every_row": "SegmentedClassifier SegmentedRegressor",
    "tabular.evaluation": "Evaluation",
    "tabular.figures": "CurvePoint Estimate Figures HeldOut RuleFigures",
    "tabular.fitting.table_search": "TableSearch",
    "tabular.model": "Model",
    "tabular.model.coded_rule": "Segment",
    "tabular.model.domain": "Domain",
    "tabular.model.findings": "Certificate Contrast PathPoint Stability ThresholdRange",
    "tabular.model.fitted": "Model",
    "tabular.model.measures": "CalibrationPoint Coefficient CurvePoint Estimate Figures HeldOut RuleFigures",
    "tabular.model.parameters": "Parameters",
    "tabular.model.rules": "Rule TermFit Totals",
    "tabular.model.served": "ServedRules",
    "tabular.model.sql": "Sql",
    "tabular.parameters": "Parameters",
    "tabular.present.evaluation": "Evaluation",
    "tabular.rules": "Comparison Conjunction Disjunction Rule TermFit",
    "tabular.schema": "Predictor Schema",
    "tabular.scoring": "covered_score",
    "tabular.search.fit": "RobustFit",
    "tabular.search.local": "LocalSearch",
    "tabular.search.pairs": "PairFits",
    "tabular.search.proposals": "Proposer",
    "tabular.search.selection": "HeldOutSelection",
    "tabular.search.smoothing": "SmoothedCosts",
    "tabular.search.starts": "Starts",
    "tabular.search.table_search": "TableSearch",
    "tabular.segment": "Segment Split",
    "tabular.sql": "Sql",
    "tabular.sql.query": "Sql",
    "tabular.table_search": "TableSearch",
    "tabular.validation.new_rows": "covered_score",
    "tabular.validation.scoring": "covered_score",
    "theory": "SpectralBounds",
}
# Python imports the packages above a module first.
_MODULES = {".".join(["torch_clr", *path.split(".")[:depth]]) for path in _NAMES for depth in (1, 2, 3)}


class InertRecord:
    """What an old pickle loads in place of an object whose class no longer exists.

    It keeps the constructor's `arguments`, and has the pickled state as its attributes, for a converter to read.
    """

    __slots__ = ("__dict__", "arguments")

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments


def old_paths(name: str) -> list[str]:
    """Return the full dotted paths under which pickles of releases 0.1 to 0.3 refer to the class called `name`."""
    return [f"torch_clr.{module}.{name}" for module, names in _NAMES.items() if name in names.split()]


class _Finder(MetaPathFinder):
    """An import hook that lets each old module be imported with its old names, whether or not its file exists."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        others = (each for each in sys.meta_path if not isinstance(each, _Finder) and hasattr(each, "find_spec"))
        spec = next(filter(None, (each.find_spec(name, path, target) for each in others)), None)
        if spec is None or spec.loader is None:
            return ModuleSpec(name, _Loader(None), is_package=True)
        spec.loader = _Loader(spec.loader)
        return spec


class _Loader(Loader):
    """A loader that runs a module's `real` loader, if the module still exists, and then adds its old class names."""

    def __init__(self, real: Loader | None) -> None:
        self.real = real

    def __getattr__(self, name: str) -> Any:
        """Pass any other attribute on to the real loader, which tools ask for a module's source."""
        return getattr(vars(self).get("real"), name)

    def exec_module(self, module: ModuleType) -> None:
        if self.real is not None and module.__spec__ is not None:
            module.__loader__ = module.__spec__.loader = self.real
            self.real.exec_module(module)
        if any(path.startswith(f"{module.__name__}.") for path in _MODULES):
            # An old package may be a single file today, and Python looks for submodules only where there is a path.
            vars(module).setdefault("__path__", [])
        names = _NAMES.get(module.__name__.removeprefix("torch_clr."), "").split()

        def find(name: str) -> Any:
            if name not in names:
                raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
            # A public class `Objective` would not be the enumeration that these pickles name.
            return (name != "Objective" and class_of(kind_of(name))) or InertRecord

        vars(module).setdefault("__getattr__", find)


def install() -> None:
    """Install the import hook for old pickles' names, first in `sys.meta_path` so that it sees existing files too."""
    sys.meta_path.insert(0, _Finder())
