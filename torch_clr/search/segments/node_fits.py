"""Fit the nodes of a tree in one batch, each with its slopes shrunk towards those of its parent.

A slope's distance from the parent's has a normal prior. Its variance is estimated from the rows, as in sparse Bayesian
learning, but is pooled with that of the other slopes. So a few large differences go almost unshrunk, while many small
ones get a common ridge.

`StandardRows` puts the rows in units that make such a prior meaningful. `RowTiles` lays out nodes of different sizes so
that one batched product serves them all, and `NodeRows` fits them.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.generalised import constant_fit, irls
from torch_clr.equations.intercept import Origin, diagonal, flat
from torch_clr.equations.outliers import MAX_RESIDUAL, Scaling, huber_weights
from torch_clr.equations.protocol import shares_of
from torch_clr.equations.shrinkage import common_variance
from torch_clr.families import Family, Normal
from torch_clr.losses import PenalisedFit, homogeneous
from torch_clr.support.tensors import added_at, map_tensors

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
class RowTiles:
    """G groups of rows, cut into T tiles of S rows, so that batched work grows with the groups' sizes and not with G N.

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
    def of(cls, members: Tensor) -> "RowTiles":
        """Lay out the groups of rows that a (G, N) mask marks."""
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
        """Gather the rows' values into the tiles: (N, ...) to (T, S, ...)."""
        return values.index_select(0, self.rows.flatten()).unflatten(0, self.rows.shape)

    def spread(self, values: Tensor) -> Tensor:
        """Copy each group's values to each of its tiles: (G, ...) to (T, ...)."""
        return values.index_select(0, self.owner)

    def added(self, values: Tensor) -> Tensor:
        """Sum values over each group's tiles: (T, ...) to (G, ...)."""
        return added_at(values.new_zeros(self.count, *values.shape[1:]), self.owner, values)

    def sums(self, values: Tensor) -> Tensor:
        """Sum values over each group's rows: (T, S) to (G,)."""
        return self.added(values.sum(1))

    def grams(self, values: Tensor, weight: Tensor) -> Tensor:
        """Return each group's weighted Gram matrix: (T, S, w) values and (T, S) weights to (G, w, w)."""
        return self.added((values * weight[..., None]).mT @ values)

    def products(self, values: Tensor, coefficients: Tensor) -> Tensor:
        """Multiply each row by its group's coefficients: (T, S, d) and (G, d) to (T, S)."""
        return (self.spread(coefficients)[:, None] @ values.mT)[:, 0]

    def ranges(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return each group's (G, d) minimum and maximum of (T, S, d) values. An empty group has zeros."""
        owner, empty = self.owner[:, None].expand(-1, values.shape[-1]), values.new_zeros(self.count, values.shape[-1])
        least = empty.scatter_reduce(0, owner, values.amin(1), "amin", include_self=False)
        return least, empty.scatter_reduce(0, owner, values.amax(1), "amax", include_self=False)


@dataclass(frozen=True, eq=False)
class StandardRows:
    """One problem's N rows, all of positive weight, with the predictors centred and scaled robustly.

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
    def of(cls, y: Tensor, z: Tensor, weight: Tensor, offset: Tensor | None, family: Family) -> "StandardRows":
        """Standardise rows of positive weight. `z` must be on the link's scale if the family is quadratic."""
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
class NodeFits:
    """The fitted equations of G nodes, each with its noise and the prior that shrank its slopes.

    Attributes
    ----------
    coefficients : (G, d)
    variances : (G, d - 1)
        The prior variance of each slope's distance from the parent's.
    noise, unit : (G,)
        The variance of a working residual, and the weight times curvature of one effective row.
    relevance : (G, d - 1)
        About 1 on average, and larger for larger slopes. The prior variances of a child are proportional to it.
    freedom : (G,)
        The effective number of slopes that the rows determine.
    """

    coefficients: Tensor
    variances: Tensor
    noise: Tensor
    unit: Tensor
    relevance: Tensor
    freedom: Tensor

    @property
    def dispersion(self) -> Tensor:
        """The (G,) dispersion: how far the total cost falls, on average, for each useless coefficient."""
        return self.noise * self.unit

    def repeated(self, count: int) -> "NodeFits":
        """Return each fit `count` times in a row, to serve as the parent of so many nodes."""
        return map_tensors(lambda values: values.repeat_interleave(count, 0), self)


@dataclass(frozen=True, eq=False)
class NodeRows:
    """The rows of G nodes, gathered into the tiles of `groups`: `rows.y` is (T, S, d), and the rest are (T, S)."""

    groups: RowTiles
    rows: StandardRows

    @classmethod
    def of(cls, rows: StandardRows, members: Tensor) -> "NodeRows":
        """Gather the rows of the nodes that a (G, N) mask marks."""
        groups = RowTiles.of(members)
        y, z, weight, offset = map(groups.take, (rows.y, rows.z, rows.weight, rows.offset))
        return cls(groups, StandardRows(y, z, weight * groups.real, offset, rows.family))

    def mean(self, values: Tensor) -> Tensor:
        """Return each node's weighted mean of the values: (T, S) to (G,)."""
        return self.groups.sums(self.rows.weight * values) / self.groups.sums(self.rows.weight).clamp(min=TINY)

    @cached_property
    def sizes(self) -> Tensor:
        """The (G,) effective sample size of each node, (Σw)²/Σw²."""
        total, squares = self.groups.sums(self.rows.weight), self.groups.sums(self.rows.weight.square())
        return (total.square() / squares.clamp(min=TINY)).clamp(min=1)

    def linear(self, coefficients: Tensor) -> Tensor:
        """Return the (T, S) linear predictor, without the offset."""
        return self.groups.products(self.rows.y, coefficients)

    def huber_threshold(self, linear: Tensor) -> Tensor:
        """Return each node's (G,) Huber threshold, from a robust scale of its residuals at this linear predictor."""
        roots = ((self.rows.z - linear - self.rows.offset).square() + NOISE_FLOOR) ** 0.25
        # The second estimate counts no residual for more than a few times the first.
        roots = roots.minimum(2.5 * self.groups.spread(self.mean(roots))[:, None])
        return _HUBER / _ROOT_MEAN * self.mean(roots).square()

    def working(self, linear: Tensor) -> tuple[Tensor, Tensor]:
        """Return IRLS's (T, S) working response and working weights. For the normal family they are Huber's weights."""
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

    def matrices(self, coefficients: Tensor, origin: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (G, d + 1, d + 1) loss matrices of an IRLS step from `coefficients`, and their (G,) total weight.

        Their least squares gives the new coefficients less those of `origin`.
        """
        response, mass = self.working(self.linear(coefficients))
        return self.groups.grams(self.values(response - self.linear(origin)), mass), self.groups.sums(mass)

    def fitted(self, parent: NodeFits, steps: int, start: Tensor | None = None) -> NodeFits:
        """Fit every node by `steps` rounds of IRLS, shrunk towards `parent`, starting at `start` or at the parent."""
        family, inherited = self.rows.family, self.linear(parent.coefficients)
        first = parent if start is None else replace(parent, coefficients=start)

        def solve(response: Tensor, mass: Tensor, last: NodeFits | None) -> tuple[NodeFits, Tensor]:
            """Solve one weighted least squares of IRLS, and return the fits with their linear predictor."""
            unit = self.groups.sums(mass).clamp(min=TINY) / self.sizes
            matrices = self.groups.grams(self.values(response - inherited), mass) / unit[:, None, None]
            last = last or _first_prior(matrices, self.sizes, first, parent)
            fits = _shrunk(matrices, self.sizes, replace(last, unit=unit), parent, family.is_quadratic)
            return fits, self.linear(fits.coefficients)

        return irls(family, self.working, solve, inherited if start is None else self.linear(start), steps).fit


def constant_fits(rows: StandardRows, members: Tensor) -> NodeFits:
    """Return the fits without slopes on the rows of a (G, N) mask, which serve as the parents of a tree's roots."""
    level = rows.z.median().expand(len(members), 1)
    if not rows.family.is_quadratic:
        offset = rows.offset if rows.family.takes_exposure else None
        level = constant_fit(rows.family, rows.z, shares_of(rows.weight * members), offset, members.sum(-1, True))
    ones, zeros = level.new_ones(len(level), rows.y.shape[-1] - 1), level.new_zeros(len(level))
    return NodeFits(torch.cat([level, 0 * ones], -1), ones, zeros, zeros, ones, zeros)


def _first_prior(matrices: Tensor, rows: Tensor, start: NodeFits, parent: NodeFits) -> NodeFits:
    """Return `start` with the variance of its residuals, and a prior that admits its distance from the parent."""
    distance = start.coefficients - parent.coefficients
    sums = matrices @ (point := homogeneous(distance))[..., None]
    squares = (point * sums[..., 0]).sum(-1) - sums[:, 1, 0].square() / matrices[:, 1, 1].clamp(min=TINY)
    noise = squares.clamp(min=0) / rows + NOISE_FLOOR
    return replace(start, noise=noise, variances=0.1 * noise[:, None] * parent.relevance + distance[:, 1:].square())


def _shrunk(matrices: Tensor, rows: Tensor, last: NodeFits, parent: NodeFits, is_quadratic: bool) -> NodeFits:
    """Return the nodes' empirical Bayes ridge fits, after a few updates of the noise and the prior of the `last` fits.

    `matrices` are the loss matrices of the parent's residuals, scaled so that an effective row has weight 1.
    """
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
    coefficients = parent.coefficients + fit.coefficients
    size = (coefficients[:, 1:].square() + noise * doubt).sqrt()
    return NodeFits(
        coefficients, variances, noise[:, 0], last.unit, (1 + size / size.mean(-1, True)) / 2, freedom.sum(-1)
    )
