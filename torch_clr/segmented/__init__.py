"""The search for a list of rules that covers all rows."""

from torch_clr.segmented.segmentation import Segmentation
from torch_clr.segmented.segmented_regression import SegmentedRegression

__all__ = ["Segmentation", "SegmentedRegression"]
