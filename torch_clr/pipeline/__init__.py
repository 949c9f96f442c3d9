"""`ConditionalLinearRegression`, and the two searches that it can run."""

from torch_clr.pipeline.column_search import ColumnSearch
from torch_clr.pipeline.paper_search import PaperSearch
from torch_clr.pipeline.regression_module import ConditionalLinearRegression

__all__ = ["ColumnSearch", "ConditionalLinearRegression", "PaperSearch"]
