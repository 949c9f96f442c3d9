"""`torch-clr predict`."""

from argparse import Namespace

import numpy as np
import pandas as pd

from torch_clr.cli.messages import notice
from torch_clr.cli.opening import model_chunks, opened
from torch_clr.cli.outputs import check_outputs, check_table_output, fresh_names, write_table
from torch_clr.tabular.estimators.conditional import ConditionalRegressor


def run(arguments: Namespace) -> None:
    check_table_output(arguments.out, arguments.json)
    check_outputs({"--out": arguments.out}, [arguments.model, arguments.table])
    estimator = ConditionalRegressor.load(arguments.model)
    if estimator.figures_ is None:
        notice("the intervals are empty, as the model has no held-out figures: fit without --quick")
    with opened(arguments, estimator.model_) as table:
        labels = ["prediction", "prediction_low", "prediction_high", "covered"]
        names = fresh_names(labels + ["segment"] * (len(estimator.rules_) > 1), table.names)
        names += fresh_names(["unusual"], table.names)
        chunks = (
            pd.concat([cells, _predictions(estimator, frame, arguments.level, names)], axis=1)
            for cells, frame in model_chunks(table, estimator.model_)
        )
        write_table(chunks, arguments.out, arguments.json, table.sep, table.point)


def _predictions(estimator: ConditionalRegressor, frame: pd.DataFrame, level: float, names: list[str]) -> pd.DataFrame:
    segment = pd.Series(estimator.segment_of(frame) + 1, frame.index, "Int64")
    has_intervals = estimator.figures_ is not None
    interval = estimator.predict_interval(frame, level) if has_intervals else np.full((len(frame), 2), np.nan)
    columns = [estimator.predict(frame), *interval.T, (segment > 0).astype(bool)]
    columns += [segment.where(segment > 0)] * (len(estimator.rules_) > 1) + [estimator.unusual(frame)]
    return pd.DataFrame(dict(zip(names, columns, strict=True)), index=frame.index)
