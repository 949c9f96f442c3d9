"""The subcommands and their flags."""

import argparse
from typing import NoReturn

from torch_clr import __version__
from torch_clr.cli.flag_types import count, proportion, share, tolerance
from torch_clr.cli.reading.options import add_reading

_TABLE = "a CSV, Parquet, Excel, Stata, SPSS, SAS, ARFF, svmlight or JSON Lines file, or - for standard input"
_EXPOSURE = "the exposure, if its name is not as in training"
_MODEL = "a model saved by fit --out or segment --out"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"torch-clr: error: {message} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="torch-clr",
        description="Find a readable condition on a table's rows, and a linear model that fits well where it holds.",
        epilog="Start with: torch-clr demo",
    )
    parser.add_argument("--version", action="version", version=f"torch-clr {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, text, add_flags in [
        ("demo", "fit a simulated table of rents", _demo),
        ("fit", "find a rule in a table", _fit),
        ("segment", "split all the rows of a table into segments, each with its own equation", _segment),
        ("predict", "add a saved model's predictions to a table", _predict),
        ("evaluate", "measure a saved model on new rows that have the target", _evaluate),
        ("show", "print a saved model, in words or as SQL", _show),
        ("explain", "split predictions into each column's Shapley value", _explain),
    ]:
        add_flags(commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}."))
    return parser


def _demo(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", metavar="FILE", help="save the simulated table, to try the other commands on")
    _add_fit_outputs(parser)


def _fit(parser: argparse.ArgumentParser) -> None:
    question, held_out, search = _add_fitting(parser)
    question.add_argument("--mu", type=share(1), default=0.5, help="the least share of the rows to cover (default 0.5)")
    text = "look for the rows with the least error, or for those that gain most from their own equation (default error)"
    question.add_argument("--objective", choices=["error", "gain"], default="error", help=text)
    text = "choose a few terms among the numbers, categories, logarithms and bends (default), or fit straight lines"
    question.add_argument("--select", action=argparse.BooleanOptionalAction, default=True, help=text)
    text = "predict the other rows by an equation that keeps their total, or by one for all rows (default rest)"
    question.add_argument("--outside", choices=["rest", "global"], default="rest", help=text)
    text = "in place of --mu: the widest rule that predicts this closely, such as 500, or 10%%, which implies --log"
    question.add_argument("--within", type=tolerance, metavar="AMOUNT", help=text)
    text = "the share of new rows that must be so close"
    question.add_argument("--reliability", type=proportion, metavar="SHARE", help=text)
    text = "of the certificate for --within (default 0.95)"
    question.add_argument("--confidence", type=proportion, default=0.95, metavar="SHARE", help=text)
    text = 'your own condition, such as "age > 40", in place of the search'
    question.add_argument("--where", metavar="CONDITION", help=text)
    text = "repeat the search on this many resamples, to see how stable the rule is"
    held_out.add_argument("--resamples", type=count(2), metavar="N", help=text)
    _add_count(search, "--k", 1, 3, "the most literals in a term")
    _add_count(search, "--max-terms", 1, 4, "the most terms in a condition")
    _add_count(search, "--segments", 1, 1, "the most rules: each is fitted to the rows that those before it leave")
    search.add_argument("--solver", choices=["native", "cvxpylayers"], default="native", help="the SDP back end")
    add_reading(parser)


def _segment(parser: argparse.ArgumentParser) -> None:
    question, _, _ = _add_fitting(parser)
    _add_count(question, "--max-segments", 1, 6, "the most segments; held-out rows decide how many there are")
    text = "give each equation all the plain predictors, in place of a chosen few"
    question.add_argument("--all-predictors", action="store_true", help=text)
    add_reading(parser)


def _add_fitting(parser: argparse.ArgumentParser) -> tuple[argparse._ActionsContainer, ...]:
    """The flags that `fit` and `segment` share. Returns the groups for the question, the figures and the search."""
    parser.add_argument("table", metavar="TABLE", help=_TABLE)
    parser.add_argument(
        "--target", required=True, metavar="COLUMN", help="the column to predict: numbers, or two labels"
    )
    _add_fit_outputs(parser)

    columns = parser.add_argument_group("columns")
    for flag, text in [
        ("--condition-on", "the columns that a condition may use (default: all)"),
        ("--regress-on", "the columns of the equations (default: all usable ones)"),
        ("--ignore", "columns to leave out"),
        ("--text", "read these columns as categories"),
        ("--number", "read these columns as numbers"),
    ]:
        columns.add_argument(flag, nargs="+", action="extend", default=[], metavar="COLUMN", help=text)
    columns.add_argument("--weight", metavar="COLUMN", help="a column of row weights")
    text = "for counts and amounts, a column that each prediction is proportional to, such as years of cover"
    columns.add_argument("--exposure", metavar="COLUMN", help=text)

    question = parser.add_argument_group("the question")
    families = ["normal", "lognormal", "binary", "poisson", "gamma", "tweedie"]
    question.add_argument(
        "--family", choices=families, help="the kind of target (default normal, or binary for labels)"
    )
    question.add_argument("--log", action="store_true", help="fit the target's logarithm, so that errors are relative")
    question.add_argument("--max-predictors", type=count(0), metavar="N", help="the most slopes in an equation")
    text = "let every term go on at its own slope beyond the training range, and without end"
    question.add_argument("--extrapolate", action="store_true", help=text)
    text = "how an equation is fitted, in place of the default fit"
    question.add_argument("--fitter", choices=["least-squares", "ridge", "median"], help=text)

    held_out = parser.add_argument_group("held-out figures")
    _add_relations(held_out)
    _add_count(held_out, "--folds", 2, 5, "the folds of the held-out figures; each repeats the search")
    text = "keep this share of the rows back from the search, and test the final model on them"
    held_out.add_argument("--confirm", type=proportion, metavar="SHARE", help=text)
    held_out.add_argument("--quick", action="store_true", help="search once: no held-out figures, verdict or intervals")

    search = parser.add_argument_group("the search")
    text = "a longer table is searched on a sample of this size, and refitted on all rows"
    _add_count(search, "--sample-rows", 100, 50_000, text)
    _add_count(search, "--seed", 0, 0, "the same seed gives the same model")
    return question, held_out, search


def _add_count(parser: argparse._ActionsContainer, flag: str, least: int, default: int, text: str) -> None:
    parser.add_argument(flag, type=count(least), default=default, metavar="N", help=f"{text} (default {default})")


def _predict(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument("table", metavar="TABLE", help=_TABLE)
    parser.add_argument("--level", type=share(0.99), default=0.9, help="the level of the intervals (default 0.9)")
    parser.add_argument("--exposure", metavar="COLUMN", help=_EXPOSURE)
    _add_table_outputs(parser)
    add_reading(parser)


def _evaluate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument("table", metavar="TABLE", help=_TABLE)
    parser.add_argument(
        "--target", dest="actual", metavar="COLUMN", help="the target, if its name is not as in training"
    )
    parser.add_argument("--weight", metavar="COLUMN", help="a column of row weights")
    parser.add_argument("--exposure", metavar="COLUMN", help=_EXPOSURE)
    _add_relations(parser)
    parser.add_argument("--level", type=share(0.99), default=0.9, help="the level of the intervals (default 0.9)")
    text = "also count the rows that are predicted this closely: 500, or 10%% for a model fitted with --log"
    parser.add_argument("--within", type=tolerance, metavar="AMOUNT", help=text)
    text = "a longer table is measured on a sample of this size (default 200000)"
    parser.add_argument("--sample-rows", type=count(100), default=200_000, metavar="N", help=text)
    parser.add_argument("--report", metavar="FILE", help="write a report, as one HTML page")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    add_reading(parser)


def _add_relations(parser: argparse._ActionsContainer) -> None:
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--group", metavar="COLUMN", help="rows that share this column's value are not independent")
    either.add_argument("--time", metavar="COLUMN", help="the rows are ordered by this column of dates or numbers")


def _show(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument("--sql", action="store_true", help="print a query that adds the prediction to a table")
    dialects = ["sqlite", "duckdb", "postgres", "mysql", "spark", "bigquery", "snowflake"]
    parser.add_argument("--dialect", choices=dialects, help="of that query (default sqlite)")
    parser.add_argument("--from", dest="source", default="data", metavar="NAME", help="that table (default data)")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _explain(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL)
    parser.add_argument("table", metavar="TABLE", help=_TABLE)
    parser.add_argument("--row", type=count(1), metavar="N", help="explain one row; the first below the header is 1")
    parser.add_argument("--plot", metavar="FILE", help="draw that row's waterfall, as .png, .svg or .pdf")
    _add_table_outputs(parser)
    add_reading(parser)


def _add_fit_outputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="FILE", help="save the model, as JSON")
    parser.add_argument("--report", metavar="FILE", help="write a report, as one HTML page")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _add_table_outputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", metavar="FILE", help="write a .csv, .tsv, .parquet or .json file instead of printing")
    parser.add_argument("--json", action="store_true", help="print JSON instead of CSV")
