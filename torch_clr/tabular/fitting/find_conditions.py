"""Find the conditions for many subsets of one table's rows: by one batch of searches, or from the user's text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from torch_clr.conditional_regression import ConditionalLinearRegression
from torch_clr.equations import Equation, Generalised, default_equation
from torch_clr.rows.inputs import Inputs
from torch_clr.rows.patterns import single_rows
from torch_clr.rows.source import source_equation
from torch_clr.rules.columns import Columns
from torch_clr.rules.literals import Split, covered_rows
from torch_clr.rules.parsing import parse_condition
from torch_clr.rules.thresholds import short_thresholds
from torch_clr.search.one_rule.column_search import ColumnSearch
from torch_clr.search.segments.condition_search import MAX_SEARCH_PREDICTORS, segment_conditions
from torch_clr.support.notices import ArgumentError, reported_by_caller
from torch_clr.support.status import Status
from torch_clr.support.transforming import no_derivatives
from torch_clr.tabular.coding.coded import ALWAYS, CodedCondition, CodedRows, as_tensor, input_tensors
from torch_clr.tabular.fitting.fit_equations import EquationFitter
from torch_clr.tabular.fitting.training_table import TrainingTable
from torch_clr.tabular.validation.folding import Fold

MIN_ROWS = 20
ROUNDING = 1e-9  # a share of the weight may fall this far short of mu through rounding alone
_MAX_CANDIDATES = 10
_MAX_SEARCH_ROWS, _MANY_COLUMNS = 2**15, 64  # with more columns, the search for segments sees half as many rows
_BATCH_CELLS = 2**23  # about the most predictors' values in one batch of searches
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


@dataclass(frozen=True, eq=False)
class FoundConditions:
    """A search's result: the rules' `conditions` in order, the `candidates` for the first, and any `notices`."""

    conditions: list[CodedCondition]
    candidates: list[CodedCondition]
    notices: list[str]


@dataclass(frozen=True, eq=False)
class Job:
    """One search: for the coverage `mu`, on the training rows of a `fold`.

    For a bootstrap resample, `counts` (n,) is the number of times that each row was drawn.
    """

    fold: Fold
    mu: float
    counts: np.ndarray | None = None


class ConditionFinder:
    """Finds conditions on parts of a table's sample, and states them on the table's own columns.

    The searches see the table's canonical rows, as a batch of B problems: each has (N,) weights, of which 0 leaves a
    row out, a `mu`, and perhaps predictors of its own. `blocks` (N,) labels the canonical rows that are related.
    If the user has `given` a condition, that is the result of every search.
    """

    def __init__(self, table: TrainingTable, progress: bool, given: FoundConditions | None) -> None:
        self.table, self.sample, self.parameters, self.given = table, table.sample, table.parameters, given
        self.fitter, self.categorical, self._progress = EquationFitter(table), table.canonical.categorical, progress
        self._in_sample = np.unique(self.sample.searched, return_index=True)[1]
        self.blocks = None if self.sample.blocks is None else self.sample.blocks[self._in_sample]

    def find(self, jobs: Sequence[Job]) -> dict[Job, FoundConditions]:
        """Return the conditions for each job, over the table's own columns."""
        if self.given is not None or not jobs:
            return {} if self.given is None else dict.fromkeys(jobs, self.given)
        canonical, searched, weight = self.table.canonical, self.sample.searched, self.sample.rows.weight
        drawn = [np.bincount(searched, weight * (job.fold.train if job.counts is None else job.counts)) for job in jobs]
        weights = canonical.rows.weight * (np.array(drawn) / np.bincount(searched, weight))
        if self.parameters.max_segments:
            # The rows are in random order, so the first of them are a sample.
            weights *= (weights > 0).cumsum(1) <= _MAX_SEARCH_ROWS // (1 + (len(self.categorical) > _MANY_COLUMNS))
            weights = weights[:, : np.flatnonzero(weights.any(0))[-1] + 1]
        seen, lists = self._in_sample[: weights.shape[1]], []
        rows = replace(canonical.rows[np.arange(len(seen))], cells=canonical.cells(self.sample.rows.cells, seen))
        step, mus = _BATCH_CELLS // (self.sample.rows.predictors.size + 1) + 1, np.array([job.mu for job in jobs])
        for some in (slice(start, start + step) for start in range(0, len(jobs), step)):
            batch = replace(rows, predictors=self._search_predictors(jobs[some], seen)), weights[some]
            lists += self._partitions(*batch) if self.parameters.max_segments else self._rule_lists(*batch, mus[some])
        return {job: self._restored(found, job) for job, found in zip(jobs, lists, strict=True)}

    def first_rules(self, rows: CodedRows, weights: np.ndarray, mus: np.ndarray) -> list[FoundConditions]:
        """Return each problem's best condition, with the other candidates, from one batch of searches for one rule.

        `rows` are the canonical rows, `weights` (B, N) each problem's sample weights, and `mus` (B,) its least
        coverage.
        """
        given, columns = self.parameters, Columns(len(self.categorical), self.categorical)
        settings: dict[str, Any] = {"max_terms": given.max_terms, "objective": given.objective}
        search = ColumnSearch(
            columns, given.k, given.solver, max_candidates=_MAX_CANDIDATES, progress=self._progress, **settings
        )
        search._fits_candidates = False
        module = ConditionalLinearRegression(
            1.0, seed=given.random_state, search=search, family=given.family, equation=self._equation(rows)
        )
        result = called(module, rows, weights, mu=mus, blocks=self.blocks)
        sampled = (
            f"The search saw a sample of {result.searched_rows:,} rows. The coverage and the equation come from all."
        )
        lists = [[each.condition.terms for each in result[place].candidates] for place in range(len(weights))]
        return [
            FoundConditions(each[:1], each, _notices(status) + [sampled] * (result.searched_rows < len(rows)))
            for each, status in zip(lists, result.status.tolist(), strict=True)
        ]

    def _rule_lists(self, rows: CodedRows, weights: np.ndarray, mus: np.ndarray) -> list[FoundConditions]:
        """Return each problem's list of up to `n_segments` conditions, given its (B, N) `weights` and (B,) `mus`.

        Each condition is sought on the rows that the earlier ones leave, and covers `mu` of the whole table.
        """
        lists = [FoundConditions([], [], []) for _ in weights]
        wanted, left, going = mus * weights.sum(1), weights.copy(), list(range(len(lists)))
        for number in range(self.parameters.n_segments):
            if not (going := [at for at in going if not self._ends(lists[at], rows, left[at], wanted[at])]):
                break
            shares = np.minimum(wanted[going] / left[going].sum(1), 1.0)
            problems = replace(rows, predictors=rows.predictors[going]) if rows.predictors.ndim == 3 else rows
            for place, found in zip(going, self.first_rules(problems, left[going], shares), strict=True):
                lists[place].conditions.extend(found.conditions)
                lists[place].candidates.extend([] if number else found.candidates)
                lists[place].notices.extend(found.notices)
                left[place, covered_rows(found.conditions[0], rows.cells)] = 0
        return lists

    def _ends(self, found: FoundConditions, rows: CodedRows, left: np.ndarray, wanted: float) -> bool:
        """Return whether the search for further rules must stop, for lack of rows or of columns.

        `left` (N,) holds the weights of the rows not yet covered, and a rule must cover a total weight of `wanted`. If
        the search stops, `found` is changed in place: it gets a notice and, if it has no condition, one that always
        holds.
        """
        count = int((left > 0).sum())
        least = max(MIN_ROWS, self._equation(rows).unknowns(rows.predictors.shape[-1] + 1) + 2)
        if count >= least and rows.cells.shape[1] and left.sum() >= wanted * (1 - ROUNDING):
            return False
        if found.conditions:
            found.notices.append(
                f"Found {len(found.conditions)} of the {self.parameters.n_segments} segments: too few rows are left "
                "for another that covers mu of the table. A smaller mu leaves more."
            )
        else:
            too_few = f"A search needs {least} distinct rows and the table has {count}"
            reason = too_few if count < least else "No column can enter the condition"
            found.conditions[:] = found.candidates[:] = [ALWAYS]
            found.notices.append(f"{reason}, so the condition is always true.")
        return True

    @no_derivatives()
    def _partitions(self, rows: CodedRows, weights: np.ndarray) -> list[FoundConditions]:
        """Return each problem's ordered conditions for segments, given (B, N) `weights`. The last always holds."""
        given, family, most = self.parameters, self.parameters.family, self.parameters.max_segments or 1
        (x, y), z = input_tensors(rows.cells, rows.predictors), as_tensor(rows.target)
        added, labels = as_tensor(rows.offset), None if self.blocks is None else as_tensor(self.blocks[: len(rows)])
        z, offset = (family.link(z) - added, None) if family.is_quadratic else (z, added)
        inputs = Inputs(x, y, z, as_tensor(weights), True, offset, labels)
        equation = None if given.fitter is None or family.has_classes else source_equation(given.fitter, family)
        problems, dim = replace(single_rows(inputs), equation=equation), y.shape[-1]
        del y, inputs  # a large table has no room for a second copy
        columns = Columns(len(self.categorical) or 1, self.categorical)
        lists = segment_conditions(columns, problems, family, most, given.random_state, self._progress)
        notices = _notices(Status.SCREENED) * (dim > MAX_SEARCH_PREDICTORS + 1 and most > 1)
        coded = [[*(each.terms for each in found), ALWAYS] for found in lists]
        return [FoundConditions(conditions, conditions[:1], notices) for conditions in coded]

    def _equation(self, rows: CodedRows) -> Equation:
        """Return the equation by which the search for one rule costs rows. The final ones are fitted afterwards."""
        if (given := self.parameters).fitter is not None:
            return given.fitter
        # The predictors that are not derived come first, and the intercept last.
        plain = [*range(int((~self.table.is_derived).sum())), rows.predictors.shape[-1]]
        default = default_equation(given.family, given.select, given.max_predictors, extrapolate=True, plain=plain)
        return Generalised(default, given.family).rough()

    def _restored(self, found: FoundConditions, job: Job) -> FoundConditions:
        """Return a job's result on the table's own columns, with short dates. Idle segments of classes are dropped."""

        def restored(condition: CodedCondition) -> CodedCondition:
            return tuple(tuple(map(self._with_short_date, term)) for term in self.table.canonical.restore(condition))

        conditions, candidates = [*map(restored, found.conditions)], [*map(restored, found.candidates)]
        if self.parameters.family.has_classes and not self.fitter.parts_classes(conditions, job.fold.train):
            conditions = candidates = [ALWAYS]
        return FoundConditions(conditions, candidates, found.notices)

    def _with_short_date(self, split: Split) -> Split:
        """Move a threshold on a date, within its gap between two training cells, to a whole day, hour or minute."""
        if split.operator not in ("<=", ">") or self.table.schema.columns[split.column].kind != "date":
            return split
        cells = self.sample.rows.cells[:, split.column]
        below = cells.max(where=cells <= split.value, initial=-np.inf)
        above = cells.min(where=cells > split.value, initial=np.inf)
        if not np.isfinite(above - below):
            return split
        return replace(split, value=short_thresholds(as_tensor(below), as_tensor(above), as_tensor(np.array(True))))

    def _search_predictors(self, jobs: Sequence[Job], seen: np.ndarray) -> np.ndarray:
        """Return the jobs' predictors on the sample's rows `seen`: (B, N, d), or (N, d) if the jobs share them.

        `EquationFitter.search_terms` tells which a job gets. A predictor that only other jobs get is 0 in its problem.
        """
        order, design = self.table.canonical.predictors, self.sample.rows.predictors
        if not (self.parameters.select or self.table.blocks):
            return design[np.ix_(seen, order)]
        is_shared = all(job.fold is jobs[0].fold for job in jobs)
        terms = (self.fitter.search_terms(job.fold.train) for job in (jobs[:1] if is_shared else jobs))
        is_wanted, effects = map(np.array, zip(*terms, strict=True))
        order = order[is_wanted[:, order].any(0)]
        predictors = design[np.ix_(seen, order)] * is_wanted[:, None, order]
        predictors = np.concatenate([predictors, effects[:, seen]], -1) if effects.any() else predictors
        return predictors[0] if is_shared else predictors


def own_condition(table: TrainingTable, train: np.ndarray) -> FoundConditions | None:
    """Return the user's own condition as a search's result, or None if there is none.

    The condition must hold on some of the sample's rows `train`, and may not name the target or a column that was set
    aside.
    """
    schema, text, fitter = table.schema, table.parameters.condition, table.parameters.fitter
    if text is None:
        return None
    usable = {column.name for column in schema.columns}
    reason = "was set aside, or is not among those that the condition may use"
    barred = {name: f"the column {name!r} {reason}" for name in schema.names if name not in usable}
    if table.target not in schema.names:
        barred[table.target] = f"{table.target!r} is the target, which is not known for the rows to predict"
    terms, notices = parse_condition(text, schema.all_columns, barred).coded(schema.all_columns), []
    if not (count := int((train & covered_rows(terms, table.sample.rows.cells)).sum())):
        raise ArgumentError("{condition} holds on no training row: {text}", text=text)
    if fitter is not None and count < 2 * (unknowns := fitter.unknowns(len(schema.predictors) + 1)):
        notices = [f"The condition holds on only {count} distinct rows, for an equation with {unknowns} unknowns."]
    return FoundConditions([terms], [terms], notices)


@no_derivatives()
def called(module: Callable[..., Any], rows: CodedRows, weights: np.ndarray, **options: np.ndarray | None) -> Any:
    """Call a module on the rows, without gradients or its own warnings, and return its result.

    `weights` replace the rows' sample weights. The `options` that are not None are passed on as tensors.
    """
    options["exposure"] = rows.exposure
    given = {name: as_tensor(values) for name, values in options.items() if values is not None}
    with reported_by_caller():
        return module(*rows.tensors()[:3], as_tensor(weights), **given)


def _notices(status: int) -> list[str]:
    """Return the text of the notice for each `Status` flag that is set in `status`."""
    return [text for flag, text in NOTICES.items() if status & flag]
