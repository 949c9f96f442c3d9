"""Where Moreau has no build, the package installs without it, and only the cvxpylayers back end is missing."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROGRAM = """
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys(["cvxpy", "cvxpylayers", "diffcp", "moreau"]))
import torch_clr as clr
from torch_clr.cli import main

for module in pkgutil.walk_packages(clr.__path__, "torch_clr."):
    if not module.name.endswith((".__main__", ".cone_program")):
        importlib.import_module(module.name)

data = clr.datasets.planted(rows=200, attributes=3, dim=2, n_terms=2)
clr.ConditionalLinearRegression(0.5)(data.x, data.y, data.z.requires_grad_()).term_weights.sum().backward()
print("gradient:", bool(data.z.grad.any()))
try:
    clr.ConditionalLinearRegression(0.5, solver="cvxpylayers")(data.x, data.y, data.z)
except ModuleNotFoundError as error:
    print("refused:", error)

clr.datasets.rentals(rows=150).to_csv("rentals.csv", index=False)
fit = ["fit", "rentals.csv", "--target", "rent", "--quick"]
print("statuses:", main(fit), main([*fit, "--solver", "cvxpylayers"]))
"""


def test_the_default_solver_runs_and_the_other_says_what_it_lacks(tmp_path):
    run = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "gradient: True" in run.stdout
    assert 'refused: the solver "cvxpylayers" needs' in run.stdout
    assert "statuses: 0 1" in run.stdout
    assert run.stderr.splitlines()[-1].startswith('torch-clr: error: the solver "cvxpylayers" needs')


@pytest.mark.parametrize(
    ("platform", "machine", "python", "has_moreau"),
    [
        ("linux", "x86_64", "3.11", True),
        ("linux", "x86_64", "3.13", True),
        ("linux", "aarch64", "3.13", False),
        ("darwin", "arm64", "3.13", True),
        ("darwin", "x86_64", "3.13", False),
        ("linux", "x86_64", "3.14", False),
        ("win32", "AMD64", "3.13", False),
    ],
)
def test_moreau_is_required_only_where_it_is_built(platform, machine, python, has_moreau):
    project = tomllib.loads(Path(__file__).parents[2].joinpath("pyproject.toml").read_text(encoding="utf-8"))["project"]
    listed = [
        *project["dependencies"],
        *(each for extra in project["optional-dependencies"].values() for each in extra),
    ]
    system = {"sys_platform": platform, "platform_machine": machine, "python_version": python}
    required = [each for each in map(Requirement, listed) if not each.marker or each.marker.evaluate(system)]
    plain = {each.name for each in required if not each.extras}
    assert ("moreau" in plain) == ("cvxpylayers" in plain) == has_moreau
    # An extra that a marker switched off would install nothing, without a word.
    assert {extra for each in required if each.name == "moreau" for extra in each.extras} == {"cuda12", "cuda13"}
