"""Code a training table as numbers, choose the predictors to offer to its equations, and merge its repeated rows."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pandas as pd

from torch_clr.rules.columns import Value
from torch_clr.rules.parsing import mentioned_columns
from torch_clr.support.notices import listing
from torch_clr.tabular.coding.canonical import Canonical
from torch_clr.tabular.coding.chunks import Chunk
from torch_clr.tabular.coding.coded import CodedRows, as_tensor
from torch_clr.tabular.coding.kinds import refuse_huge
from torch_clr.tabular.coding.predictors import (
    MOST_LEVELS,
    Predictor,
    candidate_predictors,
    plain_predictors,
    promising,
)
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.coding.usable import UsableTable, column_notices, fenced
from torch_clr.tabular.fitting.constraints import Constraints
from torch_clr.tabular.model.parameters import Parameters
from torch_clr.tabular.validation.folding import Sample

# A fit of so many values stays within 8 GB. A row has one for each column and each predictor, and its weights,
# residuals and predictions count as so many more.
_MOST_VALUES, _VALUES_OF_A_ROW = 10**8, 20
_ROWS_OF_A_CLASS = 5
_NAMED_ROWS = 10  # the most outliers that a notice lists
_ROWS_FOR_EACH_VALUE = 3  # whole numbers are also offered as levels if they repeat this often on average

Classes = tuple[Value, ...] | None


class TrainingTable:
    """A training table as numbers: its own rows, and its independent rows as the folds and the searches see them.

    Attributes
    ----------
    schema, rows : Schema, CodedRows
        The table's own rows, in any order and without predictors. The schema has the candidates that the equations may
        choose from.
    sample : Sample
        The distinct rows, on the table's own columns. Folds and equations use them.
    canonical : Canonical
        The same rows with their columns in an order that their content decides. The searches use them.
    is_derived : (d,) bool
        Marks the predictors that are a level or a transform of a column.
    blocks : list of str
        The names of the columns whose levels are offered as random effects.
    endless : set of str
        The names of the columns whose effects are extrapolated without limit.
    constraints : Constraints
    target, classes : str, tuple or None
        The target's name, and a classifier's labels. The target holds their places.
    """

    def __init__(
        self, chunk: Chunk, named: bool, target: str, parameters: Parameters, barred: Collection[str], classes: Classes
    ) -> None:
        """Code the rows of a `chunk`, whose columns were `named` or not. The `barred` columns enter no condition."""
        if chunk.frame.shape[1] == 0:
            raise ValueError("the table has no columns besides the target")
        if len(chunk) == 0:
            raise ValueError("the table has no rows whose weight is above zero")
        refuse_huge(pd.Series(chunk.target, chunk.frame.index, name=target), chunk.target)
        _require_room(*chunk.frame.shape)
        mentioned = mentioned_columns(parameters.condition or "", list(chunk.frame.columns))
        constraints = Constraints.of(parameters, list(chunk.frame.columns), mentioned)
        chosen = [*mentioned, *constraints.names]
        usable = UsableTable.of(chunk, parameters.condition_on, parameters.regress_on, chosen)
        usable = replace(usable, endless=usable.endless | set(barred))
        usable = _with_fences(usable, chunk, parameters) if parameters.select else usable
        self.constraints, usable = constraints.on_table(usable, chunk.frame)
        offered = _offered(usable, chunk, parameters, constraints.names)
        predictors, self.blocks = constraints.offered(*offered, usable.columns)
        self.chunk, self.target, self.classes, self.parameters = chunk, target, classes, parameters
        self.schema = Schema(usable.names, named, usable.columns, predictors)
        self.endless, self.notices = usable.endless, list(usable.notices)
        if classes and parameters.family.has_classes:
            sizes = np.bincount(chunk.target.astype(int), usable.evidence.pieces, len(classes))
            if rare := [str(classes[place]) for place in np.flatnonzero(sizes < _ROWS_OF_A_CLASS)]:
                advice = "If a label is mistyped, correct it."
                self.notices.append(f"A class has fewer than {_ROWS_OF_A_CLASS} rows: {listing(rare)}. {advice}")
        _require_room(len(chunk), len(usable.columns) + len(predictors))
        rows = self.schema.coded_rows(usable.cells, chunk)
        for predictor, values in zip(predictors, rows.predictors.T, strict=True):
            refuse_huge(chunk.frame[predictor.column], values)
        self.rows = replace(rows, predictors=np.empty((len(rows), 0)))
        self.is_derived = np.array([(each.transform or each.level) is not None for each in predictors], bool)

        # A row of frequencies is spelled out, so that the folds and the searches see the rows that it stands for.
        pieces, copies, relations = usable.evidence.pieces, usable.evidence.original, chunk.relations
        self._source, seed = np.repeat(np.arange(len(rows)), pieces), parameters.random_state
        if len(self._source) > len(rows):
            rows = replace(rows, weight=rows.weight / pieces)[self._source]
            relations, copies = relations[self._source], np.arange(len(rows))
        categorical = np.array([column.categorical for column in usable.columns], bool)
        conditional = np.isin([each.name for each in usable.columns], [*usable.conditional - {*barred}])
        self.canonical = Canonical(rows, copies, categorical, conditional, seed, self.is_derived)
        sample = Sample.of(rows, self.canonical.row_of, relations, seed, parameters.family)
        self._spelled_out, self._sampled_as = replace(rows, predictors=np.empty((len(rows), 0))), sample.row_of
        self.sample = replace(sample, row_of=sample.row_of[pieces.cumsum() - pieces])
        self._merged_into = sample.row_of
        if len(self.rows) == len(rows) == len(sample.rows):
            # The sample is the table in another order, so one copy of the cells serves both.
            self.rows = self._spelled_out = replace(sample.rows, predictors=self.rows.predictors)
            self._merged_into = np.arange(len(rows))

    def table_rows(self, train: np.ndarray) -> CodedRows:
        """Return the table's own rows, without predictors, that went into the sample's rows in the mask `train`."""
        return self.rows if train.all() else self._spelled_out[train[self._merged_into]]

    def outlier_notices(self, outliers: np.ndarray) -> list[str]:
        """Return a list of one notice that names the table's rows behind the sample's `outliers` (a mask), or [].

        A row is named by its label if the labels are integers, and otherwise by its position.
        """
        rows, index = np.unique(self._source[outliers[self._sampled_as]]), self.chunk.frame.index
        if not len(rows := index[rows] if pd.api.types.is_integer_dtype(index) else rows):
            return []
        more = len(rows) - _NAMED_ROWS
        named = ", ".join(map(str, rows[:_NAMED_ROWS])) + f" and {more:,} more" * (more > 0)
        what, noun = "a target" if self.parameters.select else "a target or a predictor", "row" + "s" * (len(rows) > 1)
        return [f"Left out of the equations, for {what} far from all others: {noun} {named}."]


def _require_room(rows: int, width: int) -> None:
    """Raise a ValueError if so many rows of so many columns and predictors are too large to fit at once."""
    if rows > (most := _MOST_VALUES // (width + _VALUES_OF_A_ROW)):
        # The advice leaves room for predictors that `width` may not include yet.
        raise ValueError(
            f"{rows:,} rows are past the limit of {most:,} for one fit of {width:,} columns and predictors: drop "
            f"columns, or give fit_chunks a sample_rows (--sample-rows) of {most // 4:,}"
        )


def _responses(chunk: Chunk, parameters: Parameters) -> np.ndarray:
    """Return the target, per unit of exposure, as (N, K) numbers that a line could fit.

    K is 1, unless there are several classes. Those each give an indicator, the commonest first.
    """
    family, rates = parameters.family, chunk.target if chunk.exposure is None else chunk.target / chunk.exposure
    if family.has_classes:
        return 1.0 * (rates[:, None] == np.argsort(-np.bincount(rates.astype(int)), kind="stable"))
    return (family.link(as_tensor(rates)).numpy() if family.is_quadratic else rates)[:, None]


def _offered(
    usable: UsableTable, chunk: Chunk, parameters: Parameters, named: Collection[str]
) -> tuple[tuple[Predictor, ...], list[str]]:
    """Return the predictors on offer, and the names of the columns whose levels are offered as random effects.

    The `named` columns keep their levels and curves, however large the table is.
    """
    (columns, cells), counts = usable.part(usable.regressors), usable.evidence.counts
    takes_blocks = parameters.fitter is None and parameters.max_predictors is None
    if parameters.select:
        pairs = zip(columns, cells.T, strict=True)
        blocks = [each.name for each, own in pairs if _repeats(each.within_fences(own), counts, each.kind)]
        candidates = candidate_predictors(columns, cells, counts, dict(parameters.monotonic_cst or ()))
        return promising(candidates, columns, cells, _responses(chunk, parameters), named), blocks * takes_blocks
    blocks = [each.name for each in columns if len(each.levels) > MOST_LEVELS] * takes_blocks
    spelled_out = set(usable.regressors if parameters.regress_on else ()) - set(blocks)
    return plain_predictors(columns, cells, counts, spelled_out), blocks


def _with_fences(usable: UsableTable, chunk: Chunk, parameters: Parameters) -> UsableTable:
    """Return the table with fences on the numbers of its equations, and a notice of the cells outside those fences."""
    regressors, monotonic = set(usable.regressors), dict(parameters.monotonic_cst or ())
    numbers = usable.part(each.name for each in usable.columns if each.name in regressors and not each.categorical)
    endless = regressors if parameters.extrapolate else usable.endless
    # Labels have no scale, so far cells are judged by the commonest class alone.
    columns, endless = fenced(*numbers, _responses(chunk, parameters)[:, 0], usable.evidence.counts, endless)
    reason = "the target does not follow those far cells, so they count as missing in the equations"
    far = {each.name: reason for each in columns if each.has_outliers and each.name not in monotonic}
    by_name = {column.name: column for column in (*usable.columns, *columns)}
    notices = *usable.notices, *column_notices("Found outliers in", far)
    return replace(usable, columns=tuple(by_name.values()), endless=endless, notices=notices)


def _repeats(cells: np.ndarray, counts: np.ndarray, kind: str) -> bool:
    """Return whether a column can have random effects: it has over two values, as labels or as repeated whole numbers.

    `counts` is the number of independent rows that each of the coded `cells` stands for.
    """
    values = np.unique(cells[~np.isnan(cells)])
    is_whole = kind == "number" and (values == values.round()).all()
    return len(values) > 2 and (kind == "category" or (is_whole and _ROWS_FOR_EACH_VALUE * len(values) <= counts.sum()))
