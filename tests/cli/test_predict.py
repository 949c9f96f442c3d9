import csv
import io
import json

import numpy as np
import pandas as pd
import pytest

import torch_clr as clr
from torch_clr.cli.model_commands import PREDICTIONS_FILE
from torch_clr.cli.outputs import write_table

ADDED = ["prediction", "prediction_low", "prediction_high", "covered"]


@pytest.fixture(scope="module")
def estimator(fitted):
    return clr.ConditionalRegressor.load(fitted.model)


@pytest.fixture
def predict(cli, fitted, tmp_path):
    def predict(text, *flags, command="predict"):
        (tmp_path / "new.csv").write_text(text, encoding="utf-8")
        return cli(command, fitted.model, tmp_path / "new.csv", *flags)

    return predict


def cells(run):
    return list(csv.reader(io.StringIO(run.out)))


def test_predictions_are_the_estimators_bit_for_bit(cli, fitted, estimator, shops, small_chunks):
    result = cli("predict", fitted.model, fitted.table, "--level", 0.8).frame()
    assert list(result) == [*shops, *ADDED, "unusual"]
    np.testing.assert_array_equal(result["prediction"], estimator.predict(shops))
    np.testing.assert_allclose(result[ADDED[1:3]], estimator.predict_interval(shops, 0.8))
    np.testing.assert_array_equal(result["covered"], shops["shop"] == "01")


def test_cells_are_kept_as_they_were_written(predict):
    text = ',shop,id,staff,size,note\n0,01,007,2,1.50,"a, ""b""\nc"\n1,1,12345678901234567890,NA,-1e1,NA \n2,,,,,\n'
    run = predict(text)
    assert [row[:6] for row in cells(run)] == list(csv.reader(io.StringIO(text)))
    assert run.frame()["covered"].tolist() == [True, False, False]
    assert run.frame()["prediction"].notna().all()
    assert "column 'shop', row 2: the category '1' is new" in run.err
    assert "Rows with a missing cell: 2, in size (1), staff (2), shop (1)." in run.err


def test_no_column_is_clobbered(predict):
    run = predict("size,staff,shop,Covered\n1,1,01,maybe\n")
    assert list(run.frame())[3:] == ["Covered", *(f"{name}_2" for name in ADDED), "unusual"]
    assert "prediction_2" in run.err


def test_text_does_not_become_a_formula(predict):
    formulas, harmless = ["=1+1", "@SUM(A1)", "+A1", "-2+3", "\t=1"], ["-1.5", "+3", "-1e-5", "-5%", "-", "a=b"]
    rows = cells(predict("size,staff,shop,=name\n" + "".join(f"-9,1,01,{text}\n" for text in formulas + harmless)))
    assert [row[3] for row in rows] == ["'=name", *("'" + text for text in formulas), *harmless]
    assert rows[1][0] == "-9"
    assert float(rows[1][4]) < 0


@pytest.mark.parametrize(("sep", "decimal"), [(",", "."), (";", ","), (",", ",")])
def test_a_table_is_written_as_pandas_would_write_it(tmp_path, sep, decimal):
    random = np.random.default_rng(0)
    numbers = np.append(
        random.normal(size=294) * 10.0 ** random.integers(-9, 19, 294), [0, -0.0, 7, 1e-4, np.inf, np.nan]
    )
    frame = pd.DataFrame({"a, b": numbers, "single": numbers.astype(np.float32), "flag": numbers > 0})
    frame = frame.assign(count=pd.array([1, None, -3] * 100), text=["x", None] * 148 + ["a,b", "a;b", '"', "\n"])
    write_table(
        iter([frame[:0], frame[:99], frame[:0], frame[99:200], frame[200:]]),
        str(tmp_path / "out.csv"),
        PREDICTIONS_FILE,
        sep=sep,
        decimal=decimal,
    )
    expected = frame.to_csv(sep=sep, decimal=decimal, index=False, lineterminator="\n")
    assert (tmp_path / "out.csv").read_bytes() == expected.encode()


def test_a_carriage_return_in_a_cell_starts_no_row(predict):
    run = predict('size,staff,shop,note\n1,1,01,"x\r=1+1"\n')
    assert [row[3] for row in csv.reader(io.StringIO(run.out, newline=""))] == ["note", "x\r=1+1"]


@pytest.mark.parametrize("has_header", [True, False])
def test_a_file_is_read_like_the_training_file(cli, tmp_path, has_header):
    table = pd.DataFrame({"größe": np.arange(40) * 0.25 + 1, "day": pd.date_range("2024-01-01", periods=40)})
    table.insert(0, "y", table["größe"] ** 2 + np.arange(40) % 3)
    table["town"] = "Köln"

    def written(name, rows, footer=""):
        style = {"sep": ";", "decimal": ",", "float_format": "%.3f", "date_format": "%d/%m/%Y", "na_rep": "-9"}
        (tmp_path / name).write_text(rows.to_csv(index=False, header=has_header, **style) + footer, "cp1252")
        return tmp_path / name

    flags = ["--encoding", "cp1252", "--decimal", ",", "--missing=-9", "--skip-footer", 1]
    flags += ["--names", *table] * (not has_header)
    chosen = ["--target", "Y", "--mu", 1, "--regress-on", "GRÖßE", "day", "--quick", "--out", tmp_path / "m.json"]
    run = cli("fit", written("train.csv", table, "Source: a survey\n"), *flags, *chosen)
    assert (run.status, run.err.count("read with"), "another letter case" in run.err) == (0, 1, True)
    # Both the dates and the numbers of these rows could be read another way.
    new = table[:4].assign(größe=[1.125, np.nan, 2.5, 3])
    expected = clr.ConditionalRegressor.load(tmp_path / "m.json").predict(new).tolist()
    new.to_csv(tmp_path / "clean.csv", index=False)
    later = [written("a.csv", new), written("b.csv", new, "Source: b\n"), written("c.csv", new.drop(columns="y"))]
    for path in [*later, tmp_path / "clean.csv"]:
        run = cli("predict", tmp_path / "m.json", path, "--json")
        assert [row["prediction"] for row in json.loads(run.out)] == expected, run.err


def test_a_new_marker_adds_to_those_of_the_training_file(cli, fitted, tmp_path):
    saved = json.loads(fitted.model.read_text()) | {"checksum": None}
    saved["model"]["reading"]["missing"] = ["-999"]
    (tmp_path / "m.json").write_text(json.dumps(saved))
    (tmp_path / "new.csv").write_text("size,staff,shop\n-999,2,01\n-,2,01\n,2,01\n")
    assert cli("predict", tmp_path / "m.json", tmp_path / "new.csv", "--missing=-").frame()["prediction"].nunique() == 1


def test_the_training_files_decimal_mark_does_not_speak_for_another_separator(predict):
    assert "'1,234' is ambiguous" in predict("size;staff;shop\n1,234;2;01\n").err


def test_the_output_follows_the_inputs_dialect(predict):
    run = predict("size;staff;shop\n1,5;2;01\n")
    assert run.frame(sep=";", decimal=",")["prediction"].tolist() == pytest.approx([6], abs=0.1)


@pytest.mark.parametrize("source", ["csv", "parquet"])
@pytest.mark.parametrize("rows", [0, 100])
def test_every_output_format(cli, fitted, estimator, shops, tmp_path, small_chunks, source, rows):
    table = shops.iloc[:rows].assign(day=pd.Timestamp("2024-01-05"), gap=np.nan)
    getattr(table, f"to_{source}")(tmp_path / f"new.{source}", index=False)
    readers = {
        "tsv": lambda path: pd.read_csv(path, sep="\t", converters={"prediction": float}),
        "parquet": pd.read_parquet,
        "json": lambda path: pd.DataFrame(json.loads(path.read_text(), parse_constant=pytest.fail), columns=ADDED),
    }
    for suffix, read in readers.items():
        run = cli("predict", fitted.model, tmp_path / f"new.{source}", "--out", tmp_path / f"out.{suffix}")
        assert (run.status, run.out, run.err) == (0, "", "")
        assert read(tmp_path / f"out.{suffix}")["prediction"].tolist() == estimator.predict(table).tolist()


def test_a_model_from_python_reads_a_file(cli, shops, tmp_path):
    table = pd.DataFrame(
        {
            " size ": shops["size"],
            7: shops["shop"].astype(int).astype("category"),
            "side": np.where(shops["staff"] > 4, " left", "right "),
            "open": shops["staff"] % 2 == 0,
            "since": pd.Timestamp("2024-01-05", tz="Asia/Tokyo") + pd.to_timedelta(shops["staff"], "D"),
        }
    )
    estimator = clr.ConditionalRegressor(1.0, regress_on=list(table)).fit(table, shops["sales"])
    estimator.save(tmp_path / "m.json")
    table.astype({7: float, "open": int}).to_csv(tmp_path / "t.csv", index=False)
    result = cli("predict", tmp_path / "m.json", tmp_path / "t.csv").frame()
    np.testing.assert_array_equal(result["prediction"], estimator.predict(table))


def test_a_model_of_an_array_takes_columns_by_position(cli, shops, tmp_path):
    array = shops[["size", "staff"]].to_numpy()
    estimator = clr.ConditionalRegressor(1.0).fit(array, shops["sales"])
    estimator.save(tmp_path / "m.json")
    shops[["size", "staff"]].to_csv(tmp_path / "t.csv", index=False)
    result = cli("predict", tmp_path / "m.json", tmp_path / "t.csv").frame()
    np.testing.assert_array_equal(result["prediction"], estimator.predict(array))


def test_explain_adds_up_to_each_prediction(cli, fitted, estimator, shops, small_chunks, monkeypatch):
    monkeypatch.setattr("torch_clr.cli.model_commands._CELLS_AT_ONCE", 100)
    result = cli("explain", fitted.model, fitted.table).frame()
    by_row = result.groupby("row")
    np.testing.assert_allclose(by_row["shapley"].sum() + by_row["base_value"].first(), estimator.predict(shops))
    np.testing.assert_allclose(result["through_condition"] + result["through_coefficients"], result["shapley"])
    assert (result[result["column"] == "shop"]["through_coefficients"] == 0).all()


def test_explain_one_row(predict, tmp_path):
    text = "size,staff,shop\n0,1,02\n8,2,01\n"
    run = predict(text, "--row", 2, "--plot", tmp_path / "w.png", command="explain")
    assert run.out.startswith("Row 2: the rule predicts sales = ")
    assert (tmp_path / "w.png").read_bytes().startswith(b"\x89PNG")
    records = json.loads(predict(text, "--row", 2, "--json", command="explain").out)
    assert [(record["row"], record["column"]) for record in records] == [(2, "size"), (2, "staff"), (2, "shop")]
    assert records[0]["prediction"] == pytest.approx(19, abs=0.2)
    assert predict("size,staff,shop\n", command="explain").frame().empty


def test_a_row_keeps_its_number_when_others_are_skipped(predict):
    text, flags = "size,staff,shop\n0,1,Total\n8,2,01\n", ("--skip-word", "Total", "--row")
    assert predict(text, *flags, 2, command="explain").out.startswith("Row 2: the rule predicts")
    assert "--row 1 is left out" in predict(text, *flags, 1, command="explain").err
