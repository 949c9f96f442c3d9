"""Move thresholds, within their gap between two training cells, to where the printed value is exact."""

from dataclasses import replace

import numpy as np

from torch_clr.tabular.coding.cells import MICROSECONDS_A_DAY
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.search.grid import short_threshold
from torch_clr.tabular.segment import Segment, Split

_TICKS = (MICROSECONDS_A_DAY, 3_600_000_000, 60_000_000, 1_000_000, 1000, 1)


def settle_thresholds(segment: Segment, schema: Schema, coded: np.ndarray) -> Segment:
    """The same segment of `coded`, with thresholds that a reader can apply by hand."""

    def settle(split: Split) -> Split:
        if split.operator not in ("<=", ">"):
            return split
        cells = coded[:, split.column]
        below = float(cells.max(where=cells <= split.value, initial=-np.inf))
        above = float(cells.min(where=cells > split.value, initial=np.inf))
        if not np.isfinite(above - below):
            return split
        if schema.columns[split.column].kind == "date":
            return replace(split, value=_round_time(below, above))
        # The float32 cell 0.4 is 0.4000000059. It is above the threshold 0.4 here, but not to its owner.
        with np.errstate(over="ignore"):
            if float(np.float32(split.value)) == above:
                return replace(split, value=short_threshold(below, below / 2 + above / 2))
        return split

    return replace(segment, terms=tuple(tuple(map(settle, term)) for term in segment.terms))


def _round_time(below: float, above: float) -> float:
    """The whole day, or else hour, minute or second, that is nearest the middle of [below, above)."""
    middle = (below + above) / 2 * MICROSECONDS_A_DAY
    times = (float((middle // tick + step) * tick) / MICROSECONDS_A_DAY for tick in _TICKS for step in (0, 1))
    return next((time for time in times if below <= time < above), below)
