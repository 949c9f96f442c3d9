"""The subcommands that fit a model: `fit`, `segment` and `demo`. torch loads only once the table has been checked."""

import filecmp
import sys
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from torch_clr.cli.messages import flag_of, notice
from torch_clr.cli.opening import find_column, opened, reading_of
from torch_clr.cli.outputs import check_outputs, print_json, write_table
from torch_clr.cli.parser import build_parser
from torch_clr.cli.reading.table import Table
from torch_clr.cli.roles import ChosenColumns, complete_rows
from torch_clr.rows.reservoir import Reservoir
from torch_clr.support.files import MODEL_FILE, REPORT_FILE, FileKind
from torch_clr.support.notices import FitWarning, listing
from torch_clr.support.objective_names import objective_of
from torch_clr.tabular.coding.spelling import MARKERS, TextKind

_REPORT_ROWS = 2000
# A target with more kinds of text than this, some with digits, is taken for numbers that are badly written.
_MOST_LABELS = 20


def fit(arguments: Namespace) -> None:
    """Find a rule in a table, and write the model, the report and the summary."""
    within, is_percentage = arguments.within or (None, False)
    asks_for_error = not (arguments.where or within or objective_of(arguments.objective).compares_equations)
    settings = _named_alike(arguments, "mu", "k", "max_terms", "outside", "resamples", "objective", "select", "solver")
    settings |= {"n_segments": arguments.segments, "condition": arguments.where}
    settings["curve"] = bool(arguments.report) and asks_for_error and not arguments.quick
    for_numbers: dict[str, object] = {"scale": "log"} if is_percentage else {}
    if within or arguments.reliability:
        for_numbers |= {"within": within, "reliability": arguments.reliability, "confidence": arguments.confidence}
    _fit_and_report(arguments, ("ConditionalRegressor", "ConditionalClassifier"), settings, for_numbers)


def segment(arguments: Namespace) -> None:
    """Split a table's rows into segments, and write the model, the report and the summary."""
    settings = {"max_segments": arguments.max_segments, "select": not arguments.all_predictors}
    _fit_and_report(arguments, ("SegmentedRegressor", "SegmentedClassifier"), settings, {})


def _named_alike(arguments: Namespace, *names: str) -> dict[str, Any]:
    """Return these arguments of an estimator, which are the values of the flags of the same names."""
    return {name: getattr(arguments, name) for name in names}


def _fit_and_report(
    arguments: Namespace, kinds: tuple[str, str], settings: dict[str, Any], for_numbers: dict[str, Any]
) -> None:
    """Read the table, fit an estimator, and write the outputs.

    `kinds` holds the class names of a regressor and of a classifier, and the target decides between them. Both take the
    keyword arguments `settings`. Only the regressor takes those in `for_numbers`, which with a target of labels raise a
    ValueError.
    """
    check_outputs(arguments, out=MODEL_FILE, report=REPORT_FILE)
    for_numbers = for_numbers | ({"scale": "log"} if arguments.log else {})
    with opened(arguments) as table:
        rows = TrainingRows(table, chosen := ChosenColumns(table, arguments), arguments)
        if rows.labels and for_numbers:
            raise ValueError(f"the target {rows.target!r} holds labels, and {flag_of(max(for_numbers))} is for numbers")
        if arguments.event and not rows.labels:
            raise ValueError(f"--event chooses between two labels, and the target {rows.target!r} holds numbers")
        if arguments.family == "binary" and len(rows.labels) > 2:
            raise ValueError(f"--family binary needs two labels, and the target has {listing(rows.labels)}")
        # Loading torch takes seconds, and most mistakes have been reported by now.
        from torch_clr import equations
        from torch_clr.tabular import estimators
        from torch_clr.tabular.coding.chunks import USUAL_EVENT

        fitters = {"least-squares": equations.LeastSquares, "ridge": equations.Ridge, "median": equations.Quantile}
        settings |= {key: chosen[key] or None for key in ("condition_on", "regress_on", "require")}
        settings |= {"event": arguments.event or USUAL_EVENT} if rows.labels else {"family": arguments.family}
        estimator = getattr(estimators, kinds[bool(rows.labels)])(
            monotonic_cst=dict.fromkeys(chosen["increasing"], 1) | dict.fromkeys(chosen["decreasing"], -1),
            folds=None if arguments.quick else arguments.folds,
            fitter=arguments.fitter and fitters[arguments.fitter](),
            progress=sys.stderr.isatty(),
            random_state=arguments.seed,
            **_named_alike(arguments, "confirm", "extrapolate", "max_predictors") | settings | for_numbers,
        )
        roles = {"sample_weight": "weight", "groups": "group", "time": "time", "exposure": "exposure"}
        columns = {argument: chosen.one(role) for argument, role in roles.items()}
        estimator.fit_chunks(rows, rows.target, sample_rows=arguments.sample_rows, **columns)
        estimator.model_ = replace(estimator.model_, reading=reading_of(table))
    # The files come first, so that a closed pipe does not lose the fit.
    if arguments.out:
        estimator.save(arguments.out)
    if arguments.report:
        from torch_clr.tabular.present.report import write_report

        source, sample = None if arguments.table == "-" else Path(arguments.table).name, rows.for_report.sample()
        exposure = {"exposure": sample[name]} if (name := chosen.one("exposure")) else {}
        # These are the training rows, so a notice that one of their categories is new would only puzzle.
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            write_report(estimator, arguments.report, sample, sample[rows.target], source=source, **exposure)
    if not arguments.json:
        print(estimator.summary())
        return
    if rows.labels and estimator.model_.family.has_events:
        notice(f"the event is {rows.target} = {estimator.model_.classes[1]!r}")
    print_json(estimator.to_dict())


class TrainingRows:
    """A file's rows that have a target, as chunks that can be iterated more than once.

    If a report is asked for, the first pass leaves a random sample of the rows in the reservoir `for_report`.
    """

    def __init__(self, table: Table, chosen: ChosenColumns, arguments: Namespace) -> None:
        self.table, self.chosen, self.target = table, chosen, chosen["target"][0]
        self.labels, self._orders = self._labels(arguments), self._ordered_levels(arguments)
        forced: dict[str, TextKind] = dict.fromkeys(self._orders, "text")
        forced[self.target] = "text" if self.labels else "number"
        self._kinds = chosen.kinds(forced, getattr(arguments, "where", None) or "")
        self.for_report = Reservoir[pd.DataFrame](_REPORT_ROWS, 0, pd.DataFrame.take, pd.concat)
        self._is_sampling = bool(arguments.report)

    def __iter__(self) -> Iterator[pd.DataFrame]:
        frames = (values for _, values in self.table.chunks(self._kinds))
        for rows in complete_rows(frames, {self.target: self.labels}):
            rows = rows.assign(**{name: _in_order(rows[name], levels) for name, levels in self._orders.items()})
            if self._is_sampling and len(rows):
                self.for_report.add(rows)
            yield rows
        self._is_sampling = False

    def _labels(self, arguments: Namespace) -> list[str]:
        """Return the target's distinct class labels in the first chunk, or [] if the target is read as numbers."""
        if self.target in self.chosen["number"] or arguments.family not in (None, "binary", "multinomial"):
            return []
        is_text = self.target in self.chosen["text"] or arguments.family == "multinomial"
        kind = "text" if is_text else self.table.infer_kinds([self.target])[self.target]
        if kind not in ("text", "boolean") and not (arguments.family or arguments.event):
            return []
        cells, values = next(iter(self.table.chunks({self.target: "text"})))
        found = pd.Series(values[self.target].dropna().unique(), dtype=object)
        words = found[~found.str.lower().isin(MARKERS)]
        numbers = pd.to_numeric(words, errors="coerce")
        if numbers.isna().all() and not words.str.lower().isin(("yes", "no", "true", "false")).any():
            # Beside other words, "none" is a class, as in "none", "some" and "many".
            words = found[found.isin(words) | (found.str.lower() == "none")]
        # The binary family takes 0 and 1 as they are, and two other codes, such as 1 and 2, as labels.
        are_codes = len(words) == 2 and (arguments.event or (arguments.family and not numbers.between(0, 1).all()))
        # `fit` takes a column that is stored as true and false for the numbers 1 and 0.
        is_stored = cells[self.target].dtype.kind == "b" and arguments.command == "fit" and not arguments.family
        are_badly_written = len(found) > _MOST_LABELS and words.str.contains(r"\d").any()
        are_numbers = is_stored or kind == "number" or numbers.notna().any() or are_badly_written
        return [] if are_numbers and not (is_text or are_codes) else list(words if len(words) > 1 else found)

    def _ordered_levels(self, arguments: Namespace) -> dict[str, list[str]]:
        """Return, by column name, the ordered levels of each categorical column with a monotonic constraint.

        The order comes from --order, or else from a Parquet file's ordered categories. A column with neither is left
        out.
        """
        orders = {find_column(name, self.table, "--order"): levels for name, *levels in arguments.order}
        monotonic = {*self.chosen["increasing"], *self.chosen["decreasing"]}
        for name, levels in orders.items():
            if name not in monotonic:
                raise ValueError(f"--order has no effect, unless {name!r} is given to --increasing or --decreasing")
            if len(set(levels)) < max(len(levels), 2):
                raise ValueError(f"--order needs two or more different categories after {name!r}")
        for name in monotonic - orders.keys() - {*self.chosen["number"]}:
            if getattr((cells := pa.array(self.table.head[name])).type, "ordered", False):
                orders[name] = [str(level).strip() for level in cells.dictionary.to_pylist()]
        return orders


def _in_order(cells: pd.Series, levels: list[str]) -> pd.Series:
    """Return the categorical column `cells` with the ordered categories `levels`. Any other raises a ValueError."""
    if unlisted := sorted(set(cells.dropna()) - set(levels)):
        raise ValueError(f"--order must list every category of {cells.name!r}, but lacks {listing(unlisted)}")
    return cells.cat.set_categories(levels, ordered=True)


_FLAGS = ["--target", "rent", "--mu", "0.4"]
_INTRODUCTION = f"""\
The table is simulated. Rents follow the tariff 180 + 9.5 * area + 40 * rooms - 12 * distance on the campus,
and in buildings over 40 years old without a lift. Elsewhere they are irregular. The search is told none of this.

$ torch-clr fit {{}} {" ".join(_FLAGS)}
"""


def demo(arguments: Namespace) -> None:
    """Write the simulated table to a file, and fit a rule to that file."""
    check_outputs(arguments, data=_DEMO_FILE, out=MODEL_FILE, report=REPORT_FILE)
    print(_INTRODUCTION.format(arguments.data or "rentals.csv"), file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.data or str(Path(folder, "rentals.csv"))
        _write_rentals(path)
        defaults = build_parser().parse_args(["fit", *_FLAGS, "--", path])
        fit(Namespace(**vars(defaults) | vars(arguments) | {"command": "fit"}))


def _write_rentals(path: str) -> None:
    from torch_clr import datasets

    write_table(iter([datasets.rentals()]), path, _DEMO_FILE)


def _holds_rentals(path: Path) -> bool:
    """Return whether the file is the demo's table, unchanged. The same columns may hold the user's own rows."""
    with tempfile.TemporaryDirectory() as folder:
        _write_rentals(fresh := str(Path(folder, path.name)))
        return filecmp.cmp(fresh, path, shallow=False)


_DEMO_FILE = FileKind("the demo's table", _holds_rentals)
