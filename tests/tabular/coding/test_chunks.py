import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.linear_model import LinearRegression

from torch_clr import ConditionalRegressor, FitWarning, Split


class Chunks:
    def __init__(self, frame, size):
        self.frame, self.size, self.passes = frame, size, 0

    def __iter__(self):
        self.passes += 1
        for start in range(0, len(self.frame), self.size):
            yield self.frame[start : start + self.size].reset_index(drop=True)


@pytest.fixture
def table(mixed_table):
    frame, target, _ = mixed_table(2000)
    frame.loc[::11, "depth"] = np.nan
    return frame.assign(price=target, weight=np.arange(2000) % 3)


def test_a_source_within_the_sample_gives_the_result_in_memory(table):
    expected = ConditionalRegressor(0.3, folds=2).fit(table.iloc[:, :-2], table["price"], table["weight"]).model_
    chunks = Chunks(table, 300)
    for source in (chunks, lambda: pl.from_pandas(table).iter_slices(700)):
        assert ConditionalRegressor(0.3, folds=2).fit_chunks(source, "price", sample_weight="weight").model_ == expected
    assert chunks.passes == 1


def test_equations_and_counts_come_from_all_rows(table):
    table["size"] += 1e9
    source = Chunks(table, 170)
    estimator = ConditionalRegressor(0.3, regress_on=["size", "depth"], select=False, folds=2)
    estimator.fit_chunks(source, "price", sample_weight="weight", sample_rows=200)
    assert source.passes <= 4
    kept = table[table["weight"] > 0]
    numbers, covered = kept[["size", "depth"]].fillna(estimator.model_.column("depth").typical), estimator.covers(kept)
    peer = LinearRegression().fit(numbers, kept["price"], kept["weight"])
    np.testing.assert_allclose(estimator.global_fit_.coef, peer.coef_, rtol=1e-6)
    for rule, rows in ((estimator.rules_[0], covered), (estimator.global_fit_, np.ones(len(kept), bool))):
        squares = (numbers[rows] @ rule.coef + rule.intercept - kept["price"][rows]) ** 2
        assert rule.error == pytest.approx(np.average(squares, weights=kept["weight"][rows]) ** 0.5, rel=1e-5)
        assert (rule.rows, rule.coverage) == (rows.sum(), pytest.approx(np.average(rows, weights=kept["weight"])))
    assert estimator.model_.incomplete_rows == kept["depth"].isna().sum()
    assert "2 folds of a sample of 200" in estimator.summary()

    recut = clone(estimator).set_params(folds=None)
    recut.fit_chunks(Chunks(table, 999), "price", sample_weight="weight", sample_rows=200)
    assert recut.condition_ == estimator.condition_


def test_the_equation_of_a_long_table_is_a_mean_that_leaves_out_only_far_targets():
    random = np.random.default_rng(0)
    table = pd.DataFrame({"x": random.normal(size=6000)})
    table["y"] = 2 * table["x"] + random.normal(0, 0.1, 6000) + 10 * (random.random(6000) < 0.1) * table["x"]
    sound = table[table["x"] > -1]
    table.loc[table["x"].idxmax(), "y"] = 1e7
    sampled = ConditionalRegressor(condition="x > -1", select=False)
    sampled.fit_chunks(Chunks(table, 1000), "y", sample_rows=500)
    sound = sound.drop(index=table["x"].idxmax())
    assert [*sampled.coef_, sampled.intercept_] == pytest.approx(np.polyfit(sound["x"], sound["y"], 1), abs=0.01)


def search_that_covers(share):
    def search(cells, categorical, predictors, target, weight, *, mu, **_):
        return [((Split(0, "<=", np.quantile(cells, share(mu), method="higher")),),)]

    return search


def test_mu_is_met_on_all_rows_or_there_is_a_warning(replace_search):
    # The rows are sorted, so that only an even sample will do.
    table = pd.DataFrame({"x": np.linspace(0, 1, 3000), "y": np.cos(np.arange(3000))})
    replace_search(search_that_covers(lambda mu: mu))
    passes = set()
    for seed in range(8):
        source = Chunks(table, 1000)
        estimator = ConditionalRegressor(0.4, random_state=seed).fit_chunks(source, "y", sample_rows=200)
        assert 0.4 <= estimator.covers(table).mean() < 0.55
        passes.add(source.passes)
    assert {2, 3} <= passes <= {2, 3, 4}

    replace_search(search_that_covers(lambda mu: 0.1))
    source = Chunks(table, 1000)
    with pytest.warns(FitWarning, match="short of mu"):
        ConditionalRegressor(0.4).fit_chunks(source, "y", sample_rows=200)
    assert source.passes == 4


def test_memory_does_not_grow_with_the_rows():
    def peak(chunks):
        def source():
            for seed in range(chunks):
                yield pd.DataFrame(np.random.default_rng(seed).normal(size=(10_000, 3)), columns=list("aby"))

        tracemalloc.start()
        ConditionalRegressor(k=1, max_terms=1).fit_chunks(source, "y", sample_rows=500)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    peak(1)  # The first fit also imports modules.
    assert peak(40) < 1.2 * peak(4)


def test_a_row_count_is_set_aside_and_categories_stay_categories(table, capsys):
    table = table.assign(row=np.arange(2000), weight=np.arange(2000) // 600)
    chunks = [chunk.astype({"weight": "category"}) for chunk in Chunks(table, 500)]
    with pytest.warns(FitWarning, match="Set aside 'row'"):
        estimator = ConditionalRegressor(regress_on=["weight"], progress=True).fit_chunks(
            chunks, "price", sample_rows=200
        )
    assert estimator.model_.column("weight").levels == (0, 1, 2, 3)
    assert "pass 2 of at most 4" in capsys.readouterr().err


def test_bad_sources(table):
    def fit(source, target="price"):
        ConditionalRegressor().fit_chunks(source, target, sample_rows=100)

    once = iter([table])
    for source, message in [
        (iter([table]), "more than once"),
        (table, "more than once"),
        (lambda: once, "same rows each time"),
        ([], "no rows"),
        ([table, table.drop(columns="city")], "some lack 'city'"),
        (Chunks(table.assign(size=table["size"].mask(table.index == 1234, np.inf)), 500), "row 1234 holds inf"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit(source)
    with pytest.raises(ValueError, match="did you mean 'price'"):
        fit([table], "prize")
