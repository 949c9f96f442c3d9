"""Choose among the contenders on rows that their search did not use."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from torch_clr.tabular.search.fit import RobustFit
from torch_clr.tabular.search.literals import Dnf
from torch_clr.tabular.search.problem import EXACT, Problem


class HeldOutSelection(nn.Module):
    """Repeat the search without each fold, and compare the squared errors of its contenders on that fold.

    Parameters
    ----------
    folds : int
    enough_rows : int
        No further fold is run once this many rows were held out.
    """

    def __init__(self, folds: int = 4, enough_rows: int = 2000) -> None:
        super().__init__()
        self.folds, self.enough_rows = folds, enough_rows

    def forward(
        self, problem: Problem, search: Callable[[Problem], list[Dnf]], fit: RobustFit, evidence: Sequence[float]
    ) -> list[int]:
        """The contenders' places, best first. The rows must be in random order.

        Held-out errors are noisy, and always trusting them does worse than never. So the first contender is the
        favourite, and each of the others must beat it by its `evidence`, in standard errors of the difference.
        One with negative evidence goes first unless it is that much worse than the winner. That test is on absolute
        errors with the largest 5% capped, since a few stray rows across a sharp edge would decide a squared error.
        """
        fold = torch.arange(len(problem)) % self.folds
        # A condition that just covers mu of all the rows may cover less of a fold's.
        margin = problem.coverage_error / math.sqrt(self.folds - 1)
        eased = replace(problem, mu=max(problem.mu - margin, problem.mu / 2))
        runs = range(min(self.folds, math.ceil(self.enough_rows * self.folds / len(problem))))
        tested = [_test(eased[fold != index], eased[fold == index], search, fit) for index in runs]
        weight, errors = (torch.cat(parts, 1) for parts in zip(*tested, strict=True))

        asked = torch.tensor(evidence, dtype=torch.float64)
        order = _excess(weight, errors.square(), asked.where(asked >= 0, math.inf), 0).argsort(stable=True).tolist()
        cap = errors.where(weight > 0, torch.nan).nanquantile(0.95, 1, keepdim=True)
        upheld = (asked < 0) & (_excess(weight, errors.minimum(cap), asked, order[0]) < 0)
        return sorted(order, key=lambda place: not upheld[place])


def _excess(weight: Tensor, losses: Tensor, evidence: Tensor, reference: int) -> Tensor:
    """The logarithm of each contender's mean loss over that of the `reference`, plus `evidence` standard errors."""
    share = weight / weight.sum(1, keepdim=True)
    mean = (share * losses).sum(1, keepdim=True)
    influence = (share * (losses / mean - 1)).nan_to_num_()
    standard_error = (influence - influence[reference]).norm(dim=1).clamp(min=1e-3)
    excess = (mean / mean[reference])[:, 0].log() + evidence * standard_error
    return excess.nan_to_num_(math.inf).round(decimals=5)


def _test(
    train: Problem, test: Problem, search: Callable[[Problem], list[Dnf]], fit: RobustFit
) -> tuple[Tensor, Tensor]:
    """For each contender and test row: the row's weight if it is covered, and its absolute error."""
    conditions = search(train)
    fits = {condition: fit(train, train.literals.rows(condition)).weights for condition in dict.fromkeys(conditions)}
    residuals = test.target - torch.stack([fits[condition] for condition in conditions]) @ test.design.T
    return torch.stack([test.literals.rows(each) for each in conditions]) * test.weight, residuals.abs().clamp(
        min=EXACT
    )
