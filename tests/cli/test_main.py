import errno
import io
import os
import pickle
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import torch_clr as clr
from torch_clr.cli import main
from torch_clr.cli.messages import text_of
from torch_clr.support.files import REPORT_FILE, replacing
from torch_clr.support.notices import ArgumentError
from torch_clr.tabular.model.fitted import Model


def test_help_loads_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "torch_clr", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--target" in result.stdout
    assert "argparse" in loaded
    assert not loaded & {"torch", "pandas", "numpy"}


def test_show_and_predict_load_only_what_they_need(fitted):
    program = (
        "import sys; from torch_clr.cli import main; main(['show', sys.argv[1]]); main(['predict', *sys.argv[1:]])"
    )
    command = [sys.executable, "-c", f"{program}; print(*sys.modules)", fitted.model, fitted.table]
    loaded = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert "torch" in loaded
    assert not loaded & {"sklearn", "scipy", "matplotlib", "sqlglot", "sympy", "torch._dynamo"}


def test_version(cli):
    assert cli("--version").out == f"torch-clr {clr.__version__}\n"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "COMMAND"),
        ("fit TABLE", "--target"),
        ("fit TABLE --target sales --mu 30", "(0, 1]"),
        ("fit TABLE --target sales --folds 1", "at least 2"),
        ("fit absent.csv --target sales", "absent.csv: No such file"),
        ("fit . --target sales", "not a Parquet file or a folder of them"),
        ("fit TABLE --target Sale", "did you mean 'sales'?"),
        ("fit TABLE --target sales --regress-on stuff", "did you mean 'staff'?"),
        ("fit TABLE --target sales --regress-on size sales", "both --target and --regress-on"),
        ("fit TABLE --target sales --out absent/m.json", "the folder absent does not exist"),
        ("fit TABLE --target sales --report .", "must be the name of a file"),
        ("fit TABLE --target sales --out TABLE", "overwrite"),
        ("fit TABLE --target sales --out link", "overwrite"),
        ("fit TABLE --target sales --out same --report ./same", "overwrite"),
        ("fit header.csv --target sales", "header.csv: there are no rows"),
        ("fit stray.csv --target sales --ignore shop", "stray.csv: column 'size', row 3: 'big'"),
        ("fit stray.csv --target shop --ignore size --family poisson", "row 1: 'a' is not a number"),
        ("segment stray.csv --target shop --ignore size --log", "holds labels, and --log is for numbers"),
        ("fit stray.csv --target shop --ignore size --within 5% --reliability .9", "--within is for numbers"),
        ("segment TABLE --target sales --exposure staff --ignore shop", "it needs a --family such as poisson"),
        ("segment TABLE --target sales --family poisson --ignore shop", "must be zero or more"),
        ("predict TABLE TABLE", "not a saved model"),
        ("predict MODEL header.csv", "did you mean 'sizes'?"),
        ("show MODEL --dialect duckdb", "goes with --sql"),
        ("predict MODEL stray.csv", "column 'size', row 3: 'big'"),
        ("predict MODEL TABLE --out MODEL", "overwrite"),
        ("predict MODEL TABLE --out out.xlsx", "must end in one of"),
        ("predict MODEL TABLE --level 1", "(0, 0.99]"),
        ("explain MODEL TABLE --row 241", "has 240 rows"),
        ("explain MODEL TABLE --plot out.png", "--row"),
    ],
)
def test_an_error_is_one_line_and_leaves_nothing(cli, fitted, tmp_path, monkeypatch, command, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "header.csv").write_text("sizes,staff,shop,sales\n")
    (tmp_path / "stray.csv").write_text("size,staff,shop,sales\n1,1,a,1\n2,1,b,1\nbig,1,a,1\n3,1,b,1\n4,1,a,1\n")
    # Windows makes a symbolic link only for an administrator.
    (os.link if os.name == "nt" else os.symlink)(fitted.table, tmp_path / "link")
    run = cli(*({"TABLE": fitted.table, "MODEL": fitted.model}.get(word, word) for word in command.split()))
    assert (run.status > 0, run.out, run.err.count("\n")) == (True, "", 1)
    assert run.err.startswith("torch-clr: error: ")
    assert message in run.err
    assert len(list(tmp_path.iterdir())) == 3


def test_a_closed_pipe_is_quiet(fitted, monkeypatch, capsys):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", pipe)
        assert main(["predict", str(fitted.model), str(fitted.table)]) == 141
    assert capsys.readouterr().err == ""


def test_ctrl_c_is_quiet_and_keeps_the_old_file(cli, fitted, tmp_path, monkeypatch, small_chunks):
    def interrupt_later(self, frame, exposure, read=Model.read):
        if frame.index[0] > 1:
            raise KeyboardInterrupt
        return read(self, frame, exposure)

    monkeypatch.setattr(Model, "read", interrupt_later)
    (tmp_path / "out.csv").write_text(old := "prediction,covered,unusual\n")
    run = cli("predict", fitted.model, fitted.table, "--out", tmp_path / "out.csv")
    assert (run.status, run.err) == (130, "")
    assert [path.read_text() for path in tmp_path.iterdir()] == [old]


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_sigterm_leaves_no_partial_file(cli, fitted, tmp_path, monkeypatch, small_chunks):
    def terminate_later(self, frame, exposure, read=Model.read):
        if frame.index[0] > 1:
            signal.raise_signal(signal.SIGTERM)
        return read(self, frame, exposure)

    monkeypatch.setattr(Model, "read", terminate_later)
    assert cli("predict", fitted.model, fitted.table, "--out", tmp_path / "out.csv").status == 143
    assert not list(tmp_path.iterdir())
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize("has_name", [False, True])
def test_a_failed_write_names_the_users_path(tmp_path, has_name):
    with (
        pytest.raises(OSError, match=r"space left.*out\.csv'$"),
        replacing(tmp_path / "out.csv", REPORT_FILE) as temporary,
    ):
        raise OSError(errno.ENOSPC, "full", *[str(temporary)] * has_name)


def test_an_errors_arguments_become_flags_and_the_users_text_does_not():
    error = ArgumentError("{regress_on} and {n_segments} can't take {name!r}", name="my {k} regress_on")
    assert text_of(pickle.loads(pickle.dumps(error))) == "--regress-on and --segments can't take 'my {k} regress_on'"


def test_output_is_utf8_in_any_locale(fitted, tmp_path, monkeypatch):
    (tmp_path / "new.csv").write_text("size,staff,shop,town\n1,1,01,東京\n", encoding="utf-8")
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert main(["predict", str(fitted.model), str(tmp_path / "new.csv")]) == 0
    assert "東京" in sys.stdout.buffer.getvalue().decode()


def test_the_manual_names_every_flag_and_no_other(cli):
    manual = Path(__file__).parents[2].joinpath("docs", "reference", "command-line.md").read_text(encoding="utf-8")
    commands = ("demo", "fit", "segment", "slice", "effect", "predict", "evaluate", "show", "explain")
    helps = "".join(cli(command, "--help").out for command in commands)
    flags = re.compile(r"(?m)(?<=[ `])--[a-z]+(?:-[a-z]+)*(?=[ `,\n])")
    assert set(flags.findall(manual)) == set(flags.findall(helps))
