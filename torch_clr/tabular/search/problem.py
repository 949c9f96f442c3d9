"""What every stage of the table search works on."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from torch_clr.tabular.search.literals import BinnedLiterals

# A share of the weight may fall this far short of mu through rounding alone.
ROUNDING = 1e-9
# Residuals below this, in the standardised target, all count as the same exact fit.
EXACT = 1e-7


@dataclass(frozen=True, eq=False)
class Problem:
    """Rows, and what is asked of a condition on them.

    Attributes
    ----------
    design : (N, 1 + d)
        A column of ones, and the standardised predictors.
    target, weight : (N,)
        The standardised target, and positive weights.
    """

    literals: BinnedLiterals
    design: Tensor
    target: Tensor
    weight: Tensor
    mu: float
    k: int
    max_terms: int

    def __len__(self) -> int:
        return len(self.target)

    def __getitem__(self, rows: Tensor) -> "Problem":
        return replace(
            self,
            literals=self.literals[rows],
            design=self.design[rows],
            target=self.target[rows],
            weight=self.weight[rows],
        )

    @cached_property
    def needed(self) -> float:
        """The weight that a condition must cover."""
        return self.mu * float(self.weight.sum()) * (1 - ROUNDING)

    @cached_property
    def effective_rows(self) -> float:
        """The number of equally weighted rows that would tell as much."""
        return float(self.weight.sum().square() / self.weight.square().sum())

    @property
    def coverage_error(self) -> float:
        """The standard error of a coverage near mu."""
        return (self.mu * (1 - self.mu) / self.effective_rows) ** 0.5

    @cached_property
    def centred_gram(self) -> Tensor:
        """`gram` of all rows about their mean, so with zeros for the column of ones."""
        whole = self.gram(torch.ones(len(self), dtype=torch.bool))
        return whole - torch.outer(whole[0], whole[0]) / whole[0, 0]

    def gram(self, covered: Tensor) -> Tensor:
        """The weighted Gram matrix of [design, target] on (N,) covered rows."""
        table = torch.cat([self.design, self.target[:, None]], 1)[covered]
        return (table.T * self.weight[covered]) @ table

    def mass(self, covered: Tensor) -> Tensor:
        return (covered * self.weight).sum(-1)

    def mean(self, values: Tensor, covered: Tensor) -> Tensor:
        """The weighted mean of (..., N) values on the covered rows."""
        return (values.where(covered, 0) * self.weight).sum(-1) / self.mass(covered)

    def distinct(self, covered: Tensor, overlap: float, count: int) -> list[int]:
        """The first `count` of (S, N) sets of rows whose Jaccard index with each one before is below `overlap`."""
        shared = (covered * self.weight) @ covered.double().T
        alike = (shared >= overlap * (shared.diag() + shared.diag()[:, None] - shared)).tolist()
        kept: list[int] = []
        for place, row in enumerate(alike):
            if len(kept) < count and not any(row[other] for other in kept):
                kept.append(place)
        return kept


def first_least(values: Tensor) -> int:
    """The place of the least logarithm. The first of those that differ by rounding wins, whatever the units."""
    return int((values.flatten() <= values.min() + 1e-6).byte().argmax())
