"""Choose among the contenders on rows that their search did not use."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from torch_clr.tabular.search.fit import RobustFit
from torch_clr.tabular.search.literals import Dnf
from torch_clr.tabular.search.problem import Problem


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
        """
        fold = torch.arange(len(problem)) % self.folds
        # A condition that just covers mu of all the rows may cover less of a fold's.
        margin = problem.coverage_error / math.sqrt(self.folds - 1)
        eased = replace(problem, mu=max(problem.mu - margin, problem.mu / 2))
        runs = range(min(self.folds, math.ceil(self.enough_rows * self.folds / len(problem))))
        tested = [_test(eased[fold != index], eased[fold == index], search, fit) for index in runs]
        weight, squares = (torch.cat(parts, 1) for parts in zip(*tested, strict=True))

        share = weight / weight.sum(1, keepdim=True)
        error = (share * squares).sum(1, keepdim=True)
        influence = (share * (squares / error - 1)).nan_to_num_()
        standard_error = (influence - influence[0]).norm(dim=1)
        score = error[:, 0].log() + torch.tensor(evidence, dtype=torch.float64) * standard_error
        return score.nan_to_num_(math.inf).round(decimals=5).argsort(stable=True).tolist()


def _test(
    train: Problem, test: Problem, search: Callable[[Problem], list[Dnf]], fit: RobustFit
) -> tuple[Tensor, Tensor]:
    """For each contender and test row: the row's weight if it is covered, and its squared error."""
    conditions = search(train)
    fits = {condition: fit(train, train.literals.rows(condition)).weights for condition in dict.fromkeys(conditions)}
    residuals = test.target - torch.stack([fits[condition] for condition in conditions]) @ test.design.T
    return torch.stack([test.literals.rows(each) for each in conditions]) * test.weight, residuals.square() + 1e-14
