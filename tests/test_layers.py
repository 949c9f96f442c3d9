"""The package's imports go one way, and each library stays in the layers that need it."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import torch_clr as clr

ROOT = Path(__file__).parents[1]
# Each part may import from its own line and from those above it.
LAYERS = [
    ["stored"],
    ["support"],
    ["losses", "families", "rules"],
    ["equations", "solvers", "sketch"],
    ["rows"],
    ["paper"],
    ["search", "conditional_regression"],
    ["layer", "explain", "theory", "datasets"],
    ["tabular"],
    ["cli"],
    ["__init__", "__main__"],
]
RANKS = {part: rank for rank, parts in enumerate(LAYERS) for part in parts}


def imported(path):
    """The dotted names that a file imports anywhere. `from a import b` gives `a.b`."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


FILES = {path.relative_to(ROOT / "torch_clr"): set(imported(path)) for path in (ROOT / "torch_clr").rglob("*.py")}


def part_of(path):
    return path.parts[0].removesuffix(".py")


def parts_among(names):
    """A public name taken from the package itself counts as `__init__`, and the version as nothing."""
    tops = {[*name.split("."), "__init__"][1] for name in names if name.split(".")[0] == "torch_clr"}
    return {top if top in RANKS else "__init__" for top in tops - {"__version__"}}


def users_of(*libraries):
    return {path for path, names in FILES.items() if {name.split(".")[0] for name in names} & set(libraries)}


def test_every_part_has_a_layer():
    assert {part_of(path) for path in FILES} <= set(RANKS)


def test_imports_go_one_way():
    edges = {(path, part) for path, names in FILES.items() for part in parts_among(names) - {part_of(path)}}
    assert [(str(path), part) for path, part in edges if RANKS[part] > RANKS[part_of(path)]] == []
    graph = {one: {part for path, part in edges if part_of(path) == one} for one in RANKS}
    TopologicalSorter(graph).prepare()  # raises if the parts of one layer form a cycle


def test_no_files_import_each_other_in_a_circle():
    modules = {".".join(["torch_clr", *path.with_suffix("").parts]): names for path, names in FILES.items()}
    graph = {module: {name.rpartition(".")[0] for name in names} | names for module, names in modules.items()}
    TopologicalSorter({module: names & set(modules) for module, names in graph.items()}).prepare()


def test_each_library_stays_where_it_is_needed():
    above_tables = {path for path in FILES if RANKS[part_of(path)] < RANKS["tabular"]}
    # `rentals` imports pandas when it is called.
    assert users_of("pandas") & above_tables == {Path("datasets.py")}
    assert users_of("sklearn") & above_tables == set()
    assert {path for path in users_of("numpy", "scipy") if part_of(path) == "search"} == set()
    assert users_of("cvxpy", "cvxpylayers", "diffcp", "moreau") == {Path("solvers/cone_program.py")}


def test_only_stored_mentions_earlier_releases():
    words = re.compile(r"\breleas(e|es|ed)\b|format version \d|\b(older|earlier) (model|pickle|file|version)", re.I)
    paths = [path for path in FILES if part_of(path) != "stored"]
    assert [str(path) for path in paths if words.search((ROOT / "torch_clr" / path).read_text(encoding="utf-8"))] == []


def test_no_two_files_share_a_name():
    counts = Counter(path.name for path in FILES if path.name != "__init__.py")
    assert [name for name, count in counts.items() if count > 1] == []


@pytest.mark.parametrize("folder", ["examples", "experiments"])
def test_scripts_use_public_names_only(folder):
    public = {"torch_clr", "torch_clr.cli.main", *(f"torch_clr.{name}" for name in clr.__all__)}
    for name in clr.__all__:
        public |= {f"torch_clr.{name}.{each}" for each in getattr(getattr(clr, name), "__all__", ())}
    for path in (ROOT / folder).glob("*.py"):
        assert {name for name in imported(path) if name.split(".")[0] == "torch_clr"} <= public, path


def test_no_two_classes_share_a_name():
    sources = ((ROOT / "torch_clr" / path).read_text(encoding="utf-8") for path in FILES)
    names = Counter(name for source in sources for name in re.findall(r"(?m)^class (\w+)", source))
    assert [name for name, count in names.items() if count > 1] == []
