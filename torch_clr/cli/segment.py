"""`torch-clr segment`."""

from argparse import Namespace

from torch_clr.cli.fitting_command import fit_and_report


def run(arguments: Namespace) -> None:
    settings = {"max_segments": arguments.max_segments, "select": not arguments.all_predictors}
    fit_and_report(arguments, ("SegmentedRegressor", "SegmentedClassifier"), settings, {})
