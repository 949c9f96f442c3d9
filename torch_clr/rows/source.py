"""Passes over data that may come in chunks, and in shards on several ranks. Tensors in memory are one chunk.

The first pass also finds the intercept, and any large offsets that would swamp the sums of squares.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn.functional import pad
from tqdm import tqdm

from torch_clr.equations import Equation, Generalised
from torch_clr.equations.intercept import Origin, flat, intercept_among
from torch_clr.families import Family, Normal
from torch_clr.rows.inputs import Inputs
from torch_clr.rows.patterns import PatternSums, Rows, pattern_ids, pattern_limit, single_rows
from torch_clr.rows.reservoir import sampled_numbers
from torch_clr.rules.prediction import Cost
from torch_clr.support.checks import require
from torch_clr.support.tensors import Record, map_tensors, take
from torch_clr.support.transforming import differentiating, refuse_vmap

Value = TypeVar("Value")
_LARGE = 1e3  # an offset of this many typical deviations costs a loss six of its sixteen digits
_ROWS = 64
Chunks = Iterable[Sequence[Any]]


class Ranks:
    """The processes of a `torch.distributed` group, or this process alone if the group is None.

    NCCL sends objects through the current GPU, so that is set to the `device` of the rows, or else to the group's own.
    """

    def __init__(self, group: "dist.ProcessGroup | None", device: torch.device | None = None) -> None:
        if group is not None and differentiating():
            raise NotImplementedError("torch.func can't cross a process_group: use backward() or torch.autograd.grad")
        self.group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        devices = () if group is None else (device, group.bound_device_id)
        self._gpu = next((each for each in devices if each is not None and each.type == "cuda"), None)

    def gather(self, work: Callable[[], Value]) -> list[Value]:
        """Run `work` on this rank, and return a list of every rank's value.

        If `work` fails on one rank, all ranks raise, so that none is left waiting.
        """
        if self.group is None:
            return [work()]
        value, failure = None, None
        try:
            value = work()
        except Exception as error:
            failure = error
        outcomes: list[Any] = [None] * dist.get_world_size(self.group)
        report = failure and (isinstance(failure, ValueError), str(failure))
        with nullcontext() if self._gpu is None else torch.cuda.device(self._gpu):
            dist.all_gather_object(outcomes, (value, report), group=self.group)
        for rank, (_, report) in enumerate(outcomes):
            if report:
                raise (ValueError if report[0] else RuntimeError)(f"rank {rank}: {report[1]}") from failure
        return [value for value, _ in outcomes]

    def sum(self, values: Tensor) -> Tensor:
        """Return the sum of `values` over all ranks. It is differentiable."""
        return values if self.group is None else _AllReduce.apply(values, self.group)


class _AllReduce(torch.autograd.Function):
    """A sum over the ranks whose backward pass sums too. `DistributedDataParallel` averages, which cancels that."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: "dist.ProcessGroup") -> Tensor:
        ctx.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(gradient, ctx.group), None


@dataclass(frozen=True, eq=False)
class RowSummary:
    """A few rows and each predictor's range, which suffice to find the intercept and any large offsets.

    `a + b` joins two summaries. Rows of no weight, such as padding, don't count.

    Attributes
    ----------
    rows : (..., R, d + 1)
        A few rows `[z, y]`, then rows of NaN.
    least, most : (..., d)
        Each predictor's range. It is exact for one that may be constant, and may be too narrow for the others.
    """

    rows: Tensor
    least: Tensor
    most: Tensor

    @classmethod
    def of(cls, chunk: Inputs) -> "RowSummary":
        """Return the summary of a chunk that has at least one row."""
        y, z, count = chunk.y.detach(), chunk.z.detach(), len(chunk)
        counted = None if chunk.weight is None else (chunk.weight > 0).expand(*chunk.batch, -1)[..., None]
        steps = torch.arange(min(count, _ROWS), device=y.device)
        if counted is None:
            places = (steps * count // len(steps)).expand(*chunk.batch, -1)
        else:
            running = counted[..., 0].cumsum(-1)
            places = torch.searchsorted(running, steps * running[..., -1:] // len(steps) + 1).clamp(max=count - 1)
        some_y, some_z = take((y.expand(*chunk.batch, -1, -1), z.expand(*chunk.batch, -1)), places)
        rows = torch.cat([some_z.double()[..., None], some_y.double()], -1)
        least, most = rows[..., 1:].amin(-2), rows[..., 1:].amax(-2)
        if counted is not None:
            rows = rows.where(counted.any(-2, keepdim=True), torch.nan)
        # Only the columns that look constant are read in full.
        columns = flat(least, most).reshape(-1, y.shape[-1]).any(0).nonzero()[:, 0]
        cells = y.mT.index_select(-2, columns).double()
        cells = cells if counted is None else cells.where(counted.mT, least[..., columns, None])
        least[..., columns], most[..., columns] = cells.amin(-1), cells.amax(-1)
        empty = rows[..., 0, :1].isnan()
        return cls(rows, least.where(~empty, torch.inf), most.where(~empty, -torch.inf))

    def __add__(self, other: "RowSummary") -> "RowSummary":
        rows = torch.cat([self.rows, other.rows], -2)
        rows = take(rows, rows[..., 0].isnan().argsort(dim=-1, stable=True)[..., :_ROWS])
        return RowSummary(rows, self.least.minimum(other.least), self.most.maximum(other.most))

    def rules_out_an_intercept(self) -> bool:
        """Return whether every predictor is known to vary, in which case further rows can't change `origin`."""
        return not (flat(self.least, self.most) | (self.least > self.most)).any()

    def origin(self) -> Origin:
        """Return the `Origin` that centres the rows: the intercept's column, and an offset for `z` and each predictor.

        An offset is the column's median if that is far from 0 for the column's spread, and otherwise 0. Without an
        intercept all offsets are 0.
        """
        intercept = intercept_among(self.least, self.most)
        found = intercept.any(-1, keepdim=True)
        middle = _middle(self.rows)
        deviations = (self.rows - middle[..., None, :]).abs()
        large = middle.abs() > _LARGE * _middle(deviations.where(deviations > 0, torch.nan))
        level = self.most.where(intercept, 0).sum(-1).where(found[..., 0], 1)
        return Origin(intercept, level, middle.where(large & found & ~pad(intercept, (1, 0)), 0))


def _middle(rows: Tensor) -> Tensor:
    """Return the lower median of each column of `rows` (..., R, c), ignoring NaN."""
    return rows.nanquantile(0.5, -2, interpolation="lower")


def source_equation(equation: Equation, family: Family) -> Equation:
    """Return the `equation` in the form that fits the rows that a `Source` hands out.

    In a quadratic family those rows have `link(z)` already, so a `Generalised` wrapper is taken off. In any other
    family the equation is wrapped in `Generalised`, unless it is one.
    """
    if family.is_quadratic:
        return equation.equation if isinstance(equation, Generalised) else equation
    return equation if isinstance(equation, Generalised) else Generalised(equation, family)


def own_cost(equation: Equation | None, family: Family) -> Cost | None:
    """Return an equation's cost function for a `RuleModel`, or None if a row costs its deviance in the family."""
    if equation is None or not family.is_quadratic:
        return None
    equation = source_equation(equation, family)
    return None if type(equation).costs is Equation.costs else equation.costs


def read_chunks(chunks: Chunks | Callable[[], Chunks], checked: Callable[..., Inputs], *more: str) -> Iterator[Inputs]:
    """Yield the chunks of one pass over the argument of a module's `stream`, each as `checked(*chunk)` returns it.

    `more` names what else a chunk may hold for this module, after the sample weights and the exposure. An iterator, or
    a chunk of the wrong length, raises a ValueError.
    """
    optional = ["sample_weight", "exposure", *more]
    if isinstance(chunks, Iterator):
        raise ValueError("chunks is an iterator, which can be read only once: pass a function that returns it")
    for chunk in chunks() if callable(chunks) else chunks:
        if not isinstance(chunk, Sequence) or not 3 <= len(chunk) <= 3 + len(optional):
            raise ValueError(
                f"chunks must yield (x, y, z), and then perhaps {' and '.join(optional)}, got {chunk!r:.80}"
            )
        yield checked(*chunk)


@dataclass(frozen=True)
class Layout:
    """The shapes, dtype and device that all chunks on all ranks have in common.

    `batch` is the shape of the batch, and `x_batch` that of `x` alone. `attributes` and `dim` count the columns of `x`
    and of `y`, and `real` says whether `x` holds real columns.
    """

    batch: tuple[int, ...]
    x_batch: tuple[int, ...]
    attributes: int
    dim: int
    dtype: torch.dtype = field(compare=False)
    device: torch.device = field(compare=False)
    real: bool = field(repr=False)
    has_exposure: bool
    has_blocks: bool

    @classmethod
    def of(cls, chunk: Inputs) -> "Layout":
        x, dim = chunk.x, chunk.y.shape[-1]
        flags = (chunk.real, chunk.offset is not None, chunk.labels is not None)
        return cls(tuple(chunk.batch), tuple(x.shape[:-2]), x.shape[-1], dim, chunk.dtype, x.device, *flags)

    def no_rows(self) -> Inputs:
        """Return an empty chunk of this layout, for a rank that has no rows."""
        x = torch.zeros(*self.x_batch, 0, self.attributes, dtype=torch.bool, device=self.device)
        y = x.new_zeros(*self.batch, 0, self.dim, dtype=self.dtype)
        return Inputs(x, y, y[..., 0], None, self.real)

    def require_same(self, other: "Layout", where: str) -> None:
        if other != self:
            raise ValueError(f"the inputs must have the same shapes, but for the rows, {where}: got {self} and {other}")


class Source:
    """The rows of one call, which may be in chunks and on several ranks, and can be passed over again.

    The constructor reads the data once: it checks and counts the rows, and sums them by pattern. The rows that a source
    hands out are centred: any large offsets in `origin` are subtracted, which takes a second pass for the sums by
    pattern. `restored` converts coefficients back to the user's rows.

    Parameters
    ----------
    read : callable
        Starts a pass over this rank's chunks.
    admit : callable
        Raises if a problem of this layout is past a limit.
    sums : PatternSums
        An empty accumulator, which the first pass fills.
    takes_offsets : bool
        Whether the rows may be centred. False leaves the offsets in the rows.
    family : Family, optional
        It checks `z`. If it is quadratic, the rows that are handed out have `link(z)`.
    """

    def __init__(
        self,
        read: Callable[[], Iterable[Inputs]],
        admit: Callable[[Layout], None],
        ranks: Ranks,
        sums: PatternSums,
        progress: bool,
        takes_offsets: bool = True,
        family: Family | None = None,
    ) -> None:
        self._family = family or Normal()
        self._read, self._ranks, self._progress, self._passes = read, ranks, progress and ranks.rank == 0, 0
        fresh = copy(sums)
        counts, layouts, summaries = zip(*ranks.gather(lambda: self._survey(admit, sums)), strict=True)
        self.count, self._offset, self._own_count = sum(counts), sum(counts[: ranks.rank]), counts[ranks.rank]
        if not self.count:
            raise ValueError("x, y and z must have at least one row, got 0")
        some = next(layout for layout in layouts if layout)
        # A rank without chunks borrows a layout, but not the number of another rank's GPU.
        self.layout: Layout = layouts[ranks.rank] or replace(some, device=torch.device(some.device.type))
        for layout in filter(None, layouts):
            self.layout.require_same(layout, "on every rank")
        if layouts[ranks.rank] is None:
            self._read = lambda: [self.layout.no_rows()]
            sums.add(self.layout.no_rows())
        first, *others = map_tensors(lambda values: values.to(self.layout.device), tuple(filter(None, summaries)))
        self.origin = sum(others, first).origin()
        self._moves = takes_offsets and bool(self.origin.offsets.any())
        self.patterns = self._merge(sums.rows)
        if self._moves and self.patterns is not None:
            self._visit_blocks("centring", fresh.add)
            self.patterns = self._merge(fresh.rows)

    def moved(self, rows: Inputs) -> Inputs:
        """Return the user's rows as this source hands them out: with `link(z)` in a quadratic family, and centred."""
        rows = self._linked(rows)
        y, z = self.origin.moved(rows.y, rows.z) if self._moves else (rows.y, rows.z)
        return replace(rows, y=y, z=z)

    def restored(self, coefficients: Tensor) -> Tensor:
        """Convert (..., K, d) coefficients for the centred rows that this source hands out to the user's rows."""
        return self.origin.for_each().restored(coefficients) if self._moves else coefficients

    def restored_limits(self, limits: Tensor | None) -> Tensor | None:
        """Convert the (..., K, d, 2) ranges within which the equations read the centred `y` to the user's units."""
        return limits + self.origin.offsets[..., None, 1:, None] if self._moves and limits is not None else limits

    def adopted(self, coefficients: Tensor) -> Tensor:
        """Convert (..., K, d) coefficients for the user's rows to the centred rows.

        This is the inverse of `restored`.
        """
        return self.origin.for_each().adopted(coefficients) if self._moves else coefficients

    def rows(self, most: int, seed: int) -> tuple[Rows, int]:
        """Return the `Rows` to search, and the number of original rows in them.

        They are all rows, summed by pattern, if those sums were kept. Otherwise they are a uniform sample of at most
        `most` rows. A total weight of 0 raises a ValueError.
        """
        if self.patterns is None:
            rows, count = self._sample(min(most, self.count), seed), min(most, self.count)
        else:
            rows, count = self.patterns, self.count
        total = rows.mass.detach().sum(-1)
        require(total > 0, "sample_weight.sum(-1)", total, "positive on the rows searched", total.ndim)
        return rows, count

    def total(self, purpose: str, measure: Callable[[Rows], Record]) -> Record:
        """Return the sum of `measure` over all rows, in one pass. `measure` gives a tensor, or a record of tensors.

        `measure` gets the centred rows a block at a time, and `purpose` labels the progress bar.
        """
        running: list[Record] = []

        def add(block: Inputs) -> None:
            part = measure(single_rows(block))
            running[:] = [map_tensors(torch.add, running[0], part) if running else part]

        self._visit_blocks(purpose, add)
        return map_tensors(self._ranks.sum, running[0])

    def _linked(self, rows: Inputs) -> Inputs:
        """Return the rows with `link(z)` less the offset as their target in a quadratic family, else unchanged."""
        if not self._family.is_quadratic:
            return rows
        z = self._family.link(rows.z.double())
        return replace(rows, z=z if rows.offset is None else z - rows.offset, offset=None)

    def _survey(
        self, admit: Callable[[Layout], None], sums: PatternSums
    ) -> tuple[int, Layout | None, RowSummary | None]:
        """Make the first pass, which checks the chunks and fills `sums`.

        Return this rank's number of rows, its layout, which is None without a chunk, and its summary, which is None
        without a row.
        """
        count, layout, summary = 0, None, None
        for chunk in self._chunks("summing", None):
            refuse_vmap("the search", chunk.x, chunk.y, chunk.z, chunk.weight)
            if layout is None:
                admit(layout := Layout.of(chunk))
            layout.require_same(Layout.of(chunk), "in every chunk")
            try:
                chunk.check_values()
                self._family.check(chunk.z, chunk.z.ndim - 1)
            except ValueError as error:
                raise ValueError(f"{error}, in the chunk that starts at row {count}" if count else error) from None
            sums.add(chunk := self._linked(chunk))
            count += len(chunk)
            if len(chunk) and not (summary and summary.rules_out_an_intercept()):
                summary = RowSummary.of(chunk) if summary is None else summary + RowSummary.of(chunk)
        # What is sent to other ranks must not name this rank's GPU.
        return count, layout, summary if self._ranks.group is None else map_tensors(Tensor.cpu, summary)

    def _merge(self, own: Rows | None) -> Rows | None:
        """Return the sums by pattern of all ranks together, or None if the patterns are too many to keep."""
        if self._ranks.group is None:
            return own
        everyone = self._ranks.gather(lambda: None if own is None else own.x.cpu())
        known = [x for x in everyone if x is not None]
        if own is None or len(known) < len(everyone):
            return None
        patterns, ids = pattern_ids(torch.cat(known).to(own.x.device))
        if len(patterns) > pattern_limit(self.layout.dim + 1):
            return None
        mine = ids.split([len(x) for x in known])[self._ranks.rank]
        flat = torch.cat([own.mass[..., None], own.moments.flatten(-2)], -1)
        spread = flat.new_zeros(*flat.shape[:-2], len(patterns), flat.shape[-1]).index_add(-2, mine, flat)
        total = self._ranks.sum(spread)
        return Rows(patterns, total[..., 0], total[..., 1:].unflatten(-1, own.moments.shape[-2:]).contiguous())

    def _sample(self, size: int, seed: int) -> Rows:
        """Return a uniform sample, in the rows' order, that does not depend on the chunks or the ranks."""
        wanted = torch.from_numpy(sampled_numbers(self.count, size, seed))
        # Filled in place: pieces kept between the chunks would fragment the heap, which would then grow with the rows.
        layout, has_offset = self.layout, self.layout.has_exposure and not self._family.is_quadratic
        dtype = torch.float64 if layout.real else torch.uint8
        x = torch.zeros(*layout.x_batch, size, layout.attributes, dtype=dtype, device=layout.device)
        flat = x.new_zeros(*layout.batch, size, layout.dim + 2 + has_offset, dtype=torch.float64)
        labels = x.new_zeros(*layout.batch, size, dtype=torch.int64) if layout.has_blocks else None

        def collect(chunk: Inputs, start: int) -> None:
            first, last = torch.searchsorted(wanted, wanted.new_tensor([start, start + len(chunk)])).tolist()
            # A rank writes once even with no row in the sample, so that it joins the others' backward pass.
            if first < last or start == self._offset:
                part = self.moved(chunk.take((wanted[first:last] - start).to(chunk.x.device)))
                x[..., first:last, :] = part.x
                flat[..., first:last, : layout.dim + 2] = torch.cat([part.mass()[..., None], part.values()], -1)
                if part.offset is not None:
                    flat[..., first:last, -1] = part.offset
                if labels is not None and part.labels is not None:
                    labels[..., first:last] = part.labels

        self._visit("sampling", collect)
        x, flat, labels = map_tensors(self._ranks.sum, (x, flat, labels))
        offset, values = flat[..., -1] if has_offset else None, flat[..., 1 : layout.dim + 2]
        return Rows(x if layout.real else x.bool(), flat[..., 0], values, offset=offset, labels=labels)

    def _visit_blocks(self, purpose: str, visit: Callable[[Inputs], object]) -> None:
        """Make a further pass, in which `visit` gets the centred rows a block at a time."""
        self._visit(purpose, lambda chunk, _: [visit(self.moved(block)) for block in chunk.blocks()])

    def _visit(self, purpose: str, visit: Callable[[Inputs, int], object]) -> None:
        """Make a further pass. `visit` gets each chunk and the number, over all ranks, of its first row."""

        def own_pass() -> None:
            count = 0
            for chunk in self._chunks(purpose, self._own_count):
                visit(chunk, self._offset + count)
                count += len(chunk)
            if count != self._own_count:
                raise ValueError(
                    f"chunks must give the same rows on every pass, got {self._own_count} and then {count}"
                )

        self._ranks.gather(own_pass)

    def _chunks(self, purpose: str, count: int | None) -> Iterator[Inputs]:
        """Yield this rank's chunks for one pass, under a progress bar of `count` rows that is labelled `purpose`."""
        self._passes += 1
        label, hidden = f"pass {self._passes}, {purpose}", None if self._progress else True
        with tqdm(desc=label, total=count, unit="row", unit_scale=True, leave=False, disable=hidden) as bar:
            for chunk in self._read():
                yield chunk
                bar.update(len(chunk))
