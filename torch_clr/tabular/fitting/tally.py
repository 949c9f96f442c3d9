"""Count and measure the rows of a model's rules, in one pass over chunks that can also refit the equations.

The pass adds up `RuleSums`, as the modules do on a stream. The user's own fitter is refitted by its `FitBySums`. A
default equation keeps the terms that it selected on the sample, and takes a Newton step on all rows.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations import FitBySums, Generalised
from torch_clr.equations.outliers import TARGET_GAP, outlying_targets
from torch_clr.families import Family
from torch_clr.losses import gram, least_squares
from torch_clr.rows.refitting import RuleSums, rule_sums
from torch_clr.rules.named import Disjunction
from torch_clr.rules.prediction import equation_values
from torch_clr.rules.rule_model import RuleModel
from torch_clr.support.tensors import map_tensors
from torch_clr.tabular.coding.coded import CodedRows, as_tensor
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.model.coded_rule import CodedCondition, Term
from torch_clr.tabular.model.rules import Limits, Rule, TermFit, Totals

# A function that gives the (N,) mask of the rows on which a term holds.
TermRows = Callable[[Term], np.ndarray]

_INTERCEPT_STEPS = 8  # that move an intercept until the predictions add up to the observed total


@dataclass(frozen=True, eq=False)
class RefitPlan:
    """How one equation is refitted on all rows. With the defaults, the equation is only measured.

    Attributes
    ----------
    centre, level : (d,), float
        The predictors are centred at `centre`, where the equation's value is `level`. That keeps the digits of a
        column that sits far from zero.
    by_sums : FitBySums, optional
        The refit of the user's own fitter.
    max_residual : float, optional
        For the Newton step of a default equation, which leaves out a row with a larger residual as an outlier.
    """

    centre: np.ndarray | float = 0.0
    level: float = 0.0
    by_sums: FitBySums | None = None
    max_residual: float | None = None

    @property
    def is_planned(self) -> bool:
        return self.by_sums is not None or self.max_residual is not None


@dataclass(frozen=True, eq=False)
class EquationSums:
    """What a pass adds up on the rows of one equation. The last four are None unless a refit is planned.

    Attributes
    ----------
    parts : RuleSums
        The counts and the deviances of those rows, and then of the rows on which each term holds.
    totals : (3,)
        The weighted sums of the exposure, the target and the prediction.
    working : RuleSums
        The loss matrices of the IRLS working residuals, for the same parts. They give the deviance of any nearby
        equation, and in a quadratic family that of any equation at all.
    refit : RuleSums
        The sums that the refit is solved from.
    gradient, hessian : (d + 1,), (d + 1, d + 1)
        The first two derivatives of the predicted total in the coefficients.
    """

    parts: RuleSums
    totals: Tensor
    working: RuleSums | None = None
    refit: RuleSums | None = None
    gradient: Tensor | None = None
    hessian: Tensor | None = None

    @property
    def weight(self) -> float:
        return float(self.parts.mass[0])

    def predicted_total(self, step: Tensor) -> Tensor:
        """Return the total of the predictions after a step of the coefficients, to second order."""
        assert self.gradient is not None
        assert self.hessian is not None
        return self.totals[2] + (self.gradient + self.hessian @ step / 2) @ step

    def length_of(self, step: Tensor) -> float:
        """Return how far a step of the coefficients moves the linear predictor, as a root mean square over the rows."""
        assert self.working is not None
        return float(step @ self.working.losses.matrices[0, 1:, 1:] @ step) ** 0.5

    def keeping_total(self, step: Tensor, family: Family) -> Tensor:
        """Return the step with the intercept moved so that the predictions add up to the observed total."""
        step, (exposure, observed, _) = step.clone(), self.totals
        for _ in range(0 if family.is_quadratic else _INTERCEPT_STEPS):
            shift = family.link(observed / exposure) - family.link(self.predicted_total(step) / exposure)
            # No shift can match rows that all have one outcome.
            step[-1] += shift.nan_to_num(0, 0, 0)
        return step

    def figures(self, step: Tensor | None, total_weight: float) -> tuple[list[TermFit], Totals]:
        """Return the training figures of each part and the totals, after this step of the coefficients, if any."""
        costs, totals = self.parts.mean_costs, self.totals.clone()
        if step is not None and self.working:
            losses = self.working.losses
            costs = costs + (losses.at(step) - losses.at(0 * step)) * self.working.mass / self.parts.mass
            totals[2] = self.predicted_total(step)
        errors = costs.clamp(min=0).sqrt()
        parts = zip(self.parts.counts.tolist(), self.parts.mass.tolist(), errors.tolist(), strict=True)
        fits = [TermFit(rows, min(mass / total_weight, 1.0), error if rows else np.nan) for rows, mass, error in parts]
        return fits, Totals(*totals.tolist())


@dataclass(frozen=True, eq=False)
class TalliedModel:
    """A `model` in a pass over all rows, with a condition and a `RefitPlan` for each equation that is to be counted.

    The model's last equation is counted only if `conditions` ends in an extra one that always holds.
    """

    model: RuleModel
    conditions: Sequence[CodedCondition]
    refits: Sequence[RefitPlan]

    @classmethod
    def of(cls, model: RuleModel, conditions: Sequence[CodedCondition]) -> "TalliedModel":
        """Return the model with no refit planned."""
        return cls(model, conditions, [RefitPlan()] * len(conditions))

    def covers(self, place: int, cells: np.ndarray) -> np.ndarray:
        """Return the (N,) mask of the rows that the equation at this place predicts."""
        return self._masks(place, _term_rows(cells))[0]

    def planned(self, fitters: Sequence[Generalised | None], sample: CodedRows) -> "TalliedModel":
        """Return the model with a refit of each equation, planned on a sample. A fitter of None is the default."""
        refits, z = list(self.refits), as_tensor(sample.target)
        usual = z[~outlying_targets(z, as_tensor(sample.weight / sample.weight.sum()))]
        for place, fitter in enumerate(fitters):
            if not len(own := np.flatnonzero(self.covers(place, sample.cells))):
                continue
            refit = RefitPlan()
            if fitter is None or fitter.equation.takes_offsets:
                centre, coefficients = np.median(sample.predictors[own], axis=0), self.model.weights[place].numpy()
                refit = RefitPlan(centre, float(coefficients[-1] + coefficients[:-1] @ centre))
            if fitter is None:
                refits[place] = replace(refit, max_residual=TARGET_GAP * float(usual.max() - usual.min()))
            else:
                refits[place] = replace(refit, by_sums=fitter.by_sums(*self._tensors(place, refit, sample, own)))
        return replace(self, refits=refits)

    def sums(self, place: int, rows: CodedRows, rows_of: TermRows) -> EquationSums:
        """Return one chunk's part in the sums of the equation at this place."""
        refit, family, masks = self.refits[place], self.model.family, self._masks(place, rows_of)
        own = np.flatnonzero(masks[0])
        holds, (y, z, weight, offset) = as_tensor(masks.take(own, axis=1)), self._tensors(place, refit, rows, own)
        linear = equation_values(y, self._centred_coefficients(place)) + offset
        predicted = family.inverse(linear)
        parts = rule_sums(y[:, :0], z, weight, holds, products=False, costs=family.deviance(linear, z)[None])
        exposure = weight.sum() if rows.exposure is None else weight @ as_tensor(rows.exposure[own])
        totals = torch.stack([exposure, weight @ z, weight @ predicted])
        if not refit.is_planned:
            return EquationSums(parts, totals)
        response, curvature = family.working(linear, z, observed=True)
        working = _loss_sums(y, response - linear, holds * (weight * curvature))
        if refit.by_sums is not None:
            response, factor = refit.by_sums.response(y, z, offset)
            solved_from = _loss_sums(y, response, (weight * factor)[None])
        elif family.is_quadratic and not (is_usual := (z - predicted).abs() <= (refit.max_residual or 0)).all():
            solved_from = _loss_sums(y, (response - linear) * is_usual, (weight * curvature * is_usual)[None])
        else:
            solved_from = map_tensors(lambda each: each[:1], working)
        first, second = _derivatives(family, linear)
        hessian = (y.T * (weight * second)) @ y if second.any() else y.new_zeros(y.shape[1], y.shape[1])
        return EquationSums(parts, totals, working, solved_from, (weight * first) @ y, hessian)

    def newton_steps(self, sums: Sequence[EquationSums], schema: Schema) -> dict[int, Tensor]:
        """Return the Newton step of each default equation's centred coefficients, by the equation's place."""
        places = [
            place
            for place, each in enumerate(sums)
            if self.refits[place].by_sums is None and each.refit is not None and each.refit.counts
        ]
        if not places:
            return {}
        steps = _shared_steps(self.model.weights[places], [sums[place] for place in places], schema)
        return {at: sums[at].keeping_total(step, self.model.family) for at, step in zip(places, steps, strict=True)}

    def steps(self, sums: Sequence[EquationSums], schema: Schema) -> dict[int, Tensor]:
        """Return how far each refitted equation's centred coefficients move, by the equation's place."""
        steps = self.newton_steps(sums, schema)
        for place, (refit, each) in enumerate(zip(self.refits, sums, strict=True)):
            if refit.by_sums is not None and each.refit is not None and each.refit.counts:
                steps[place] = refit.by_sums.solve(each.refit.losses).flatten() - self._centred_coefficients(place)
        return steps

    def moved(self, steps: dict[int, Tensor]) -> "TalliedModel":
        """Return the model whose centred coefficients have taken these steps."""
        if not steps:
            return self
        model, coefficients = self.model, self.model.weights.clone()
        for place, step in steps.items():
            refit, own = self.refits[place], (self._centred_coefficients(place) + step).numpy() + 0.0
            own[-1] = own[-1] + refit.level - np.sum(own[:-1] * refit.centre)
            coefficients[place] = as_tensor(own)
        moved = RuleModel(model.conditions, coefficients, model.family, model.limits)
        return replace(self, model=moved.requires_grad_(False))

    def rule(self, place: int, figures: tuple[list[TermFit], Totals], schema: Schema) -> Rule:
        """Return the `Rule` that shows the equation at this place, with its training figures."""
        (whole, *terms), totals = figures
        *coef, intercept = self.model.weights[place].tolist()
        return Rule(
            Disjunction.of(self.conditions[place], schema.all_columns),
            tuple(coef),
            intercept,
            whole.rows,
            whole.coverage,
            whole.error,
            terms=tuple(terms) or (whole,),
            limits=None if self.model.limits is None else _limits(self.model.limits[place, :-1], coef, schema),
            totals=totals,
        )

    def _masks(self, place: int, rows_of: TermRows) -> np.ndarray:
        """Return the mask of an equation's rows and, if its condition has several terms, a mask for each term."""
        terms = np.array([rows_of(term) for term in self.conditions[place]])
        mask = np.logical_or.reduce(terms)
        for term in (term for earlier in self.conditions[:place] for term in earlier):
            mask &= ~rows_of(term)
        return np.vstack([mask, terms & mask]) if len(terms) > 1 else mask[None]

    def _tensors(self, place: int, refit: RefitPlan, rows: CodedRows, own: np.ndarray) -> tuple[Tensor, ...]:
        """Return the centred `y` within an equation's limits, `z`, the weight and the offset of the rows `own`."""
        # With few predictors, arithmetic is several times quicker on an array that is stored column by column.
        y = np.ones((len(own), rows.predictors.shape[1] + 1), order="F")
        read = y[:, :-1]
        rows.predictors.T.take(own, axis=1, out=read.T, mode="clip")
        if self.model.limits is not None:
            read.clip(*self.model.limits[place, :-1].numpy().T, out=read)
        read -= refit.centre
        z, weight, offset = (torch.from_numpy(each.take(own)) for each in (rows.target, rows.weight, rows.offset))
        return torch.from_numpy(y), z, weight, offset + refit.level

    def _centred_coefficients(self, place: int) -> Tensor:
        """Return an equation's coefficients for the centred `y` and the offset that `_tensors` gives."""
        refit, own = self.refits[place], self.model.weights[place].numpy()
        return as_tensor(np.append(own[:-1], own[-1] + np.sum(own[:-1] * refit.centre) - refit.level))


@dataclass(frozen=True, eq=False)
class Tally:
    """The `sums` of each equation of each model, each column's count of `missing` cells, and the rows that have one."""

    sums: tuple[tuple[EquationSums, ...], ...]
    missing: Tensor
    incomplete_rows: Tensor

    @classmethod
    @torch.no_grad()
    def of(cls, models: Sequence[TalliedModel], chunks: Iterable[CodedRows]) -> "Tally":
        """Return the tally of one pass over the chunks."""
        total = None
        for rows in chunks:
            missing, rows_of = as_tensor(np.isnan(rows.cells)), _term_rows(rows.cells)
            sums = tuple(tuple(each.sums(at, rows, rows_of) for at in range(len(each.conditions))) for each in models)
            part = cls(sums, missing.sum(0), missing.any(1).sum())
            total = part if total is None else map_tensors(torch.add, total, part)
        assert total is not None
        return total


def _loss_sums(y: Tensor, response: Tensor, mass: Tensor) -> RuleSums:
    """Return the sums for the loss matrices of a response on `y`, under each of a few (K, N) weightings of the rows.

    `rule_sums` forms each row's outer product, which pays for many rules that share a response. For one equation, a
    Gram matrix for each weighting is several times quicker.
    """
    sizes, values = mass.sum(-1), torch.cat([-response[None], y.T]).T
    counts = torch.tensor([np.count_nonzero(each) for each in mass.numpy() > 0])
    return RuleSums(counts, sizes, sizes[:1].expand_as(sizes), torch.stack([gram(values, each) for each in mass]))


def _shared_steps(coefficients: Tensor, sums: list[EquationSums], schema: Schema) -> Tensor:
    """Return the (S, d + 1) Newton step of S equations, in which a slope stays shared if it was, and 0 if it was.

    The free parameters are each distinct slope of each predictor, and each intercept. `lift` maps them to the
    equations' coefficients, so the step is the least squares of the lifted loss matrices. Each equation's rows weigh by
    the inverse of its residual variance. One row's worth of ridge holds a rare level where it is.
    """
    is_free = [each.transform not in ("beyond", "effects") for each in schema.predictors]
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


def _term_rows(cells: np.ndarray) -> TermRows:
    """Return a function that gives the rows of a term. Conditions share many splits, so it evaluates each once."""
    holds = cache(lambda split: split.holds(cells))
    return lambda term: np.logical_and.reduce([np.ones(len(cells), bool), *map(holds, term)])


def _limits(limits: Tensor, coef: Sequence[float], schema: Schema) -> Limits | None:
    """Return (d, 2) limits as `Rule.limits`, which has only those of the numbers with a slope."""
    kept = tuple(
        (low, high) if slope and not predictor.is_indicator and np.isfinite(high - low) else None
        for (low, high), slope, predictor in zip(limits.tolist(), coef, schema.predictors, strict=True)
    )
    return kept if any(kept) else None
