"""Rules for many weightings of one table: from one batch of searches, or from the user's own condition."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from torch_clr.logic.parsing import parse_condition
from torch_clr.support.notices import ArgumentError
from torch_clr.tabular.coding.canonical import canonical
from torch_clr.tabular.coding.coding import columns_of
from torch_clr.tabular.coding.relations import Relations
from torch_clr.tabular.coding.usable import Selection
from torch_clr.tabular.model.global_fit import GlobalFit
from torch_clr.tabular.model.rule_list import RuleList, find_rule_lists
from torch_clr.tabular.model.rules import coded_terms
from torch_clr.tabular.model.settling import settle_thresholds
from torch_clr.tabular.model.sums import Anchor, fitted_segment
from torch_clr.tabular.parameters import Parameters
from torch_clr.tabular.segment import Segment, Term
from torch_clr.tabular.validation.folding import Sample

Key = TypeVar("Key", bound=Hashable)
# How often each row of the sample counts, (n,), and the coverage to ask for.
Job = tuple[np.ndarray, float]


class Finder:
    """Holds the `sample` of a table's distinct rows, and fits rules and global fits to parts of it."""

    def __init__(
        self, selection: Selection, relations: Relations, target: str, parameters: Parameters, progress: bool
    ) -> None:
        self.schema, self.parameters, self.settings = selection.schema, parameters, parameters.settings(progress)
        usable = {column.name for column in self.schema.columns}
        barred = {
            name: f"the column {name!r} was set aside, or is not among those that the condition may use"
            for name in self.schema.names
            if name not in usable
        }
        if target not in self.schema.names:
            barred[target] = f"{target!r} is the target, which is not known for the rows to predict"
        own = (
            None
            if parameters.condition is None
            else parse_condition(parameters.condition, columns_of(self.schema.columns), barred)
        )
        self._own_terms = None if own is None else coded_terms(own, self.schema)
        categorical = np.array([column.categorical for column in self.schema.columns], bool)
        self._table = canonical(selection.rows, categorical, selection.conditional, parameters.random_state)
        self.sample = Sample.of(selection.rows, self._table.row_of, relations, parameters.random_state)
        self.anchor = Anchor.of(self.sample.rows)

    def rule_lists(self, jobs: Mapping[Key, Job]) -> dict[Key, RuleList]:
        """One list for each job, over the table's own columns."""
        if self._own_terms is not None:
            return {
                key: self._own(self._own_terms, counts > 0, not place)
                for place, (key, (counts, _)) in enumerate(jobs.items())
            }
        table, sample = self._table, self.sample
        totals = np.bincount(sample.searched, sample.rows.weight)
        shares = [np.bincount(sample.searched, sample.rows.weight * counts) / totals for counts, _ in jobs.values()]
        blocks = None if sample.blocks is None else sample.blocks[np.unique(sample.searched, return_index=True)[1]]
        weights, mus = table.rows.weight * np.array(shares), np.array([mu for _, mu in jobs.values()])
        lists = find_rule_lists(table.rows, table.categorical, self.settings, weights, mus, blocks)
        return {
            key: RuleList([*map(table.restore, found.segments)], [*map(table.restore, found.candidates)], found.notices)
            for key, found in zip(jobs, lists, strict=True)
        }

    def settled(self, segments: list[Segment]) -> list[Segment]:
        """With thresholds that are fit to print. The user's own stay as they are."""
        if self._own_terms is not None:
            return segments
        return [settle_thresholds(segment, self.schema, self.sample.rows.cells) for segment in segments]

    def global_fit(self, train: np.ndarray) -> GlobalFit:
        return GlobalFit.of(self.sample.rows[train], self.anchor, self.parameters.global_equation())

    def global_segment(self, train: np.ndarray) -> Segment:
        return self.global_fit(train).segment(self.sample.rows[train])

    def _own(self, terms: tuple[Term, ...], train: np.ndarray, is_final: bool) -> RuleList:
        rows = self.sample.rows
        rows = rows[train & Segment(terms, np.empty(0), 0.0).covers(rows.cells)]
        if not len(rows) and is_final:
            raise ArgumentError("{condition} holds on no training row: {text}", text=self.parameters.condition)
        equation = self.settings.equation
        segment = (
            fitted_segment(terms, rows, equation) if len(rows) else replace(self.global_segment(train), terms=terms)
        )
        unknowns = equation.unknowns(rows.predictors.shape[1] + 1)
        notice = f"The condition holds on only {len(rows)} distinct rows, for an equation with {unknowns} unknowns."
        return RuleList([segment], [segment], [notice] if len(rows) < 2 * unknowns else [])
