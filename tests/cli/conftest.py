import io
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from torch_clr.cli import main


@dataclass
class Run:
    status: int
    out: str
    err: str

    def frame(self, **options):
        assert self.status == 0, self.err
        # pandas' own parser may miss a float by one bit.
        return pd.read_csv(io.StringIO(self.out), **(options or {"converters": {"prediction": float}}))


def _run(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
    return Run(status, out.getvalue(), err.getvalue())


@pytest.fixture(scope="session")
def cli():
    return _run


@pytest.fixture(scope="session")
def shops():
    """In shop 01, sales = 5 + 2 size - staff. Elsewhere they are far noisier."""
    random = np.random.default_rng(0)
    size, staff = random.uniform(-10, 10, 240).round(1), random.integers(1, 9, 240)
    shop = random.choice(["01", "02", "03"], 240, p=[0.4, 0.3, 0.3])
    sales = np.where(shop == "01", 5 + 2 * size - staff + random.normal(0, 0.1, 240), random.normal(-size, 8))
    return pd.DataFrame({"size": size, "staff": staff, "shop": shop, "sales": sales.round(2)})


@dataclass
class Fitted:
    table: Path
    model: Path
    report: Path
    run: Run


@pytest.fixture(scope="session")
def fitted(shops, tmp_path_factory):
    table, model, report = (tmp_path_factory.mktemp("fitted") / name for name in ("shops.csv", "m.json", "r.html"))
    shops.to_csv(table, index=False)
    flags = ["--target", "sales", "--mu", 0.3, "--k", 1, "--max-terms", 1, "--folds", 2]
    run = _run("fit", table, *flags, "--out", model, "--report", report)
    assert run.status == 0, run.err
    return Fitted(table, model, report, run)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("torch_clr.cli.reading.formats.CHUNK_CELLS", 700)
