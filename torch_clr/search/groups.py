"""`GroupedRegression` and its result: find the equations that groups of rows share, and assign new groups to them.

This file prepares the rows, and `mixture.py` has the model. Exact ties need care, since a likelihood for continuous
noise takes them for overwhelming evidence. In shapes, B counts problems, G groups and K equations.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torch_clr.equations.intercept import Origin
from torch_clr.losses import TermLosses, least_squares
from torch_clr.paper.covers import check_slack
from torch_clr.paper.polishing import PolishedList, Polishing
from torch_clr.paper.whitening import Frame, without_outliers
from torch_clr.search.mixture import Mixture, MixtureSearch, likeliest, members_of
from torch_clr.stored.pickles import public, stored_part
from torch_clr.support.checks import (
    batch_of_rows,
    batch_shape,
    check_grouped_rows,
    require,
    require_count,
    require_positive,
    require_share,
)
from torch_clr.support.notices import reported_by_caller, warn_if_outermost
from torch_clr.support.tensors import GOLDEN_RATIO, floating, map_tensors, places_in_batch, summed_by, take
from torch_clr.support.transforming import refuse_vmap, uncompiled

_CANDIDATES = 6
_ROWS_PER_PREDICTOR = 4  # the least that a trimmed fit keeps
_ROUNDING = 1e-13  # of a loss, relative to the mean square of z
_MOST_GAP_GIGABYTES = 0.25  # of a result, for labels that no row has

_MOST_VALUES = 16  # the commonest values of the target that are examined


@stored_part
@dataclass(frozen=True, eq=False)
class _Assigner:
    """What it takes to assign new groups: the centring and whitening of the rows, and the fitted mixture."""

    origin: Origin
    frame: Frame
    mixture: Mixture


@public("torch_clr")
@dataclass(frozen=True, eq=False)
class GroupedResult:
    """The shared equations of each problem of a batch, with the most rows first.

    K is `max_equations`. Entries that are not `valid` are 0, and have no members.

    Attributes
    ----------
    weights : (..., K, d)
        Each equation's coefficients, by least squares on its members' rows.
    members : (..., K, G) bool
        A group is a member of at most one equation.
    valid : (..., K) bool
    loss, coverage : (..., K)
        The mean squared error on the members' rows, and their share of the rows' weight.
    probability : (..., K, G)
        The chance that each group follows each equation. What is missing to 1 is the chance that it has its own.
    """

    weights: Tensor
    members: Tensor = field(repr=False)
    valid: Tensor
    loss: Tensor
    coverage: Tensor
    probability: Tensor = field(repr=False)
    _assigner: _Assigner = field(repr=False)

    def probability_of(self, group: Tensor, y: Tensor, z: Tensor, sample_weight: Tensor | None = None) -> Tensor:
        """Return the probability that each new group follows each equation, from its rows. Groups count from 0.

        Returns
        -------
        (..., K, G′) Tensor

        Raises
        ------
        ValueError
            As `GroupedRegression` does, or if `y` has other columns than in the fit.
        """
        count = check_grouped_rows(group, y, z, sample_weight, None)
        if y.shape[-1] != self.weights.shape[-1]:
            raise ValueError(f"y must have the {self.weights.shape[-1]} columns of the fit, got {tuple(y.shape)}")
        own = self.valid.shape[:-1]
        batch, *flat = _flat(group, y, z, sample_weight, result=own)
        group, y, z, weight = map(Tensor.detach, flat)
        assigner = take(self._assigner, torch.arange(own.numel(), device=y.device).view(own).expand(batch).flatten())
        labels, group = _without_gaps(group, count, self.valid.shape[-1])
        losses = TermLosses.of_groups(group, *assigner.origin.moved(y, z), weight, groups=len(labels))
        counted = TermLosses(losses.matrices, _rows(group, with_copies_merged(group, y, z, weight), losses.sizes))
        chances = _by_label(assigner.mixture.probabilities(assigner.frame.enter(counted)), labels, count)
        return chances.reshape(batch + chances.shape[1:]).to(self.weights.dtype)

    def assign(self, group: Tensor, y: Tensor, z: Tensor, sample_weight: Tensor | None = None) -> Tensor:
        """Return the number of the equation that each new group most likely follows.

        Returns
        -------
        (..., G′) int64 Tensor
            -1 where having none is likelier.

        Raises
        ------
        ValueError
            As `probability_of` does.
        """
        return likeliest(self.probability_of(group, y, z, sample_weight))

    def __getitem__(self, index: Any) -> "GroupedResult":
        """Return one problem of a batch, or some. A result without a batch raises IndexError."""
        place = places_in_batch(self.valid[..., 0], index, "index its weights or members")
        public = (self.weights, self.members, self.valid, self.loss, self.coverage, self.probability)
        public = map_tensors(lambda values: values.flatten(0, self.valid.ndim - 2)[place], public)
        return GroupedResult(*public, take(self._assigner, place.flatten()))


@public("torch_clr")
class GroupedRegression(nn.Module):
    """Find the distinct equations that a share μ of the rows follow, for rows in groups such as shops or patients.

    Trimmed fits propose equations. One is claimed if its groups are far likelier to share it than to have equations of
    their own, scattered as the other groups' are. A group may have fewer rows than there are predictors.

    Parameters
    ----------
    mu : float or Tensor
        The least share of the rows' weight that must follow an equation. A tensor's dimensions are batch dimensions.
    max_equations : int
        The most equations to find, K.
    tolerance : float
        How far a member's own equation may be from the shared one: a root mean square of the difference of their
        predictions, in standard deviations of the noise.
    slack : float
        An equation is still claimed if its members fall short of `mu` by this share of it: chance hides a few.
    polishing : nn.Module, optional
        A stand-in for `Polishing(6)`.
    list_regression : nn.Module, optional
        Such as `ListRegression()`. Its points are further starts. Its time is quadratic in the groups.

    Notes
    -----
    An equation is claimed only if all of these hold:

    - A mixture of the equation and the background, in which every group has its own equation, is clearly likelier than
      the background alone.
    - Its members hold (1 - `slack`) × `mu` of the weight, and more than d + 2 rows.
    - It predicts its members better than the mean of `z` does, or than 0 without an intercept.
    - It has more members than the groups a little further away would suggest.
    - If it has no clear slope, it fits three times as many groups as it does once the rows are shuffled among them.

    A group counts as (Σw)² / Σw² rows of evidence. Groups with outlying cells sit out the search. So do the groups with
    a target value so common that chance makes many groups constant, which gives a warning.

    Examples
    --------
    >>> from torch_clr.datasets import planted_groups
    >>> data = planted_groups(groups=100, rows=5, dim=8, shares=[0.3])
    >>> found = GroupedRegression(mu=0.2)(data.group, data.y, data.z)
    >>> int(found.valid.sum()), torch.equal(found.members[0], data.members[0])
    (1, True)
    """

    def __init__(
        self,
        mu: float | Tensor,
        max_equations: int = 10,
        *,
        tolerance: float = 0.5,
        slack: float = 0.15,
        polishing: nn.Module | None = None,
        list_regression: nn.Module | None = None,
    ) -> None:
        super().__init__()
        require_share("mu", mu)
        require_count("max_equations", max_equations)
        require_positive("tolerance", tolerance)
        self.mu, self.max_equations, self.tolerance, self.slack = mu, max_equations, tolerance, check_slack(slack)
        self.polishing = Polishing(_CANDIDATES) if polishing is None else polishing
        self.list_regression, self._majority = list_regression, Polishing(1, term_starts=16)

    @uncompiled
    def forward(
        self,
        group: Tensor,
        y: Tensor,
        z: Tensor,
        sample_weight: Tensor | None = None,
        *,
        mu: float | Tensor | None = None,
    ) -> GroupedResult:
        """Solve one problem, or a batch: leading dimensions broadcast.

        With the members held fixed, `weights`, `loss` and `coverage` take gradients in `y`, `z` and `sample_weight`.

        Parameters
        ----------
        group : (..., N) integer
            Each row's group, from 0. G is the largest label plus 1.
        y : (..., N, d)
            No intercept is added: append a column of ones for one.
        z, sample_weight : (..., N)
            The scale of `sample_weight` doesn't matter. A row of weight 0 is left out, and a row's copies are one
            observation.
        mu : float or (...), optional
            In place of the module's.

        Returns
        -------
        GroupedResult

        Raises
        ------
        ValueError
            If a shape or a value is invalid, or the loss matrices or the gaps between labels need too much memory.
        """
        mu = self.mu if mu is None else mu
        refuse_vmap("GroupedRegression", group, y, z, sample_weight, mu)
        require_share("mu", mu)
        count = check_grouped_rows(group, y, z, sample_weight, None)
        share = torch.as_tensor(mu, dtype=torch.float64, device=y.device).detach()
        dtype = floating(torch.promote_types(y.dtype, z.dtype))
        batch, group, y, z, weight = _flat(group, y, z, sample_weight, mu=share.shape)
        total = weight.sum(-1)
        require(total.view(batch) > 0, "the sum of sample_weight", total.view(batch), "positive", len(batch))

        labels, group = _without_gaps(group, count, self.max_equations)
        origin, share = Origin.of(y, z), share.expand(batch).flatten()
        losses = TermLosses.of_groups(group, *origin.moved(y, z), weight / total[:, None], groups=len(labels))
        fixed, y, z, weight = map_tensors(Tensor.detach, (losses, y, z, weight))
        merged = with_copies_merged(group, y, z, weight)
        rows = _rows(group, merged, fixed.sizes)
        if (tied := tied_by_chance(group, z, merged > 0, fixed.sizes, share)).any():
            warn_if_outermost(
                f"z has so many ties that chance makes whole groups constant, so the {int(tied.sum()):,} groups with a "
                "tied value were left out of the search: such a target needs more rows in each group, or a larger mu"
            )
        # Groups with outlying cells or ties sit out the search, and are assigned like new ones.
        usual = without_outliers(fixed, share) & ~tied
        # If that leaves none, all are searched, for a share that no equation can reach.
        none_left = ~(usual & (rows > 0)).any(1)
        usual, share = usual | none_left[:, None], share.where(~none_left, torch.inf)
        searched = TermLosses(fixed.matrices * usual[..., None, None], fixed.sizes * usual)
        frame = Frame.whitened(searched)

        def shuffled(among: Tensor) -> TermLosses:
            counted = weight * among.gather(1, group)
            dealt = _dealt_anew(group, counted > 0)
            return frame.enter(TermLosses.of_groups(dealt, *origin.moved(y, z), counted, groups=len(labels)))

        rows_searched, mean_square = rows * usual, searched.pooled()[:, 0, 0]
        claims = MixtureSearch(
            frame.enter(TermLosses(searched.matrices, rows_searched)),
            searched.sizes,
            least_mass=share * (1 - self.slack) * (1 - torch.finfo(torch.float32).eps),
            flat=_without_slopes(searched, origin.intercept),
            shuffled=shuffled,
            least_noise=_ROUNDING * mean_square.where(mean_square > 0, 1),
            tolerance=self.tolerance,
        )
        mixture = claims.fit(partial(self._propose, share, rows_searched.sum(-1)), self.max_equations)
        probability = mixture.probabilities(frame.enter(TermLosses(fixed.matrices, rows)))

        members = members_of(probability)
        valid, matrices = members.any(-1), losses.pooled(members.double())
        coefficients = least_squares(matrices)
        loss = TermLosses(matrices, valid).at(coefficients).clamp(min=0)
        coefficients = origin.restored(coefficients.transpose(0, 1)).transpose(0, 1).where(valid[..., None], 0)
        coverage = (members * losses.sizes[:, None]).sum(-1)
        members, probability = (_by_label(values, labels, count) for values in (members, probability))

        def restore(values: Tensor) -> Tensor:
            return values.reshape(batch + values.shape[1:]).to(dtype if values.is_floating_point() else None)

        public = map_tensors(restore, (coefficients, members, valid, loss, coverage, probability))
        found = GroupedResult(*public, _Assigner(origin, frame, mixture))
        if not (found.weights.isfinite().all() and found.loss.isfinite().all()):
            message = f"a loss or a weight is not finite in {dtype}: pass y and z in a wider dtype, or rescale them"
            warn_if_outermost(message)
        return found

    def extra_repr(self) -> str:
        return f"mu={self.mu}, max_equations={self.max_equations}"

    def _propose(self, mu: Tensor, rows: Tensor, left: TermLosses) -> PolishedList:
        """Return candidate equations: trimmed fits that keep a share `mu` of all weight, and one that keeps half.

        `left` has the losses of the groups that no equation has taken yet, and the half is of those. `rows` (B,) is the
        effective size of the whole sample. The last fit is there because a fit that keeps only a few rows of a large
        equation overfits them.
        """
        total, dim = left.sizes.sum(-1), left.matrices.shape[-1] - 1
        total = total.where(total > 0, 1)
        mass = mu.maximum(_ROWS_PER_PREDICTOR * dim / rows).minimum(total)
        starts = []
        if self.list_regression is not None:
            with reported_by_caller():  # its list is only a source of starts, and may be empty
                listed = self.list_regression(TermLosses(left.matrices, left.sizes * rows[:, None]), mass * rows)
            starts = [listed.points, listed.valid]
        lists = self.polishing(left, mass, *starts), self._majority(left, mass.maximum(total / 2))
        return map_tensors(lambda *entries: torch.cat(entries, 1), *lists)


def _without_slopes(losses: TermLosses, intercept: Tensor) -> TermLosses:
    """Return the (B, G, 2, 2) losses of predicting a constant, which must be 0 if the mask `intercept` is empty."""
    target = pad(torch.zeros_like(intercept), (1, 0), value=True)
    picked = torch.stack([target, pad(intercept, (1, 0))], 1)[:, None].double()
    return TermLosses(picked @ losses.matrices @ picked.mT, losses.sizes)


def _flat(
    group: Tensor, y: Tensor, z: Tensor, weight: Tensor | None, **other: torch.Size
) -> tuple[torch.Size, Tensor, Tensor, Tensor, Tensor]:
    """Return the batch shape, and then `group`, `y`, `z` and the weights with that batch flattened to one dimension.

    The batch broadcasts the arguments' own with the `other` shapes. A `weight` of None becomes ones.
    """
    batch = batch_shape(data=batch_of_rows({"y": y}, {"group": group, "z": z, "sample_weight": weight}), **other)
    weight = torch.ones_like(z) if weight is None else weight
    group, z, weight = (
        each.expand(*batch, -1).reshape(batch.numel(), -1) for each in (group.long(), z.double(), weight.double())
    )
    return batch, group, y.double().expand(*batch, -1, -1).reshape(*z.shape, -1), z, weight


def _without_gaps(group: Tensor, count: int, equations: int) -> tuple[Tensor, Tensor]:
    """Return the labels in use and each row's index among them, so that unused labels cost no work.

    A ValueError is raised if a result for `count` labels and so many `equations` would waste too much memory on the
    unused ones.
    """
    labels, places = group.unique(return_inverse=True)
    if (gigabytes := 8e-9 * len(group) * equations * (count - len(labels))) > _MOST_GAP_GIGABYTES:
        raise ValueError(
            f"group has {len(labels):,} labels up to {count - 1:,}, and a result with an entry for each would "
            f"need {gigabytes:.3g} GB: number the groups without gaps, as group.unique(return_inverse=True)[1] does"
        )
    return labels, places


def _by_label(values: Tensor, labels: Tensor, count: int) -> Tensor:
    """Spread (B, K, labels in use) values out to (B, K, count), with 0 for the labels that no row has."""
    return values.new_zeros(*values.shape[:2], count).index_copy(2, labels, values)


def _dealt_anew(group: Tensor, counted: Tensor) -> Tensor:
    """Return the (B, N) labels with those of the `counted` rows shuffled, by a Weyl sequence that needs no seed."""
    keys = (counted.cumsum(1).double().square() * GOLDEN_RATIO).frac().where(counted, 1)
    places = counted.byte().argsort(dim=1, descending=True, stable=True)
    return group.scatter(1, places, group.gather(1, keys.argsort(dim=1, stable=True)))


def _rows(group: Tensor, weight: Tensor, like: Tensor) -> Tensor:
    """Return each group's effective sample size, (Σw)²/Σw², from (B, N) labels and weights. `like` is (B, G)."""
    largest = torch.zeros_like(like).scatter_reduce(1, group, weight, "amax").detach()
    weight = weight / largest.where(largest > 0, 1).gather(1, group)
    first, second = (summed_by(group, power, like.shape[1]) for power in (weight, weight.square()))
    return first.square() / second.clamp(min=1)


def with_copies_merged(group: Tensor, y: Tensor, z: Tensor, weight: Tensor) -> Tensor:
    """Return the (B, N) sample weights with those of a row's copies moved to the first, and 0 for the others.

    A repeated row is a copy if no other group has it. If one has, the values are coarse enough to recur by chance.
    """
    item, place = weight.nonzero(as_tuple=True)
    pattern = item
    for column in (z, *y.unbind(-1)):
        pattern = _refined(pattern, column[item, place])
        if not len(pattern) or pattern.max() == len(pattern) - 1:
            return weight
    within = _refined(pattern, group[item, place])
    is_copy = pattern.bincount()[pattern] == within.bincount()[within]
    row = torch.arange(len(pattern), device=z.device)
    first = torch.zeros_like(row).scatter_reduce(0, within, row, "amin", include_self=False)[within]
    merged = summed_by(first.where(is_copy, row), weight[item, place], len(row))
    return torch.zeros_like(weight).index_put((item, place), merged)


def tied_by_chance(group: Tensor, z: Tensor, counted: Tensor, mass: Tensor, least_mass: Tensor) -> Tensor:
    """Return the (B, G) mask of the groups with a target value so common that chance makes many groups constant.

    A binary target, a small count or an amount that is often 0 has such values, and a constant fits those groups
    exactly. `counted` (B, N) marks the observations, and `mass` (B, G) is each group's share. A value is passed over
    if its constant groups weigh under half of `least_mass` (B,), or are over twice as many as chance would make.
    """
    z, count = z.where(counted, 0), mass.shape[1]
    rows = summed_by(group, counted.double(), count)
    low = torch.full_like(mass, torch.inf).scatter_reduce(1, group, z.where(counted, torch.inf), "amin")
    is_constant = (summed_by(group, (counted & (z == low.gather(1, group))).double(), count) == rows) & (rows > 0)
    levels, order = low.where(is_constant, torch.inf).sort(dim=1, stable=True)
    level = torch.searchsorted(levels, levels)
    heaviest, place = summed_by(level, (mass * is_constant).gather(1, order), count).sort(descending=True, stable=True)
    matters = heaviest[:, :_MOST_VALUES] >= least_mass[:, None] / 2
    found = torch.zeros_like(is_constant)
    for rank in range(int(matters.sum(1).max())):
        value = levels.gather(1, place[:, rank, None])
        hits = summed_by(group, (counted & (z == value)).double(), count)
        others, constant_groups = rows - hits, (is_constant & (low == value)).sum(1)
        # The chance of the value is estimated from rows that have a different value beside them in their group, so
        # that groups which truly are constant don't raise it. One more row, at the overall rate, stands in for none.
        # The estimate is taken about two standard errors high, since a false claim is the worse mistake.
        seen, unseen = (hits * (others > 0)).sum(1), (others * (others > 1)).sum(1)
        unseen, overall = (unseen - 3 * unseen.sqrt()).clamp(min=0), hits.sum(1) / rows.sum(1)
        chance = ((seen + overall) / (seen + unseen + 1))[:, None] ** rows
        expected = (chance / (1 - chance)).where(others > 0, 0).sum(1)
        found |= (hits > 0) & (matters[:, rank] & (2 * expected >= constant_groups))[:, None]
    return found


def _refined(labels: Tensor, values: Tensor) -> Tensor:
    """Return new labels, from 0, that are equal exactly where both `labels` and `values` are equal."""
    return (labels * len(values) + values.unique(return_inverse=True)[1]).unique(return_inverse=True)[1]
