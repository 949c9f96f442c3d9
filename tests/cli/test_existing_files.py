"""A file is replaced only by one of its own kind."""

import numpy as np
import pandas as pd
import pytest
import torch

import torch_clr as clr

FIT = "TABLE --target sales --quick"
COMMANDS = [
    "demo --data out.csv",
    "demo --data out.parquet",
    "demo --out out.csv",
    "demo --report out.csv",
    f"fit {FIT} --where size>0 --out out.json",
    f"fit {FIT} --where size>0 --report out.html",
    f"segment {FIT} --out out.csv",
    "evaluate MODEL TABLE --report out.csv",
    *(
        f"{name} MODEL TABLE --out out.{suffix}"
        for name in ("predict", "explain")
        for suffix in ("csv", "tsv", "json", "parquet")
    ),
    *(f"explain MODEL TABLE --row 1 --plot out.{suffix}" for suffix in ("png", "svg", "pdf")),
]


@pytest.fixture
def run(cli, fitted, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # The demo's own fit is slow, and comes after its table is written.
    monkeypatch.setattr("torch_clr.cli.fit_commands._FLAGS", ["--target", "rent", "--quick", "--where", "age > 40"])
    files = {"TABLE": fitted.table, "MODEL": fitted.model}
    return lambda command: cli(*(files.get(word, word) for word in command.split()))


def write_own_file(path, table):
    """A table, or for a page or a picture a file of that format from another program."""
    others = {".html": b"<!doctype html><p>mine</p>", ".png": b"\x89PNG\r\n", ".svg": b"<?xml?><svg/>", ".pdf": b"%PDF"}
    if path.suffix in others:
        path.write_bytes(others[path.suffix])
    elif path.suffix == ".parquet":
        table.to_parquet(path)
    elif path.suffix == ".json":
        table.to_json(path, orient="records", indent=1)
    else:
        table.to_csv(path, index=False)
    return path.read_bytes()


@pytest.mark.parametrize("command", COMMANDS)
def test_a_users_file_is_refused_before_any_work(run, shops, tmp_path, monkeypatch, command):
    monkeypatch.setattr("torch_clr.cli.opening._on_disk", lambda _: pytest.fail("the table was read"))
    path = tmp_path / command.split()[-1]
    before, result = write_own_file(path, shops), run(command)
    assert (result.status, result.out, result.err.count("\n")) == (1, "", 1)
    assert f"{path.name} exists and is not" in result.err
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_replaces_an_empty_file_and_then_its_own(run, tmp_path, command):
    (path := tmp_path / command.split()[-1]).touch()
    for _ in range(2):
        result = run(command)
        assert result.status == 0, result.err
        assert path.stat().st_size


def test_one_kind_of_output_does_not_replace_another(run, tmp_path):
    commands = ["predict MODEL TABLE --out", "explain MODEL TABLE --out", "demo --out", "evaluate MODEL TABLE --report"]
    for place, first in enumerate(commands):
        assert run(f"{first} {place}.json").status == 0
        assert [run(f"{other} {place}.json").status for other in commands if other != first] == [1, 1, 1]


def test_an_output_that_the_user_has_added_to_is_kept(run, tmp_path):
    assert run("demo --data demo.csv").status == run("predict MODEL TABLE --out out.csv").status == 0
    with open("demo.csv", "a", encoding="utf-8") as file:
        file.write("my own row\n")
    pd.read_csv("out.csv").assign(checked=True).to_csv("out.csv", index=False)
    assert run("demo --data demo.csv").status == run("predict MODEL TABLE --out out.csv").status == 1


@pytest.mark.parametrize("suffix", ["csv", "json", "parquet"])
def test_predictions_are_known_under_any_separator_and_names(run, shops, suffix):
    shops.assign(**{"prediction": 1, "unusual": 1, 'two\n"lines"': 1}).to_csv("odd.csv", sep=";", index=False)
    assert [run(f"predict MODEL odd.csv --out out.{suffix}").status for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("kind", ["model", "report", "losses"])
def test_python_follows_the_same_rule(fitted, shops, tmp_path, kind):
    estimator = clr.ConditionalRegressor.load(fitted.model)
    write = {
        "model": estimator.save,
        "report": lambda path: clr.tabular.write_report(estimator, path),
        "losses": clr.TermLosses(torch.eye(2)[None], torch.ones(1)).save,
    }[kind]
    write(tmp_path / "own")
    write(tmp_path / "own")
    np.savez(tmp_path / "mine.npz", sales=shops["sales"])
    for name in ("mine.csv", "mine.json", "mine.html"):
        write_own_file(tmp_path / name, shops)
    for path in tmp_path.glob("mine.*"):
        before = path.read_bytes()
        with pytest.raises(FileExistsError, match="choose another name"):
            write(path)
        assert path.read_bytes() == before
