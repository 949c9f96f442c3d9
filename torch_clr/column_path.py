"""The former home of `pipeline.column_search`."""

from torch_clr.pipeline.column_search import MAX_COLUMNS as MAX_COLUMNS
