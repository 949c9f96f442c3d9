"""Shapley values: of any function, and exactly of a conditional linear model."""

from torch_clr.explain.candidate import candidate_shapley
from torch_clr.explain.explanation import Explanation, RuleExplanation
from torch_clr.explain.function import shapley

__all__ = ["Explanation", "RuleExplanation", "candidate_shapley", "shapley"]
