"""How the rule is fitted on given rows, and what a row costs under it."""

from torch_clr.equations.protocol import Equation

__all__ = ["Equation"]
