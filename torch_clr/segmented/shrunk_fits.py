"""Fit groups of rows, each with its slopes shrunk towards those of a parent.

A slope's distance from the parent's has a normal prior. Its variance is estimated from the rows, as in sparse Bayesian
learning, but is pooled with that of the other slopes. So a few large differences go almost unshrunk, while many
small ones get a common ridge. Every step is differentiable.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torch_clr.equations.intercept import diagonal
from torch_clr.segmented.row_groups import RowGroups
from torch_clr.segmented.standardising import TINY, Standardised
from torch_clr.support.records import map_tensors

NOISE_FLOOR = 1e-12  # a smaller variance of the standardised residuals is rounding
# On a log or logit scale, slopes are seldom far from their parent's: this bounds the prior variance by its inverse.
LINK_PRECISION = 10.0
_ROOT_MEAN = 0.676  # the squared mean of the root of |r|, for a standard normal r
_HUBER = 1.5  # standard deviations: a row with a larger residual weighs less
MAX_RESIDUAL = 14.0  # times the Huber threshold: a residual past this is taken for a mistake
_POOLING = 1.0  # the weight of the common prior variance in each slope's own, where its estimate has at most 1
_SMALL_VARIANCE = 0.003  # of the noise: what the common variance tends to where the rows show no distance
_PRIOR_UPDATES = 3  # in each Newton step
_PARENT_ROWS = 20.0  # the weight of the parent's dispersion in that of a generalised linear fit
_MAX_MOVE = 1.5  # of a Newton step on the link's scale, as a root mean square over the rows


@dataclass(frozen=True, eq=False)
class Fits:
    """G equations.

    Attributes
    ----------
    weights : (G, d)
    variances : (G, d - 1)
        The prior variance of each slope's distance from the parent's.
    noise, unit : (G,)
        The variance of a working residual, and the weight times curvature of one effective row.
    relevance : (G, d - 1)
        About 1 on average, and larger for larger slopes. The prior variances of a child are proportional to it.
    freedom : (G,)
        The effective number of slopes that the rows determine.
    """

    weights: Tensor
    variances: Tensor
    noise: Tensor
    unit: Tensor
    relevance: Tensor
    freedom: Tensor

    @property
    def dispersion(self) -> Tensor:
        """(G,): how far the total cost falls, on average, for each useless weight that is fitted."""
        return self.noise * self.unit

    def repeated(self, count: int) -> "Fits":
        """Each fit `count` times in a row, as the parent of so many groups."""
        return map_tensors(lambda values: values.repeat_interleave(count, 0), self)


@dataclass(frozen=True, eq=False)
class StepSums:
    """What a Newton step needs of each group's rows. The sums of several chunks add.

    Attributes
    ----------
    matrices : (G, d + 1, d + 1)
        The outer products of `[y, working residual]`, with each row's weight times its curvature or Huber weight.
    balance : (G, d + 1)
        The sum of `[y, working residual]`, weighted so that the last entry is the observed less the predicted total.
    curvature, mass, squared_mass : (G,)
    """

    matrices: Tensor
    balance: Tensor
    curvature: Tensor
    mass: Tensor
    squared_mass: Tensor

    @property
    def rows(self) -> Tensor:
        """(G,): the effective number of rows."""
        return (self.mass.square() / self.squared_mass.clamp(min=TINY)).clamp(min=1)


@dataclass(frozen=True, eq=False)
class Grouped:
    """The rows of `Standardised`, gathered into the tiles of `groups`: `y` is (T, S, d), and the others are (T, S)."""

    groups: RowGroups
    rows: Standardised

    @classmethod
    def of(cls, rows: Standardised, members: Tensor) -> "Grouped":
        """From a (G, N) mask."""
        groups = RowGroups.of(members)
        y, z, weight, offset = map(groups.take, (rows.y, rows.z, rows.weight, rows.offset))
        return cls(groups, Standardised(y, z, weight * groups.real, offset, rows.family))

    def mean(self, values: Tensor) -> Tensor:
        """Each group's weighted mean: (T, S) to (G,)."""
        return self.groups.sums(self.rows.weight * values) / self.groups.sums(self.rows.weight).clamp(min=TINY)

    def linear(self, weights: Tensor) -> Tensor:
        return self.groups.products(self.rows.y, weights) + self.rows.offset

    def huber_threshold(self, weights: Tensor) -> Tensor:
        """(G,): from the mean of the residuals' roots, which outliers sway little."""
        roots = ((self.rows.z - self.linear(weights)).square() + NOISE_FLOOR) ** 0.25
        # The second estimate counts no residual for more than a few times the first.
        roots = roots.minimum(2.5 * self.groups.spread(self.mean(roots))[:, None])
        return _HUBER / _ROOT_MEAN * self.mean(roots).square()

    def working(self, weights: Tensor, threshold: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The working residuals, their weights in the loss matrix, and their weights in the balance of the totals."""
        rows, linear = self.rows, self.linear(weights)
        if not rows.family.is_quadratic:
            response, curvature = rows.family.working(linear, rows.z)
            slope = (rows.family.inverse(linear + 1e-3) - rows.family.inverse(linear - 1e-3)) / 2e-3
            return response - linear, rows.weight * curvature, rows.weight * slope
        residual, threshold = rows.z - linear, self.huber_threshold(weights) if threshold is None else threshold
        size = residual.abs() / self.groups.spread(threshold)[:, None]
        tame = rows.weight / (size / MAX_RESIDUAL).clamp(min=1)
        return residual, tame / size.clamp(min=1), tame

    def sums(self, weights: Tensor, threshold: Tensor | None = None) -> StepSums:
        groups, mass = self.groups, self.rows.weight
        residual, curvature, balance = self.working(weights, threshold)
        values = torch.cat([self.rows.y, residual[..., None]], -1)
        totals = groups.sums(torch.stack([curvature, mass, mass.square()], -1))
        return StepSums(groups.grams(values, curvature), groups.added((balance[:, None] @ values)[:, 0]), *totals.mT)

    def constant(self) -> Fits:
        """The fit without slopes, which is the parent of the first equation."""
        family, mean = self.rows.family, self.mean(self.rows.z)
        # Rows that all have one outcome get half a row of the other, so that the link is finite.
        count = self.groups.sums(self.groups.real.to(mean.dtype))
        drawn = mean + (family.inverse(torch.zeros_like(mean)) - mean) / (count + 1)
        level = family.link(mean.where(family.link(mean.detach()).isfinite(), drawn))
        if family.is_quadratic:
            level = self.rows.z[self.groups.real].median().expand_as(mean)
        elif family.takes_exposure:
            level = level - family.link(self.mean(family.inverse(self.rows.offset)).clamp(min=TINY))
        ones = level.new_ones(len(level), self.rows.y.shape[-1] - 1)
        return Fits(torch.cat([level[:, None], 0 * ones], -1), ones, 0 * level, 0 * level, ones, 0 * level)

    def fitted(self, parent: Fits, steps: int, start: Tensor | None = None) -> Fits:
        """Newton steps, or rounds of Huber's reweighting, from the weights `start` or else from the parent's."""
        fits = parent if start is None else replace(parent, weights=start)
        for step in range(steps):
            sums = self.sums(fits.weights)
            fits = stepped(sums, fits, parent, self.rows.family.is_quadratic, is_first=not step)
        return fits


def centred(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Solve (..., w, w) matrices for the intercept in their first column: the sums about the means, and those means."""
    means = matrices[..., 0, 1:] / matrices[..., 0, :1].clamp(min=torch.finfo(matrices.dtype).tiny)
    return matrices[..., 1:, 1:] - means[..., :, None] * matrices[..., None, 0, 1:], means


def stepped(sums: StepSums, fits: Fits, parent: Fits, is_quadratic: bool, is_first: bool = False) -> Fits:
    """One Newton step from `fits`, at whose weights the `sums` were taken, with new estimates of the prior."""
    rows = sums.rows
    unit = sums.curvature.clamp(min=TINY) / rows
    products, means = centred(sums.matrices / unit[:, None, None])
    gram, slope, squares = products[:, :-1, :-1], products[:, :-1, -1], products[:, -1, -1]
    gap = (fits.weights - parent.weights)[:, 1:]
    pull = slope + _times(gram, gap)
    noise, variances = fits.noise, fits.variances
    if is_first:
        noise = squares.clamp(min=0) / rows + NOISE_FLOOR
        variances = 0.1 * noise[:, None] * parent.relevance + gap.square()
    # A group that separates the classes has next to no residuals, which must not lift the shrinkage.
    lent = 0.0 if is_quadratic else _PARENT_ROWS * (parent.unit > 0)
    for _ in range(_PRIOR_UPDATES):
        ridge = noise[:, None] * (1 / variances + (0 if is_quadratic else LINK_PRECISION)) + 1e-9 * rows[:, None]
        inverse = torch.linalg.inv_ex(gram + torch.diag_embed(ridge))[0]
        distance = _times(inverse, pull)
        determined, step = (1 - ridge * diagonal(inverse)).clamp(min=0), distance - gap
        left = (squares + (step * (_times(gram, step) - 2 * slope)).sum(-1)).clamp(min=0)
        free = (rows - 1 - determined.sum(-1)).clamp(min=1)
        noise = (left + lent * parent.dispersion / unit) / (free + lent) + NOISE_FLOOR
        # The common variance is a weighted mean of the squared distances, in which the few large ones count least.
        share = parent.relevance / variances
        share = share / share.mean(-1, keepdim=True)
        common = (share * distance.square() / parent.relevance).sum(-1) + _SMALL_VARIANCE * noise
        common = common / ((share * determined).sum(-1) + 1)
        variances = (distance.square() + _POOLING * common[:, None] * parent.relevance) / (determined + _POOLING)
    move = torch.cat([(means[:, -1] - (means[:, :-1] * step).sum(-1))[:, None], step], -1)
    weights = fits.weights + (move if is_quadratic else limited(move, sums))
    size = (weights[:, 1:].square() + noise[:, None] * diagonal(inverse)).sqrt()
    return Fits(weights, variances, noise, unit, (1 + size / size.mean(-1, keepdim=True)) / 2, determined.sum(-1))


def limited(move: Tensor, sums: StepSums) -> Tensor:
    """The (G, d) Newton step, shortened where it would leave the reach of the quadratic approximation."""
    squares = (move * _times(sums.matrices[:, :-1, :-1], move)).sum(-1) / sums.curvature.clamp(min=TINY)
    return move * (squares / _MAX_MOVE**2).clamp(min=1).rsqrt()[:, None]


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices @ vectors[..., None])[..., 0]
