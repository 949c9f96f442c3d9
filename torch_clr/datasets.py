"""Simulated problems whose answers are known."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from torch_clr.rules.condition import Condition
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_count, require_share

if TYPE_CHECKING:
    import pandas as pd

_ATTEMPTS = 1000


@public("torch_clr.datasets")
@dataclass(frozen=True, eq=False)
class PlantedProblem:
    """Data on the CPU in which `z` is `y @ weights` plus noise wherever `condition` holds.

    Attributes
    ----------
    x : (N, n) bool
    y : (N, d) float64
    z : (N,) float64
    weights : (d,) float64
    condition : Condition
    """

    x: Tensor
    y: Tensor
    z: Tensor
    weights: Tensor
    condition: Condition


@public("torch_clr.datasets")
@dataclass(frozen=True, eq=False)
class PlantedGroups:
    """Rows in G groups, on the CPU. The groups marked in row k of `members` have the coefficients `weights[k]`.

    Attributes
    ----------
    group : (N,) int64
    y : (N, d) float64
    z : (N,) float64
    weights : (K, d) float64
    members : (K, G) bool
    """

    group: Tensor
    y: Tensor
    z: Tensor
    weights: Tensor
    members: Tensor


def planted(
    rows: int = 100_000,
    attributes: int = 7,
    dim: int = 10,
    n_terms: int = 4,
    mu: float = 0.5,
    noise: float = 1.0,
    seed: int = 0,
    *,
    k: int = 2,
) -> PlantedProblem:
    """Simulate the experiment of §4 of the paper: a linear equation on the rows of a random DNF.

    The paper has `noise=10`.

    A random DNF of `n_terms` terms of `k` literals, each with rows that no other covers, holds on `ceil(mu * rows)`
    rows. `y` is uniform in [-1, 1], the weights and the other rows' `z` are uniform in [-10, 10], and `noise` is a
    standard deviation. The condition and the weights don't depend on `rows`, `mu` or `noise`.

    Returns
    -------
    PlantedProblem
        The rows, with the true weights and condition.

    Raises
    ------
    ValueError
        If a number is outside its range, or the attributes can't make such a condition.
    """
    _check(rows, noise)
    for name, count in {"attributes": attributes, "dim": dim, "n_terms": n_terms, "k": k}.items():
        require_count(name, count)
    require_share("mu", mu)
    random = np.random.default_rng(seed)
    condition = _random_condition(random, attributes, n_terms, k)
    return _plant(random, condition, random.uniform(-10, 10, dim), rows, attributes, mu, noise, others=10)


def planted_groups(
    groups: int = 150,
    rows: int = 20,
    dim: int = 10,
    shares: Sequence[float] = (0.3,),
    noise: float = 0.3,
    seed: int = 0,
) -> PlantedGroups:
    """Simulate groups of `rows` rows each. Each of `shares` is the share of the groups that follow one equation.

    Every other group has an equation of its own. Each vector of coefficients has norm 3 and a random direction, `y` is
    standard normal, and `noise` is a standard deviation.

    Returns
    -------
    PlantedGroups
        The rows, with the shared equations and their members.

    Raises
    ------
    ValueError
        If a number is outside its range, or the shares need more groups than there are.
    """
    _check(rows, noise)
    require_count("groups", groups)
    require_count("dim", dim)
    for share in shares:
        require_share("shares", share)
    ends = np.cumsum([math.ceil(share * groups * (1 - 1e-12)) for share in shares])
    if len(ends) and ends[-1] > groups:
        raise ValueError(f"shares must fit into {groups} groups, but {tuple(shares)} take {ends[-1]}")
    random = np.random.default_rng(seed)
    vectors = random.standard_normal((len(ends) + groups, dim))
    vectors *= 3 / np.linalg.norm(vectors, axis=1, keepdims=True)
    kind = np.searchsorted(ends, random.permutation(groups), side="right")
    followed = vectors[np.where(kind < len(ends), kind, len(ends) + np.arange(groups))]
    group = np.arange(groups).repeat(rows)
    y = random.standard_normal((len(group), dim))
    z = (y * followed[group]).sum(1) + noise * random.standard_normal(len(group))
    members = kind == np.arange(len(ends))[:, None]
    return PlantedGroups(*map(torch.from_numpy, (group, y, z, vectors[: len(ends)], members)))


def line(rows: int = 1000, noise: float = 0.1, seed: int = 0) -> PlantedProblem:
    """Simulate a line of slope -1.5 on a quarter of the rows, in a cloud of other rows, with six attributes.

    Returns
    -------
    PlantedProblem
        The rows, with the true weights and condition.

    Raises
    ------
    ValueError
        If a number is outside its range.
    """
    _check(rows, noise)
    random = np.random.default_rng(seed)
    return _plant(random, _random_condition(random, 6, 2, 2), np.array([-1.5]), rows, 6, 0.25, noise, others=2)


def sine(rows: int = 1000, noise: float = 0.1, seed: int = 0) -> PlantedProblem:
    """Simulate `z = sin(y)` on [-π, π], with the attributes `y > -π/2`, `y > 0` and `y > π/2`.

    The condition is the middle half, and the weight is the slope of the best line there, 24/π³.

    Returns
    -------
    PlantedProblem
        The rows, with that weight and condition.

    Raises
    ------
    ValueError
        If a number is outside its range.
    """
    _check(rows, noise)
    random = np.random.default_rng(seed)
    y = random.permutation(np.pi * ((2 * np.arange(rows) + 1) / rows - 1))[:, None]
    x = y > np.array([-np.pi / 2, 0, np.pi / 2])
    z = np.sin(y[:, 0]) + noise * random.standard_normal(rows)
    return _from_arrays(x, y, z, np.array([24 / np.pi**3]), Condition([[(0, True), (2, False)]]))


def rentals(rows: int = 2000, seed: int = 0) -> "pd.DataFrame":
    """Return a simulated table of flats, with numeric, text and Boolean columns and the target `rent`.

    Rent follows a tariff, `180 + 9.5 area + 40 rooms - 12 distance`, in buildings over 40 years old without a
    lift, and in the district "campus". That is about 43% of the rows. Elsewhere it is higher and far less regular.

    Returns
    -------
    pandas.DataFrame
        The columns `area`, `rooms`, `distance`, `age`, `district`, `lift` and `rent`.

    Raises
    ------
    ValueError
        If `rows` is below 1.
    """
    import pandas as pd

    require_count("rows", rows)
    random = np.random.default_rng(seed)
    rooms = random.integers(1, 6, rows)
    area = (18 + 17 * rooms * random.uniform(0.7, 1.3, rows)).round()
    distance = random.uniform(0.5, 14, rows).round(1)
    age = random.integers(1, 81, rows)
    district = random.choice(["campus", "harbour", "hillside", "old town", "station"], rows)
    lift = random.random(rows) < 0.42
    tariff = 180 + 9.5 * area + 40 * rooms - 12 * distance + random.normal(0, 25, rows)
    market = (420 + 15 * area) * np.exp(-distance / 22 + random.normal(0, 0.16, rows))
    rent = np.where(((age > 40) & ~lift) | (district == "campus"), tariff, market).round()
    columns = {"area": area, "rooms": rooms, "distance": distance, "age": age, "district": district, "lift": lift}
    return pd.DataFrame({**columns, "rent": rent})


def _check(rows: int, noise: float) -> None:
    require_count("rows", rows)
    if not 0 <= noise < math.inf:
        raise ValueError(f"noise must be finite and not negative, got {noise!r}")


def _random_condition(random: np.random.Generator, attributes: int, n_terms: int, k: int) -> Condition:
    """Return a random OR of `n_terms` terms of `k` literals, false on some rows, in which no term is redundant.

    A ValueError is raised if many attempts find none.
    """
    if k > attributes:
        raise ValueError(f"k must be at most attributes={attributes}, got {k}")
    probe = torch.from_numpy(random.random((4096, attributes)) < 0.5)
    for _ in range(_ATTEMPTS):
        condition = Condition(
            zip(random.choice(attributes, k, replace=False), random.random(k) < 0.5, strict=True)
            for _ in range(n_terms)
        )
        if [len(term) for term in condition.terms] == [k] * n_terms:
            holds = torch.stack([Condition([term])(probe) for term in condition.terms])
            if (holds & (holds.sum(0) == 1)).any(1).all() and not holds.any(0).all():
                return condition
    raise ValueError(f"n_terms={n_terms} is too many for {attributes} attributes and k={k}: some terms would be idle")


def _plant(
    random: np.random.Generator,
    condition: Condition,
    weights: np.ndarray,
    rows: int,
    attributes: int,
    mu: float,
    noise: float,
    others: float,
) -> PlantedProblem:
    """Simulate `rows` rows, of which the share `mu` meet `condition` and have `z = y @ weights` plus normal noise.

    `noise` is its standard deviation. On the other rows `z` is uniform between `-others` and `others`.
    """
    good = random.permutation(rows) < math.ceil(mu * rows * (1 - 1e-12))
    x = np.empty((rows, attributes), bool)
    waiting = {side: np.flatnonzero(good == side) for side in (True, False)}
    while any(len(places) for places in waiting.values()):
        drawn = random.integers(0, 2, (min(rows + 1024, 2**18), attributes), dtype=bool)
        holds = condition(torch.from_numpy(drawn)).numpy()
        for side, places in waiting.items():
            accepted = drawn[holds == side][: len(places)]
            x[places[: len(accepted)]] = accepted
            waiting[side] = places[len(accepted) :]
    y = random.uniform(-1, 1, (rows, len(weights)))
    z = np.where(good, y @ weights + noise * random.standard_normal(rows), random.uniform(-others, others, rows))
    return _from_arrays(x, y, z, weights, condition)


def _from_arrays(x: np.ndarray, y: np.ndarray, z: np.ndarray, w: np.ndarray, condition: Condition) -> PlantedProblem:
    return PlantedProblem(torch.from_numpy(x), torch.from_numpy(y), torch.from_numpy(z), torch.from_numpy(w), condition)
