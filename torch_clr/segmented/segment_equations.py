"""The default equations of the segments: shrunk towards the equation of all rows, and then shortened."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.intercept import diagonal
from torch_clr.equations.subsets import Price, chosen_mask
from torch_clr.losses import solve
from torch_clr.segmented.shrunk_fits import Fits, Grouped, StepSums, centred, limited, stepped
from torch_clr.segmented.standardising import Standardised
from torch_clr.support.records import map_tensors

_LARGE = 1500  # more rows than this don't lower the share of the noise that a slope must explain


@dataclass(frozen=True, eq=False)
class SegmentEquations:
    """S equations on standardised rows, with what a further Newton step needs. All is differentiable.

    Attributes
    ----------
    select : bool
        Whether a slope must earn its place.
    most : int or None
        The most slopes in an equation.
    keeps_totals : bool
        Whether the intercepts make each segment's predicted total equal its observed one.
    kept : (S, d - 1) bool or None
        The slopes that have been chosen.
    """

    fits: Fits
    parent: Fits
    is_quadratic: bool
    select: bool
    most: int | None
    keeps_totals: bool
    kept: Tensor | None = None

    @classmethod
    def of(
        cls, rows: Standardised, segments: Grouped, select: bool, most: int | None, keeps_totals: bool
    ) -> "SegmentEquations":
        is_quadratic, count = rows.family.is_quadratic, segments.groups.count
        parent = segments.constant() if count == 1 else None
        if parent is None:
            everyone = Grouped.of(rows, rows.weight[None] > 0)
            root = everyone.fitted(everyone.constant(), 3 if is_quadratic else 5)
            parent = map_tensors(lambda values: values.expand(count, *values.shape[1:]), root)
        fits = segments.fitted(parent, 3 if is_quadratic else 5)
        equations = cls(fits, parent, is_quadratic, select, most, keeps_totals)
        for _ in range(1 if is_quadratic else 3):
            equations = equations.stepped(segments.sums(equations.fits.weights))
        return equations

    def stepped(self, sums: StepSums) -> "SegmentEquations":
        """After a Newton step, from `sums` at the present weights. It chooses the slopes unless they are `kept`."""
        fits, before = stepped(sums, self.fits, self.parent, self.is_quadratic), self.fits.weights
        products, means = centred(sums.matrices / fits.unit[:, None, None])
        slopes, kept = fits.weights[:, 1:], self.kept
        if self.select or self.most is not None:
            # The short equation imitates the long one's predictions, and so inherits its shrinkage.
            gram = _without_rounding(products[:, :-1, :-1], sums.matrices[:, 1:-1, 1:-1] / fits.unit[:, None, None])
            pull = gram @ slopes[..., None]
            kept = self._chosen(gram, pull, fits, sums.rows) if kept is None else kept
            slopes = solve(gram * (kept[:, :, None] & kept[:, None]), pull * kept[..., None])[..., 0]
        if self.keeps_totals:
            means = sums.balance[:, 1:] / sums.balance[:, :1].where(sums.balance[:, :1] != 0, 1)
        level = means[:, -1:]
        if not self.is_quadratic:
            level = limited(pad(level, (0, slopes.shape[-1])), sums)[:, :1]
        level = before[:, :1] + level - (means[:, :-1] * (slopes - before[:, 1:])).sum(-1, keepdim=True)
        return replace(self, fits=replace(fits, weights=torch.cat([level, slopes], -1)), kept=kept)

    def _chosen(self, gram: Tensor, pull: Tensor, fits: Fits, rows: Tensor) -> Tensor:
        explained = fits.weights[:, None, 1:] @ pull + (fits.noise * rows)[:, None, None]
        matrices = torch.cat([torch.cat([explained, pull.mT], -1), torch.cat([pull, gram], -1)], -2).detach()
        price = 1.0 * self.select * fits.noise * (rows / _LARGE).clamp(min=1)
        return chosen_mask(matrices, Price(price.detach()), self.most or gram.shape[-1], revisions=4)


def _without_rounding(products: Tensor, uncentred: Tensor) -> Tensor:
    """Sums about the means, with exact zeros for the predictors that are constant."""
    varies = diagonal(products) > 1e-11 * diagonal(uncentred)
    return products * (varies[:, :, None] & varies[:, None])
