"""`torch-clr slice` and `torch-clr effect`, against the functions that they call."""

import json

import numpy as np
import pandas as pd
import pytest

import torch_clr as clr


@pytest.fixture(scope="module")
def mailing(tmp_path_factory):
    """Customers appear twice. A letter raises the spending of those in the town <b>, who also have a high loss."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"age": random.integers(20, 70, 600), "town": random.choice(["<b>", "x", "y"], 600)})
    frame["customer"], frame["mail"] = np.arange(600) // 2, random.choice(["letter", "none"], 600)
    frame["spend"] = (
        frame.age / 10 + 3 * (frame.mail == "letter") * (frame.town == "<b>") + random.normal(size=600)
    ).round(2)
    frame["loss"] = (random.random(600) + (frame.town == "<b>")).round(2)
    frame.loc[:4, ["spend", "loss"]] = np.nan
    frame.to_csv(path := tmp_path_factory.mktemp("mailing") / "mailing.csv", index=False)
    return path, frame.dropna()


def test_slice_gives_what_find_slice_does(cli, mailing, tmp_path):
    (path, frame), page = mailing, tmp_path / "slice.html"
    flags = "--cost", "LOSS", "--group", "customer", "--ignore", "spend", "--mu", "0.2"
    run = cli("slice", path, *flags, "--json", "--report", page)
    found = clr.tabular.find_slice(frame[["age", "town", "mail"]], frame.loss, 0.2, groups=frame.customer)
    result = json.loads(run.out)
    assert (result["condition"], result["is_confirmed"]) == ("town == '<b>'", True)
    assert result["held_out"] == pytest.approx(vars(found.held_out))
    assert "left out 5 of 600 rows" in run.err
    assert "'&lt;b&gt;'" in page.read_text(encoding="utf-8")
    assert cli("slice", path, *flags).out == f"{found}\n"
    assert cli("slice", path, *flags, "--lowest", "--report", page).out.startswith("Lowest mean cost: ")


def test_effect_names_what_it_compares_and_writes_a_report(cli, mailing, tmp_path):
    flags = "--target", "spend", "--treatment", "mail", "--group", "customer", "--ignore", "loss", "--propensity", "0.5"
    run = cli("effect", mailing[0], *flags, "--json", "--report", tmp_path / "effect.html")
    result = json.loads(run.out)
    assert (result["condition"], result["treatment"]) == ("town == '<b>'", "mail == 'letter', against 'none'")
    assert result["is_confirmed"]
    assert result["difference"]["low"] < 3 < result["difference"]["high"]
    page = (tmp_path / "effect.html").read_text(encoding="utf-8")
    assert page.index("unlikely to be chance") < page.index("Largest effect")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["slice", "--cost", "los"], "--cost 'los' is not in the table; did you mean 'loss'?"),
        (["slice", "--cost", "town"], "which is not a number"),
        (["slice", "--cost", "loss", "--condition-on", "loss"], "given to both --cost and --condition-on"),
        (["effect", "--target", "spend", "--treatment", "town"], "'town' must have two values"),
        (["effect", "--target", "spend", "--treatment", "mail", "--treated", "fax"], "--treated must be one of"),
        (["effect", "--target", "spend", "--treatment", "mail", "--propensity", "0.9"], "--propensity expects 90.0%"),
    ],
)
def test_mistakes_are_named_in_the_commands_own_words(cli, mailing, flags, message):
    run = cli(flags[0], mailing[0], *flags[1:])
    assert run.status == 1
    assert message in run.err


def test_a_report_replaces_no_table(cli, mailing):
    assert cli("slice", mailing[0], "--cost", "loss", "--report", mailing[0]).status == 1
    assert len(pd.read_csv(mailing[0])) == 600
