"""The subcommands that find a condition and confirm it on other rows: `slice` and `effect`."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from torch_clr import __version__
from torch_clr.cli.opening import opened
from torch_clr.cli.outputs import check_outputs, print_json
from torch_clr.cli.roles import ChosenColumns, complete_rows, sampled
from torch_clr.support.files import REPORT_FILE, replacing

if TYPE_CHECKING:
    from torch_clr.tabular.table_slices import TableSlice
    from torch_clr.tabular.treatment.subgroup import TableEffect


def slice(arguments: Namespace) -> None:
    """Find the rows with the highest or lowest mean of a column of costs, and print what the held-out rows show."""
    with _rows(arguments) as (frame, chosen, settings):
        from torch_clr.tabular.coding.kinds import read_numbers
        from torch_clr.tabular.table_slices import find_slice

        costs = read_numbers(frame.pop(cost := chosen["cost"][0]), ", and a cost must be one")
        settings |= {role: frame.pop(settings[role]) for role in ("sample_weight", "groups") if settings[role]}
        found = find_slice(frame, costs, arguments.mu, worst=not arguments.lowest, **settings)
    figures = {"cost": cost, "worst": found.worst, "mean": found.mean, "overall": found.overall}
    title = f"Where {cost} is {'highest' if found.worst else 'lowest'}"
    _publish(arguments, found, title, figures | {"held_out": found.held_out})


def effect(arguments: Namespace) -> None:
    """Find the rows on which a treatment's effect is largest or smallest, and print what the held-out rows show."""
    with _rows(arguments) as (frame, chosen, settings):
        from torch_clr.tabular.treatment.subgroup import find_effect

        settings |= {"propensity": chosen.one("propensity") or arguments.propensity, "largest": not arguments.lowest}
        settings |= {"treated": arguments.treated, "event": arguments.event}
        found = find_effect(frame, chosen.one("target"), chosen.one("treatment"), arguments.mu, **settings)
    names = ("outcome", "treatment", "largest", "is_observational", "inside", "outside", "difference", "overall")
    _publish(arguments, found, "For whom the treatment works", {name: getattr(found, name) for name in names})


@contextmanager
def _rows(arguments: Namespace) -> Iterator[tuple[pd.DataFrame, ChosenColumns, dict[str, Any]]]:
    """Open the command's table, and yield its rows as a frame, the columns of its flags, and keywords for the search.

    A row that lacks its cost, outcome, treatment, propensity or group is left out, and a long table is sampled. The
    keywords are those that `find_slice` and `find_effect` share, but "sample_weight" and "groups" hold column names.
    """
    check_outputs(arguments, report=REPORT_FILE)
    with opened(arguments) as table:
        chosen = ChosenColumns(table, arguments, conflicts=[("group", "condition_on"), ("group", "weight")])
        kinds = chosen.kinds({})
        # Labels are read as they are written, so that --treated and --event can name them.
        kinds |= {name: "text" for name in chosen["target"] + chosen["treatment"] if kinds[name] == "boolean"}
        names = [name for role in ("cost", "target", "treatment", "propensity", "group") for name in chosen[role]]
        # A label such as "none" may well be an arm, so only "NA" and its like mark a missing label.
        needed = {name: ["none", "None", "NONE"] * (kinds[name] == "text") for name in names}
        rows = complete_rows((values for _, values in table.chunks(kinds)), needed)
        settings = {key: getattr(arguments, key) for key in ("confirm", "k", "max_terms")}
        settings |= {"random_state": arguments.seed, "condition_on": chosen["condition_on"] or None}
        settings |= {"sample_weight": chosen.one("weight"), "groups": chosen.one("group")}
        yield sampled(rows, arguments.sample_rows, arguments.seed), chosen, settings


def _publish(arguments: Namespace, found: "TableSlice | TableEffect", title: str, figures: dict[str, Any]) -> None:
    """Write what was `found` as a report with this `title`, if one is asked for. Then print it, as text or as JSON.

    `figures` holds further entries for the JSON.
    """
    from torch_clr.tabular.model.saved import json_values
    from torch_clr.tabular.present.html_writer import as_page

    if arguments.report:
        source = "standard input" if arguments.table == "-" else Path(arguments.table).name
        page = as_page(found._sections(), title, f"{source} · μ = {arguments.mu:g} · torch-clr {__version__}")
        with replacing(arguments.report, REPORT_FILE) as temporary:
            temporary.write_text(page, encoding="utf-8")
    if not arguments.json:
        print(found)
        return
    shared = {"condition": str(found.condition), "coverage": found.coverage, "is_confirmed": found.is_confirmed}
    print_json(json_values(shared | figures | {"p_value": found.p_value, "held_out_rows": found.held_out_rows}))
