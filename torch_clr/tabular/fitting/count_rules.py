"""Fit the final conditions, count and measure their rules on all of a table's rows, and describe them as a `Model`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from torch_clr.equations import Generalised
from torch_clr.families import Family
from torch_clr.support.status import Status
from torch_clr.tabular.coding.chunks import ChunkReader
from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.fitting.find_conditions import NOTICES, ROUNDING, ConditionFinder, FoundConditions, Job
from torch_clr.tabular.fitting.fit_equations import EquationFitter
from torch_clr.tabular.fitting.tally import TalliedModel, Tally
from torch_clr.tabular.model.coded_rule import ALWAYS, applied, single_equation
from torch_clr.tabular.model.domain import Domain
from torch_clr.tabular.model.fitted import Model
from torch_clr.tabular.model.parameters import Parameters
from torch_clr.tabular.model.residuals import constant_fit, residuals
from torch_clr.tabular.model.rules import Rule

# Passes over a large table after the one that draws the sample.
_PASSES = 3
# A Newton step that moves the linear predictor by less than this, as a root mean square, needs no other after it.
_SHORT_STEP = 0.1


@dataclass(frozen=True, eq=False)
class _FinalFit:
    """Every equation of the final model, over the `schema` of the predictors that any of them uses.

    Attributes
    ----------
    sample, outliers : CodedRows, (n,) bool
        The rows that the equations were fitted on, and those of them which the rules' equations leave out.
    models : list of TalliedModel
        The global fit; the rules, with any equation for the other rows; and then each runner-up for the first rule.
    """

    schema: Schema
    sample: CodedRows
    outliers: np.ndarray
    models: list[TalliedModel]

    @classmethod
    def of(cls, fitter: EquationFitter, found: FoundConditions, train: np.ndarray, refit: bool) -> "_FinalFit":
        """Return the fit on the rows `train`. With `refit`, its equations are to be refitted on the whole table."""
        fitted, sample = fitter.fit(found.conditions, train), fitter.rows[train]
        sample = replace(sample, predictors=fitted.schema.design(sample.cells))
        pairs = zip(fitted.schema.predictors, sample.predictors.T, strict=True)
        schema = replace(
            fitted.schema, predictors=tuple(each.measured(values, sample.weight) for each, values in pairs)
        )
        others = found.candidates[1:]
        runners_up = zip(fitter.runners_up(others, schema, sample), others, strict=True)
        models = [
            TalliedModel.of(fitted.global_model, [ALWAYS]),
            TalliedModel.of(fitted.model, found.conditions + [ALWAYS] * fitted.has_rest),
            *(TalliedModel.of(model, [condition]) for model, condition in runners_up),
        ]
        if refit:
            # The user's own fitter serves the rules. The global fit and the other rows have the default equation.
            own = [fitter.own_fitter]
            default: list[Generalised | None] = [None]
            fitters = [default, own * len(found.conditions) + default * fitted.has_rest, *[own] * len(others)]
            models = [model.planned(each, sample) for model, each in zip(models, fitters, strict=True)]
        return cls(schema, sample, fitted.outliers, models)

    def tally(self, rows: CodedRows | ChunkReader) -> Tally:
        """Return the tally of one pass over these rows."""
        schema = self.schema
        if isinstance(rows, CodedRows):
            return Tally.of(self.models, [replace(rows, predictors=schema.design(rows.cells))])
        return Tally.of(self.models, (schema.coded_rows(schema.code(chunk.frame), chunk) for chunk in rows))

    def after_long_steps(self, tally: Tally, family: Family) -> "_FinalFit | None":
        """Return the fit after its Newton steps, or None if the rules' steps are so short that they are the last."""
        if family.is_quadratic:
            return None
        steps = [model.newton_steps(sums, self.schema) for model, sums in zip(self.models, tally.sums, strict=True)]
        if max((tally.sums[1][place].length_of(step) for place, step in steps[1].items()), default=0) <= _SHORT_STEP:
            return None
        return replace(self, models=[model.moved(each) for model, each in zip(self.models, steps, strict=True)])

    def rules(self, tally: Tally, parameters: Parameters) -> Iterator[list[Rule]]:
        """Yield the rules of each of `models`, after any refit, with their training figures and their domains."""
        is_sparse, total = parameters.select or parameters.max_predictors is not None, tally.sums[0][0].weight
        for before, sums in zip(self.models, tally.sums, strict=True):
            steps, rules = before.steps(sums, self.schema), []
            after = before.moved(steps)
            for place, each in enumerate(sums):
                rule = after.rule(place, each.figures(steps.get(place), total), self.schema)
                rows = self.sample[after.covers(place, self.sample.cells)]
                equation = single_equation(after.model, place) if len(after.model.weights) > 1 else after.model
                linear = applied(equation, rows.cells[:, :0], rows.predictors)[1]
                domain = Domain.of(rows, linear, np.array(rule.coef), self.schema, parameters.family, is_sparse)
                rules.append(replace(rule, domain=domain))
            yield rules


def counted_model(
    finder: ConditionFinder, found: FoundConditions, train: np.ndarray, rows: CodedRows | ChunkReader, target: str
) -> Model:
    """Return the model of conditions found on the sample's rows `train`, counted on `rows`. It has no `figures` yet."""
    parameters = finder.parameters
    # The user's own condition, a tolerance and a model of every row promise no coverage.
    mu = 0.0 if parameters.condition is not None or parameters.within or parameters.max_segments else parameters.mu
    # Rows that were kept back must stay unseen, so then the model keeps the sample's equations.
    refit = isinstance(rows, ChunkReader) and bool(train.all())
    found, fit, tally = _passes(finder, found, train, rows, mu, refit)
    schema, family, count = fit.schema, parameters.family, len(found.conditions)
    (whole,), rules, *runners_up = fit.rules(tally, parameters)
    listed = rules[:count]

    notices = [*found.notices, *finder.rows.outlier_notices(np.flatnonzero(train)[fit.outliers])]
    if (least := min(rule.coverage for rule in listed)) < mu - ROUNDING:
        notices.append(f"A rule covers {least:.2%} of the rows, short of mu = {mu}.")
    if refit and not fit.models[1].refits[0].is_planned:
        notices.append(NOTICES[Status.FITTED_ON_SAMPLE])
    sample = fit.sample
    spread = np.average(residuals(family, sample, constant_fit(family, sample)) ** 2, weights=sample.weight) ** 0.5
    missing = zip(schema.columns, tally.missing.tolist(), strict=True)
    return Model(
        names=schema.names,
        named=schema.named,
        columns=tuple(replace(column, missing=count) for column, count in missing),
        predictors=schema.predictors,
        target=target,
        target_spread=float(spread) if family.is_quadratic else 1.0,
        rows=whole.rows,
        incomplete_rows=int(tally.incomplete_rows),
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
    )


def _passes(
    finder: ConditionFinder,
    found: FoundConditions,
    train: np.ndarray,
    rows: CodedRows | ChunkReader,
    mu: float,
    refit: bool,
) -> tuple[FoundConditions, _FinalFit, Tally]:
    """Return the final conditions, their fit and its tally, after as many passes over `rows` as are needed.

    If the rows are more than the sample and a rule covers less than `mu` of them, the search is run again for a larger
    share. Any passes that are left go to further Newton steps.
    """
    for attempt in range(1, _PASSES + 1):
        fit = _FinalFit.of(finder.fitter, found, train, refit)
        tally, places = fit.tally(rows), range(len(found.conditions))
        shortfall = mu - min(tally.sums[1][place].weight for place in places) / tally.sums[0][0].weight
        if shortfall <= ROUNDING or attempt == _PASSES or isinstance(rows, CodedRows):
            break
        share = fit.sample.weight / fit.sample.weight.sum()
        in_sample = min(float(share @ fit.models[1].covers(place, fit.sample.cells)) for place in places)
        margin = attempt**2 * float(np.sqrt(mu * (1 - mu) * (share @ share)))
        (found,) = finder.find({0: Job(train, min(in_sample + shortfall + margin, 1))}).values()
    for _ in range(_PASSES - attempt):
        if (nearer := fit.after_long_steps(tally, finder.parameters.family)) is None:
            break
        fit, tally = nearer, nearer.tally(rows)
    return found, fit, tally
