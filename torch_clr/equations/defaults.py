"""The one place that says which equation is used when the user names none."""

from collections.abc import Sequence

from torch_clr.equations.huber import Huber
from torch_clr.equations.protocol import Equation
from torch_clr.equations.select import Select
from torch_clr.equations.subsets import PENALTY
from torch_clr.families import Family, family_of


def default_equation(
    family: str | Family = "normal",
    select: bool = False,
    max_predictors: int | None = None,
    *,
    extrapolate: bool = False,
    plain: Sequence[int] | None = None,
) -> Equation:
    """Return the default equation for a family, not yet wrapped in `Generalised`.

    Parameters
    ----------
    family : str or Family
    select : bool
        Whether it keeps only the predictors that earn their place.
    max_predictors : int, optional
        The most slopes.
    extrapolate, plain
        As in `Select`. Without `select`, every equation extrapolates.

    Returns
    -------
    Equation
        For a quadratic family it is robust to outliers. For the others it shrinks its slopes, damps no row, and keeps
        the total.

    Raises
    ------
    ValueError
        If the family is unknown, or `max_predictors` is not a count.
    """
    family = family_of(family)
    if family.is_quadratic and not select and max_predictors is None:
        return Huber(recentre=not family.has_relative_errors)
    return shrunken_equation(family, select, max_predictors, extrapolate=extrapolate or not select, plain=plain)


def shrunken_equation(
    family: Family, select: bool, max_predictors: int | None, *, extrapolate: bool, plain: Sequence[int] | None = None
) -> Select:
    """Return the equation that segments and tables get by default, which can share its terms and take blocks."""
    recentre = not family.has_relative_errors  # a prediction is then a median
    return Select(max_predictors, penalty=PENALTY * select, extrapolate=extrapolate, recentre=recentre, plain=plain)
