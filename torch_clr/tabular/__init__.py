"""Conditional linear regression on tables: the scikit-learn estimators, and the results that they return."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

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
    from torch_clr.tabular.present.evaluation import Evaluation as Evaluation
    from torch_clr.tabular.present.plots import plot_calibration as plot_calibration
    from torch_clr.tabular.present.plots import plot_coefficients as plot_coefficients
    from torch_clr.tabular.present.plots import plot_coverage_curve as plot_coverage_curve
    from torch_clr.tabular.present.plots import plot_importance as plot_importance
    from torch_clr.tabular.present.plots import plot_predictions as plot_predictions
    from torch_clr.tabular.present.plots import plot_waterfall as plot_waterfall
    from torch_clr.tabular.present.report import write_report as write_report
    from torch_clr.tabular.sql.query import Sql as Sql
    from torch_clr.tabular.table_slices import TableSlice as TableSlice
    from torch_clr.tabular.table_slices import find_slice as find_slice
    from torch_clr.tabular.validation.new_rows import covered_score as covered_score

_HOMES = {
    "Coding": "coding.schema",
    "ConditionalClassifier": "estimators.conditional",
    "ConditionalRegressor": "estimators.conditional",
    "Estimate": "model.measures",
    "Evaluation": "present.evaluation",
    "Figures": "model.measures",
    "HeldOut": "model.measures",
    "Rule": "model.rules",
    "SegmentedClassifier": "estimators.every_row",
    "SegmentedRegressor": "estimators.every_row",
    "Sql": "sql.query",
    "TableSlice": "table_slices",
    "covered_score": "validation.scoring",
    "find_slice": "table_slices",
    "plot_calibration": "present.plots",
    "plot_coefficients": "present.plots",
    "plot_coverage_curve": "present.plots",
    "plot_importance": "present.plots",
    "plot_predictions": "present.plots",
    "plot_waterfall": "present.plots",
    "write_report": "present.report",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    """Load a public name on first use, so that the light modules here can be imported without torch."""
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
