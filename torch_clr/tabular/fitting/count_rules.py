"""Fit the final conditions, count and measure their rules on all of a table's rows, and describe them as a `Model`."""

from dataclasses import replace
from itertools import chain

import numpy as np
import torch

from torch_clr.families import Binary
from torch_clr.rules.literals import covered_rows
from torch_clr.support.status import Status
from torch_clr.tabular.coding.chunks import ChunkReader
from torch_clr.tabular.coding.coded import ALWAYS, CodedCondition, CodedRows
from torch_clr.tabular.fitting.equation_set import EquationSet
from torch_clr.tabular.fitting.find_conditions import NOTICES, ROUNDING, ConditionFinder, FoundConditions, Job
from torch_clr.tabular.fitting.fit_equations import EquationFitter
from torch_clr.tabular.fitting.tally import RefitTally, Tally, take_steps, term_rows
from torch_clr.tabular.model.domain import Domain
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.residuals import constant_fit, leading_log_odds, residuals
from torch_clr.tabular.model.rules import Rule

# Passes over a large table after the one that draws the sample.
_PASSES = 3
# A Newton step that moves the linear predictor by less than this, as a root mean square, needs no other after it.
_SHORT_STEP = 0.1


class _FinalFit:
    """Every equation of the final model, fitted on the sample's rows `train`, and then counted on all rows.

    With `refit`, the passes that count the equations also refit them.

    Attributes
    ----------
    schema, sample, outliers : Schema, CodedRows, (n,) bool
        The predictors that any equation uses, the rows of the fit, and the rows that the rules' equations leave out.
    lists : list of list of Tally
        The global fit; the rules, with any equation for the other rows; and then each runner-up for the first rule.
    missing : (C + 1,) array
        The last pass's count of the missing cells in each column, and of the rows that have any.
    """

    def __init__(self, fitter: EquationFitter, found: FoundConditions, train: np.ndarray, refit: bool) -> None:
        equations, given, rows = fitter.fit(found.conditions, train), fitter.parameters, fitter.rows[train]
        self.sample = sample = replace(rows, predictors=equations.schema.design(rows.cells))
        pairs = zip(equations.predictors, sample.predictors.T, strict=True)
        self.schema = replace(fitter.schema, predictors=tuple(each.measured(own, rows.weight) for each, own in pairs))
        self.found, self.outliers, self.fitter = found, equations.set_aside, fitter

        def tallied(fit: EquationSet, conditions: list[CodedCondition], is_rule: bool = True) -> Tally:
            """Return the tally of the last of these conditions. The user's own fitter, if any, serves only a rule."""
            tally, is_own = RefitTally(fit, conditions, given.family), is_rule and given.fitter is not None
            can_refit = refit and (fitter.refitter is not None if is_own else not given.family.has_classes)
            is_planned = can_refit and tally.planned(fitter.refitter if is_own else None, sample)
            return tally if is_planned else Tally(fit, conditions, given.family)

        rules = [tallied(equations, found.conditions[: place + 1]) for place in range(len(found.conditions))]
        if given.outside == "rest" and not covered_rows(sum(found.conditions, ()), rows.cells).all():
            rules.append(tallied(equations, [*found.conditions, ALWAYS], is_rule=False))
        runners_up = fitter.runners_up(found.candidates[1:], self.schema, sample)
        self.lists = [[tallied(equations[-1:], [ALWAYS], is_rule=False)], rules]
        self.lists += [[tallied(fit, [condition])] for condition, fit in runners_up]

    @torch.no_grad()
    def count(self, rows: CodedRows | ChunkReader) -> bool:
        """Count the equations in a pass over these rows, and take any refit's step.

        Returns whether the step of a rule was so long that another pass should follow.
        """
        schema, self.missing = self.schema, np.zeros(len(self.schema.columns) + 1, int)
        if isinstance(rows, CodedRows):
            chunks = iter([replace(rows, predictors=schema.design(rows.cells))])
        else:
            chunks = (schema.coded_rows(schema.code(chunk.frame), chunk) for chunk in rows)
        for tally in chain(*self.lists):
            tally.sums.clear()
        for chunk in chunks:
            is_missing, rows_of = np.isnan(chunk.cells), term_rows(chunk.cells)
            self.missing += [*is_missing.sum(0), is_missing.any(1).sum()]
            for tally in chain(*self.lists):
                tally.add(chunk, rows_of)
        # A step on all rows could turn a monotonic column's slope the wrong way.
        lengths = [take_steps(each, schema, self.fitter.constraints.signs) for each in self.lists]
        return lengths[1] > _SHORT_STEP

    def rule(self, tally: Tally) -> Rule:
        """Return an equation as a `Rule`, with its training figures and its domain."""
        rule, given = tally.rule(self.lists[0][0].weight, self.schema), self.fitter.parameters
        rows, family = self.sample[tally.covers(self.sample.cells)], given.family
        linear = rows.predictors.clip(*rule.bounds.T) @ np.transpose(rule.coef) + np.array(rule.intercept)
        if family.has_classes:
            # The domain is that of one event: that the most probable class is the right one.
            rows = replace(rows, target=1.0 * (linear.argmax(1) == rows.target))
            linear, family = leading_log_odds(linear), Binary()
        is_sparse = given.select or given.max_predictors is not None
        return replace(rule, domain=Domain.of(rows, linear, rule.slopes, self.schema, family, is_sparse))


def counted_model(finder: ConditionFinder, job: Job, found: FoundConditions, source: ChunkReader | None) -> Model:
    """Fit the equations of the `found` conditions, and return the `Model`, which has no held-out `figures` yet.

    The `job` tells the sample's rows to fit. Each rule's coverage and error are measured on the table's rows behind
    those or, if the table is a sample, on all of `source`. Unless rows were kept back, that also refits the equations.
    """
    parameters, table, train = finder.parameters, finder.table, job.fold.train
    # The user's own condition, a tolerance and a model of every row promise no coverage.
    mu = 0.0 if parameters.condition is not None or parameters.within or parameters.max_segments else parameters.mu
    # Rows that were kept back must stay unseen, so then the model keeps the sample's equations.
    refit = source is not None and bool(train.all())
    fit = _FinalFit(finder.fitter, found, train, refit)
    for attempt in range(1, _PASSES + 1):
        is_long, tallies = fit.count(source or table.table_rows(train)), fit.lists[1][: len(fit.found.conditions)]
        shortfall = mu - min(each.weight for each in tallies) / fit.lists[0][0].weight
        if source is None or attempt == _PASSES:
            break
        if shortfall > ROUNDING:
            # The rule covers less of all rows than of the sample, so the search is run again for a larger share.
            share = fit.sample.weight / fit.sample.weight.sum()
            in_sample = min(float(share @ each.covers(fit.sample.cells)) for each in tallies)
            margin = attempt**2 * float(np.sqrt(mu * (1 - mu) * (share @ share)))
            job = replace(job, mu=min(in_sample + shortfall + margin, 1))
            fit = _FinalFit(finder.fitter, finder.find([job])[job], train, refit)
        elif not is_long:
            break
    schema, family, count = fit.schema, parameters.family, len(tallies)
    (whole,), rules, *runners_up = ([*map(fit.rule, each)] for each in fit.lists)

    notices = [*fit.found.notices, *table.outlier_notices(fit.outliers)]
    if shortfall > ROUNDING:
        notices.append(f"A rule covers {mu - shortfall:.2%} of the rows, short of mu = {mu}.")
    if refit and not isinstance(tallies[0], RefitTally):
        notices.append(NOTICES[Status.FITTED_ON_SAMPLE])
    if far_rows := sum(int(each.sums.get("far", 0)) for each in fit.lists[1]):
        notices.append(
            f"Left out of the equations, for a value far beyond those of the sample: {far_rows:,} of the rows. "
            "Look for a mistyped cell, or a code such as 9999. The training figures still count those rows."
        )
    sample, spread = fit.sample, 1.0
    if family.is_quadratic:
        spread = np.average(residuals(family, sample, constant_fit(family, sample)) ** 2, weights=sample.weight) ** 0.5
    missing = zip(schema.columns, fit.missing[:-1].tolist(), strict=True)
    return Model(
        names=schema.names,
        named=schema.named,
        columns=tuple(replace(column, missing=count) for column, count in missing),
        predictors=schema.predictors,
        target=table.target,
        target_spread=float(spread),
        rows=whole.rows,
        incomplete_rows=int(fit.missing[-1]),
        rules=tuple(rules[:count]),
        global_fit=whole,
        candidates=(rules[0], *(rule for (rule,) in runners_up if rule.coverage >= mu - ROUNDING)),
        figures=None,
        notices=tuple(dict.fromkeys(notices)),
        family=family,
        objective=parameters.objective,
        searched=parameters.condition is None,
        rest=rules[count] if len(rules) > count else None,
        covers_all=bool(parameters.max_segments),
        classes=table.classes,
    )
