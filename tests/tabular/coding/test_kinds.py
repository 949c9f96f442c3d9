from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

from torch_clr import ConditionalRegressor, FitWarning, SegmentedRegressor
from torch_clr.equations import Ridge
from torch_clr.tabular.coding.kinds import Column, conversion, infer_column

pytestmark = pytest.mark.usefixtures("quick_search")

ROWS = 60
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(2, ROWS))
DAYS = pd.date_range("2024-03-01", periods=ROWS)


def fit(cells, **arguments):
    """Fit straight lines, which keep every usable column although the target is noise."""
    frame = pd.DataFrame({"x": X, "c": cells})
    return ConditionalRegressor(0.3, select=False, **arguments).fit(frame, Y), frame


def tiled(*values):
    return list(values) * (ROWS // len(values))


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (pd.array(tiled(1, 2, None), "Int64"), "number"),
        (pd.array(tiled(1.5, 2, None), "double[pyarrow]"), "number"),
        (tiled(Decimal("1.5"), Decimal(2), None), "number"),
        (tiled(True, False), "boolean"),
        (tiled(True, False, None), "boolean"),
        (pd.array(tiled(True, False, None), "boolean"), "boolean"),
        (tiled("NA", "None", "nan", None), "category"),
        (tiled("01234", "56789"), "category"),
        (tiled("2", "3", "4", "5more"), "category"),
        (tiled("9", "10", "11", "12", "other"), "category"),
        (tiled("2024_01", "2024_02"), "category"),
        (pd.Categorical(tiled(1, 2, None)), "category"),
        (pd.cut(X, 3), "category"),
        (DAYS, "date"),
        (DAYS.tz_localize("Europe/Paris"), "date"),
        (pd.array(DAYS.date, "date32[pyarrow]"), "date"),
        (pd.array(DAYS.tz_localize("UTC"), "timestamp[us, tz=UTC][pyarrow]"), "date"),
        (tiled(date(1500, 1, 1), date(9999, 12, 31), None), "date"),
        (DAYS.astype(str), "date"),
        (DAYS.to_period("D"), "date"),
    ],
)
def test_kinds_of_column(cells, kind, tmp_path):
    estimator, frame = fit(cells, condition_on=["c"], regress_on=["x", "c"])
    column = estimator.model_.column("c")
    assert (column.kind, column.missing) == (kind, frame["c"].isna().sum())
    assert 0.3 <= estimator.covers(frame).mean() == pytest.approx(estimator.rules_[0].coverage)
    estimator.save(tmp_path / "model.json")
    assert ConditionalRegressor.load(tmp_path / "model.json").model_ == estimator.model_


def test_polars_gives_the_model_that_pandas_does(mixed_table):
    frame, target, _ = mixed_table(ROWS)
    frame.loc[::7, ["size", "city"]] = None
    table = pl.from_pandas(frame).with_columns(pl.col("city").cast(pl.Categorical), pl.col("day").cast(pl.Date))
    from_polars = ConditionalRegressor().fit(table, pl.from_pandas(target))
    assert from_polars.model_ == ConditionalRegressor().fit(frame, target).model_


def test_times_are_compared_as_instants():
    estimator, frame = fit(DAYS.tz_localize("Europe/Paris"), condition_on=["c"])
    for same in (frame["c"].dt.tz_convert("Asia/Tokyo").dt.as_unit("ns"), frame["c"].astype(str)):
        np.testing.assert_array_equal(estimator.covers(frame.assign(c=same)), estimator.covers(frame))
    with pytest.raises(ValueError, match=r"row 0 .* not a date with a time zone"):
        estimator.covers(frame.assign(c=DAYS))


def test_categories_as_predictors():
    frame = pd.DataFrame({"x": X, "c": tiled("a", "a", "b", "NA")})
    target = X + frame["c"].map({"a": 1, "b": 5, "NA": -2})
    estimator = ConditionalRegressor(1.0, regress_on=["c", "x"], select=False).fit(frame, target)
    coef = dict(zip(estimator.predictor_names_, estimator.coef_, strict=True))
    assert coef == pytest.approx({"c == 'NA'": -3, "c == 'b'": 4, "x": 1})
    assert estimator.predict(pd.DataFrame({"x": 0, "c": ["unseen", None, "b"]})) == pytest.approx([1, 1, 5])


def test_integer_categories_survive_becoming_floats_or_text():
    estimator, frame = fit(pd.Categorical(tiled(1, 2, 3)), regress_on=["c"])
    for kind in (float, str):
        np.testing.assert_array_equal(estimator.predict(frame.astype({"c": kind})), estimator.predict(frame))


def test_missing_cells_are_counted_and_filled_with_the_median():
    estimator, frame = fit(tiled(1, 2, 9, 2, None), condition_on=["x"])
    assert "Rows with a missing cell: 12" in estimator.summary()
    assert "12 missing; counts as 2 in the equations" in estimator.summary()
    np.testing.assert_array_equal(estimator.predict(frame), estimator.predict(frame.fillna(2)))


@pytest.mark.parametrize(
    ("name", "cells", "reason"),
    [
        ("c", Y.argsort().argsort() + 1000, "rank"),
        ("parcel", 3 * 10**9 + RANDOM.choice(10**9, ROWS, replace=False), "identifier"),
        ("customerId", RANDOM.choice(10**6, ROWS, replace=False), "identifier"),
        ("c", [f"user{number}" for number in range(ROWS)], "identifier"),
        ("c", [f"{day % 12 + 1}/{day // 12 + 1}/2024" for day in range(ROWS)], "looks like dates"),
        ("c", [f"{hour % 24:02}.{hour:02}.00" for hour in range(0, 120, 2)], "identifier"),
        ("c", 7.5, "same value"),
        ("c", "text", "same value"),
        ("c", None, "every cell is missing"),
    ],
)
def test_useless_columns_are_set_aside(name, cells, reason):
    frame = pd.DataFrame({"x": X, name: cells})
    with pytest.warns(FitWarning, match=f"Set aside '{name}'.*{reason}"):
        estimator = ConditionalRegressor(select=False).fit(pd.concat([frame, frame]), np.r_[Y, Y])
    assert estimator.model_.needed == ("x",)
    assert reason in estimator.notices_[0]


@pytest.mark.parametrize("cells", [np.linspace(0, 1, ROWS), RANDOM.choice(5000, ROWS, replace=False), np.arange(ROWS)])
def test_measurements_are_not_identifiers(cells):
    assert list(fit(cells)[0].predictor_names_) == ["x", "c"]


@pytest.mark.parametrize(("name", "cells"), [("year", 1950), ("c", 1950), ("week", 1), ("c", 1_700_000_000)])
def test_one_row_for_each_time_is_not_an_identifier(name, cells):
    frame = pd.DataFrame({"x": X, name: cells + np.arange(ROWS)})
    assert list(ConditionalRegressor(select=False).fit(frame, Y).predictor_names_) == ["x", name]


def test_a_chosen_column_is_never_an_identifier():
    assert list(fit(Y.argsort().argsort(), regress_on=["c"])[0].predictor_names_) == ["c"]


@pytest.mark.parametrize(("cells", "factor"), [((2 * Y).astype(str), 2), (pd.to_timedelta(Y, "D"), 86400)])
def test_conversions_to_numbers_are_announced(cells, factor):
    with pytest.warns(FitWarning, match="Converted 'c'"):
        estimator, _ = fit(cells)
    assert estimator.coef_[1] * factor == pytest.approx(1)


@pytest.mark.filterwarnings("ignore:Converted")
@pytest.mark.parametrize(
    ("plain", "spelled"),
    [(Y.round(3) + 2, lambda number: f"{number!r} €".replace(".", ",")), (DAYS, lambda day: f"{day:%d/%m/%Y}")],
)
def test_a_model_keeps_the_spelling_of_its_training_text(plain, spelled, tmp_path):
    clean, frame = fit(plain, regress_on=["c"])
    estimator, text = fit([spelled(cell) for cell in plain.tolist()], regress_on=["c"])
    estimator.save(tmp_path / "model.json")
    # By themselves, the first rows could be read another way.
    first = ConditionalRegressor.load(tmp_path / "model.json").predict(text[:2])
    np.testing.assert_array_equal(first, clean.predict(frame[:2]))
    np.testing.assert_array_equal(estimator.predict(frame), clean.predict(frame))
    with pytest.raises(ValueError, match="as text that SQL does not read"):
        estimator.to_sql()


def test_a_category_that_is_new_or_spelled_otherwise_gets_a_warning():
    estimator, frame = fit(pd.Categorical(tiled(0, 1, 2)), condition_on=["c"])
    with pytest.warns(FitWarning, match=r"'c', row 0: the category '0\.0' is new, and is taken for 0"):
        covered = estimator.covers(frame.assign(c=tiled("0.0", "1.0", "2.0")))
    np.testing.assert_array_equal(covered, estimator.covers(frame))
    with pytest.warns(FitWarning, match="'c', row 2: the category 7 is new, and equals none"):
        estimator.predict(frame.assign(c=tiled(0, 1, 7)))


def test_a_copy_of_the_target_is_set_aside():
    with pytest.warns(FitWarning, match="Set aside 'c': a copy of the target"):
        assert list(fit(Y)[0].predictor_names_) == ["x"]


def spoilt(cells, value):
    return [*cells[:17], value, *cells[18:]]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (spoilt(X.astype(str), "tbd"), "column 'c', row 17 holds 'tbd', which is not a number"),
        (spoilt(tiled(4, 6, 8), "-"), "column 'c', row 17 holds '-'"),
        (spoilt([str(number) for number in range(ROWS)], "x"), "row 17 holds 'x'"),
        (["007", *spoilt([str(7 * number) for number in range(ROWS - 1)], "x")], "row 18 holds 'x'"),
        (spoilt(X, -np.inf), "column 'c', row 17 holds -inf, which is infinite"),
        ([f"{1000 + 37 * number:,}" for number in range(ROWS)], "row 0 .* holds '1,000'.* thousands separator"),
        (spoilt(DAYS.astype(str), "2024-13-01"), "row 17 holds '2024-13-01', which is not a date"),
    ],
)
def test_an_error_names_the_column_the_row_and_the_value(cells, message):
    with pytest.raises(ValueError, match=message):
        fit(cells)


def test_bad_cells_at_prediction_and_in_the_target():
    estimator, frame = fit(Y**2)
    with pytest.raises(ValueError, match="column 'c', row 117 holds 'x'"):
        estimator.predict(frame.assign(c=spoilt(Y, "x")).set_axis(range(100, 160)))
    with pytest.raises(ValueError, match="column 'price', row 17 holds nan"):
        estimator.fit(frame, pd.Series(spoilt(Y, np.nan), name="price"))
    with pytest.raises(ValueError, match=r"'sample_weight', row 17 holds -1"):
        estimator.fit(frame, Y, sample_weight=spoilt(np.ones(ROWS), -1))
    with pytest.raises(ValueError, match="DataFrame, or an array, got dict"):
        estimator.predict(frame.to_dict("list"))
    with pytest.raises(ValueError, match="more than one column is named '1'"):
        estimator.fit(frame.set_axis([1, "1"], axis=1), Y)


def test_too_many_predictors_are_refused():
    frame = pd.DataFrame({"c": [f"level {number}" for number in range(2100)]})
    with pytest.raises(ValueError, match=r"2,099 predictors.*regress_on"):
        ConditionalRegressor(regress_on=["c"], fitter=Ridge()).fit(frame, np.zeros(2100))


def test_masked_cells_are_missing():
    table = np.ma.masked_equal(np.column_stack([X, np.where(X > 1, -999, X**2)]), -999)
    masked, blank = (ConditionalRegressor(0.3, select=False).fit(each, Y) for each in (table, table.filled(np.nan)))
    assert masked.model_.column("x1").missing == (X > 1).sum()
    assert (masked.predict(table) == blank.predict(table.filled(np.nan))).all()
    with pytest.raises(ValueError, match="target must not be missing"):
        ConditionalRegressor(0.3).fit(table, table[:, 1])


def test_a_bad_weight_is_reported_under_its_own_name():
    with pytest.raises(ValueError, match="column 'visits', row 0"):
        ConditionalRegressor(0.3).fit(X[:, None], Y, pd.Series(-np.ones(ROWS), name="visits"))


@pytest.mark.parametrize(
    ("cells", "levels", "codes"),
    [
        (["east", "east\t", "\u00a0", "we\u0301st", " wést"], ("east", "wést"), [0, 0, np.nan, 1, 1]),
        (["01", "1", "1.0"], ("01", "1", "1.0"), [0, 1, 2]),
        (pd.Categorical(np.float32([0.2, 3, 0.1])), (0.1, 0.2, 3), [1, 2, 0]),
        (["x", np.float32(0.1), "w"], (0.1, "w", "x"), [2, 0, 1]),
    ],
)
def test_a_label_is_what_its_cell_shows(cells, levels, codes):
    column, coded = infer_column(pd.Series(cells, name="c"), np.ones(len(cells)))
    assert column.levels == levels
    np.testing.assert_array_equal(coded, codes)


WIDENED = float(np.float32(0.2))


@pytest.mark.parametrize(
    ("levels", "cells", "codes"),
    [
        ((" ", "a", "a ", "b "), [" ", "a ", "a", "b", "\t"], [0, 2, 1, 3, np.nan]),
        ((0.2, 0.3), [WIDENED, 0.1 + 0.2], [0, -1]),
        ((0.2, WIDENED), [WIDENED, 0.2], [1, 0]),
        ((WIDENED,), np.float32([0.2]), [0]),
        ((str(WIDENED),), ["0.2"], [0]),
    ],
)
def test_the_padded_and_widened_levels_of_earlier_releases_still_match(levels, cells, codes):
    np.testing.assert_array_equal(Column("c", "category", levels).read(pd.Series(cells)), codes)


def test_a_scale_with_a_word_in_it_is_remarked_on():
    cells = pd.Series(tiled("5", "6", "7", "8", "<5"), name="sleep")
    assert "categories, as some cells are not numbers" in conversion(infer_column(cells, np.ones(ROWS))[0], cells)


def test_a_condition_may_name_a_category_as_it_is_padded():
    estimator, frame = fit(tiled(" left", "right "), condition="c == ' left'")
    assert estimator.covers(frame).tolist() == tiled(True, False)


@pytest.mark.parametrize("kind", [ConditionalRegressor, SegmentedRegressor])
@pytest.mark.parametrize("name", ["mass", "energy"])
def test_huge_numbers_are_fitted_or_refused_by_their_columns_name(kind, name):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 2)), columns=["mass", "b"])
    frame["energy"] = frame["mass"] + frame["b"]

    def fitted(unit):
        table = frame.assign(**{name: frame[name] * unit})
        return kind().fit(table[["mass", "b"]], table["energy"]).predict(table) / (unit if name == "energy" else 1)

    np.testing.assert_allclose(fitted(1e48), frame["energy"], atol=1e-3)
    for unit in (1e100, 1e200):
        with pytest.raises(ValueError, match=f"column '{name}', row 0"):
            fitted(unit)
