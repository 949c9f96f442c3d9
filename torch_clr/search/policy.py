"""The tuning values of the search on real columns."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SearchPolicy:
    bins: int = 32
    max_columns: int = 64
    max_start_predictors: int = 32
    pair_work: float = 5e9
    list_terms: int = 16
    list_points: int = 2
    term_points: int = 2
    group_points: int = 2
    trimmed_terms: int = 128
    regimes: bool = True
    afresh: bool = True
    smoothing: bool = True
    survivors: int = 3
    refits: int = 1
    fresh_stems: int = 4
    aim: float = 1.06
    stiffness: float = 4.0
    raw_charge: float = 0.25
    set_price: float = 1.0
    trees: int = 32
    depth: int = 3
    rate: float = 0.4
    leaf: float = 3.0
    blur: float = 0.75
    smooth_charges: tuple[float, ...] = (0.15, 0.05)
    margin: float = 0.2
    risk: float = 1.0
    own: float = 0.0
    tails: float = 4.0
    clip: float = 4.0
    tolerance: float = 2.0
    cliff: float = 2.25
    cliff_z: float = 1.0
    gain_charge: float = 0.5
    smoother: str = "boost"
