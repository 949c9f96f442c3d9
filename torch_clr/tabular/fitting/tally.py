"""Count and measure the rows of a model's rules, in one pass over chunks that can also refit the equations.

The pass adds up `RuleSums`, as the modules do on a stream. The user's own fitter is refitted by its `FitBySums`. A
default equation keeps the terms that it selected on the sample, and takes a Newton step on all rows.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations import FitBySums, Generalised
from torch_clr.equations.generalised import max_move
from torch_clr.equations.outliers import TARGET_GAP, outlying_targets
from torch_clr.families import Family
from torch_clr.losses import gram, least_squares
from torch_clr.rows.refitting import RuleSums, rule_sums
from torch_clr.rules.named import Disjunction
from torch_clr.support.tensors import map_tensors
from torch_clr.tabular.coding.coded import CodedCondition, CodedRows, Term, as_tensor
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.model.rules import Rule, TermFit, Totals, as_tuples

# A function that gives the (N,) mask of the rows on which a term holds.
TermRows = Callable[[Term], np.ndarray]

_INTERCEPT_STEPS = 8  # that move an intercept until the predictions add up to the observed total
_LONGEST_STEP = 1.0  # of the linear predictor, as a root mean square: a longer Newton step would overshoot


@dataclass(frozen=True, eq=False)
class EquationSums:
    """What a pass adds up on the rows of one equation. The last five are None unless a refit is planned.

    Attributes
    ----------
    parts : RuleSums
        The counts and the deviances of those rows and then, if the condition has several terms, of each term's rows.
    totals : (3,), or (3, T) for T classes
        The weighted sums of the exposure, the target and the prediction.
    working : RuleSums
        The loss matrices of the IRLS working residuals, for the same parts. They give the deviance of any nearby
        equation, and in a quadratic family that of any equation at all.
    refit : RuleSums
        The sums that the refit is solved from.
    near_totals : (3,)
        The `totals` of the rows whose predictions are near enough to the sample's to take part in the refit.
    gradient, hessian : (d + 1,), (d + 1, d + 1)
        The first two derivatives of those rows' predicted total in the coefficients.
    """

    parts: RuleSums
    totals: Tensor
    working: RuleSums | None = None
    refit: RuleSums | None = None
    near_totals: Tensor | None = None
    gradient: Tensor | None = None
    hessian: Tensor | None = None

    @property
    def weight(self) -> float:
        return float(self.parts.mass[0])

    @property
    def far_rows(self) -> int:
        """The number of rows whose predictions or amounts are too far from the sample's to take part in the refit."""
        return 0 if self.working is None else int(self.parts.counts[0] - self.working.counts[0])

    def predicted_total(self, step: Tensor, family: Family) -> Tensor:
        """Return the total of the near rows' predictions after a step of the coefficients, to second order.

        Under a log link it is exact in the intercept, which one large target can move far.
        """
        assert self.near_totals is not None
        assert self.gradient is not None
        assert self.hessian is not None
        factor, step = (step[-1].exp(), pad(step[:-1], (0, 1))) if family.has_log_link else (1.0, step)
        return factor * (self.near_totals[2] + (self.gradient + self.hessian @ step / 2) @ step)

    def length_of(self, step: Tensor) -> float:
        """Return how far a step of the coefficients moves the linear predictor, as a root mean square over the rows."""
        assert self.working is not None
        return float(step @ self.working.losses.matrices[0, 1:, 1:] @ step) ** 0.5

    def keeping_total(self, step: Tensor, family: Family) -> Tensor:
        """Return the step with the intercept moved so that the near rows' predictions add up to their total."""
        assert self.near_totals is not None
        step, (exposure, observed, _) = step.clone(), self.near_totals
        for _ in range(0 if family.is_quadratic else _INTERCEPT_STEPS):
            shift = family.link(observed / exposure) - family.link(self.predicted_total(step, family) / exposure)
            # No shift can match rows that all have one outcome.
            step[-1] += shift.nan_to_num(0, 0, 0)
        return step


@dataclass(frozen=True, eq=False)
class TalliedEquation:
    """An equation in a pass over all rows. Its rows are those on which `condition` holds and `earlier` does not.

    Attributes
    ----------
    coefficients, limits : (d + 1,), (d, 2)
        With T classes the coefficients are (d + 1, T), and the equation is only measured.
    centre, level : (d,), float
        The coefficients are for predictors that are centred at `centre`, and `level` is added to their value. That
        keeps the digits of a column that sits far from zero.
    by_sums : FitBySums, optional
        The refit of the user's own fitter.
    max_residual : float, optional
        For the Newton step of a default equation, which leaves out a row with a larger residual as an outlier. Without
        this or `by_sums`, the equation is only measured.
    near : ((d + 1,), float, float), optional
        The sample's coefficients, and the range of their values within which a row takes part in the refit. A stray
        cell that the sample lacked can give one row a prediction that outweighs all the others.
    """

    condition: CodedCondition
    earlier: CodedCondition
    coefficients: Tensor
    limits: np.ndarray
    family: Family
    centre: np.ndarray | float = 0.0
    level: float = 0.0
    by_sums: FitBySums | None = None
    max_residual: float | None = None
    near: tuple[Tensor, float, float] | None = None

    @property
    def is_refitted(self) -> bool:
        return self.by_sums is not None or self.max_residual is not None

    def covers(self, cells: np.ndarray) -> np.ndarray:
        """Return the (N,) mask of the rows that the equation predicts."""
        return self._masks(term_rows(cells))[0]

    def planned(self, fitter: Generalised | None, sample: CodedRows) -> "TalliedEquation":
        """Return a copy of the equation that is set up to be refitted on all rows, from what the `sample` shows.

        The refit is by the user's `fitter` or, for None, by a Newton step. An equation that covers no row of the sample
        is returned as it is.
        """
        if not len(own := np.flatnonzero(self.covers(sample.cells))):
            return self
        planned, z = self, as_tensor(sample.target)
        usual = z[~outlying_targets(z, as_tensor(sample.weight / sample.weight.sum()), not self.family.is_quadratic)]
        reach = max_move(self.family)
        if self.family.is_quadratic and fitter is None:
            reach = float(self.family.link(usual.max()) - self.family.link(usual.min())) or reach
        if fitter is None or fitter.equation.takes_offsets:
            centre, slopes = np.median(sample.predictors[own], axis=0), self.coefficients[:-1]
            level = float(self.coefficients[-1] + slopes @ as_tensor(centre))
            planned = replace(self, coefficients=pad(slopes, (0, 1)), centre=centre, level=level)
        values = planned._tensors(sample, own)[0] @ planned.coefficients
        near = planned.coefficients, float(values.min()) - reach, float(values.max()) + reach
        planned = replace(planned, near=near)
        if fitter is not None:
            return replace(planned, by_sums=fitter.by_sums(*planned._tensors(sample, own)))
        return replace(planned, max_residual=TARGET_GAP * float(usual.max() - usual.min()))

    def sums(self, rows: CodedRows, rows_of: TermRows) -> EquationSums:
        """Return this equation's sums over one chunk of `rows`. `rows_of` gives the mask of a term in that chunk."""
        family, masks = self.family, self._masks(rows_of)
        own = np.flatnonzero(masks[0])
        holds, (y, z, weight, offset) = as_tensor(masks.take(own, axis=1)), self._tensors(rows, own)
        linear = y @ self.coefficients + (0 if family.has_classes else offset)
        predicted = family.inverse(linear)
        parts = rule_sums(y[:, :0], z, weight, holds, products=False, costs=family.deviance(linear, z)[None])
        exposure = torch.ones_like(weight) if rows.exposure is None else as_tensor(rows.exposure[own])
        observed = (z[:, None] == torch.arange(linear.shape[-1])).double() if family.has_classes else z
        totals = torch.stack(torch.broadcast_tensors(weight @ exposure, weight @ observed, weight @ predicted))
        if self.near is None or not self.is_refitted:
            return EquationSums(parts, totals)
        values = y @ self.near[0]
        is_near = values == values.clamp(*self.near[1:])
        if self.max_residual and family.has_log_link and not family.is_quadratic:
            is_near &= z <= (TARGET_GAP * predicted).clamp(min=self.max_residual)
        if not is_near.all():
            kept = (each[is_near] for each in (y, z, weight, offset, exposure, linear, predicted))
            holds, (y, z, weight, offset, exposure, linear, predicted) = holds[:, is_near], kept
        near_totals = torch.stack([exposure, z, predicted]) @ weight
        response, curvature = family.working(linear, z, observed=True)
        working = _loss_sums(y, response - linear, holds * (weight * curvature))
        if self.by_sums is not None:
            response, factor = self.by_sums.response(y, z, offset)
            solved_from = _loss_sums(y, response, (weight * factor)[None])
        elif family.is_quadratic and not (is_usual := (z - predicted).abs() <= (self.max_residual or 0)).all():
            solved_from = _loss_sums(y, (response - linear) * is_usual, (weight * curvature * is_usual)[None])
        else:
            solved_from = map_tensors(lambda each: each[:1], working)
        first, second = _derivatives(family, linear)
        hessian = (y.T * (weight * second)) @ y if second.any() else y.new_zeros(y.shape[1], y.shape[1])
        return EquationSums(parts, totals, working, solved_from, near_totals, (weight * first) @ y, hessian)

    def rule(self, sums: EquationSums, step: Tensor | None, total_weight: float, schema: Schema) -> Rule:
        """Return the equation as a `Rule` with its training figures, after its own refit or any Newton `step`.

        `total_weight` is the weight of all the table's rows, of which each coverage is a share.
        """
        if self.by_sums is not None and sums.refit is not None and sums.refit.counts:
            step = self.by_sums.solve(sums.refit.losses).flatten() - self.coefficients
        parts, costs, totals, own = sums.parts, sums.parts.mean_costs, sums.totals.clone(), self.coefficients
        if step is not None and sums.working and sums.near_totals is not None:
            losses, own = sums.working.losses, own + step + 0.0
            totals[2] += sums.predicted_total(step, self.family) - sums.near_totals[2]
            costs = costs + (losses.at(step) - losses.at(0 * step)) * sums.working.mass / parts.mass
        figures = zip(parts.counts.tolist(), parts.mass.tolist(), costs.clamp(min=0).sqrt().tolist(), strict=True)
        whole, *terms = (
            TermFit(rows, min(mass / total_weight, 1.0), error if rows else np.nan) for rows, mass, error in figures
        )
        coef, intercept = own[:-1].numpy().T, own[-1].numpy()
        slopes = np.asarray(np.atleast_2d(coef).any(0))
        by_output = [Totals(*each) for each in totals.view(3, -1).T.tolist()]
        limits = tuple(
            (low, high) if slope and not predictor.is_indicator and np.isfinite(high - low) else None
            for (low, high), slope, predictor in zip(self.limits.tolist(), slopes, schema.predictors, strict=True)
        )
        return Rule(
            Disjunction.of(self.condition, schema.all_columns),
            as_tuples(coef),
            as_tuples(intercept + self.level - np.sum(coef * self.centre, -1)),
            **vars(whole),
            terms=tuple(terms) or (whole,),
            limits=limits if any(limits) else None,
            totals=None if self.family.has_classes else by_output[0],
            class_totals=tuple(by_output) if self.family.has_classes else (),
        )

    def _masks(self, rows_of: TermRows) -> np.ndarray:
        """Return (K, N) masks: of the equation's rows and then, if its condition has several terms, of each term's."""
        terms = np.array([rows_of(term) for term in self.condition])
        mask = np.logical_or.reduce(terms)
        for term in self.earlier:
            mask &= ~rows_of(term)
        return np.vstack([mask, terms & mask]) if len(terms) > 1 else mask[None]

    def _tensors(self, rows: CodedRows, own: np.ndarray) -> tuple[Tensor, ...]:
        """Return `y`, `z`, the sample weights and the offset of the rows at the indices `own`.

        `y` is clamped to the limits and centred, and ends in a column of ones. The offset includes `level`.
        """
        # With few predictors, arithmetic is several times quicker on an array that is stored column by column.
        y = np.ones((len(own), rows.predictors.shape[1] + 1), order="F")
        read = y[:, :-1]
        rows.predictors.T.take(own, axis=1, out=read.T, mode="clip")
        read.clip(*self.limits.T, out=read)
        read -= self.centre
        z, weight, offset = (torch.from_numpy(each.take(own)) for each in (rows.target, rows.weight, rows.offset))
        return torch.from_numpy(y), z, weight, offset + self.level


def newton_steps(
    equations: Sequence[TalliedEquation], sums: Sequence[EquationSums], schema: Schema, held: Collection[str]
) -> dict[int, Tensor]:
    """Return the (d + 1,) Newton step of each default equation that is refitted, keyed by its index in `equations`.

    The slopes of the `held` columns stay as they are.
    """
    places = [at for at, each in enumerate(sums) if equations[at].by_sums is None and each.refit and each.refit.counts]
    if not places:
        return {}
    is_free = [each.transform not in ("beyond", "effects") and each.column not in held for each in schema.predictors]
    coefficients = torch.stack([equations[at].coefficients for at in places])
    steps = _shared_steps(coefficients, [sums[at] for at in places], schema, is_free)
    if not (family := equations[0].family).is_quadratic:
        lengths = (sums[at].length_of(step) for at, step in zip(places, steps, strict=True))
        steps = steps / max(1, max(lengths) / _LONGEST_STEP)
    return {at: sums[at].keeping_total(step, family) for at, step in zip(places, steps, strict=True)}


def _loss_sums(y: Tensor, response: Tensor, mass: Tensor) -> RuleSums:
    """Return the sums for the loss matrices of a response on `y`, under each of a few (K, N) weightings of the rows.

    `rule_sums` forms each row's outer product, which pays for many rules that share a response. For one equation, a
    Gram matrix for each weighting is several times quicker.
    """
    sizes, values = mass.sum(-1), torch.cat([-response[None], y.T]).T
    counts = torch.tensor([np.count_nonzero(each) for each in mass.numpy() > 0])
    return RuleSums(counts, sizes, sizes[:1].expand_as(sizes), torch.stack([gram(values, each) for each in mass]))


def _shared_steps(coefficients: Tensor, sums: list[EquationSums], schema: Schema, is_free: list[bool]) -> Tensor:
    """Return the (S, d + 1) Newton steps of S equations, which keep equal slopes equal and slopes of 0 at 0.

    The free parameters are each distinct slope of each predictor that `is_free`, and each intercept. `lift` maps them
    to the equations' coefficients, so the step is the least squares of the lifted loss matrices. Each equation's rows
    weigh by the inverse of its residual variance. One row's worth of ridge holds a rare level where it is.
    """
    slopes, own = coefficients[:, :-1] * coefficients.new_tensor(is_free), torch.eye(len(sums), dtype=torch.bool)
    terms = [(place, each == value) for place, each in enumerate(slopes.T) for value in each[each != 0].unique()]
    lift = coefficients.new_zeros(len(terms) + len(own), *coefficients.shape)
    for term, (place, equations) in enumerate([*terms, *((-1, each) for each in own)]):
        lift[term, equations, place] = 1
    matrices = torch.cat([each.refit.losses.matrices for each in sums if each.refit])
    rows = torch.stack([each.parts.counts[0] for each in sums])[:, None, None]
    variances = matrices[:, :1, :1] + 1e-6 * matrices[:, 0, 0].max() + 1e-200
    is_level = coefficients.new_tensor([0, *(each.is_indicator for each in schema.predictors), 0])
    matrices = (matrices * rows + torch.diag(is_level)) / variances
    lift = pad(lift.transpose(0, 1), (1, 0, 1, 0))
    lift[:, 0, 0] = 1
    return least_squares((lift @ matrices @ lift.mT).sum(0)) @ lift[:, 1:, 1:]


@torch.enable_grad()
def _derivatives(family: Family, linear: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first two derivatives of each row's prediction in its linear predictor."""
    linear = linear.clone().requires_grad_()
    (first,) = torch.autograd.grad(family.inverse(linear).sum(), linear, create_graph=True)
    second = torch.autograd.grad(first.sum(), linear)[0] if first.requires_grad else torch.zeros_like(first)
    return first.detach(), second


def term_rows(cells: np.ndarray) -> TermRows:
    """Return a function from a term to the (N,) mask of the `cells`' rows on which it holds. It caches each literal."""
    holds = cache(lambda split: split.holds(cells))
    return lambda term: np.logical_and.reduce([np.ones(len(cells), bool), *map(holds, term)])
