"""`torch-clr explain`, which splits a saved model's predictions into Shapley values."""

from argparse import Namespace
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd

from torch_clr.cli.opening import model_chunks, opened
from torch_clr.cli.outputs import check_outputs, check_suffix, check_table_output, table_kind, write_table
from torch_clr.support.files import PLOT_FILE, replacing
from torch_clr.tabular.coding.labels import cell_text, number_text
from torch_clr.tabular.estimators.conditional import ConditionalRegressor
from torch_clr.tabular.present.wording import target_text

# Each cell becomes a row of the output, and the exact values take memory for each term besides.
_CELLS_AT_ONCE = 100_000
_PARTS = ["shapley", "through_condition", "through_coefficients"]
_COLUMNS = ["row", "column", *_PARTS, "base_value", "prediction"]
_VALUES_FILE = table_kind("a table that torch-clr explain wrote", lambda names: names == _COLUMNS)


def run(arguments: Namespace) -> None:
    """Write the Shapley values of every row, or print and plot those of the row that --row names."""
    check_table_output(arguments.out, arguments.json)
    check_suffix("--plot", arguments.plot, (".png", ".svg", ".pdf"))
    outputs = {"--out": (arguments.out, _VALUES_FILE), "--plot": (arguments.plot, PLOT_FILE)}
    check_outputs(outputs, [arguments.model, arguments.table])
    if arguments.plot and arguments.row is None:
        raise ValueError("--plot draws one row: choose it with --row, such as --row 1")
    estimator = ConditionalRegressor.load(arguments.model)
    with opened(arguments, estimator.model_) as table:
        frames: Iterator[pd.DataFrame] = (frame for _, frame in model_chunks(table, estimator.model_))
        if arguments.row is not None:
            row = _find_row(frames, arguments.row)
            if arguments.plot:
                _save_waterfall(estimator, row, arguments.plot)
            if not (arguments.out or arguments.json):
                print(_as_text(estimator, row))
                return
            frames = iter([row])
        chunks = (_long_form(estimator, piece) for frame in frames for piece in _pieces(frame))
        write_table(chunks, arguments.out, _VALUES_FILE, arguments.json, table.sep, table.point)


def _find_row(frames: Iterable[pd.DataFrame], number: int) -> pd.DataFrame:
    rows = 0
    for frame in frames:
        rows += len(frame)
        if number <= rows:
            return frame.loc[[number]]
    raise ValueError(f"--row {number} is past the end: the table has {rows:,} rows")


def _pieces(frame: pd.DataFrame) -> Iterator[pd.DataFrame]:
    step = max(_CELLS_AT_ONCE // frame.shape[1], 1)
    return (frame.iloc[start : start + step] for start in range(0, max(len(frame), 1), step))


def _long_form(estimator: ConditionalRegressor, frame: pd.DataFrame) -> pd.DataFrame:
    """Return the Shapley values with one line for each row and each column that the model reads."""
    explanation, needed = estimator.explain(frame), estimator.model_.needed
    places = [explanation.names.index(name) for name in needed]
    parts = explanation.values, explanation.through_condition, explanation.through_coefficients
    columns = [
        np.repeat(frame.index.to_numpy(), len(needed)),
        pd.array(needed * len(frame), "string"),
        *(part[:, places].ravel() for part in parts),
        *(np.repeat(each, len(needed)) for each in (explanation.base_value, explanation.prediction)),
    ]
    return pd.DataFrame(dict(zip(_COLUMNS, columns, strict=True)))


def _as_text(estimator: ConditionalRegressor, row: pd.DataFrame) -> str:
    """Return one row's prediction and Shapley values as a sentence and an aligned table."""
    explanation, segment = estimator.explain(row)[0], estimator.segment_of(row)[0]
    own = f"{'segment' if estimator.model_.covers_all else 'rule'} {segment + 1}"
    source = "the equation for the other rows" if segment < 0 else "the rule" if len(estimator.rules_) == 1 else own
    table = [["column", "cell", *_PARTS]]
    for _, name, *parts, _, _ in _long_form(estimator, row).sort_values("shapley", key=abs, ascending=False).to_numpy():
        table.append([name, cell_text(row[name].iloc[0]), *(number_text(part, signed=True) for part in parts)])
    widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
    lines = ["  ".join(map("{:{}{}}".format, line, "<<>>>", widths)) for line in table]
    heading = (
        f"Row {row.index[0]}: {source} predicts {target_text(estimator.model_)} = "
        f"{number_text(explanation.prediction)}, against {number_text(explanation.base_value)} for the typical row."
    )
    return "\n".join([heading, "", *lines])


def _save_waterfall(estimator: ConditionalRegressor, row: pd.DataFrame, name: str) -> None:
    from matplotlib.figure import Figure

    from torch_clr.tabular.present.plots import plot_waterfall

    figure = Figure((7, 4.5), layout="constrained")
    plot_waterfall(estimator.explain(row)[0], row.iloc[0], ax=figure.subplots())
    with replacing(name, PLOT_FILE) as path:
        figure.savefig(path, dpi=150)
