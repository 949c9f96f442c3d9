"""The default equations of the segments: shrunk towards the equation of all rows, and then shortened."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.intercept import diagonal
from torch_clr.equations.subsets import PENALTY, Price, chosen_mask
from torch_clr.losses import solve
from torch_clr.segmented.shrunk_fits import LINK_PRECISION, Fits, Grouped, StepSums, centred, limited, stepped
from torch_clr.segmented.standardising import Standardised

# A slope must save one dispersion for every so many rows of the table, within these bounds.
_LARGE, _SLOPE_PRICES = 2000, (0.3, 1.2)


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
    choice : (S, d - 1) bool and (S,) bool, or None
        The slopes that are kept, and the equations that are fitted directly: see `_Forms`.
    """

    fits: Fits
    parent: Fits
    is_quadratic: bool
    select: bool
    most: int | None
    keeps_totals: bool
    choice: tuple[Tensor, Tensor] | None = None

    @classmethod
    def of(
        cls, rows: Standardised, segments: Grouped, select: bool, most: int | None, keeps_totals: bool
    ) -> "SegmentEquations":
        is_quadratic, count = rows.family.is_quadratic, segments.groups.count
        steps, parent = 3 if is_quadratic else 5, segments.constant()
        if count > 1:
            everyone = Grouped.of(rows, rows.weight[None] > 0)
            parent = everyone.fitted(everyone.constant(), steps).repeated(count)
        fits = segments.fitted(parent, steps)
        equations = cls(fits, parent, is_quadratic, select, most, keeps_totals)
        for _ in range(1 if is_quadratic else 3):
            equations = equations.stepped(segments.sums(equations.fits.weights))
        return equations

    def stepped(self, sums: StepSums) -> "SegmentEquations":
        """After a Newton step, from `sums` at the present weights. It chooses the slopes unless there is a `choice`."""
        fits, before = stepped(sums, self.fits, self.parent, self.is_quadratic), self.fits.weights
        products, means = centred(sums.matrices / fits.unit[:, None, None])
        slopes, choice = fits.weights[:, 1:], self.choice
        if self.select or self.most is not None:
            gram = _without_rounding(products[:, :-1, :-1], sums.matrices[:, 1:-1, 1:-1] / fits.unit[:, None, None])
            ridge = fits.noise[:, None] * (0.0 if self.is_quadratic else LINK_PRECISION)
            forms = _Forms(gram, gram @ slopes[..., None], gram @ before[:, 1:, None] + products[:, :-1, -1:], ridge)
            if choice is None:
                with torch.no_grad():
                    choice = self._chosen(forms, fits, sums.rows)
            slopes = forms.slopes(*choice)
        if self.keeps_totals:
            means = sums.balance[:, 1:] / sums.balance[:, :1].where(sums.balance[:, :1] != 0, 1)
        level = means[:, -1:]
        if not self.is_quadratic:
            level = limited(pad(level, (0, slopes.shape[-1])), sums)[:, :1]
        level = before[:, :1] + level - (means[:, :-1] * (slopes - before[:, 1:])).sum(-1, keepdim=True)
        return replace(self, fits=replace(fits, weights=torch.cat([level, slopes], -1)), choice=choice)

    def _chosen(self, forms: "_Forms", fits: Fits, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The slopes that imitate the long equation or, where a few fit the rows about as well, those few."""
        long, price = fits.weights[:, 1:], (rows.sum() / _LARGE).clamp(*_SLOPE_PRICES)
        explained, unexplained = -forms.cost(long), fits.noise * (rows - 1 - fits.freedom).clamp(min=1)

        def subset(squares: Tensor, pull: Tensor, price: Price) -> Tensor:
            top = torch.cat([squares[:, None, None], pull.mT], -1)
            matrices = torch.cat([top, torch.cat([pull, forms.gram], -1)], -2)
            return chosen_mask(matrices, price, self.most or long.shape[-1], revisions=4)

        # Imitation reads its target's sum of squares only as a scale, which must exceed what can be explained.
        scale = 2 * ((long[:, None] @ forms.imitated)[:, 0, 0] + fits.noise * rows)
        if not self.select:
            return subset(scale, forms.imitated, Price()), torch.zeros_like(rows, dtype=torch.bool)
        candidates = (diagonal(forms.gram) > 0).sum(-1).double()
        strict = Price(penalty=PENALTY, rows=rows, candidates=candidates)
        few = subset(explained.clamp(min=0) + unexplained, forms.observed, strict)
        count, lost = few.sum(-1), forms.cost(forms.slopes(few, rows > 0)) + explained
        # With about as many candidates as rows, the long equation fits the noise, and so understates it.
        crowding = (candidates / rows).clamp(max=1)
        noise = fits.noise.lerp(fits.noise.maximum((unexplained + lost) / (rows - 1 - count).clamp(min=1)), crowding)
        # Akaike's criterion would allow 2 for each slope saved. Noisy rows tend to hide many weak slopes, and get 1.
        allowed = 1 + (explained / (explained + fits.noise * rows)).clamp(0, 1) ** 8 + crowding / 2
        is_direct = (lost < allowed * noise * (fits.freedom - count)) & (rows > 3 * count)
        return few.where(is_direct[:, None], subset(scale, forms.imitated, Price(price * noise))), is_direct


@dataclass(frozen=True, eq=False)
class _Forms:
    """The two ways to fit S short equations, which share the (S, d - 1, d - 1) centred `gram` of the predictors.

    One imitates the long equation's predictions, and so inherits its shrinkage. The other fits the rows directly.

    Attributes
    ----------
    imitated, observed : (S, d - 1, 1)
        The products of the predictors with the long equation's predictions, and with the working response.
    ridge : (S, 1)
        That of a direct fit.
    """

    gram: Tensor
    imitated: Tensor
    observed: Tensor
    ridge: Tensor

    def slopes(self, kept: Tensor, is_direct: Tensor) -> Tensor:
        gram = self.gram + torch.diag_embed((self.ridge * is_direct[:, None]).expand(kept.shape))
        pull = self.observed.where(is_direct[:, None, None], self.imitated)
        return solve(gram * (kept[:, :, None] & kept[:, None]), pull * kept[..., None])[..., 0]

    def cost(self, slopes: Tensor) -> Tensor:
        """(S,): the sum of squared residuals, less that without slopes."""
        return (slopes[:, None] @ (self.gram @ slopes[..., None] - 2 * self.observed))[:, 0, 0]


def _without_rounding(products: Tensor, uncentred: Tensor) -> Tensor:
    """Sums about the means, with exact zeros for the predictors that are constant."""
    varies = diagonal(products) > 1e-11 * diagonal(uncentred)
    return products * (varies[:, :, None] & varies[:, None])
