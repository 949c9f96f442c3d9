"""Peak memory and time of `torch-clr fit` and `torch-clr predict`, as a CSV or Parquet file grows."""

import io
import json
import tempfile
from collections.abc import Iterator
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

import torch_clr as clr
from experiments import config, measure
from torch_clr.cli import main as torch_clr

_BLOCK_ROWS = 1_000_000


@dataclass(frozen=True)
class Config:
    rows: list[int]
    formats: list[str]
    mu: float


def write_rentals(path: Path, rows: int) -> None:
    blocks = (
        pa.Table.from_pandas(clr.datasets.rentals(min(_BLOCK_ROWS, rows - start), seed=start))
        for start in range(0, rows, _BLOCK_ROWS)
    )
    first = next(blocks)
    writer = pyarrow.parquet.ParquetWriter if path.suffix == ".parquet" else pyarrow.csv.CSVWriter
    with writer(path, first.schema) as file:
        file.write_table(first)
        for block in blocks:
            file.write_table(block)


def command(*arguments: object) -> str:
    with redirect_stdout(io.StringIO()) as output:
        if torch_clr([str(argument) for argument in arguments]):
            raise RuntimeError(f"torch-clr {arguments[0]} failed")
    return output.getvalue()


def load_whole(path: Path) -> None:
    """The peer: only hold the table in memory, beside the same libraries."""
    clr.ConditionalRegressor()
    (pd.read_parquet if path.suffix == ".parquet" else pd.read_csv)(path)


def trials(settings: Config, suffix: str, folder: Path) -> Iterator[list[object]]:
    table, model, predictions = folder / f"table.{suffix}", folder / "model.json", folder / f"predictions.{suffix}"
    fit = ["fit", table, "--target", "rent", "--mu", settings.mu, "--quick", "--json", "--out", model]
    first = None
    for rows in settings.rows:
        write_rentals(table, rows)
        printed, fit_seconds, fit_peak = measure.in_fresh_process(command, *fit)
        _, seconds, peak = measure.in_fresh_process(command, "predict", model, table, "--out", predictions)
        _, whole_seconds, whole_peak = measure.in_fresh_process(load_whole, table)
        first = first or (fit_peak, peak)
        condition = json.loads(printed)["rules"][0]["condition"]
        fit_figures, predict_figures = [fit_peak, fit_peak / first[0], fit_seconds], [peak, peak / first[1], seconds]
        yield [suffix, f"{rows:,}", *fit_figures, *predict_figures, whole_peak, whole_seconds, f"`{condition}`"]


def main() -> None:
    settings, _ = config.from_command_line(Config, __doc__)
    figures = [f"{name} {unit}" for name in ("fit", "predict") for unit in ("GB", "growth", "s")]
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for suffix in settings.formats for row in trials(settings, suffix, Path(folder))]
    measure.print_table(["format", "rows", *figures, "pandas GB", "pandas s", "condition"], rows)


if __name__ == "__main__":
    main()
