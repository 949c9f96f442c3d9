"""Choose the widest rule that predicts closely enough, and certify it on rows that no search saw.

Each rule gets an exact binomial test. The chance of error is shared out among the rules that could pass, and one that
passes hands its share on to the next wider one. That is Wiens's fallback procedure, which bounds the chance that any
rule is certified wrongly.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import betaincinv

from torch_clr.families import Family
from torch_clr.tabular.model.measures import Certificate, PathPoint
from torch_clr.tabular.model.parameters import Parameters
from torch_clr.tabular.validation.estimates import effective_sample_size
from torch_clr.tabular.validation.folding import Run, Sample

PATH = (0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)


def is_within(predicted: np.ndarray, actual: np.ndarray, within: float, family: Family) -> np.ndarray:
    """Return the mask of the predictions within the tolerance, a share of the target if errors are relative."""
    return np.abs(predicted - actual) <= within * (actual if family.has_relative_errors else 1)


def certify(
    sample: Sample, runs: Sequence[Run], mus: Sequence[float], parameters: Parameters
) -> tuple[int, Certificate]:
    """Return the place of the run to keep, and its certificate.

    That run is the widest that is certified, or else the one with the highest lower bound.
    """
    within, reliability, risk = parameters.within or 0.0, parameters.reliability or 0.0, 1 - parameters.confidence
    weight, fold = sample.rows.weight, runs[0].fold
    family, covered = sample.family, [run.rule >= 0 for run in runs]
    predictions = (family.inverse_of_array(run.linear + sample.rows.offset) for run in runs)
    close = [is_within(each, sample.rows.target, within, family) for each in predictions]

    def share(mask: np.ndarray, among: np.ndarray) -> float:
        return float(weight @ (mask & among) / (weight @ among)) if among.any() else np.nan

    def lower_bound(place: int, risk: float) -> float:
        tested = covered[place] & fold.test
        if not (reached := share(close[place], tested)) > 0:
            return 0.0
        count = effective_sample_size(close[place][tested] * 1.0, weight[tested], sample.cluster[tested])
        return float(betaincinv(reached * count, max(1 - reached, 0) * count + 1, risk))

    # Values of mu that give one rule are one test. Nothing here looks at a kept-back target.
    distinct = {mask.tobytes(): place for place, mask in enumerate(covered)}.values()
    order = sorted(distinct, key=lambda place: share(covered[place], fold.train))
    eligible = [
        place
        for place in order
        if share(close[place], covered[place] & fold.train) >= reliability or len(order) == 1
        if reliability ** (covered[place] & fold.test).sum() < risk
    ]
    bounds, passed, carried = {place: lower_bound(place, risk / len(order)) for place in order}, [], 0.0
    for place in eligible:
        level = carried + risk / len(eligible)
        bounds[place] = lower_bound(place, level)
        carried = level * (bounds[place] >= reliability)
        passed += [place] * (carried > 0)
    chosen = passed[-1] if passed else max(order, key=bounds.__getitem__)
    reached = {place: share(close[place], covered[place] & fold.test) for place in order}
    path = tuple(PathPoint(mus[at], share(covered[at], fold.test), reached[at], at in passed) for at in order)
    asked = within, family.has_relative_errors, reliability, parameters.confidence
    return chosen, Certificate(*asked, bool(passed), mus[chosen], reached[chosen], bounds[chosen], path)
