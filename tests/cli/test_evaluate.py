import json

import numpy as np
import pytest

import torch_clr as clr


def test_evaluate_gives_the_figures_of_the_estimator_and_a_report(cli, fitted, shops, tmp_path):
    table = shops.assign(
        chain=[f"c{row % 20}" for row in range(len(shops))], sales=shops["sales"].mask(shops.index < 2)
    )
    table.rename(columns={"sales": "sold"}).to_csv(tmp_path / "new.csv", index=False)
    flags = ["--target", "sold", "--group", "chain", "--weight", "staff", "--within", 0.2]
    run = cli("evaluate", fitted.model, tmp_path / "new.csv", *flags, "--json", "--report", tmp_path / "r.html")
    rows = table[2:]
    expected = clr.ConditionalRegressor.load(fitted.model).evaluate(
        rows, rows["sales"], rows["staff"], groups=rows["chain"], within=0.2
    )
    for name in ("error", "coverage", "intervals_held", "share_within"):
        assert json.loads(run.out)[name] == pytest.approx(vars(getattr(expected, name)))
    assert "left out 2 of 240 rows" in run.err
    assert "238 new rows, clustered by group" in (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "did you mean" in cli("evaluate", fitted.model, tmp_path / "new.csv", "--target", "sol").err
    assert "fitted with --log" in cli("evaluate", fitted.model, fitted.table, "--within", "10%").err


def test_the_flags_of_fit_reach_the_estimator(cli, shops, tmp_path):
    table = shops.assign(sales=np.exp(shops["sales"] / 10), day=np.datetime64("2024-01-01") + np.arange(len(shops)))
    table.to_csv(tmp_path / "t.csv", index=False)
    common = ["fit", tmp_path / "t.csv", "--target", "sales", "--where", "shop == '01'"]
    flags = ["--time", "day", "--within", "10%", "--reliability", "60%", "--confirm", 0.4, "--max-predictors", 2]
    run = cli(*common, *flags, "--out", tmp_path / "m.json")
    assert run.out.startswith("Certified")
    assert "96 rows kept back by time" in run.out
    loaded = clr.ConditionalRegressor.load(tmp_path / "m.json")
    assert (loaded.scale, loaded.within, loaded.max_predictors, loaded.n_features_in_) == ("log", 0.1, 2, 4)
    assert "--within and --reliability need each other" in cli(*common, "--within", 3).err
    assert "--where is one rule, so --segments must be 1" in cli(*common, "--segments", 2).err
