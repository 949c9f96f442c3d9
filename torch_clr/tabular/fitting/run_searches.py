"""Run the searches on canonical rows: for an ordered list of rules, or for segments of all rows."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tqdm import tqdm

from torch_clr.conditional_regression import ConditionalLinearRegression
from torch_clr.equations import Equation
from torch_clr.rules.columns import Columns
from torch_clr.rules.literals import covered_rows
from torch_clr.search.one_rule.column_search import ColumnSearch
from torch_clr.search.segments.condition_search import MAX_SEARCH_PREDICTORS, found_conditions
from torch_clr.support.notices import reported_by_caller
from torch_clr.support.status import Status
from torch_clr.support.transforming import no_derivatives
from torch_clr.tabular.coding.coded import CodedRows, as_tensor
from torch_clr.tabular.model.coded_rule import ALWAYS, CodedCondition
from torch_clr.tabular.model.parameters import Parameters

MIN_ROWS = 20
ROUNDING = 1e-9  # a share of the weight may fall this far short of mu through rounding alone
_MAX_CANDIDATES = 10
_MAX_SEARCH_ROWS = 2**15
SCREENED = (
    "The table is wide, so the search screened its columns, and may have missed a rule that shows only in a pair "
    "of them."
)
# The module's own warnings name settings that the estimators lack.
NOTICES = {
    Status.NOT_CONVERGED: "List regression did not converge, so the search relied on its other starts.",
    Status.TRACE_BOUND_MISSED: "List regression stopped short of its bound, so its starts may have been poor.",
    Status.EMPTY_LIST: "List regression found no equation, so the search relied on its other starts.",
    Status.MU_RAISED: "The search asked for more rows than mu, since any equation would fit so few.",
    Status.SCREENED: f"{SCREENED} To search more closely, name fewer in condition_on and regress_on "
    "(--condition-on, --regress-on).",
    Status.FITTED_ON_SAMPLE: "The equation was fitted on the rows that were searched, and not on all.",
}


@dataclass(frozen=True)
class Settings:
    """The estimator's arguments, with the `equation` by which the search for one rule costs the rows."""

    parameters: Parameters
    equation: Equation
    progress: bool = False


@dataclass(frozen=True, eq=False)
class FoundConditions:
    """A search's result: the rules' `conditions` in order, the `candidates` for the first, and any `notices`."""

    conditions: list[CodedCondition]
    candidates: list[CodedCondition]
    notices: list[str]


def find_rule_lists(
    rows: CodedRows,
    categorical: np.ndarray,
    settings: Settings,
    weights: np.ndarray,
    mus: np.ndarray,
    blocks: np.ndarray | None = None,
) -> list[FoundConditions]:
    """Return an ordered list of conditions for each of (B, N) `weights` and (B,) `mus`, searched as one batch.

    Each further condition is sought on the rows that are left, and covers `mu` of the whole table. A weight of 0 leaves
    a row out. `blocks` (N,) labels related rows. The rows' predictors are (N, d), or (B, N, d).
    """
    lists = [FoundConditions([], [], []) for _ in weights]
    wanted, left = mus * weights.sum(1), np.array(weights, np.float64)
    going = list(range(len(lists)))
    for number in range(settings.parameters.n_segments):
        for place in [place for place in going if _ends(lists[place], rows, left[place], wanted[place], settings)]:
            going.remove(place)
        if not going:
            break
        shares = np.minimum(wanted[going] / left[going].sum(1), 1.0)
        found = find_candidates(_problems(rows, going), categorical, settings, left[going], shares, blocks)
        for place, (candidates, notices) in zip(going, found, strict=True):
            lists[place].conditions.append(candidates[0])
            lists[place].candidates.extend([] if number else candidates)
            lists[place].notices.extend(notice for notice in notices if notice not in lists[place].notices)
            left[place, covered_rows(candidates[0], rows.cells)] = 0
    return lists


def find_candidates(
    rows: CodedRows,
    categorical: np.ndarray,
    settings: Settings,
    weights: np.ndarray,
    mus: np.ndarray,
    blocks: np.ndarray | None,
) -> list[tuple[list[CodedCondition], list[str]]]:
    """Return each problem's candidate conditions, best first, and its notices, from one search for one rule."""
    given = settings.parameters
    search = ColumnSearch(
        Columns(len(categorical), categorical),
        given.k,
        given.solver,
        max_terms=given.max_terms,
        objective=given.objective,
        max_candidates=_MAX_CANDIDATES,
        progress=settings.progress,
    )
    module = ConditionalLinearRegression(
        1.0, seed=given.random_state, search=search, family=given.family, equation=settings.equation
    )
    result = called(module, rows, weights, mu=mus, blocks=blocks)
    sampled = f"The search saw a sample of {result.searched_rows:,} rows. The coverage and the equation come from all."
    common = [sampled] * (result.searched_rows < len(rows))
    return [
        ([each.condition.terms for each in result[place].candidates], _notices(status) + common)
        for place, status in enumerate(result.status.tolist())
    ]


@no_derivatives()
def find_partitions(
    rows: CodedRows,
    categorical: np.ndarray,
    settings: Settings,
    weights: np.ndarray,
    mus: np.ndarray,
    blocks: np.ndarray | None = None,
) -> list[FoundConditions]:
    """Return, for each of the (B, N) `weights` in turn, an ordered list of conditions that partitions the rows.

    The last condition of each list always holds. A search sees a sample of a long table, and segments need no `mus`.
    """
    given, dim, lists = settings.parameters, rows.predictors.shape[-1] + 1, []
    columns, most = Columns(len(categorical) or 1, categorical), given.max_segments or 1
    least = 0 if given.fitter is None else 2 * given.fitter.unknowns(dim)
    notices = _notices(Status.SCREENED) * (dim > MAX_SEARCH_PREDICTORS + 1 and most > 1)
    for place, weight in enumerate(
        tqdm(weights, desc="segmenting", leave=False, delay=1, disable=not settings.progress)
    ):
        # The rows are in random order, so the first of them are a sample.
        searched = np.flatnonzero(weight)[:_MAX_SEARCH_ROWS]
        own = replace(_problems(rows, place), weight=weight)[searched]
        x, y, z, mass = own.tensors()
        added, labels = as_tensor(own.offset), None if blocks is None else as_tensor(blocks[searched])
        z, offset = (given.family.link(z) - added, None) if given.family.is_quadratic else (z, added)
        found = found_conditions(columns, x, y, z, mass, offset, labels, given.family, most, least, given.random_state)
        conditions = [*(each.terms for each in found), ALWAYS]
        lists.append(FoundConditions(conditions, conditions[:1], notices))
    return lists


def _problems(rows: CodedRows, places: int | list[int]) -> CodedRows:
    """Return the rows as some problems of the batch see them, if each problem has predictors of its own."""
    return replace(rows, predictors=rows.predictors[places]) if rows.predictors.ndim == 3 else rows


@no_derivatives()
def called(module: Callable[..., Any], rows: CodedRows, weights: np.ndarray, **options: np.ndarray | None) -> Any:
    """Return a module's result on the rows with these sample weights. `options` are further arguments."""
    options["exposure"] = rows.exposure
    given = {name: as_tensor(values) for name, values in options.items() if values is not None}
    with reported_by_caller():
        return module(*rows.tensors()[:3], as_tensor(weights), **given)


def _notices(status: int) -> list[str]:
    return [text for flag, text in NOTICES.items() if status & flag]


def _ends(found: FoundConditions, rows: CodedRows, left: np.ndarray, wanted: float, settings: Settings) -> bool:
    """Return whether too few rows are `left` to search. If so, give `found` a notice, and a condition if none."""
    count, least = int((left > 0).sum()), max(MIN_ROWS, settings.equation.unknowns(rows.predictors.shape[-1] + 1) + 2)
    if count >= least and rows.cells.shape[1] and left.sum() >= wanted * (1 - ROUNDING):
        return False
    if found.conditions:
        found.notices.append(
            f"Found {len(found.conditions)} of the {settings.parameters.n_segments} segments: too few rows are left "
            "for another that covers mu of the table. A smaller mu leaves more."
        )
        return True
    too_few = f"A search needs {least} distinct rows and the table has {count}"
    found.notices.append(
        f"{too_few if count < least else 'No column can enter the condition'}, so the condition is always true."
    )
    found.conditions.append(ALWAYS)
    found.candidates.extend(found.conditions)
    return True
