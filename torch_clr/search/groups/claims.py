"""Decide which proposed equations are shared: one at a time, each tested on the groups that earlier ones left.

An equation that passes the test is *claimed*, and its members take no part in the later tests.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.losses import TermLosses, least_squares
from torch_clr.paper.agreement import isotropic
from torch_clr.paper.polishing import PolishedList
from torch_clr.search.groups.mixture import Background, GroupLosses, SharedEquations
from torch_clr.stored.pickles import stored_part
from torch_clr.support.records import map_tensors, take

_ROUNDS, _LATER_ROUNDS = 15, 8  # of EM
_DOUBT = 2.0  # the log likelihood ratio that it takes to refute one equation for all groups
_WORST = 100.0  # a member's loss is at most this many times the typical noise
_TRACE = 1e-3  # the weight of members in the background, which then exists even if all groups are members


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
        groups, others = GroupLosses.of(losses, self.factor), self.background.log_densities(losses)
        membership = self.shared.posterior(groups, others, self.tolerance, rivals=False).membership
        # The tolerance can excuse an outlying predictor, which would then decide the members' fit.
        membership = membership.where(losses.at_each(self.shared.points) <= _WORST * self.shared.noise[..., None], 0)
        return (self.parts.double() @ membership).clamp(max=1) * (losses.sizes > 0)[:, None]


def likeliest(probabilities: Tensor) -> Tensor:
    """Return each group's (..., G) likeliest equation from (..., K, G) probabilities, or -1 if none is likelier."""
    best, equation = probabilities.max(-2)
    return equation.where(best > 1 - probabilities.sum(-2), -1)


def members_of(probabilities: Tensor) -> Tensor:
    """Return the (..., K, G) mask that is true where an equation is a group's likeliest, and likelier than none."""
    equations = torch.arange(probabilities.shape[-2], device=probabilities.device)
    return likeliest(probabilities)[..., None, :] == equations[:, None]


@dataclass(frozen=True, eq=False)
class MixtureSearch:
    """Fits a `Mixture` to the groups of each of B problems, by claiming shared equations one at a time.

    Attributes
    ----------
    losses : TermLosses
        The groups' whitened loss matrices, with sizes that count rows.
    mass : (B, G)
        Each group's share of the weight.
    least_mass : (B,)
        What an equation's members must weigh.
    null_loss : (B, G)
        Each group's loss under the null model, with no slopes, which an equation must beat.
    least_noise : (B,)
        The variance below which a loss is rounding.
    """

    losses: TermLosses
    mass: Tensor
    least_mass: Tensor
    null_loss: Tensor
    least_noise: Tensor
    tolerance: float

    def fit(self, propose: Callable[[TermLosses], PolishedList], most: int) -> Mixture:
        """Return a mixture of at most `most` equations, the one with the most rows first.

        `propose` gets the loss matrices of the groups that no equation has taken yet, and returns candidate equations.
        """
        factor = isotropic(self.losses)
        groups, present = GroupLosses.of(self.losses, factor), self.losses.sizes > 0
        left, going = present, present.any(1)
        found: list[SharedEquations] = []
        while len(found) < most and going.any():
            proposed = propose(TermLosses(self.losses.matrices, self.mass * left))
            one, members, claimed = self._best(groups, left, proposed)
            going = going & claimed
            if going.any():
                # The background was fitted to the members too, and so held on to some of them.
                others = self._background(groups, left & ~members, one).log_densities(self.losses)
                one = self._settled(one, groups, others, left, _LATER_ROUNDS, rivals=True)
                members = one.posterior(groups, others, self.tolerance, rivals=True).membership[:, 0] > 0.5
            found.append(one.scaled((going * left.sum(1) / present.sum(1).double())[:, None]))
            left = left & ~(members & going[:, None])
            going = going & ((self.mass * left).sum(1) >= self.least_mass)
        shared = map_tensors(lambda *entries: torch.cat(entries, 1), *found)
        background = self._background(groups, left, shared)
        others = background.log_densities(self.losses)
        shared = self._settled(shared, groups, others, present, _LATER_ROUNDS, rivals=False)
        posterior = shared.posterior(groups, others, self.tolerance, rivals=False)

        parts = self._merged(shared, posterior.membership)
        probabilities = (parts.double() @ posterior.membership).clamp(max=1) * present[:, None]
        coverage = (members_of(probabilities) * self.mass[:, None]).sum(-1)
        kept = (coverage >= self.least_mass[:, None])[..., None]
        order = coverage.round(decimals=12).argsort(dim=1, descending=True, stable=True)
        parts = pad(take(parts & kept, order), (0, 0, 0, most - len(found)))
        return Mixture(shared, parts, background, factor, self.tolerance)

    def _best(
        self, groups: GroupLosses, left: Tensor, proposed: PolishedList
    ) -> tuple[SharedEquations, Tensor, Tensor]:
        """Return the best equation for the groups that are `left`, its (B, G) members, and whether to claim it."""
        # Trimming only adds noise if all that are left agree, so their untrimmed fit is a candidate too.
        kept = torch.cat([proposed.kept, left[:, None].double()], 1)
        matrices = TermLosses(self.losses.matrices, self.mass).pooled(kept)
        points, valid = least_squares(matrices), pad(proposed.valid, (0, 1), value=True)
        noise = TermLosses(matrices, valid).at(points).clamp(min=0) + self.least_noise[:, None]
        count = left.sum(1, keepdim=True)
        background = Background.fit(groups, left.double(), self.tolerance, self.least_noise)
        others = background.log_densities(self.losses)
        start = SharedEquations.at(points, noise, kept.sum(-1) / (count + 1))
        settled = self._settled(start, groups, others, left, _ROUNDS, rivals=True)
        # If all agree, the background is a near copy of them and EM trades groups with it. So that start stays too.
        shared = map_tensors(lambda moved, first: torch.cat([moved, first[:, -1:]], 1), settled, start)
        posterior, valid = shared.posterior(groups, others, self.tolerance, rivals=True), pad(valid, (0, 1), value=True)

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
        loss = (mass * self.losses.at_each(shared.points)).sum(-1)
        overall = (self.mass * self.null_loss).sum(1, keepdim=True)
        null = (mass * self.null_loss[:, None]).sum(-1).maximum(mass.sum(-1) * overall)
        predicts = (rows > dim + 2) & (loss * rows ** (dim / rows) < null)
        passes = valid & (evidence > 0) & (mass.sum(-1) >= self.least_mass[:, None]) & predicts
        best = evidence.where(passes, -torch.inf).argmax(1, keepdim=True)
        return take(shared, best), take(members, best)[:, 0], passes.any(1)

    def _background(self, groups: GroupLosses, left: Tensor, shared: SharedEquations) -> Background:
        """Fit the background to the groups that are `left`, with no less noise than any of the `shared` equations."""
        lowest = shared.noise.where(shared.shares.any(-1), torch.inf).amin(1).nan_to_num(posinf=0)
        return Background.fit(groups, left.double() + _TRACE, self.tolerance, lowest.maximum(self.least_noise))

    def _settled(
        self, shared: SharedEquations, groups: GroupLosses, others: Tensor, among: Tensor, rounds: int, *, rivals: bool
    ) -> SharedEquations:
        """Return the `shared` equations after `rounds` steps of EM on the groups `among`.

        `others` (B, G) is each group's log density under the background, which stays fixed.
        """
        for _ in range(rounds):
            posterior = shared.posterior(groups, others, self.tolerance, rivals=rivals)
            shared = shared.improved(groups, posterior, among, self.least_noise)
        return shared

    def _merged(self, shared: SharedEquations, membership: Tensor) -> Tensor:
        """Return `Mixture.parts`: each entry joins the first that is within the tolerance plus sampling error."""
        points, rows = shared.points, (membership * self.losses.sizes[:, None]).sum(-1)
        differences = points[:, :, None] - points[:, None]
        apart = ((differences @ self.losses.pooled()[:, None, 1:, 1:]) * differences).sum(-1)
        reach = shared.noise * (self.tolerance**2 + 2 * points.shape[-1] / rows.clamp(min=1))
        real = shared.shares.sum(-1) > 0
        near = (apart <= reach[:, None].maximum(reach[..., None])) & real[:, None] & real[..., None]
        return near & (near.cumsum(1) == 1)
