"""Conditional linear regression on tables: the scikit-learn estimator, and the results that it returns."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch_clr.tabular.estimator import ConditionalRegressor as ConditionalRegressor
    from torch_clr.tabular.figures import Estimate as Estimate
    from torch_clr.tabular.figures import Figures as Figures
    from torch_clr.tabular.figures import HeldOut as HeldOut
    from torch_clr.tabular.plots import plot_coefficients as plot_coefficients
    from torch_clr.tabular.plots import plot_coverage_curve as plot_coverage_curve
    from torch_clr.tabular.plots import plot_importance as plot_importance
    from torch_clr.tabular.plots import plot_predictions as plot_predictions
    from torch_clr.tabular.plots import plot_waterfall as plot_waterfall
    from torch_clr.tabular.report import write_report as write_report
    from torch_clr.tabular.rules import Rule as Rule
    from torch_clr.tabular.scoring import covered_score as covered_score
    from torch_clr.tabular.sql import Sql as Sql

_HOMES = {
    "ConditionalRegressor": "estimator",
    "Estimate": "figures",
    "Figures": "figures",
    "HeldOut": "figures",
    "Rule": "rules",
    "Sql": "sql",
    "covered_score": "scoring",
    "plot_coefficients": "plots",
    "plot_coverage_curve": "plots",
    "plot_importance": "plots",
    "plot_predictions": "plots",
    "plot_waterfall": "plots",
    "write_report": "report",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    """Load a public name on first use, so that the light modules here can be imported without torch."""
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
