"""Rows that add up other rows are refused with a flag that works, and ordinary rows never are."""

import re

import numpy as np
import pandas as pd
import pytest

from torch_clr import FitWarning

pytestmark = pytest.mark.filterwarnings("ignore:read with:torch_clr.FitWarning")

SALES = pd.DataFrame(
    {
        "region": np.repeat(["North", "South", "East", "West", "Centre"], 4),
        "product": ["tea", "rice", "oil", "salt"] * 5,
        "units": np.random.default_rng(0).integers(5, 900, 20),
    }
)


def with_totals(label, where, figure="sum"):
    sums = SALES.groupby("region", sort=False, as_index=False)["units"].agg(figure).round(1)
    sums["product"] = [label.format(region) for region in sums["region"]]
    places = {"after": np.arange(5) * 4 + 3.5, "before": np.arange(5) * 4 - 0.5, "first": np.arange(-5, 0)}[where]
    return pd.concat([SALES, sums.set_axis(places)]).sort_index().to_csv(index=False)


@pytest.mark.parametrize(
    ("label", "where", "figure"),
    [
        ("Total", "after", "sum"),
        ("Subtotal", "first", "sum"),
        ("{} Ergebnis", "after", "sum"),
        ("All", "before", "sum"),
        ("合计", "after", "sum"),
        ("{} Average", "after", "mean"),
        ("Mittelwert", "before", "mean"),
    ],
)
def test_subtotals_are_refused_and_the_advised_flags_work(read, label, where, figure):
    content = with_totals(label, where, figure)
    with pytest.raises(ValueError, match=r"5 rows, such as .* look like subtotals of 'units'") as refusal:
        read(content)
    with pytest.warns(FitWarning, match="left out 5 rows with the word"):
        table = read(content, re.search(r"--skip-word \S+", str(refusal.value))[0])
    assert table.to_dict("list") == SALES.to_dict("list")
    assert len(read(content, "--keep-totals")) == 25


@pytest.mark.parametrize("figure", ["sum", "mean"])
@pytest.mark.parametrize("label", ["", "99"])
def test_subtotals_without_a_word_are_to_be_deleted(read, label, figure):
    content = with_totals(label, "after", figure)
    for code, product in enumerate(SALES["product"].unique()):
        content = content.replace(product, str(code))
    with pytest.raises(ValueError, match="subtotals of 'units': delete them"):
        read(content)


def test_a_category_that_is_called_average_is_data(read):
    assert len(read(SALES.assign(state=["Good"] * 19 + ["Average"]).to_csv(index=False))) == 20


def test_a_value_that_a_group_shares_is_no_average(read):
    assert len(read(SALES.assign(rate=np.repeat([0.1, 0.7, 0.3, 1.1, 2.3], 4)).to_csv(index=False))) == 20


def test_a_skipped_word_holds_in_every_chunk_and_only_as_a_whole_word(read, small_chunks):
    content = with_totals("Total", "after").replace("salt", "Totally")
    with pytest.warns(FitWarning, match="left out 5 rows"):
        assert read(content, "--skip-word Total")["units"].tolist() == SALES["units"].tolist()


def test_a_category_that_is_called_total_is_data(read):
    claims = SALES.assign(damage=["Partial", "Total", "Partial", "Partial", "Partial"] * 4, wave=([1, 2, 3] * 7)[:20])
    assert len(read(claims.to_csv(index=False))) == 20


@pytest.mark.parametrize("rows", [12, 40])
def test_counts_do_not_add_up_by_chance(read, rows):
    random = np.random.default_rng(rows)
    counts = random.poisson(random.lognormal(0, 1.5, 150) * random.lognormal(0, 1, (rows, 150)))
    assert len(read(pd.DataFrame(counts).add_prefix("n").to_csv(index=False) + "0," * 149 + "0\n")) == rows + 1
