"""Fit the nodes of a tree, each with its slopes shrunk towards those of a parent.

A slope's distance from the parent's has a normal prior. Its variance is estimated from the rows, as in sparse Bayesian
learning, but is pooled with that of the other slopes. So a few large differences go almost unshrunk, while many
small ones get a common ridge.

Many subsets of the rows, of different sizes, laid out so that one batched product serves them all.

One problem's rows, in units that make a prior on the slopes meaningful.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.intercept import Origin, diagonal, flat
from torch_clr.equations.newton import constant_fit, irls
from torch_clr.equations.outliers import MAX_RESIDUAL, huber_weights
from torch_clr.equations.protocol import shares_of
from torch_clr.equations.scaling import Scaling
from torch_clr.equations.shrinkage import common_variance
from torch_clr.families import Family, Normal
from torch_clr.losses import PenalisedFit, homogeneous
from torch_clr.support.blocks import added_at
from torch_clr.support.records import map_tensors

TINY = 1e-300  # stands in for the sum over an empty group, as a divisor
NOISE_FLOOR = 1e-12  # a smaller variance of the standardised residuals is rounding
# On a log or logit scale, slopes are seldom far from their parent's: this bounds the prior variance by its inverse.
LINK_PRECISION = 10.0
_ROOT_MEAN = 0.676  # the squared mean of the root of |r|, for a standard normal r
_HUBER = 1.5  # standard deviations: a row with a larger residual weighs less
GROSS_ERROR = MAX_RESIDUAL / _HUBER  # times the Huber threshold: a residual past this is taken for a mistake
_POOLING = 1.0  # the weight of the common prior variance in each slope's own, where its estimate has at most 1
_SMALL_VARIANCE = 0.003  # of the noise: what the common variance tends to where the rows show no distance
_PRIOR_UPDATES = 3  # in each Newton step
_PARENT_ROWS = 20.0  # the weight of the parent's dispersion in that of a generalised linear fit


@dataclass(frozen=True, eq=False)
class RowGroups:
    """G subsets of N rows, cut into T tiles of equal length. The work is that of the rows in them, not of G N rows.

    Attributes
    ----------
    rows : (T, S) int64
        A group's last tile is filled up with copies of its first row, which `real` (T, S) marks as false.
    owner : (T,) int64
        Each tile's group.
    """

    rows: Tensor
    real: Tensor
    owner: Tensor
    count: int

    @classmethod
    def of(cls, members: Tensor) -> "RowGroups":
        """From a (G, N) mask."""
        group, row = members.nonzero().unbind(-1)
        sizes, length = members.sum(-1), max(members.shape[-1] // 32, 32)
        tiles = (sizes + length - 1) // length
        owner = torch.repeat_interleave(tiles)
        shift = (tiles.cumsum(0) - tiles) * length - (sizes.cumsum(0) - sizes)
        rows = row.new_full((len(owner) * length,), -1)
        rows[torch.arange(len(row), device=row.device) + shift[group]] = row
        real = (rows := rows.view(-1, length)) >= 0
        return cls(rows.where(real, rows[:, :1]), real, owner, len(members))

    def take(self, values: Tensor) -> Tensor:
        """The rows' values, tile by tile: (N, ...) to (T, S, ...)."""
        return values.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)

    def spread(self, values: Tensor) -> Tensor:
        """Each tile's copy of its group's values: (G, ...) to (T, ...)."""
        return values.index_select(0, self.owner)

    def added(self, values: Tensor) -> Tensor:
        """The sums over each group's tiles: (T, ...) to (G, ...)."""
        return added_at(values.new_zeros(self.count, *values.shape[1:]), self.owner, values)

    def sums(self, values: Tensor) -> Tensor:
        """The sums over each group's rows: (T, S) to (G,)."""
        return self.added(values.sum(1))

    def grams(self, values: Tensor, weight: Tensor) -> Tensor:
        """Each group's weighted sum of outer products: (T, S, w) and (T, S) to (G, w, w)."""
        return self.added((values * weight[..., None]).mT @ values)

    def products(self, values: Tensor, weights: Tensor) -> Tensor:
        """Each row times its group's weights: (T, S, d) and (G, d) to (T, S)."""
        return (self.spread(weights)[:, None] @ values.mT)[:, 0]

    def ranges(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The least and the most in each group: (T, S, d) to two of (G, d). An empty group has zeros."""
        owner, empty = self.owner[:, None].expand(-1, values.shape[-1]), values.new_zeros(self.count, values.shape[-1])
        least = empty.scatter_reduce(0, owner, values.amin(1), "amin", include_self=False)
        return least, empty.scatter_reduce(0, owner, values.amax(1), "amax", include_self=False)


@dataclass(frozen=True, eq=False)
class Standardised:
    """N rows, all with a positive weight.

    Attributes
    ----------
    y : (N, d) float64
        The intercept, or zeros if there is none, and then the predictors that vary. An outlying cell is read as the
        nearer end of its column's range.
    z, weight, offset : (N,) float64
    family : Family
        A quadratic family has become the normal one, with `z` on the scale of its link.
    """

    y: Tensor
    z: Tensor
    weight: Tensor
    offset: Tensor
    family: Family

    @classmethod
    def of(cls, y: Tensor, z: Tensor, weight: Tensor, offset: Tensor | None, family: Family) -> "Standardised":
        """From rows with a positive weight. `z` is on the link's scale if the family is quadratic."""
        origin, share = Origin.of(y, z), shares_of(weight)
        y, centred_z = origin.moved(y, z)
        scaling = Scaling.of(y, share)
        low, high = scaling.low[0], scaling.high[0]
        y, width = y.clamp(low, high), high - low
        # An indicator has a natural unit. Its standard deviation would leave a rare category almost unshrunk.
        is_indicator = ((y - low).minimum(high - y) <= 1e-4 * width).all(0)
        is_used = (width > 1e-12 * origin.offsets[1:].abs()) & ~flat(low, high) & ~origin.intercept
        slopes = (y / (width / 2).where(is_indicator, scaling.unit[0]))[:, is_used]
        if family.is_quadratic:
            spread = (share @ centred_z.abs().sqrt()).square()
            z, family = centred_z / spread.where(spread > 0, 1), Normal()
        offset = torch.zeros_like(z) if offset is None else offset
        return cls(torch.cat([origin.ones(y)[:, None], slopes], -1), z, weight / weight.mean(), offset, family)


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

    @cached_property
    def sizes(self) -> Tensor:
        """(G,): the effective number of rows."""
        total, squares = self.groups.sums(self.rows.weight), self.groups.sums(self.rows.weight.square())
        return (total.square() / squares.clamp(min=TINY)).clamp(min=1)

    def linear(self, weights: Tensor) -> Tensor:
        """Return the (T, S) linear predictor, without the offset."""
        return self.groups.products(self.rows.y, weights)

    def huber_threshold(self, linear: Tensor) -> Tensor:
        """(G,): from the mean of the residuals' roots, which outliers sway little."""
        roots = ((self.rows.z - linear - self.rows.offset).square() + NOISE_FLOOR) ** 0.25
        # The second estimate counts no residual for more than a few times the first.
        roots = roots.minimum(2.5 * self.groups.spread(self.mean(roots))[:, None])
        return _HUBER / _ROOT_MEAN * self.mean(roots).square()

    def working(self, linear: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (T, S) working response, and each row's weight times its curvature or its Huber weight."""
        rows = self.rows
        response, curvature = rows.family.working(linear + rows.offset, rows.z)
        response = response - rows.offset
        if rows.family.is_quadratic:
            residuals, bound = response - linear, self.groups.spread(self.huber_threshold(linear))[:, None]
            curvature = huber_weights(residuals, bound) * huber_weights(residuals, GROSS_ERROR * bound)
        return response, rows.weight * curvature

    def values(self, residuals: Tensor) -> Tensor:
        """Return the (T, S, d + 1) rows `[-residual, y]`, whose products are a loss matrix."""
        return torch.cat([-residuals[..., None], self.rows.y], -1)

    def matrices(self, weights: Tensor, origin: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss matrices of a Newton step from `weights`, and their (G,) total weight.

        The (G, d + 1, d + 1) matrices are those of the distance from the weights `origin`.
        """
        response, mass = self.working(self.linear(weights))
        return self.groups.grams(self.values(response - self.linear(origin)), mass), self.groups.sums(mass)

    def fitted(self, parent: Fits, steps: int, start: Tensor | None = None) -> Fits:
        """Newton steps, or rounds of Huber's reweighting, from the weights `start` or else from the parent's."""
        family, inherited = self.rows.family, self.linear(parent.weights)
        first = parent if start is None else replace(parent, weights=start)

        def solve(response: Tensor, mass: Tensor, last: Fits | None) -> tuple[Fits, Tensor]:
            unit = self.groups.sums(mass).clamp(min=TINY) / self.sizes
            matrices = self.groups.grams(self.values(response - inherited), mass) / unit[:, None, None]
            last = last or _first_prior(matrices, self.sizes, first, parent)
            fits = _shrunk(matrices, self.sizes, replace(last, unit=unit), parent, family.is_quadratic)
            return fits, self.linear(fits.weights)

        return irls(family, self.working, solve, inherited if start is None else self.linear(start), steps).fit


def constant_fits(rows: Standardised, members: Tensor) -> Fits:
    """Return the fits without slopes on the rows of a (G, N) mask, which are the parents of the first equations."""
    level = rows.z.median().expand(len(members), 1)
    if not rows.family.is_quadratic:
        offset = rows.offset if rows.family.takes_exposure else None
        level = constant_fit(rows.family, rows.z, shares_of(rows.weight * members), offset, members.sum(-1, True))
    ones, zeros = level.new_ones(len(level), rows.y.shape[-1] - 1), level.new_zeros(len(level))
    return Fits(torch.cat([level, 0 * ones], -1), ones, zeros, zeros, ones, zeros)


def _first_prior(matrices: Tensor, rows: Tensor, start: Fits, parent: Fits) -> Fits:
    """Return `start` with the variance of its residuals, and a prior that admits its distance from the parent."""
    distance = start.weights - parent.weights
    sums = matrices @ (point := homogeneous(distance))[..., None]
    squares = (point * sums[..., 0]).sum(-1) - sums[:, 1, 0].square() / matrices[:, 1, 1].clamp(min=TINY)
    noise = squares.clamp(min=0) / rows + NOISE_FLOOR
    return replace(start, noise=noise, variances=0.1 * noise[:, None] * parent.relevance + distance[:, 1:].square())


def _shrunk(matrices: Tensor, rows: Tensor, last: Fits, parent: Fits, is_quadratic: bool) -> Fits:
    """Fit loss matrices of the distance from the parent, in effective rows, and update the prior of the `last` fits."""
    noise, variances, rows, relevance = last.noise[:, None], last.variances, rows[:, None], parent.relevance
    # A group that separates the classes has next to no residuals, which must not lift the shrinkage.
    lent = _PARENT_ROWS * (not is_quadratic) * (parent.unit[:, None] > 0)
    lent_loss = lent * (parent.dispersion / last.unit)[:, None]
    for _ in range(_PRIOR_UPDATES):
        ridge = noise * (1 / variances + (0 if is_quadratic else LINK_PRECISION)) + 1e-9 * rows
        fit = PenalisedFit(matrices, pad(ridge, (1, 0)))
        doubt, squares = diagonal(fit.inverse())[:, 1:], fit.coefficients[:, 1:].square()
        freedom = (1 - ridge * doubt).clamp(min=0)
        free = (rows - 1 - freedom.sum(-1, keepdim=True)).clamp(min=1)
        noise = (fit.loss().clamp(min=0)[:, None] + lent_loss) / (free + lent) + NOISE_FLOOR
        common = common_variance(squares / relevance, freedom, relevance / variances, _SMALL_VARIANCE * noise)
        variances = (squares + _POOLING * common * relevance) / (freedom + _POOLING)
    weights = parent.weights + fit.coefficients
    size = (weights[:, 1:].square() + noise * doubt).sqrt()
    return Fits(weights, variances, noise[:, 0], last.unit, (1 + size / size.mean(-1, True)) / 2, freedom.sum(-1))
