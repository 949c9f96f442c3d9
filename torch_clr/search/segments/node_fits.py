"""Fit the nodes of many trees in one batch, each with its slopes shrunk towards those of its parent.

A slope's distance from the parent's has a normal prior. Its variance is estimated from the rows, as in sparse Bayesian
learning, but is pooled with that of the other slopes. So a few large differences go almost unshrunk, while many small
ones get a common ridge.

`StandardRows` puts the rows in units that make such a prior meaningful. `RowTiles` lays out nodes of different sizes so
that one batched product serves them all, and `NodeRows` fits them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.generalised import constant_fit, irls
from torch_clr.equations.intercept import diagonal, flat
from torch_clr.equations.outliers import WIDE_GAP, Ranges, ends, huber_weights, outlying_targets
from torch_clr.equations.protocol import Equation, shares_of, trimmed_shares
from torch_clr.equations.shrinkage import common_variance
from torch_clr.families import Binary, Family, Normal
from torch_clr.support.tensors import added_at, map_tensors

TINY = 1e-300  # stands in for the sum over an empty group, as a divisor
NOISE_FLOOR = 1e-12  # a smaller variance of the standardised residuals is rounding
# On a log or logit scale, slopes are seldom far from their parent's: this bounds the prior variance by its inverse.
_LINK_PRECISION = 10.0
HUBER = 2.0  # root mean squares: a row with a larger residual weighs less
_WINSORISINGS = 2
_SMOOTHING = 0.5  # root mean squares of the residuals over which an equation's own cost is differentiated
_POOLING = 1.0  # the weight of the common prior variance in each slope's own, where its estimate has at most 1
_SMALL_VARIANCE = 0.003  # of the noise: what the common variance tends to where the rows show no distance
_PRIOR_UPDATES = 2  # in each Newton step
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
    def of(cls, rows: Tensor, group: Tensor, count: int) -> "RowTiles":
        """Lay out the (E,) `rows`, of which each belongs to a `group` below `count`. A row may occur in several."""
        group, order = group.int().sort(stable=True)
        starts = torch.searchsorted(group, torch.arange(count + 1, dtype=group.dtype, device=group.device))
        length = min(max(len(rows) // (3 * count), 8), 256)
        tiles = (starts.diff() + length - 1) // length
        owner = torch.repeat_interleave(tiles)
        first = (starts[:-1] - (tiles.cumsum(0) - tiles) * length)[owner]
        place = first[:, None] + torch.arange(len(owner) * length, device=rows.device).view(-1, length)
        real = place < starts[owner + 1, None]
        return cls(rows[order].take(place.where(real, place[:, :1])), real, owner, count)

    def take(self, values: Tensor) -> Tensor:
        """Gather the rows' values into the tiles: (R, ...) to (T, S, ...)."""
        return values.index_select(0, self.rows.view(-1)).view(*self.rows.shape, *values.shape[1:])

    def spread(self, values: Tensor) -> Tensor:
        """Copy each group's values to each of its tiles: (G, ...) to (T, ...)."""
        return values.index_select(0, self.owner)

    def added(self, values: Tensor) -> Tensor:
        """Sum values over each group's tiles: (T, ...) to (G, ...)."""
        return added_at(values.new_zeros(self.count, *values.shape[1:]), self.owner, values)

    def sums(self, values: Tensor) -> Tensor:
        """Sum values over each group's rows: (T, ..., S) to (G, ..., 1)."""
        return self.added(values.sum(-1, keepdim=True))

    def grams(self, values: Tensor, weight: Tensor) -> Tensor:
        """Return each group's weighted Gram matrix: (T, ..., S, w) values and (T, ..., S) weights to (G, ..., w, w)."""
        return self.added((values * weight.unsqueeze(-1)).mT @ values)


@dataclass(frozen=True, eq=False)
class StandardRows:
    """The N rows of each of B problems, with the predictors centred and scaled robustly, and with K responses.

    K is 1 but for classes, which are each fitted against the rest. The shapes are given as `of` returns them.

    Attributes
    ----------
    y : (B, N, d) float64
        The intercept, or zeros if there is none, and then the predictors. Those that don't vary are zeros. An outlying
        cell is read as the nearer end of its column's range.
    z : (B, N, K)
    weight, offset : (B, N, 1)
    units : (B, N, 2)
        The origin and the unit that restore `z`, if `costs` needs them.
    family : Family
        A quadratic family has become the normal one, with `z` on the scale of its link.
    costs : callable or None
        The equation's own `costs`, if they are no deviance.
    """

    y: Tensor
    z: Tensor
    weight: Tensor
    offset: Tensor
    units: Tensor | None
    family: Family
    costs: Callable[[Tensor, Tensor], Tensor] | None

    @classmethod
    def of(
        cls, y: Tensor, z: Tensor, weight: Tensor, offset: Tensor | None, family: Family, equation: Equation | None
    ) -> "StandardRows":
        """Standardise (B, N, d) `y` and (B, N) `z`, which must be on the link's scale if the family is quadratic."""
        share = trimmed_shares(shares_of(weight))
        if family.is_quadratic or family.has_log_link:
            share = shares_of(share * ~outlying_targets(z, share, are_amounts=not family.is_quadratic))
        cells, is_absent = torch.cat([z[:, None], y.mT], 1), (share <= 0)[:, None]
        ranges = Ranges.of(cells, share, WIDE_GAP)
        low, high = ends(cells, ranges.outlying | is_absent)
        is_constant = flat(low, high) | (high - low <= 1e-12 * high.abs())
        has_intercept = flat(low, high)[:, 1:].any(1, keepdim=True)
        centre = ranges.centre * has_intercept
        cells, width = cells.clamp_(low, high), high - low
        # An indicator has a natural unit. Its standard deviation would leave a rare category almost unshrunk.
        is_indicator = (((cells - low).minimum(high - cells) <= 1e-4 * width) | is_absent).all(-1, keepdim=True)
        unit = (width / 2).where(is_indicator, (cells.sub_(centre).square() @ share[..., None]).sqrt())
        cells = cells.mul_(unit.reciprocal().where(~is_constant, 0))
        cells[:, :1] = has_intercept
        z, units, costs = z[..., None], None, None
        if family.has_classes:
            z, family = (z == torch.arange(int(z.max()) + 1, device=z.device)).double(), Binary()
        elif family.is_quadratic:
            spread = (share[:, None] @ (z - centre[:, :1]).abs().sqrt()).square()
            spread = spread.where(spread > 0, 1)
            z, family = ((z - centre[:, :1]) / spread).where(~is_absent.mT, 0), Normal()
            if equation is not None and type(equation).costs is not Equation.costs:
                units, costs = torch.cat([centre[:, :1], spread], -1).expand(*share.shape, 2), equation.costs
        offset = torch.zeros_like(share) if offset is None else offset
        weight = share * (share > 0).sum(-1, keepdim=True)
        return cls(cells.mT, z, weight[..., None], offset[..., None], units, family, costs)

    @property
    def is_robust(self) -> bool:
        """Whether the cost is the squared error, in which large residuals are damped."""
        return self.family.is_quadratic and self.costs is None


@dataclass(frozen=True, eq=False)
class RidgeSteps:
    """The ridge regressions of residuals on predictors, from (..., d + 1, d + 1) Gram matrices of `[y, residual]`.

    The first predictor is the intercept, which is free. With the residual last, one Cholesky `factor` gives the loss
    and the determinant without any solve, and that is all that most candidate splits need.
    """

    factor: Tensor
    ridge: Tensor

    @classmethod
    def of(cls, matrices: Tensor, ridge: Tensor) -> "RidgeSteps":
        """Factor the matrices with this positive (..., d - 1) `ridge` on the slopes."""
        # The small constant stands in for a missing intercept, and for the loss of an exact fit.
        penalised = matrices + torch.diag_embed(pad(ridge, (1, 1)) + 1e-12 * diagonal(matrices) + 1e-30)
        return cls(torch.linalg.cholesky_ex(penalised.mT).L, ridge)

    def loss(self) -> Tensor:
        """Return the (...) sum of the squared residuals that remain, plus the ridge penalty."""
        return self.factor[..., -1, -1].square()

    def complexity(self) -> Tensor:
        """Return the slopes' Occam penalty: half the log-determinant of their posterior over their prior precision."""
        return (diagonal(self.factor)[..., 1:-1] * self.ridge.rsqrt()).log().sum(-1)

    def coefficients(self) -> Tensor:
        """Return the (..., d) coefficients."""
        lower, pull = self.factor[..., :-1, :-1], self.factor[..., -1:, :-1]
        return torch.linalg.solve_triangular(lower, pull, upper=False, left=False).squeeze(-2)

    def whitening(self) -> Tensor:
        """Return the (..., d, d) inverse of the factor of the predictors' penalised Gram matrix."""
        lower = self.factor[..., :-1, :-1]
        eye = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
        return torch.linalg.solve_triangular(lower, eye, upper=False)


@dataclass(frozen=True, eq=False)
class NodeFits:
    """The fitted equations of G nodes for K responses, each with its noise and the prior that shrank its slopes.

    Attributes
    ----------
    coefficients : (G, K, d)
    variances : (G, K, d - 1)
        The prior variance of each slope's distance from the parent's.
    noise, unit : (G, K, 1)
        The variance of a working residual, and the weight times curvature of one effective row.
    relevance : (G, K, d - 1)
        About 1 on average, and larger for larger slopes. The prior variances of a child are proportional to it.
    freedom : (G, K, 1)
        The effective number of slopes that the rows determine.
    """

    coefficients: Tensor
    variances: Tensor
    noise: Tensor
    unit: Tensor
    relevance: Tensor
    freedom: Tensor

    @staticmethod
    def constant(rows: StandardRows) -> "NodeFits":
        """Return each problem's fit without slopes, which serves as the parent of its roots."""
        level = torch.zeros_like(rows.z[:, :1].mT)
        if not rows.family.is_quadratic:
            offset, weight = rows.offset.mT if rows.family.takes_exposure else None, rows.weight.mT
            level = constant_fit(rows.family, rows.z.mT, shares_of(weight), offset, weight.sum(-1, keepdim=True))
        ones, zeros = torch.ones_like(level).expand(-1, -1, rows.y.shape[-1] - 1), torch.zeros_like(level)
        return NodeFits(pad(level, (0, ones.shape[-1])), ones, zeros, zeros, ones, zeros)

    @property
    def dispersion(self) -> Tensor:
        """The (G,) dispersion: how far the total cost falls, on average, for each useless coefficient."""
        return (self.noise * self.unit).mean((1, 2)) + TINY

    def __getitem__(self, nodes: Tensor) -> "NodeFits":
        return map_tensors(lambda values: values.index_select(0, nodes), self)


@dataclass(frozen=True, eq=False)
class NodeRows:
    """The rows of G nodes, in `tiles`. `rows.y` is (T, S, d), and the other tensors of `rows` are (T, ·, S)."""

    tiles: RowTiles
    rows: StandardRows

    @classmethod
    def of(cls, rows: StandardRows, tiles: RowTiles, is_fitted: Tensor) -> "NodeRows":
        """Return the nodes' rows, laid out in T `tiles` of S rows each. A tile holds rows of one node only.

        The tiles index the (B, N) `rows` as one flat list. Only the rows in the (T, S) mask `is_fitted` keep their
        weight.
        """
        rows = map_tensors(lambda values: tiles.take(values.flatten(0, 1)).mT, rows)
        return cls(tiles, replace(rows, y=rows.y.mT, weight=rows.weight * is_fitted[:, None]))

    @cached_property
    def mass(self) -> Tensor:
        """The (G, 1, 1) total weight of each node."""
        return self.tiles.sums(self.rows.weight) + TINY

    @cached_property
    def sizes(self) -> Tensor:
        """The (G, 1, 1) effective sample size of each node, (Σw)²/Σw²."""
        return (self.mass.square() / (self.tiles.sums(self.rows.weight.square()) + TINY)).clamp(min=1)

    def mean(self, values: Tensor) -> Tensor:
        """Return the weighted mean of (T, K, S) values in each tile's node, as (T, K, 1)."""
        return self.tiles.spread(self.tiles.sums(self.rows.weight * values) / self.mass)

    def linear(self, coefficients: Tensor) -> Tensor:
        """Return the (T, K, S) linear predictor, without the offset."""
        return self.tiles.spread(coefficients) @ self.rows.y.mT

    def without_idle_slopes(self, coefficients: Tensor) -> Tensor:
        """Return the (G, K, d) coefficients with each predictor that is constant in a node moved into its intercept.

        Such a slope is only the parent's, which often stands for the very difference that the split has removed. The
        equation would then misjudge the rows of other nodes that follow it.
        """
        y, weight = self.rows.y, self.rows.weight
        mean, square = (self.tiles.added(weight @ each) / self.mass for each in (y, y.square()))
        idle = coefficients * ((square - mean.square() <= 1e-9 * square) & (mean[..., :1] > 0))
        return coefficients - idle + pad((idle * mean).sum(-1, keepdim=True), (0, y.shape[-1] - 1))

    def scale(self, residuals: Tensor) -> Tensor:
        """Return the (T, K, 1) winsorised root mean square of the residuals in each tile's node.

        A few outliers barely count. A tenth of the rows still count for much however far off they are, since they may
        be a segment that has yet to be found.
        """
        squares = residuals.square() + NOISE_FLOOR
        for _ in range(_WINSORISINGS):
            squares = squares.minimum(HUBER**2 * self.mean(squares))
        return (self.mean(squares) + NOISE_FLOOR).sqrt()

    def working(self, linear: Tensor) -> tuple[Tensor, Tensor]:
        """Return IRLS's (T, K, S) working response and working weights, for a Newton step on the rows' costs."""
        rows = self.rows
        if not rows.family.is_quadratic:
            response, curvature = rows.family.working(linear + rows.offset, rows.z)
            return response - rows.offset, rows.weight * curvature
        scale = self.scale(residuals := rows.z - linear)
        if rows.is_robust:
            return rows.z, rows.weight * huber_weights(residuals, HUBER * scale)
        # Fisher scoring on differences of the cost, which need not be smooth. The node's rows share one curvature.
        step = _SMOOTHING * scale
        below, at, above = (row_costs(rows, linear + each) for each in (-step, 0, step))
        slope = (below - above) / (4 * step)
        curvature = self.mean(below - 2 * at + above) / (2 * step.square())
        curvature = curvature.maximum(self.mean(slope.abs()) / (HUBER * scale)) + TINY
        return linear + slope / curvature, rows.weight * curvature

    def values(self, residuals: Tensor) -> Tensor:
        """Return the (T, K, S, d + 1) rows `[y, residual]`."""
        return torch.cat([self.rows.y[:, None].expand(*residuals.shape, -1), residuals.unsqueeze(-1)], -1)

    def fitted(self, parent: NodeFits, start: Tensor, steps: int) -> NodeFits:
        """Return every node's fit after `steps` rounds of IRLS from the coefficients `start`.

        Each node's slopes are shrunk towards those of its entry in `parent`.
        """
        family, inherited = self.rows.family, self.linear(parent.coefficients)

        def solve(response: Tensor, mass: Tensor, last: NodeFits | None) -> tuple[NodeFits, Tensor]:
            """Solve one weighted least squares of IRLS, and return the fits with their linear predictor."""
            unit = (self.tiles.sums(mass) + TINY) / self.sizes
            matrices = self.tiles.grams(self.values(response - inherited), mass / self.tiles.spread(unit))
            last = last or _first_prior(matrices, self.sizes, start, parent)
            fits = _shrunk(matrices, self.sizes, replace(last, unit=unit), parent, family.is_quadratic)
            return fits, self.linear(fits.coefficients)

        return irls(family, self.working, solve, self.linear(start), steps).fit


def row_costs(rows: StandardRows, linear: Tensor, reach: Tensor | None = None) -> Tensor:
    """Return each row's unweighted cost at the (·, K, n) linear predictor `linear`, which lacks the offset.

    The tensors of `rows` must have their n rows last, as in `NodeRows`. Past a residual of `reach`, a squared error
    goes on linearly, as Huber's loss does.
    """
    if rows.costs is not None and rows.units is not None:
        origin, unit = rows.units.chunk(2, -2)
        return rows.costs(*torch.broadcast_tensors(origin + unit * linear, origin + unit * rows.z))
    costs = rows.family.deviance(linear + rows.offset, rows.z)
    return costs - (costs.sqrt() - reach).clamp(min=0).square() if rows.is_robust and reach is not None else costs


def _first_prior(matrices: Tensor, rows: Tensor, start: Tensor, parent: NodeFits) -> NodeFits:
    """Return the `parent`'s fits with a first noise variance and first prior variances for each child.

    The noise is that of the residuals at the coefficients `start`, and the prior is wide enough for their distance from
    the parent's. `matrices` and `rows` are as in `_shrunk`.
    """
    point = pad(start - parent.coefficients, (0, 1), value=-1.0)
    sums = (matrices * point.unsqueeze(-2)).sum(-1)
    squares = (point * sums).sum(-1, keepdim=True) - sums[..., :1].square() / (matrices[..., 0, :1] + TINY)
    noise = squares.clamp(min=0) / rows + NOISE_FLOOR
    return replace(parent, noise=noise, variances=0.1 * noise * parent.relevance + point[..., 1:-1].square())


def _shrunk(matrices: Tensor, rows: Tensor, last: NodeFits, parent: NodeFits, is_quadratic: bool) -> NodeFits:
    """Return the nodes' empirical Bayes ridge fits, after a few updates of the noise and the prior of the `last` fits.

    `matrices` are the Gram matrices of `[y, the parent's residual]`, scaled so that an effective row has weight 1.
    `rows` are the nodes' effective sample sizes.
    """
    noise, variances, relevance = last.noise, last.variances, parent.relevance
    is_used = diagonal(matrices)[..., 1:-1] > 0
    # A group that separates the classes has next to no residuals, which must not lift the shrinkage.
    lent = 0 if is_quadratic else _PARENT_ROWS * (parent.unit > 0)
    lent_loss = 0 if is_quadratic else lent * parent.noise * parent.unit / last.unit
    for _ in range(_PRIOR_UPDATES):
        ridge = noise * (variances.reciprocal() + _LINK_PRECISION * (not is_quadratic)) + 1e-9 * rows
        fit = RidgeSteps.of(matrices, ridge)
        step, doubt = fit.coefficients(), fit.whitening().square().sum(-2)[..., 1:]
        squares, freedom = step[..., 1:].square(), (1 - ridge * doubt).clamp(min=0)
        loss = (fit.loss().unsqueeze(-1) - (ridge * squares).sum(-1, keepdim=True)).clamp(min=0)
        noise = (loss + lent_loss) / ((rows - 1 - freedom.sum(-1, keepdim=True)).clamp(min=1) + lent) + NOISE_FLOOR
        common = common_variance(squares / relevance, freedom, is_used * relevance / variances, _SMALL_VARIANCE * noise)
        variances = (squares + _POOLING * common * relevance) / (freedom + _POOLING)
    coefficients = parent.coefficients + step
    size = (coefficients[..., 1:].square() + noise * doubt).sqrt() * is_used
    relative = size * is_used.sum(-1, keepdim=True) / (size.sum(-1, keepdim=True) + TINY)
    return NodeFits(coefficients, variances, noise, last.unit, (1 + relative) / 2, freedom.sum(-1, keepdim=True))
