import io
import json
import sqlite3
from contextlib import closing, redirect_stderr

import numpy as np
import pandas as pd
import pytest

import torch_clr as clr
from torch_clr.cli import main

QUICK = ("--target", "sales", "--mu", 0.3, "--k", 1, "--max-terms", 1, "--quick", "--json")


def rule_of(run):
    assert run.status == 0, run.err
    return json.loads(run.out)["rules"][0]


def slopes_of(rule):
    return {name: slope for name, slope in rule["coef"].items() if slope}


def test_fit_prints_saves_and_reports(cli, fitted):
    assert "shop == '01'" in fitted.run.out
    assert "beats the global fit" in fitted.run.out
    assert "torch-clr: notice: column 'shop' is read as text" in fitted.run.err
    assert cli("show", fitted.model).out == fitted.run.out
    assert slopes_of(rule_of(cli("show", fitted.model, "--json"))) == pytest.approx({"size": 2, "staff": -1}, abs=0.03)
    page = fitted.report.read_text(encoding="utf-8")
    assert all(text in page for text in ("shops.csv", "error against coverage", "What each column does"))


def test_a_messy_file_on_standard_input_gives_the_same_rule(cli, fitted, shops, monkeypatch):
    messy = pd.concat([shops, shops.iloc[:3].assign(sales=np.nan)]).assign(note=["1", "2", "x"] * 81)
    text = "Verkäufe\r\n" + messy.to_csv(sep=";", decimal=",", lineterminator="\r\n")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode("cp1252"))))
    flags = ["--sep", ";", "--decimal", ",", "--encoding", "cp1252", "--skip-rows", 1, "--ignore", "note"]
    run = cli("fit", "-", *QUICK, *flags)
    assert rule_of(run) == rule_of(cli("show", fitted.model, "--json"))
    assert json.loads(run.out)["held_out"] is None
    assert "left out 3 of 243 rows" in run.err
    assert "without a name" in run.err


def test_columns_and_weights_are_chosen_by_flags(cli, shops, tmp_path):
    table = shops.assign(shop=shops["shop"].astype(int), stray=["1", "2", "x"] * 80)
    table.to_csv(tmp_path / "t.csv", index=False)
    flags = ["--text", "shop", "--condition-on", "shop", "--regress-on", "size", "--weight", "staff"]
    rule = rule_of(cli("fit", tmp_path / "t.csv", *QUICK, *flags))
    inside = table[table["shop"] == 1]
    assert rule["condition"] == "shop == '1'"
    assert rule["coverage"] == pytest.approx(inside["staff"].sum() / table["staff"].sum())
    assert list(rule["coef"]) == ["size"]


@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_a_long_file_is_sampled_then_fitted_on_all_rows(shops, tmp_path, small_chunks, name, capsys):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    getattr(shops, "to_" + name[2:])(tmp_path / name, index=False)
    with redirect_stderr(Terminal()) as terminal:
        assert main(["fit", str(tmp_path / name), *map(str, QUICK), "--sample-rows", "150"]) == 0
    rule, inside = json.loads(capsys.readouterr().out)["rules"][0], shops[shops["shop"] == "01"]
    solution = np.linalg.lstsq(inside[["size", "staff"]].assign(one=1), inside["sales"])[0]
    assert rule["rows"] == len(inside)
    assert [*rule["coef"].values(), rule["intercept"]] == pytest.approx(solution, rel=1e-3)
    assert "pass 2" in terminal.getvalue()


def test_several_segments(cli, fitted, tmp_path):
    model, report = tmp_path / "m.json", tmp_path / "r.html"
    flags = ["--target", "sales", "--mu", 0.25, "--segments", 2, "--quick", "--out", model, "--report", report]
    assert "Otherwise, where" in cli("fit", fitted.table, *flags).out
    assert "Rule 2" in report.read_text(encoding="utf-8")
    run = cli("predict", model, fitted.table)
    rules, predicted = clr.ConditionalRegressor.load(model).rules_, run.frame()
    assert [(predicted["segment"] == number).sum() for number in (1, 2)] == [rule.rows for rule in rules]
    assert predicted["segment"].notna().equals(predicted["covered"])
    assert predicted["prediction_low"].isna().all()
    assert "--quick" in run.err


def test_the_query_gives_what_predict_does(cli, fitted, shops):
    with closing(sqlite3.connect(":memory:")) as database:
        shops.to_sql('my "shops"', database, index=False)
        queried = pd.read_sql(cli("show", fitted.model, "--sql", "--from", 'my "shops"').out, database)
    predicted = cli("predict", fitted.model, fitted.table).frame()
    np.testing.assert_allclose(queried["prediction"], predicted["prediction"], atol=1e-12)
    assert queried["covered"].tolist() == predicted["covered"].tolist()
    assert list(json.loads(cli("show", fitted.model, "--sql", "--json").out)) == ["condition", "prediction"]


def test_the_demo_finds_the_tariff(cli, tmp_path):
    run = cli("demo", "--json", "--data", tmp_path / "rentals.csv")
    tariff = {"area": 9.5, "rooms": 40, "distance": -12}
    assert slopes_of(rule_of(run)) == pytest.approx(tariff, rel=0.1)
    assert rule_of(run)["condition"] == "(age > 40 and lift == False) or district == 'campus'"
    assert json.loads(run.out)["held_out"]["verdict"] == "beats_global"
    assert pd.read_csv(tmp_path / "rentals.csv").shape == clr.datasets.rentals().shape


def test_it_says_which_of_500_shops_follow_one_equation(cli, tmp_path):
    data = clr.datasets.planted_groups(groups=500, rows=6, dim=2, shares=[0.3], noise=0.05)
    names = np.array([f"shop {number:03}" for number in range(500)])
    table = pd.DataFrame(data.y.numpy(), columns=["price", "staff"]).assign(
        shop=names[data.group.numpy()], sales=data.z.numpy()
    )
    table.to_csv(tmp_path / "shops.csv", index=False)
    rule = rule_of(cli("fit", tmp_path / "shops.csv", "--target", "sales", "--mu", 0.3, "--quick", "--json"))
    named = np.array([name in json.dumps(rule) for name in names])
    assert (named != data.members[0].numpy()).sum() <= 6
    assert list(slopes_of(rule).values()) == pytest.approx(data.weights[0].tolist(), abs=0.02)


def test_a_report_does_not_call_a_training_category_new(cli, shops, tmp_path):
    shops.assign(shop=["rare", *shops["shop"][1:]]).to_csv(table := tmp_path / "shops.csv", index=False)
    flags = ["--target", "sales", "--where", "shop == '01'", "--quick", "--out", tmp_path / "m.json"]
    run = cli("fit", table, *flags, "--report", tmp_path / "r.html")
    assert (run.status, "'rare' is new" in run.err) == (0, False)
    assert "'rare' is new" in cli("predict", tmp_path / "m.json", table).err
