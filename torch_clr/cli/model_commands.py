"""The subcommands that use a saved model: `show`, `predict`, `evaluate` and `explain`.

The first two read the model without its estimator, which would load scikit-learn.
"""

import re
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import starmap
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from torch_clr.cli.messages import notice
from torch_clr.cli.opening import exposure_column, find_column, model_chunks, opened
from torch_clr.cli.outputs import check_json_output, check_outputs, fresh_names, print_json, table_kind, write_table
from torch_clr.cli.reading.table import Table
from torch_clr.cli.roles import complete_rows, sampled
from torch_clr.rules.named import value_text
from torch_clr.support.files import PLOT_FILE, REPORT_FILE, FileKind, replacing
from torch_clr.tabular.coding.spelling import TextKind
from torch_clr.tabular.effects import effects_frame
from torch_clr.tabular.model import saved
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.present.formatting import cell_text, number_text
from torch_clr.tabular.present.summary import summary_dict, summary_text
from torch_clr.tabular.present.wording import target_text

if TYPE_CHECKING:
    from torch_clr.explain import Explanation
    from torch_clr.tabular.estimators.rule_estimator import RuleEstimator


def _has_effects(names: list[str]) -> bool:
    return [name for name in names if name not in ("class", "factor")] == ["segment", "column", "value", "effect"]


_EFFECTS_FILE = table_kind("a table that torch-clr show --effects wrote", _has_effects)


def show(arguments: Namespace) -> None:
    """Print a saved model as a summary, as JSON or as SQL, or write its effects."""
    if arguments.dialect and not arguments.sql:
        raise ValueError("--dialect goes with --sql")
    if arguments.effects and (arguments.sql or arguments.json):
        raise ValueError("--effects writes the format that the file's name says, so it takes neither --sql nor --json")
    check_outputs(arguments, effects=_EFFECTS_FILE)
    parameters, model = saved.load(arguments.model)
    if arguments.effects:
        effects = effects_frame(model, parameters.predicts_outside)
        values = [value_text(each) if isinstance(each, float) else str(each) for each in effects["value"]]
        write_table(iter([effects.assign(value=values)]), arguments.effects, _EFFECTS_FILE)
    elif arguments.sql:
        _print_sql(model, parameters.predicts_outside, arguments)
    elif arguments.json:
        print_json(summary_dict(model, parameters))
    else:
        print(summary_text(model, parameters))


def _print_sql(model: Model, predicts_outside: bool, arguments: Namespace) -> None:
    from torch_clr.tabular.sql import quoted, to_sql

    dialect = arguments.dialect or "sqlite"
    sql = to_sql(model, predicts_outside, dialect)
    if arguments.json:
        print_json({key: value for key, value in asdict(sql).items() if value})
        return
    probabilities = zip(model.classes or (), sql.probabilities, strict=False)
    columns = {"prediction": sql.prediction, "covered": sql.condition}
    columns |= {f"probability_{label}": each for label, each in probabilities}
    names = fresh_names(list(columns), [*model.names, model.target])
    # Only a name that has a class's label in it needs quotes.
    names[2:] = [quoted(name, dialect) for name in names[2:]]
    source = ".".join(quoted(part, dialect) for part in arguments.source.split("."))
    print("SELECT *", *map("{} AS {}".format, columns.values(), names), sep=",\n", end=f"\nFROM {source};\n")


def _has_predictions(names: list[str]) -> bool:
    """Return whether a table's last columns are those that `predict` adds.

    A table to which the user has added a column fails this test, and so is not overwritten.
    """
    plain = [re.sub(r"_\d+$", "", name) for name in names]
    return plain[-1:] == ["unusual"] and {"prediction", "covered"} <= set(plain)


PREDICTIONS_FILE = table_kind("a table that torch-clr predict wrote", _has_predictions)


def predict(arguments: Namespace) -> None:
    """Write the table with a saved model's predictions as new columns, chunk by chunk."""
    check_json_output(arguments)
    check_outputs(arguments, out=PREDICTIONS_FILE)
    parameters, model = saved.load(arguments.model)
    if model.figures is None and not model.family.predicts_probabilities:
        notice("the intervals are empty, as the model has no held-out figures: fit without --quick")
    exposure = exposure_column(arguments, model)
    with opened(arguments, model) as table:

        def with_predictions(cells: pd.DataFrame, frame: pd.DataFrame) -> pd.DataFrame:
            columns = _predictions(model, frame, exposure, arguments.level, parameters.predicts_outside)
            names = fresh_names(list(columns)[:-1], table.names) + fresh_names(list(columns)[-1:], table.names)
            return pd.concat([cells, pd.DataFrame(columns, frame.index).set_axis(names, axis=1)], axis=1)

        chunks = model_chunks(table, model, {exposure: "number"} if exposure else None)
        _write_like(table, starmap(with_predictions, chunks), PREDICTIONS_FILE, arguments)


def _write_like(table: Table, chunks: Iterator[pd.DataFrame], kind: FileKind, arguments: Namespace) -> None:
    """Write the chunks as the `arguments` ask. Text gets the separator and the decimal mark of the `table`."""
    sep = table.options.sep or (table.cells.sep or ",").replace(" ", ",")
    write_table(chunks, arguments.out, kind, arguments.json, sep, table.point)


def _predictions(
    model: Model, frame: pd.DataFrame, exposure: str | None, level: float, predicts_outside: bool
) -> dict[str, Any]:
    """Return the columns that `predict` adds to the chunk `frame`, under their names.

    `exposure` is the name of the exposure's column, and `level` is that of the prediction intervals. Unless
    `predicts_outside`, a row that no rule covers gets NaN as its numeric prediction.
    """
    rows = model.read(frame, exposure and frame[exposure])
    covered = rows.rule >= 0
    columns: dict[str, Any] = {}
    if not model.family.has_classes:
        columns["prediction"] = np.where(covered | predicts_outside, model.in_units(rows.value), np.nan)
    if model.classes is not None:
        labels = np.array(model.classes, object)[model.likeliest(rows.value)]
        columns = {"prediction": labels} | columns | {"label": labels}
        probabilities = zip(model.classes, model.probabilities(rows.value).T, strict=True)
        columns |= {f"probability_{label}": each for label, each in probabilities}
    if not model.family.predicts_probabilities:
        bounds = np.full((len(frame), 2), np.nan) if model.figures is None else model.bounds(rows, level)
        columns |= {"prediction_low": bounds[:, 0], "prediction_high": bounds[:, 1]}
    columns["covered"] = covered
    if len(model.rules) > 1 or model.covers_all:
        columns["segment"] = pd.Series(rows.rule + 1, frame.index, "Int64").where(covered)
    return columns | {"unusual": model.oddness(rows) > 1}


def evaluate(arguments: Namespace) -> None:
    """Measure a saved model on the rows that have a target, print the figures, and write any report."""
    check_outputs(arguments, report=REPORT_FILE)
    estimator = _load_estimator(arguments.model)
    model, (within, is_percentage) = estimator.model_, arguments.within or (None, False)
    if is_percentage and not model.family.has_relative_errors:
        raise ValueError(f"--within is an amount of {model.target} here: a percentage needs a model fitted with --log")
    if arguments.relabel and model.classes is None:
        raise ValueError(f"--relabel is for a target of labels, and {model.target} is a number")
    arguments.target, arguments.exposure = arguments.target or model.target, exposure_column(arguments, model)
    with opened(arguments, model) as table:
        rows = _labelled_rows(table, model, arguments)
        roles = {"sample_weight": arguments.weight, "groups": arguments.group, "time": arguments.time}
        given = {role: rows[name] for role, name in (roles | {"exposure": arguments.exposure}).items() if name}
        frame = rows[list(model.names)]
        evaluation = estimator.evaluate(frame, rows[arguments.target], level=arguments.level, within=within, **given)
    if arguments.report:
        from torch_clr.tabular.present.report import write_report

        source = None if arguments.table == "-" else Path(arguments.table).name
        write_report(estimator, arguments.report, frame, source=source, evaluation=evaluation)
    if arguments.json:
        print_json(evaluation.to_dict())
    else:
        print(evaluation.summary())


def _load_estimator(path: str) -> "RuleEstimator":
    from torch_clr.tabular.estimators.conditional import ConditionalRegressor

    return ConditionalRegressor.load(path)


def _labelled_rows(table: Table, model: Model, arguments: Namespace) -> pd.DataFrame:
    """Return the rows of `table` that have a target, or a random sample of them if there are more than --sample-rows.

    The frame has the model's columns, the target, and any columns of weights, groups, times and exposures.
    """
    # A classifier that was fitted in Python may have Boolean or numeric labels.
    target, types = arguments.target, set(map(type, model.classes or ()))
    kinds: dict[str, TextKind | None] = {"group": "text", "time": None, "weight": "number", "exposure": "number"}
    kinds["target"] = "text" if arguments.relabel or str in types else "boolean" if types == {bool} else "number"
    extra = {}
    for role, kind in kinds.items():
        if (name := getattr(arguments, role)) is not None:
            spelled = find_column(name, table, f"the {role}")
            extra[name] = kind or table.infer_kinds([spelled])[spelled]
    frames = (frame for _, frame in model_chunks(table, model, extra, every=True))
    if labels := dict(arguments.relabel):
        frames = (frame.astype({target: object}).replace({target: labels}) for frame in frames)
    return sampled(complete_rows(frames, {target: model.classes or ()}), arguments.sample_rows)


# Each cell becomes a row of the output, and the exact values take memory for each term besides.
_CELLS_AT_ONCE = 100_000
_PARTS = ["shapley", "through_condition", "through_coefficients"]
_COLUMNS = ["row", "column", *_PARTS, "base_value", "prediction"]
_VALUES_FILE = table_kind("a table that torch-clr explain wrote", [_COLUMNS, [*_COLUMNS, "class"]].__contains__)


def explain(arguments: Namespace) -> None:
    """Write the Shapley values of every row, or print and plot those of the row that --row names."""
    check_json_output(arguments)
    check_outputs(arguments, out=_VALUES_FILE, plot=PLOT_FILE)
    if arguments.plot and arguments.row is None:
        raise ValueError("--plot draws one row: choose it with --row, such as --row 1")
    estimator = _load_estimator(arguments.model)
    label = arguments.label and _class_named(arguments.label, estimator.model_.classes or ())
    with opened(arguments, estimator.model_) as table:
        frames: Iterator[pd.DataFrame] = (frame for _, frame in model_chunks(table, estimator.model_))
        if arguments.row is not None:
            row = _find_row(frames, arguments.row)
            if arguments.plot:
                _save_waterfall(estimator.explain(row, label=label)[0], row, arguments.plot)
            if not (arguments.out or arguments.json):
                print(_as_text(estimator, row, label))
                return
            frames = iter([row])
        chunks = (_long_form(estimator, piece, label) for frame in frames for piece in _pieces(frame))
        _write_like(table, chunks, _VALUES_FILE, arguments)


def _class_named(text: str, classes: Sequence[Any]) -> Any:
    """Return the class that is written as `text`, or the only one that is in another letter case, or else the text."""
    found = [each for each in classes if str(each).casefold() == text.casefold()]
    found = [each for each in found if str(each) == text] or found
    return found[0] if len(found) == 1 else text


def _find_row(frames: Iterable[pd.DataFrame], number: int) -> pd.DataFrame:
    """Return the row with this `number`, counted from 1 across the `frames`, as a frame of one row."""
    rows = 0
    for frame in frames:
        rows += len(frame)
        if number in frame.index:
            return frame.loc[[number]]
    raise ValueError(f"--row {number} is left out or past the end: the table has {rows:,} rows")


def _pieces(frame: pd.DataFrame) -> Iterator[pd.DataFrame]:
    step = max(_CELLS_AT_ONCE // frame.shape[1], 1)
    return (frame.iloc[start : start + step] for start in range(0, max(len(frame), 1), step))


def _long_form(estimator: "RuleEstimator", frame: pd.DataFrame, label: Any) -> pd.DataFrame:
    """Return the Shapley values of `frame` as a table with one line for each row and each column that the model reads.

    With several classes, `label` is the class to explain, and None means each row's most probable class.
    """
    model = estimator.model_
    explanation, needed = estimator.explain(frame, label=label), model.needed
    places = [explanation.names.index(name) for name in needed]
    parts = explanation.values, explanation.through_condition, explanation.through_coefficients
    columns = [
        np.repeat(frame.index.to_numpy(), len(needed)),
        pd.array(needed * len(frame), "string"),
        *(part[:, places].ravel() for part in parts),
        *(np.repeat(each, len(needed)) for each in (explanation.base_value, explanation.prediction)),
    ]
    table = pd.DataFrame(dict(zip(_COLUMNS, columns, strict=True)))
    if model.scores:
        likeliest = np.array(model.classes, object)[model.likeliest(model.read(frame).value)]
        table["class"] = np.repeat(likeliest, len(needed)) if label is None else label
    return table


def _as_text(estimator: "RuleEstimator", row: pd.DataFrame, label: Any) -> str:
    """Return one row's prediction and Shapley values as a sentence and an aligned table."""
    model, values = estimator.model_, _long_form(estimator, row, label).sort_values("shapley", key=abs, ascending=False)
    explanation, segment = estimator.explain(row, label=label)[0], estimator.segment_of(row)[0]
    target = model.family.link_text.format(*values["class"][:1], "") if model.scores else target_text(model)
    own = f"{'segment' if model.covers_all else 'rule'} {segment + 1}"
    source = "the equation for the other rows" if segment < 0 else "the rule" if len(estimator.rules_) == 1 else own
    table = [["column", "cell", *_PARTS]]
    for name, *parts in values[["column", *_PARTS]].to_numpy():
        table.append([name, cell_text(row[name].iloc[0]), *(number_text(part, signed=True) for part in parts)])
    widths = [max(map(len, cells)) for cells in zip(*table, strict=True)]
    lines = ["  ".join(map("{:{}{}}".format, line, "<<>>>", widths)) for line in table]
    prediction, base = number_text(explanation.prediction), number_text(explanation.base_value)
    heading = f"Row {row.index[0]}: {source} predicts {target} = {prediction}, against {base} for the typical row."
    return "\n".join([heading, "", *lines])


def _save_waterfall(explanation: "Explanation", row: pd.DataFrame, name: str) -> None:
    from matplotlib.figure import Figure

    from torch_clr.tabular.present.plots import plot_waterfall

    figure = Figure((7, 4.5), layout="constrained")
    plot_waterfall(explanation, row.iloc[0], ax=figure.subplots())
    with replacing(name, PLOT_FILE) as path:
        figure.savefig(path, dpi=150)
