"""Columns of a Stata or SPSS file in which some values have labels, such as 1 for "agree"."""

from collections.abc import Collection, Mapping
from typing import Any

import pandas as pd

from torch_clr.cli.messages import notice
from torch_clr.cli.reading.formats import as_text
from torch_clr.cli.reading.options import flag
from torch_clr.tabular.coding.spelling import MARKERS, TEXT, Spelling, trimmed

# A column is one of numbers if no more than this share of its distinct values have a label.
_LABELLED_SHARE = 0.75
# "None" is how a count labels its 0.
_MARKERS = frozenset(MARKERS) - {"none"}


class Labelled:
    """A column's `text`, in which labels take the place of the values that have them, and its numbers."""

    def __init__(self, values: pd.Series, labels: Mapping[Any, str]) -> None:
        self._values, self._labels = values, values.map(labels).astype(TEXT)
        self.text = self._labels.fillna(as_text(values))

    @property
    def is_number(self) -> bool:
        """Whether the labels only annotate a quantity, as those at the ends of a scale do."""
        return self._values[self._labels.notna()].nunique() <= _LABELLED_SHARE * self._values.nunique()

    def numbers(self, rows: pd.Index, name: str, missing: Collection[str]) -> pd.Series:
        """The values of these rows. A label that is a number, or that marks a missing cell, overrules its value."""
        values, labels = self._values.loc[rows].astype(float), trimmed(self._labels.loc[rows], markers=False)
        values = values.mask(labels.isin(missing) | labels.str.lower().isin(_MARKERS))
        spelled = Spelling("number").read(labels).where(values.notna())
        # A code such as 99 for "refused" is no quantity, and only its owner can know.
        if len(words := labels[values.notna() & spelled.isna()].dropna().drop_duplicates()):
            listed = ", ".join(f"{values[row]:g} for {word!r}" for row, word in words[:5].items())
            advice = f"if a label marks a missing cell, pass it as in {flag('missing', words.iloc[0])}"
            notice(f"column {name!r} is read as numbers, with {listed}; {advice}")
        return spelled.fillna(values)
