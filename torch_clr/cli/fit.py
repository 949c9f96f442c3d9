"""`torch-clr fit`."""

import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from torch_clr.cli.opening import opened, reading_of
from torch_clr.cli.outputs import check_outputs, print_json
from torch_clr.cli.training_rows import TrainingRows


def run(arguments: Namespace) -> None:
    check_outputs({"--out": arguments.out, "--report": arguments.report}, [arguments.table])
    with opened(arguments) as table:
        rows = TrainingRows(table, arguments)
        # Loading torch takes seconds, and most mistakes have been reported by now.
        from torch_clr.tabular.estimators.conditional import ConditionalRegressor

        within, is_percentage = arguments.within or (None, False)
        estimator = ConditionalRegressor(
            arguments.mu,
            condition_on=rows.chosen["condition_on"] or None,
            regress_on=rows.chosen["regress_on"] or None,
            k=arguments.k,
            max_terms=arguments.max_terms,
            n_segments=arguments.segments,
            folds=None if arguments.quick else arguments.folds,
            curve=bool(arguments.report)
            and not (arguments.quick or arguments.where or within or arguments.objective == "gain"),
            confirm=arguments.confirm,
            resamples=arguments.resamples,
            scale="log" if arguments.log or is_percentage else "linear",
            objective=arguments.objective,
            max_predictors=arguments.max_predictors,
            within=within,
            reliability=arguments.reliability,
            confidence=arguments.confidence,
            condition=arguments.where,
            solver=arguments.solver,
            progress=sys.stderr.isatty(),
            random_state=arguments.seed,
        ).fit_chunks(
            rows,
            rows.target,
            sample_weight=rows.weight,
            sample_rows=arguments.sample_rows,
            groups=rows.group,
            time=rows.time,
        )
        estimator.model_ = replace(estimator.model_, reading=reading_of(table))
    # The files come first, so that a closed pipe does not lose the fit.
    if arguments.out:
        estimator.save(arguments.out)
    if arguments.report:
        from torch_clr.tabular.present.report import write_report

        source = None if arguments.table == "-" else Path(arguments.table).name
        write_report(estimator, arguments.report, rows.sample, rows.sample[rows.target], source=source)
    if arguments.json:
        print_json(estimator.to_dict())
    else:
        print(estimator.summary())
