"""Each user loads only the libraries that they need."""

import subprocess
import sys

import pytest

import torch_clr as clr

HEAVY = {"cvxpy", "cvxpylayers", "matplotlib", "pandas", "scipy", "sklearn", "torch"}
FIT = """
import torch_clr as clr
data = clr.datasets.planted(rows=200, attributes=3, dim=2, n_terms=2)
clr.ConditionalLinearRegression(0.5)(data.x, data.y, data.z.requires_grad_()).term_weights.sum().backward()
clr.sketch.lstsq(data.y, data.z), clr.explain.shapley(lambda y: y.sum(1), data.y[0], data.y[1]), clr.theory
"""


@pytest.mark.parametrize(("program", "loaded"), [("import torch_clr", set()), (FIT, {"torch"})], ids=["import", "fit"])
def test_what_is_loaded(program, loaded):
    script = f"{program}\nimport sys; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert HEAVY & set(modules) == loaded


def test_every_public_name_loads_and_no_other():
    assert all(getattr(clr, name).__name__.endswith(name) for name in clr.__all__)
    with pytest.raises(AttributeError, match="no attribute 'Pipeline'"):
        _ = clr.Pipeline
