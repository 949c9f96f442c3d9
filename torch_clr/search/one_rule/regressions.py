"""The problems whose costs are an equation's errors, and conditions together with their held-out errors."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from torch_clr.equations.protocol import Equation, predictions
from torch_clr.search.bins import Ranked
from torch_clr.search.condition_batch import ConditionBatch
from torch_clr.search.problems import CoverProblems, effective_rows
from torch_clr.support.blocks import summed_by

EXACT = 1e-7  # errors below this share of the target's spread all count as the same exact fit
NEAR_COPY = 0.8  # the Jaccard index of the rows of two conditions from which only the better one is kept
_BLOCK_FOLDS = 4  # the folds in which blocks of related rows are held out


@dataclass(frozen=True, eq=False)
class RegressionProblems(CoverProblems):
    """`CoverProblems` in which a row's cost comes from fitting the `equation` to `z` (B, N) on `y` (B, N, d).

    A row's error is the root of its cost, such as an absolute residual or the root of a deviance, over `spread` (B,).

    Attributes
    ----------
    offset : (B, N) or None
        Added to every prediction, on the scale of the family's link.
    blocks : (B, N) int64 or None
        Rows with one label are related, and are held out together.
    """

    equation: Equation
    y: Tensor
    z: Tensor
    offset: Tensor | None
    spread: Tensor
    blocks: Tensor | None

    @cached_property
    def overall_errors(self) -> Tensor:
        """The (B, 1, N) held-out errors of one equation for all rows."""
        return self.held_out_errors(torch.ones_like(self.z[:, None], dtype=torch.bool))

    def held_out_errors(self, covered: Tensor) -> Tensor:
        """Fit each of (B, S, N) sets of rows, and return every row's error as if the fit had not seen that row."""
        y, z, weight = self.y[:, None], self.z[:, None], covered * self.weight[:, None]
        offset = {} if self.offset is None else {"offset": self.offset[:, None]}
        if self.blocks is None:
            return self._errors(self.equation.left_out(y, z, weight, **offset)[1])
        fold = (self.blocks % _BLOCK_FOLDS)[:, None, None]
        seen = fold != torch.arange(_BLOCK_FOLDS, device=fold.device)[:, None]
        each = self.equation.left_out(y, z, (weight[:, :, None] * seen).flatten(1, 2), **offset)[1]
        return self._errors(each.unflatten(1, (-1, _BLOCK_FOLDS)).take_along_dim(fold, 2)[:, :, 0])

    def errors_of(self, coefficients: Tensor) -> Tensor:
        """Return every row's (B, S, N) error under each of S equations with these (B, S, d) coefficients."""
        linear = predictions(self.y[:, None], coefficients)
        return self._errors(linear if self.offset is None else linear + self.offset[:, None])

    def _errors(self, prediction: Tensor) -> Tensor:
        """Return the errors of (B, S, N) linear predictors, clamped so that their sums stay finite and positive."""
        roots = self.equation.costs(prediction, self.z[:, None]).clamp(min=0) ** (1 / self.equation.degree)
        return (roots / self.spread[:, None, None]).nan_to_num(1 / EXACT).clamp(EXACT, 1 / EXACT)


@dataclass(frozen=True, eq=False)
class FittedConditions:
    """S conditions for each of B problems, with the held-out errors of an equation fitted on each one's rows.

    Attributes
    ----------
    covered, errors : (B, S, N)
        The rows on which each holds, and every row's held-out error under its equation.
    starts : (B, S, D)
        The coefficients on the `Design` from which the search for it began.
    valid : (B, S) bool
        False for a place that only pads the batch.
    """

    conditions: ConditionBatch
    covered: Tensor
    errors: Tensor
    starts: Tensor
    valid: Tensor


def related_rows(labels: Tensor | None, weight: Tensor, residuals: Tensor) -> tuple[Tensor | None, Tensor]:
    """Return each row's (B, N) block of related rows, or None without `labels`, and the (B,) effective sample size.

    That size is divided by the design effect: it falls where the `residuals` within a block are correlated.
    """
    rows = effective_rows(weight)
    if labels is None:
        return None, rows
    ranked = Ranked.of(labels[:, None], weight, torch.ones_like(labels[:, :1], dtype=torch.bool))
    # A lone block can't be held out, since nothing would be left to fit. Its rows then stand for themselves.
    blocks = ranked.rank[:, 0].where(ranked.count > 1, (weight > 0).cumsum(-1))
    roots = residuals.sqrt()
    offsets = weight * (roots - (roots * weight).sum(-1, keepdim=True) / weight.sum(-1, keepdim=True))
    by_block = summed_by(blocks, offsets, offsets.shape[1] + 2)
    return blocks, rows / (by_block.square().sum(-1) / offsets.square().sum(-1)).nan_to_num(1).clamp(min=1)


def distinct(
    covered: Tensor, weight: Tensor, among: Tensor, overlap: float | Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Choose in order up to `count` of (B, S, N) sets of rows, passing over near copies of those already chosen.

    Only sets in the mask `among` are chosen. A near copy has a Jaccard index of at least `overlap`, which may differ by
    set, (S,). Returns the (B, count) indices, and the mask of those that are no padding.
    """
    members = covered.double()
    shared = members * weight[:, None] @ members.mT
    own = shared.diagonal(dim1=1, dim2=2)
    unlike = shared * (1 + 1e-12) < overlap * (own[:, None] + own[..., None] - shared)
    problem, places, real = torch.arange(len(own), device=own.device), [], []
    for _ in range(count):
        found, place = among.max(-1)
        among = among & unlike[problem, place]
        places.append(place)
        real.append(found)
    return torch.stack(places, -1), torch.stack(real, -1)
