"""`torch-clr show`."""

from argparse import Namespace
from dataclasses import asdict

from torch_clr.cli.outputs import fresh_names, print_json
from torch_clr.tabular.estimator import ConditionalRegressor


def run(arguments: Namespace) -> None:
    estimator = ConditionalRegressor.load(arguments.model)
    if arguments.json:
        print_json(asdict(estimator.to_sql()) if arguments.sql else estimator.to_dict())
    else:
        print(_query(estimator, arguments.source) if arguments.sql else estimator.summary())


def _query(estimator: ConditionalRegressor, table: str) -> str:
    sql, model = estimator.to_sql(), estimator.model_
    prediction, covered = fresh_names(["prediction", "covered"], [*model.names, model.target])
    quoted = ".".join('"' + part.replace('"', '""') + '"' for part in table.split("."))
    return f"SELECT *,\n{sql.prediction} AS {prediction},\n{sql.condition} AS {covered}\nFROM {quoted};"
