"""The settings of the search on real columns."""

from dataclasses import dataclass, fields

from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_count, require_positive

_LEAST_COUNTS = {"bins": 8, "max_columns": 2, "max_start_predictors": 2}


@public("torch_clr")
@dataclass(frozen=True, kw_only=True)
class SearchPolicy:
    """How much work the search on real columns does, which of its stages run, and what a literal must earn.

    Parameters
    ----------
    bins : int
        The number of quantiles of a numeric column at which thresholds are tried, and of single categories.
    max_columns : int
        Of more columns than this, the search keeps those whose single literals fit best.
    max_start_predictors : int
        Of more predictors than this, the pairs and the starting equations see only the most important.
    pair_work : float
        About the most arithmetic operations for fitting all pairs of literals. Past it, only the best columns pair up.
    afresh : bool
        If False, a call with a `start` skips the pairs and the starting equations, which is quicker.
    term_points, group_points : int
        How many starting equations are the best terms' own fits, and how many are shared by categories of one column.
    trimmed_terms : int
        How many terms get a trimmed fit, on the half of their rows that fit best. The best such fit is one more start.
    refits : int
        How often the cover of a whole regime, or for the objective "gain", is repeated with the fit on its own rows.
    smoothing : bool
        Whether to cover for each row's expected error, which a boosted forest estimates. If False, the search ends at
        the best cover for the observed errors, which overfits more.
    regimes : bool
        Whether a condition may widen past μ to all the rows on which its equation holds.
    raw_charge, smooth_charge, gain_charge : float
        The penalty for each literal in a cover for the observed errors, for the expected errors, and for the objective
        "gain". Larger ones give shorter conditions. The unit is 1/√(covered rows), which is about the relative standard
        error of a mean cost.

    Raises
    ------
    ValueError
        If a setting is out of its range.
    """

    bins: int = 32
    max_columns: int = 64
    max_start_predictors: int = 32
    pair_work: float = 5e9
    afresh: bool = True
    term_points: int = 1
    group_points: int = 2
    trimmed_terms: int = 128
    refits: int = 1
    smoothing: bool = True
    regimes: bool = True
    raw_charge: float = 0.25
    smooth_charge: float = 0.25
    gain_charge: float = 0.5

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if each.type is int:
                require_count(each.name, value, _LEAST_COUNTS.get(each.name, 0))
            elif each.type is float:
                require_positive(each.name, value)
            elif value not in (True, False):
                raise ValueError(f"{each.name} must be True or False, got {value!r}")
