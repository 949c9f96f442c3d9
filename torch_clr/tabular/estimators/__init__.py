"""The four scikit-learn estimators, over one base."""

# Any of them opens a model that another saved, so all are defined together.
from torch_clr.tabular.estimators import conditional as conditional
from torch_clr.tabular.estimators import every_row as every_row
