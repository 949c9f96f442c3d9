"""The four scikit-learn estimators, over one base. Any of them opens a model that another saved."""

from torch_clr.tabular.estimators.conditional import ConditionalClassifier, ConditionalRegressor
from torch_clr.tabular.estimators.every_row import SegmentedClassifier, SegmentedRegressor

__all__ = ["ConditionalClassifier", "ConditionalRegressor", "SegmentedClassifier", "SegmentedRegressor"]
