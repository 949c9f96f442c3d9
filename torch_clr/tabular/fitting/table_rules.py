"""Rules for many weightings of one table: from one batch of searches, or from the user's own condition."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from torch_clr.equations import Generalised, default_equation
from torch_clr.rules.packed import covered_rows
from torch_clr.rules.parsing import parse_condition
from torch_clr.support.notices import ArgumentError
from torch_clr.tabular.coding.canonical import canonical
from torch_clr.tabular.coding.chunks import Relations
from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.fitting.date_thresholds import settle_thresholds
from torch_clr.tabular.fitting.equation_set import EquationSet, aligned
from torch_clr.tabular.fitting.rule_search import RuleList, Settings, find_partitions, find_rule_lists
from torch_clr.tabular.fitting.table_equations import TableEquations
from torch_clr.tabular.fitting.training_table import TrainingTable
from torch_clr.tabular.model.coded_rule import ALWAYS, Segment, Term
from torch_clr.tabular.model.parameters import Parameters
from torch_clr.tabular.validation.folding import Sample

Key = TypeVar("Key", bound=Hashable)
_NAMED_ROWS = 10


@dataclass(frozen=True, eq=False)
class Job:
    """A search for the coverage `mu` on the sample's rows `train` (n,), each drawn `counts` times in a resample."""

    train: np.ndarray
    mu: float
    counts: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class FittedRules:
    """The `rules`, any equation of the `rest` and the `overall` fit of all rows, on the predictors of the `schema`.

    `set_aside` marks the training rows that those equations leave out as mistakes.
    """

    schema: Schema
    rules: list[Segment]
    rest: Segment | None
    overall: Segment
    set_aside: np.ndarray


class TableRules:
    """Holds the `sample` of a table's independent rows, and fits rules and global fits to parts of it."""

    def __init__(
        self, table: TrainingTable, relations: Relations, target: str, parameters: Parameters, progress: bool
    ) -> None:
        self.training, self.schema, self.parameters, self._progress = table, table.schema, parameters, progress
        self._own_terms = None if parameters.condition is None else self._parsed(parameters.condition, target)
        categorical = np.array([column.categorical for column in self.schema.columns], bool)
        self._derived = np.array([(each.transform or each.level) is not None for each in self.schema.predictors], bool)
        # A row of frequencies is spelled out, so that the folds and the searches see the rows that it stands for.
        pieces, rows, seed = table.evidence.pieces, table.rows, parameters.random_state
        self._source, copies = np.repeat(np.arange(len(rows)), pieces), table.evidence.original
        if len(self._source) > len(rows):
            rows = replace(rows, weight=rows.weight / pieces)[self._source]
            relations, copies = relations[self._source], np.arange(len(rows))
        self._table = canonical(rows, copies, categorical, table.conditional, seed, self._derived)
        sample = Sample.of(rows, self._table.row_of, relations, seed, parameters.family)
        self._spelled_out, self._sampled_as = rows, sample.row_of
        self.sample = replace(sample, row_of=sample.row_of[pieces.cumsum() - pieces])
        self.equations = TableEquations(table, sample.rows, parameters)
        self._global_fits: dict[bytes, EquationSet] = {}

    def rows_among(self, train: np.ndarray) -> CodedRows:
        """Return the table's own rows that went into the sample's rows `train`."""
        return self.training.rows if train.all() else self._spelled_out[train[self._sampled_as]]

    def rule_lists(self, jobs: Mapping[Key, Job]) -> dict[Key, RuleList]:
        """Return the conditions for each job, over the table's own columns. The first job is the final model's."""
        if self._own_terms is not None:
            return dict.fromkeys(jobs, self._own(self._own_terms, next(iter(jobs.values())).train))
        table, sample, given = self._table, self.sample, self.parameters
        first, totals = (
            np.unique(sample.searched, return_index=True)[1],
            np.bincount(sample.searched, sample.rows.weight),
        )
        counts = (job.train if job.counts is None else job.counts for job in jobs.values())
        shares = [np.bincount(sample.searched, sample.rows.weight * each) / totals for each in counts]
        weights, mus = table.rows.weight * np.array(shares), np.array([job.mu for job in jobs.values()])
        rows = replace(table.rows, predictors=self._search_predictors([job.train for job in jobs.values()], first))
        # The predictors that are not derived come first, and the intercept last.
        plain = [*range(int((~self._derived).sum())), rows.predictors.shape[-1]]
        equation = given.fitter
        if equation is None:
            # The search only needs conditions, whose equations are fitted afterwards.
            default = default_equation(given.family, given.select, given.max_predictors, extrapolate=True, plain=plain)
            equation = Generalised(default, given.family).rough()
        find = find_partitions if given.max_segments else find_rule_lists
        blocks = None if sample.blocks is None else sample.blocks[first]
        lists = find(rows, table.categorical, Settings(given, equation, self._progress), weights, mus, blocks)
        return {
            key: RuleList([*map(table.restore, found.segments)], [*map(table.restore, found.candidates)], found.notices)
            for key, found in zip(jobs, lists, strict=True)
        }

    def fitted(self, conditions: Sequence[Segment], train: np.ndarray) -> FittedRules:
        """Return these conditions with the equations of the sample's rows `train`. The first that holds takes a row."""
        holds = np.array([*(each.covers(self.sample.rows.cells) for each in conditions), train])
        masks = holds & (holds.cumsum(0) == 1) & train
        filled, overall = np.flatnonzero(masks.any(1)), self._global_fit(train)
        if self.equations.own_fitter is None:
            shared = overall if len(filled) == 1 else self.equations.of_segments(masks[filled])
            if self.parameters.select and not self.parameters.max_segments:
                # A rule is read by itself, so it drops the shared terms that its own condition holds constant.
                read = {
                    self.schema.columns[each.column].name for one in conditions for term in one.terms for each in term
                }
                shared = shared.without_constants(self.schema, self.sample.rows.cells, masks[filled], read).used()
            parts = [(filled, shared)]
        else:
            own, rest = np.split(filled, [np.searchsorted(filled, len(conditions))])
            fitters = (own, self.equations.by_own_fitter), (rest, self.equations.of_segments)
            parts = [(places, fit(masks[places])) for places, fit in fitters if len(places)]
        schema, (*sets, overall) = aligned(self.schema, [*(each for _, each in parts), overall])
        terms, (everywhere,) = [*(each.terms for each in conditions), ALWAYS], overall.segments([ALWAYS])
        # A condition that holds on none of a fold's rows falls back on the fit of all of them.
        segments, set_aside = [replace(everywhere, terms=each) for each in terms], np.zeros(len(train), bool)
        for (places, _), found in zip(parts, sets, strict=True):
            set_aside[masks[places].any(0)] = found.set_aside
            for place, segment in zip(places, found.segments([terms[place] for place in places]), strict=True):
                segments[place] = segment
        has_rest = self.parameters.outside == "rest" and masks[-1].any()
        return FittedRules(schema, segments[:-1], segments[-1] if has_rest else None, everywhere, set_aside[train])

    def outlier_notices(self, places: np.ndarray) -> list[str]:
        """Name the table's rows that went into the sample's rows at these places, which the equations leave out."""
        rows = self.training.row_numbers[np.unique(self._source[np.isin(self._sampled_as, places)])].tolist()
        if not rows:
            return []
        named = ", ".join(map(str, rows[:_NAMED_ROWS])) + f" and {len(rows) - _NAMED_ROWS:,} more" * (
            len(rows) > _NAMED_ROWS
        )
        what = "a target" if self.parameters.select else "a target or a predictor"
        return [
            f"Left out of the equations, for {what} far from all others: {'row' if len(rows) == 1 else 'rows'} {named}."
        ]

    def settled(self, segments: list[Segment]) -> list[Segment]:
        """With thresholds that are fit to print. The user's own stay as they are."""
        if self._own_terms is not None:
            return segments
        return [settle_thresholds(segment, self.schema, self.sample.rows.cells) for segment in segments]

    def _global_fit(self, train: np.ndarray) -> EquationSet:
        """Return the one equation of all the sample's rows `train`."""
        if (key := train.tobytes()) not in self._global_fits:
            self._global_fits[key] = self.equations.of_segments(train[None])
        return self._global_fits[key]

    def _search_predictors(self, trains: list[np.ndarray], first: np.ndarray) -> np.ndarray:
        """Return the canonical rows' predictors for searches on these training rows: (N, d), or else (B, N, d).

        A search gets only the bends that the global fit of its own training rows has chosen. One more predictor is the
        sum of that fit's blocks, since the search would otherwise spend its conditions on sets of levels. `first` are
        the canonical rows' places in the sample.
        """
        table, cells = self._table, self.sample.rows.cells[first]
        if not (self.parameters.select or self.training.blocks):
            return table.rows.predictors
        offered, own = [self.schema.predictors[place] for place in table.predictors], {}
        for key, train in {each.tobytes(): each for each in trains}.items():
            fit = self._global_fit(train)
            in_blocks = {each.column for each in fit.predictors if each.is_indicator and each not in offered}
            is_level = [each.is_indicator and each.column in in_blocks for each in fit.predictors]
            effects = fit.terms(self.schema, cells, np.ones((1, len(cells)), bool))[:, is_level].sum(1)
            is_wanted = np.array([each.transform != "bend" or each in fit.predictors for each in offered], bool)
            own[key] = np.column_stack([table.rows.predictors * is_wanted, effects])
        is_used = np.any([each.any(0) for each in own.values()], axis=0) | (
            np.arange(len(offered) + 1) < (~self._derived).sum()
        )
        by_job = [own[each.tobytes()][:, is_used] for each in (trains if len(own) > 1 else trains[:1])]
        return np.array(by_job) if len(own) > 1 else by_job[0]

    def _parsed(self, text: str, target: str) -> tuple[Term, ...]:
        schema, reason = self.schema, "was set aside, or is not among those that the condition may use"
        usable = {column.name for column in schema.columns}
        barred = {name: f"the column {name!r} {reason}" for name in schema.names if name not in usable}
        if target not in schema.names:
            barred[target] = f"{target!r} is the target, which is not known for the rows to predict"
        return parse_condition(text, schema.all_columns, barred).coded(schema.all_columns)

    def _own(self, terms: tuple[Term, ...], train: np.ndarray) -> RuleList:
        if not (count := int((train & covered_rows(terms, self.sample.rows.cells)).sum())):
            raise ArgumentError("{condition} holds on no training row: {text}", text=self.parameters.condition)
        fitter, notices = self.parameters.fitter, []
        if fitter is not None and count < 2 * (unknowns := fitter.unknowns(len(self.schema.predictors) + 1)):
            notices = [f"The condition holds on only {count} distinct rows, for an equation with {unknowns} unknowns."]
        return RuleList([Segment.unfitted(terms)], [Segment.unfitted(terms)], notices)
