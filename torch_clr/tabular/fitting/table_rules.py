"""Rules for many weightings of one table: from one batch of searches, or from the user's own condition."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from torch_clr.equations import Generalised
from torch_clr.logic.packed import covered_rows
from torch_clr.logic.parsing import parse_condition
from torch_clr.support.notices import ArgumentError
from torch_clr.tabular.coding.canonical import canonical
from torch_clr.tabular.coding.relations import Relations
from torch_clr.tabular.coding.usable import Selection
from torch_clr.tabular.fitting.date_thresholds import settle_thresholds
from torch_clr.tabular.fitting.equation_choice import fitted_segments, global_equation, rule_equation
from torch_clr.tabular.fitting.rule_search import RuleList, Settings, find_partitions, find_rule_lists
from torch_clr.tabular.model.coded_rule import Segment, Term
from torch_clr.tabular.model.parameters import Parameters
from torch_clr.tabular.validation.folding import Sample

Key = TypeVar("Key", bound=Hashable)
# How often each row of the sample counts, (n,), and the coverage to ask for.
Job = tuple[np.ndarray, float]


class TableRules:
    """Holds the `sample` of a table's distinct rows, and fits rules and global fits to parts of it."""

    def __init__(
        self, selection: Selection, relations: Relations, target: str, parameters: Parameters, progress: bool
    ) -> None:
        self.schema, self.parameters, seed = selection.schema, parameters, parameters.random_state
        self._own_terms = None if parameters.condition is None else self._parsed(parameters.condition, target)
        categorical = np.array([column.categorical for column in self.schema.columns], bool)
        derived = np.array(
            [parameters.select and (each.transform or each.level) is not None for each in self.schema.predictors], bool
        )
        self._table = canonical(selection.rows, categorical, selection.conditional, seed, parameters.family, derived)
        self.sample = Sample.of(selection.rows, self._table.row_of, relations, seed, parameters.family)
        plain = [*range(len(derived) - derived.sum()), len(derived)]
        self.settings = Settings(parameters, rule_equation(parameters, plain), progress)
        self.rule_equation = Generalised(rule_equation(parameters), parameters.family)
        self.global_equation = Generalised(global_equation(parameters), parameters.family)

    def rule_lists(self, jobs: Mapping[Key, Job]) -> dict[Key, RuleList]:
        """One list for each job, over the table's own columns. The first job is that of the final model."""
        if self._own_terms is not None:
            return dict(zip(jobs, self._own(self._own_terms, [counts > 0 for counts, _ in jobs.values()]), strict=True))
        return self._searched(jobs, self.settings)

    def _searched(self, jobs: Mapping[Key, Job], settings: Settings) -> dict[Key, RuleList]:
        table, sample = self._table, self.sample
        totals = np.bincount(sample.searched, sample.rows.weight)
        shares = [np.bincount(sample.searched, sample.rows.weight * counts) / totals for counts, _ in jobs.values()]
        blocks = None if sample.blocks is None else sample.blocks[np.unique(sample.searched, return_index=True)[1]]
        weights, mus = table.rows.weight * np.array(shares), np.array([mu for _, mu in jobs.values()])
        find = find_partitions if self.parameters.max_segments else find_rule_lists
        lists = find(table.rows, table.categorical, settings, weights, mus, blocks)
        return {
            key: RuleList([*map(table.restore, found.segments)], [*map(table.restore, found.candidates)], found.notices)
            for key, found in zip(jobs, lists, strict=True)
        }

    def settled(self, segments: list[Segment]) -> list[Segment]:
        """With thresholds that are fit to print. The user's own stay as they are."""
        if self._own_terms is not None:
            return segments
        return [settle_thresholds(segment, self.schema, self.sample.rows.cells) for segment in segments]

    def global_fits(self, masks: Sequence[np.ndarray]) -> list[Segment]:
        """One equation for each (n,) mask of the sample's rows."""
        if not masks or not self.parameters.max_segments or self.parameters.fitter is not None:
            return fitted_segments(self.global_equation, self.sample.rows, masks)
        # Beside segments, it is what the same method makes of one segment.
        settings = replace(self.settings, parameters=replace(self.parameters, max_segments=1))
        lists = self._searched({place: (mask, 1.0) for place, mask in enumerate(masks)}, settings)
        return [found.segments[0] for found in lists.values()]

    def rest_fit(self, segments: Sequence[Segment], train: np.ndarray) -> Segment | None:
        """With `outside="rest"`, the equation of the rows in `train` that no segment covers, if there are any."""
        if self.parameters.outside != "rest":
            return None
        left = train & ~np.any([segment.covers(self.sample.rows.cells) for segment in segments], axis=0)
        return self.global_fits([left])[0] if left.any() else None

    def _parsed(self, text: str, target: str) -> tuple[Term, ...]:
        schema, reason = self.schema, "was set aside, or is not among those that the condition may use"
        usable = {column.name for column in schema.columns}
        barred = {name: f"the column {name!r} {reason}" for name in schema.names if name not in usable}
        if target not in schema.names:
            barred[target] = f"{target!r} is the target, which is not known for the rows to predict"
        return parse_condition(text, schema.all_columns, barred).coded(schema.all_columns)

    def _own(self, terms: tuple[Term, ...], trains: list[np.ndarray]) -> list[RuleList]:
        rows = self.sample.rows
        covered = covered_rows(terms, rows.cells)
        if not (count := int((trains[0] & covered).sum())):
            raise ArgumentError("{condition} holds on no training row: {text}", text=self.parameters.condition)
        # A fold that has none of the condition's rows falls back on all of its own.
        masks = [train & covered if (train & covered).any() else train for train in trains]
        unknowns = self.rule_equation.unknowns(rows.predictors.shape[1] + 1)
        notice = f"The condition holds on only {count} distinct rows, for an equation with {unknowns} unknowns."
        notices = [notice] * (count < 2 * unknowns and not self.parameters.select)
        fits = (replace(each, terms=terms) for each in fitted_segments(self.rule_equation, rows, masks))
        return [RuleList([fit], [fit], notices) for fit in fits]
