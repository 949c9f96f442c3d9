"""`torch-clr show`."""

from argparse import Namespace
from dataclasses import asdict

from torch_clr.cli.outputs import fresh_names, print_json
from torch_clr.tabular.estimators.conditional import ConditionalRegressor
from torch_clr.tabular.model.sql import quoted


def run(arguments: Namespace) -> None:
    if arguments.dialect and not arguments.sql:
        raise ValueError("--dialect goes with --sql")
    estimator, dialect = ConditionalRegressor.load(arguments.model), arguments.dialect or "sqlite"
    if arguments.json:
        print_json(asdict(estimator.to_sql(dialect)) if arguments.sql else estimator.to_dict())
    else:
        print(_query(estimator, arguments.source, dialect) if arguments.sql else estimator.summary())


def _query(estimator: ConditionalRegressor, table: str, dialect: str) -> str:
    sql, model = estimator.to_sql(dialect), estimator.model_
    prediction, covered = fresh_names(["prediction", "covered"], [*model.names, model.target])
    source = ".".join(quoted(part, dialect) for part in table.split("."))
    return f"SELECT *,\n{sql.prediction} AS {prediction},\n{sql.condition} AS {covered}\nFROM {source};"
