"""Every term of at most two literals, each with its own least-squares fit."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torch_clr.tabular.search.literals import Dnf, dnf
from torch_clr.tabular.search.problem import Problem

_BLOCK = 2**23
_SCREENING_ROWS = 4000


@dataclass(frozen=True, eq=False)
class Pairs:
    """Terms in order of their own mean squared error: (P, 2) `literals`, and (P,) `mass` and `error`."""

    literals: Tensor
    mass: Tensor
    error: Tensor

    def condition(self, place: int) -> Dnf:
        return dnf(tuple(self.literals[place].tolist()))

    def __getitem__(self, places: Tensor) -> "Pairs":
        return Pairs(self.literals[places], self.mass[places], self.error[places])


class PairFits(nn.Module):
    """Fit every AND of two coarse literals that holds on enough rows.

    Parameters
    ----------
    max_work : float
        The floating-point operations to spend. A table that needs more keeps only the columns whose single literals
        fit best, and then the best pair is no longer exact.
    """

    def __init__(self, max_work: float = 2e11) -> None:
        super().__init__()
        self.max_work = max_work

    def work(self, problem: Problem, literals: int | None = None) -> float:
        """Roughly, the operations that all pairs take."""
        count = int(problem.literals.coarse.sum()) if literals is None else literals
        width = problem.design.shape[1] + 1
        # Small factorisations run far below the speed of matrix products.
        return count**2 * width**2 * (len(problem) / 28 + 2 * width + 100)

    def forward(self, problem: Problem, least_mass: float, effort: float = 1.0) -> Pairs:
        literals = problem.literals.coarse.nonzero()[:, 0]
        if problem.k == 1:
            return _fit(problem, literals, least_mass, alone=True)
        if self.work(problem) > effort * self.max_work:
            some = problem[torch.arange(min(len(problem), max(_SCREENING_ROWS, 16 * problem.design.shape[1])))]
            singles = _fit(some, literals, least_mass * float(some.weight.sum() / problem.weight.sum()), alone=True)
            column = problem.literals.column
            best = torch.full((len(problem.literals.bins),), torch.inf, dtype=torch.float64)
            best.scatter_reduce_(0, column[singles.literals.amax(1)], singles.error, "amin")[0] = 0
            room = max(int((effort * self.max_work / self.work(problem, 1)) ** 0.5), 16)
            literals = literals[best[column[literals]].argsort(stable=True)[:room]].sort().values
        return _fit(problem, literals, least_mass, alone=False)


def _fit(problem: Problem, literals: Tensor, least_mass: float, alone: bool) -> Pairs:
    width = problem.design.shape[1] + 1
    upper = torch.triu_indices(width, width)
    unpack = torch.zeros(width, width, dtype=torch.long)
    unpack[upper[0], upper[1]] = unpack[upper[1], upper[0]] = torch.arange(upper.shape[1])
    found = []
    for pairs, grams in _grams(problem, literals, upper, alone):
        large = (grams[:, 0] >= least_mass) & (pairs[:, 0] >= pairs[:, 1])
        errors = [
            _error(some.index_select(1, unpack.flatten()).view(-1, width, width))
            for some in grams[large].split(max(_BLOCK // width**2, 1))
        ]
        found.append((pairs[large], grams[large, 0], torch.cat(errors)))
    every = Pairs(*map(torch.cat, zip(*found, strict=True)))
    # Errors that differ by rounding tie, and then the term with more rows wins, or else the shorter one.
    every = every[every.literals[:, 1].clamp(max=1).argsort(stable=True)]
    every = every[every.mass.float().argsort(descending=True, stable=True)]
    return every[every.error.clamp(min=1e-9).log().round(decimals=5).argsort(stable=True)]


def _grams(problem: Problem, literals: Tensor, upper: Tensor, alone: bool) -> Iterator[tuple[Tensor, Tensor]]:
    """For each column, the pairs of its literals with those before, and their packed Gram matrices.

    A column's literals cut the rows into a few cells. Each row is summed once, into its cell, and the cells add up to
    the literals. That saves a factor of seven over one sum for each literal.
    """
    binned = problem.literals
    holds, columns = binned.holds(literals).T.contiguous(), binned.column[literals]
    table = torch.cat([problem.design, problem.target[:, None]], 1) * problem.weight.sqrt()[:, None]
    step = max(_BLOCK // upper.shape[1], 1)
    products = _products(table) if len(table) <= step else None

    def cell_sums(rows: Tensor, partners: int) -> Tensor:
        if partners == 1:
            return (table[rows].T @ table[rows])[None, upper[0], upper[1]]
        total = table.new_zeros(partners, upper.shape[1])
        for some in rows.split(step):
            part = _products(table[some]) if products is None else products.index_select(0, some)
            total.addmm_(holds[some, :partners].double().T, part)
        return total

    for column in columns.unique().tolist():
        own = (columns == column).nonzero()[:, 0]
        partners = 1 if alone else int(own[-1]) + 1
        bins, order = binned.bins[column].sort(stable=True)
        changes = torch.nn.functional.pad(bins.diff() > 0, (1, 0), value=True).nonzero()[:, 0]
        patterns, runs = holds[order[changes]][:, own].unique_consecutive(dim=0, return_counts=True)
        cells = [cell_sums(rows, partners) for rows in order.tensor_split(changes[runs.cumsum(0)[:-1]])]
        grams = patterns.double().T @ torch.stack(cells).flatten(1)
        yield torch.cartesian_prod(literals[own], literals[:partners]), grams.view(-1, upper.shape[1])


def _products(table: Tensor) -> Tensor:
    """The upper triangle of each row's outer product."""
    return torch.cat([table[:, i, None] * table[:, i:] for i in range(table.shape[1])], 1)


def _error(grams: Tensor) -> Tensor:
    """The mean squared residual: the last pivot of the Cholesky factor, squared, over the mass."""
    mass = grams[:, 0, 0].clone()
    grams.diagonal(dim1=1, dim2=2).mul_(1 + 1e-11).add_(1e-12 * mass[:, None])
    factor, failed = torch.linalg.cholesky_ex(grams)
    return (factor[:, -1, -1].square() / mass).where(failed == 0, torch.inf)
