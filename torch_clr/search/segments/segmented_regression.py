"""`SegmentedRegression` and its result: find the conditions of a batch of problems, and then fit their segments."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from torch_clr.equations import Equation, Generalised
from torch_clr.equations.select import shrunken_equation
from torch_clr.families import Family, family_of
from torch_clr.rows.inputs import Inputs
from torch_clr.rows.patterns import PatternSums, Rows
from torch_clr.rows.refitting import on_all_rows
from torch_clr.rows.source import Chunks, Layout, Ranks, Source, own_cost, read_chunks, source_equation
from torch_clr.rules.columns import Columns
from torch_clr.rules.condition import Condition, as_condition
from torch_clr.rules.prediction import Cost, batch_predictions
from torch_clr.rules.rule_model import RuleModel
from torch_clr.search.problems import require_columns
from torch_clr.search.segments.condition_search import MAX_SEARCH_PREDICTORS, segment_conditions
from torch_clr.search.segments.listing import memberships
from torch_clr.stored.pickles import public
from torch_clr.support.checks import batch_of_rows, batch_shape, require_count, require_seed
from torch_clr.support.status import Status, status_of, warn_of_flags
from torch_clr.support.tensors import along, map_tensors, places_in_batch, take
from torch_clr.support.threads import threads_for
from torch_clr.support.transforming import no_derivatives, uncompiled

# The coefficients, limits, coverages and losses of `Segmentation`, and whether the fits saw only the sample.
Figures = tuple[Tensor, Tensor | None, Tensor, Tensor, bool]
MAX_PREDICTORS, MAX_SEGMENTS = 2000, 64
_ADVICE = {
    Status.OVERFLOW: "the loss or a weight is not finite in the dtype of y and z: pass a wider one, or rescale them",
    Status.FITTED_ON_SAMPLE: "this equation can't be fitted from sums, so the weights come from the rows that were "
    "searched. The loss and the coverages are those of all rows. To fit on more, raise max_search_rows",
    Status.SCREENED: f"there are more than {MAX_SEARCH_PREDICTORS} predictors, so the search for conditions kept to "
    "the most promising ones. The equations still draw on all of them",
}


@public("torch_clr")
@dataclass(frozen=True, eq=False)
class Segmentation:
    """All rows, divided among S segments that each have an equation. `result[i]` takes problems from a batch.

    In a batch S is the largest number of segments. A problem with fewer repeats its last equation, with no coverage.

    Attributes
    ----------
    weights : (..., S, d)
        Each segment's coefficients, on the scale of the family's link. They are differentiable in `y`, `z` and the
        sample weights.
    limits : (..., S, d, 2) or None
        The range within which each equation reads `y`, or None if the equations extrapolate.
    coverage : (..., S)
        Each segment's share of the rows' weight.
    loss : (...)
        The mean cost of all rows: their squared error or deviance, unless the `equation` has other costs.
    status : (...) int64
        The `Status` flags.
    family : Family
    columns : Columns
    needs_exposure : bool
        Whether the equations were fitted with an exposure. The `RuleModel` then needs one too.
    cost : callable or None
        The equation's `costs`, if those are not squared errors or deviances.
    """

    weights: Tensor
    limits: Tensor | None
    coverage: Tensor
    loss: Tensor
    status: Tensor
    family: Family
    columns: Columns
    _lists: tuple[tuple[Condition, ...], ...] = field(repr=False)
    needs_exposure: bool = field(default=False, repr=False)
    cost: Cost | None = field(default=None, repr=False)

    @property
    def conditions(self) -> tuple[Condition, ...]:
        """The S - 1 conditions. A row takes the first that holds, or else the last segment.

        On a batch this raises a `ValueError`, so index that first.
        """
        if self.status.ndim:
            raise ValueError(
                f"conditions belong to one problem, but this is a batch of shape {tuple(self.status.shape)}: "
                "use result[i], or the tensors result.weights and result.loss"
            )
        return self._lists[0]

    def predict(self, x: Tensor, y: Tensor, exposure: Tensor | None = None) -> Tensor:
        """Predict new rows with each problem's segments. Leading dimensions broadcast against the result's batch.

        Parameters
        ----------
        x : (..., N, C)
        y : (..., N, d)
        exposure : (..., N), optional

        Returns
        -------
        (..., N) Tensor
            In the target's own units. It is differentiable in `y`, and in all that `weights` are.

        Raises
        ------
        ValueError
            If a shape is wrong, or an exposure is missing, not positive or not wanted.
        """
        batch = batch_shape(result=self.status.shape, rows=batch_of_rows({"x": x, "y": y}, {"exposure": exposure}))
        self.columns.check(x)
        problem = torch.arange(self.status.numel(), device=x.device).view(self.status.shape).expand(batch)
        lists = [self._lists[each] for each in problem.flatten().tolist()]
        rule = _members(lists, self.columns, x, batch).max(-2).indices
        return batch_predictions(self.family, self.weights, self.limits, rule, y, exposure, self.needs_exposure)

    def to_rule_model(self, predictor_names: Sequence[str] | None = None) -> RuleModel:
        """Make the model that predicts with these rules.

        Parameters
        ----------
        predictor_names : sequence of d str, optional
            The names of the columns of `y`, which a search does not know. Without them they print as y0, y1 and so on.

        Returns
        -------
        RuleModel
            It holds a detached copy of the weights.

        Raises
        ------
        ValueError
            If this is a batch, or if the number of names is wrong.
        """
        settings: dict[str, Any] = {"columns": self.columns, "needs_exposure": self.needs_exposure, "cost": self.cost}
        return RuleModel(
            self.conditions, self.weights, self.family, self.limits, predictor_names=predictor_names, **settings
        )

    def __getitem__(self, index: Any) -> "Segmentation":
        """Return one problem of a batch, or some."""
        place = places_in_batch(self.status, index, "use .conditions and .weights")
        lists = tuple(self._lists[each] for each in place.flatten().tolist())
        count = max(map(len, lists), default=0) + 1

        def each_segment(values: Tensor) -> Tensor:
            return values.flatten(0, self.status.ndim - 1)[:, :count][place]

        return replace(
            self,
            weights=each_segment(self.weights),
            limits=None if self.limits is None else each_segment(self.limits),
            coverage=each_segment(self.coverage),
            loss=self.loss.flatten()[place],
            status=self.status.flatten()[place],
            _lists=lists,
        )


@public("torch_clr")
class SegmentedRegression(nn.Module):
    """Divide all rows among a few readable conditions, each with a short equation of its own.

    Held-out rows decide how many segments there are, and one is a fine answer. By default the segments share one
    equation, each adds only the terms in which it differs, and each keeps its total: see `clr.equations.Select`.

    Parameters
    ----------
    columns : Columns
        Describes `x`, which has NaN in missing cells and codes for categories.
    max_segments : int
        It counts the last segment, which has no condition.
    family : str or Family
    equation : Equation, optional
        Fits the segments that were found, in place of the default. Then the next three settings don't apply.
    select : bool
        Whether the shared equation keeps only the predictors that earn their place.
    max_predictors : int, optional
        The most slopes in a segment's equation. The segments are then fitted apart.
    extrapolate : bool
        Whether an equation reads its predictors beyond the range that it was fitted on.
    max_search_rows : int
        With more rows, the conditions are found on a sample of this many. The equations are fitted on all.
    seed : int
        Makes each call a pure function of its inputs.
    progress : bool
        Show bars if standard error is a terminal.

    Raises
    ------
    ValueError
        If an argument is invalid, or would have no effect.

    Examples
    --------
    >>> import torch
    >>> age = torch.arange(200.0) // 2
    >>> dose = torch.arange(200.0) % 7
    >>> z = torch.where(age > 40, 2 * dose, 5 - dose)
    >>> found = SegmentedRegression(Columns(["age"]))(age[:, None], torch.stack([dose, torch.ones(200)], -1), z)
    >>> print(*found.conditions)
    age <= 40
    >>> (found.weights.round(decimals=3) + 0).tolist()
    [[-1.0, 5.0], [2.0, 0.0]]
    """

    def __init__(
        self,
        columns: Columns,
        max_segments: int = 6,
        *,
        family: str | Family = "normal",
        equation: Equation | None = None,
        select: bool = True,
        max_predictors: int | None = None,
        extrapolate: bool = False,
        max_search_rows: int = 2**15,
        seed: int = 0,
        progress: bool = True,
    ) -> None:
        super().__init__()
        require_columns(columns)
        require_count("max_segments", max_segments)
        if max_segments > MAX_SEGMENTS:
            raise ValueError(f"max_segments must be at most {MAX_SEGMENTS}, got {max_segments}")
        require_count("max_predictors", 1 if max_predictors is None else max_predictors)
        require_count("max_search_rows", max_search_rows)
        require_seed("seed", seed)
        family = family_of(family)
        if family.has_classes:
            raise ValueError(f"a segment has one equation, which can't fit the {family.name} family")
        if equation is not None:
            if not isinstance(equation, Equation):
                raise ValueError(f"equation must be an instance of clr.equations.Equation, got {equation!r:.80}")
            if isinstance(equation, Generalised) and equation.family != family:
                raise ValueError(f"equation has the family {equation.family!r}, but family is {family!r}")
            if not select or max_predictors is not None or extrapolate:
                raise ValueError("select, max_predictors and extrapolate set the default equation: drop equation")
        self.columns, self.max_segments, self.family, self.equation = columns, int(max_segments), family, equation
        self.select, self.max_predictors, self.extrapolate = bool(select), max_predictors, bool(extrapolate)
        self.max_search_rows, self.seed, self.progress = max_search_rows, int(seed), progress

    @uncompiled
    def forward(
        self,
        x: Tensor,
        y: Tensor,
        z: Tensor,
        sample_weight: Tensor | None = None,
        *,
        exposure: Tensor | None = None,
        blocks: Tensor | None = None,
        conditions: Sequence[Condition | str] | Sequence[Sequence[Condition | str]] | None = None,
    ) -> Segmentation:
        """Solve one problem, or a batch: leading dimensions broadcast.

        Parameters
        ----------
        x : (..., N, C)
        y : (..., N, d)
            No intercept is added: put in a column of ones for one.
        z : (..., N)
            In the target's own units.
        sample_weight : (..., N), optional
            A row of weight 0 leaves no trace. The unit doesn't matter to the default equation, but `Ridge` sets its
            penalty against the sum of the weights.
        exposure : (..., N), optional
            For counts and amounts, what each row's prediction is proportional to, such as its years of cover.
        blocks : (..., N) integer, optional
            Labels of related rows, such as one shop's, which are held out together.
        conditions : sequence of Condition or text, optional
            Skip the search, and fit every problem under these conditions, such as an earlier result's. The last segment
            has none. A list of such lists gives each problem its own, in the order of the flattened batch. A segment
            that gets none of the rows takes the equation of all rows.

        Returns
        -------
        Segmentation
            Its weights and loss are differentiable in `y`, `z` and the rows' weights, with the conditions and the
            choice of predictors held fixed. Each flag in its `status` gives a `FitWarning`.

        Raises
        ------
        ValueError
            If a tensor has the wrong shape, dtype or values, or `y` has more than 2,000 columns.
        """
        inputs = self._inputs(x, y, z, sample_weight, exposure, blocks=blocks)
        given = None
        if conditions is not None:
            if blocks is not None:
                raise ValueError("blocks would have no effect beside conditions=, since they guide only the search")
            is_nested = _is_list(conditions) and len(conditions) > 0 and all(map(_is_list, conditions))
            given = [self._conditions(each) for each in (conditions if is_nested else [conditions])]
        return self._run(lambda: [inputs], is_streamed=False, given=given)

    if TYPE_CHECKING:
        __call__ = forward

    @uncompiled
    def stream(self, chunks: Chunks | Callable[[], Chunks]) -> Segmentation:
        """Solve the problems of `forward` from chunks of rows, in at most five passes and in memory that doesn't grow.

        `chunks` yields `(x, y, z)`, `(x, y, z, sample_weight)` or `(x, y, z, sample_weight, exposure)`, where
        `sample_weight` may be None. It must be readable again: a `DataLoader`, a list, or a function that returns an
        iterator.

        Returns
        -------
        Segmentation

        Raises
        ------
        ValueError
            As `forward` does, and if the chunks can be read only once or differ between passes.
        """
        return self._run(lambda: read_chunks(chunks, self._inputs), is_streamed=True)

    def extra_repr(self) -> str:
        return f"max_segments={self.max_segments}, family={self.family!r}, seed={self.seed}"

    def _inputs(
        self, x: Tensor, y: Tensor, z: Tensor, weight: Tensor | None = None, exposure: Tensor | None = None, **more: Any
    ) -> Inputs:
        """Return one chunk of rows with its shapes checked."""
        return Inputs.of(x, y, z, weight, columns=self.columns, family=self.family, exposure=exposure, **more)

    def _conditions(self, given: Any) -> tuple[Condition, ...]:
        """Return one problem's conditions, which the user gave as a list, bound to the columns."""
        if not _is_list(given) or len(given) >= MAX_SEGMENTS:
            raise ValueError(f"conditions must be a list of under {MAX_SEGMENTS} conditions, got {given!r:.80}")
        return tuple(as_condition(each, self.columns) for each in given)

    def _run(
        self, read: Callable[[], Iterable[Inputs]], is_streamed: bool, given: list[tuple[Condition, ...]] | None = None
    ) -> Segmentation:
        """Find conditions on a sample of the chunks that `read` yields, and fit all rows.

        If conditions are `given`, for each problem or once for all, there is no search.
        """
        equation = self.equation
        if equation is None:
            equation = shrunken_equation(self.family, self.select, self.max_predictors, extrapolate=self.extrapolate)
        equation = source_equation(equation, self.family)
        takes_offsets, shows_passes = equation.takes_offsets, self.progress and is_streamed
        source = Source(read, _admit, Ranks(None), PatternSums(wanted=False), shows_passes, takes_offsets, self.family)
        sample, searched = source.rows(self.max_search_rows, self.seed)
        dim, count = source.layout.dim, math.prod(source.layout.batch)

        with threads_for(count * searched * (len(self.columns) + dim)):
            if given is not None:
                lists = given * count if len(given) == 1 else given
                if len(lists) != count:
                    raise ValueError(f"conditions has {len(given)} lists, but the batch has {count} problems")
            else:
                with no_derivatives():
                    rows = map_tensors(Tensor.detach, sample)
                    rows = rows if self.equation is None else replace(rows, equation=equation)
                    lists = segment_conditions(
                        self.columns, rows, self.family, self.max_segments, self.seed, self.progress
                    )
            fits = _fitted_segments(source, sample, lists, self.columns, equation.shared())

        weights, limits, coverage, loss = map_tensors(lambda values: values.to(source.layout.dtype), fits[:4])
        flags: dict[Status, Tensor | bool] = {
            Status.OVERFLOW: ~(loss.isfinite() & weights.isfinite().all(-1).all(-1)),
            Status.FITTED_ON_SAMPLE: fits[4],
            Status.SCREENED: dim > MAX_SEARCH_PREDICTORS + 1 and self.max_segments > 1 and given is None,
        }
        status = status_of(flags, loss)
        warn_of_flags(status, _ADVICE)
        described = self.family, self.columns, tuple(lists), source.layout.has_exposure
        return Segmentation(weights, limits, coverage, loss, status, *described, own_cost(equation, self.family))


def _is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str)


def _admit(layout: Layout) -> None:
    """Raise a ValueError if `y` has too many columns."""
    if layout.dim > MAX_PREDICTORS:
        raise ValueError(f"y has {layout.dim:,} columns, and the limit is {MAX_PREDICTORS:,}: drop some")


def _members(lists: list[tuple[Condition, ...]], columns: Columns, x: Tensor, batch: tuple[int, ...]) -> Tensor:
    """Return the (..., S, N) mask of the rows of `x` in each segment, from each problem's conditions in `lists`."""
    x = x[None] if x.ndim == 2 else x.expand(*batch, -1, -1).flatten(0, -3)
    members = memberships([[each.terms for each in some] for some in lists], columns, x)
    return members.view(*batch, *members.shape[1:])


def _fitted_segments(
    source: Source, sample: Rows, lists: list[tuple[Condition, ...]], columns: Columns, equation: Equation
) -> Figures:
    """Fit the `equation` on the segments that each problem's conditions in `lists` make, using all rows of `source`.

    Return the (..., S, d) coefficients and the limits or None, both in the user's units; the (..., S) coverages; the
    (...) mean cost; and whether the coefficients could be fitted only on the `sample`. A segment with no row in the
    sample gets the equation of the whole sample.
    """
    sample = replace(sample, equation=equation, intercept=source.origin.intercept)
    steps = torch.arange(max(map(len, lists)) + 1, device=sample.mass.device)
    counts = steps.new_tensor([len(each) for each in lists]).view(*source.layout.batch, 1)
    is_real, own = steps <= counts, steps.minimum(counts)

    def covers(rows: Rows) -> Tensor:
        covered = _members(lists, columns, rows.x, source.layout.batch)
        # A problem with fewer segments repeats its last, but segments that share an equation must not share rows.
        return covered if equation.shares_segments else take(covered, own)

    if sample.mass.shape[-1] < source.count:
        coefficients, losses, limits, coverage, on_sample = on_all_rows(source, sample, covers)
    else:
        coefficients, losses, limits = sample.fit_with_limits(covered := covers(sample))
        coverage, on_sample = sample.share(covered), False
    if (is_empty := is_real & (sample.share(covers(sample)) == 0)).any():
        overall = sample.fit_with_limits(torch.ones_like(sample.mass[..., None, :], dtype=torch.bool))[::2]
        coefficients, limits = map_tensors(
            lambda each, other: other.where(along(is_empty, each), each), (coefficients, limits), overall
        )
    coefficients, limits = take((source.restored(coefficients), source.restored_limits(limits)), own)
    return coefficients, limits, coverage * is_real, (coverage * is_real * losses).sum(-1), on_sample
