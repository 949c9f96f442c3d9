"""From the list that was found to a model: count its rows, on all of a large table, and say what fell short."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch

from torch_clr.tabular.coding.chunks import ChunkReader
from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.coding.labels import listing
from torch_clr.tabular.finder import Finder
from torch_clr.tabular.model.domain import Domain
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.global_fit import GlobalFit
from torch_clr.tabular.model.rule_list import ROUNDING, RuleList
from torch_clr.tabular.model.rules import Rule
from torch_clr.tabular.model.tally import Entry, EntryTally, Tally, tally

# Passes over a large table after the one that draws the sample.
_PASSES = 3
# The sample is in random order, and this many of a rule's rows tell its domain.
_DOMAIN_ROWS = 5000


def ship(finder: Finder, found: RuleList, train: np.ndarray, rows: CodedRows | ChunkReader, target: str) -> Model:
    """The model of a list found on the sample's rows `train`, counted on `rows`. It has no held-out figures yet."""
    parameters, overall = finder.parameters, finder.global_fit(train)
    # The user's own condition and a tolerance promise no coverage.
    mu = parameters.mu if parameters.condition is None and parameters.within is None else 0.0
    if isinstance(rows, CodedRows):
        counted = _count(finder, found, overall, train, [rows], refit=False)
    else:
        found, counted = _count_all(finder, found, overall, train, rows, mu)
    whole, *parts = counted.entries
    rules = [_rule(finder, part, train, whole.weight) for part in parts]
    listed, runners_up = rules[: len(found.segments)], rules[len(found.segments) :]
    notices = [*found.notices, *_global_notices(finder, overall, finder.sample.rows[train], whole)]
    if (least := min(rule.coverage for rule in listed)) < mu - ROUNDING:
        notices.append(f"A rule covers {least:.2%} of the rows, short of mu = {mu}.")
    schema, matrix = finder.schema, whole.losses.matrices[0]
    missing = zip(schema.columns, counted.missing.tolist(), strict=True)
    return Model(
        names=schema.names,
        named=schema.named,
        columns=tuple(replace(column, missing=count) for column, count in missing),
        predictors=schema.predictors,
        target=target,
        target_spread=float((matrix[0, 0] - matrix[0, -1] ** 2).clamp(min=0).sqrt()),
        rows=int(whole.rows[0]),
        incomplete_rows=counted.incomplete_rows,
        rules=tuple(listed),
        global_fit=whole.rule(schema, whole.weight),
        candidates=(listed[0], *(rule for rule in runners_up if rule.coverage >= mu - ROUNDING)),
        figures=None,
        notices=tuple(notices),
        scale=parameters.scale,
        objective=parameters.objective,
        searched=parameters.condition is None,
    )


def _count(
    finder: Finder, found: RuleList, overall: GlobalFit, train: np.ndarray, chunks: Iterable[CodedRows], refit: bool
) -> Tally:
    """Tally the global fit, the segments and the runners-up. With `refit`, all the chunks also give the equations."""
    rows, segments = finder.sample.rows[train], finder.settled(found.segments)
    entries = [Entry(segment, segments[:place]) for place, segment in enumerate(segments)]
    entries += map(Entry, finder.settled(found.candidates[1:]))
    if refit:
        y, z, weight = finder.anchor.tensors(rows)
        masks = (torch.from_numpy(entry.covers(rows.cells)) for entry in entries)
        plans = [finder.settings.equation.by_sums(y[mask], z[mask], weight[mask]) for mask in masks]
        entries = [replace(entry, by_sums=plan) for entry, plan in zip(entries, plans, strict=True)]
    whole = Entry(overall.segment(rows), by_sums=overall.by_sums if refit else None)
    return tally([whole, *entries], chunks, finder.anchor)


def _count_all(
    finder: Finder, found: RuleList, overall: GlobalFit, train: np.ndarray, source: ChunkReader, mu: float
) -> tuple[RuleList, Tally]:
    """Pass over all rows. If a rule falls short of mu there, ask the sample for more."""
    rows = finder.sample.rows[train]
    share = rows.weight / rows.weight.sum()
    sampling_error = float(np.sqrt(mu * (1 - mu) * (share @ share)))
    for attempt in range(1, _PASSES + 1):
        # Rows that were kept back must stay unseen, so then the sample's equations ship.
        counted = _count(finder, found, overall, train, source.coded(finder.schema), refit=bool(train.all()))
        whole, *parts = counted.entries[: len(found.segments) + 1]
        shortfall = mu - min(part.weight for part in parts) / whole.weight
        if shortfall <= ROUNDING or attempt == _PASSES:
            break
        in_sample = min(float(share @ part.entry.covers(rows.cells)) for part in parts)
        (found,) = finder.rule_lists({0: (train, min(in_sample + shortfall + attempt**2 * sampling_error, 1))}).values()
    return found, counted


def _rule(finder: Finder, part: EntryTally, train: np.ndarray, total_weight: float) -> Rule:
    rule, rows = part.rule(finder.schema, total_weight), finder.sample.rows
    rows = rows[np.flatnonzero(train & part.entry.covers(rows.cells))[:_DOMAIN_ROWS]]
    is_sparse = finder.parameters.max_predictors is not None
    return replace(
        rule, domain=Domain.of(rows, np.array(rule.coef), rule.intercept, finder.schema.predictors, is_sparse)
    )


def _global_notices(finder: Finder, overall: GlobalFit, rows: CodedRows, whole: EntryTally) -> list[str]:
    predictors, notices = finder.schema.predictors, []
    for places in overall.collinear:
        names = list(dict.fromkeys(predictors[place].column for place in places))
        if len(names) > 1:
            notices.append(
                f"Nearly collinear: {listing(names)}. Each is almost decided by the others, so their coefficients "
                "can't be read one by one."
            )
    wild = len(rows) - int(overall.kept(rows).sum()) if whole.entry.by_sums is None else whole.rows[0] - whole.rows[-1]
    if wild:
        notices.append(f"Rows that the global fit leaves out, for a predictor far from all the others: {wild:,}.")
    return notices
