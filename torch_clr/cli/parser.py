"""The subcommands, their flags, and the parsers of the flags' values. This module imports no heavy library."""

# The annotations name a private class of argparse, so they are not evaluated.
from __future__ import annotations

import argparse
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from torch_clr import __version__

_TABLE = "a CSV, Parquet, Excel, Stata, SPSS, SAS, ARFF, svmlight or JSON Lines file, or - for standard input"
_GROUP = "rows that share this column's value are not independent"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"torch-clr: error: {message} (see {self.prog} --help)\n")


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of the whole command line, with a subparser for each subcommand."""
    parser = _Parser(
        prog="torch-clr",
        description="Find a readable condition on a table's rows, and a linear model that fits well where it holds.",
        epilog="Start with: torch-clr demo",
    )
    parser.add_argument("--version", action="version", version=f"torch-clr {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, text, module, add_flags in [
        ("demo", "fit a simulated table of rents", "fit", _demo),
        ("fit", "find a rule in a table", "fit", _fit),
        ("segment", "split all the rows of a table into segments, each with its own equation", "fit", _segment),
        ("slice", "find the rows on which a column of costs is highest", "slice", _slice),
        ("effect", "find the rows on which a treatment works best", "slice", _effect),
        ("predict", "add a saved model's predictions to a table", "model", _predict),
        ("evaluate", "measure a saved model on new rows that have the target", "model", _evaluate),
        ("show", "print a saved model, in words or as SQL, or write its effects", "model", _show),
        ("explain", "split predictions into each column's Shapley value", "model", _explain),
    ]:
        command = commands.add_parser(name, help=text, description=f"{text[0].upper()}{text[1:]}.")
        command.set_defaults(module=f"torch_clr.cli.{module}_commands")
        if module == "model":
            command.add_argument("model", metavar="MODEL", help="a model saved by fit --out or segment --out")
        add_flags(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        if name not in ("predict", "show", "explain"):
            command.add_argument("--report", metavar="FILE", help="write a report, as one HTML page")
        if name not in ("demo", "show"):
            command.add_argument("table", metavar="TABLE", help=_TABLE)
            add_reading(command)
    return parser


def _demo(parser: argparse.ArgumentParser) -> None:
    text = "save the simulated table, to try the other commands on"
    parser.add_argument("--data", type=_file(".csv", ".tsv", ".parquet"), metavar="FILE", help=text)
    parser.add_argument("--out", metavar="FILE", help="save the model, as JSON")


def _fit(parser: argparse.ArgumentParser) -> None:
    question, held_out, search = _add_fitting(parser)
    _add_mu(question, 0.5)
    text = "look for the rows with the least error, or for those that gain most from their own equation (default error)"
    question.add_argument("--objective", choices=["error", "gain"], default="error", help=text)
    text = "choose a few terms among the numbers, categories, logarithms and bends (default), or fit straight lines"
    question.add_argument("--select", action=argparse.BooleanOptionalAction, default=True, help=text)
    text = "predict the other rows by an equation that keeps their total, or by one for all rows (default rest)"
    question.add_argument("--outside", choices=["rest", "global"], default="rest", help=text)
    text = "in place of --mu: the widest rule that predicts this closely, such as 500, or 10%%, which implies --log"
    question.add_argument("--within", type=_tolerance, metavar="AMOUNT", help=text)
    text = "the share of new rows that must be so close"
    question.add_argument("--reliability", type=_proportion, metavar="SHARE", help=text)
    text = "of the certificate for --within (default 0.95)"
    question.add_argument("--confidence", type=_proportion, default=0.95, metavar="SHARE", help=text)
    text = 'your own condition, such as "age > 40", in place of the search'
    question.add_argument("--where", metavar="CONDITION", help=text)
    text = "repeat the search on this many resamples, to see how stable the rule is"
    held_out.add_argument("--resamples", type=_count(2), metavar="N", help=text)
    _add_condition_sizes(search)
    _add_count(search, "--segments", 1, 1, "the most rules: each is fitted to the rows that those before it leave")
    search.add_argument("--solver", choices=["native", "cvxpylayers"], default="native", help="the SDP back end")


def _segment(parser: argparse.ArgumentParser) -> None:
    question, _, _ = _add_fitting(parser)
    _add_count(question, "--max-segments", 1, 6, "the most segments; held-out rows decide how many there are")
    text = "give each equation all the plain predictors, in place of a chosen few"
    question.add_argument("--all-predictors", action="store_true", help=text)


def _add_fitting(parser: argparse.ArgumentParser) -> tuple[argparse._ActionsContainer, ...]:
    """Add the flags that `fit` and `segment` share, and return the groups for the question, figures and search."""
    parser.add_argument("--target", required=True, metavar="COLUMN", help="the column to predict: numbers or labels")
    parser.add_argument("--out", metavar="FILE", help="save the model, as JSON")

    columns = _add_columns(
        parser,
        ("--regress-on", "the columns of the equations (default: all usable ones)"),
        ("--increasing", "the prediction never falls as one of these columns grows"),
        ("--decreasing", "the prediction never rises as one of these columns grows"),
        ("--require", "these columns are in every equation"),
    )
    text = "for --increasing and --decreasing, a column and then its categories from the lowest; may be repeated"
    columns.add_argument("--order", nargs="+", action="append", default=[], metavar=("COLUMN", "LEVEL"), help=text)
    text = "for counts and amounts, a column that each prediction is proportional to, such as years of cover"
    columns.add_argument("--exposure", metavar="COLUMN", help=text)

    question = parser.add_argument_group("the question")
    families = ["normal", "lognormal", "binary", "multinomial", "poisson", "gamma", "tweedie"]
    text = "the kind of target (default normal; for labels, binary or multinomial)"
    question.add_argument("--family", choices=families, help=text)
    text = "of two labels, the one to predict the probability of (default: yes, true or 1, or else the rarer)"
    question.add_argument("--event", metavar="LABEL", help=text)
    question.add_argument("--log", action="store_true", help="fit the target's logarithm, so that errors are relative")
    question.add_argument("--max-predictors", type=_count(0), metavar="N", help="the most slopes in an equation")
    text = "let every term go on at its own slope beyond the training range, and without end"
    question.add_argument("--extrapolate", action="store_true", help=text)
    text = "how an equation is fitted, in place of the default fit"
    question.add_argument("--fitter", choices=["least-squares", "ridge", "median"], help=text)

    held_out = parser.add_argument_group("held-out figures")
    _add_relations(held_out)
    _add_count(held_out, "--folds", 2, 5, "the folds of the held-out figures; each repeats the search")
    text = "keep this share of the rows back from the search, and test the final model on them"
    held_out.add_argument("--confirm", type=_proportion, metavar="SHARE", help=text)
    held_out.add_argument("--quick", action="store_true", help="search once: no held-out figures, verdict or intervals")

    search = parser.add_argument_group("the search")
    text = "a longer table is searched on a sample of this size, and refitted on all rows"
    _add_count(search, "--sample-rows", 100, 50_000, text)
    _add_count(search, "--seed", 0, 0, "the same seed gives the same model")
    return question, held_out, search


def _slice(parser: argparse.ArgumentParser) -> None:
    text = "a number for each row, such as the loss of a model that was not trained on it"
    parser.add_argument("--cost", required=True, metavar="COLUMN", help=text)
    _add_slicing(parser, 0.1, "look for the lowest mean cost")


def _effect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", required=True, metavar="COLUMN", help="the outcome: numbers, or two labels")
    parser.add_argument("--treatment", required=True, metavar="COLUMN", help="a column of two values")
    text = "the value that is the treatment (default: the one that is not a word such as control, or else the later)"
    parser.add_argument("--treated", metavar="LABEL", help=text)
    parser.add_argument("--event", metavar="LABEL", help="the label of the outcome to count (default: chosen likewise)")
    text = "the chance of treatment, such as 0.5, or a column of chances (default: estimated from the other columns)"
    parser.add_argument("--propensity", type=_chance, metavar="CHANCE", help=text)
    _add_slicing(parser, 0.2, "look for the smallest effect, as when a low outcome is good")


def _add_slicing(parser: argparse.ArgumentParser, mu: float, lowest: str) -> None:
    """Add the flags that `slice` and `effect` share, with the default of --mu and the help of --lowest."""
    _add_mu(parser, mu)
    parser.add_argument("--lowest", action="store_true", help=lowest)
    text = "keep this share of the rows back from the search, and test the condition on them (default 0.3)"
    parser.add_argument("--confirm", type=_proportion, default=0.3, metavar="SHARE", help=text)
    columns = _add_columns(parser)
    columns.add_argument("--group", metavar="COLUMN", help=_GROUP)
    search = parser.add_argument_group("the search")
    _add_condition_sizes(search)
    _add_count(search, "--sample-rows", 100, 200_000, "of a longer table, a sample of this size is used")
    _add_count(search, "--seed", 0, 0, "the same seed gives the same result")


def _add_columns(parser: argparse.ArgumentParser, *more: tuple[str, str]) -> argparse._ActionsContainer:
    """Add and return the group of flags that give columns a role.

    `more` holds pairs of a flag and its help, for further flags that take a list of columns.
    """
    columns = parser.add_argument_group("columns")
    for flag, text in [
        ("--condition-on", "the columns that a condition may use (default: all)"),
        *more,
        ("--ignore", "columns to leave out"),
        ("--text", "read these columns as categories"),
        ("--number", "read these columns as numbers"),
    ]:
        columns.add_argument(flag, nargs="+", action="extend", default=[], metavar="COLUMN", help=text)
    columns.add_argument("--weight", metavar="COLUMN", help="a column of row weights")
    return columns


def _add_mu(parser: argparse._ActionsContainer, mu: float) -> None:
    parser.add_argument("--mu", type=_share(1), default=mu, help=f"the least share of the rows to cover (default {mu})")


def _add_condition_sizes(parser: argparse._ActionsContainer) -> None:
    _add_count(parser, "--k", 1, 3, "the most literals in a term")
    _add_count(parser, "--max-terms", 1, 4, "the most terms in a condition")


def _add_count(parser: argparse._ActionsContainer, flag: str, least: int, default: int, text: str) -> None:
    parser.add_argument(flag, type=_count(least), default=default, metavar="N", help=f"{text} (default {default})")


def _predict(parser: argparse.ArgumentParser) -> None:
    _add_predicting(parser)
    _add_table_output(parser)


def _add_predicting(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--level", type=_share(0.99), default=0.9, help="the level of the intervals (default 0.9)")
    parser.add_argument("--exposure", metavar="COLUMN", help="the exposure, if its name is not as in training")


def _evaluate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--target", metavar="COLUMN", help="the target, if its name is not as in training")
    text = "read a label of the target as one of the model's classes. Repeat it for each label"
    parser.add_argument("--relabel", nargs=2, action="append", default=[], metavar=("LABEL", "CLASS"), help=text)
    parser.add_argument("--weight", metavar="COLUMN", help="a column of row weights")
    _add_relations(parser)
    _add_predicting(parser)
    text = "also count the rows that are predicted this closely: 500, or 10%% for a model fitted with --log"
    parser.add_argument("--within", type=_tolerance, metavar="AMOUNT", help=text)
    _add_count(parser, "--sample-rows", 100, 200_000, "a longer table is measured on a sample of this size")


def _add_relations(parser: argparse._ActionsContainer) -> None:
    """Add --group and --time, which say how the rows depend on each other."""
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--group", metavar="COLUMN", help=_GROUP)
    either.add_argument("--time", metavar="COLUMN", help="the rows are ordered by this column of dates or numbers")


def _show(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sql", action="store_true", help="print a query that adds the prediction to a table")
    dialects = ["sqlite", "duckdb", "postgres", "mysql", "spark", "bigquery", "snowflake"]
    parser.add_argument("--dialect", choices=dialects, help="of that query (default sqlite)")
    parser.add_argument("--from", dest="source", default="data", metavar="NAME", help="that table (default data)")
    text = "write each column's effects, or the rating table, as a .csv"
    parser.add_argument("--effects", type=_file(".csv", ".tsv", ".parquet", ".json"), metavar="FILE", help=text)


def _explain(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--row", type=_count(1), metavar="N", help="explain one row; the first below the header is 1")
    parser.add_argument("--label", help="of several classes, the one to explain (default: each row's most probable)")
    text = "draw that row's waterfall, as .png, .svg or .pdf"
    parser.add_argument("--plot", type=_file(".png", ".svg", ".pdf"), metavar="FILE", help=text)
    _add_table_output(parser)


def _add_table_output(parser: argparse.ArgumentParser) -> None:
    text = "write a .csv, .tsv, .parquet or .json file, instead of printing CSV"
    parser.add_argument("--out", type=_file(".csv", ".tsv", ".txt", ".parquet", ".json"), metavar="FILE", help=text)


def add_reading(parser: argparse.ArgumentParser) -> None:
    """Add the flags that say how to read a table: one for each field of `ReadOptions`."""
    add = parser.add_argument_group("reading the table (a file that can be read only one way needs none)").add_argument
    add("--sep", type=_separator, metavar="CHAR", help="between cells, such as ';', tab or space")
    add("--decimal", choices=[".", ","], metavar="CHAR", help="the decimal mark")
    add("--thousands", choices=[".", ",", " ", "'", "_"], metavar="CHAR", help="between thousands, such as ',' or ' '")
    add("--encoding", default="utf-8", metavar="NAME", help="such as cp1252, gb18030 or utf-16 (default utf-8)")
    add("--sheet", metavar="NAME", help="the sheet of a workbook (default: the first visible one with the target)")
    add("--names", nargs="+", default=[], metavar="NAME", help="the names of the columns, for a file without a header")
    add("--skip-rows", type=_count(0), default=0, metavar="N", help="lines to skip above the header")
    add("--skip-footer", type=_count(0), metavar="N", help="rows to drop at the end, not counting empty ones")
    add("--keep-totals", action="store_true", help="take rows that add up other rows for data")
    add("--first-year", type=_year, metavar="YEAR", help="years of two digits lie in the hundred years from this one")
    add("--short-rows", action="store_true", help="accept rows that end early: their last cells are missing")
    for flag, metavar, text in [
        ("--skip-word", "WORD", "drop each row in which a cell has this word, such as Total"),
        ("--missing", "TEXT", "a marker of missing cells, such as '-' or -999"),
        ("--unit", "TEXT", "a symbol to drop beside numbers, such as kg; K=1000 also multiplies them"),
        ("--date-format", "PATTERN", "how dates are written, such as %%d/%%m/%%Y"),
    ]:
        add(flag, action="append", default=[], metavar=metavar, help=f"{text}; may be repeated")


def _separator(text: str) -> str:
    return {"tab": "\t", r"\t": "\t", "space": " "}.get(text, text)


def _checked(parse: Callable[[str], Any], accepts: Callable[[Any], bool], requirement: str) -> Callable[[str], Any]:
    """Return a parser of a flag's value that gives what `parse` does, or else says that it must meet `requirement`."""

    def parse_checked(text: str) -> Any:
        with suppress(ValueError):
            if accepts(value := parse(text)):
                return value
        raise argparse.ArgumentTypeError(f"must {requirement}, got {text!r}")

    return parse_checked


def _amount(text: str) -> float:
    """Parse a number, or a percentage such as 10% as the share 0.1."""
    return float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)


def _share(most: float) -> Callable[[str], float]:
    return _checked(_amount, lambda share: 0 < share <= most, f"be a share in (0, {most}]")


def _count(least: int) -> Callable[[str], int]:
    return _checked(int, lambda count: count >= least, f"be an integer of at least {least}")


def _file(*suffixes: str) -> Callable[[str], str]:
    return _checked(str, lambda name: Path(name).suffix.lower() in suffixes, f"end in one of {', '.join(suffixes)}")


_year = _checked(int, lambda year: 1700 <= year <= 2100, "be a year from 1700 to 2100")
_proportion = _checked(_amount, lambda share: 0 < share < 1, "be above 0 and below 1, such as 0.8 or 80%")
_positive = _checked(_amount, lambda size: 0 < size < math.inf, "be a positive amount or percentage, such as 5 or 10%")


def _tolerance(text: str) -> tuple[float, bool]:
    """Parse the value of --within: an amount or a share, and whether it was written as a percentage."""
    return _positive(text), text.endswith("%")


def _chance(text: str) -> float | str:
    """Parse a probability, which must be above 0 and below 1. Text that is no number is returned as a column name."""
    try:
        _amount(text)
    except ValueError:
        return text
    return _proportion(text)
