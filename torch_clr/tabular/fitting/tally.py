"""Count and measure the rows of a model's equations, in a pass over chunks that can also refit the equations.

The user's own fitter is refitted by its `FitBySums`. A default equation keeps the terms that it selected on the sample,
and takes a Newton step on all rows.
"""

from collections.abc import Callable, Collection, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations import Generalised
from torch_clr.equations.generalised import max_move
from torch_clr.equations.outliers import TARGET_GAP, outlying_targets
from torch_clr.families import Family
from torch_clr.losses import TermLosses, gram, homogeneous, least_squares
from torch_clr.rules.named import Disjunction
from torch_clr.tabular.coding.coded import CodedCondition, CodedRows, Term, as_tensor
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.fitting.equation_set import EquationSet
from torch_clr.tabular.model.rules import Rule, TermFit, Totals, as_tuples

# A function that gives the (N,) mask of the rows on which a term holds.
TermRows = Callable[[Term], np.ndarray]

_INTERCEPT_STEPS = 8  # that move an intercept until the predictions add up to the observed total
_LONGEST_STEP = 1.0  # of the linear predictor, as a root mean square: a longer Newton step would overshoot


class Tally:
    """One equation, and what a pass adds up on its rows: those on which `condition` holds and `earlier` does not.

    Attributes
    ----------
    coefficients, limits : (d + 1,), (d, 2)
        With T classes the coefficients are (d + 1, T).
    centre, level : (d,), float
        The coefficients are for predictors that are centred at `centre`, and `level` is added to their value. That
        keeps the digits of a column that sits far from zero.
    sums : dict of tensors
        The (K,) "counts", "weights" and "deviances" of the equation's rows and then, if the condition has several
        terms, of each term's rows. "totals" has the weighted sums of the exposure, the target and the prediction.
    """

    def __init__(self, fit: EquationSet, conditions: Sequence[CodedCondition], family: Family) -> None:
        """Take the equation of the last of these `conditions` from a `fit` of them, and perhaps of later ones."""
        at, self.condition, self.earlier = len(conditions) - 1, conditions[-1], sum(conditions[:-1], ())
        self.coefficients = as_tensor(np.concatenate([fit.coef[at], fit.intercepts[[at]]]))
        self.family, self.limits, self.centre, self.level = family, fit.limits[at], np.zeros(len(fit.predictors)), 0.0
        self.sums: dict[str, Tensor] = {}

    @property
    def weight(self) -> float:
        return float(self.sums["weights"][0])

    def covers(self, cells: np.ndarray) -> np.ndarray:
        """Return the (N,) mask of the rows that the equation predicts."""
        return self._masks(term_rows(cells))[0]

    def add(self, rows: CodedRows, rows_of: TermRows) -> None:
        """Add one chunk of `rows` to the sums. `rows_of` gives the mask of a term in that chunk."""
        masks = self._masks(rows_of)
        own = np.flatnonzero(masks[0])
        sums = self._sums(as_tensor(masks.take(own, axis=1)), *self._tensors(rows, own))
        self.sums = {name: self.sums.get(name, 0) + values for name, values in sums.items()}

    def rule(self, total_weight: float, schema: Schema) -> Rule:
        """Return the equation as a `Rule` with its training figures. Each coverage is a share of `total_weight`."""
        errors = (self.sums["deviances"] / self.sums["weights"]).clamp(min=0).sqrt()
        coverages = (self.sums["weights"] / total_weight).clamp(max=1)
        whole, *terms = map(TermFit, self.sums["counts"].tolist(), coverages.tolist(), errors.tolist())
        coef, intercept = self.coefficients[:-1].numpy().T, self.coefficients[-1].numpy()
        by_output = tuple(Totals(*each) for each in self.sums["totals"].view(3, -1).T.tolist())
        is_read = np.atleast_2d(coef).any(0) & np.array([not each.is_indicator for each in schema.predictors], bool)
        is_clamped = is_read & np.isfinite(self.limits).all(1)
        limits = tuple(tuple(own) if has else None for own, has in zip(self.limits.tolist(), is_clamped, strict=True))
        return Rule(
            Disjunction.of(self.condition, schema.all_columns),
            as_tuples(coef),
            as_tuples(intercept + self.level - coef @ self.centre),
            **vars(whole),
            terms=tuple(terms) or (whole,),
            limits=limits if is_clamped.any() else None,
            totals=None if self.family.has_classes else by_output[0],
            class_totals=by_output if self.family.has_classes else (),
        )

    def _sums(self, holds: Tensor, y: Tensor, z: Tensor, weight: Tensor, offset: Tensor) -> dict[str, Tensor]:
        """Return the `sums` of some of the equation's rows. `holds` (K, n) marks the rows of each part."""
        family, mass = self.family, holds * weight
        linear = y @ self.coefficients + (0 if family.has_classes else offset)
        observed = (z[:, None] == torch.arange(linear.shape[-1])).double() if family.has_classes else z
        totals = (weight @ each for each in ((offset - self.level).exp(), observed, family.inverse(linear)))
        sums = {"counts": holds.sum(1), "weights": mass.sum(1), "totals": torch.stack(torch.broadcast_tensors(*totals))}
        return sums | {"deviances": (family.deviance(linear, z).where(holds, 0) * mass).sum(1)}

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
        read = rows.predictors.T.take(own, axis=1, out=y[:, :-1].T, mode="clip").T
        read.clip(*self.limits.T, out=read)
        read -= self.centre
        z, weight, offset = (torch.from_numpy(each.take(own)) for each in (rows.target, rows.weight, rows.offset))
        return torch.from_numpy(y), z, weight, offset + self.level


class RefitTally(Tally):
    """A tally that, once it is `planned`, also refits its equation: by the user's fitter, or else by a Newton step.

    A stray cell that the sample lacked can give one row a prediction that outweighs all the others. So a row takes
    part only if the sample's coefficients give it a value near those of the sample's own rows. Under a log link, its
    amount must not be far beyond the sample's either.

    Attributes
    ----------
    sums : dict of tensors
        Those of a `Tally`, the count of the "far" rows, and these of the near rows: "working" has the (K, d + 2, d + 2)
        total loss matrices of the IRLS working residuals, which give the deviance of any nearby equation, and in a
        quadratic family that of any equation. "refit" is the matrix to solve. "near" has their totals, and "gradient"
        and "hessian" the derivatives of their predicted total in the coefficients.
    """

    def planned(self, fitter: Generalised | None, sample: CodedRows) -> bool:
        """Set up the refit from what the `sample` shows, and return whether a refit is possible."""
        if not len(own := np.flatnonzero(self.covers(sample.cells))):
            return False
        z, family, reach = as_tensor(sample.target), self.family, max_move(self.family)
        usual = z[~outlying_targets(z, as_tensor(sample.weight / sample.weight.sum()), not family.is_quadratic)]
        if family.is_quadratic and fitter is None:
            reach = float(family.link(usual.max()) - family.link(usual.min())) or reach
        if fitter is None or fitter.equation.takes_offsets:
            self.centre, slopes = np.median(sample.predictors[own], axis=0), self.coefficients[:-1]
            self.level = float(self.coefficients[-1] + slopes @ as_tensor(self.centre))
            self.coefficients = pad(slopes, (0, 1))
        tensors, self._of_sample = self._tensors(sample, own), self.coefficients
        values = tensors[0] @ self.coefficients
        self._near = float(values.min()) - reach, float(values.max()) + reach
        self._max_residual = TARGET_GAP * float(usual.max() - usual.min())
        self.by_sums = None if fitter is None else fitter.by_sums(*tensors)
        return fitter is None or self.by_sums is not None

    def length_of(self, step: Tensor) -> float:
        """Return how far a step of the coefficients moves the linear predictor, as a root mean square over the rows."""
        return float(step @ _mean_losses(self.sums["working"][:1]).matrices[0, 1:, 1:] @ step) ** 0.5

    def keeping_total(self, step: Tensor) -> Tensor:
        """Return the step with the intercept moved so that the near rows' predictions add up to their total."""
        step, (exposure, observed, _), link = step.clone(), self.sums["near"], self.family.link
        for _ in range(0 if self.family.is_quadratic else _INTERCEPT_STEPS):
            # No shift can match rows that all have one outcome.
            step[-1] += (link(observed / exposure) - link(self._total_after(step) / exposure)).nan_to_num(0, 0, 0)
        return step

    def move(self, step: Tensor) -> None:
        """Add a step to the coefficients, and update the deviances and the predicted total to second order."""
        self.coefficients, point, working = self.coefficients + step + 0.0, homogeneous(step), self.sums["working"]
        self.sums["deviances"] += working @ point @ point - working[:, 0, 0]
        self.sums["totals"][2] += self._total_after(step) - self.sums["near"][2]

    def _total_after(self, step: Tensor) -> Tensor:
        """Return the total of the near rows' predictions after a step of the coefficients, to second order.

        Under a log link it is exact in the intercept, which one large target can move far.
        """
        factor, step = (step[-1].exp(), pad(step[:-1], (0, 1))) if self.family.has_log_link else (1.0, step)
        return factor * (self.sums["near"][2] + (self.sums["gradient"] + self.sums["hessian"] @ step / 2) @ step)

    def _sums(self, holds: Tensor, y: Tensor, z: Tensor, weight: Tensor, offset: Tensor) -> dict[str, Tensor]:
        sums, values, family = super()._sums(holds, y, z, weight, offset), y @ self._of_sample, self.family
        linear, is_near = y @ self.coefficients + offset, values == values.clamp(*self._near)
        if self.by_sums is None and self._max_residual and family.has_log_link and not family.is_quadratic:
            is_near &= z <= (TARGET_GAP * family.inverse(linear)).clamp(min=self._max_residual)
        if not is_near.all():
            holds, y, z, weight = holds[:, is_near], y[is_near], z[is_near], weight[is_near]
            offset, linear = offset[is_near], linear[is_near]
        predicted, (response, curvature) = family.inverse(linear), family.working(linear, z, observed=True)
        sums["working"] = _total_losses(y, response - linear, holds * (weight * curvature))
        if self.by_sums is not None:
            response, factor = self.by_sums.response(y, z, offset)
            sums["refit"] = _total_losses(y, response, (weight * factor)[None])
        elif family.is_quadratic and not (is_usual := (z - predicted).abs() <= self._max_residual).all():
            sums["refit"] = _total_losses(y, (response - linear) * is_usual, (weight * curvature * is_usual)[None])
        first, second = _derivatives(family, linear)
        sums["hessian"] = gram(y, weight * second) if second.any() else y.new_zeros(y.shape[1], y.shape[1])
        sums["near"] = torch.stack([(offset - self.level).exp(), z, predicted]) @ weight
        return {"refit": sums["working"][:1], "gradient": (weight * first) @ y, "far": (~is_near).sum()} | sums


def take_steps(tallies: Sequence[Tally], schema: Schema, held: Collection[str]) -> float:
    """Refit those of one list's equations that are planned for it, in place. Return the longest inexact step's length.

    The slopes of the `held` columns stay as they are.
    """
    refits = [each for each in tallies if isinstance(each, RefitTally) and each.sums["refit"][0, -1, -1] > 0]
    for each in refits:
        if each.by_sums is not None:
            each.move(each.by_sums.solve(_mean_losses(each.sums["refit"])).flatten() - each.coefficients)
    if not (stepping := [each for each in refits if each.by_sums is None]):
        return 0.0
    steps = _shared_steps(stepping, schema, held)
    # In a quadratic family, a step of any length is exact.
    longest = 0.0 if stepping[0].family.is_quadratic else max(map(RefitTally.length_of, stepping, steps))
    for each, step in zip(stepping, steps / max(1, longest / _LONGEST_STEP), strict=True):
        each.move(each.keeping_total(step))
    return longest


def _total_losses(y: Tensor, response: Tensor, mass: Tensor) -> Tensor:
    """Return the total loss matrices of a response on `y`, under each of a few (K, N) weightings of the rows."""
    values = torch.cat([-response[None], y.T]).T
    return torch.stack([gram(values, each) for each in mass])


def _mean_losses(totals: Tensor) -> TermLosses:
    """Return the mean losses from total loss matrices. Their last predictor is 1, so their corner is the weight."""
    return TermLosses.from_sums(totals, totals[:, -1, -1])


def _shared_steps(refits: Sequence[RefitTally], schema: Schema, held: Collection[str]) -> Tensor:
    """Return the (S, d + 1) Newton steps of S equations, which keep equal slopes equal and slopes of 0 at 0.

    The free parameters are each intercept and each distinct slope of each predictor, but for trends, tables of effects
    and the `held` columns. `lift` maps them to the equations' coefficients, so the step is the least squares of the
    lifted loss matrices. Each equation's rows weigh by the inverse of its residual variance. One row's worth of ridge
    holds a rare level where it is.
    """
    is_free = [each.transform not in ("beyond", "effects") and each.column not in held for each in schema.predictors]
    slopes = torch.stack([each.coefficients[:-1] for each in refits]) * torch.tensor(is_free)
    terms = [(place, each == value) for place, each in enumerate(slopes.T, 1) for value in each[each != 0].unique()]
    terms += [(-1, each) for each in torch.eye(len(refits), dtype=torch.bool)]
    lift = slopes.new_zeros(len(refits), len(terms) + 1, len(is_free) + 2)
    for term, (place, equations) in enumerate([(0, slice(None)), *terms]):
        lift[equations, term, place] = 1
    matrices = _mean_losses(torch.cat([each.sums["refit"] for each in refits])).matrices
    rows = torch.stack([each.sums["counts"][0] for each in refits])[:, None, None]
    variances = matrices[:, :1, :1] + 1e-6 * matrices[:, 0, 0].max() + 1e-200
    is_level = slopes.new_tensor([0, *(each.is_indicator for each in schema.predictors), 0])
    matrices = (matrices * rows + torch.diag(is_level)) / variances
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
