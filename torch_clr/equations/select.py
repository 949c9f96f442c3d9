"""An equation that chooses its own predictors, for one set of rows or for segments that share it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.candidates import Basis, Candidates, with_a_row
from torch_clr.equations.outliers import NORMAL_RATIO, TARGET_GAP, huber_weights, outlying_targets
from torch_clr.equations.protocol import Equation, Fit, FitBySums, LevelEffects, predictions, weighted_mean
from torch_clr.equations.random_effects import (Block, Category, first_blocks, revised_blocks, unexplained_factor, with_penalties)
from torch_clr.equations.shrinkage import Penalties, Regression, Solution
from torch_clr.equations.subsets import PENALTY, Price, chosen_slots
from torch_clr.losses import PenalisedFit, TermLosses
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_count
from torch_clr.support.records import map_tensors

MAX_TERMS, _MAX_ROUGH_TERMS = 120, 24
_ROUNDS = 3  # of choosing terms and reweighting rows
_REVISIONS = 8  # how often a chosen term may be dropped or exchanged
_EARLY_UPDATES = 1
_UPDATES = 3  # of the penalties, in one fit
_POOLING, _POOLING_OF_ALL = 0.1, 1.0  # see `Regression.updated`: for chosen terms, and for a fit that takes all
_DERIVED_SURCHARGE, _SEGMENT_SURCHARGE = 1.0, 1.0  # in penalties: for a derived column, and for a term in one segment
_HUBER = 2.0  # a row whose residual is past this many standard deviations weighs less
_LENT_ROWS = 10.0  # the weight of all rows' noise in the estimate of a segment's
_LEAST_NOISE = 1e-6  # the least variance of a segment's noise, as a share of that of all rows
_EVIDENT = 2.0  # standard errors by which the full weights must predict better than the trimmed weights


@public("torch_clr.equations")
class Select(Equation):
    """A shrunken regression on the few predictors that earn their place. The other weights are exactly 0.

    Predictors are added one at a time, for as long as each lowers the estimated error on new rows by more than the best
    of many useless ones would. Each slope is then shrunk as far as the evidence for it asks. The prediction is a mean:
    the intercept makes the predicted total equal the observed one. Gradients hold the subset fixed.

    Each guard acts only where the rows show that it helps. Large residuals weigh less, as in `Huber`, if that lowers
    the leave-one-out squared error. A row with an outlying cell is left out unless the target follows the cell, and so
    is a row whose target a wide gap parts from all others, unless the other rows predict that target.

    Parameters
    ----------
    max_predictors : int, optional
        The most slopes. By default it is 120, or all of them if `penalty` is 0.
    penalty : float
        The k-th predictor out of d candidates must reach an F statistic of this times log(2d / k), and at least twice
        this. With 0, any gain is enough.
    extrapolate : bool
        By default a predictor is read only within the range that it had on the fitted rows. See `limits`.
    recentre : bool
        Whether to move the intercept so that the mean residual is 0.
    plain : sequence of int, optional
        The columns of `y` that hold the intercept and the table's own numbers, if the others are derived from them or
        mark categories. The others must gain a little more to enter. A search rates its first guesses on these columns
        alone, which is faster.

    Raises
    ------
    ValueError
        If `max_predictors` is not a count, or `penalty` is negative or not finite.

    Examples
    --------
    >>> y = torch.randn(200, 7, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    >>> z = 3 + 2 * y[:, 2] + 0.1 * y[:, 6]
    >>> y[:, 0], y[7, 2] = 1, -999
    >>> Select()(y[:, :6], z, torch.ones_like(z)).abs().round(decimals=1).tolist()
    [3.0, 0.0, 2.0, 0.0, 0.0, 0.0]
    """

    degree = 2.0
    takes_offsets = True
    keeps_totals = True
    max_predictors: int | None
    penalty: float
    extrapolate: bool
    recentre: bool
    plain: tuple[int, ...] | None
    _is_rough = False
    _trusts_cells = False
    _categories: Sequence[Category] = ()

    def __init__(
        self,
        max_predictors: int | None = None,
        *,
        penalty: float = PENALTY,
        extrapolate: bool = False,
        recentre: bool = True,
        plain: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        if max_predictors is not None:
            require_count("max_predictors", max_predictors, least=0)
        if not isinstance(penalty, Real) or not 0 <= penalty < torch.inf:
            raise ValueError(f"penalty must be a finite number of at least 0, got {penalty!r}")
        self.max_predictors = None if max_predictors is None else int(max_predictors)
        self.penalty, self.extrapolate, self.recentre = float(penalty), extrapolate, recentre
        self.plain = None if plain is None else tuple(map(int, plain))

    def forward(self, y: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        rows = self._rows(y, z, weight)
        return self._unstacked(self._fit(rows).equations(rows)).to(y.dtype)

    def fitted(self, y: Tensor, z: Tensor, weight: Tensor) -> Fit:
        rows = self._rows(y, z, weight)
        return self._result(rows, self._fit(rows), z)

    def left_out(self, y: Tensor, z: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights, and each row's prediction from the others, with the subset and the limits as they are."""
        rows = self._rows(y, z, weight)
        found = self._fit(rows)
        return self._unstacked(found.equations(rows)), z - found.fit.left_out[..., : y.shape[-2]]

    def limits(self, y: Tensor, weight: Tensor) -> Tensor | None:
        """Return the least and the greatest cell of each column on the weighted rows, but for its outlying cells.

        `fitted` knows the target, and so its limits also include the outlying cells that the target follows.
        """
        return None if self.extrapolate else Candidates.of(y, y[..., 0], weight.unsqueeze(-2)).limits()

    def rough(self) -> "Select":
        """Return one that chooses once, doubts every outlying cell and always lowers the weight of large residuals."""
        return self._with(_is_rough=True)

    def shared(self) -> "Select":
        """Return one that fits one equation to all segments, and adds only what differs in each.

        The candidates are each column on all rows, and each column within one segment. A cap on the slopes holds for
        each segment, so with `max_predictors` the segments are fitted apart.
        """
        return self._with(shares_segments=self.max_predictors is None)

    def on_table(self, categories: Sequence[Category]) -> "Select":
        """Return one for a single table whose cells have been checked, with these categories offered as blocks."""
        return self._with(_trusts_cells=True, _categories=categories)

    def held(self, y: Tensor, z: Tensor, weight: Tensor, curvature: Tensor, least_ridge: Tensor) -> Equation:
        rows = self._rows(y, z, weight)
        curvature, least_ridge = with_a_row(self._stacked(curvature)), self._stacked(least_ridge)
        found = self._chosen(rows, rows.trimmed * curvature, reweights=False)
        # The curvature vanishes as slopes run off, in a category with no events or in all rows if the classes can be
        # separated. The least penalty must not follow it.
        regression, penalties = found.regression, found.fit.solution.penalties
        variances = replace(regression, mass=rows.mass(rows.trimmed * found.kept)).variances
        least = least_ridge * rows.count * ((variances > 0).sum(-1, keepdim=True) + len(regression.blocks))
        blocks = penalties.blocks.maximum(least) if regression.blocks else penalties.blocks
        total = self._stacked(weight, pooled=True) * curvature
        factor = regression.mass / total.where(total > 0, 1)
        return _Held(self, rows, found, Penalties(penalties.terms.maximum(least * variances), blocks), factor)

    def unknowns(self, dim: int) -> int:
        most = dim if self.max_predictors is None else min(dim, self.max_predictors + 1)
        # With few rows it takes few predictors, however many it is offered.
        return min(most, 4) if self.penalty else most

    def plain_predictors(self, dim: int) -> Sequence[int]:
        return range(dim) if self.plain is None else self.plain

    def by_sums(self, y: Tensor, z: Tensor, weight: Tensor) -> FitBySums:
        """Return a plan for one more fit on all the rows, with the choices that are made on this sample."""
        rows = self._rows(y, z, weight)
        found = self._fit(rows)
        return self._plan(rows, found, found.fit.solution.penalties, weight)

    def extra_repr(self) -> str:
        defaults = {"max_predictors": None, "penalty": PENALTY, "extrapolate": False, "recentre": True}
        return ", ".join(f"{name}={getattr(self, name)}" for name in defaults if getattr(self, name) != defaults[name])

    def _with(self, **changes: object) -> "Select":
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def _stacked(self, values: Tensor, pooled: bool = False) -> Tensor:
        """Return the values of a call without the dimension of the segments, if the call has that dimension."""
        if not self.shares_segments:
            return values
        return values.sum(-2) if pooled else values[..., 0, :]

    def _unstacked(self, by_segment: Tensor) -> Tensor:
        return by_segment if self.shares_segments else by_segment[..., 0, :]

    def _rows(self, y: Tensor, z: Tensor, weight: Tensor) -> Candidates:
        given = (y[..., 0, :, :], z[..., 0, :], weight) if self.shares_segments else (y, z, weight.unsqueeze(-2))
        rows = Candidates.of(*given)
        return rows if self._is_rough and not self._trusts_cells else rows.trusting(self._trusts_cells)

    def _result(self, rows: Candidates, found: "_Found", z: Tensor) -> Fit:
        count, is_shared = z.shape[-1], self.shares_segments
        residuals, left = found.fit.residuals[..., :count], (~found.kept & (rows.share > 0))[..., :count]
        limits = None if self.extrapolate else rows.limits()
        if is_shared:
            residuals = residuals.unsqueeze(-2)
            limits = None if limits is None else limits.unsqueeze(-3).expand(*rows.members.shape[:-1], -1, -1)
        pairs = zip(found.regression.blocks, found.regression.effects(found.fit.solution), strict=True)
        effects = tuple(LevelEffects(each.place, each.scope - 1 if each.scope else None, own) for each, own in pairs)
        return Fit(self._unstacked(found.equations(rows)), z - residuals, limits, effects, left)

    def _fit(self, rows: Candidates) -> "_Found":
        """Choose the terms, and then fit them with the rows' weights that predict best."""
        weight = rows.trimmed
        if not self._is_rough:
            is_suspect = outlying_targets(rows.z, weight) & ~(rows.outlying & ~rows.doubtful)[..., 1:, :].any(-2)
            if is_suspect.any():
                missed = self._chosen(rows, weight, reweights=False).fit.left_out
                weight = weight * ~(is_suspect & (missed.abs() > rows.z.abs() / 2))
        found = self._chosen(rows, weight, reweights=True)
        if self._is_rough:
            regression = replace(found.regression, mass=rows.mass(found.steady * found.damping))
            solution = regression.solved(found.regression.updated(found.fit.solution, self._pooling))
            return replace(found, fit=self._centred(rows, found, regression, solution))

        def fit_with(weight: Tensor) -> _Fitted:
            regression = replace(found.regression, mass=rows.mass(weight))
            return self._centred(rows, found, regression, self._shrunk(regression, _UPDATES, found.fit.solution))

        damped = self._centred(rows, found, found.regression, found.fit.solution)
        best = _better(fit_with(found.steady), damped, found.steady, 0)
        if (rows.trimmed < rows.share * (1 - 1e-9)).any():
            full = rows.share * found.kept * rows.of_rows(found.precisions)
            best = _better(best, fit_with(full), full, _EVIDENT)
        return replace(found, fit=best)

    def _chosen(self, rows: Candidates, weight: Tensor, reweights: bool) -> "_Found":
        """Choose terms and blocks in a few rounds. With `reweights`, each round weighs the rows by their residuals.

        The first round leaves out the rows with any doubtful cell, and the others only those with one in a chosen term.
        """
        blocks: Sequence[Block] = () if self._is_rough else first_blocks(self._categories, weight)
        kept, factor, bound = ~rows.doubtful.any(-2) & (weight > 0), torch.ones_like(weight), None
        precisions, given = torch.ones_like(rows.members[..., 0]), weight
        rounds = 1 if self._is_rough else _ROUNDS if reweights or self._categories else 2
        for remaining in reversed(range(rounds)):
            slots = self._slots(rows, rows.mass(weight * kept * factor), blocks, thoroughly=not remaining)
            basis, kept = rows.basis(slots, limited=not self.extrapolate)
            kept = kept & ~rows.doubtful[..., 0, :] & (weight > 0)
            columns, mass = basis.columns(rows.y, rows.members), rows.mass(weight * kept * factor)
            regression = Regression(columns, rows.z, mass, rows.members.shape[-2], blocks)
            solution = self._shrunk(regression, 0 if self._is_rough else _EARLY_UPDATES if remaining else _UPDATES)
            residuals = regression.residuals(solution)
            left_out = regression.left_out(solution, residuals)
            if self._categories and not self._is_rough:
                inside = rows.scopes @ rows.members > 0
                fitted = with_penalties(blocks, solution.penalties.blocks), regression.effects(solution), residuals
                blocks = revised_blocks(self._categories, *fitted, mass, inside, may_enter=remaining > 0)
                weight = given * unexplained_factor(self._categories, blocks, inside)
            damping = torch.ones_like(weight)
            if reweights and (remaining or self._is_rough):
                bound, damping, precisions = _noise(rows, left_out, weight * kept, bound)
                factor = damping * rows.of_rows(precisions)
        if len(blocks) < len(regression.blocks):
            regression = replace(regression, blocks=blocks)
            solution = self._shrunk(regression, _UPDATES)
        fit = _Fitted(solution, residuals, left_out, torch.zeros_like(precisions))
        steady = weight * kept * rows.of_rows(precisions)
        return _Found(slots, basis, replace(regression, blocks=blocks), fit, kept, steady, damping, precisions, bound)

    def _slots(self, rows: Candidates, mass: Tensor, blocks: Sequence[Block], thoroughly: bool) -> Tensor:
        """Return the places of the terms that are chosen on rows with this mass, as `Covariances` counts them."""
        dim, scopes = rows.y.shape[-1], len(rows.scopes)
        takes_all = not self.penalty and (self.max_predictors is None or self.max_predictors >= dim)
        every = torch.arange(1, dim + 1, device=mass.device) * ~rows.intercept
        if takes_all and scopes == 1:
            return every
        covariances, price = rows.covariances(mass, blocks), Price()
        if self.penalty or takes_all:
            is_derived = torch.ones_like(rows.centre.flatten()[: dim + 1])
            is_derived[[0, *(place + 1 for place in self.plain_predictors(dim))]] = 0
            is_local = (torch.arange(scopes, device=mass.device) > 0)[:, None]
            penalty = self.penalty or PENALTY
            surcharges = penalty * (_DERIVED_SURCHARGE * is_derived + _SEGMENT_SURCHARGE * is_local)
            varies = covariances.variances[..., 0, 1 : dim + 1] > 1e-9 * covariances.squares[..., 0, 1 : dim + 1]
            count = (varies * (1 - is_derived[1:])).sum(-1, keepdim=True)
            price = Price(penalty=penalty, rows=rows.count.detach(), candidates=count, surcharges=surcharges.flatten())
        most = (
            (_MAX_ROUGH_TERMS if self._is_rough else MAX_TERMS) if self.max_predictors is None else self.max_predictors
        )
        revisions = _REVISIONS * (thoroughly and not self._is_rough)
        if not takes_all:
            return chosen_slots(covariances, price, most, revisions)
        # Every column is in the shared equation, and only the differences must earn their place.
        slots = chosen_slots(covariances.given(every), price, most, revisions)
        return torch.cat([every.expand(*slots.shape[:-1], -1), slots], -1)

    @property
    def _pooling(self) -> float:
        return _POOLING if self.penalty else _POOLING_OF_ALL

    def _shrunk(self, regression: Regression, updates: int, start: Solution | None = None) -> Solution:
        solution = regression.solved(regression.first_penalties() if start is None else start.penalties)
        for _ in range(updates if start is None else 1):
            solution = regression.solved(regression.updated(solution, self._pooling))
        return solution

    def _centred(self, rows: Candidates, found: "_Found", regression: Regression, solution: Solution) -> "_Fitted":
        """Return the fit with each segment's intercept moved so that the segment keeps its total."""
        residuals = regression.residuals(solution)
        shifts = rows.segment_means(residuals, rows.share * found.kept) * (rows.intercept_slots > 0) * self.recentre
        left_out, shift = regression.left_out(solution, residuals), rows.of_rows(shifts)
        return _Fitted(solution, residuals - shift, left_out - shift, shifts)

    def _plan(self, rows: Candidates, found: "_Found", penalties: Penalties, weight: Tensor) -> FitBySums:
        """Return the plan that fits the chosen terms to loss matrices, in the unit of the sample's `weight`."""
        basis, dim = rows.basis(found.slots, limited=True)[0], rows.y.shape[-1]
        lift = basis.lift(dim).unsqueeze(-3) * basis.scopes.mT.unsqueeze(-1)
        lift = pad(lift, (1, 0, 1, 0))
        lift[..., 0, 0] = 1
        sizes = (weight if self.shares_segments else weight.unsqueeze(-2)).sum(-1)
        total = (sizes * found.precisions).sum(-1, keepdim=True)
        units = (found.precisions * rows.count / total.where(total > 0, 1))[..., None, None]
        is_kept = found.regression.kept_columns.unsqueeze(-1)
        equations = self._unstacked(found.equations(rows))
        reach = TARGET_GAP * (rows.z.detach().abs() * found.kept).amax(-1, keepdim=True)
        reach = reach.unsqueeze(-1) if self.shares_segments else reach

        def solve(losses: TermLosses) -> Tensor:
            sums = losses.sums() if self.shares_segments else losses.sums().unsqueeze(-3)
            matrices = (lift @ sums @ lift.mT * units).sum(-3) * (is_kept & is_kept.mT)
            return self._unstacked(basis.by_segment(PenalisedFit(matrices, penalties.terms).coefficients, dim))

        def damping(y: Tensor, z: Tensor) -> Tensor:
            """So many rows need no damped residuals. The sums leave out only outlying targets and cells."""
            inside = basis.inside(y[..., 0, :, :]).unsqueeze(-2) if self.shares_segments else basis.inside(y)
            if found.bound is None:
                return inside.double()
            return (inside & ((z - predictions(y.double(), equations)).abs() <= reach)).double()

        return FitBySums(solve, damping)


@dataclass(frozen=True, eq=False)
class _Fitted:
    """A `solution`, with its (..., N) residuals in the fit and as if each row had been left out of it.

    `shifts` (..., S) are added to the segments' intercepts.
    """

    solution: Solution
    residuals: Tensor
    left_out: Tensor
    shifts: Tensor


@dataclass(frozen=True, eq=False)
class _Found:
    """The chosen `slots` and their `basis`, the last round's `regression`, and a `fit` of it.

    Attributes
    ----------
    kept : (..., N) bool
        The rows that are fitted.
    steady, damping : (..., N)
        Each row's trimmed weight times its segment's precision, and Huber's factor on that.
    precisions, bound : (..., S)
        The inverse of each segment's noise variance, on any scale, and the residual beyond which its rows are damped.
    """

    slots: Tensor
    basis: Basis
    regression: Regression
    fit: _Fitted
    kept: Tensor
    steady: Tensor
    damping: Tensor
    precisions: Tensor
    bound: Tensor | None

    def equations(self, rows: Candidates) -> Tensor:
        """Return each segment's whole equation, (..., S, d)."""
        coefficients, shifts = self.fit.solution.coefficients, self.fit.shifts / rows.level
        return rows.equations(self.basis, coefficients + pad(shifts, (0, coefficients.shape[-1] - shifts.shape[-1])))


class _Held(Equation):
    """The terms and the penalties that `Select` chose on some `rows`, for further Newton steps on the same rows.

    A row's mass is its weight in a call times its `factor` (..., N).
    """

    def __init__(self, select: Select, rows: Candidates, found: _Found, penalties: Penalties, factor: Tensor) -> None:
        super().__init__()
        self.select, self.rows, self.found, self.penalties, self.factor = select, rows, found, penalties, factor

    def fitted(self, y: Tensor, z: Tensor, weight: Tensor) -> Fit:
        return self.select._result(self.rows, self._refitted(z, weight, leaves_out=False), z)

    def left_out(self, y: Tensor, z: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        found = self._refitted(z, weight, leaves_out=True)
        return found.equations(self.rows)[..., 0, :], z - found.fit.left_out[..., : y.shape[-2]]

    def by_sums(self, y: Tensor, z: Tensor, weight: Tensor) -> FitBySums:
        return self.select._plan(self.rows, self._refitted(z, weight, leaves_out=False), self.penalties, weight)

    def _refitted(self, z: Tensor, weight: Tensor, leaves_out: bool) -> _Found:
        found, rows = self.found, self.rows
        z = with_a_row(self.select._stacked(z)) - rows.origin * predictions(rows.y, rows.intercept.double())
        mass = with_a_row(self.select._stacked(weight, pooled=True)) * self.factor
        regression = replace(found.regression, z=z, mass=mass)
        residuals = regression.residuals(solution := regression.solved(self.penalties))
        left_out = regression.left_out(solution, residuals) if leaves_out else residuals
        fit = replace(found.fit, solution=solution, residuals=residuals, left_out=left_out)
        return replace(found, regression=regression, fit=fit)


def _noise(rows: Candidates, residuals: Tensor, weight: Tensor, bound: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return the new `bound`, `damping` and `precisions` of `_Found`, from the residuals of rows with this weight.

    No residual counts for more than twice the last `bound`, so that outliers don't inflate the scale.
    """
    sizes = residuals.abs() if bound is None else residuals.abs().minimum(2 * rows.of_rows(bound))
    bound = _HUBER * NORMAL_RATIO * _steadied(rows, sizes + rows.floor, weight)
    damping = huber_weights(residuals, rows.of_rows(bound) + 1e-100)
    if rows.members.shape[-2] == 1:
        return bound, damping, torch.ones_like(bound)
    variances = _steadied(rows, damping * residuals.square() + rows.floor.square(), weight)
    return bound, damping, variances.amax(-1, keepdim=True) / variances


def _steadied(rows: Candidates, values: Tensor, weight: Tensor) -> Tensor:
    """Return the (..., S) means of positive values in each segment, drawn towards the mean of all rows."""
    overall = weighted_mean(values, weight) + 1e-200
    if rows.members.shape[-2] == 1:
        return overall
    sizes = predictions(rows.members, rows.mass(weight))
    return overall * (rows.segment_means(values, weight) / overall + _LEAST_NOISE) ** (sizes / (sizes + _LENT_ROWS))


def _better(holder: _Fitted, rival: _Fitted, weight: Tensor, margin: float) -> _Fitted:
    """Return the rival where its leave-one-out squared error is lower by `margin` standard errors, else the holder."""
    own, other = (weight.detach() * each.left_out.detach().square() for each in (holder, rival))
    doubt = margin * (own - other).square().sum(-1, keepdim=True).sqrt() + 1e-9 * own.sum(-1, keepdim=True)
    wins = (own - other).sum(-1, keepdim=True) > doubt

    def better(kept: Tensor, new: Tensor) -> Tensor:
        if not kept.numel():
            return kept
        return new.where(wins.unsqueeze(-1) if kept.ndim > wins.ndim else wins, kept)

    return map_tensors(better, holder, rival)
