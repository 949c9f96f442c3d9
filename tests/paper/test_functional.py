"""Every cell of the table in docs/guides/gradients.md."""

import re
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad, functional
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap
from torch.testing import assert_close

import torch_clr as clr
from tests.solvers.problems import draws, regular, relative_error
from torch_clr.solvers import StructuredSolver

pytestmark = pytest.mark.filterwarnings(
    "error:There is a performance drop", "ignore:`torch.jit.script", "ignore:The .grad attribute"
)

NORMAL, UNIFORM = draws(1)
LOSSES, BEND, WEIGHTS = regular(3, 4), 0.1 * NORMAL(2, 3, 5, 5), NORMAL(3, 4)
DATA = clr.datasets.planted(rows=120, attributes=2, dim=2, n_terms=1, mu=0.25)
DY, DZ, DW, SOFT = NORMAL(120, 2), NORMAL(120), UNIFORM(120), UNIFORM(120, 2)
REAL = (DATA.x + SOFT).where(DW[:, None] < 0.9, torch.nan)
ON_COLUMNS = {"columns": clr.Columns(2), "max_terms": 1, "list_regression": False}
MATRIX_FREE = StructuredSolver(max_dense_dim=0, tolerance=1e-7)
LISTING, REWEIGHTING = clr.ListRegression(max_levels=1), clr.OutlierReweighting()
GROUPS, GROUPED = clr.datasets.planted_groups(groups=12, rows=8, dim=2, shares=[0.6]), clr.GroupedRegression(0.4, 1)
TERMS = clr.Terms.up_to(2, 2)
POINT = torch.tensor([0.1, 0.2], dtype=torch.float64)


def losses(t):
    return clr.TermLosses(LOSSES.matrices + torch.tensordot(t, BEND @ BEND.mT, 1), LOSSES.sizes + t[0] * WEIGHTS[:, 0])


def rows(t):
    return DATA.y + t[0] * DY, DATA.z + t[1] * DZ, 1 + t[1] * DW


def sdp(layer, t):
    """Three terms in four dimensions, so that Y is singular."""
    solution = layer(losses(t), 0.3 + t[0], 1 + t[1] * DW[:3], t[1] * WEIGHTS[0])
    return torch.cat([solution.weights, solution.ellipsoid]).sin().sum(1)


def reweighting(t):
    return REWEIGHTING(losses(t), WEIGHTS + t[0] * WEIGHTS.sin(), good_mass=3 + t[1]).excess_losses


def search(**settings):
    levels = {} if settings.get("list_regression") is False else {"max_levels": 1}
    return clr.ConditionalLinearRegression(0.4, k=1, max_candidates=2, **levels, **settings)


def pipeline(model, t):
    result = model(DATA.x if model.search.columns is None else REAL, *rows(t))
    return torch.cat([result.weights[0], result.loss[:1], result.coverage[:1]])


def grouped(t):
    return GROUPED(GROUPS.group, GROUPS.y + t[0] * GROUPS.y.sin(), GROUPS.z + t[1] * GROUPS.z.cos()).weights[0]


def trained_layer():
    layer = clr.ConditionalLinear(clr.Columns(2), in_features=2, mu=0.4).double()
    layer(REAL, DATA.y, DATA.z)
    return layer


def evaluated(layer, t):
    out = layer(REAL, *rows(t))
    return torch.cat([out.prediction[:2], out.loss[None]])


CASES = {
    "`Rows.of(...).losses`": lambda t: clr.Rows.of(DATA.x, *rows(t)).losses(TERMS).least_squares()[:, 0],
    "`TermLosses.of_groups`": lambda t: clr.TermLosses.of_groups(DATA.x.sum(1), *rows(t)).least_squares()[:, 0],
    "`SoftRegressionSDP`": partial(sdp, clr.SoftRegressionSDP()),
    "`SoftRegressionSDP`, conjugate gradients": partial(sdp, clr.SoftRegressionSDP(MATRIX_FREE)),
    "`SoftRegressionSDP`, cvxpylayers": partial(sdp, clr.SoftRegressionSDP("cvxpylayers")),
    "`OutlierReweighting`": reweighting,
    "`ListRegression`": lambda t: LISTING(losses(t), 2.0).term_weights.sum(1),
    "`ConditionalLinearRegression`": partial(pipeline, search()),
    "`ConditionalLinearRegression`, real columns": partial(pipeline, search(**ON_COLUMNS)),
    "`GroupedRegression`": grouped,
    "`ConditionalLinear`, in eval mode": partial(evaluated, trained_layer().eval()),
}


def total(f):
    return lambda t: f(t).sum()


@cache
def jacobian(f):
    return functional.jacobian(f, POINT)


def compiled(f):
    torch.compiler.reset()
    t = POINT.clone().requires_grad_()
    # Tracing the backward pass too takes seconds, so one case stands for all there.
    backend = "aot_eager" if f is CASES["`SoftRegressionSDP`"] else "eager"
    value = torch.compile(lambda t: 2 * f(t / 2), backend=backend)(2 * t) / 2
    return torch.cat([value, *torch.autograd.grad(value.sum(), t)])


# Each transform, and the same thing by plain autograd or a loop.
TRANSFORMS = {
    "grad": (lambda f: grad(total(f))(POINT), lambda f: jacobian(f).sum(0)),
    "jacrev": (lambda f: jacrev(f)(POINT), jacobian),
    "jvp": (lambda f: jvp(f, (POINT,), (POINT,))[1], lambda f: jacobian(f) @ POINT),
    "jacfwd": (lambda f: jacfwd(f)(POINT), jacobian),
    "hessian": (lambda f: hessian(total(f))(POINT), lambda f: functional.hessian(total(f), POINT)),
    "vmap": (lambda f: vmap(f)(torch.stack([POINT, 2 * POINT])), lambda f: torch.stack([f(POINT), f(2 * POINT)])),
    "compile": (compiled, lambda f: torch.cat([f(POINT), jacobian(f).sum(0)])),
}


def documented():
    page = (Path(__file__).parents[2] / "docs" / "guides" / "gradients.md").read_text(encoding="utf-8")
    header, _, *lines = re.search(r"(?m)^\| through .*(\n\|.*)*", page)[0].splitlines()
    names = [name.strip("`") for name in header.strip("| ").split(" | ")[1:]]
    table = [line.strip("| ").split(" | ") for line in lines]
    return [(case, name, cell) for case, *cells in table for name, cell in zip(names, cells, strict=True)]


def test_the_table_has_every_case_and_transform():
    assert [cell[:2] for cell in documented()] == [(case, name) for case in CASES for name in TRANSFORMS]


@pytest.mark.parametrize(("case", "name", "cell"), documented())
def test_the_table_is_true(case, name, cell):
    found, expected = TRANSFORMS[name]
    if cell == "no":
        with pytest.raises(NotImplementedError, match=r'leading batch dimension|solver="native"'):
            found(CASES[case])
    else:
        assert cell == "yes"
        # The barrier of Algorithm 2's programs is stiff enough to cost their second derivatives ten digits.
        limit = 1e-4 if (CASES[case], name) == (reweighting, "hessian") else 1e-7
        assert relative_error(found(CASES[case]), expected(CASES[case])) < limit


@pytest.mark.parametrize("case", ["`Rows.of(...).losses`", "`SoftRegressionSDP`"])
def test_transforms_compose(case):
    f, points = total(CASES[case]), torch.stack([POINT, 2 * POINT])
    slopes = torch.stack([functional.jacobian(f, t) for t in points])
    assert_close(vmap(grad(f))(points), slopes)
    assert_close(functional.jacobian(total(vmap(vmap(f))), points[None])[0], slopes)
    assert_close(jacrev(jacfwd(f))(POINT), functional.hessian(f, POINT))


@pytest.mark.parametrize(
    "settings",
    [
        lambda t: ON_COLUMNS | {"equation": clr.equations.LeastSquares(), "list_regression": True},
        lambda t: ON_COLUMNS | {"equation": clr.equations.Ridge(t[0])},
        lambda t: ON_COLUMNS | {"equation": clr.equations.Sparse(1)},
        lambda t: {"list_regression": False, "sketch": 0.5},
        lambda t: {"list_regression": False, "temperature": 0.1},
    ],
    ids=["least squares", "learned ridge", "sparse", "sketched", "relaxed"],
)
def test_both_modes_match_finite_differences_through_each_kind_of_search(settings):
    def f(t):
        return pipeline(search(**settings(t)), t).sum()

    expected = (f(1.00001 * POINT) - f(0.99999 * POINT)) / 2e-5
    assert relative_error(grad(f)(POINT) @ POINT, expected) < 1e-6
    assert relative_error(jvp(f, (POINT,), (POINT,))[1], expected) < 1e-6


def test_dual_tensors_match_finite_differences():
    f = CASES["`SoftRegressionSDP`"]
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(POINT, POINT))).tangent
    assert relative_error(tangent, (f(1.0001 * POINT) - f(0.9999 * POINT)) / 2e-4) < 1e-6


@pytest.mark.parametrize("mapped", range(4))
@pytest.mark.parametrize("x", [DATA.x, SOFT], ids=["boolean", "soft"])
def test_each_argument_of_the_loss_matrices_maps_alone(x, mapped):
    def f(one):
        arguments = [x, *rows(POINT)]
        arguments[mapped] = one
        return clr.Rows.of(*arguments).losses(TERMS).matrices

    own = [x, *rows(POINT)][mapped]
    assert_close(vmap(f)(torch.stack([own, own.flip(0)])), torch.stack([f(own), f(own.flip(0))]))


def test_rows_in_several_blocks(monkeypatch):
    monkeypatch.setattr("torch_clr.support.tensors.BLOCK_ELEMENTS", 1)
    monkeypatch.setattr("torch_clr.support.tensors._LEAST_ROWS", 50)
    f = total(lambda t: clr.Rows.of(SOFT, *rows(t)).losses(TERMS).matrices)
    assert_close(grad(f)(POINT), functional.jacobian(f, POINT))


def test_errors_and_warnings_under_vmap_name_the_item():
    with pytest.raises(ValueError, match=r"trace_penalty\[1\] is -1.0 \(batch item 1\)"):
        vmap(lambda penalty: clr.SoftRegressionSDP()(LOSSES, penalty).weights)(torch.tensor([1.0, -1.0]))
    hurried = clr.SoftRegressionSDP(StructuredSolver(max_steps=1))
    with pytest.warns(clr.FitWarning, match="2 of 2 problems"):
        slopes = vmap(jacfwd(lambda penalty: hurried(LOSSES, penalty).weights))(POINT)
    assert not slopes.any()


def test_what_cannot_work_names_the_way_that_does():
    class Solve(torch.nn.Module):
        def forward(self, penalty):
            return clr.SoftRegressionSDP()(LOSSES, penalty).weights

    with pytest.raises(NotImplementedError, match="hessian"):
        jacfwd(jacfwd(Solve()))(POINT)
    with pytest.raises(NotImplementedError, match="leading batch dimension"):
        vmap(lambda penalty: clr.SoftRegression()(LOSSES, penalty).weights)(POINT)
    with pytest.raises(NotImplementedError, match="leading batch dimension"):
        vmap(lambda mu: search()(DATA.x, DATA.y, DATA.z, mu=mu).loss)(POINT)
    with pytest.raises(NotImplementedError, match="backward"):
        grad(total(partial(evaluated, trained_layer())))(POINT)
    with pytest.raises(RuntimeError, match="to_module"):
        torch.compile(Solve(), backend="eager", fullgraph=True)(POINT)
    with pytest.raises(NotImplementedError, match="to_module"):
        torch.export.export(Solve(), (POINT,))
