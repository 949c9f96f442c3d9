"""Costs that chance has less say in."""

from dataclasses import replace

import numpy as np
import torch
from sklearn import config_context
from sklearn.tree import ExtraTreeRegressor
from torch import Tensor, nn

from torch_clr.tabular.search.literals import BinnedLiterals
from torch_clr.tabular.search.local import Costs
from torch_clr.tabular.search.problem import Problem

_LEAST_ROWS = 2000
_MAX_COPIES = 7


class SmoothedCosts(nn.Module):
    """Replace each row's squared residual by a forest's estimate of it, and add shaken copies of the rows.

    A search on raw residuals steers around single rows. The forest averages those out. The copies fill the gaps
    between the rows, so that a threshold gains nothing by hugging a costly region or by leaving an empty corner open.

    Parameters
    ----------
    trees, leaf : int
        The size of the forest, and the least rows in a leaf.
    jitter : float
        A copy's cells move by about this many times √N places in their columns' order.
    """

    def __init__(self, trees: int = 32, leaf: int = 2, jitter: float = 0.75) -> None:
        super().__init__()
        self.trees, self.leaf, self.jitter = trees, leaf, jitter

    def forward(self, problem: Problem, errors: Tensor, risk: Tensor, generator: torch.Generator) -> Costs:
        """From the (N,) absolute `errors`. Each row's `risk` is added to its cost, and to its copies' costs."""
        copies = min(max(_LEAST_ROWS // len(problem), 1), _MAX_COPIES)
        bins = problem.literals.bins
        shaken = torch.cat([bins, *(self._shake(problem.literals, generator) for _ in range(copies))], 1)
        cost = self._forest(shaken, errors, problem.weight, generator).square() + risk.repeat(copies + 1)
        weight = problem.weight.repeat(copies + 1)
        counted = nn.functional.pad(problem.weight, (0, copies * len(problem)))
        return Costs(replace(problem.literals, bins=shaken), cost, weight, counted)

    def _forest(self, bins: Tensor, errors: Tensor, weight: Tensor, generator: torch.Generator) -> Tensor:
        """Learn the errors from the first N rows of `bins`, and predict them on all."""
        # On whole numbers, two splits that part the same rows tie exactly, whatever the units of the table.
        scale = (errors.median() + 1e-3 * errors.mean() + 1e-12) / 256
        cells, target = bins.T.float().contiguous().numpy(), (errors / scale).round().numpy()
        random = np.random.RandomState(int(torch.randint(2**31, (), generator=generator)))
        # On small tables, scikit-learn's forest spends longer on its checks than on its trees.
        tree = ExtraTreeRegressor(min_samples_leaf=self.leaf, max_features=0.7, random_state=random)
        total = np.zeros(len(cells))
        with config_context(skip_parameter_validation=True, assume_finite=True):
            for _ in range(self.trees):
                tree.fit(cells[: len(target)], target, weight.numpy(), check_input=False)
                total += tree.predict(cells, check_input=False)
        return scale * torch.from_numpy(total) / self.trees

    def _shake(self, literals: BinnedLiterals, generator: torch.Generator) -> Tensor:
        bins, rows = literals.bins, literals.bins.shape[1]
        order = (bins + torch.rand(bins.shape, generator=generator, dtype=torch.float64)).argsort(1)
        step = torch.randn(bins.shape, generator=generator, dtype=torch.float64) * self.jitter * rows**0.5
        present = bins != literals.missing[:, None]
        # Missing cells sort last. They stay missing, and no other cell moves among them.
        place = (torch.arange(rows) + step).round().long().minimum(present.sum(1, keepdim=True) - 1).clamp(min=0)
        moved = torch.empty_like(bins).scatter_(1, order, bins.gather(1, order.gather(1, place)))
        return moved.where(present & literals.ordered[:, None], bins)
