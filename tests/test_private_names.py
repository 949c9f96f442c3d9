"""The few private names of other libraries that have no public form. Each may go, and take only its own feature."""

import subprocess
import sys

PROGRAM = """
import argparse, importlib, pkgutil, sys, types
import torch, torch._dynamo
from torch.utils.module_tracker import ModuleTracker

# torch's own code would have moved on to other names, so it is loaded first.
number = torch._C._current_graph_task_id
ModuleTracker.is_bw = property(lambda _: number() != -1)
torch._functorch.eager_transforms.fwAD = types.SimpleNamespace(**vars(torch.autograd.forward_ad))
del torch._C._current_graph_task_id, torch.autograd.forward_ad._set_fwd_grad_enabled, torch._assert_async
del argparse._ActionsContainer
sys.modules["cvxpylayers"] = None

import torch_clr as clr

for module in pkgutil.walk_packages(clr.__path__, "torch_clr."):
    if not module.name.endswith((".__main__", ".cone_program")):
        importlib.import_module(module.name)

torch.manual_seed(0)
x, u = torch.randn(2, 200, 2, dtype=torch.float64)
y, z = torch.stack([u[:, 0], torch.ones(200)], -1), torch.where(x[:, 0] > 0, u[:, 0], 3 * u[:, 1].sin()) + u[:, 1] / 9
columns = clr.Columns(["a", "b"])

def slope(z):
    return clr.ConditionalLinearRegression(0.4, columns=columns)(x, y, z).best.weights[0]

tangent = torch.func.jvp(slope, (z,), (u[:, 1],))[1]
torch.testing.assert_close(tangent, torch.autograd.grad(slope(z.requires_grad_()), z)[0] @ u[:, 1])

layer = clr.ConditionalLinear(columns, 2, 0.4, family="poisson")
layer(x, u.requires_grad_(), z.detach().exp().round()).loss.backward()
assert u.grad.any()
assert layer.eval()(x, u).prediction.isfinite().all()
"""


def test_the_package_imports_searches_and_trains_without_them(tmp_path):
    run = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
