"""Seeded problems that the tests of the solvers and of Algorithms 1 and 2 share."""

from functools import partial

import torch

import torch_clr as clr


def draws(seed):
    options = {"generator": torch.Generator().manual_seed(seed), "dtype": torch.float64, "device": "cpu"}
    return partial(torch.randn, **options), partial(torch.rand, **options)


def losses_of(y, z, sizes):
    rows = torch.cat([-z[..., None], y], -1)
    return clr.TermLosses(rows.mT @ rows / y.shape[-2], sizes)


def regular(m=5, d=4, seed=0, rows=12, batch=()):
    normal, uniform = draws(seed)
    y = normal(*batch, m, rows, d)
    return losses_of(y, y @ normal(d) + normal(*batch, m, rows), 0.5 + uniform(*batch, m))


def degenerate(kind, m=6, d=4):
    normal, uniform = draws(1)
    y, sizes = normal(m, 2 if kind == "fewer rows than d" else 10, d), 0.5 + uniform(m)
    z = y @ normal(d) + normal(y.shape[:2])
    match kind:
        case "collinear columns":
            y[..., 0] = y[..., 1] - y[..., 2]
        case "zero column":
            y[..., 1] = 0
        case "columns of many scales":
            y *= torch.logspace(-1, 1, d)
        case "identical terms":
            y[:], z[:] = y[0].clone(), z[0].clone()
        case "empty terms":
            sizes[::2] = 0
        case "sizes of many scales":
            sizes *= torch.logspace(-6, 0, m)
    return losses_of(y, z, sizes)


DEGENERATE = [
    "fewer rows than d",
    "collinear columns",
    "zero column",
    "columns of many scales",
    "identical terms",
    "empty terms",
    "sizes of many scales",
]


def with_outliers(good=8, bad=3, d=3, seed=0):
    """Terms of size 1: the first `good` share a rule near the origin, and each of the rest has a far one."""
    normal, _ = draws(seed)
    y, rules = normal(good + bad, 30, d), 0.3 * normal(d) + 0.05 * normal(good + bad, d)
    rules[good:] = 10 * torch.nn.functional.normalize(normal(bad, d)) * (1 + 0.2 * normal(bad, 1))
    z = (y @ rules[..., None])[..., 0] + 0.1 * normal(good + bad, 30)
    return losses_of(y, z, torch.ones(good + bad, dtype=torch.float64, device="cpu"))


def folded(losses):
    """H and g, as a back end takes them."""
    totals = losses.sums()
    return totals[..., 1:, 1:].clone(), -totals[..., 1:, 0]


def relative_error(found, expected):
    return float(((found - expected).norm() / expected.norm()).detach())
