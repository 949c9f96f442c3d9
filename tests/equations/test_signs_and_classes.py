import copy

import numpy as np
import pytest
import torch
from scipy.optimize import nnls
from sklearn.linear_model import LogisticRegression

from torch_clr.equations import Generalised, LeastSquares, Select
from torch_clr.equations.classes import class_fits
from torch_clr.equations.shrinkage import signed_fit
from torch_clr.losses import TermLosses, gram


def rows(count=80, seed=0):
    generator = torch.Generator().manual_seed(seed)
    y = torch.randn(count, 5, generator=generator, dtype=torch.float64)
    y[:, 1], y[:, 4] = y[:, 1] + y[:, 0], 1
    return (
        y,
        y[:, 0] - 0.7 * y[:, 1] + y[:, 2] + 0.3 * torch.randn(count, generator=generator),
        torch.ones_like(y[:, 0]),
    )


def test_a_signed_fit_is_the_nonnegative_least_squares_of_each_problem():
    random = np.random.default_rng(0)
    y, z = random.normal(size=(50, 30, 8)) @ random.normal(size=(50, 8, 8)), random.normal(size=(50, 30))
    signs = random.choice([-1.0, 1.0], (50, 8))
    matrices = gram(torch.tensor(np.concatenate([-z[..., None], y], -1)))
    found = signed_fit(matrices, torch.zeros(50, 8).double(), torch.tensor(signs)).coefficients.numpy()
    expected = np.array([nnls(each * sign, target)[0] * sign for each, sign, target in zip(y, signs, z, strict=True)])
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("family", ["normal", "poisson"])
@pytest.mark.parametrize("penalty", [0, 2])
def test_signs_and_required_columns_hold_and_gradients_flow(family, penalty):
    y, z, weight = rows()
    z, select = z if family == "normal" else (z / 2).exp(), Select(penalty=penalty, signs=[1, 1, 1, 0, 0], required=[3])
    equation = Generalised(copy.deepcopy(select), family, tolerance=1e-12)
    weights = equation(y, z, weight)
    assert weights[1] == 0 > Generalised(Select(), family)(y, z, weight)[1]
    assert weights[2] > 0 != weights[3]
    inputs = [each.clone().requires_grad_() for each in (y[:, :4], z)]
    assert torch.autograd.gradcheck(
        lambda own, z: equation(torch.cat([own, y[:, 4:]], 1), z, weight), inputs, fast_mode=True
    )


def test_a_fit_from_sums_keeps_the_signs():
    y, z, weight = rows()
    plan = Select(signs=[0, 0, 1, 0, 0]).by_sums(y, z, weight)
    losses = TermLosses.from_sums(gram(torch.cat([z[:, None], y], 1))[None], weight.sum()[None])
    assert plan.solve(losses)[0, 2] == 0 != plan.solve(losses)[0, 0]


@pytest.mark.parametrize("settings", [{"signs": [2]}, {"signs": [1]}, {"required": [5]}, {"required": [-1]}])
def test_bad_constraints_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        Select(**settings)(*rows())


def test_least_squares_by_class_finds_the_multinomial_maximum_likelihood():
    y, z, weight = rows(300)
    labels = torch.bucketize(z + y[:, 3].square(), torch.tensor([0.0, 1.0, 2.0])).double()
    fits = class_fits(LeastSquares(), y[None], labels[None], weight[None], 4)
    expected = LogisticRegression(C=1e12, tol=1e-10).fit(y[:, :4], labels).predict_proba(y[:, :4])
    np.testing.assert_allclose((y @ torch.cat([each.weights for each in fits]).T).softmax(1), expected, atol=1e-4)
