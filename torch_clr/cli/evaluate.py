"""`torch-clr evaluate`, which measures a saved model on new rows."""

from argparse import Namespace
from pathlib import Path

import pandas as pd

from torch_clr.cli.messages import notice
from torch_clr.cli.opening import exposure_column, find_column, model_chunks, opened
from torch_clr.cli.outputs import check_outputs, print_json
from torch_clr.cli.reading.table import Table
from torch_clr.cli.training_rows import is_given, tell_of_missing_targets
from torch_clr.rows.reservoir import Reservoir
from torch_clr.support.files import REPORT_FILE
from torch_clr.tabular.coding.spelling import TextKind
from torch_clr.tabular.estimators.conditional import ConditionalRegressor
from torch_clr.tabular.model.fitted import Model


def run(arguments: Namespace) -> None:
    """Measure a saved model on the rows that have a target, print the figures, and write any report."""
    check_outputs({"--report": (arguments.report, REPORT_FILE)}, [arguments.model, arguments.table])
    estimator = ConditionalRegressor.load(arguments.model)
    model, (within, is_percentage) = estimator.model_, arguments.within or (None, False)
    if is_percentage and not model.family.has_relative_errors:
        raise ValueError(f"--within is an amount of {model.target} here: a percentage needs a model fitted with --log")
    target = arguments.actual or model.target
    arguments.exposure = exposure_column(arguments, model)
    with opened(arguments, model) as table:
        rows = _labelled_rows(table, model, target, arguments)
        roles = {"sample_weight": arguments.weight, "groups": arguments.group, "time": arguments.time}
        given = {role: rows[name] for role, name in (roles | {"exposure": arguments.exposure}).items() if name}
        frame = rows[list(model.names)]
        evaluation = estimator.evaluate(frame, rows[target], level=arguments.level, within=within, **given)
    if arguments.report:
        from torch_clr.tabular.present.report import write_report

        source = None if arguments.table == "-" else Path(arguments.table).name
        write_report(estimator, arguments.report, frame, source=source, evaluation=evaluation)
    if arguments.json:
        print_json(evaluation.to_dict())
    else:
        print(evaluation.summary())


def _kind_of_target(model: Model) -> TextKind:
    """Return how to read the target's column. A classifier fitted in Python may have Boolean or numeric labels."""
    types = set(map(type, model.classes or ()))
    return "text" if str in types else "boolean" if types == {bool} else "number"


def _labelled_rows(table: Table, model: Model, target: str, arguments: Namespace) -> pd.DataFrame:
    """Return the rows that have a target, or a random sample of them if there are more than --sample-rows."""
    extra: dict[str, TextKind] = {}
    roles: list[tuple[str, str | None, TextKind | None]] = [
        ("--group", arguments.group, "text"),
        ("--time", arguments.time, None),
        ("--weight", arguments.weight, "number"),
        ("--exposure", arguments.exposure, "number"),
        ("the target", target, _kind_of_target(model)),
    ]
    for role, name, kind in roles:
        if name is not None:
            spelled = find_column(name, table, role)
            extra[name] = kind or table.infer_kinds([spelled])[spelled]
    reservoir, read, kept = Reservoir(arguments.sample_rows, 0, pd.DataFrame.take, pd.concat), 0, 0
    for _, frame in model_chunks(table, model, extra, every=True):
        labelled = frame[is_given(frame[target], model.classes or ())]
        read, kept = read + len(frame), kept + len(labelled)
        reservoir.add(labelled)
    tell_of_missing_targets(target, read, kept)
    if kept > arguments.sample_rows:
        notice(f"measured on a sample of {arguments.sample_rows:,} of the {kept:,} rows: see --sample-rows")
    return reservoir.sample()
