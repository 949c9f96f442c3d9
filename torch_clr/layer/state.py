"""What the layer remembers: its rule, recent rows, running loss matrices and the usual range of a row.

Two base classes keep that state safe from what training scripts do to a model's buffers.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf, nan
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torch_clr.layer.fitter import Batch, Fitter
from torch_clr.losses import TermLosses, gram
from torch_clr.rules.literals import Literal, PackedTerms
from torch_clr.rules.rule_gates import decoded_terms, encoded_terms
from torch_clr.support.notices import FitWarning

# However small the batches, a running matrix stands for at least this many rows for each coefficient.
_ROWS_PER_COEFFICIENT = 16
_OUTLIER_FACTOR = 10.0  # a row is an outlier if it is further from the centre than this many times the usual range
_RANGE_DECAY = 0.99
_SLOTS = 16
_GROWTH = 2.0**32  # of the factor, each time that the slots are used again
_CAPACITY = 30 * _SLOTS  # conditions, before the factor would come near the largest float64
_NEGLIGIBLE = 1e-100  # a moving average wears an old slot's factor down to denormal numbers, whose ratios mean nothing


class ExactModule(nn.Module):
    """A module that follows the model to its device, but not to its dtype."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def moved(values: Tensor) -> Tensor:
            changed = fn(values)
            return changed if changed.dtype == values.dtype else values.to(changed.device)

        return super()._apply(moved, recurse)


class TrainingState(ExactModule):
    """A module whose tensor attributes are moved, saved and loaded as buffers are, but are not among `buffers()`.

    Weight averaging and mixed precision change all buffers in place, which would ruin stored rows, sums and counts.
    """

    def tensors(self) -> dict[str, Tensor]:
        """Return all the tensors by name, even those that the `state_dict` leaves out."""
        return {name: value for name, value in sorted(vars(self).items()) if isinstance(value, Tensor)}

    @contextmanager
    def _as_buffers(self) -> Iterator[None]:
        """Register the tensor attributes as buffers inside the block, and make them plain attributes again after it."""
        self._buffers.update({name: vars(self).pop(name) for name in self.tensors()})
        try:
            yield
        finally:
            vars(self).update(self._buffers)
            self._buffers.clear()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with self._as_buffers():
            return super()._apply(fn, recurse)

    def _save_to_state_dict(self, *arguments: Any) -> None:
        with self._as_buffers():
            super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        with self._as_buffers():
            super()._load_from_state_dict(*arguments)


class RecentRows(TrainingState):
    """A ring buffer of the last `capacity` training rows, with the counts of all rows `seen` and of all `steps`.

    `cells` holds the rows' float64 values as int64 bits. The first rows set its width, unless `make_room` has set it.

    Attributes
    ----------
    store_rows : bool
        Whether a `state_dict` or a pickle holds the rows. A deep copy always does.
    lost : ()
        The number of rows, counted from the first one `seen`, that are gone because a state was loaded without them.
    overdue : ()
        1 if a search is waiting for the lost rows to be replaced, and otherwise 0.
    """

    store_rows = False

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.cells = torch.zeros(capacity, 0, dtype=torch.int64)
        self.seen, self.steps, self.lost, self.overdue = (torch.tensor(0) for _ in range(4))

    @property
    def is_refilling(self) -> Tensor:
        """A () mask that is true from loading a state without its rows until as many new rows have come."""
        return self.seen - self.lost < self.lost.clamp(max=len(self.cells))

    def add(self, rows: Tensor) -> None:
        """Store a batch of float64 `rows` over the oldest, and count one step. A batch past the capacity is thinned."""
        capacity = len(self.cells)
        self.make_room(rows.shape[1])
        if len(rows) > capacity:
            rows = rows[torch.arange(capacity, device=rows.device) * len(rows) // capacity]
        places = (self.seen + torch.arange(len(rows), device=rows.device)) % capacity
        self.cells.index_copy_(0, places, rows.view(torch.int64))
        self.seen.add_(len(rows))
        self.steps.add_(1)

    def make_room(self, width: int) -> None:
        """Allocate the buffer for rows of `width` columns, unless it has columns already. A width of 0 empties it."""
        if width != self.cells.shape[1] and 0 in (width, self.cells.shape[1]):
            with torch.inference_mode(False):
                self.cells = self.cells.new_zeros(len(self.cells), width)

    def rows(self) -> Tensor:
        """Return the remembered rows in float64, oldest first."""
        seen, capacity = int(self.seen), len(self.cells)
        numbers = torch.arange(max(seen - capacity, int(self.lost)), seen, device=self.cells.device)
        return self.cells[numbers % capacity].view(torch.float64)

    def extra_repr(self) -> str:
        return f"capacity={len(self.cells)}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *arguments: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *arguments)
        if not self.store_rows:
            # An empty slice would share the storage of the rows, all of which `torch.save` would write.
            destination[prefix + "cells"] = self.cells.new_zeros(0, self.cells.shape[1])
            destination[prefix + "lost"] = self.seen.clone()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        cells = state_dict.get(prefix + "cells", self.cells)
        self.make_room(cells.shape[1])
        if not len(cells):
            state_dict[prefix + "cells"] = cells.new_zeros(len(self.cells), cells.shape[1])
        super()._load_from_state_dict(state_dict, prefix, *arguments)


class UsualRange(TrainingState):
    """A running range of the targets and features about a `centre`, by which outlying rows are left out.

    One row that is far beyond this range would dominate the running loss matrices for hundreds of steps.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.centre, self.radius = (torch.zeros(width, dtype=torch.float64) for _ in range(2))

    def start(self, values: Tensor) -> None:
        """Set `centre` to the median of a first batch's (N, columns) `values`, and `radius` to hold 90% of them."""
        self.centre.copy_(values.sort(0).values[len(values) // 2])
        self.radius.copy_((values - self.centre).abs().sort(0).values[9 * len(values) // 10])

    def admits(self, rows: Batch) -> Tensor:
        """Return the (N,) mask of the rows that are not outliers, and update `radius` in place from this batch.

        An outlier has a target or a feature more than ten radii from `centre`. The radius can double with each batch,
        so after a lasting change rows are soon admitted again.
        """
        distances = (rows.values - self.centre).abs() * rows.weight.sign()[:, None]
        bound = self.radius.where(self.radius > 0, torch.inf)
        torch.maximum(_RANGE_DECAY * self.radius, distances.amax(0).minimum(2 * bound), out=self.radius)
        return (distances <= _OUTLIER_FACTOR * bound).all(1)


class RunningFits(TrainingState):
    """Decaying loss matrices of the covered rows and of all rows, and what was last solved from them.

    In a quadratic family the T outputs share one matrix, of the rows `[link(z), features, 1]`. In any other, each
    output has its own: that of a Newton step from the coefficients that were in use when a batch came.

    Attributes
    ----------
    origin : (T + d,), or (1 + d,) for Newton steps
        A typical row of the first batch. The sums are taken about it, so that offsets cost no precision.
    sums : (2, T + d + 1, T + d + 1), or (2, T, d + 2, d + 2) for Newton steps
    sizes, counts : (2,)
        The decayed weight and number of the covered rows, and of all rows.
    weights, errors : (2, d + 1, T), (2,)
        The coefficients of the fit on the covered rows and of that on all rows, with the intercepts last, and the two
        fits' mean costs.
    """

    def __init__(self, dim: int, outputs: int, momentum: float, is_quadratic: bool) -> None:
        super().__init__()
        self.momentum = momentum
        batch, width = ((2,), outputs + dim) if is_quadratic else ((2, outputs), 1 + dim)
        self.origin = torch.zeros(width, dtype=torch.float64)
        self.sums = self.origin.new_zeros(*batch, width + 1, width + 1)
        self.sizes, self.counts, self.errors = (self.origin.new_zeros(2) for _ in range(3))
        self.weights = self.origin.new_zeros(2, dim + 1, outputs)

    def start(self, fitter: Fitter, rows: Batch, mass: Tensor) -> None:
        """Set the origin, and the starting point of IRLS, from a first batch with the (2, N) row weights `mass`."""
        is_quadratic = fitter.family.is_quadratic
        z = fitter.family.link(rows.z) if is_quadratic else torch.zeros_like(rows.z[:, :1])
        self.origin.copy_(torch.cat([z, rows.features], 1).sort(0).values[len(z) // 2])
        if not is_quadratic:
            self.weights.copy_(fitter.converged(rows, mass[1:], self.weights[1]))

    def add(self, fitter: Fitter, rows: Batch, mass: Tensor) -> None:
        """Decay the loss matrices of the covered rows and of all rows, and add `rows` with (2, N) weights `mass`."""
        counts = mass.sign().sum(-1)
        self._take(
            fitter, rows, mass, 1 - (counts / (_ROWS_PER_COEFFICIENT * self.weights.shape[1])).clamp(max=self.momentum)
        )

    def restart_covered(self, fitter: Fitter, rows: Batch, mass: Tensor) -> None:
        """Replace the covered rows' matrix by that of these rows, with the (N,) row weights `mass`."""
        if not fitter.family.is_quadratic:
            self.weights[0] = fitter.converged(rows, mass[None], self.weights[1])[0]
        self._take(fitter, rows, pad(mass[None], (0, 0, 0, 1)), torch.arange(2, device=mass.device).double())

    def solve(self, fitter: Fitter) -> None:
        """Solve both fits from the running matrices, and store them in `weights` and `errors`."""
        _, width, outputs = self.weights.shape
        if fitter.family.is_quadratic:
            places = torch.arange(outputs + width, device=self.sums.device)
            own = torch.cat([places[:outputs, None], places[outputs:].expand(outputs, -1)], 1)
            sums = self.sums[:, own[:, :, None], own[:, None, :]]
        else:
            sums = self.sums
        has_rows, totals = self.sizes > 0, sums[..., -1, -1]
        evidence = fitter.evidence(self.counts[:, None], totals / self.sizes.where(has_rows, 1)[:, None])
        # A loss matrix is of [-z, y]. These are of [z, y], so their fits are the negatives of ours.
        losses = TermLosses(TermLosses.from_sums(sums, totals).matrices, evidence)
        coefficients = fitter.equation.from_losses(losses, torch.arange(width, device=sums.device) == width - 1)
        errors = losses.at(coefficients).clamp(min=0).mean(-1) if fitter.family.is_quadratic else self.errors
        coefficients[..., -1] -= self.origin[: 1 - width] + coefficients[..., :-1] @ self.origin[1 - width :]
        # Until a row is covered, the fit on all rows stands in.
        self.weights.copy_(-coefficients.where(has_rows[:, None, None], coefficients[1]).mT)
        self.errors.copy_(errors.where(has_rows, errors[1]))

    def _take(self, fitter: Fitter, rows: Batch, mass: Tensor, kept: Tensor) -> None:
        """Scale the running sums by the (2,) shares `kept`, and add the `rows` with the (2, N) weights `mass`."""
        earlier = self.sizes * kept
        torch.add(earlier, mass.sum(-1), out=self.sizes)
        self.counts.mul_(kept).add_(mass.sign().sum(-1))
        if fitter.family.is_quadratic:
            values, weight = torch.cat([fitter.family.link(rows.z), rows.features], 1), mass
        else:
            linear = fitter.linear(self.weights, rows.features, rows.offset)
            total = earlier * self.errors + (mass * fitter.costs(linear, rows.z).where(mass > 0, 0)).sum(-1)
            self.errors.copy_(total / self.sizes.where(self.sizes > 0, 1))
            response, curvature = fitter.working(linear, rows)
            counted = mass[:, None] > 0
            weight = (mass[:, None] * curvature).where(counted, 0)
            values = torch.cat([response.where(counted, 0)[..., None], rows.features.expand(*weight.shape, -1)], -1)
        products = gram(pad(values - self.origin, (0, 1), value=1.0), weight)
        self.sums.mul_(kept.view(2, *[1] * (self.sums.ndim - 1))).add_(products)


class HeldRule(ExactModule):
    """The layer's condition and coefficients, stored so that an average of past states gives the newest condition.

    `AveragedModel(use_buffers=True)` averages every buffer, and the average of two conditions is no condition. So each
    new condition gets the next of several slots, the others are set to 0, and all in the slot is multiplied by a
    factor that is stored too. An average only rescales a slot, and dividing by its factor undoes that. It gives the
    condition exactly, and the coefficients averaged over the steps on which that condition was in use. When the slots
    come round again the factor grows so much that their earlier contents are lost in the rounding.

    Parameters
    ----------
    room : (int, int, int)
        The numbers of terms, of literals in a term and of members in a set that the buffers have room for. A larger
        condition changes a buffer's shape, which makes `torch.compile` start again, and stops weight averaging.
    shape : tuple of int
        The shape of the coefficients.

    Attributes
    ----------
    marks : (slots, 2)
        The factor, and its product with the condition's serial number, which starts at 1.
    codes : (slots, terms, literals, bytes)
        The bytes of the `PackedTerms`, which are exact in every floating type.
    coefficients : (slots, *shape)
    needs_exposure : ()
        Above 0 once the equation has been fitted with an exposure. It is a buffer, so that an average takes it over.
    """

    marks: Tensor
    codes: Tensor
    coefficients: Tensor
    needs_exposure: Tensor

    def __init__(self, room: tuple[int, int, int], shape: tuple[int, ...]) -> None:
        super().__init__()
        self.room = room
        for name, size in {"marks": (2,), "codes": (), "coefficients": shape}.items():
            self.register_buffer(name, torch.zeros(_SLOTS, *size, dtype=torch.float64))
        self.register_buffer("needs_exposure", torch.zeros((), dtype=torch.float64))

    def read(self) -> tuple[PackedTerms, Tensor]:
        """Return the terms of the newest condition and its coefficients, without waiting for the device.

        Buffers that were cast to another dtype are first made float64 again, by `widen`.
        """
        self.widen()
        slot = self._numbers().argmax(0, keepdim=True)
        factor = self.marks.index_select(0, slot)[0, 0]
        terms = decoded_terms(self.codes.index_select(0, slot)[0] / factor)
        return terms, self.coefficients.index_select(0, slot)[0] / factor

    def literals(self) -> list[list[Literal]]:
        """Return the newest condition as a list of terms, each a list of literals, without the padding."""
        terms = self.read()[0]
        return terms.literals((~terms.operands[:, 0, 0].isnan()).nonzero()[:, 0].tolist())

    def replace(self, terms: PackedTerms, coefficients: Tensor, is_first: bool = False) -> None:
        """Store a new condition's `terms` and `coefficients` in the next slot, and clear the other slots.

        With `is_first`, the count of conditions starts again, whatever the buffers contain.
        """
        earlier = 0 if is_first else int(self._numbers().max().round())
        if earlier == _CAPACITY:
            message = f"the layer's condition has changed {earlier} times, which is all that an average of its buffers"
            warnings.warn(f"{message} can follow: if you use use_buffers=True, begin a new average", FitWarning, 2)
            earlier = 0
        rounds, slot = divmod(earlier, _SLOTS)
        factor, codes = _GROWTH**rounds, encoded_terms(_padded(terms, self.room)).double()
        if self.codes.shape[1:] != codes.shape:
            self.codes = self.marks.new_empty(_SLOTS, *codes.shape)
        self.codes.zero_()[slot] = factor * codes
        self.marks.zero_()[slot] = self.marks.new_tensor([factor, factor * (earlier + 1)])
        self.set_coefficients(coefficients)

    def set_coefficients(self, coefficients: Tensor) -> None:
        self.coefficients.copy_((self.marks[:, :1] * coefficients.flatten()).view_as(self.coefficients))

    def widen(self, discard: bool = False) -> None:
        """Make the buffers float64 again after a cast in place, such as that of `FullyShardedDataParallel`.

        A cast that lost the condition raises a `ValueError`. Pass `discard` to skip that check, if the buffers are
        about to be overwritten.
        """
        if (dtype := self.marks.dtype) == torch.float64:
            return
        factors = self.marks[self.marks[:, 0] > 0, 0].double()
        is_averaged = len(factors) != 1 or bool(factors.log2() % 1)
        if not discard and (is_averaged or not all(buffer.isfinite().all() for buffer in self.buffers())):
            raise ValueError(
                f"the layer's buffers were cast to {dtype}, which can't hold its state: leave them in float64, for "
                "example with buffer_dtype=None"
            )
        with torch.inference_mode(False):
            for buffer in self.buffers():
                buffer.data = buffer.double()

    def _numbers(self) -> Tensor:
        """Return the serial number of the condition in each slot, or 0 for an empty slot."""
        factors, numbered = self.marks.unbind(1)
        return numbered / factors.clamp(min=_NEGLIGIBLE)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        self.widen(discard=True)
        stored = state_dict.get(prefix + "codes")
        if stored is not None and stored.shape != self.codes.shape:
            self.codes = self.codes.new_empty(stored.shape)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def _padded(terms: PackedTerms, room: tuple[int, int, int]) -> PackedTerms:
    """Pad terms to the sizes in `room`, with infinite operands, unused literals, and terms that hold on no row."""
    count, literals, members = (max(each - size, 0) for each, size in zip(room, terms.operands.shape, strict=True))

    def filled(field: Tensor, in_literals: bool = False, in_terms: bool = False) -> Tensor:
        return pad(pad(field, (0, literals), value=in_literals), (0, 0, 0, count), value=in_terms)

    # A spare term asks that a cell equal NaN. Copies of a real term would distort a soft OR.
    operands = pad(pad(terms.operands, (0, members, 0, literals), value=inf), (0, 0, 0, 0, 0, count), value=nan)
    value, unused = filled(terms.value, in_terms=True), filled(terms.unused, in_literals=True)
    return PackedTerms(filled(terms.attribute), value, unused, filled(terms.test), operands)
