"""Conditional linear regression on tables: the scikit-learn estimators, and the results that they return."""

from typing import TYPE_CHECKING

from torch_clr.support.public_names import load_on_first_use as _load_on_first_use

if TYPE_CHECKING:
    from torch_clr.tabular.coding.schema import Coding as Coding
    from torch_clr.tabular.estimators.conditional import ConditionalClassifier as ConditionalClassifier
    from torch_clr.tabular.estimators.conditional import ConditionalRegressor as ConditionalRegressor
    from torch_clr.tabular.estimators.every_row import SegmentedClassifier as SegmentedClassifier
    from torch_clr.tabular.estimators.every_row import SegmentedRegressor as SegmentedRegressor
    from torch_clr.tabular.model.measures import Estimate as Estimate
    from torch_clr.tabular.model.measures import Figures as Figures
    from torch_clr.tabular.model.measures import HeldOut as HeldOut
    from torch_clr.tabular.model.rules import Rule as Rule
    from torch_clr.tabular.present.plots import plot_calibration as plot_calibration
    from torch_clr.tabular.present.plots import plot_coefficients as plot_coefficients
    from torch_clr.tabular.present.plots import plot_coverage_curve as plot_coverage_curve
    from torch_clr.tabular.present.plots import plot_effects as plot_effects
    from torch_clr.tabular.present.plots import plot_importance as plot_importance
    from torch_clr.tabular.present.plots import plot_periods as plot_periods
    from torch_clr.tabular.present.plots import plot_predictions as plot_predictions
    from torch_clr.tabular.present.plots import plot_waterfall as plot_waterfall
    from torch_clr.tabular.present.report import write_report as write_report
    from torch_clr.tabular.present.summary import Evaluation as Evaluation
    from torch_clr.tabular.sql import Sql as Sql
    from torch_clr.tabular.table_slices import TableSlice as TableSlice
    from torch_clr.tabular.table_slices import find_slice as find_slice
    from torch_clr.tabular.treatment.subgroup import TableEffect as TableEffect
    from torch_clr.tabular.treatment.subgroup import find_effect as find_effect
    from torch_clr.tabular.validation.new_rows import covered_score as covered_score

__all__, __getattr__, __dir__ = _load_on_first_use(__name__)
