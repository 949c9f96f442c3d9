"""Where any model does worst, or best: a condition for given costs, with no equation."""

from torch_clr.slices.tensor_slices import Slice, find_slice

__all__ = ["Slice", "find_slice"]
