"""Whole sentences about a model. Where there is nothing to say, a function returns an empty text or list."""

import math
from dataclasses import astuple

import numpy as np

from torch_clr.rules.named import name_text, value_text
from torch_clr.tabular.model.fitted import CEILING_FACTOR, Model
from torch_clr.tabular.model.measures import Figures
from torch_clr.tabular.model.parameters import Parameters
from torch_clr.tabular.model.rules import Totals
from torch_clr.tabular.present import wording
from torch_clr.tabular.present.formatting import number_text

SEEN_ROWS = "Warning: these are the rows that the model was fitted on, so every figure and the verdict flatter it."
# A predicted total is said to be off if it misses by this share.
_TOTAL_MISSED = 0.02


def target_remark(model: Model) -> str:
    """Return the sentences that name a classifier's classes or event, or the model's exposure, if it has any."""
    if model.scores:
        return (
            f"The classes of {model.target} are {', '.join(map(value_text, model.classes or ()))}. Each has a score, "
            "and its probability is proportional to the exponential of that score. So only the differences between "
            "the scores matter."
        )
    if model.classes is not None:
        other = value_text(model.classes[0])
        return f"The event is {wording.outcome_text(model, quoted=True)}, and the other label is {other}."
    lead = f"The exposure is {model.exposure}" if model.exposure else "The fit had an exposure"
    return "" if model.exposure is None else f"{lead}: a rate is {model.target} for each unit of it."


def constraints(parameters: Parameters) -> list[str]:
    """Return a sentence for each kind of constraint that the fit kept."""
    texts = []
    for sign, verb in ((1, "falls"), (-1, "rises")):
        if names := [name_text(name) for name, own in parameters.monotonic_cst or () if own == sign]:
            texts.append(f"By constraint, the prediction never {verb} as {' or '.join(names)} goes up.")
    if parameters.require:
        texts.append(f"Required in every equation: {', '.join(map(name_text, parameters.require))}.")
    return texts


def verdict_text(model: Model, figures: Figures) -> str:
    """Return the verdict in words. If a tolerance was certified, the verdict never says that nothing was found."""
    if model.certificate is None or not model.certificate.certified:
        return figures.statement
    return figures.statement.replace("Nothing was found", "The rule may not be needed")


def readability_cost(model: Model, figures: Figures) -> str:
    """Return a sentence that compares the model's held-out error with gradient boosting's, if that was measured."""
    if figures.boosted_error is None or not 0 < figures.error.value < math.inf:
        return ""
    own, boosted = wording.shown_errors(model, np.array([figures.error.value, figures.boosted_error.value]))
    lead, noun = "Gradient boosting, which can't be read,", "an error" if model.family.is_quadratic else "a deviance"
    gap = 1 - boosted / own
    return f"{lead} has {noun} that is {gap:.0%} lower." if gap >= 0.005 else f"{lead} does no better."


def caveat(model: Model, figures: Figures) -> str:
    """Return a sentence on why the held-out figures may still be optimistic, if there is such a reason."""
    if not model.searched and figures.source != "new":
        return "The condition was given. If it was chosen by looking at these rows, the figures flatter it."
    if figures.source == "confirm" and model.certificate is not None and len(model.certificate.path) > 1:
        return "The rows kept back also chose the coverage. The certificate allows for that, and the rest does not."
    return ""


def equation_definitions(model: Model) -> list[str]:
    """Return the sentences that say where the printed equations stop holding: beyond their limits, and at a ceiling."""
    fits, texts = (*model.rules, model.fallback), []
    if any(coef and limits for fit in fits for coef, limits in zip(fit.slopes, fit.limits or (), strict=False)):
        texts.append(
            "Away from its training rows, an equation may go on at another slope or stop following a number. The "
            "table of effects() (show --effects) has each column's whole curve."
        )
    if model.ceiling is not None:
        noun = "prediction" if model.exposure is None else "predicted rate"
        most = number_text(math.exp(model.ceiling))
        texts.append(f"No {noun} is above {most}, which is {CEILING_FACTOR:g} times the largest on a training row.")
    return texts


def training_totals(model: Model, everywhere: bool) -> Totals | None:
    """Return the totals of exposure, target and prediction on the training rows, or None if the model lacks some.

    They are over all rows if `everywhere`, and otherwise over the covered rows.
    """
    parts = [rule.totals for rule in model.rules]
    if everywhere and wording.uncovered_share(model) > 1e-9:
        parts.append(model.rest.totals if model.rest else model.uncovered)
    sums = [astuple(part) for part in parts if part is not None]
    return Totals(*map(math.fsum, zip(*sums, strict=True))) if len(sums) == len(parts) else None


def advice(model: Model, parameters: Parameters) -> list[str]:
    """Return a remark on the total of the predictions, if that total misses the observed one."""
    everywhere = parameters.predicts_outside
    totals = training_totals(model, everywhere)
    miss = (totals.predicted - totals.observed) / abs(totals.observed) if totals and totals.observed else 0.0
    if totals is None or not abs(miss) > _TOTAL_MISSED:
        return []
    # The total of a target that is centred on zero means nothing, and any share of it is large.
    chance = 2 * model.target_spread / math.sqrt(model.rows)
    if wording.has_no_link(model) and abs(totals.observed_rate) <= chance:
        return []
    size = f"{abs(miss):.1%}" if abs(miss) < 10 else "far"
    text = (
        f"On the {'' if everywhere else 'covered '}training rows the predictions add up to "
        f"{number_text(totals.predicted)}, which is {size} {'above' if miss > 0 else 'below'} "
        f"the total of {model.target}, {number_text(totals.observed)}."
    )
    if model.family.has_relative_errors:
        text += ' The log scale predicts medians. For means, use family="gamma" (--family gamma) in its place.'
    return [text]
