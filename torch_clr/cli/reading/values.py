"""The values of columns that need no spelling: text, and typed cells."""

import pandas as pd
import pyarrow as pa

from torch_clr.cli.reading.formats import as_text
from torch_clr.cli.reading.layout import tidy
from torch_clr.tabular.coding.spelling import TEXT, TextKind, trimmed

Kind = TextKind

_KINDS: dict[str, Kind] = {"i": "number", "u": "number", "f": "number", "m": "number", "M": "date", "b": "boolean"}


def stored_kind(cells: pd.Series) -> Kind | None:
    is_category = pa.types.is_dictionary(getattr(cells.dtype, "pyarrow_dtype", pa.string()))
    return "text" if is_category else _KINDS.get(cells.dtype.kind)


def unspelled(cells: pd.Series, kind: Kind, missing: tuple[str, ...]) -> pd.Series | None:
    if kind == "text":
        places, distinct = trimmed(as_text(cells), missing, markers=False).factorize()
        return pd.Series(pd.array(list(map(tidy, distinct)), dtype=TEXT).take(places, allow_fill=True), cells.index)
    if cells.dtype.kind in "mM" and kind == stored_kind(cells):
        # The unsafe cast drops nanoseconds, where the safe one refuses them.
        times = pa.array(cells).cast(pa.timestamp("us") if kind == "date" else pa.duration("us"), safe=False)
        return pd.Series(times.to_numpy(zero_copy_only=False), cells.index)
    return cells.astype("float64") if kind == "number" and cells.dtype.kind in "iufb" else None
