"""`torch-clr fit` and `torch-clr segment`: from a file to a fitted estimator, and from that to the outputs."""

import sys
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch_clr.cli.messages import flag_of, notice
from torch_clr.cli.opening import opened, reading_of
from torch_clr.cli.outputs import check_outputs, print_json
from torch_clr.cli.training_rows import TrainingRows
from torch_clr.support.files import MODEL_FILE, REPORT_FILE, FileKind
from torch_clr.support.objectives import objective_of


def run(arguments: Namespace) -> None:
    """Fit one rule or segments, as the subcommand says, and write the model, the report and the summary."""
    (_fit_segments if arguments.command == "segment" else _fit_rule)(arguments)


def fit_outputs(arguments: Namespace) -> dict[str, tuple[str | None, FileKind]]:
    """Return the files that a fit is asked to write, as `check_outputs` takes them."""
    return {"--out": (arguments.out, MODEL_FILE), "--report": (arguments.report, REPORT_FILE)}


def _fit_rule(arguments: Namespace) -> None:
    within, is_percentage = arguments.within or (None, False)
    asks_for_error = not (arguments.where or within or objective_of(arguments.objective).compares_equations)
    settings = {
        "mu": arguments.mu,
        "k": arguments.k,
        "max_terms": arguments.max_terms,
        "n_segments": arguments.segments,
        "outside": arguments.outside,
        "curve": bool(arguments.report) and asks_for_error and not arguments.quick,
        "resamples": arguments.resamples,
        "objective": arguments.objective,
        "select": arguments.select,
        "condition": arguments.where,
        "solver": arguments.solver,
    }
    for_numbers: dict[str, object] = {"scale": "log"} if is_percentage else {}
    if within or arguments.reliability:
        for_numbers |= {"within": within, "reliability": arguments.reliability, "confidence": arguments.confidence}
    _fit_and_report(arguments, ("ConditionalRegressor", "ConditionalClassifier"), settings, for_numbers)


def _fit_segments(arguments: Namespace) -> None:
    settings = {"max_segments": arguments.max_segments, "select": not arguments.all_predictors}
    _fit_and_report(arguments, ("SegmentedRegressor", "SegmentedClassifier"), settings, {})


def _fit_and_report(
    arguments: Namespace, kinds: tuple[str, str], settings: dict[str, Any], for_numbers: dict[str, Any]
) -> None:
    """Read the table, fit an estimator, and write the outputs.

    `kinds` names a regressor and a classifier, and the target decides between them. Both take `settings`, and only the
    regressor takes the settings `for_numbers`.
    """
    check_outputs(fit_outputs(arguments), [arguments.table])
    for_numbers = for_numbers | ({"scale": "log"} if arguments.log else {})
    with opened(arguments) as table:
        rows = TrainingRows(table, arguments)
        if rows.labels and for_numbers:
            raise ValueError(f"the target {rows.target!r} holds labels, and {flag_of(max(for_numbers))} is for numbers")
        # Loading torch takes seconds, and most mistakes have been reported by now.
        from torch_clr import equations
        from torch_clr.tabular import estimators

        fitters = {"least-squares": equations.LeastSquares, "ridge": equations.Ridge, "median": equations.Quantile}
        estimator = getattr(estimators, kinds[bool(rows.labels)])(
            condition_on=rows.chosen["condition_on"] or None,
            regress_on=rows.chosen["regress_on"] or None,
            folds=None if arguments.quick else arguments.folds,
            confirm=arguments.confirm,
            extrapolate=arguments.extrapolate,
            fitter=arguments.fitter and fitters[arguments.fitter](),
            max_predictors=arguments.max_predictors,
            progress=sys.stderr.isatty(),
            random_state=arguments.seed,
            **settings,
            **({} if rows.labels else {"family": arguments.family, **for_numbers}),
        )
        roles = {"sample_weight": rows.weight, "groups": rows.group, "time": rows.time, "exposure": rows.exposure}
        estimator.fit_chunks(rows, rows.target, sample_rows=arguments.sample_rows, **roles)
        estimator.model_ = replace(estimator.model_, reading=reading_of(table))
    # The files come first, so that a closed pipe does not lose the fit.
    if arguments.out:
        estimator.save(arguments.out)
    if arguments.report:
        from torch_clr.tabular.present.report import write_report

        source, sample = None if arguments.table == "-" else Path(arguments.table).name, rows.sample
        exposure = {"exposure": sample[rows.exposure]} if rows.exposure else {}
        write_report(estimator, arguments.report, sample, sample[rows.target], source=source, **exposure)
    if not arguments.json:
        print(estimator.summary())
        return
    if rows.labels:
        notice(f"the event is {rows.target} = {estimator.model_.classes[1]!r}")
    print_json(estimator.to_dict())
