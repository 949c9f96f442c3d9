"""Fit the final conditions, count and measure their rules on all of a table's rows, and describe them as a `Model`."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from torch_clr.families import Binary
from torch_clr.support.status import Status
from torch_clr.support.tensors import map_tensors
from torch_clr.tabular.coding.chunks import ChunkReader
from torch_clr.tabular.coding.coded import ALWAYS, CodedCondition, CodedRows, as_tensor
from torch_clr.tabular.fitting.equation_set import EquationSet
from torch_clr.tabular.fitting.find_conditions import NOTICES, ROUNDING, ConditionFinder, FoundConditions, Job
from torch_clr.tabular.fitting.fit_equations import EquationFitter
from torch_clr.tabular.fitting.tally import EquationSums, TalliedEquation, newton_steps, term_rows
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
    lists : list of list of TalliedEquation
        The global fit; the rules, with any equation for the other rows; and then each runner-up for the first rule.
    sums, missing : nested tuples of EquationSums, (C + 1,) array
        The sums of the last pass, and its count of the missing cells in each column and of the rows that have any.
    """

    def __init__(self, fitter: EquationFitter, found: FoundConditions, train: np.ndarray, refit: bool) -> None:
        schema, equations, has_rest = fitter.fit(found.conditions, train)
        self.sample = sample = replace(fitter.rows[train], predictors=schema.design(fitter.rows.cells[train]))
        pairs = zip(schema.predictors, sample.predictors.T, strict=True)
        self.schema = replace(schema, predictors=tuple(each.measured(values, sample.weight) for each, values in pairs))
        self.outliers, self.parameters = equations.set_aside, fitter.parameters
        # A step on all rows could turn a monotonic column's slope the wrong way.
        self._held = fitter.constraints.signs

        def tallied(fit: EquationSet, conditions: list[CodedCondition], own: int) -> Iterator[TalliedEquation]:
            """Yield the equation of each condition. The user's own fitter, if there is one, serves the first `own`."""
            for at, condition in enumerate(conditions):
                coefficients, earlier = (
                    as_tensor(np.concatenate([fit.coef[at], fit.intercepts[[at]]])),
                    sum(conditions[:at], ()),
                )
                equation = TalliedEquation(condition, earlier, coefficients, fit.limits[at], fitter.parameters.family)
                is_own = at < own and fitter.parameters.fitter is not None
                can_refit = fitter.refitter is not None if is_own else not fitter.parameters.family.has_classes
                yield equation.planned(fitter.refitter if is_own else None, sample) if refit and can_refit else equation

        runners_up = zip(
            fitter.runners_up(found.candidates[1:], self.schema, sample), found.candidates[1:], strict=True
        )
        self.lists = [
            [*tallied(equations[-1:], [ALWAYS], 0)],
            [*tallied(equations, found.conditions + [ALWAYS] * has_rest, len(found.conditions))],
            *([*tallied(fit, [condition], 1)] for fit, condition in runners_up),
        ]

    @torch.no_grad()
    def count(self, rows: CodedRows | ChunkReader) -> None:
        """Set `sums` and `missing` by one pass over these rows."""
        schema, self.missing = self.schema, np.zeros(len(self.schema.columns) + 1, int)
        if isinstance(rows, CodedRows):
            chunks = iter([replace(rows, predictors=schema.design(rows.cells))])
        else:
            chunks = (schema.coded_rows(schema.code(chunk.frame), chunk) for chunk in rows)
        self.sums: tuple[tuple[EquationSums, ...], ...] = ()
        for chunk in chunks:
            is_missing, rows_of = np.isnan(chunk.cells), term_rows(chunk.cells)
            sums = tuple(tuple(each.sums(chunk, rows_of) for each in equations) for equations in self.lists)
            self.sums = map_tensors(torch.add, self.sums, sums) if self.sums else sums
            self.missing += [*is_missing.sum(0), is_missing.any(1).sum()]

    def takes_long_steps(self) -> bool:
        """Move the equations in `lists` by a Newton step, in place, and return True, so that they are counted again.

        If the steps of all the rules are short, change nothing and return False. `rules` then takes that last step.
        """
        steps = [newton_steps(*each, self.schema, self._held) for each in zip(self.lists, self.sums, strict=True)]
        if all(self.sums[1][place].length_of(step) <= _SHORT_STEP for place, step in steps[1].items()):
            return False
        for equations, own in zip(self.lists, steps, strict=True):
            for place, step in own.items():
                equations[place] = replace(equations[place], coefficients=equations[place].coefficients + step)
        return True

    def rules(self, place: int) -> Iterator[Rule]:
        """Yield each equation of `lists[place]` as a `Rule`, after any refit, with its training figures and domain."""
        schema, given, sums = self.schema, self.parameters, self.sums[place]
        steps = newton_steps(self.lists[place], sums, schema, self._held)
        is_sparse = given.select or given.max_predictors is not None
        for at, equation in enumerate(self.lists[place]):
            rule = equation.rule(sums[at], steps.get(at), self.sums[0][0].weight, schema)
            rows = self.sample[equation.covers(self.sample.cells)]
            linear = rows.predictors.clip(*rule.bounds.T) @ np.transpose(rule.coef) + np.array(rule.intercept)
            family = given.family
            if family.has_classes:
                # The domain is that of one event: that the most probable class is the right one.
                rows = replace(rows, target=1.0 * (linear.argmax(1) == rows.target))
                linear, family = leading_log_odds(linear), Binary()
            yield replace(rule, domain=Domain.of(rows, linear, rule.slopes, schema, family, is_sparse))


def counted_model(
    finder: ConditionFinder, found: FoundConditions, train: np.ndarray, rows: CodedRows | ChunkReader, target: str
) -> Model:
    """Fit the equations of the `found` conditions, and return the `Model`, which has no held-out `figures` yet.

    `train` is the mask of the sample's rows to fit. Each rule's coverage and error are measured on `rows`. If those are
    a `ChunkReader` and no row was kept back, they also refit the equations. `target` is the target's name.
    """
    parameters = finder.parameters
    # The user's own condition, a tolerance and a model of every row promise no coverage.
    mu = 0.0 if parameters.condition is not None or parameters.within or parameters.max_segments else parameters.mu
    # Rows that were kept back must stay unseen, so then the model keeps the sample's equations.
    refit = isinstance(rows, ChunkReader) and bool(train.all())
    found, fit = _passes(finder, found, train, rows, mu, refit)
    schema, family, count = fit.schema, parameters.family, len(found.conditions)
    (whole,), rules, *runners_up = ([*fit.rules(place)] for place in range(len(fit.lists)))
    listed = rules[:count]

    notices = [*found.notices, *finder.table.outlier_notices(fit.outliers)]
    if (least := min(rule.coverage for rule in listed)) < mu - ROUNDING:
        notices.append(f"A rule covers {least:.2%} of the rows, short of mu = {mu}.")
    if refit and not fit.lists[1][0].is_refitted:
        notices.append(NOTICES[Status.FITTED_ON_SAMPLE])
    if far_rows := sum(each.far_rows for each in fit.sums[1]):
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
        target=target,
        target_spread=float(spread),
        rows=whole.rows,
        incomplete_rows=int(fit.missing[-1]),
        rules=tuple(listed),
        global_fit=whole,
        candidates=(listed[0], *(rule for (rule,) in runners_up if rule.coverage >= mu - ROUNDING)),
        figures=None,
        notices=tuple(dict.fromkeys(notices)),
        family=family,
        objective=parameters.objective,
        searched=parameters.condition is None,
        rest=rules[count] if len(rules) > count else None,
        covers_all=bool(parameters.max_segments),
        classes=finder.table.classes,
    )


def _passes(
    finder: ConditionFinder,
    found: FoundConditions,
    train: np.ndarray,
    rows: CodedRows | ChunkReader,
    mu: float,
    refit: bool,
) -> tuple[FoundConditions, _FinalFit]:
    """Return the final conditions and their counted fit, after as many passes over `rows` as are needed.

    If the rows are more than the sample and a rule covers less than `mu` of them, the search is run again for a larger
    share. Any passes that are left go to further Newton steps.
    """
    for attempt in range(1, _PASSES + 1):
        fit = _FinalFit(finder.fitter, found, train, refit)
        fit.count(rows)
        places = range(len(found.conditions))
        shortfall = mu - min(fit.sums[1][place].weight for place in places) / fit.sums[0][0].weight
        if shortfall <= ROUNDING or attempt == _PASSES or isinstance(rows, CodedRows):
            break
        share = fit.sample.weight / fit.sample.weight.sum()
        in_sample = min(float(share @ fit.lists[1][place].covers(fit.sample.cells)) for place in places)
        margin = attempt**2 * float(np.sqrt(mu * (1 - mu) * (share @ share)))
        (found,) = finder.find({0: Job(train, min(in_sample + shortfall + margin, 1))}).values()
    for _ in range(_PASSES - attempt):
        if finder.parameters.family.is_quadratic or not fit.takes_long_steps():
            break
        fit.count(rows)
    return found, fit
