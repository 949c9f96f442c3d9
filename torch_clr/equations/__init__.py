"""How an equation is fitted on given rows, and what a row costs under it."""

from torch_clr.equations.generalised import Generalised
from torch_clr.equations.huber import Huber
from torch_clr.equations.protocol import Equation, FitBySums
from torch_clr.equations.quadratic import GuardedLeastSquares, LeastSquares, Ridge, Sparse
from torch_clr.equations.quantile import Quantile
from torch_clr.equations.select import Select, default_equation

__all__ = [
    "Equation",
    "FitBySums",
    "Generalised",
    "GuardedLeastSquares",
    "Huber",
    "LeastSquares",
    "Quantile",
    "Ridge",
    "Select",
    "Sparse",
    "default_equation",
]
