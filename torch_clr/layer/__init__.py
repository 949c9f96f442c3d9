"""A head for training loops, which remembers its condition and its equation."""

from torch_clr.layer.conditional_linear import ConditionalLinear, LayerOutput

__all__ = ["ConditionalLinear", "LayerOutput"]
