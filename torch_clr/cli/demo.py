"""`torch-clr demo`, which runs `fit` on a simulated table of rents."""

import filecmp
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from torch_clr import datasets
from torch_clr.cli import fit
from torch_clr.cli.outputs import check_outputs, check_suffix, write_table
from torch_clr.cli.parser import build_parser
from torch_clr.support.files import FileKind

_FLAGS = ["--target", "rent", "--mu", "0.4"]
_INTRODUCTION = f"""\
The table is simulated. Rents follow the tariff 180 + 9.5 * area + 40 * rooms - 12 * distance on the campus,
and in buildings over 40 years old without a lift. Elsewhere they are irregular. The search is told none of this.

$ torch-clr fit {{}} {" ".join(_FLAGS)}
"""


def run(arguments: Namespace) -> None:
    """Write the simulated table to a file, and fit a rule to that file."""
    check_suffix("--data", arguments.data, (".csv", ".tsv", ".parquet"))
    check_outputs({"--data": (arguments.data, _DEMO_FILE), **fit.fit_outputs(arguments)})
    print(_INTRODUCTION.format(arguments.data or "rentals.csv"), file=sys.stderr)
    with tempfile.TemporaryDirectory() as folder:
        path = arguments.data or str(Path(folder, "rentals.csv"))
        _write_rentals(path)
        defaults = build_parser().parse_args(["fit", *_FLAGS, "--", path])
        fit.run(Namespace(**vars(defaults) | vars(arguments) | {"command": "fit"}))


def _write_rentals(path: str) -> None:
    write_table(iter([datasets.rentals()]), path, _DEMO_FILE)


def _holds_rentals(path: Path) -> bool:
    """Return whether the file is the demo's table, unchanged. The same columns may hold the user's own rows."""
    with tempfile.TemporaryDirectory() as folder:
        _write_rentals(fresh := str(Path(folder, path.name)))
        return filecmp.cmp(fresh, path, shallow=False)


_DEMO_FILE = FileKind("the demo's table", _holds_rentals)
