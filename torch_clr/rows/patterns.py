"""The data as the searches see it: single rows, or rows summed by their pattern of Boolean `x`.

A *pattern* is one distinct row of `x`. Summing the outer products by pattern costs little more than reading the rows.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr import sketch
from torch_clr.equations.generalised import Generalised
from torch_clr.equations.protocol import Equation, predictions
from torch_clr.equations.quadratic import LeastSquares, is_least_squares
from torch_clr.losses import TermLosses, gram, homogeneous, outer_products, unpacked
from torch_clr.rows.inputs import Inputs
from torch_clr.rules.terms import Terms
from torch_clr.stored.pickles import public
from torch_clr.support.tensors import added_at, fingerprint_keys, map_tensors, sum_blocks
from torch_clr.support.transforming import tracked, transformed, uncompiled

_WORD = 30  # attributes for each round of coding: a code and a pattern's number fit one int64
_ALMOST_NOTHING = 1e-12  # of the largest weight
_SAFE_LINEAR = 100.0  # no deviance overflows within this distance of 0 on the link's scale


def pattern_ids(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distinct rows of Boolean (N, n) `x`, in a fixed order, and each row's (N,) index among them."""
    ids, count = x.new_zeros(len(x), dtype=torch.int64), 1
    for word in x.split(_WORD, -1):
        bits = word.shape[-1]
        powers = 2 ** torch.arange(bits, dtype=torch.float64, device=x.device)
        codes = (ids << bits) + (word.double() @ powers).long()
        if count << bits <= max(len(x), 2**12):
            seen = x.new_zeros(count << bits).index_fill_(0, codes, True)
            ids, count = (seen.cumsum(0) - 1).index_select(0, codes), int(seen.sum())
        else:
            distinct, ids = codes.unique(return_inverse=True)
            count = len(distinct)
    example = ids.new_zeros(count).scatter_(0, ids, torch.arange(len(x), device=x.device))
    return x[example], ids


def grouped_grams(rows: Inputs, ids: Tensor, groups: int, sketch_share: float | None = None, seed: int = 0) -> Tensor:
    """Return each group's weighted Gram matrix of `[-z, y]`, (groups, d + 1, d + 1).

    `ids` gives the group of each row of the flattened batch.

    Each group's rows are laid into tiles of one length, padded with zeros, so that one batched product does
    all the work. With `sketch_share`, a Hadamard sketch first shortens every tile to that share of its length.
    """
    length = 2 ** max((len(ids) // max(2 * groups, 1)).bit_length() - 1, 0)
    source, owner = _tiles(ids, groups, length)
    values, width = _padded_values(rows), rows.y.shape[-1] + 1
    shape = (len(owner), length, values.shape[-1])
    tiles, scale = values.index_select(0, source).view(shape), None
    if rows.weight is not None:
        scale = pad(rows.mass().flatten(), (0, 1)).index_select(0, source).view(shape[:2])
    if sketch_share is not None and (kept := max(round(sketch_share * length), 1)) < length:
        if scale is not None:
            tiles, scale = tiles * scale.clamp(min=torch.finfo(scale.dtype).tiny).sqrt()[..., None], None
        tiles = sketch.SRHT(length, kept, seed=seed).to(values.device)(tiles)
    grams = added_at(values.new_zeros(groups, shape[-1], shape[-1]), owner, gram(tiles, scale))
    return grams[:, :width, :width].contiguous()


def _padded_values(rows: Inputs) -> Tensor:
    """Return `rows.values()`, flattened, with a last row of zeros and zero columns to fill the vector registers.

    Padding the result of that method would copy the rows twice, and slow the grouping by up to a tenth.
    """
    if transformed(rows.z):  # `vmap` can't write a mapped z into an unmapped copy of y
        return pad(rows.values().flatten(0, -2), (0, 0, 0, 1))
    y = rows.y.double().expand(*rows.batch, -1, -1).flatten(0, -2)
    width = y.shape[1] + 1
    values = pad(y, (1, -width % 4 if width > 8 else 0, 0, 1))
    values[:-1, 0] = -rows.z.double().expand(*rows.batch, -1).flatten()
    return values


def _tiles(ids: Tensor, groups: int, length: int) -> tuple[Tensor, Tensor]:
    """Lay each group's rows into tiles of one `length`, where `ids` (N,) gives each row's group.

    Return the index of the row at each position of the tiles, flattened and with N for padding, and each tile's group.
    """
    counts = ids.bincount(minlength=groups)
    tiles = (counts + length - 1) // length
    padding = tiles * length - counts
    # The radix sort makes one pass for each byte of the key.
    ordered, order = ids.to(torch.int16 if groups <= 2**15 else torch.int64).sort(stable=True)
    places = torch.arange(len(ids), device=ids.device) + (padding.cumsum(0) - padding).index_select(0, ordered.long())
    owner = torch.repeat_interleave(tiles)
    return ids.new_full((len(owner) * length,), len(ids)).scatter_(0, places, order), owner


@public("torch_clr")
@dataclass(frozen=True, eq=False)
class Rows:
    """The rows of a problem as P groups, each with one value of `x`. Make them with `Rows.of`.

    A condition can't tell the rows of a group apart, so their sums are all that the stages need.

    Attributes
    ----------
    x : (..., P, n)
        Boolean, or else float64: soft, or real columns with NaN in their missing cells.
    mass : (..., P) float64
        The total sample weight of each group.
    moments : (..., P, d + 1, d + 1) or (..., P, d + 1) float64
        The weighted sum of the outer products of `[-z, y]` or, where each group is one row, that row itself.
    equation : Equation or None
        What `costs` and `fit` use. None is ordinary least squares. Groups need least squares, perhaps penalised.
    intercept : (..., d) bool or None
        Marks the constant column of `y`, which the sums don't show.
    offset, labels : (..., P) or None
        For single rows, what is added to each linear predictor, and integers that mark related rows.

    Examples
    --------
    >>> x = torch.tensor([[True], [True], [False]])
    >>> rows = Rows.of(x, torch.ones(3, 1), torch.tensor([1.0, 3.0, 7.0]))
    >>> rows.losses(Terms.up_to(1, k=1)).least_squares().round(decimals=6).tolist()
    [[2.0], [7.0]]
    """

    x: Tensor
    mass: Tensor
    moments: Tensor
    equation: Equation | None = None
    intercept: Tensor | None = None
    offset: Tensor | None = None
    labels: Tensor | None = None

    @staticmethod
    @uncompiled
    def of(x: Tensor, y: Tensor, z: Tensor, sample_weight: Tensor | None = None) -> "Rows":
        """Return the rows of `x` (..., N, n), Boolean or soft, `y` (..., N, d) and `z` (..., N), grouped if that pays.

        Raises
        ------
        ValueError
            If a tensor has the wrong shape, dtype or values.
        """
        inputs = Inputs.of(x, y, z, sample_weight, soft=True)
        inputs.check_values()
        # Under `vmap` each item's x could have patterns of its own.
        sums = PatternSums(wanted=not transformed(x))
        sums.add(inputs)
        return sums.rows or single_rows(inputs)

    @property
    def grouped(self) -> bool:
        """Whether the rows are summed by pattern, and so are not held singly."""
        return self.moments.ndim == self.mass.ndim + 2

    def typical_square(self) -> Tensor:
        """Return the (...) mean cost of predicting 0, which is the scale of the rounding error in a loss.

        It is capped at 100 times the median, so that outliers barely raise it.
        """
        squares = self.costs(self.mass.new_zeros(*self.mass.shape[:-1], 1, self.moments.shape[-1] - 1))[..., 0, :]
        # `nanmedian` raises on CUDA in deterministic mode.
        ordered = (squares / self.mass).where(squares > 0, torch.inf).sort(-1).values
        median = ordered.gather(-1, ((squares > 0).sum(-1, keepdim=True) - 1).clamp(min=0) // 2)[..., 0]
        return (squares.sum(-1) / self.mass.sum(-1)).fmin(100 * median)

    def expand(self, batch: tuple[int, ...]) -> "Rows":
        """Return the same data for a larger batch, without a copy."""
        own = self.moments.shape[self.mass.ndim - 1 :]
        return replace(self, mass=self.mass.expand(*batch, -1), moments=self.moments.expand(*batch, *own))

    def costs(self, weights: Tensor) -> Tensor:
        """Return the weighted total cost on each group of K vectors of coefficients: (..., K, d) to (..., K, P)."""
        if not self.grouped:
            return self.row_costs(weights) * self.mass[..., None, :]
        return TermLosses(self.moments, self.mass).at_each(weights.double()).clamp(min=0)

    def row_costs(self, weights: Tensor, limits: Tensor | None = None, wanted: Tensor | None = None) -> Tensor:
        """Return the (..., K, P) unweighted cost of each row under K vectors of coefficients, `weights` (..., K, d).

        The rows must not be grouped. An equation other than least squares reads `y` clamped to its (..., K, d, 2)
        `limits`. If (..., K, P) memberships `wanted` are given, the costs where those are 0 may be wrong.
        """
        if self.equation is None or is_least_squares(self.equation):
            return (homogeneous(weights.double()) @ self.moments.mT).square()
        y, z = self.shared_rows()
        linear = predictions(y, weights.double(), limits)
        linear = linear if self.offset is None else linear + self.offset[..., None, :]
        if wanted is not None and isinstance(self.equation, Generalised):
            # A deviance may overflow on a row that the fit never saw, and even 0 times that is NaN.
            linear = linear.where((wanted > 0) & ((self.mass[..., None, :] > 0) | (linear.abs() < _SAFE_LINEAR)), 0)
        return self.equation.costs(linear, z)

    def limits(self, membership: Tensor) -> Tensor | None:
        """Return the (..., K, d, 2) ranges to which the fits on (..., K, P) memberships clamp the predictors.

        The result is None if the equation clamps nothing. Otherwise finding the ranges takes a fit.
        """
        if self.equation is None or is_least_squares(self.equation):
            return None
        # An equation may judge outlying cells by the target, so only its fit knows its limits.
        mass = membership * self.mass[..., None, :]
        if self.equation.limits(self.shared_rows()[0], mass) is None:
            return None
        return self.equation.fitted(*self.shared_rows(), mass, **self.shared_offset()).limits

    def fit(self, membership: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Fit the equation on each of the (..., K, P) memberships. Return the coefficients and the mean costs.

        These are (..., K, d) and (..., K). Coefficients that are given as `weights` are returned as they are, with
        their mean costs.
        """
        return self.fit_with_limits(membership, weights)[:2]

    def fit_with_limits(
        self, membership: Tensor, weights: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the coefficients and the mean costs as `fit` does, and then the ranges or None as `limits` does."""
        if self.equation is None or is_least_squares(self.equation):
            losses = self.losses_on(membership)
            weights = self.solve(losses) if weights is None else weights
            return weights, losses.at(weights).clamp(min=0), None
        if not tracked(self.mass) or not (is_left_out := self.mass == 0).any():
            return self._fit_by_rows(membership, weights)
        fit = replace(self, mass=self.mass * ~is_left_out)._fit_by_rows(membership, weights)
        # An equation leaves out the rows of weight 0, and with them their derivatives. A fit in which they weigh almost
        # nothing has those. Less the same fit with those weights held fixed, it adds no value and no other derivative.
        rows = map_tensors(Tensor.detach, self)
        light = rows.mass + is_left_out * _ALMOST_NOTHING * rows.mass.amax(-1, keepdim=True)
        moving, fixed = (
            replace(rows, mass=mass)._fit_by_rows(membership, None if weights is None else weights.detach())
            for mass in (light + self.mass * is_left_out, light)
        )
        coefficients, costs = (
            own + (a - b).nan_to_num(0) for own, a, b in zip(fit[:2], moving[:2], fixed[:2], strict=True)
        )
        return coefficients, costs, fit[2]

    def _fit_by_rows(self, membership: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return what `fit_with_limits` does, for an equation that needs single rows and not their sums."""
        assert self.equation is not None
        mass = membership * self.mass[..., None, :]
        if weights is None:
            fit = self.equation.fitted(*self.shared_rows(), mass, **self.shared_offset())
            weights, limits = fit.weights, fit.limits
        else:
            limits = self.limits(membership)
        sizes, costs = mass.sum(-1), (self.row_costs(weights, limits, membership) * mass).sum(-1)
        return weights, costs / sizes.where(sizes > 0, 1), limits

    def solve(self, losses: TermLosses) -> Tensor:
        """Return the (..., K, d) coefficients of least squares, with any penalty, for K loss matrices of these rows."""
        if not isinstance(self.equation, LeastSquares) or self.intercept is None:
            return losses.least_squares()
        return self.equation.from_losses(losses, self.intercept[..., None, :])

    def shared_rows(self) -> tuple[Tensor, Tensor]:
        """Return `y` (..., 1, P, d) and `z` (..., 1, P) of single rows, to broadcast against K weightings."""
        return self.moments[..., None, :, 1:], -self.moments[..., None, :, 0]

    def shared_offset(self) -> dict[str, Any]:
        """Return the keyword arguments that go with `shared_rows`: the (..., 1, P) `offset`, or none without one."""
        return {} if self.offset is None else {"offset": self.offset[..., None, :]}

    def roughly(self) -> "Rows":
        """Return these rows with the faster, approximate form of their equation, which a search uses."""
        return self if self.equation is None else replace(self, equation=self.equation.rough())

    def share(self, membership: Tensor) -> Tensor:
        """Return the share of the mass in each of K sets of groups: (..., K, P) to (..., K)."""
        return (membership.double() @ self.mass[..., None])[..., 0] / self.mass.sum(-1, keepdim=True)

    def keys(self) -> Tensor:
        """Return a pseudo-random number for each group, (..., P), whose sum over a set of groups is a hash of the set.

        A group of weight 0 gets 0.
        """
        return fingerprint_keys(self.mass.shape[-1], self.mass.device) * (self.mass > 0)

    def fingerprints(self, covered: Tensor) -> Tensor:
        """Return a (..., K) hash of each of K masks `covered` (..., K, P), which ignores the groups of weight 0."""
        return (covered.double() @ self.keys()[..., None])[..., 0]

    @uncompiled
    def losses(self, terms: Terms) -> TermLosses:
        """Return the loss matrix of each term."""
        return self._losses(lambda columns, values: terms.sums(columns.mT, values), self.x.mT)

    def losses_on(self, membership: Tensor) -> TermLosses:
        """Return the loss matrix of each of K sets of groups, given as (..., K, P) memberships, Boolean or soft."""
        return self._losses(lambda block, values: values @ block.double().mT, membership)

    def _losses(self, add_up: Callable[[Tensor, Tensor], Tensor], sets: Tensor) -> TermLosses:
        """Return the loss matrices of some sets of groups, summed a block of groups at a time.

        The last dimension of `sets` runs over the groups. `add_up` takes a block of `sets` and (..., c, block) values,
        and returns each set's sums of those values, (..., c, sets).
        """
        width = self.moments.shape[-1]
        i, j = torch.triu_indices(width, width, device=self.mass.device)

        def work(block: Tensor, mass: Tensor, moments: Tensor) -> Tensor:
            if self.grouped:
                products = moments.flatten(-3, -2).index_select(-2, i * width + j)
            else:
                products = outer_products(moments, mass)
            return add_up(block, torch.cat([mass[..., None, :], products], -2))

        per_row = len(i) * math.prod(self.mass.shape[:-1])
        sums = sum_blocks(work, per_row, sets, self.mass, self.moments.movedim(self.mass.ndim - 1, -1)).mT
        return TermLosses.from_sums(unpacked(sums[..., 1:], width), sums[..., 0])


def single_rows(inputs: Inputs) -> Rows:
    """Return the inputs as `Rows` in which each group is one row."""
    x = inputs.x if inputs.boolean else inputs.x.double()
    return Rows(x, inputs.mass(), inputs.values(), offset=inputs.offset, labels=inputs.labels)


class PatternSums:
    """Accumulates the rows' sums by pattern of `x`. `rows` becomes None for good once the patterns are too many.

    With `sketch_share`, the sums come from a Hadamard sketch that keeps this share of the rows. If `wanted` is False,
    or `x` is not Boolean, nothing is summed and `rows` is None.
    """

    def __init__(self, sketch_share: float | None = None, seed: int = 0, wanted: bool = True) -> None:
        self.rows: Rows | None = None
        self.too_many = not wanted
        self.sketch_share, self.seed = sketch_share, seed

    def add(self, inputs: Inputs) -> None:
        self.too_many |= not inputs.boolean
        for block in inputs.blocks():
            if not self.too_many:
                self._add_block(block)
        if self.too_many:
            self.rows = None

    def _add_block(self, block: Inputs) -> None:
        """Add a block's sums to `rows` or, if that would make too many patterns, only set `too_many`."""
        known = block.x.new_zeros(0, block.x.shape[-1]) if self.rows is None else self.rows.x
        patterns, ids = pattern_ids(torch.cat([known, block.x.flatten(0, -2)]))
        batch, count, width = block.batch, len(patterns), block.y.shape[-1] + 1
        if count > pattern_limit(width):
            self.too_many = True
            return
        groups = math.prod(batch) * count
        offsets = count * torch.arange(math.prod(batch), device=ids.device).view(*batch, 1)
        row_ids = (offsets + ids[len(known) :].view(block.x.shape[:-1])).flatten()
        weight = block.mass().flatten()
        self.seed += 1
        grams = grouped_grams(block, row_ids, groups, self.sketch_share, self.seed).view(*batch, count, width, width)
        mass = added_at(weight.new_zeros(groups), row_ids, weight).view(*batch, count)
        if self.rows is not None:
            mass = mass.index_add(-1, ids[: len(known)], self.rows.mass)
            grams = grams.index_add(-3, ids[: len(known)], self.rows.moments)
        self.rows = Rows(patterns, mass, grams)


def pattern_limit(width: int) -> int:
    """Return the most patterns worth keeping: 4,096, or fewer if their matrices of this width would exceed 256 MB."""
    return min(2**12, 2**25 // width**2)
