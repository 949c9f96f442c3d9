"""The method behind `Select`: choose terms and blocks, shrink them, and weigh the rows by what their residuals show."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.candidates import Basis, Candidates
from torch_clr.equations.outliers import NORMAL_RATIO, huber_weights, outlying_targets
from torch_clr.equations.protocol import Equation, predictions, weighted_mean
from torch_clr.equations.shrinkage import (
    Block,
    Category,
    Penalties,
    Regression,
    Solution,
    first_blocks,
    revised_blocks,
    unexplained_factor,
)
from torch_clr.equations.subsets import PENALTY, Price, chosen_slots
from torch_clr.support.tensors import map_tensors, quotient

MAX_TERMS = 120
# A search's rough equation has few terms, for speed. A long table gets more, or its rule would shun the rows
# that the omitted terms fit.
_ROUGH_TERMS, _MOST_ROUGH_TERMS, _ROWS_A_ROUGH_TERM = 24, 64, 250
_ROUNDS = 3  # of choosing terms and reweighting rows
_REVISIONS = 8  # how often the last round may drop or exchange a chosen term
_EARLY_UPDATES, _UPDATES = 1, 3  # of the penalties, in the earlier rounds and in the last
_POOLING, _POOLING_OF_ALL = 0.1, 1.0  # see `Regression.updated`: for chosen terms, and for a fit that takes all
_HUBER = 2.0  # a row whose residual is past this many standard deviations weighs less
_LENT_ROWS = 10.0  # the weight of all rows' noise in the estimate of a segment's noise
_LEAST_NOISE = 1e-6  # the least variance of a segment's noise, as a share of that of all rows
_EVIDENT = 2.0  # standard errors by which the full weights must predict better than the trimmed weights
# On a log or logit scale, a standardised slope is seldom large: this is added to the inverse of its prior variance.
_LINK_PRECISION = 10.0
_USUAL_SIZE = 4.0  # on such a scale, the sum of the squared standardised slopes up to which the priors hold in full
# Events and counts mostly have many weak effects, which that prior shrinks, so a term pays this share of the penalty.
_LINK_PENALTY = 0.5


@dataclass(frozen=True, eq=False)
class FittedTerms:
    """A `solution`, with its (..., N) residuals in the fit and as if each row had been left out of the fit.

    The (..., S) `shifts` are added to the segments' intercepts, and the residuals allow for them.
    """

    solution: Solution
    residuals: Tensor
    left_out: Tensor
    shifts: Tensor


@dataclass(frozen=True, eq=False)
class Selection:
    """The terms that were chosen for some `rows`, as a `basis`, and their fit, `estimate`.

    Attributes
    ----------
    regression : Regression
        The regression of the last round, with the blocks that earned their place.
    kept : (..., N) bool
        The rows that are fitted.
    weight, damping : (..., N)
        Each row's trimmed weight times its segment's precision, and Huber's factor on that weight.
    precisions : (..., S)
        The inverse of each segment's noise variance, on any scale.
    """

    rows: Candidates
    basis: Basis
    regression: Regression
    estimate: FittedTerms
    kept: Tensor
    weight: Tensor
    damping: Tensor
    precisions: Tensor

    def equations(self) -> Tensor:
        """Return each segment's whole equation, (..., S, d)."""
        coefficients, shifts = self.estimate.solution.coefficients, self.estimate.shifts / self.rows.level
        moved = coefficients + pad(shifts, (0, coefficients.shape[-1] - shifts.shape[-1]))
        return self.rows.equations(self.basis, moved)

    def refitted(self, z: Tensor, mass: Tensor, leaves_out: bool) -> "Selection":
        """Return the same terms under the same penalties, fitted to another (..., N) target and mass of the rows.

        Unless `leaves_out` is set, the leave-one-out residuals are not worked out, and the ordinary ones stand for
        them.
        """
        z = z - self.rows.origin * predictions(self.rows.y, self.rows.intercept.double())
        regression = replace(self.regression, z=z, mass=mass)
        residuals = regression.residuals(solution := regression.solved(self.estimate.solution.penalties))
        left_out = regression.left_out(solution, residuals) if leaves_out else residuals
        estimate = FittedTerms(solution, residuals, left_out, self.estimate.shifts)
        return replace(self, regression=regression, estimate=estimate)


class Selector(Equation):
    """The base class of `Select`, which holds its method. The `_categories` are offered as blocks."""

    max_predictors: int | None
    penalty: float
    extrapolate: bool
    recentre: bool
    plain: tuple[int, ...] | None
    signs: tuple[int, ...] | None
    required: tuple[int, ...]
    _categories: Sequence[Category] = ()
    _is_rough = False
    _link_precision = _LINK_PRECISION

    def _selection(self, rows: Candidates) -> Selection:
        """Choose the terms, and then fit them with the rows' weights that predict best."""
        if self._is_rough:
            found = self._chosen(rows, rows.trimmed, reweights=True)
            return replace(found, estimate=self._estimate(found, found.weight * found.damping))
        found = self._chosen(rows, self._without_outlying_targets(rows), reweights=True)
        damped = self._centred(found, found.regression, found.estimate.solution)
        best = _better(self._estimate(found, found.weight), damped, found.weight, margin=0)
        if (rows.trimmed < rows.share * (1 - 1e-9)).any():
            full = rows.share * found.kept * rows.of_rows(found.precisions)
            best = _better(best, self._estimate(found, full), full, _EVIDENT)
        return replace(found, estimate=best)

    def _for_newton_steps(self, rows: Candidates, curvature: Tensor, least_ridge: Tensor) -> Selection:
        """Return the terms and the penalties to hold during IRLS, chosen on a working response. No row is damped.

        `curvature` (..., N) holds the IRLS weights, and `least_ridge` is as in `Equation.held`.
        """
        weight = rows.trimmed * curvature
        if not self._is_rough:
            # Counts often vary more where they are large, and those rows decide the slopes: the evidence is then less.
            first = self._with(_is_rough=True)._chosen(rows, weight, reweights=False)
            pearson = curvature * first.estimate.residuals.square() * first.kept
            usual = weighted_mean(pearson, rows.trimmed)
            dispersion = quotient(weighted_mean(pearson, weight), usual)
            rows.count = rows.count / dispersion.clamp(min=1)
        penalty = self.penalty * (1 if self._is_rough else _LINK_PENALTY)
        found = self._with(penalty=penalty)._chosen(rows, weight, reweights=False)
        # The curvature vanishes as slopes run off, in a category with no events or in all rows if the classes can be
        # separated. The least penalty must not follow the curvature.
        solution, blocks = found.estimate.solution, len(found.regression.blocks)
        variances = replace(found.regression, mass=rows.mass(rows.trimmed * found.kept)).variances
        # Both priors give way where the rows show far larger slopes, as a contrast of correlated columns needs.
        size = (solution.coefficients.square() * variances).sum(-1, keepdim=True)
        relief = (size / _USUAL_SIZE).clamp(min=1)
        least = least_ridge * rows.count * ((variances > 0).sum(-1, keepdim=True) + blocks) / relief
        # A rough choice is made at the constant fit, whose residuals would overstate the noise.
        noise = solution.loss.clamp(min=0) / rows.count * (not self._is_rough)
        terms = solution.penalties.terms + self._link_precision * noise * variances / relief
        of_blocks = solution.penalties.blocks.maximum(least) if blocks else solution.penalties.blocks
        solution = replace(solution, penalties=Penalties(terms.maximum(least * variances), of_blocks))
        return replace(found, estimate=replace(found.estimate, solution=solution))

    def _without_outlying_targets(self, rows: Candidates) -> Tensor:
        """Return `rows.trimmed`, the rows' weights, with 0 for each outlying target that seems to be a mistake.

        A target is kept if its row has an outlying cell that is taken to be real, or if the other rows predict it
        roughly.
        """
        has_far_cell = (rows.outlying & ~rows.doubtful)[..., 1:, :].any(-2)
        if not (is_suspect := outlying_targets(rows.z, rows.trimmed) & ~has_far_cell).any():
            return rows.trimmed
        missed = self._chosen(rows, rows.trimmed, reweights=False).estimate.left_out
        return rows.trimmed * ~(is_suspect & (missed.abs() > rows.z.abs() / 2))

    def _chosen(self, rows: Candidates, given: Tensor, reweights: bool) -> Selection:
        """Choose terms and blocks in a few rounds, on rows with the (..., N) weights `given`, and fit them.

        With `reweights`, each round's residuals give the next round its Huber weights and its segments' precisions. The
        first round leaves out the rows with any doubtful cell, and the others only those with one in a chosen term.
        """
        categories = () if self._is_rough else self._categories
        blocks: Sequence[Block] = first_blocks(categories, given)
        weight, kept, noise = given, ~rows.doubtful.any(-2), _Noise.unknown(rows)
        for remaining in reversed(range(1 if self._is_rough else _ROUNDS if reweights or categories else 2)):
            factor = weight * noise.damping * rows.of_rows(noise.precisions)
            slots = self._slots(rows, rows.mass(factor * kept), blocks, noise, not (remaining or self._is_rough))
            basis, kept = rows.basis(slots, limited=not self.extrapolate)
            kept = kept & ~rows.doubtful[..., 0, :] & (given > 0)
            columns, mass = basis.columns(rows.y, rows.members), rows.mass(factor * kept)
            others = blocks, noise.added_loss(rows, mass), *self._constraints(basis)
            regression = Regression(columns, rows.z, mass, rows.members.shape[-2], *others)
            solution = self._shrunk(regression, 0 if self._is_rough else _EARLY_UPDATES if remaining else _UPDATES)
            left_out = residuals = regression.residuals(solution)
            if categories:
                inside, effects = rows.scopes @ rows.members > 0, regression.effects(solution)
                rated = [
                    replace(each, penalty=own) for each, own in zip(blocks, solution.penalties.blocks, strict=True)
                ]
                blocks = revised_blocks(categories, rated, effects, residuals, mass, inside, may_enter=remaining > 0)
                weight = given * unexplained_factor(categories, blocks, inside)
            if not reweights:
                left_out = regression.left_out(solution, residuals) if not (remaining or self._is_rough) else residuals
            elif remaining or self._is_rough:
                noise = noise.updated(rows, regression.left_out(solution, residuals), weight * kept)
        if len(blocks) < len(regression.blocks):
            solution = self._shrunk(regression := replace(regression, blocks=blocks), _UPDATES)
        estimate = FittedTerms(solution, residuals, left_out, torch.zeros_like(noise.precisions))
        weight = weight * kept * rows.of_rows(noise.precisions)
        return Selection(rows, basis, regression, estimate, kept, weight, noise.damping, noise.precisions)

    def _slots(self, rows: Candidates, mass: Tensor, blocks: Sequence[Block], noise: "_Noise", revises: bool) -> Tensor:
        """Select terms on rows with the weights `mass`, and return their indices as `Covariances` numbers them.

        The indices are (..., K), with 0 for an empty slot. A term is rated by what it adds to the `blocks`. With
        `revises`, a chosen term may also be dropped or exchanged.
        """
        dim, most = rows.y.shape[-1], self.max_predictors
        takes_all = not self.penalty and (most is None or most >= dim)
        every = torch.arange(1, dim + 1, device=mass.device) * ~rows.intercept
        if takes_all and len(rows.scopes) == 1:
            return every
        # These columns are in the shared equation, and only the other terms must earn their place.
        given = every if takes_all else every[..., list(self.required)]
        covariances, price = rows.covariances(mass, blocks), Price()
        if self.penalty or takes_all:
            # A derived column pays one more penalty, and so does a term that holds in one segment only.
            is_plain = torch.zeros_like(rows.centre.flatten()[: dim + 1], dtype=torch.bool)
            is_plain[slice(1, None) if self.plain is None else [place + 1 for place in self.plain]] = True
            is_local = torch.arange(len(rows.scopes), device=mass.device).clamp(max=1)[:, None]
            count = (covariances.varies[..., 0, : dim + 1] & is_plain).sum(-1, keepdim=True).double()
            penalty = self.penalty or PENALTY
            surcharges = penalty * (is_local + ~is_plain).flatten().double()
            price = Price(penalty, rows.count.detach(), count, surcharges, noise.added_loss(rows, mass))
        if self.signs is not None:
            price = replace(price, signs=mass.new_tensor([0, *self.signs]).repeat(len(rows.scopes)))
        rough = min(max(mass.shape[-1] // _ROWS_A_ROUGH_TERM, _ROUGH_TERMS), _MOST_ROUGH_TERMS)
        most = (rough if self._is_rough else MAX_TERMS) if most is None else most - len(self.required)
        if not given.shape[-1]:
            return chosen_slots(covariances, price, most, _REVISIONS * revises)
        slots = chosen_slots(covariances.given(given), price, most, _REVISIONS * revises)
        return torch.cat([given.expand(*slots.shape[:-1], -1), slots], -1)

    def _constraints(self, basis: Basis) -> tuple[Tensor | None, Tensor | None]:
        """Return the (..., P) signs that the terms must keep, and the mask of the required terms, or None for each."""
        places, is_shared = basis.places[..., 0], basis.scopes.all(-1)
        signs = None if self.signs is None else basis.scopes.new_tensor(self.signs)[places]
        return signs, torch.isin(places, places.new_tensor(self.required)) & is_shared if self.required else None

    def _shrunk(self, regression: Regression, updates: int) -> Solution:
        """Return the regression's solution after so many `updates` of its penalties from their starting values."""
        solution = regression.solved(regression.first_penalties())
        for _ in range(updates):
            solution = regression.solved(self._updated(regression, solution))
        return solution

    def _updated(self, regression: Regression, solution: Solution) -> Penalties:
        """Return the penalties after one fixed-point update from this `solution`."""
        return regression.updated(solution, _POOLING if self.penalty else _POOLING_OF_ALL)

    def _estimate(self, found: Selection, weight: Tensor) -> FittedTerms:
        """Return the estimate of the chosen terms under other weights, with the penalties updated once more."""
        regression = replace(found.regression, mass=found.rows.mass(weight))
        if self._is_rough:
            penalties = self._updated(found.regression, found.estimate.solution)
        else:
            penalties = self._updated(regression, regression.solved(found.estimate.solution.penalties))
        return self._centred(found, regression, regression.solved(penalties))

    def _centred(self, found: Selection, regression: Regression, solution: Solution) -> FittedTerms:
        """Return the `solution` with its residuals and, if `recentre` is set, a shift for each segment's intercept.

        The shift makes the segment's predicted total equal its observed one.
        """
        rows, residuals = found.rows, regression.residuals(solution)
        shifts = rows.segment_means(residuals, rows.share * found.kept) * (rows.intercept_slots > 0) * self.recentre
        left_out, shift = regression.left_out(solution, residuals), rows.of_rows(shifts)
        return FittedTerms(solution, residuals - shift, left_out - shift, shifts)


@dataclass(frozen=True, eq=False)
class _Noise:
    """The noise as one round's residuals show it: Huber's weight for each row, and each segment's precision.

    Attributes
    ----------
    bound : (..., S) or None
        The residual beyond which a segment's rows are damped.
    overstated : (..., S) or None
        How far the variance that a precision stands for exceeds the segment's mean squared residual.
    """

    damping: Tensor
    precisions: Tensor
    bound: Tensor | None = None
    overstated: Tensor | None = None

    @classmethod
    def unknown(cls, rows: Candidates) -> "_Noise":
        """Return the noise before any fit: no row is damped, and all segments are equally precise."""
        return cls(torch.ones_like(rows.trimmed), torch.ones_like(rows.members[..., 0]))

    def updated(self, rows: Candidates, residuals: Tensor, weight: Tensor) -> "_Noise":
        """Return the noise that these residuals show. For the new bound, each is clipped at twice the present one."""
        sizes = residuals.abs() if self.bound is None else residuals.abs().minimum(2 * rows.of_rows(self.bound))
        bound = _HUBER * NORMAL_RATIO * _steadied(rows, sizes + rows.floor, weight)
        damping = huber_weights(residuals, rows.of_rows(bound) + 1e-100)
        if rows.members.shape[-2] == 1:
            return _Noise(damping, self.precisions, bound)
        variances = _steadied(rows, squares := damping * residuals.square() + rows.floor.square(), weight)
        overstated = (variances - rows.segment_means(squares, weight)).clamp(min=0)
        return _Noise(damping, variances.amax(-1, keepdim=True) / variances, bound, overstated)

    def added_loss(self, rows: Candidates, mass: Tensor) -> Tensor | float:
        """Return the (..., 1) squared error that the segments' estimated variances imply beyond their residuals.

        Without that term, a segment that fits exactly would make the other segments' noise seem too small.
        """
        return 0.0 if self.overstated is None else (mass * rows.of_rows(self.overstated)).sum(-1, keepdim=True)


def _steadied(rows: Candidates, values: Tensor, weight: Tensor) -> Tensor:
    """Return the (..., S) weighted mean of the positive `values` in each segment, shrunk towards that of all rows."""
    overall = weighted_mean(values, weight) + 1e-200
    if rows.members.shape[-2] == 1:
        return overall
    sizes = predictions(rows.members, rows.mass(weight))
    return overall * (rows.segment_means(values, weight) / overall + _LEAST_NOISE) ** (sizes / (sizes + _LENT_ROWS))


def _better(holder: FittedTerms, rival: FittedTerms, weight: Tensor, margin: float) -> FittedTerms:
    """Return the fit `rival` in each problem where it predicts clearly better, and otherwise the fit `holder`.

    Its weighted leave-one-out squared error must be lower by `margin` standard errors.
    """
    own, other = (weight.detach() * each.left_out.detach().square() for each in (holder, rival))
    doubt = margin * (own - other).square().sum(-1, keepdim=True).sqrt() + 1e-9 * own.sum(-1, keepdim=True)
    wins = (own - other).sum(-1, keepdim=True) > doubt

    def better(kept: Tensor, new: Tensor) -> Tensor:
        return new.where(wins.unsqueeze(-1) if kept.ndim > wins.ndim else wins, kept) if kept.numel() else kept

    return map_tensors(better, holder, rival)
