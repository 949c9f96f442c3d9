"""From coded rows to a model: search, count the rows, and cross-fit."""

from dataclasses import replace

import numpy as np

from torch_clr.tabular.coding.canonical import Canonical, canonical
from torch_clr.tabular.coding.chunks import Chunk, ChunkReader
from torch_clr.tabular.coding.usable import Selection, select_columns
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.measures import HeldOut
from torch_clr.tabular.model.rule_list import ROUNDING, RuleList, Settings, find_rule_list, global_segment
from torch_clr.tabular.model.settling import settle_thresholds
from torch_clr.tabular.model.tally import SegmentTally, Tally, tally
from torch_clr.tabular.moments import origin_of
from torch_clr.tabular.parameters import Parameters
from torch_clr.tabular.segment import Segment
from torch_clr.tabular.validation.crossfit import cross_fit

# Passes over a large table after the one that draws the sample.
_PASSES = 3


def fit_model(
    rows: Chunk, named: bool, target: str, parameters: Parameters, progress: bool, source: ChunkReader | None = None
) -> tuple[Model, HeldOut | None]:
    """Fit `rows`, which are the whole table or else a sample of `source`."""
    if rows.frame.shape[1] == 0:
        raise ValueError("the table has no columns besides the target")
    if len(rows) == 0:
        raise ValueError("the table has no rows whose weight is above zero")
    settings, folds = parameters.settings(progress), parameters.folds
    selection = select_columns(rows, named, parameters, source.rows if source else None)
    categorical = np.array([column.categorical for column in selection.schema.columns], bool)
    table = canonical(selection.rows, categorical, selection.conditional, settings.seed)
    if source is None:
        found = find_rule_list(table.rows, table.categorical, settings)
        counted = tally(_restored(found, table, selection), [selection.rows], origin_of(selection.rows))
    else:
        found, counted = _fit_from_sample(table, selection, settings, source)

    notices = [*selection.notices, *found.notices]
    if counted.least_coverage < settings.mu - ROUNDING:
        notices.append(f"A rule covers {counted.least_coverage:.2%} of the rows, short of mu = {settings.mu}.")
    model = _assemble(selection, target, counted, settings.mu, notices)
    if folds is None:
        return model, None
    if len(table.rows) < folds:
        notice = f"No held-out figures: {folds} folds need as many distinct rows, and the table has {len(table.rows)}."
        return replace(model, notices=(*model.notices, notice)), None
    figures, held_out = cross_fit(table, found.segments, settings, folds, parameters.curve_coverages)
    return replace(model, figures=figures), replace(held_out[table.row_of], weight=selection.rows.weight)


def _fit_from_sample(
    table: Canonical, selection: Selection, settings: Settings, source: ChunkReader
) -> tuple[RuleList, Tally]:
    """Search the sample and fit on all rows. If a rule falls short of mu there, ask the sample for more."""
    share = selection.rows.weight / selection.rows.weight.sum()
    sampling_error = float(np.sqrt(settings.mu * (1 - settings.mu) * (share @ share)))
    mu, origin = settings.mu, origin_of(selection.rows)
    for attempt in range(1, _PASSES + 1):
        found = find_rule_list(table.rows, table.categorical, replace(settings, mu=mu))
        restored = _restored(found, table, selection)
        counted = tally(restored, source.coded(selection.schema), origin)
        shortfall = settings.mu - counted.least_coverage
        if shortfall <= ROUNDING:
            break
        in_sample = tally(restored, [selection.rows], origin).least_coverage
        mu = min(in_sample + shortfall + attempt**2 * sampling_error, 1.0)
    return found, counted.refit()


def _restored(found: RuleList, table: Canonical, selection: Selection) -> RuleList:
    def restore(segment: Segment) -> Segment:
        return settle_thresholds(table.restore(segment), selection.schema, selection.rows.cells)

    return replace(found, segments=[*map(restore, found.segments)], candidates=[*map(restore, found.candidates)])


def _assemble(selection: Selection, target: str, counted: Tally, mu: float, notices: list[str]) -> Model:
    schema, whole = selection.schema, counted.whole
    rules = tuple(part.rule(schema, whole.weight) for part in counted.segments)
    runners_up = (part.rule(schema, whole.weight) for part in counted.runners_up)
    missing = zip(schema.columns, counted.missing.tolist(), strict=True)
    return Model(
        names=schema.names,
        named=schema.named,
        columns=tuple(replace(column, missing=count) for column, count in missing),
        predictors=schema.predictors,
        target=target,
        target_spread=whole.error(
            np.zeros(len(schema.predictors)), whole.origin[-1] + whole.gram[0, -1] / whole.weight
        ),
        rows=whole.rows,
        incomplete_rows=counted.incomplete_rows,
        rules=rules,
        global_fit=SegmentTally(global_segment(whole), whole, [whole]).rule(schema, whole.weight),
        candidates=(rules[0], *(rule for rule in runners_up if rule.coverage >= mu - ROUNDING)),
        figures=None,
        notices=tuple(notices),
    )
