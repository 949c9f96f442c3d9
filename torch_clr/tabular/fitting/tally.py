"""Count and measure each rule's rows, in one pass over chunks that can also refit the equations on them all."""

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
from torch_clr.rows.refitting import RuleSums
from torch_clr.rules.named import Disjunction
from torch_clr.rules.prediction import equation_values
from torch_clr.support.records import map_tensors
from torch_clr.tabular.coding.coded import CodedRows, as_tensor
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.model.coded_rule import Segment, Term
from torch_clr.tabular.model.rules import Rule, TermFit, Totals

TermRows = Callable[[Term], np.ndarray]

_SHIFTS = 8  # steps that move an intercept to the observed total


@dataclass(frozen=True, eq=False)
class Entry:
    """A segment to count, less the rows of the `earlier` ones. Its equation may be refitted on them all.

    A user's own equation is refitted by its `plan`. A default equation takes one Newton step on the rows whose target
    lies within `reach` of the prediction.

    Rows are read from an origin amid them, which keeps the digits of a column that sits far from zero: the predictors
    at `centre`, where the equation is `level`.
    """

    segment: Segment
    earlier: Sequence[Segment] = ()
    plan: FitBySums | None = None
    centre: np.ndarray | float = 0.0
    level: float = 0.0
    reach: float | None = None

    def covers(self, cells: np.ndarray) -> np.ndarray:
        return self.masks(_term_rows(cells))[0]

    def masks(self, rows_of: TermRows) -> np.ndarray:
        """Its rows and, if it has several terms, those of them on which each holds."""
        terms = np.array([rows_of(term) for term in self.segment.terms])
        mask = np.logical_or.reduce(terms)
        for term in (term for segment in self.earlier for term in segment.terms):
            mask &= ~rows_of(term)
        return np.vstack([mask, terms & mask]) if len(terms) > 1 else mask[None]

    def planned(self, equation: Generalised | None, sample: CodedRows) -> "Entry":
        """Return the entry with its plan for all rows, from a sample of them. None stands for the default equation."""
        own, entry = np.flatnonzero(self.covers(sample.cells)), self
        if not len(own):
            return self
        if equation is None or equation.equation.takes_offsets:
            centre = np.median(sample.predictors[own], axis=0)
            entry = replace(self, centre=centre, level=float(self.segment.intercept + self.segment.coef @ centre))
        if equation is not None:
            return replace(entry, plan=equation.by_sums(*entry.tensors(sample, own)))
        z, share = as_tensor(sample.target), as_tensor(sample.weight / sample.weight.sum())
        usual = z[~outlying_targets(z, share)]
        return replace(entry, reach=TARGET_GAP * float(usual.max() - usual.min()))

    def tensors(self, rows: CodedRows, own: np.ndarray) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For the rows numbered `own`: `y`, within the equation's limits; `z`; the weights; and the offset."""
        # With few predictors, arithmetic is several times quicker on an array that is stored column by column.
        y = np.ones((len(own), rows.predictors.shape[1] + 1), order="F")
        read = y[:, :-1]
        rows.predictors.T.take(own, axis=1, out=read.T, mode="clip")
        if self.segment.limits is not None:
            read.clip(*self.segment.limits.T, out=read)
        read -= self.centre
        z, weight, offset = (torch.from_numpy(each.take(own)) for each in (rows.target, rows.weight, rows.offset))
        return torch.from_numpy(y), z, weight, offset + self.level

    @property
    def weights(self) -> Tensor:
        """Those of the segment, for `tensors`."""
        coef = self.segment.coef
        return as_tensor(np.append(coef, self.segment.intercept + np.sum(coef * self.centre) - self.level))

    def moved(self, step: Tensor) -> "Entry":
        """Return the entry whose `weights` have taken this step."""
        weights = self.weights + step
        coef = weights[:-1].numpy() + 0.0
        intercept = float(weights[-1]) + self.level - float(np.sum(coef * self.centre))
        return replace(self, segment=replace(self.segment, coef=coef, intercept=intercept))


@dataclass(frozen=True, eq=False)
class EntrySums:
    """What a pass adds up for an entry, under the equation that it has.

    Attributes
    ----------
    parts : RuleSums
        For its rows, and then for those on which each term holds.
    totals : (3,)
        The exposure, the target and the prediction.
    local : RuleSums, optional
        With a plan: the loss matrices of the working residuals. They tell the deviance of any nearby equation, and in
        a quadratic family that of any equation at all.
    refit : RuleSums, optional
        With a plan: what it solves from.
    gradient, hessian : (d,), (d, d), optional
        With a plan: the first two derivatives of the predicted total in the weights.
    """

    parts: RuleSums
    totals: Tensor
    local: RuleSums | None = None
    refit: RuleSums | None = None
    gradient: Tensor | None = None
    hessian: Tensor | None = None

    @classmethod
    def of(cls, entry: Entry, rows: CodedRows, rows_of: TermRows, family: Family) -> "EntrySums":
        holds = entry.masks(rows_of)
        own = np.flatnonzero(holds[0])
        holds, (y, z, weight, offset) = holds.take(own, axis=1), entry.tensors(rows, own)
        mass = torch.from_numpy(holds * weight.numpy())
        linear = equation_values(y, entry.weights) + offset
        exposure = weight.sum() if rows.exposure is None else weight @ as_tensor(rows.exposure[own])
        costs = torch.from_numpy(np.where(holds, family.deviance(linear, z).numpy(), 0)) @ weight
        parts = replace(_counted(mass), costs=costs)
        sums = cls(parts, torch.stack([exposure, weight @ z, weight @ family.inverse(linear)]))
        if entry.plan is None and entry.reach is None:
            return sums
        response, curvature = family.working(linear, z, observed=True)
        if entry.plan is None:
            assert entry.reach is not None
            is_usual = ((z - family.inverse(linear)).abs() <= entry.reach) | (not family.is_quadratic)
            refit_response, damping = (response - linear) * is_usual, curvature * is_usual
        else:
            refit_response, damping = entry.plan.response(y, z, offset)
        damped = _counted((weight * damping)[None], y, refit_response)
        slopes, bends = _derivatives(family, linear)
        return replace(
            sums,
            local=_counted(mass * curvature, y, response - linear),
            refit=replace(
                _counted(mass[:1]), fit_products=damped.products, fit_mass=damped.mass, fit_counts=damped.counts
            ),
            gradient=(weight * slopes) @ y,
            hessian=(y.T * (weight * bends)) @ y if bends.any() else y.new_zeros(y.shape[1], y.shape[1]),
        )

    @property
    def weight(self) -> float:
        return float(self.parts.mass[0])

    def predicted_total(self, step: Tensor) -> Tensor:
        """Return the total of the predictions after a step of the weights, to second order."""
        assert self.gradient is not None
        assert self.hessian is not None
        return self.totals[2] + (self.gradient + self.hessian @ step / 2) @ step

    def length_of(self, step: Tensor) -> float:
        """Return how far a step moves the linear predictor, as a root mean square over the rows."""
        assert self.local is not None
        return float(step @ self.local.losses.matrices[0, 1:, 1:] @ step) ** 0.5

    def keeping_total(self, step: Tensor, family: Family) -> Tensor:
        """Return the step with the intercept moved so that the predictions add up to the observed total."""
        step, (exposure, observed, _) = step.clone(), self.totals
        for _ in range(0 if family.is_quadratic else _SHIFTS):
            shift = family.link(observed / exposure) - family.link(self.predicted_total(step) / exposure)
            # No shift can match rows that all have one outcome.
            step[-1] += shift.nan_to_num(0, 0, 0)
        return step

    def rule(self, entry: Entry, step: Tensor | None, schema: Schema, total_weight: float) -> Rule:
        """Return the entry's rule. With a `step`, its weights move that far, to the equation of all its rows."""
        segment, costs, totals = entry.segment, self.parts.mean_costs, self.totals.clone()
        if step is not None and self.local:
            segment, losses = entry.moved(step).segment, self.local.losses
            costs = costs + (losses.at(step) - losses.at(0 * step)) * self.local.mass / self.parts.mass
            totals[2] = self.predicted_total(step)
        parts = zip(
            self.parts.counts.tolist(), self.parts.mass.tolist(), costs.clamp(min=0).sqrt().tolist(), strict=True
        )
        whole, *terms = (
            TermFit(rows, min(mass / total_weight, 1.0), error if rows else np.nan) for rows, mass, error in parts
        )
        return Rule(
            Disjunction.of(segment.terms, schema.all_columns),
            tuple(segment.coef.tolist()),
            float(segment.intercept),
            whole.rows,
            whole.coverage,
            whole.error,
            terms=tuple(terms) or (whole,),
            limits=_limits(segment, schema),
            totals=Totals(*totals.tolist()),
        )


@dataclass(frozen=True, eq=False)
class Tally:
    """The sums of each entry, each column's count of missing cells, and the number of rows that have one."""

    sums: tuple[EntrySums, ...]
    missing: Tensor
    incomplete_rows: Tensor

    @classmethod
    @torch.no_grad()
    def of(cls, entries: Sequence[Entry], chunks: Iterable[CodedRows], family: Family) -> "Tally":
        total = None
        for rows in chunks:
            missing, rows_of = as_tensor(np.isnan(rows.cells)), _term_rows(rows.cells)
            part = cls(
                tuple(EntrySums.of(each, rows, rows_of, family) for each in entries),
                missing.sum(0),
                missing.any(1).sum(),
            )
            total = part if total is None else map_tensors(torch.add, total, part)
        assert total is not None
        return total

    def steps(self, entries: Sequence[Entry], places: range, schema: Schema, family: Family) -> list[Tensor | None]:
        """Return how far the weights of the entries at these places move in their refit, or None if they stay."""
        steps: dict[int, Tensor] = {}
        defaults: dict[int, RuleSums] = {}
        for place in places:
            entry, refit = entries[place], self.sums[place].refit
            if refit is None or not refit.fit_counts:
                continue
            if entry.plan is None:
                defaults[place] = refit
            else:
                steps[place] = entry.plan.solve(refit.fit_losses).flatten() - entry.weights
        if defaults:
            weights = torch.stack([entries[place].weights for place in defaults])
            for place, step in zip(defaults, _shared_steps(weights, list(defaults.values()), schema), strict=True):
                steps[place] = self.sums[place].keeping_total(step, family)
        return [steps.get(place) for place in places]


def _shared_steps(weights: Tensor, sums: list[RuleSums], schema: Schema) -> Tensor:
    """Return the (S, d) Newton step of S equations, in which a slope stays shared if it was, and 0 if it was.

    Each segment's rows weigh by the inverse of its noise. One row's worth of ridge holds a rare level where it is.
    """
    is_free = [each.transform not in ("beyond", "effects") for each in schema.predictors]
    slopes, own = weights[:, :-1] * weights.new_tensor(is_free), torch.eye(len(weights), dtype=torch.bool)
    terms = [(place, each == value) for place, each in enumerate(slopes.T) for value in each[each != 0].unique()]
    lift = weights.new_zeros(len(terms) + len(own), *weights.shape)
    for term, (place, segments) in enumerate([*terms, *((-1, each) for each in own)]):
        lift[term, segments, place] = 1
    matrices = torch.cat([each.fit_losses.matrices for each in sums])
    rows = torch.cat([each.counts for each in sums])[:, None, None]
    noise = matrices[:, :1, :1] + 1e-6 * matrices[:, 0, 0].max() + 1e-200
    is_level = weights.new_tensor([0, *(each.is_indicator for each in schema.predictors), 0])
    matrices = (matrices * rows + torch.diag(is_level)) / noise
    lift = pad(lift.transpose(0, 1), (1, 0, 1, 0))
    lift[:, 0, 0] = 1
    return least_squares((lift @ matrices @ lift.mT).sum(0)) @ lift[:, 1:, 1:]


@torch.enable_grad()
def _derivatives(family: Family, linear: Tensor) -> tuple[Tensor, Tensor]:
    """Return the first two derivatives of each row's prediction in its equation's value."""
    linear = linear.clone().requires_grad_()
    (first,) = torch.autograd.grad(family.inverse(linear).sum(), linear, create_graph=True)
    second = torch.autograd.grad(first.sum(), linear)[0] if first.requires_grad else torch.zeros_like(first)
    return first.detach(), second


def _counted(mass: Tensor, y: Tensor | None = None, response: Tensor | None = None) -> RuleSums:
    """The sums under each of K weightings (K, N) of the rows, and with `y` and a `response` their loss matrices."""
    sizes = mass.sum(-1)
    sums = RuleSums(
        torch.tensor([np.count_nonzero(each) for each in mass.numpy() > 0]), sizes, sizes[:1].expand_as(sizes)
    )
    if y is None or response is None:
        return sums
    values = torch.cat([-response[None], y.T]).T
    return replace(sums, products=torch.stack([gram(values, each) for each in mass]))


def _term_rows(cells: np.ndarray) -> TermRows:
    """The rows of a term. The entries share many literals, each of which is evaluated once."""
    holds = cache(lambda split: split.holds(cells))
    return lambda term: np.logical_and.reduce([np.ones(len(cells), bool), *map(holds, term)])


def _limits(segment: Segment, schema: Schema) -> tuple[tuple[float, float] | None, ...] | None:
    """Only a number with a slope has limits that matter."""
    if segment.limits is None:
        return None
    each = zip(segment.limits.tolist(), segment.coef, schema.predictors, strict=True)
    limits = tuple(
        (low, high) if coef and not predictor.is_indicator and np.isfinite(high - low) else None
        for (low, high), coef, predictor in each
    )
    return limits if any(limits) else None
