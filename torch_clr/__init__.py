"""Conditional linear regression: a readable condition, and a linear model that fits where it holds."""

from typing import TYPE_CHECKING

from torch_clr.stored import old_names as _old_names
from torch_clr.support.public_names import load_on_first_use as _load_on_first_use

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
    from torch_clr.paper.paper_search import PaperSearch as PaperSearch
    from torch_clr.paper.polishing import Polishing as Polishing
    from torch_clr.paper.refit import Refit as Refit
    from torch_clr.paper.results import Candidate as Candidate
    from torch_clr.paper.results import Result as Result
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
    from torch_clr.search.one_rule.objectives import Objective as Objective
    from torch_clr.search.one_rule.objectives import RuleFit as RuleFit
    from torch_clr.search.one_rule.regressions import SearchPolicy as SearchPolicy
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

__all__, __getattr__, __dir__ = _load_on_first_use(__name__)
_old_names.install()
