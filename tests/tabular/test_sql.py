"""The SQL runs in real engines. PostgreSQL and MySQL need servers on loopback, such as those that .ci/run starts."""

import copy
import os
import sqlite3
from contextlib import closing
from dataclasses import replace
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import pg8000.dbapi
import pymysql
import pytest
import sqlglot
import torch
from sqlglot import exp

from tests.tabular.handmade import expected, handmade, new_table, with_model
from torch_clr import ConditionalRegressor, SegmentedClassifier, SegmentedRegressor
from torch_clr.equations import LeastSquares
from torch_clr.rules.parsing import parse_condition
from torch_clr.tabular.model.parameters import SCALES

pytestmark = pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")

SIZE, CITY = 'size "m²" `x`', "owner's\n city"
TYPES = {
    "count": "INTEGER",
    SIZE: "DOUBLE PRECISION",
    "fee": "DECIMAL(12, 2)",
    "lift": "BOOLEAN",
    CITY: "TEXT",
    "code": "INTEGER",
    "zip": "DOUBLE PRECISION",
    "open": "BOOLEAN",
    "day": "DATE",
    "time": "TIMESTAMP",
    "instant": "TIMESTAMPTZ",
}
CITIES = ["l'Aquila", 'back\\slash "x"', "Bern", "bern", "N\nA", "50% ? :1"]
CONDITIONS = [
    'count >= 1000000000 and fee >= 0 and `size "m²" ``x``` < 0.1 or fee in {10.1, 20.2} or fee > 60.6',
    "`owner's\n city` in {\"l'Aquila\", 'Bern', 'back\\\\slash \"x\"'} and not lift or `owner's\n city` is missing",
    "`owner's\n city` not in {'N\\nA', '50% ? :1', 'bern'} and code != 2 or code in {1, 3} and lift is missing",
    "day >= 2024-03-31 and time < '2024-03-31 02:00' or instant <= '2024-03-30 23:00:00.25+01:00' or day is missing",
    "always true",
    "fee is not missing and lift is not missing and `owner's\n city` is not missing",
]


def table(seed, rows=120):
    random = np.random.default_rng(seed)
    start = pd.Timestamp("2024-03-30 20:00")
    frame = pd.DataFrame(
        {
            "count": pd.array(random.integers(0, 21, rows) * 10**8, "Int64"),
            SIZE: random.integers(-3, 6, rows) / 10,
            "fee": [Decimal("10.10") * int(times) for times in random.integers(0, 9, rows)],
            "lift": pd.array(random.random(rows) < 0.5, "boolean"),
            CITY: random.choice([*CITIES, "", " "] + ["unseen"] * seed, rows),
            "code": pd.Categorical(random.integers(1, 5 + seed, rows)),
            "zip": pd.Categorical(random.choice(["8001", "3011"], rows)),
            "open": pd.Categorical(random.random(rows) < 0.5),
            "day": (start + pd.to_timedelta(random.integers(-3, 4, rows), "D")).date,
            "time": start + pd.to_timedelta(random.integers(0, 12, rows), "h"),
            "instant": (start + pd.to_timedelta(random.integers(0, 9, rows) * 1_800_125, "ms")).tz_localize("UTC"),
        }
    )
    frame["instant"] = frame["instant"].dt.tz_convert("Asia/Tokyo")
    return frame.mask(random.random(frame.shape) < 0.1), 50 + random.normal(size=rows)


@pytest.fixture(scope="module")
def fitted():
    frame, target = table(0)
    return ConditionalRegressor(1.0, regress_on=list(frame), select=False).fit(frame, target)


def with_rules(estimator, texts, scale="linear", outside="global"):
    model = estimator.model_
    rules = [
        replace(
            model.global_fit,
            condition=parse_condition(text, model.all_columns),
            intercept=model.global_fit.intercept + place,
        )
        for place, text in enumerate(texts, 1)
    ]
    estimator = copy.copy(estimator).set_params(outside=outside)
    estimator.model_ = replace(model, rules=tuple(rules), family=SCALES[scale])
    return estimator


@pytest.fixture(scope="module", params=["sqlite", "duckdb", "postgres", "mysql"])
def engine(request):
    """The dialect, and a function that runs a statement. The table `flats` holds `table(1)`."""
    if request.param == "mysql":
        if "TEST_MYSQL_PORT" not in os.environ:
            pytest.skip("needs a MySQL or MariaDB server with a UTF-8 database `test`, on TEST_MYSQL_PORT")
        port = int(os.environ["TEST_MYSQL_PORT"])
        connection = pymysql.connect(user="root", host="127.0.0.1", port=port, database="test")
    elif request.param != "postgres":
        connection = (sqlite3 if request.param == "sqlite" else duckdb).connect(":memory:")
    elif "TEST_POSTGRES_PORT" in os.environ:
        connection = pg8000.dbapi.connect("postgres", "127.0.0.1", port=int(os.environ["TEST_POSTGRES_PORT"]))
        connection.autocommit = True
    else:
        pytest.skip("needs a PostgreSQL server, on the port TEST_POSTGRES_PORT")

    def run(statement):
        cursor.execute(statement)
        return cursor.fetchall() if statement.startswith("SELECT") else None

    with closing(connection):
        cursor = connection.cursor()
        if request.param in ("duckdb", "postgres"):
            run("SET TimeZone = 'America/New_York'")
        frame, types = table(1)[0], TYPES
        if request.param == "mysql":
            frame["instant"] = frame["instant"].dt.tz_convert(None)
            types = TYPES | {"lift": "BIT(1)", "time": "DATETIME(6)", "instant": "DATETIME(6)"}
        store(frame, types, "flats", request.param, run)
        yield request.param, run


def store(frame, types, name, dialect, run):
    def literal(cell):
        if pd.isna(cell):
            return "NULL"
        text = str(cell).replace("\\", "\\\\") if dialect == "mysql" else str(cell)
        return text if isinstance(cell, bool) else "'" + text.replace("'", "''") + "'"

    mark = "`" if dialect == "mysql" else '"'
    columns = ", ".join(f"{mark}{column.replace(mark, 2 * mark)}{mark} {kind}" for column, kind in types.items())
    rows = ", ".join(f"({', '.join(map(literal, row))})" for row in frame.astype(object).to_numpy().tolist())
    run(f"CREATE TEMPORARY TABLE {name} ({columns})" + " CHARACTER SET utf8mb4" * (dialect == "mysql"))
    run(f"INSERT INTO {name} VALUES {rows}")


def check(estimator, frame, dialect, run, source="flats"):
    sql = estimator.to_sql(dialect)
    rows = run(f"SELECT {sql.condition}, NOT {sql.condition}, {sql.prediction} FROM {source}")
    inside, outside, prediction = np.array(rows, float).T
    np.testing.assert_array_equal(inside, estimator.covers(frame))
    np.testing.assert_array_equal(outside, ~estimator.covers(frame))
    np.testing.assert_allclose(prediction, estimator.predict(frame), rtol=1e-9, atol=0)


@pytest.mark.parametrize("text", CONDITIONS)
def test_each_engine_covers_and_predicts_as_python_does(fitted, engine, text):
    check(with_rules(fitted, [text]), table(1)[0], *engine)


@pytest.mark.parametrize("outside", ["global", "nan"])
def test_several_rules_on_the_log_scale(fitted, engine, outside):
    check(with_rules(fitted, CONDITIONS[:2], "log", outside), table(1)[0], *engine)


def test_a_missing_column_is_an_error(fitted, engine):
    dialect, run = engine
    with pytest.raises(Exception, match=r"(?i)column.*count"):
        run(f"SELECT {with_rules(fitted, ['count > 1']).to_sql(dialect).condition} FROM (SELECT 1 AS a) AS other")


def test_a_duration_is_seconds_or_refused(engine):
    dialect, run = engine
    frame = pd.DataFrame({"wait": pd.to_timedelta(np.arange(30) * 9000.5, "s")})
    estimator = ConditionalRegressor(1.0).fit(frame, np.arange(30.0) ** 2 + 200)
    if dialect in ("sqlite", "mysql"):
        with pytest.raises(ValueError, match=r"'wait' holds durations.*total_seconds"):
            estimator.to_sql(dialect)
    else:
        check(estimator, frame[1:2], dialect, run, "(SELECT INTERVAL '9000.5 seconds' AS wait) AS one")


def test_long_durations_are_as_long_as_python_is_told(engine):
    dialect, run = engine
    if dialect in ("sqlite", "mysql"):
        pytest.skip("the engine has no durations")
    frame = pd.DataFrame({"wait": pd.to_timedelta([10, 359, 360, 720, -1000] * 6, "D")})
    estimator = ConditionalRegressor(condition="wait > 0").fit(frame, frame["wait"].dt.days + 2000.0)
    year = {"duckdb": 360, "postgres": 365}[dialect]
    for text, days in [("720 days", 720), ("-2 years -1 months", -2 * year - 30), ("1 year 36 hours", year + 1.5)]:
        new = pd.DataFrame({"wait": [pd.Timedelta(days=days)]})
        check(estimator, new, dialect, run, f"(SELECT INTERVAL '{text}' AS wait) AS one")


def test_durations_as_pandas_hands_them_to_duckdb():
    frame = pd.DataFrame({"wait": pd.to_timedelta([10, 359, 360, 720.25, -1000] * 6, "D")})
    estimator = ConditionalRegressor(condition="wait <= 31104000").fit(frame, frame["wait"].dt.days + 2000.0)
    with duckdb.connect() as database:
        database.register("flats", frame)
        check(estimator, frame, "duckdb", lambda query: database.sql(query).fetchall())


def test_an_enumeration_is_read_by_its_labels_and_a_bit_by_its_value(engine):
    dialect, run = engine
    if dialect not in ("duckdb", "mysql"):
        pytest.skip("only these engines cast an enumeration to a number")
    frame = pd.DataFrame({"size": [30, 10, 2, None] * 9, "day": ["2024-03-31", "2023-01-02", None] * 12})
    frame["lift"] = pd.array([True, False, None, True, False, False] * 6, "boolean")
    types = {"size": "ENUM('30', '2', '10')", "day": "ENUM('2024-03-31', '2023-01-02')"}
    types["lift"] = "BIT(1)" if dialect == "mysql" else "BOOLEAN"
    store(frame.astype({"size": "Int64"}), types, "listed", *engine)
    lifts = {"lift == 1": frame["lift"].astype(float), "lift == True": frame["lift"].astype("category")}
    if dialect == "mysql":
        lifts[r'''lift == "b'\\x01'"'''] = [cell for (cell,) in run("SELECT lift FROM listed")]
    for test, lift in lifts.items():
        for own in (frame.assign(lift=lift), frame.assign(lift=lift).astype({"size": "category"})):
            estimator = ConditionalRegressor(condition=f"{test} and size == 30 or day < 2024-01-01", select=False)
            check(estimator.fit(own, np.arange(36.0) % 12 + 50), own, *engine, "listed")


@pytest.mark.parametrize("family", ["poisson", "lognormal"])
def test_python_the_module_and_sql_overflow_alike(engine, family):
    dialect, run = engine
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"a": random.normal(size=100), "years": 1.0})
    new = pd.DataFrame({"a": [9999.0, 9999.0, -9999.0, -9999.0, 1.0], "years": [1e9, 1e-30, 1e9, 1e-30, 2.0]})
    exposure = frame["years"] if family == "poisson" else None
    estimator = SegmentedRegressor(1, family=family, fitter=LeastSquares())
    estimator.fit(frame[["a"]], np.exp(frame["a"] + 3).round(), exposure=exposure)
    exposure = None if exposure is None else new["years"]
    predicted = estimator.predict(new, exposure=exposure)
    assert predicted[:4].tolist() == [np.inf, np.inf, 0, 0]
    store(new, dict.fromkeys(new, "DOUBLE PRECISION"), family, *engine)
    found = np.ravel(run(f"SELECT {estimator.to_sql(dialect).prediction} FROM {family}"))
    # MySQL has no infinity, and gives its largest number.
    np.testing.assert_allclose(found, np.nan_to_num(predicted) if dialect == "mysql" else predicted)
    exposure = None if exposure is None else torch.tensor(exposure)
    served = estimator.to_rule_model()(*estimator.coding_.tensors(new), exposure=exposure)
    np.testing.assert_allclose(served.prediction.detach(), predicted)


def test_a_row_without_exposure_has_no_events_or_no_prediction(segmented, engine):
    dialect, run = engine
    new = segmented[1][:3].assign(years=[0, None, -1])
    store(new, dict.fromkeys(new, "DOUBLE PRECISION"), "unexposed", *engine)
    found = run(f"SELECT {segmented[0][1].to_sql(dialect).prediction} FROM unexposed")
    assert [cell for (cell,) in found] == [0, None, None]


def test_a_searched_rule_on_what_pandas_writes_to_sqlite(planted_fit):
    estimator, frame = planted_fit[:2]
    with closing(sqlite3.connect(":memory:")) as database:
        frame.to_sql("flats", database)
        frame.assign(depth="").astype(str).to_sql("texts", database)
        check(estimator, frame, "sqlite", lambda query: database.execute(query).fetchall())
        check(
            estimator, frame.assign(depth=np.nan), "sqlite", lambda query: database.execute(query).fetchall(), "texts"
        )


def test_a_thousand_predictors(fitted, engine):
    model = fitted.model_
    rule = replace(model.global_fit, coef=(1e-9,) * 1000, intercept=1.0)
    estimator = copy.copy(fitted).set_params(outside="nan")
    estimator.model_ = replace(model, predictors=model.predictors[:1] * 1000, rules=(rule,), global_fit=rule)
    check(estimator, table(1)[0], *engine)


@pytest.mark.parametrize("dialect", ["mysql", "spark", "bigquery", "snowflake"])
def test_the_other_dialects_parse_with_their_names_and_categories_whole(fitted, dialect):
    tree = sqlglot.parse_one(with_rules(fitted, CONDITIONS[:4], "log").to_sql(dialect).prediction, dialect=dialect)
    assert {column.name for column in tree.find_all(exp.Column)} == set(TYPES)
    assert {literal.this for literal in tree.find_all(exp.Literal) if literal.is_string} >= set(CITIES)


def test_categories_match_whatever_blanks_accents_and_precision_they_are_stored_with(engine):
    shops = [
        "east",
        "east\t",
        "\xa0east\u2003",
        "East",
        "\t",
        "\xa0",
        "Zürich",
        "Zu\u0308rich",
        "Zurich",
        "a\xa0b",
        "a b",
    ]
    frame = pd.DataFrame({"shop": shops * 3, "dose": pd.Categorical(np.float32([0.1, 0.2, 0.3] * 11))})
    frame["open"] = [" TRUE", "false", ""] * 11
    store(
        frame,
        {"shop": "TEXT", "dose": "FLOAT" if engine[0] != "postgres" else "REAL", "open": "TEXT"},
        "shops",
        *engine,
    )
    for text in ("shop in {'east', 'Zürich', 'a b'}", "shop != 'east' and dose != 0.2", "shop is missing or open"):
        estimator = ConditionalRegressor(condition=text, select=False).fit(frame, np.arange(33.0) + 50)
        assert 0 < estimator.covers(frame).sum() < 33
        check(estimator, frame, *engine, "shops")


def test_single_precision_categories_as_pandas_writes_them_to_sqlite():
    frame = pd.DataFrame({"dose": pd.Categorical(np.float32([0.1, 0.2, 0.3] * 10))})
    estimator = ConditionalRegressor(condition="dose != 0.2").fit(frame, np.arange(30.0) + 5)
    with closing(sqlite3.connect(":memory:")) as database:
        frame.to_sql("flats", database)
        check(estimator, frame, "sqlite", lambda query: database.execute(query).fetchall())


@pytest.fixture(scope="module")
def segmented():
    """Models of every row with logarithms, bends and limits, and new rows that go past those limits."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"a": random.normal(size=500), "b": random.lognormal(size=500), "years": random.uniform(1, 3, 500)}
    )
    linear = np.where(frame["a"] > 0, np.log(frame["b"]), -np.log(frame["b"])) + frame["a"].clip(lower=0)
    columns, counts = frame[["a", "b"]], random.poisson(np.exp(linear + 1) * frame["years"])
    estimators = [
        SegmentedRegressor().fit(columns, 9 + linear + random.normal(0, 0.1, 500)),
        SegmentedRegressor(family="poisson").fit(columns, counts, exposure=frame["years"]),
        SegmentedClassifier().fit(columns, np.where(2 * linear > random.logistic(size=500), "yes", "no")),
    ]
    return estimators, frame[:60].assign(a=frame["a"] * 3, b=frame["b"].mask(frame.index % 7 == 0) * 5 - 2)


def test_segments_of_each_family_predict_as_python_does(segmented, engine):
    (numbers, counts, labels), frame = segmented
    dialect, run = engine
    assert any(name.startswith("log(") for name in numbers.predictor_names_)
    store(frame, dict.fromkeys(frame, "DOUBLE PRECISION"), "new", *engine)
    check(numbers, frame, dialect, run, "new")
    for estimator, predicted in [
        (counts, counts.predict(frame, exposure=frame["years"])),
        (labels, labels.predict_proba(frame)[:, 1]),
    ]:
        np.testing.assert_allclose(np.ravel(run(f"SELECT {estimator.to_sql(dialect).prediction} FROM new")), predicted)


def test_several_classes_with_effects_dates_and_missing_cells(engine):
    dialect, run = engine
    random = np.random.default_rng(0)
    a, shop, days = random.normal(size=400), random.integers(0, 8, 400), random.integers(0, 300, 400)
    frame = pd.DataFrame({"a": a, "shop": [f"shop {each}" for each in shop]})
    frame["day"] = (pd.Timestamp("2024-01-01") + pd.to_timedelta(days, "D")).date
    scores = np.column_stack([2 * a, 3.0 * (shop % 2), days / 60 - 1]) + random.gumbel(size=(400, 3))
    frame = frame.mask(random.random(frame.shape) < 0.05)
    estimator = SegmentedClassifier(2).fit(frame, np.array(["bus", "l'auto", "tram"])[scores.argmax(1)])
    store(frame, {"a": "DOUBLE PRECISION", "shop": "TEXT", "day": "DATE"}, "trips", *engine)
    sql = estimator.to_sql(dialect)
    assert all(name in sql.prediction for name in ("'shop 1'", "day"))
    rows = run(f"SELECT {', '.join([sql.prediction, *sql.probabilities])} FROM trips")
    assert [row[0] for row in rows] == estimator.predict(frame).tolist()
    np.testing.assert_allclose([row[1:] for row in rows], estimator.predict_proba(frame), rtol=1e-9)


def test_being_missing_can_have_a_slope(engine, tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"a": random.normal(size=300), "b": random.choice(["p", "q"], 300)})
    gaps = random.random((300, 2)) < 0.2
    target = np.where(gaps[:, 0], 5, frame["a"]) - 3 * gaps[:, 1] + random.normal(0, 0.01, 300)
    frame = frame.mask(gaps)
    SegmentedRegressor(max_segments=1).fit(frame, target).save(tmp_path / "model.json")
    estimator = SegmentedRegressor.load(tmp_path / "model.json")
    np.testing.assert_allclose(estimator.predict(frame), target, atol=0.05)
    assert "* (b is missing)" in estimator.equation()
    assert estimator.unusual(frame).mean() < 0.02
    store(frame, {"a": "DOUBLE PRECISION", "b": "TEXT"}, "gaps", *engine)
    check(estimator, frame, *engine, "gaps")


def test_a_prediction_at_the_ceiling(cancelling_slopes, engine):
    estimator, _, _, new = cancelling_slopes
    store(new, dict.fromkeys(new, "DOUBLE PRECISION"), "parted", *engine)
    check(estimator, new, *engine, "parted")


@pytest.fixture(scope="module")
def sales(engine):
    """The engine, with rows beyond every range and fence in the table `sales`."""
    frame = new_table(5000)
    types = dict.fromkeys(frame, "DOUBLE PRECISION") | {"day": "DATE", "shop": "TEXT"}
    store(frame.assign(day=frame["day"].dt.date), types, "sales", *engine)
    return frame, *engine


def test_fences_trends_and_thousands_of_effects(sales):
    frame, dialect, run = sales
    sql = handmade(5000).to_sql(dialect).prediction
    assert sql.count("'shop 4999'") == 1
    np.testing.assert_allclose(np.ravel(run(f"SELECT {sql} FROM sales")), expected(frame, 5000), rtol=1e-9)


@pytest.mark.parametrize("outside", ["rest", "nan"])
def test_without_a_ceiling_a_trend_on_the_log_scale_goes_on(sales, outside):
    estimator = with_model(handmade(one_rule=True), family=SCALES["log"]).set_params(outside=outside)
    assert np.nanmax(estimator.predict(sales[0])) > 1e100
    check(estimator, *sales, "sales")


@pytest.mark.parametrize("dialect", ["mysql", "spark", "bigquery", "snowflake"])
def test_the_other_dialects_parse_with_a_table_of_effects(dialect):
    tree = sqlglot.parse_one(handmade(1500).to_sql(dialect).prediction, dialect=dialect)
    assert {literal.this for literal in tree.find_all(exp.Literal)} >= set(handmade(1500).model_.columns[3].levels[1:])
    assert max(len(case.args["ifs"]) for case in tree.find_all(exp.Case)) == 1000


def test_a_query_that_is_too_long_for_its_engine_is_refused():
    with pytest.raises(ValueError, match="a query in bigquery may have 1,048,576"):
        handmade(40_000).to_sql("bigquery")


def test_what_an_engine_would_misread_is_refused_or_spelled_another_way():
    frame = pd.DataFrame({"a": np.arange(30.0) % 7, "A": np.arange(30.0) % 5, "dose": ["x", 0.1 + 0.2, "${w}"] * 10})

    def sql(condition, dialect):
        return ConditionalRegressor(condition=condition, regress_on=[]).fit(frame, frame["a"] ** 2).to_sql(dialect)

    with pytest.raises(ValueError, match="'A' and 'a' differ only in letter case"):
        sql("A > 2", "duckdb")
    with pytest.raises(ValueError, match="convert the column to text"):
        sql("dose != 0.30000000000000004", "sqlite")
    assert "${" not in sql("dose == '${w}'", "spark").condition
    assert "CAST('2e0' AS DOUBLE)" in sql("A > 2", "snowflake").condition


def test_an_unknown_dialect(fitted):
    with pytest.raises(ValueError, match="dialect must be one of sqlite, duckdb"):
        fitted.to_sql("oracle")
