"""`torch-clr fit`."""

from argparse import Namespace

from torch_clr.cli.fitting_command import fit_and_report
from torch_clr.support.objectives import objective_of


def run(arguments: Namespace) -> None:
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
    fit_and_report(arguments, ("ConditionalRegressor", "ConditionalClassifier"), settings, for_numbers)
