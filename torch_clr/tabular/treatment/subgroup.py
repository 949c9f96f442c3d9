"""Find the rows of a table on which a treatment's effect is largest or smallest, and confirm it on other rows."""

import math
import warnings
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from torch_clr.rules.condition import Condition
from torch_clr.stored.pickles import public
from torch_clr.support.notices import ArgumentError, FitWarning, reported_by_caller
from torch_clr.tabular.coding.schema import Coding
from torch_clr.tabular.model.measures import Estimate
from torch_clr.tabular.present import findings
from torch_clr.tabular.present.document import Paragraph, Section, as_plain_text, remark
from torch_clr.tabular.table_slices import HeldOutFinding, check_settings, covering_condition, split_by_cluster
from torch_clr.tabular.treatment.scores import RowEffects
from torch_clr.tabular.treatment.study import LEAST_ROWS, Study

_WIDER = (1.0, 1.25, 1.56)  # the candidates cover at least these multiples of mu
_ALLOWANCE = 3.0  # standard errors by which a candidate's mean may fall short of the best one's, which was selected
_CUTS = 8  # about as many thresholds of a column are distinct chances to fit noise


@public("torch_clr.tabular")
@dataclass(frozen=True, eq=False)
class TableEffect(HeldOutFinding):
    """The rows on which a treatment's effect is largest or smallest. Printing it gives the findings in words.

    An effect is the mean outcome with the treatment less that without. For events it is a difference of probabilities.

    Attributes
    ----------
    condition : Condition
    coverage : float
        The condition's share of the rows' weight.
    inside, outside, difference : Estimate
        The effect where the condition holds, the effect elsewhere, and the first less the second. They come from the
        rows that were kept back, with 95% intervals, and are NaN where those hold too few rows of one arm.
    overall : Estimate
        The mean effect, inside and outside together. With known chances of treatment it comes from all rows, and
        otherwise from those kept back, since a narrower interval would be swamped by the models' errors.
    p_value : float
        Of a one-sided test of the difference, on the rows that were kept back.
    held_out_rows : int
        How many of those rows the condition holds on.
    largest : bool
        Whether the search was for the largest effect.
    outcome, treatment : str
        What was measured and what was compared, in words.
    is_observational : bool
        Whether the chances of treatment were estimated. The effects are then right only if the table has every
        confounder.
    """

    condition: Condition
    coverage: float
    inside: Estimate
    outside: Estimate
    difference: Estimate
    overall: Estimate
    p_value: float
    held_out_rows: int
    largest: bool
    outcome: str
    treatment: str
    is_observational: bool
    _coding: Coding = field(repr=False)

    def __str__(self) -> str:
        subject, verdict, condition, estimates, caveats = self._sections()
        return as_plain_text([subject, condition, estimates, verdict, caveats])

    def _sections(self) -> list[Section]:
        """Return the sections of the report, which leads with the verdict."""
        form = "+" + findings.figure_format(self.overall.high - self.overall.low, 2)
        lead = f"{'Largest' if self.largest else 'Smallest'} effect"
        estimates = {name: getattr(self, name) for name in ("inside", "outside", "difference", "overall")}
        basis = "The overall effect comes from all rows. The others come"
        caveats = ["The condition is valid only if its columns were measured before the treatment."]
        if self.is_observational:
            basis = "The figures come"
            caveats.append(
                "The chances of treatment were estimated, so the effects are right only if the table holds every "
                "confounder: all that bears on both the treatment and the outcome."
            )
        return [
            Section([Paragraph(f"Outcome: {self.outcome}. Treatment: {self.treatment}.")]),
            findings.verdict_section(self._verdict(form), self.is_confirmed),
            findings.condition_section(lead, self.condition, self.coverage),
            findings.estimates_section("effect", estimates, form, basis, self.held_out_rows),
            Section([remark(*caveats)]),
        ]

    def _verdict(self, form: str) -> str:
        """Return the verdict in words, with its figures in the format `form`."""
        overall, side, p = self.overall, "larger" if self.largest else "smaller", findings.p_text(self.p_value)
        even = f"{overall.value:{form}} (95% interval {overall.low:{form}} to {overall.high:{form}})"
        if not any(self.condition.terms):
            return f"No condition stands out. The effect looks even, at {even}."
        if self.is_confirmed:
            return f"The effect is {side} there, and that is unlikely to be chance ({p})."
        if math.isnan(self.difference.value):
            return f"Too few rows were held out to tell if the effect is {side} there. Overall it is {even}."
        return f"No difference is confirmed ({p}), so the condition could be chance. The effect may be even, at {even}."


def find_effect(
    frame: Any,
    outcome: Any,
    treatment: Any,
    mu: float = 0.2,
    *,
    propensity: Any = None,
    confirm: float | None = 0.3,
    largest: bool = True,
    treated: Any = None,
    event: Any = None,
    sample_weight: Any = None,
    groups: Any = None,
    condition_on: Any = None,
    k: int = 3,
    max_terms: int = 4,
    random_state: int = 0,
) -> TableEffect:
    """Find a readable condition, on at least a share `mu` of a table, where a treatment raises the outcome most.

    `outcome`, `treatment`, `propensity`, `sample_weight` and `groups` each take the name of a column of the frame, or a
    value for each row.

    Parameters
    ----------
    frame : DataFrame or array
        Its other columns must have been measured before the treatment. All of them serve to predict the outcome.
    outcome : name or (N,) array
        Numbers, or two labels.
    treatment : name or (N,) array
        Two values.
    mu : float
        The share of all the rows' weight to cover.
    propensity : float, name or (N,) array, optional
        The chance of treatment, such as 0.5 for a fair coin. By default it is estimated from the columns.
    confirm : float or None
        The share of the rows whose outcomes are kept from the search, to measure the effects and test them.
    largest : bool
        False looks for the smallest effect, which is where a treatment helps most if a low outcome is good.
    treated, event : labels, optional
        The value that is the treatment, and the label of the outcome that is counted. By default each is the one that
        is not a word such as "control" or "no", or else the later in sorted order. The printed result names both.
    sample_weight : name or (N,) array, optional
    groups : name or (N,) array, optional
        Labels of related rows, such as each pupil's school. A group is kept back whole, and is one observation.
    condition_on : names, optional
        The columns that the condition may use. By default it is every usable one.
    k, max_terms : int
        The most literals in a term, and the most terms in the condition.
    random_state : int
        Chooses the rows that are kept back, and the folds.

    Returns
    -------
    TableEffect

    Raises
    ------
    ValueError
        If an arm has fewer than 20 rows, if a column gives the treatment away, if the arms overlap too little, if the
        rows contradict `propensity`, if an outcome or a treatment is missing, or if a setting is out of its range.

    Examples
    --------
    >>> from torch_clr.datasets import rentals
    >>> flats = rentals(rows=1000)
    >>> flats["renovated"] = flats.index % 2
    >>> flats["rent"] += flats.renovated * (20 + 400 * (flats.district == "campus"))
    >>> found = find_effect(flats, "rent", "renovated", mu=0.1, propensity=0.5)
    >>> print(found.condition, found.is_confirmed, found.inside.low < 420 < found.inside.high)
    district == 'campus' True True
    """
    check_settings(mu, confirm, k, max_terms, random_state)
    if largest not in (True, False):
        raise ValueError(f"largest must be True or False, got {largest!r}")
    roles = {"outcome": outcome, "treatment": treatment, "propensity": propensity}
    study = Study.read(frame, roles | {"sample_weight": sample_weight, "groups": groups}, treated, event, condition_on)
    study.check_assignment(random_state)
    everyone, random = np.ones(len(study.weight), bool), np.random.default_rng(random_state)
    kept_back, searched = split_by_cluster(study.cluster, everyone, confirm or 0, random)
    if (count := len(np.unique(study.cluster[searched]))) < LEAST_ROWS:
        template = "only {count} rows or groups are left to search, and {least} are needed: lower {confirm}"
        raise ArgumentError(template, count=count, least=LEAST_ROWS)
    # The user never sees the models of the outcome and of the treatment, so their notices would only puzzle.
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        effects, sign = RowEffects.of(study, searched, random_state), 1 if largest else -1
        scores = sign * effects.scores(searched, random_state)

    condition, inside = _best_condition(study, scores, searched, mu, k, max_terms, random_state)
    is_kept = np.isin(np.arange(len(inside)), kept_back)
    overall = effects.mean_on(is_kept if study.chance is None and is_kept.any() else everyone)
    within, without = effects.mean_on(is_kept & inside), effects.mean_on(is_kept & ~inside)
    return TableEffect(
        condition=condition,
        coverage=float(np.average(inside, weights=study.weight)),
        inside=within.estimate(),
        outside=without.estimate(),
        difference=(within - without).estimate(),
        overall=overall.estimate(),
        p_value=(within - without).p_value(sign),
        held_out_rows=int((is_kept & inside).sum()),
        largest=bool(largest),
        outcome=study.outcome_text,
        treatment=study.treatment_text,
        is_observational=study.chance is None,
        _coding=study.coding,
    )


def _best_condition(
    study: Study, scores: np.ndarray, searched: np.ndarray, mu: float, k: int, max_terms: int, seed: int
) -> tuple[Condition, np.ndarray]:
    """Return the condition with the highest mean `scores` that the rows `searched` support, and its (N,) mask.

    `searched` holds indices. Scores are so noisy that the slice with the highest mean is often a lucky part of the real
    one. So wider and shorter slices compete with it. Of those whose mean is about as high, the winner has the largest
    squared z-score against the overall mean, less a penalty for each literal: what the best of all literals would gain
    by chance.
    """
    columns, x = study.coding.columns, study.coding.tensors(study.frame)[0]
    search = partial(covering_condition, x, scores, study.weight, searched, columns=columns, seed=seed)
    conditions = [search(mu, k=k, max_terms=max_terms)]
    _, *others = product(dict.fromkeys([(k, max_terms), (min(k, 2), 1)]), _WIDER)
    with reported_by_caller():
        conditions += [search(factor * mu, k=length, max_terms=terms) for (length, terms), factor in others]
    holds = np.array([each(x).numpy() for each in conditions])

    weight, cluster = study.weight[searched] / study.weight[searched].sum(), study.cluster[searched]
    centred, mass = scores[searched] - weight @ scores[searched], holds[:, searched] * weight
    shares = mass / mass.sum(1, keepdims=True)
    # Rows with one label may err together, which makes every mean less certain than its rows would.
    variance = np.square(np.bincount(cluster, weight * centred)).sum() / (weight @ weight)

    def z_score(contrasts: np.ndarray) -> np.ndarray:
        errors = np.sqrt(variance * np.square(contrasts).sum(1))
        return np.divide(contrasts @ centred, errors, out=np.zeros(len(errors)), where=errors > 1e-9 * variance**0.5)

    literals = np.array([sum(map(len, each.terms)) for each in conditions])
    gains = z_score(shares - weight) ** 2 - 2 * math.log(_CUTS * len(columns)) * literals
    # That all rows are alike is for the rows that were kept back to say, so the condition that always holds comes last.
    is_eligible = (z_score(shares[0] - shares) <= _ALLOWANCE) & (literals > 0)
    best = int(np.where(is_eligible, gains, -np.inf).argmax())
    return conditions[best], holds[best]
