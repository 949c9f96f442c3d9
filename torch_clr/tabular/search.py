"""Search a coded table for segments."""

import numpy as np

from torch_clr.tabular.grid import make_grid
from torch_clr.tabular.segment import Segment, Term, term_holds


def fit_rows(
    predictors: np.ndarray, target: np.ndarray, weight: np.ndarray, covered: np.ndarray
) -> tuple[np.ndarray, float]:
    """The final fit on the `covered` rows: coefficients (d,) and intercept, in the predictors' own units."""
    y, z, share = predictors[covered], target[covered], weight[covered] / weight[covered].sum()
    centre, mean = share @ y, share @ z
    scale = np.where(np.ptp(y, axis=0) > 0, np.sqrt(share @ (y - centre) ** 2), np.inf)
    root = np.sqrt(share)
    coef = np.linalg.lstsq((y - centre) / scale * root[:, None], (z - mean) * root, rcond=1e-6)[0] / scale
    return coef, float(mean - centre @ coef)


def find_segments(
    coded: np.ndarray,
    categorical: np.ndarray,
    predictors: np.ndarray,
    target: np.ndarray,
    weight: np.ndarray,
    *,
    mu: float,
    k: int = 3,
    max_terms: int = 4,
    solver: str = "native",
    seed: int = 0,
    progress: bool = False,
) -> list[Segment]:
    """Segments that cover at least `mu` of the weight, best first."""
    grid = make_grid(coded, categorical, weight)
    splits = [split for split, coarse in zip(grid.splits, grid.literals.coarse, strict=True) if split and coarse]

    def error(term: Term) -> float:
        rows = term_holds(term, coded)
        if weight[rows].sum() < mu * weight.sum():
            return np.inf
        coef, intercept = fit_rows(predictors, target, weight, rows)
        return float(np.average((predictors[rows] @ coef + intercept - target[rows]) ** 2, weights=weight[rows]))

    terms: list[Term] = sorted([(), *((split,) for split in splits)], key=error)[:3]
    if k > 1:
        terms = sorted([*terms, *((*term, split) for term in terms for split in splits)], key=error)
    return [Segment((terms[0],), *fit_rows(predictors, target, weight, term_holds(terms[0], coded)))]
