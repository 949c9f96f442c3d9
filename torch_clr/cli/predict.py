"""`torch-clr predict`. It reads the model without its estimator, which would load scikit-learn."""

import re
from argparse import Namespace
from typing import Any

import numpy as np
import pandas as pd

from torch_clr.cli.messages import notice
from torch_clr.cli.opening import exposure_column, model_chunks, opened
from torch_clr.cli.outputs import check_outputs, check_table_output, fresh_names, table_kind, write_table
from torch_clr.tabular.model import saved
from torch_clr.tabular.model.fitted import Model


def _has_predictions(names: list[str]) -> bool:
    """Return whether a table's last columns are those that `predict` adds.

    A table to which the user has added a column fails this test, and so is not overwritten.
    """
    plain = [re.sub(r"_\d+$", "", name) for name in names]
    return plain[-1:] == ["unusual"] and {"prediction", "covered"} <= set(plain)


PREDICTIONS_FILE = table_kind("a table that torch-clr predict wrote", _has_predictions)


def run(arguments: Namespace) -> None:
    """Write the table with a saved model's predictions as new columns, chunk by chunk."""
    check_table_output(arguments.out, arguments.json)
    check_outputs({"--out": (arguments.out, PREDICTIONS_FILE)}, [arguments.model, arguments.table])
    parameters, model = saved.load(arguments.model)
    if model.figures is None and not model.family.has_events:
        notice("the intervals are empty, as the model has no held-out figures: fit without --quick")
    exposure = exposure_column(arguments, model)
    with opened(arguments, model) as table:

        def with_predictions(cells: pd.DataFrame, frame: pd.DataFrame) -> pd.DataFrame:
            columns = _predictions(model, frame, exposure, arguments.level, parameters.predicts_outside)
            names = fresh_names(list(columns)[:-1], table.names) + fresh_names(list(columns)[-1:], table.names)
            return pd.concat(
                [cells, pd.DataFrame(dict(zip(names, columns.values(), strict=True)), frame.index)], axis=1
            )

        chunks = model_chunks(table, model, {exposure: "number"} if exposure else None)
        predicted = (with_predictions(*each) for each in chunks)
        write_table(predicted, arguments.out, PREDICTIONS_FILE, arguments.json, table.sep, table.point)


def _predictions(
    model: Model, frame: pd.DataFrame, exposure: str | None, level: float, predicts_outside: bool
) -> dict[str, Any]:
    """Return the columns that `predict` adds to one chunk, under their names."""
    rows = model.read(frame, exposure and frame[exposure])
    covered = rows.rule >= 0
    columns: dict[str, Any] = {"prediction": np.where(covered | predicts_outside, model.in_units(rows.value), np.nan)}
    if model.classes is not None:
        columns["label"] = np.array(model.classes, object)[(rows.value > 0).astype(int)]
    if not model.family.has_events:
        bounds = np.full((len(frame), 2), np.nan) if model.figures is None else model.bounds(rows, level)
        columns |= {"prediction_low": bounds[:, 0], "prediction_high": bounds[:, 1]}
    columns["covered"] = covered
    if len(model.rules) > 1 or model.covers_all:
        columns["segment"] = pd.Series(rows.rule + 1, frame.index, "Int64").where(covered)
    return columns | {"unusual": model.oddness(rows) > 1}
