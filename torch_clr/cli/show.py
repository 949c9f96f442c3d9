"""`torch-clr show`. It reads the model without its estimator, which would load scikit-learn."""

from argparse import Namespace
from dataclasses import asdict

from torch_clr.cli.outputs import fresh_names, print_json
from torch_clr.tabular.model import saved
from torch_clr.tabular.present.summary import summary_dict, summary_text


def run(arguments: Namespace) -> None:
    """Print a saved model as a summary, as JSON or as SQL."""
    if arguments.dialect and not arguments.sql:
        raise ValueError("--dialect goes with --sql")
    parameters, model = saved.load(arguments.model)
    if not arguments.sql:
        if arguments.json:
            print_json(summary_dict(model, parameters))
        else:
            print(summary_text(model, parameters))
        return
    from torch_clr.tabular.sql.literals import quoted
    from torch_clr.tabular.sql.query import to_sql

    dialect = arguments.dialect or "sqlite"
    sql = to_sql(model, parameters.predicts_outside, dialect)
    if arguments.json:
        print_json(asdict(sql))
        return
    prediction, covered = fresh_names(["prediction", "covered"], [*model.names, model.target])
    source = ".".join(quoted(part, dialect) for part in arguments.source.split("."))
    print(f"SELECT *,\n{sql.prediction} AS {prediction},\n{sql.condition} AS {covered}\nFROM {source};")
