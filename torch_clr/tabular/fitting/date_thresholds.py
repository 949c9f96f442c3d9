"""Move the thresholds on dates, within their gap between two training cells, to a whole day, hour or minute."""

from dataclasses import replace

import numpy as np

from torch_clr.rules.cut_points import short_thresholds
from torch_clr.rules.splits import Split
from torch_clr.tabular.coding.coded import as_tensor
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.model.coded_rule import Segment


def settle_thresholds(segment: Segment, schema: Schema, coded: np.ndarray) -> Segment:
    """The same segment of `coded`. The search could not do this: a canonical table hides which columns are dates."""

    def settle(split: Split) -> Split:
        if split.operator not in ("<=", ">") or schema.columns[split.column].kind != "date":
            return split
        cells = coded[:, split.column]
        below = cells.max(where=cells <= split.value, initial=-np.inf)
        above = cells.min(where=cells > split.value, initial=np.inf)
        if not np.isfinite(above - below):
            return split
        return replace(split, value=short_thresholds(as_tensor(below), as_tensor(above), as_tensor(np.array(True))))

    return replace(segment, terms=tuple(tuple(map(settle, term)) for term in segment.terms))
