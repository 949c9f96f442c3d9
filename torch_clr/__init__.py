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
    from torch_clr.conditional_regression import ConditionalLinearRegression as ConditionalLinearRegression
    from torch_clr.layer import ConditionalLinear as ConditionalLinear
    from torch_clr.layer import LayerOutput as LayerOutput
    from torch_clr.losses import TermLosses as TermLosses
    from torch_clr.paper.covers import GreedyCover as GreedyCover
    from torch_clr.paper.covers import PaperCover as PaperCover
    from torch_clr.paper.covers import SoftCover as SoftCover
    from torch_clr.paper.decomposition import PaddedDecomposition as PaddedDecomposition
    from torch_clr.paper.list_regression import ListRegression as ListRegression
    from torch_clr.paper.polishing import Polishing as Polishing
    from torch_clr.paper.refit import Refit as Refit
    from torch_clr.paper.soft_regression import OutlierReweighting as OutlierReweighting
    from torch_clr.paper.soft_regression import SoftRegression as SoftRegression
    from torch_clr.paper.soft_regression import SoftRegressionSDP as SoftRegressionSDP
    from torch_clr.rows.patterns import Rows as Rows
    from torch_clr.rules.columns import Columns as Columns
    from torch_clr.rules.condition import Condition as Condition
    from torch_clr.rules.literals import Split as Split
    from torch_clr.rules.rule_model import RuleModel as RuleModel
    from torch_clr.rules.rule_model import RuleOutput as RuleOutput
    from torch_clr.rules.terms import Terms as Terms
    from torch_clr.rules.thresholds import LearnableThresholds as LearnableThresholds
    from torch_clr.search.groups import GroupedRegression as GroupedRegression
    from torch_clr.search.groups import GroupedResult as GroupedResult
    from torch_clr.search.one_rule.column_search import ColumnSearch as ColumnSearch
    from torch_clr.search.one_rule.regressions import SearchPolicy as SearchPolicy
    from torch_clr.search.paper_search import PaperSearch as PaperSearch
    from torch_clr.search.results import Candidate as Candidate
    from torch_clr.search.results import Result as Result
    from torch_clr.search.segments.segmented_regression import Segmentation as Segmentation
    from torch_clr.search.segments.segmented_regression import SegmentedRegression as SegmentedRegression
    from torch_clr.search.slices import Slice as Slice
    from torch_clr.search.slices import find_slice as find_slice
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
    "Candidate": "search.results",
    "ColumnSearch": "search.one_rule.column_search",
    "Columns": "rules.columns",
    "Condition": "rules.condition",
    "ConditionalClassifier": "tabular.estimators.conditional",
    "ConditionalLinear": "layer",
    "ConditionalLinearRegression": "conditional_regression",
    "ConditionalRegressor": "tabular.estimators.conditional",
    "FitWarning": "support.notices",
    "GreedyCover": "paper.covers",
    "GroupedRegression": "search.groups",
    "GroupedResult": "search.groups",
    "LayerOutput": "layer",
    "LearnableThresholds": "rules.thresholds",
    "ListRegression": "paper.list_regression",
    "OutlierReweighting": "paper.soft_regression",
    "PaddedDecomposition": "paper.decomposition",
    "PaperCover": "paper.covers",
    "PaperSearch": "search.paper_search",
    "Polishing": "paper.polishing",
    "Refit": "paper.covers",
    "Result": "search.results",
    "Rows": "rows.patterns",
    "RuleModel": "rules.rule_model",
    "RuleOutput": "rules.rule_model",
    "SearchPolicy": "search.one_rule.regressions",
    "Segmentation": "search.segments.segmented_regression",
    "SegmentedRegression": "search.segments.segmented_regression",
    "SegmentedClassifier": "tabular.estimators.every_row",
    "SegmentedRegressor": "tabular.estimators.every_row",
    "Slice": "search.slices",
    "SoftCover": "paper.covers",
    "SoftRegression": "paper.soft_regression",
    "SoftRegressionSDP": "paper.soft_regression",
    "Split": "rules.literals",
    "Status": "support.status",
    "TableSearch": "tabular.fitting.table_search",
    "TermLosses": "losses",
    "Terms": "rules.terms",
    "find_slice": "search.slices",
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
