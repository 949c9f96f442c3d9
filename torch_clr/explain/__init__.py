"""Shapley values: of any function, and exactly of a conditional linear model."""

from torch_clr.explain.explanation import Explanation, RuleExplanation

__all__ = ["Explanation", "RuleExplanation"]
