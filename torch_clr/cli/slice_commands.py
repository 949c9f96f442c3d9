"""The subcommands that find a condition and confirm it on other rows: `slice` and `effect`."""

import math
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from torch_clr import __version__
from torch_clr.cli.messages import flag_of, notice
from torch_clr.cli.opening import find_column, is_given, opened
from torch_clr.cli.outputs import check_outputs, print_json
from torch_clr.cli.reading.table import Table, is_unnamed
from torch_clr.rows.reservoir import Reservoir
from torch_clr.support.files import REPORT_FILE, replacing
from torch_clr.tabular.coding.spelling import TextKind

if TYPE_CHECKING:
    from torch_clr.tabular.table_slices import TableSlice
    from torch_clr.tabular.treatment.subgroup import TableEffect


def slice(arguments: Namespace) -> None:
    """Find the rows with the highest or lowest mean of a column of costs, and print what the held-out rows show."""
    with _rows(arguments, {"--cost": arguments.target}) as (frame, (cost,), settings):
        from torch_clr.tabular.coding.kinds import read_numbers
        from torch_clr.tabular.table_slices import find_slice

        costs = read_numbers(frame.pop(cost), ", and a cost must be one")
        settings |= {role: frame.pop(settings[role]) for role in ("sample_weight", "groups") if role in settings}
        found = find_slice(frame, costs, arguments.mu, worst=not arguments.lowest, **settings)
    figures = {"cost": cost, "worst": found.worst, "mean": found.mean, "overall": found.overall}
    title = f"Where {cost} is {'highest' if found.worst else 'lowest'}"
    _publish(arguments, found, title, figures | {"held_out": asdict(found.held_out)})


def effect(arguments: Namespace) -> None:
    """Find the rows on which a treatment's effect is largest or smallest, and print what the held-out rows show."""
    needed, propensity = {"--target": arguments.target, "--treatment": arguments.treatment}, arguments.propensity
    needed |= {"--propensity": propensity} if isinstance(propensity, str) else {}
    with _rows(arguments, needed) as (frame, (outcome, treatment, *column), settings):
        from torch_clr.tabular.treatment.subgroup import find_effect

        settings |= {"propensity": column[0] if column else propensity, "largest": not arguments.lowest}
        found = find_effect(
            frame, outcome, treatment, arguments.mu, treated=arguments.treated, event=arguments.event, **settings
        )
    figures = {name: getattr(found, name) for name in ("outcome", "treatment", "largest", "is_observational")}
    figures |= {name: asdict(getattr(found, name)) for name in ("inside", "outside", "difference", "overall")}
    _publish(arguments, found, "For whom the treatment works", figures)


@contextmanager
def _rows(arguments: Namespace, needed: dict[str, str]) -> Iterator[tuple[pd.DataFrame, list[str], dict[str, Any]]]:
    """Open the command's table, and yield its rows as a frame, a list of column names, and keywords for the search.

    `needed` maps flags to the columns that the user named, and the list has the table's own names for those. A row that
    lacks one of those cells or its group is left out, and a long table is sampled. The keywords are those that
    `find_slice` and `find_effect` share, but "sample_weight" and "groups" hold column names.
    """
    check_outputs({"--report": (arguments.report, REPORT_FILE)}, [arguments.table])
    with opened(arguments) as table:
        given = {flag: [name] for flag, name in needed.items()}
        given |= {flag_of(key): [name] for key in ("weight", "group") if (name := getattr(arguments, key)) is not None}
        given |= {flag_of(key): getattr(arguments, key) for key in ("ignore", "condition_on")}
        found = {flag: [find_column(name, table, flag) for name in names] for flag, names in given.items()}
        flags: dict[str, str] = {}
        for flag, names in found.items():
            for name in names:
                if flags.setdefault(name, flag) != flag:
                    raise ValueError(f"column {name!r} is given to both {flags[name]} and {flag}")
        settings = {key: getattr(arguments, key) for key in ("confirm", "k", "max_terms")}
        settings |= {"random_state": arguments.seed, "condition_on": found["--condition-on"] or None}
        settings |= {key: found[flag_of(key)][0] for key in ("sample_weight", "groups") if flag_of(key) in found}
        names = [found[flag][0] for flag in needed]
        complete = [*names, *found.get("--group", [])]
        yield _sample(table, _kinds(table, arguments, flags), complete, arguments), names, settings


def _kinds(table: Table, arguments: Namespace, flags: dict[str, str]) -> dict[str, TextKind]:
    """Return, by column name, the kind of value to read from each column that is used.

    `flags` maps each column that the command line names to the flag that names it, such as "--weight".
    """
    names = [name for name in table.names if flags.get(name) != "--ignore" and (name in flags or not is_unnamed(name))]
    forced: dict[str, TextKind] = {find_column(name, table, "--text"): "text" for name in arguments.text}
    forced |= {find_column(name, table, "--number"): "number" for name in arguments.number}
    forced |= {name: "number" for name, flag in flags.items() if flag in ("--weight", "--propensity")}
    kinds = table.infer_kinds(name for name in names if name not in forced) | forced
    # Labels are read as they are written, so that --treated and --event can name them.
    labels = [name for name in names if flags.get(name) in ("--target", "--treatment") and kinds[name] == "boolean"]
    labels += [name for name, flag in flags.items() if flag == "--group"]
    return {name: "text" if name in labels else kinds[name] for name in names}


def _sample(table: Table, kinds: dict[str, TextKind], needed: list[str], arguments: Namespace) -> pd.DataFrame:
    """Return the rows that have a value in all the columns `needed`, or a sample of them if they exceed --sample-rows.

    `kinds` gives the columns to read, and how. A notice tells of rows that are left out, and a ValueError is raised if
    none remains.
    """
    reservoir = Reservoir[pd.DataFrame](arguments.sample_rows, arguments.seed, pd.DataFrame.take, pd.concat)
    read = kept = 0
    for _, values in table.chunks(kinds):
        # A label such as "none" may well be an arm, so only "NA" and its like mark a missing label.
        given = [is_given(values[name], ["none", "None", "NONE"] * (kinds[name] == "text")) for name in needed]
        rows = values[pd.concat(given, axis=1).all(axis=1)]
        read, kept = read + len(values), kept + len(rows)
        reservoir.add(rows)
    columns = " or ".join(map(repr, needed))
    if not kept:
        raise ValueError(f"{columns} is missing in every row" if read else "there are no rows")
    if kept < read:
        notice(f"left out {read - kept:,} of {read:,} rows, in which {columns} is missing")
    if kept > arguments.sample_rows:
        notice(f"used a sample of {arguments.sample_rows:,} of the {kept:,} rows: for more, raise --sample-rows")
    return reservoir.sample()


def _publish(arguments: Namespace, found: "TableSlice | TableEffect", title: str, figures: dict[str, Any]) -> None:
    """Write what was `found` as a report with this `title`, if one is asked for. Then print it, as text or as JSON.

    `figures` holds further entries for the JSON.
    """
    if arguments.report:
        from torch_clr.tabular.present.html_writer import as_page

        source = "standard input" if arguments.table == "-" else Path(arguments.table).name
        page = as_page(found._sections(), title, f"{source} · μ = {arguments.mu:g} · torch-clr {__version__}")
        with replacing(arguments.report, REPORT_FILE) as temporary:
            temporary.write_text(page, encoding="utf-8")
    if not arguments.json:
        print(found)
        return
    shared = {"condition": str(found.condition), "coverage": found.coverage, "is_confirmed": found.is_confirmed}
    print_json(_with_nulls(shared | figures | {"p_value": found.p_value, "held_out_rows": found.held_out_rows}))


def _with_nulls(value: Any) -> Any:
    """Return the value with None for each number that is not finite, which JSON can't hold."""
    if isinstance(value, dict):
        return {key: _with_nulls(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
