import pandas as pd
import pytest

from torch_clr.tabular.coding.spelling import TEXT, Spelling


def read(cell, **hints):
    return Spelling("date", **hints).read(pd.Series([cell], dtype=TEXT)).iloc[0]


@pytest.mark.parametrize("cell", ["5/1/24", "5Jan24", "5 Jan 24", "Jan 5, 24", "5th Jan 2024", "20240105T0000"])
def test_the_shortest_dates_are_not_taken_for_labels(cell):
    assert read(cell, order="%d/%m/%Y") == pd.Timestamp("2024-01-05")


@pytest.mark.parametrize("cell", ["level 3", "Jan 24", "5 May", "Jan 2024"])
def test_a_date_needs_a_day_a_month_and_a_year(cell):
    assert pd.isna(read(cell))


def test_a_pattern_reads_a_date_that_looks_like_a_label():
    assert read("Jan 24", patterns=("%b %y",)) == pd.Timestamp("2024-01-01")
