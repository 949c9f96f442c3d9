"""A training table as numbers, with the predictors that an estimator's arguments offer to its equations."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from torch_clr.rules.parsing import mentioned_columns
from torch_clr.tabular.coding.chunks import Chunk
from torch_clr.tabular.coding.coded import CodedRows, as_tensor
from torch_clr.tabular.coding.evidence import Evidence
from torch_clr.tabular.coding.fences import fenced
from torch_clr.tabular.coding.predictors import MOST_LEVELS, candidate_predictors, plain_predictors
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.coding.usable import UsableTable, column_notices
from torch_clr.tabular.model.parameters import Parameters

_ROWS_FOR_EACH_VALUE = 3  # whole numbers are also offered as levels if they repeat this often on average


@dataclass(frozen=True, eq=False)
class TrainingTable:
    """The coded `rows`, whose predictors are the candidates of the `schema`.

    Attributes
    ----------
    conditional : (C,) bool
        The columns that may enter a condition.
    blocks : tuple of str
        The names of the columns that are offered as blocks of levels.
    endless : set of str
        The names of the columns whose trends go on without end.
    row_numbers : (N,)
        What a notice calls each row: its label if the labels are integers, and otherwise its position.
    """

    schema: Schema
    rows: CodedRows
    evidence: Evidence
    conditional: np.ndarray
    blocks: tuple[str, ...]
    endless: set[str]
    row_numbers: np.ndarray
    notices: tuple[str, ...]

    @classmethod
    def of(
        cls, chunk: Chunk, named: bool, parameters: Parameters, not_in_conditions: Collection[str]
    ) -> "TrainingTable":
        mentioned = mentioned_columns(parameters.condition or "", list(chunk.frame.columns))
        usable = UsableTable.of(chunk, parameters.condition_on, parameters.regress_on, mentioned)
        usable = replace(usable, endless=usable.endless | set(not_in_conditions))
        usable = _with_fences(usable, chunk, parameters) if parameters.select else usable
        (columns, cells), counts = usable.part(usable.regressors), usable.evidence.counts
        takes_blocks = parameters.fitter is None and parameters.max_predictors is None
        if parameters.select:
            predictors = candidate_predictors(columns, cells, counts)
            blocks = [
                each.name
                for each, own in zip(columns, cells.T, strict=True)
                if _repeats(each.within_fences(own), counts, each.kind)
            ]
        else:
            blocks = [each.name for each in columns if len(each.levels) > MOST_LEVELS]
            spelled_out = set(usable.regressors if parameters.regress_on else ()) - set(blocks * takes_blocks)
            predictors = plain_predictors(columns, cells, counts, spelled_out)
        schema, index = Schema(usable.names, named, usable.columns, predictors), chunk.frame.index
        return cls(
            schema=schema,
            rows=schema.coded_rows(usable.cells, chunk),
            evidence=usable.evidence,
            conditional=np.array(
                [each.name in usable.conditional - {*not_in_conditions} for each in usable.columns], bool
            ),
            blocks=tuple(blocks * takes_blocks),
            endless=usable.endless,
            row_numbers=np.asarray(index if pd.api.types.is_integer_dtype(index) else range(len(index))),
            notices=usable.notices,
        )


def _with_fences(usable: UsableTable, chunk: Chunk, parameters: Parameters) -> UsableTable:
    """Return the table with fences on the numbers of its equations, and a notice of the cells outside those fences."""
    regressors = set(usable.regressors)
    columns, cells = usable.part(
        each.name for each in usable.columns if each.name in regressors and not each.categorical
    )
    family, rates = parameters.family, chunk.target if chunk.exposure is None else chunk.target / chunk.exposure
    response = family.link(as_tensor(rates)).numpy() if family.is_quadratic else rates
    endless = regressors if parameters.extrapolate else usable.endless
    columns, endless = fenced(columns, cells, response, usable.evidence.counts, endless)
    reason = "the target does not follow those far cells, so they count as missing in the equations"
    far = {each.name: reason for each in columns if each.has_outliers}
    by_name = {column.name: column for column in columns}
    return replace(
        usable,
        columns=tuple(by_name.get(each.name, each) for each in usable.columns),
        endless=endless,
        notices=(*usable.notices, *column_notices("Found outliers in", far)),
    )


def _repeats(cells: np.ndarray, counts: np.ndarray, kind: str) -> bool:
    """Return whether a column has more than two levels: it is a category, or holds whole numbers that repeat."""
    values = np.unique(cells[~np.isnan(cells)])
    is_whole = kind == "number" and (values == values.round()).all()
    return len(values) > 2 and (kind == "category" or (is_whole and _ROWS_FOR_EACH_VALUE * len(values) <= counts.sum()))
