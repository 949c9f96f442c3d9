"""The one place that says which equation is used when the user names none."""

from collections.abc import Sequence

from torch_clr.equations.huber import Huber
from torch_clr.equations.protocol import Equation
from torch_clr.equations.select import Select
from torch_clr.families import Family, family_of


def default_equation(
    family: str | Family = "normal",
    select: bool = False,
    max_predictors: int | None = None,
    *,
    extrapolate: bool = False,
    plain: Sequence[int] | None = None,
) -> Equation:
    """The default equation for a family. It is not yet wrapped in `Generalised`.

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
    recentre = not family.has_relative_errors  # a prediction is then a median
    if select:
        return Select(max_predictors, extrapolate=extrapolate, recentre=recentre, plain=plain)
    if family.is_quadratic and max_predictors is None:
        return Huber(recentre=recentre)
    return Select(max_predictors, penalty=0, extrapolate=True, recentre=recentre)
