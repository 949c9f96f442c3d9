"""A mixture model for groups of rows: some follow shared equations, and the others each have their own.

Every component is a random-effects model (see `RandomEffects`) in which each group also has its own noise level, so
that the likelihood is a Student t. A component's *ratio* is the variance of its random effects over that of the noise.
A shared equation has several components, its *rungs*, with rising ratios, and a group that follows the equation is its
*member*. The *background* is the component of the groups that share nothing.

`MixtureSearch` tests proposed equations one at a time. One that passes is *claimed*, and its members take no part in
the later tests. All tensors are whitened and detached, for B problems of G groups, with K or S equations.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.losses import TermLosses, factored, least_squares, solve
from torch_clr.paper.agreement import RandomEffects, isotropic
from torch_clr.paper.polishing import PolishedList
from torch_clr.solvers.problem import eigh
from torch_clr.stored.pickles import stored_part
from torch_clr.support.tensors import along, constant, map_tensors, take

# An equation has rungs, at these multiples of the ratio tolerance². Groups on the first two are its members. The others
# take the groups that are near it but measurably different, which would otherwise pass for members with more noise.
_RUNGS = (0.0, 1.0, 8.0, 64.0)
_FIRST_SHARES = (0.94, 0.04, 0.01, 0.01)
_MEMBER_RUNGS = 2
# With few rows a near rung is hard to tell from more noise. Each step of EM discounts this many of a rung's groups.
_DOUBTS, _LEAST_COUNT = (0.0, 0.0, 1.0, 1.0), 1e-3
_BACKGROUND_RUNGS = tuple(16.0 * 4**power for power in range(10))
# Degrees of freedom. Members have the lighter tails, so that a group that fits nothing is not one of them.
_MEMBER_FREEDOM, _OTHER_FREEDOM = 8.0, 4.0
_CENTER_ROUNDS, _SHAPE_ROUNDS, _NOISE_ROUNDS = 2, 3, 4
_TINY = 1e-100

_ROUNDS, _LATER_ROUNDS = 15, 8  # of EM
_DOUBT = 2.0  # the log likelihood ratio that it takes to refute one equation for all groups
# The log likelihood ratios by which an equation's members must outnumber a smooth cloud's: always, and if in doubt.
_STANDS_OUT, _CLEARLY = 3.0, 8.5
_BEYOND_SHUFFLED = 3.0  # a constant must fit this many times as many real groups as groups of shuffled rows
_MOST_MEMBERS = 0.9  # the quantile of the members' distances from an equation that counts as their edge
_WORST = 100.0  # a member's loss is at most this many times the typical noise
_TRACE = 1e-3  # the weight of members in the background, which then exists even if all groups are members


@stored_part
@dataclass(frozen=True, eq=False)
class Background:
    """The random-effects model of the groups that share no equation.

    Their coefficients scatter about `center` (B, d), with the covariance `ratio` × `noise` × F Fᵀ. F is the (B, d, d)
    `factor`, and `noise` (B,) is the typical variance of a residual.
    """

    center: Tensor
    factor: Tensor
    ratio: Tensor
    noise: Tensor

    @classmethod
    def fit(cls, effects: RandomEffects, among: Tensor, tolerance: float, least_noise: Tensor) -> "Background":
        """Fit the background to the groups of the isotropic `effects`, which have the (B, G) weights `among`.

        The groups' own equations are taken to scatter by at least 4 `tolerance` standard deviations of the noise, and
        the noise's variance is at least `least_noise` (B,).
        """
        losses, rows, factor = effects.losses, effects.losses.sizes, isotropic(effects.losses)
        among = among * (rows > 0)
        center = least_squares(losses.pooled(among[:, None]))
        ratios = tolerance**2 * constant(_BACKGROUND_RUNGS, center).expand(len(center), -1)
        fits, likelihoods = [], []
        for round_ in range(_CENTER_ROUNDS + _SHAPE_ROUNDS + 1):
            residuals = effects.residuals(center, ratios)[:, 0]
            noise = _noise(residuals, rows[:, None], among[:, None], least_noise[:, None])
            densities = _log_t(residuals, effects.log_determinants(ratios), rows[:, None], noise, _OTHER_FREEDOM)
            likelihood, best = (densities * among[:, None]).sum(-1).max(-1, keepdim=True)
            residuals, ratio, noise = (each[:, 0] for each in take((residuals, ratios, noise), best))
            fits.append(cls(center[:, 0], factor, ratio, noise))
            likelihoods.append(likelihood[:, 0])
            if round_ == _CENTER_ROUNDS + _SHAPE_ROUNDS:
                break
            weight = among * (_OTHER_FREEDOM + rows) / (_OTHER_FREEDOM * noise[:, None] + residuals)
            center = _center(effects, ratio, weight)
            if round_ >= _CENTER_ROUNDS:
                factor = _factor(effects, replace(fits[-1], center=center[:, 0]), among, weight)
                effects = RandomEffects(losses, factor)
        # A shape that doesn't pay for its entries, as in AIC, only hides the equations that it was fitted to.
        shaped = likelihoods[-1] - likelihoods[_CENTER_ROUNDS] > factor.shape[1] * (factor.shape[1] + 1) / 2
        return map_tensors(lambda ball, last: last.where(along(shaped, last), ball), fits[_CENTER_ROUNDS], fits[-1])

    def log_densities(self, losses: TermLosses) -> Tensor:
        """Return the (B, G) log density of each group's rows under the background."""
        effects, ratios = RandomEffects(losses, self.factor), self.ratio[:, None]
        residuals = effects.residuals(self.center[:, None], ratios)[:, 0, 0]
        return _log_t(residuals, effects.log_determinants(ratios)[:, 0], losses.sizes, self.noise, _OTHER_FREEDOM)

    def surprise(self, points: Tensor, variance: Tensor) -> Tensor:
        """Return minus the log probability that the background yields each of (B, S, d) coefficient vectors.

        Each vector is known to within the (B, S) `variance`. One that lies far outside the background is scored under
        an isotropic normal that is wide enough to reach it.
        """
        spreads, axes = eigh(self.factor @ self.factor.mT)
        spreads = (spreads.clamp(min=0) * (self.ratio * self.noise)[:, None])[:, None] / variance[..., None]
        squares = ((points - self.center[:, None]) @ axes).square() / variance[..., None]
        ball = squares.mean(-1, keepdim=True).maximum(spreads.mean(-1, keepdim=True))
        inside, outside = ((each.log1p() + squares / (1 + each)).sum(-1) / 2 for each in (spreads, ball))
        return inside.minimum(outside)


@stored_part
@dataclass(frozen=True, eq=False)
class SharedEquations:
    """S equations that groups may share, for each of B problems.

    `points` (B, S, d) are their coefficients, `noise` (B, S) their residual variances, and `shares` (B, S, R) the
    mixing proportions of their R rungs: the components of one equation, whose random effects have rising variances.
    """

    points: Tensor
    noise: Tensor
    shares: Tensor

    def posterior(self, effects: RandomEffects, others: Tensor, tolerance: float, *, rivals: bool) -> "Posterior":
        """Do EM's E step: return each group's posterior, given its (B, G) log density `others` under the background.

        With `rivals`, each equation forms a mixture of its own with the background. Otherwise all are in one mixture.
        """
        ratios = tolerance**2 * constant(_RUNGS, self.points).expand(len(others), -1)
        residuals = effects.residuals(self.points, ratios)
        determinants, rows = effects.log_determinants(ratios)[:, None], effects.losses.sizes[:, None, None]
        densities = _log_t(residuals, determinants, rows, self.noise[..., None], _freedom(ratios))
        joint = self.shares.log()[..., None] + densities
        together = (2,) if rivals else (1, 2)
        rest = (1 - self.shares.sum(together, keepdim=True)).clamp(min=_TINY).log()[..., None] + others[:, None, None]
        total = joint.logsumexp(together, keepdim=True).logaddexp(rest)
        outside = (1 - self.shares[..., :_MEMBER_RUNGS].sum(-1, keepdim=True)).clamp(min=_TINY).log()
        without = joint[:, :, _MEMBER_RUNGS:].logsumexp(2).logaddexp(rest[:, :, 0]) - outside
        return Posterior((joint - total).exp(), residuals, total[:, :, 0] - others[:, None], total[:, :, 0] - without)

    def improved(self, losses: TermLosses, posterior: "Posterior", among: Tensor, least_noise: Tensor) -> Self:
        """Return the equations after EM's M step on the groups in the (B, G) mask `among`.

        Only an equation's members move its coefficients. `least_noise` (B,) is added to every residual variance.
        """
        rows, freedom = losses.sizes[:, None, None], _freedom(self.points)
        chances = posterior.chances * among[:, None, None]
        scaled = chances / (freedom + posterior.residuals / self.noise[..., None, None])
        noise = (freedom * scaled * posterior.residuals).sum((2, 3)) / ((freedom * scaled * rows).sum((2, 3)) + _TINY)
        pull = (scaled * (freedom + rows))[:, :, :_MEMBER_RUNGS].sum(2)
        counts = chances.sum(-1)
        discounted = (counts - constant(_DOUBTS, counts)).maximum(_LEAST_COUNT * counts.sum(-1, keepdim=True))
        shares = discounted.minimum(counts) / (among.sum(-1) + 1)[:, None, None]
        return type(self)(least_squares(losses.pooled(pull)), noise + least_noise[:, None], shares)


@dataclass(frozen=True, eq=False)
class Posterior:
    """The posterior probability that each group belongs to each rung of each equation, with the likelihood ratios.

    Attributes
    ----------
    chances, residuals : (B, S, R, G)
        Each group's posterior probability, and its generalised sum of squared residuals, on each rung.
    gains, member_gains : (B, S, G)
        For rivals, the log of the likelihood ratio to the background alone, and to the mixture without its members.
    """

    chances: Tensor
    residuals: Tensor
    gains: Tensor
    member_gains: Tensor

    @property
    def membership(self) -> Tensor:
        """The (B, S, G) posterior probability that each group follows each equation."""
        return self.chances[:, :, :_MEMBER_RUNGS].sum(2)


def _freedom(like: Tensor) -> Tensor:
    """Return the (R, 1) degrees of freedom of each rung's Student t, in the dtype and on the device of `like`."""
    return constant([[_MEMBER_FREEDOM if i < _MEMBER_RUNGS else _OTHER_FREEDOM] for i in range(len(_RUNGS))], like)


def _log_t(residuals: Tensor, log_determinants: Tensor, rows: Tensor, noise: Tensor, freedom: Tensor | float) -> Tensor:
    """Return the multivariate Student t log density of each group's rows.

    A group has so many `rows`, the generalised sum of squares `residuals`, and a covariance whose log-determinant, in
    units of the noise, is in `log_determinants`. `noise` is the squared scale, and lacks the groups' dimension.
    `freedom` is the degrees of freedom.
    """
    freedom = freedom if isinstance(freedom, Tensor) else rows.new_full((), freedom)
    scale, power = freedom * noise[..., None], (freedom + rows) / 2
    normaliser = power.lgamma() - (freedom / 2).lgamma() - log_determinants / 2
    return normaliser - rows / 2 * (math.pi * scale).log() - power * (residuals / scale).log1p()


def _noise(residuals: Tensor, rows: Tensor, among: Tensor, least: Tensor) -> Tensor:
    """Return the maximum likelihood squared scale of the background's Student t, which is at least `least`.

    Along the last dimension the groups have the sums of squares `residuals`, so many `rows`, and the weights `among`.
    """
    scaled = among
    for _ in range(_NOISE_ROUNDS):
        noise = ((scaled * residuals).sum(-1) / ((scaled * rows).sum(-1) + _TINY)).maximum(least)
        scaled = among / (_OTHER_FREEDOM + residuals / noise[..., None])
    return noise


def _center(effects: RandomEffects, ratio: Tensor, weight: Tensor) -> Tensor:
    """Return the (B, 1, d) generalised least-squares coefficients of all groups, which have the (B, G) `weight`.

    `ratio` (B,) is the variance of the random effects over that of the noise.
    """
    damping = ratio[:, None, None] / (1 + ratio[:, None, None] * effects.curvatures)
    slopes = (effects.slopes * (damping * weight[..., None]).sqrt()[..., None]).flatten(1, 2)
    lower = (effects.totals.matrices[..., 1:, :] * weight[..., None, None]).sum(1) - slopes[..., 1:].mT @ slopes
    return solve(lower[..., 1:], -lower[..., :1]).mT


def _factor(effects: RandomEffects, old: Background, among: Tensor, weight: Tensor) -> Tensor:
    """Return the background's next (B, d, d) covariance factor, of the `old` one's norm, by MacKay's fixed point.

    That is far quicker than EM for few rows. `among` (B, G) weighs the groups, and `weight` is `among` times their
    Student t weights over the noise. Where the old covariance is isotropic, the new one is the scatter of the groups'
    estimated offsets over the number of groups that inform each direction. d more groups in both damp the step.
    """
    ratio, dim = old.ratio[:, None, None], old.center.shape[-1]
    damping = ratio / (1 + ratio * effects.curvatures)
    axes = factored(old.factor)(effects.axes.transpose(1, 2).flatten(2)).unflatten(2, effects.curvatures.shape[1:])
    offsets = (axes * (damping * effects.gradients(old.center[:, None])[:, :, 0])[:, None]).sum(-1)
    seen = (axes * (damping * effects.curvatures * among[..., None]).sqrt()[:, None]).flatten(2)
    more = dim * torch.eye(dim, dtype=ratio.dtype, device=ratio.device)
    counts, directions = eigh(seen @ seen.mT + more)
    scatter = torch.linalg.cholesky_ex((offsets * weight[:, None]) @ offsets.mT / ratio + more).L
    factor = old.factor @ (directions * counts.rsqrt()[:, None]) @ directions.mT @ scatter
    return factor * (torch.linalg.matrix_norm(old.factor) / torch.linalg.matrix_norm(factor))[:, None, None]


@stored_part
@dataclass(frozen=True, eq=False)
class Mixture:
    """A fitted mixture for each of B problems: the shared equations, and the background of all other groups.

    Attributes
    ----------
    parts : (B, K, S) bool
        True at (k, s) if entry s of `shared` is equation k. Groups with one equation and unlike noise give two entries.
    factor : (B, d, d)
        The covariance factor of isotropic random effects.
    """

    shared: SharedEquations
    parts: Tensor
    background: Background
    factor: Tensor
    tolerance: float

    def probabilities(self, losses: TermLosses) -> Tensor:
        """Return the (B, K, G) probability that each group follows each equation.

        `losses` are the groups' whitened loss matrices, with sizes that count rows.
        """
        effects, others = RandomEffects(losses, self.factor), self.background.log_densities(losses)
        membership = self.shared.posterior(effects, others, self.tolerance, rivals=False).membership
        # The tolerance can excuse an outlying predictor, which would then decide the members' fit.
        membership = membership.where(losses.at_each(self.shared.points) <= _WORST * self.shared.noise[..., None], 0)
        return (self.parts.double() @ membership).clamp(max=1) * (losses.sizes > 0)[:, None]


def _edge(distances: Tensor, members: Tensor) -> Tensor:
    """Return the (B, S, 1) 90th percentile of the `distances` of the groups in the (B, S, G) mask `members`."""
    place = (_MOST_MEMBERS * members.sum(-1, keepdim=True)).ceil().long().clamp(min=1) - 1
    return distances.where(members, torch.inf).sort().values.gather(-1, place)


def likeliest(probabilities: Tensor) -> Tensor:
    """Return each group's (..., G) likeliest equation from (..., K, G) probabilities.

    The result is -1 where following no equation is at least as likely.
    """
    best, equation = probabilities.max(-2)
    return equation.where(best > 1 - probabilities.sum(-2), -1)


def members_of(probabilities: Tensor) -> Tensor:
    """Return the (..., K, G) mask of each group's likeliest equation, unless following none is as likely."""
    equations = torch.arange(probabilities.shape[-2], device=probabilities.device)
    return likeliest(probabilities)[..., None, :] == equations[:, None]


@dataclass(eq=False)
class MixtureSearch:
    """Fits a `Mixture` to the groups of each of B problems, by claiming shared equations one at a time.

    Attributes
    ----------
    losses : TermLosses
        The groups' whitened loss matrices, with sizes that count rows.
    mass : (B, G)
        Each group's share of the weight.
    least_mass : (B,)
        The least share of the weight that an equation's members must have.
    flat : TermLosses
        The groups' (B, G, 2, 2) loss matrices for an equation without slopes, whose sizes are `mass`.
    least_noise : (B,)
        The variance below which a loss is rounding.
    shuffled : callable
        From a (B, G) mask to the whitened loss matrices of those groups, after their rows were dealt out anew.
    """

    losses: TermLosses
    mass: Tensor
    least_mass: Tensor
    flat: TermLosses
    least_noise: Tensor
    shuffled: Callable[[Tensor], TermLosses]
    tolerance: float

    def __post_init__(self) -> None:
        self.factor = isotropic(self.losses)
        self.effects = RandomEffects(self.losses, self.factor)

    def fit(self, propose: Callable[[TermLosses], PolishedList], most: int) -> Mixture:
        """Return a mixture of at most `most` equations, the one with the most rows first.

        `propose` gets the loss matrices of the groups that no equation has taken yet, and returns candidate equations.
        """
        present = self.losses.sizes > 0
        left, going = present, present.any(1)
        found: list[SharedEquations] = []
        while len(found) < most and going.any():
            proposed = propose(TermLosses(self.losses.matrices, self.mass * left))
            one, members, claimed = self._best(left, proposed)
            going = going & claimed
            if going.any():
                # The background was fitted to the members too, and so held on to some of them.
                others = self._background(left & ~members, one).log_densities(self.losses)
                one = self._settled(one, others, left, _LATER_ROUNDS, rivals=True)
                members = one.posterior(self.effects, others, self.tolerance, rivals=True).membership[:, 0] > 0.5
            found.append(
                replace(one, shares=one.shares * (going * left.sum(1) / present.sum(1).double())[:, None, None])
            )
            left = left & ~(members & going[:, None])
            going = going & ((self.mass * left).sum(1) >= self.least_mass)
        shared = map_tensors(lambda *entries: torch.cat(entries, 1), *found)
        background = self._background(left, shared)
        others = background.log_densities(self.losses)
        shared = self._settled(shared, others, present, _LATER_ROUNDS, rivals=False)
        posterior = shared.posterior(self.effects, others, self.tolerance, rivals=False)

        parts = self._merged(shared, posterior.membership)
        probabilities = (parts.double() @ posterior.membership).clamp(max=1) * present[:, None]
        coverage = (members_of(probabilities) * self.mass[:, None]).sum(-1)
        kept = (coverage >= self.least_mass[:, None])[..., None]
        order = coverage.round(decimals=12).argsort(dim=1, descending=True, stable=True)
        parts = pad(take(parts & kept, order), (0, 0, 0, most - len(found)))
        return Mixture(shared, parts, background, self.factor, self.tolerance)

    def _best(self, left: Tensor, proposed: PolishedList) -> tuple[SharedEquations, Tensor, Tensor]:
        """Test the `proposed` equations on the groups in the (B, G) mask `left`, and return each problem's best.

        Return that (B, 1) equation, the (B, G) mask of the groups that follow it, and the (B,) mask of the problems in
        which it passed the tests. In the other problems the equation is arbitrary.
        """
        # Trimming only adds noise if all that are left agree, so their untrimmed fit is a candidate too.
        kept = torch.cat([proposed.kept, left[:, None].double()], 1)
        matrices = TermLosses(self.losses.matrices, self.mass).pooled(kept)
        points, valid = least_squares(matrices), pad(proposed.valid, (0, 1), value=True)
        noise = TermLosses(matrices, valid).at(points).clamp(min=0) + self.least_noise[:, None]
        count = left.sum(1, keepdim=True)
        background = Background.fit(self.effects, left.double(), self.tolerance, self.least_noise)
        others = background.log_densities(self.losses)
        # EM starts with nearly all of an equation's groups on its first rung, which has no random effects.
        start = SharedEquations(
            points, noise, (kept.sum(-1) / (count + 1))[..., None] * constant(_FIRST_SHARES, points)
        )
        settled = self._settled(start, others, left, _ROUNDS, rivals=True)
        # If all agree, the background is a near copy of them and EM trades groups with it. So that start stays too.
        shared = map_tensors(lambda moved, first: torch.cat([moved, first[:, -1:]], 1), settled, start)
        posterior = shared.posterior(self.effects, others, self.tolerance, rivals=True)
        valid = pad(valid, (0, 1), value=True)

        members = (posterior.membership > 0.5) & left[:, None]
        rows, dim = (members * self.losses.sizes[:, None]).sum(-1).clamp(min=1), points.shape[-1]
        mass = members * self.mass[:, None]
        # Occam's factor for an equation drawn from the background, and BIC's for its noise and its share. It is waived
        # where nearly all groups are members, since these parameters then take the place of the background's.
        price = background.surprise(shared.points, shared.noise / rows) + rows.log()
        price = (price + _DOUBT) * (2 * (1 - members.sum(-1).double() / count.clamp(min=1))).clamp(max=1) - _DOUBT
        # The other rungs make a second background, which can gain where the first fits badly. Members must gain too.
        gain, member_gain = ((each * left[:, None]).sum(-1) for each in (posterior.gains, posterior.member_gains))
        evidence = (gain - price).minimum(member_gain - price / 2)
        # The cost is the members' total loss, with BIC's charge for the coefficients.
        cost = (mass * self.losses.at_each(shared.points)).sum(-1) * rows ** (dim / rows)
        null_loss = self.flat.at(least_squares(self.flat.pooled())[:, None])
        overall = (self.mass * null_loss).sum(1, keepdim=True)
        predicts = (rows > dim + 2) & (cost < (mass * null_loss[:, None]).sum(-1).maximum(mass.sum(-1) * overall))
        passes = valid & (evidence > 0) & (mass.sum(-1) >= self.least_mass[:, None]) & predicts
        flat = TermLosses(self.flat.pooled(members.double()), valid)
        has_slopes = cost * rows ** (2 * dim / rows) < flat.at(flat.least_squares()) * mass.sum(-1)
        prominence = self._prominence(shared.points, members, left)
        # Other stretches that beat the background without standing out show that the cloud is not normal. A
        # constant is in doubt too.
        is_stretch = valid & (evidence > 0) & (prominence < _CLEARLY) & members.any(-1)
        is_apart = 4 * members.double() @ members.double().mT < members.sum(-1)[:, None]
        is_doubtful = (is_apart & is_stretch[:, None]).any(-1) | ~has_slopes
        # The test is waived as the members become the majority, since too few others are then left to tell.
        waiver = (2 - 4 * members.sum(-1) / count.clamp(min=1)).clamp(0, 1)
        # In a plane a cloud is easily a curve, or has a peak whose groups are hard to tell apart.
        least = torch.full_like(prominence, _STANDS_OUT * (2 if dim <= 2 else 1))
        passes &= prominence >= least.where(~is_doubtful, _CLEARLY) * waiver
        if (passes & ~has_slopes).any():
            passes &= has_slopes | self._beats_shuffled(shared.points, members, left)
        best = evidence.where(passes, -torch.inf).argmax(1, keepdim=True)
        return take(shared, best), take(members, best)[:, 0], passes.any(1)

    def _prominence(self, points: Tensor, members: Tensor, left: Tensor) -> Tensor:
        """Return how clearly each of the (B, S, d) equations `points` has more groups near it than chance would put.

        `members` (B, S, G) marks each equation's groups, and `left` (B, G) those that count. The background is normal,
        so a dense stretch of another smooth distribution could pass for an equation. But even if that distribution lies
        on a curve, a share of at most r / R of the groups within the distance R lie within r. The (B, S) result is the
        log likelihood ratio of a binomial test of that share, with r at the members' `_edge` and with the best R among
        the nearest quarter of the other groups.
        """
        # A group's distance is what its own equation would gain on the point, so its noise has little part in it.
        gains = self.losses.at_each(points) - self.losses.at(self.losses.least_squares())[:, None]
        distances = gains.maximum(self.least_noise[:, None, None]).sqrt().where(left[:, None], torch.inf)
        edge, count = _edge(distances, members), left.sum(1)[:, None, None].double()
        inside, distances = (distances <= edge).sum(-1, keepdim=True).double(), distances.sort().values
        within = torch.arange(1, left.shape[1] + 1, dtype=distances.dtype, device=distances.device)
        share, most = inside / within, edge / distances
        surprise = within * (share.xlogy(share / most) + (1 - share).xlogy((1 - share) / (1 - most)))
        counts = (within > inside) & (4 * (within - inside - 1) <= count - inside) & (within <= count) & (share > most)
        return surprise.where(counts, 0).amax(-1)

    def _beats_shuffled(self, points: Tensor, members: Tensor, left: Tensor) -> Tensor:
        """Return the (B, S) mask of the equations `points` that fit far more real groups than groups of shuffled rows.

        An equation fits a group in the mask `left` if the loss there is as low as on most of its `members`. The test is
        needed since, in skewed or heavy-tailed noise, the groups that happen to lack a large value all lie close to one
        constant.
        """
        real, shuffled = (
            each.at_each(points).where(left[:, None], torch.inf) for each in (self.losses, self.shuffled(left))
        )
        edge = _edge(real, members).maximum(self.least_noise[:, None, None])
        return (real <= edge).sum(-1) >= _BEYOND_SHUFFLED * ((shuffled <= edge).sum(-1) + 1)

    def _background(self, left: Tensor, shared: SharedEquations) -> Background:
        """Fit the background to the groups in the mask `left`, with no less noise than the least among `shared`."""
        lowest = shared.noise.where(shared.shares.any(-1), torch.inf).amin(1).nan_to_num(posinf=0)
        return Background.fit(self.effects, left.double() + _TRACE, self.tolerance, lowest.maximum(self.least_noise))

    def _settled(
        self, shared: SharedEquations, others: Tensor, among: Tensor, rounds: int, *, rivals: bool
    ) -> SharedEquations:
        """Return the `shared` equations after `rounds` steps of EM on the groups `among`.

        `others` (B, G) is each group's log density under the background, which stays fixed.
        """
        for _ in range(rounds):
            posterior = shared.posterior(self.effects, others, self.tolerance, rivals=rivals)
            shared = shared.improved(self.losses, posterior, among, self.least_noise)
        return shared

    def _merged(self, shared: SharedEquations, membership: Tensor) -> Tensor:
        """Return the (B, S, S) mask `Mixture.parts`, which says which of the `shared` entries are one equation.

        Each entry joins the first whose predictions differ from its own by no more than the tolerance plus sampling
        error. `membership` (B, S, G) gives each entry's groups.
        """
        points, rows = shared.points, (membership * self.losses.sizes[:, None]).sum(-1)
        differences = points[:, :, None] - points[:, None]
        apart = ((differences @ self.losses.pooled()[:, None, 1:, 1:]) * differences).sum(-1)
        reach = shared.noise * (self.tolerance**2 + 2 * points.shape[-1] / rows.clamp(min=1))
        real = shared.shares.sum(-1) > 0
        near = (apart <= reach[:, None].maximum(reach[..., None])) & real[:, None] & real[..., None]
        return near & (near.cumsum(1) == 1)
