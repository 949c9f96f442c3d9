"""Trimmed least squares on the loss matrices, which sharpens a list of equations or makes one without the SDP."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torch_clr.losses import TermLosses, least_squares
from torch_clr.paper.decomposition import spaced_points
from torch_clr.paper.term_inputs import TermInputs
from torch_clr.paper.whitening import Frame, ridge_fits, without_outliers
from torch_clr.stored.pickles import public, stored_part
from torch_clr.support.checks import require_count, require_finite
from torch_clr.support.tensors import GOLDEN_RATIO, map_tensors, take, true_first
from torch_clr.support.transforming import refuse_vmap, uncompiled

# Among many terms, all starts get the first rounds, and each later round goes to the best of those that still move.
_FULL_ROUNDS, _STARTS_TIMES_TERMS, _LEAST_STARTS = 4, 2**16, 24
_ROUNDING = 1e-10  # losses that differ by this share of the pooled one are equal


@stored_part
@dataclass(frozen=True, eq=False)
class PolishedList:
    """Distinct equations, each the least-squares fit of the terms on which it does best. The lowest loss is first.

    Attributes
    ----------
    points : (..., L, d)
        The equations' coefficients, where the (..., L) mask `valid` holds. The other entries repeat the first.
    loss : (..., L)
        Each equation's mean squared error on the terms that it keeps.
    kept : (..., L, m)
        The share of each term that an equation keeps: 1 or 0, but for the one term that completes `good_mass`.
    """

    points: Tensor
    valid: Tensor
    loss: Tensor
    kept: Tensor


@public("torch_clr")
class Polishing(nn.Module):
    """Run trimmed least squares from many starts: keep the terms of least loss up to a mass, refit, and repeat.

    No step raises the loss, nothing is random, and the time is linear in the terms. Gradients pass through the last
    fit, with the order of the terms held fixed.

    Parameters
    ----------
    max_points : int
        L, the length of the list.
    term_starts : int
        How many of the terms' own fits are starts. Of more terms, a fixed sample is taken, by size.
    max_rounds : int
        The most refits from one start.
    separation : float
        An equation is dropped as a copy of a better one if, on the terms that the better one keeps, its loss is at
        most this many times the better one's.

    Examples
    --------
    Three terms have their least loss at 1, and two have it at 4 and 9:

    >>> group, z = torch.arange(5), torch.tensor([1.0, 4.0, 1.0, 9.0, 1.0])
    >>> losses = TermLosses.of_groups(group, torch.ones(5, 1), z)
    >>> polished = Polishing()(losses, good_mass=3)
    >>> polished.points[0], polished.kept[0]
    (tensor([1.], dtype=torch.float64), tensor([1., 0., 1., 0., 1.], dtype=torch.float64))
    """

    def __init__(
        self, max_points: int = 10, *, term_starts: int = 256, max_rounds: int = 30, separation: float = 4.0
    ) -> None:
        super().__init__()
        require_count("max_points", max_points)
        require_count("term_starts", term_starts, least=0)
        require_count("max_rounds", max_rounds)
        if not separation >= 1:
            raise ValueError(f"separation must be at least 1, got {separation!r}")
        self.max_points, self.term_starts, self.max_rounds = max_points, term_starts, max_rounds
        self.separation = separation

    @uncompiled
    def forward(
        self, losses: TermLosses, good_mass: Tensor | float, starts: Tensor | None = None, valid: Tensor | None = None
    ) -> PolishedList:
        """Run trimmed least squares from the terms' own fits and from `starts`. Leading dimensions broadcast.

        Parameters
        ----------
        losses : TermLosses
            Matrices (..., m, d+1, d+1) and sizes (..., m). A term of size 0 is padding.
        good_mass : float or (...)
            μN, the mass to keep. If the terms weigh less together, no equation is valid.
        starts : (..., S, d), optional
            Starts besides the terms' own fits, such as the `points` of a `RegressionList`.
        valid : (..., S) bool, optional
            Which of those to use.

        Returns
        -------
        PolishedList
            The distinct `points` that the refits end at, best first, with each one's trimmed `loss` and the terms that
            it `kept`.

        Raises
        ------
        ValueError
            If a shape or a value is invalid.
        """
        refuse_vmap("Polishing", losses.matrices, losses.sizes, good_mass, starts, valid)
        starts = losses.matrices.new_zeros(0, losses.matrices.shape[-1] - 1) if starts is None else starts
        inputs = TermInputs(losses, good_mass=good_mass, starts=starts, valid=valid)
        flat, mass, starts = inputs.losses(), inputs["good_mass"], inputs["starts"].detach()
        if not starts.shape[1] + self.term_starts:
            raise ValueError("with term_starts=0, starts must hold a point")
        if valid is not None and (valid.dtype != torch.bool or valid.shape[-1] != starts.shape[1]):
            wanted = f"Boolean, of shape (..., {starts.shape[1]})"
            raise ValueError(f"valid must be {wanted}, got {valid.dtype} {tuple(valid.shape)}")
        valid = torch.ones_like(starts[..., 0], dtype=torch.bool) if valid is None else inputs["valid"] > 0
        require_finite("starts", inputs.output(starts.where(valid[..., None], 0)), len(inputs.batch))

        usual = flat.sizes.detach() * without_outliers(flat, mass.detach())
        frame = Frame.whitened(TermLosses(flat.matrices.detach(), usual))
        flat = frame.enter(flat)
        fixed = map_tensors(Tensor.detach, flat)
        own, present = self._term_starts(fixed)
        points = torch.cat([frame.coordinates(starts).where(valid[..., None], 0), own], 1)
        valid = torch.cat([valid, present], 1) & (fixed.sizes.sum(-1) >= mass * (1 - _ROUNDING))[:, None]
        slack = _ROUNDING * TermLosses(fixed.matrices, usual).pooled()[:, :1, 0]
        points, matrices = self._descend(fixed, mass.detach(), points, valid, slack)
        places, valid = self._distinct(points, matrices, valid, slack)

        kept = cheapest(flat, mass, take(points, places))
        matrices = flat.pooled(kept)
        points = least_squares(matrices)
        loss = TermLosses(matrices, valid).at(points).clamp(min=0)
        return inputs.output(PolishedList(frame.leave(points), valid, loss, kept))

    def extra_repr(self) -> str:
        return f"max_points={self.max_points}, term_starts={self.term_starts}"

    def _term_starts(self, losses: TermLosses) -> tuple[Tensor, Tensor]:
        """Return the ridge fits of a fixed sample of the terms, favouring large ones, and the mask of real terms."""
        sizes = losses.sizes
        keys = (GOLDEN_RATIO * torch.arange(1, sizes.shape[1] + 1, dtype=sizes.dtype, device=sizes.device)).frac()
        sample = take(losses, (sizes / keys).argsort(dim=1, descending=True, stable=True)[:, : self.term_starts])
        return ridge_fits(sample), sample.sizes > 0

    def _descend(
        self, losses: TermLosses, mass: Tensor, points: Tensor, valid: Tensor, slack: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Repeat trimming to the weight `mass` and refitting, from each of the `valid` coefficients `points`.

        A start stops once a refit lowers its loss by no more than `slack`, or when the rounds end. Returns the (B, S,
        d) final coefficients, and the pooled loss matrix of the terms that each one kept.
        """
        matrices = losses.matrices.new_zeros(*valid.shape, *losses.matrices.shape[-2:])
        moving, problem = valid, torch.arange(len(valid), device=valid.device)[:, None]
        most = (_STARTS_TIMES_TERMS // (losses.sizes > 0).sum(1, keepdim=True).clamp(min=1)).clamp(min=_LEAST_STARTS)
        for round_ in range(self.max_rounds):
            if not moving.any():
                break
            chosen = moving
            if round_ >= _FULL_ROUNDS and (moving.sum(1, keepdim=True) > most).any():
                loss = TermLosses(matrices, valid).at(points).where(moving, torch.inf)
                chosen = moving & (loss.argsort(dim=1, stable=True).argsort(1) < most)
            index = (problem, true_first(chosen))
            going, before = chosen[index], points[index]
            pooled = losses.pooled(cheapest(losses, mass, before))
            after = least_squares(pooled)
            step = after - before
            gain = ((pooled[..., 1:, 1:] @ step[..., None])[..., 0] * step).sum(-1)
            points = points.index_put(index, after.where(going[..., None], before))
            matrices = matrices.index_put(index, pooled.where(going[..., None, None], matrices[index]))
            moving = moving.index_put(index, (gain > slack).where(going, moving[index]))
        return points, matrices

    def _distinct(self, points: Tensor, matrices: Tensor, free: Tensor, slack: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, L) indices of the best `points` that are no copies of better ones, and a mask of real ones.

        `matrices` holds the pooled loss matrix of the terms that each point kept. `free` marks the points that may be
        chosen, and `slack` is the difference in loss that counts as rounding.
        """
        across = TermLosses(matrices, free).at_each(points).clamp(min=0)
        loss = across.diagonal(dim1=1, dim2=2)
        is_apart = across.mT > (self.separation * loss + slack)[..., None]
        places, valid = spaced_points(loss, is_apart, free, self.max_points)
        return places.where(valid, places[:, :1]), valid


def cheapest(losses: TermLosses, mass: Tensor, points: Tensor) -> Tensor:
    """Return the (B, S, m) share of each term that trimming keeps, for each of the (B, S, d) coefficients `points`.

    A point keeps the terms on which its mean loss is least, until they weigh `mass` (B,).
    """
    sizes = losses.sizes
    present = sizes > 0
    costs = TermLosses(losses.matrices.detach(), sizes).at_each(points.detach()).where(present[:, None], torch.inf)
    # Not even the smallest terms need more than this many to reach the mass, so the others are not sorted.
    most = (sizes.detach().where(present, torch.inf).sort(1).values.cumsum(1) < mass[:, None]).sum(1).max() + 1
    order = costs.topk(min(int(most), costs.shape[2]), largest=False).indices
    ordered = sizes[:, None].expand_as(costs).gather(2, order)
    room = mass[:, None, None] - (ordered.cumsum(2) - ordered)
    shares = (room / ordered.where(ordered > 0, torch.inf)).clamp(0, 1)
    return torch.zeros_like(costs).scatter(2, order, shares)


def trimmed_loss(losses: TermLosses, mass: Tensor, points: Tensor) -> Tensor:
    """Return the (B, S) mean loss of each point on the terms where that loss is least, up to the (B,) `mass`."""
    kept = cheapest(losses, mass, points) * losses.sizes[:, None]
    return ((kept * losses.at_each(points)).sum(-1) / mass[:, None]).clamp(min=0)
