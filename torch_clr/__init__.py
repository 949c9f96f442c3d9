"""Conditional linear regression: a readable condition, and a linear model that fits where it holds."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torch_clr.stored import old_names as _old_names

if TYPE_CHECKING:
    from torch_clr import datasets as datasets
    from torch_clr import equations as equations
    from torch_clr import explain as explain
    from torch_clr import families as families
    from torch_clr import sketch as sketch
    from torch_clr import solvers as solvers
    from torch_clr import stored as stored
    from torch_clr import tabular as tabular
    from torch_clr import theory as theory
    from torch_clr.data.rows import Rows as Rows
    from torch_clr.grouped import GroupedRegression as GroupedRegression
    from torch_clr.grouped import GroupedResult as GroupedResult
    from torch_clr.layer import ConditionalLinear as ConditionalLinear
    from torch_clr.layer import LayerOutput as LayerOutput
    from torch_clr.logic.columns import Columns as Columns
    from torch_clr.logic.condition import Condition as Condition
    from torch_clr.logic.splits import Split as Split
    from torch_clr.logic.terms import Terms as Terms
    from torch_clr.logic.thresholds import LearnableThresholds as LearnableThresholds
    from torch_clr.losses import TermLosses as TermLosses
    from torch_clr.model.rule_model import RuleModel as RuleModel
    from torch_clr.model.rule_model import RuleOutput as RuleOutput
    from torch_clr.pipeline import ColumnSearch as ColumnSearch
    from torch_clr.pipeline import ConditionalLinearRegression as ConditionalLinearRegression
    from torch_clr.pipeline import PaperSearch as PaperSearch
    from torch_clr.results import Candidate as Candidate
    from torch_clr.results import Result as Result
    from torch_clr.search.policy import SearchPolicy as SearchPolicy
    from torch_clr.segmented import Segmentation as Segmentation
    from torch_clr.segmented import SegmentedRegression as SegmentedRegression
    from torch_clr.slices import Slice as Slice
    from torch_clr.slices import find_slice as find_slice
    from torch_clr.stages.cover import GreedyCover as GreedyCover
    from torch_clr.stages.decomposition import PaddedDecomposition as PaddedDecomposition
    from torch_clr.stages.list_regression import ListRegression as ListRegression
    from torch_clr.stages.paper_cover import PaperCover as PaperCover
    from torch_clr.stages.polishing import Polishing as Polishing
    from torch_clr.stages.refit import Refit as Refit
    from torch_clr.stages.reweighting import OutlierReweighting as OutlierReweighting
    from torch_clr.stages.sdp import SoftRegressionSDP as SoftRegressionSDP
    from torch_clr.stages.soft_cover import SoftCover as SoftCover
    from torch_clr.stages.soft_regression import SoftRegression as SoftRegression
    from torch_clr.support.notices import FitWarning as FitWarning
    from torch_clr.support.status import Status as Status
    from torch_clr.tabular.estimators.conditional import ConditionalClassifier as ConditionalClassifier
    from torch_clr.tabular.estimators.conditional import ConditionalRegressor as ConditionalRegressor
    from torch_clr.tabular.estimators.every_row import SegmentedClassifier as SegmentedClassifier
    from torch_clr.tabular.estimators.every_row import SegmentedRegressor as SegmentedRegressor
    from torch_clr.tabular.fitting.table_search import TableSearch as TableSearch

__version__ = "0.4.0"

_SUBPACKAGES = ("datasets", "equations", "explain", "families", "sketch", "solvers", "stored", "tabular", "theory")
_HOMES = {
    "Candidate": "results",
    "ColumnSearch": "pipeline",
    "Columns": "logic.columns",
    "Condition": "logic.condition",
    "ConditionalClassifier": "tabular.estimators.conditional",
    "ConditionalLinear": "layer",
    "ConditionalLinearRegression": "pipeline",
    "ConditionalRegressor": "tabular.estimators.conditional",
    "FitWarning": "support.notices",
    "GreedyCover": "stages.cover",
    "GroupedRegression": "grouped",
    "GroupedResult": "grouped",
    "LayerOutput": "layer",
    "LearnableThresholds": "logic.thresholds",
    "ListRegression": "stages.list_regression",
    "OutlierReweighting": "stages.reweighting",
    "PaddedDecomposition": "stages.decomposition",
    "PaperCover": "stages.paper_cover",
    "PaperSearch": "pipeline",
    "Polishing": "stages.polishing",
    "Refit": "stages.refit",
    "Result": "results",
    "Rows": "data.rows",
    "RuleModel": "model.rule_model",
    "RuleOutput": "model.rule_model",
    "SearchPolicy": "search.policy",
    "Segmentation": "segmented",
    "SegmentedRegression": "segmented",
    "SegmentedClassifier": "tabular.estimators.every_row",
    "SegmentedRegressor": "tabular.estimators.every_row",
    "Slice": "slices",
    "SoftCover": "stages.soft_cover",
    "SoftRegression": "stages.soft_regression",
    "SoftRegressionSDP": "stages.sdp",
    "Split": "logic.splits",
    "Status": "support.status",
    "TableSearch": "tabular.fitting.table_search",
    "TermLosses": "losses",
    "Terms": "logic.terms",
    "find_slice": "slices",
}
__all__ = [*_HOMES, *_SUBPACKAGES]
_old_names.install()


def __getattr__(name: str) -> Any:
    """Load a public name on first use, so that each user pays only for the libraries that they need."""
    if name in _SUBPACKAGES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
