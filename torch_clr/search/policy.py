"""The tuning values of the search on real columns."""

from dataclasses import dataclass, fields

from torch_clr.support.checks import require_count, require_positive

_LEAST_COUNTS = {"bins": 8, "max_columns": 2, "max_start_predictors": 2, "list_terms": 1, "survivors": 1, "depth": 1}
_MAY_BE_ZERO = ("set_price", "own_share", "risk", "cliff_doubt", "luck")


@dataclass(frozen=True, kw_only=True)
class SearchPolicy:
    """How the search on real columns spends its work, and what it asks of a literal.

    A charge is what a literal must save, in units of 1/√(covered rows) of the cost: about a standard error.

    Parameters
    ----------
    bins : int
        Each column's quantiles, or its commonest categories and one bin for the rest.
    max_columns : int
        A wider table keeps those whose single literals fit best.
    max_start_predictors : int
        With more, pairs and starts see the most important ones, and the overall fit's prediction for the rest.
    pair_work : float
        About the operations that the pairs may take. Past it, they keep to the best columns.
    afresh : bool
        False skips the pairs and the starts when the call has a `start`, which is far quicker.
    list_terms, list_points : int
        The terms that list regression gets, and the starts taken from its list.
    term_points, group_points : int
        The starts that are terms' own fits, and those that many categories of one column share.
    trimmed_terms : int
        The terms that are fitted on their better half, for one more start.
    refits, survivors : int
        How often a cover is repeated with the fit on its own rows, and from how many of the best conditions.
    overlap : float
        Conditions whose rows have this Jaccard index are near copies.
    fresh_stems : int
        The literals that a new term may begin with, besides those of the other terms.
    aim, stiffness : float
        Until its last phase, a cover aims at this multiple of μ, with this factor on the squared log of a shortfall.
    raw_charge, smooth_charge, gain_charge : float
        The charges for rows' own errors, for smoothed costs, and for the gain objective. The second is for 100 covered
        rows, and falls with their fourth root.
    set_price : float
        What a set of categories pays besides, for each standard error that it could gain by chance.
    worst_error : float
        No row's error counts for more than this many times the usual one.
    smoothing : bool
        False ends the search at the best cover for the rows' own errors.
    trees, depth, rate, leaf : int, int, float, float
        The boosted forest: its size, its learning rate, and the rows that shrink each leaf towards no change.
    blur : float
        Thresholds are soft over this many times √N rows, so that none gains by hugging a costly region.
    own_share, risk : float
        A smoothed cost has up to this share of the row's own cost, less if few rows are covered, and this many times
        the variance of the fit there.
    heavy_tails : float
        `smooth_charge` grows with the squared variance of the relative errors, past 1 and up to this factor.
    regimes : bool
        Whether a whole regime may head the list.
    tolerance : float
        A regime takes in rows with up to this many times its usual error, and a little more if the rest are far off.
    cliff, cliff_doubt : float
        A regime ends at a cliff if the errors just past it are this many times its own, by so many standard errors.
    luck : float
        A regime with a cliff wins if its error is clearly below the favourite's. The surer the cliff and the wider the
        regime, the more its error may exceed that, up to this many standard errors: the favourite was chosen for luck.
    """

    bins: int = 32
    max_columns: int = 64
    max_start_predictors: int = 32
    pair_work: float = 5e9
    afresh: bool = True
    list_terms: int = 16
    list_points: int = 1
    term_points: int = 1
    group_points: int = 2
    trimmed_terms: int = 128
    refits: int = 1
    survivors: int = 2
    overlap: float = 0.8
    fresh_stems: int = 4
    aim: float = 1.03
    stiffness: float = 2.0
    raw_charge: float = 0.25
    smooth_charge: float = 0.25
    gain_charge: float = 0.5
    set_price: float = 1.0
    worst_error: float = 30.0
    smoothing: bool = True
    trees: int = 14
    depth: int = 4
    rate: float = 0.5
    leaf: float = 10.0
    blur: float = 0.7
    own_share: float = 0.25
    risk: float = 7.0
    heavy_tails: float = 8.0
    regimes: bool = True
    tolerance: float = 2.0
    cliff: float = 2.25
    cliff_doubt: float = 1.0
    luck: float = 5.0

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int:
                require_count(field.name, value, _LEAST_COUNTS.get(field.name, 0))
            elif field.type is float and (value != 0 or field.name not in _MAY_BE_ZERO):
                require_positive(field.name, value)
            elif field.type is bool and value not in (True, False):
                raise ValueError(f"{field.name} must be True or False, got {value!r}")
        for name in ("overlap", "rate", "own_share"):
            if getattr(self, name) > 1:
                raise ValueError(f"{name} must be at most 1, got {getattr(self, name)!r}")
