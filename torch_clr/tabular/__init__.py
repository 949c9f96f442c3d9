"""Conditional linear regression on tables: the scikit-learn estimator, and the results that it returns."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch_clr.tabular.estimator import ConditionalRegressor as ConditionalRegressor
    from torch_clr.tabular.figures import Estimate as Estimate
    from torch_clr.tabular.figures import Figures as Figures
    from torch_clr.tabular.figures import HeldOut as HeldOut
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
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    """Load a public name on first use, so that the light modules here can be imported without torch."""
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
