"""How the rule is fitted on given rows, and what a row costs under it."""

from torch_clr.equations.huber import Huber
from torch_clr.equations.protocol import Equation, FitBySums
from torch_clr.equations.quadratic import LeastSquares, Ridge
from torch_clr.equations.quantile import Quantile
from torch_clr.equations.sparse import Sparse

__all__ = ["Equation", "FitBySums", "Huber", "LeastSquares", "Quantile", "Ridge", "Sparse"]
