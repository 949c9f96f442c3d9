"""Count and measure each rule's rows, in one pass over chunks that can also refit the equations on them all."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from torch_clr.equations import FitBySums, Generalised
from torch_clr.families import Family
from torch_clr.logic.named import Disjunction
from torch_clr.losses import gram
from torch_clr.model.prediction import equation_values
from torch_clr.stages.finishing import RuleSums
from torch_clr.support.records import map_tensors
from torch_clr.tabular.coding.coded import CodedRows, as_tensor
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.model.coded_rule import Segment, Term
from torch_clr.tabular.model.rules import Rule, TermFit, Totals

TermRows = Callable[[Term], np.ndarray]


@dataclass(frozen=True, eq=False)
class Entry:
    """A segment to count, less the rows of the `earlier` ones. With a `plan`, its equation is refitted on them all.

    Rows are read from an origin amid them, which keeps the digits of a column that sits far from zero: the predictors
    at `centre`, where the equation is `level`.
    """

    segment: Segment
    earlier: Sequence[Segment] = ()
    plan: FitBySums | None = None
    centre: np.ndarray | float = 0.0
    level: float = 0.0

    def covers(self, cells: np.ndarray) -> np.ndarray:
        return self.masks(_term_rows(cells))[0]

    def masks(self, rows_of: TermRows) -> np.ndarray:
        """Its rows and, if it has several terms, those of them on which each holds."""
        terms = np.array([rows_of(term) for term in self.segment.terms])
        mask = np.logical_or.reduce(terms)
        for term in (term for segment in self.earlier for term in segment.terms):
            mask &= ~rows_of(term)
        return np.vstack([mask, terms & mask]) if len(terms) > 1 else mask[None]

    def planned(self, equation: Generalised, sample: CodedRows) -> "Entry":
        """With the plan for all rows that `equation` makes from a sample of them, if it can make one."""
        own, entry = np.flatnonzero(self.covers(sample.cells)), self
        if len(own) and equation.equation.takes_offsets:
            centre = np.median(sample.predictors[own], axis=0)
            entry = replace(self, centre=centre, level=float(self.segment.intercept + self.segment.coef @ centre))
        return replace(entry, plan=equation.by_sums(*entry.tensors(sample, own)) if len(own) else None)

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
    refit, gradient : RuleSums, (d,), optional
        With a plan: what it solves from, and the derivative of the predicted total in the weights.
    """

    parts: RuleSums
    totals: Tensor
    local: RuleSums | None = None
    refit: RuleSums | None = None
    gradient: Tensor | None = None

    @classmethod
    def of(cls, entry: Entry, rows: CodedRows, rows_of: TermRows, family: Family) -> "EntrySums":
        holds = entry.masks(rows_of)
        own = np.flatnonzero(holds[0])
        holds, (y, z, weight, offset) = holds.take(own, axis=1), entry.tensors(rows, own)
        mass = torch.from_numpy(holds * weight.numpy())
        linear = equation_values(y, entry.weights) + offset
        with torch.enable_grad():
            predicted = weight @ family.inverse(tracked := linear.clone().requires_grad_())
        exposure = weight.sum() if rows.exposure is None else weight @ as_tensor(rows.exposure[own])
        costs = torch.from_numpy(np.where(holds, family.deviance(linear, z).numpy(), 0)) @ weight
        parts = replace(_counted(mass), costs=costs)
        sums = cls(parts, torch.stack([exposure, weight @ z, predicted.detach()]))
        if entry.plan is None:
            return sums
        response, curvature = family.working(linear, z, observed=True)
        refit_response, damping = entry.plan.response(y, z, offset)
        damped = _counted((weight * damping)[None], y, refit_response)
        return replace(
            sums,
            local=_counted(mass * curvature, y, response - linear),
            refit=replace(
                _counted(mass[:1]), fit_products=damped.products, fit_mass=damped.mass, fit_counts=damped.counts
            ),
            gradient=torch.autograd.grad(predicted, tracked)[0] @ y,
        )

    @property
    def weight(self) -> float:
        return float(self.parts.mass[0])

    def rule(self, entry: Entry, schema: Schema, total_weight: float) -> Rule:
        """The entry's rule, with the equation of all its rows if it has a plan."""
        segment, costs, totals = entry.segment, self.parts.mean_costs, self.totals.clone()
        if entry.plan is not None and self.refit and self.local and self.gradient is not None and self.refit.fit_counts:
            weights = entry.plan.solve(self.refit.fit_losses).flatten()
            step, losses = weights - entry.weights, self.local.losses
            costs = costs + (losses.at(step) - losses.at(0 * step)) * self.local.mass / self.parts.mass
            totals[2] += self.gradient @ step
            coef = weights[:-1].numpy() + 0.0
            intercept = float(weights[-1]) + entry.level - float(np.sum(coef * entry.centre))
            segment = replace(segment, coef=coef, intercept=intercept)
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
