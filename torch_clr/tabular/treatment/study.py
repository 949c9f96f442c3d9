"""Read the rows of an experiment or of an observational study, and refuse one that can't show a treatment's effect."""

import warnings
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch

from torch_clr.rules.columns import level_text
from torch_clr.rules.named import value_text
from torch_clr.search.slices import find_slice
from torch_clr.support.notices import ArgumentError, FitWarning, listing, reported_by_caller, unknown_column
from torch_clr.tabular.coding.chunks import Relations, as_frame, has_names, read_series, read_weight
from torch_clr.tabular.coding.kinds import plain, read_numbers, refuse
from torch_clr.tabular.coding.schema import Coding
from torch_clr.tabular.table_slices import clusters_of, from_tensor

LEAST_ROWS = 20  # of each arm
# A row lacks overlap if its chance of one arm is below this share of that arm's usual chance. A study may have up to
# the second share of such rows.
RARE, MOST_WITHOUT_OVERLAP = 0.04, 0.1
_BEYOND_CHANCE = 5.5  # standard errors, which allows for the many conditions that are tried
# Words for the label that is not the treatment, or not the event.
_NEGATIVE = {"0", "f", "n", "no", "non", "none", "not", "off", "false", "without"}
_NEGATIVE |= {"baseline", "control", "ctrl", "holdout", "placebo", "untreated"}


@dataclass(frozen=True, eq=False)
class Study:
    """The N rows of an experiment or an observational study, all of positive weight.

    `frame` has the table's columns other than the outcome, the treatment and those with another role.

    Attributes
    ----------
    outcome, treated : (N,) float, (N,) bool
        An outcome that `has_events` is 0 or 1.
    chance : (N,) or None
        Each row's chance of treatment, if it is known.
    cluster : (N,)
        Labels that related rows share.
    outcome_text, treatment_text : str
        The two in words, such as "churn == 'yes'" and "arm == 'offer', against 'control'".
    """

    frame: pd.DataFrame
    coding: Coding
    outcome: np.ndarray
    treated: np.ndarray
    chance: np.ndarray | None
    weight: np.ndarray
    cluster: np.ndarray
    has_events: bool
    outcome_text: str
    treatment_text: str

    @classmethod
    def read(cls, table: Any, roles: dict[str, Any], treated: Any, event: Any, condition_on: Any) -> "Study":
        """Check the arguments of `find_effect`, and return its rows of positive weight as a `Study`.

        `roles` maps "outcome", "treatment", "propensity", "sample_weight" and "groups" each to a column's name, to (N,)
        values or to None. `treated` and `event` are the labels that the user chose, or None.
        """
        frame = as_frame(table)
        cells = {role: _cells(frame, role, given) for role, given in roles.items() if given is not None}
        names = [given for given in roles.values() if isinstance(given, str)]
        if len(set(names)) < len(names):
            raise ValueError(f"column {max(names, key=names.count)!r} is given for two roles")
        if not {"outcome", "treatment"} <= cells.keys():
            raise ValueError("outcome and treatment must each be a column's name, or a value for each row")
        outcome, treatment = cells["outcome"], cells["treatment"]
        if has_names(table):
            # Values that were taken from the frame leave their column behind, which must not enter a condition.
            names += [name for name, column in frame.items() if _tell_the_same(column, outcome)]
            own = (cells[role] for role in ("treatment", "groups") if role in cells)
            names += [each.name for each in own if each.name in frame and _tell_the_same(frame[each.name], each)]
        weight = read_weight(cells.get("sample_weight"), frame.index)
        frame, cells = frame.drop(columns=names)[weight > 0], {role: each[weight > 0] for role, each in cells.items()}

        is_treated, label, other = two_valued(cells["treatment"], "treated", treated)
        treatment_text = f"{treatment.name} == {value_text(label)}, against {value_text(other)}"
        values, outcome_text = _outcome(cells["outcome"], event)
        coding = Coding.of(frame if has_names(table) else frame.to_numpy(), condition_on=condition_on, regress_on=[])
        groups = Relations.read(frame.index, cells.get("groups"), None).groups
        # Copies have one outcome and one treatment.
        cluster = clusters_of(coding, frame, values + 2 * np.ptp(values) * is_treated, groups)
        if (least := min(len(np.unique(cluster[arm])) for arm in (is_treated, ~is_treated))) < LEAST_ROWS:
            needed = f"{LEAST_ROWS} distinct {'rows' if groups is None else 'groups'}"
            raise ValueError(f"each arm of the treatment needs at least {needed}, but one has {least}")
        chance = None if "propensity" not in cells else _chances(cells["propensity"])
        has_events = bool(np.isin(values, (0, 1)).all())
        rows = values, is_treated, chance, weight[weight > 0], cluster
        return cls(frame, coding, *rows, has_events, outcome_text, treatment_text)

    @property
    def treated_share(self) -> float:
        return float(np.average(self.treated, weights=self.weight))

    def lacks_overlap(self, chance: np.ndarray | float) -> np.ndarray:
        """Return whether each chance of treatment leaves almost no rows of one arm to compare with."""
        return np.minimum(chance / self.treated_share, (1 - chance) / (1 - self.treated_share)) < RARE

    def check_assignment(self, seed: int) -> None:
        """Raise a ValueError if a condition marks rows of nearly one arm only, or rows whose known chances are wrong.

        No outcome is read, so the rows that are kept back stay fit to confirm.
        """
        expected = np.full(len(self.weight), self.treated_share) if self.chance is None else self.chance
        if self.chance is not None and self._is_beyond_chance(expected, self.weight):
            template = (
                "{share:.1%} of the rows have {treatment}, but {propensity} expects {mean:.1%}: correct it, choose the "
                "other label with {treated}, or leave it out to have it estimated"
            )
            mean, treatment = np.average(expected, weights=self.weight), self.treatment_text.rpartition(", against")[0]
            raise ArgumentError(template, share=self.treated_share, treatment=treatment, mean=mean)
        with warnings.catch_warnings(action="ignore", category=FitWarning), reported_by_caller():
            coding = Coding.of(self.frame, regress_on=[])
            x, excess = coding.tensors(self.frame)[0], torch.tensor(self.treated - expected)
            costs, weight = torch.stack([excess, -excess]), torch.tensor(self.weight)
            search = partial(find_slice, columns=coding.columns, k=2, max_terms=1, seed=seed)
            found = search(x, costs, MOST_WITHOUT_OVERLAP, sample_weight=weight)
        for place, inside in enumerate(found.covers(x).numpy()):
            if self._is_beyond_chance(expected, self.weight * inside):
                self._refuse_rows(str(found[place].condition), inside, expected)

    def _refuse_rows(self, condition: str, inside: np.ndarray, expected: np.ndarray) -> None:
        """Raise a ValueError if the rows `inside` the `condition` lack overlap, or contradict the known chances.

        The caller has found that their treated share differs from the `expected` (N,) chances. If the chances are to be
        estimated and the rows do overlap, nothing is raised.
        """
        share, mean = (np.average(each[inside], weights=self.weight[inside]) for each in (self.treated, expected))
        others = np.average(self.treated[~inside], weights=self.weight[~inside]) if not inside.all() else share
        if self.lacks_overlap(share) and self.lacks_overlap(others):
            raise ValueError(
                f"`{condition}` gives the treatment away, so no rows can be compared: leave that column out"
            )
        where = f"where {condition}, {share:.1%} of the {inside.sum():,} rows are treated"
        if self.lacks_overlap(share):
            raise ValueError(
                f"there is too little overlap: {where}, so no effect can be measured there. Drop those rows, or leave "
                "out a column that was measured after the treatment"
            )
        if self.chance is not None:
            template = (
                "{where}, but {propensity} expects {mean:.1%}. Leave out a column that was measured after the "
                "treatment, give {groups} if whole groups were treated, or omit {propensity} to have it estimated"
            )
            raise ArgumentError(template, where=where, mean=mean)

    def _is_beyond_chance(self, expected: np.ndarray, weight: np.ndarray) -> bool:
        """Return whether the rows with these weights are treated far more or less often than `expected`."""
        excess = np.bincount(self.cluster, weight * (self.treated - expected))
        deviation = np.bincount(self.cluster, weight * np.sqrt(expected * (1 - expected)))
        # With a rare arm, each of the two variances is far too small on one side.
        return bool(excess.sum() ** 2 > _BEYOND_CHANCE**2 * max(excess @ excess, deviation @ deviation))


def two_valued(cells: pd.Series, argument: str, chosen: Any) -> tuple[np.ndarray, Any, Any]:
    """Return the (N,) mask of the cells that have the `chosen` one of two labels, that label, and the other.

    By default it is the label that is not a word such as "no" or "control", or else the later one in sorted order.
    `argument` is the name under which the user chooses.
    """
    refuse(cells, cells.isna().to_numpy(), "but it must not be missing: drop such rows first")
    # Categories that are not ordered may be listed as the rows brought them, which must not choose the label.
    is_unordered = isinstance(cells.dtype, pd.CategoricalDtype) and not cells.dtype.ordered
    codes, distinct = pd.factorize(cells.astype(object) if is_unordered else cells, sort=True)
    labels = [plain(label) for label in distinct]
    if len(labels) != 2:
        raise ValueError(f"{cells.name!r} must have two values, but has {len(labels):,}: {listing(labels)}")
    texts = [level_text(label).casefold() for label in labels]
    if chosen is None:
        first, second = (bool(_NEGATIVE & set(text.replace("_", " ").replace("-", " ").split())) for text in texts)
        place = 0 if second and not first and isinstance(labels[0], str) else 1
    elif chosen in labels or level_text(chosen).casefold() in texts:
        place = labels.index(chosen) if chosen in labels else texts.index(level_text(chosen).casefold())
    else:
        template = f"{{{argument}}} must be one of {{labels}}, got {{chosen!r}}"
        raise ArgumentError(template, labels=listing(labels), chosen=chosen)
    return codes == place, labels[place], labels[1 - place]


def _cells(frame: pd.DataFrame, role: str, given: Any) -> pd.Series:
    """Return the values of one `role` as a series, `given` a column's name, (N,) values or a single number."""
    if isinstance(given, str):
        if given not in frame:
            raise ValueError(unknown_column(given, frame.columns, role))
        return frame[given]
    if role in ("propensity", "sample_weight") and isinstance(given, Real):
        given = np.full(len(frame), given)
    return read_series(from_tensor(given), role, frame.index).rename(str(getattr(given, "name", None) or role))


def _tell_the_same(column: pd.Series, values: pd.Series) -> bool:
    """Return whether a column ranks the rows just as `values` do or, for two values, in the opposite order.

    The column is then the same quantity under other labels, or on another scale such as a logarithm.
    """
    try:
        own, others = (pd.factorize(each, sort=True)[0] for each in (column, values))
    except TypeError:
        return False
    return np.array_equal(own, others) or (others.max() == 1 and np.array_equal(own, 1 - others))


def _outcome(cells: pd.Series, event: Any) -> tuple[np.ndarray, str]:
    """Return the outcome as (N,) numbers, in which the `event` is 1, and its name as it is printed."""
    if cells.nunique() < 2:
        raise ValueError(f"the outcome {cells.name!r} must vary, but has one value or none")
    if event is not None or (cells.dtype.kind not in "biufm" and cells.nunique() == 2):
        is_event, label, _ = two_valued(cells, "event", event)
        return is_event.astype(float), f"{cells.name} == {value_text(label)}"
    values = read_numbers(cells, ". An outcome is a number, or has two labels")
    refuse(cells, np.isnan(values), "but the outcome must not be missing: drop such rows first")
    return values, str(cells.name)


def _chances(cells: pd.Series) -> np.ndarray:
    chance = read_numbers(cells)
    refuse(cells, ~((chance > 0) & (chance < 1)), "but a chance of treatment must be above 0 and below 1, for overlap")
    return chance
