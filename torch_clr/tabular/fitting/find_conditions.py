"""Find the conditions for many subsets of one table's rows: by one batch of searches, or from the user's text."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from torch_clr.equations import Generalised, default_equation
from torch_clr.rules.literals import Split, covered_rows
from torch_clr.rules.parsing import parse_condition
from torch_clr.rules.thresholds import short_thresholds
from torch_clr.support.notices import ArgumentError
from torch_clr.tabular.coding.coded import as_tensor
from torch_clr.tabular.fitting.fit_equations import EquationFitter
from torch_clr.tabular.fitting.run_searches import FoundConditions, Settings, find_partitions, find_rule_lists
from torch_clr.tabular.fitting.training_table import DistinctRows
from torch_clr.tabular.model.coded_rule import CodedCondition

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True, eq=False)
class Job:
    """A search for the coverage `mu` on the sample's rows `train` (n,), each drawn `counts` times in a resample."""

    train: np.ndarray
    mu: float
    counts: np.ndarray | None = None


class ConditionFinder:
    """Finds conditions on parts of a table's `sample`, and states them on the table's own columns."""

    def __init__(self, rows: DistinctRows, fitter: EquationFitter, target: str, progress: bool) -> None:
        self.rows, self.sample, self.fitter, self._progress = rows, rows.sample, fitter, progress
        self.schema, self.parameters = fitter.schema, fitter.parameters
        text = self.parameters.condition
        self._own_terms = None if text is None else self._parsed(text, target)

    def find(self, jobs: Mapping[Key, Job]) -> dict[Key, FoundConditions]:
        """Return the conditions for each job, over the table's own columns. The first job is the final model's."""
        if self._own_terms is not None:
            return dict.fromkeys(jobs, self._own(self._own_terms, next(iter(jobs.values())).train))
        table, sample, given = self.rows.canonical, self.sample, self.parameters
        first, totals = (
            np.unique(sample.searched, return_index=True)[1],
            np.bincount(sample.searched, sample.rows.weight),
        )
        counts = (job.train if job.counts is None else job.counts for job in jobs.values())
        shares = [np.bincount(sample.searched, sample.rows.weight * each) / totals for each in counts]
        weights, mus = table.rows.weight * np.array(shares), np.array([job.mu for job in jobs.values()])
        rows = replace(table.rows, predictors=self._search_predictors([job.train for job in jobs.values()], first))
        # The predictors that are not derived come first, and the intercept last.
        plain = [*range(int((~self.rows.is_derived).sum())), rows.predictors.shape[-1]]
        equation = given.fitter
        if equation is None:
            # The search only needs conditions, whose equations are fitted afterwards.
            default = default_equation(given.family, given.select, given.max_predictors, extrapolate=True, plain=plain)
            equation = Generalised(default, given.family).rough()
        find = find_partitions if given.max_segments else find_rule_lists
        blocks = None if sample.blocks is None else sample.blocks[first]
        lists = find(rows, table.categorical, Settings(given, equation, self._progress), weights, mus, blocks)
        return {
            key: FoundConditions(
                [*map(self._restored, found.conditions)], [*map(self._restored, found.candidates)], found.notices
            )
            for key, found in zip(jobs, lists, strict=True)
        }

    def _restored(self, condition: CodedCondition) -> CodedCondition:
        """Return a condition on the canonical table as one on the table's own columns, with short dates."""
        return tuple(tuple(map(self._with_short_date, term)) for term in self.rows.canonical.restore(condition))

    def _with_short_date(self, split: Split) -> Split:
        """Move a threshold on a date, within its gap between two training cells, to a whole day, hour or minute."""
        if split.operator not in ("<=", ">") or self.schema.columns[split.column].kind != "date":
            return split
        cells = self.sample.rows.cells[:, split.column]
        below = cells.max(where=cells <= split.value, initial=-np.inf)
        above = cells.min(where=cells > split.value, initial=np.inf)
        if not np.isfinite(above - below):
            return split
        return replace(split, value=short_thresholds(as_tensor(below), as_tensor(above), as_tensor(np.array(True))))

    def _search_predictors(self, trains: list[np.ndarray], first: np.ndarray) -> np.ndarray:
        """Return the canonical rows' predictors for searches on these training rows: (N, d), or else (B, N, d).

        A search gets only the bends that the global fit of its own training rows has chosen. One more predictor is the
        sum of that fit's random effects, since the search would otherwise spend its conditions on sets of levels.
        `first` are the canonical rows' places in the sample.
        """
        table, cells = self.rows.canonical, self.sample.rows.cells[first]
        if not (self.parameters.select or self.rows.table.blocks):
            return table.rows.predictors
        offered, own = [self.schema.predictors[place] for place in table.predictors], {}
        for key, train in {each.tobytes(): each for each in trains}.items():
            fit = self.fitter.global_fit(train)
            in_blocks = {each.column for each in fit.predictors if each.is_indicator and each not in offered}
            is_level = [each.is_indicator and each.column in in_blocks for each in fit.predictors]
            effects = fit.terms(self.schema, cells, np.ones((1, len(cells)), bool))[:, is_level].sum(1)
            is_wanted = np.array([each.transform != "bend" or each in fit.predictors for each in offered], bool)
            own[key] = np.column_stack([table.rows.predictors * is_wanted, effects])
        is_used = np.any([each.any(0) for each in own.values()], axis=0) | (
            np.arange(len(offered) + 1) < (~self.rows.is_derived).sum()
        )
        by_job = [own[each.tobytes()][:, is_used] for each in (trains if len(own) > 1 else trains[:1])]
        return np.array(by_job) if len(own) > 1 else by_job[0]

    def _parsed(self, text: str, target: str) -> CodedCondition:
        """Return the user's own condition, which may read only the usable columns."""
        schema, reason = self.schema, "was set aside, or is not among those that the condition may use"
        usable = {column.name for column in schema.columns}
        barred = {name: f"the column {name!r} {reason}" for name in schema.names if name not in usable}
        if target not in schema.names:
            barred[target] = f"{target!r} is the target, which is not known for the rows to predict"
        return parse_condition(text, schema.all_columns, barred).coded(schema.all_columns)

    def _own(self, terms: CodedCondition, train: np.ndarray) -> FoundConditions:
        """Return the user's own condition as a search would, if it holds on some of the rows `train`."""
        if not (count := int((train & covered_rows(terms, self.sample.rows.cells)).sum())):
            raise ArgumentError("{condition} holds on no training row: {text}", text=self.parameters.condition)
        fitter, notices = self.parameters.fitter, []
        if fitter is not None and count < 2 * (unknowns := fitter.unknowns(len(self.schema.predictors) + 1)):
            notices = [f"The condition holds on only {count} distinct rows, for an equation with {unknowns} unknowns."]
        return FoundConditions([terms], [terms], notices)
