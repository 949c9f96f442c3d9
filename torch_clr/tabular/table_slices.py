"""Find the slice of a frame with the highest or lowest mean cost, and measure it on rows that were kept back."""

import math
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch

from torch_clr.rules.condition import Condition
from torch_clr.search import slices
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_count, require_seed, require_share
from torch_clr.tabular.coding.chunks import Relations, as_frame, read_series, read_weight
from torch_clr.tabular.coding.coded import Evidence
from torch_clr.tabular.coding.kinds import read_numbers, refuse
from torch_clr.tabular.coding.schema import Coding
from torch_clr.tabular.model.measures import Estimate
from torch_clr.tabular.present import findings
from torch_clr.tabular.present.document import Section
from torch_clr.tabular.validation.estimates import UNKNOWN, Mean, share_estimate
from torch_clr.tabular.validation.related import near_copies

LEVEL = 0.025  # of a one-sided test, to match an end of a 95% interval
_PERMUTATIONS = 1999


class HeldOutFinding:
    """What `TableSlice` and `TableEffect` share: a `condition` on a frame, and its test on held-out rows."""

    condition: Condition
    p_value: float
    _coding: Coding

    @property
    def is_confirmed(self) -> bool:
        """Whether the held-out rows show a difference: `p_value` is at most 0.025. Otherwise it could be chance."""
        return self.p_value <= LEVEL

    def covers(self, frame: Any) -> np.ndarray:
        """Return the (N,) mask of the frame's rows on which the condition holds.

        Only the condition's columns are needed, and an absent one raises a `ValueError`.
        """
        return self.condition(self._coding.tensors(frame, self.condition.named().names)[0]).numpy()


@public("torch_clr.tabular")
@dataclass(frozen=True, eq=False)
class TableSlice(HeldOutFinding):
    """A slice of a table, and what the held-out rows say of it. Printing it gives the findings in words.

    Attributes
    ----------
    condition : Condition
    mean, overall, coverage : float
        On all rows: the slice's mean cost, everyone's mean cost, and the slice's share of the weight. Most of those
        rows chose the slice, so `mean` overstates the difference.
    held_out : Estimate
        The slice's mean cost on the rows that were kept back, with its 95% interval. It is NaN if there are none.
    held_out_rows : int
        How many of those rows the slice has.
    p_value : float
        Of a one-sided permutation test, on the held-out rows, of the slice's mean against that of the others.
    worst : bool
        Whether the search was for the highest mean.
    """

    condition: Condition
    mean: float
    overall: float
    coverage: float
    held_out: Estimate
    held_out_rows: int
    p_value: float
    worst: bool
    _coding: Coding = field(repr=False)

    def __str__(self) -> str:
        held_out, form = self.held_out, self._form
        lines = [
            f"{'Highest' if self.worst else 'Lowest'} mean cost: {self.condition}",
            f"It holds on {self.coverage:.1%} of the rows. The mean cost of all rows is {self.overall:{form}}.",
        ]
        if self.held_out_rows < 2:
            lines.append(f"Its own is {self.mean:{form}}. Too few of its rows were held out to tell if that is chance.")
            return "\n".join(lines)
        lines.append(
            f"On its {self.held_out_rows:,} held-out rows it is {held_out.value:{form}} "
            f"(95% interval {held_out.low:{form}} to {held_out.high:{form}})."
        )
        verdict = "is unlikely to be" if self.is_confirmed else "could be"
        return "\n".join([*lines, f"The difference {verdict} chance ({findings.p_text(self.p_value)})."])

    @property
    def _form(self) -> str:
        """The format with three digits of the interval's width or, without one, of the gap to the overall mean."""
        width = self.held_out.high - self.held_out.low
        return findings.figure_format(width if width > 0 else abs(self.mean - self.overall) or 1, 3)

    def _sections(self) -> list[Section]:
        """Return the sections of the slice's report."""
        means = {"the slice": self.held_out, "all rows": replace(UNKNOWN, value=self.overall)}
        return [
            findings.verdict_section(str(self).splitlines()[-1], self.is_confirmed),
            findings.condition_section("The slice", self.condition, self.coverage),
            findings.estimates_section("mean cost", means, self._form, "The slice's mean comes", self.held_out_rows),
        ]


def find_slice(
    frame: Any,
    costs: Any,
    mu: float = 0.1,
    *,
    confirm: float | None = 0.3,
    worst: bool = True,
    sample_weight: Any = None,
    groups: Any = None,
    condition_on: Any = None,
    k: int = 3,
    max_terms: int = 4,
    random_state: int = 0,
) -> TableSlice:
    """Find a readable condition, on at least a share `mu` of a table, where the mean cost is highest or lowest.

    Parameters
    ----------
    frame : DataFrame or array
        Copies and near copies of a row are kept back together, and count as one observation.
    costs : (N,) array
        Any finite number for each row, in the frame's order, such as the loss of a model that was not trained on it.
    mu : float
        The share of all the rows' weight to cover.
    confirm : float or None
        The share of the rows whose costs are kept from the search, to measure the slice and test it.
    worst : bool
        False looks for the lowest mean.
    sample_weight : (N,) array, optional
    groups : (N,) array, optional
        Labels of other related rows, such as each row's customer. A group is treated as copies are.
    condition_on : names, optional
        The columns that the condition may use. By default it is every usable one.
    k, max_terms : int
        The most literals in a term, and the most terms in the condition.
    random_state : int
        Chooses the held-out rows.

    Returns
    -------
    TableSlice

    Raises
    ------
    ValueError
        If a cost or a weight is not finite, their number is not the frame's, no column is usable, or a setting is out
        of its range.

    Examples
    --------
    >>> from torch_clr.datasets import rentals
    >>> flats = rentals(rows=600)
    >>> found = find_slice(flats, flats.district == "campus", mu=0.1)
    >>> print(found.condition, found.held_out.value, found.is_confirmed)
    district == 'campus' 1.0 True
    """
    check_settings(mu, confirm, k, max_terms, random_state)
    coding = Coding.of(frame, condition_on=condition_on, regress_on=[])
    x, random = coding.tensors(frame)[0], np.random.default_rng(random_state)
    cells = read_series(from_tensor(costs), "costs", as_frame(frame).index)
    cost, weight = read_numbers(cells, ", and a cost must be one"), read_weight(from_tensor(sample_weight), cells.index)
    refuse(cells, np.isnan(cost), "but a cost must not be missing: drop such rows first")
    cluster = clusters_of(coding, frame, cost, groups)
    kept_back, searched = split_by_cluster(cluster, weight > 0, confirm or 0, random)
    if not len(searched):
        raise ValueError("the table has no rows whose weight is above zero")

    settings: dict[str, Any] = {"columns": coding.columns, "worst": worst, "k": k, "max_terms": max_terms}
    condition = covering_condition(x, cost, weight, searched, mu, seed=random_state, **settings)
    inside = condition(x).numpy()
    mean, overall = (float(np.average(cost, weights=each)) for each in (weight * inside, weight))
    coverage, own = float(np.average(inside, weights=weight)), kept_back[inside[kept_back]]
    estimate = share_estimate if np.isin(cost, (0, 1)).all() else _mean_estimate
    held_out = estimate(cost[own], weight[own], cluster[own])
    values = (cost if worst else -cost)[kept_back]
    p_value = _p_value(values, weight[kept_back], inside[kept_back], cluster[kept_back], random)
    return TableSlice(condition, mean, overall, coverage, held_out, len(own), p_value, worst, coding)


def check_settings(mu: float, confirm: float | None, k: int, max_terms: int, random_state: int) -> None:
    """Raise a ValueError if one of the settings that `find_slice` and `find_effect` share is out of its range."""
    require_share("mu", mu)
    require_seed("random_state", random_state)
    require_count("k", k)
    require_count("max_terms", max_terms)
    if confirm is not None and not (isinstance(confirm, Real) and 0 < float(confirm) < 1):
        raise ValueError(f"confirm must be a share in (0, 1), or None, got {confirm!r}")


def from_tensor(values: Any) -> Any:
    """Return a tensor, such as a model's losses, as a NumPy array. Anything else is returned as it is."""
    if not isinstance(values, torch.Tensor):
        return values
    return (values.double() if values.is_floating_point() else values).numpy(force=True)


def covering_condition(
    x: torch.Tensor, cost: np.ndarray, weight: np.ndarray, searched: np.ndarray, mu: float, **settings: Any
) -> Condition:
    """Return the condition of the best slice among the rows at the indices `searched`.

    The search is repeated for a larger share until the condition covers `mu` of the weight of all rows. If none does,
    the condition always holds. The `settings`, which must include `columns`, go to `slices.find_slice`.
    """
    asked, step = float(mu), 1
    costs, weights = torch.tensor(cost[searched]), torch.tensor(weight[searched])
    while asked < 1:
        found = slices.find_slice(x[searched], costs, asked, sample_weight=weights, **settings)
        coverage = float(np.average(found.condition(x).numpy(), weights=weight))
        if coverage >= mu * (1 - 1e-9):
            return found.condition
        # Only the cells of the held-out rows have a say in this, so their costs stay unseen.
        asked, step = max(float(found.coverage), asked) + step * (mu - coverage), 2 * step
    return Condition([[]], settings["columns"])


def clusters_of(coding: Coding, frame: Any, values: np.ndarray, groups: Any = None) -> np.ndarray:
    """Return (N,) labels from 0 that related rows share: their `groups` if given, or else their copies and near copies.

    `values` are what is measured on each row, such as its cost. Rows with other values are no copies.
    """
    if (given := Relations.read(pd.RangeIndex(len(values)), groups, None).group_codes()) is not None:
        return given
    schema = coding.schema
    cells = schema.code(schema.align(frame))
    if (copies := near_copies(cells, values)) is not None:
        return copies
    is_categorical = all(each.categorical for each in schema.columns)
    return Evidence.of(cells, values, np.ones(len(values)), None, is_categorical).original


def split_by_cluster(
    cluster: np.ndarray, counted: np.ndarray, share: float, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Split the rows in the mask `counted`, and return the indices of those to keep back and of those to search.

    A random `share` of the clusters is kept back.
    """
    order = random.permutation(np.unique(cluster[counted]))
    is_kept = np.isin(cluster, order[: int(share * len(order))])
    return np.flatnonzero(counted & is_kept), np.flatnonzero(counted & ~is_kept)


def _mean_estimate(values: np.ndarray, weight: np.ndarray, cluster: np.ndarray) -> Estimate:
    """Return the weighted mean with Student's 95% interval, widened towards the skew by the Cornish–Fisher term.

    Each `cluster` is one observation. With fewer than two, the ends of the interval are NaN.
    """
    values, weight = _cluster_means(values, weight, cluster)
    if len(values) < 2:
        return Estimate(float(values[0]), math.nan, math.nan) if len(values) else UNKNOWN
    mean = Mean.of(values, weight)
    if not mean.standard_error:
        return Estimate(mean.value, mean.value, mean.value)
    margin, scores = mean.margin(0.975), weight / weight.sum() * (values - mean.value) / mean.standard_error
    shift = mean.standard_error * float((scores**3).sum()) * (2 * 1.96**2 + 1) / 6
    return Estimate(mean.value, mean.value - margin + min(shift, 0), mean.value + margin + max(shift, 0))


def _cluster_means(values: np.ndarray, weight: np.ndarray, cluster: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each cluster's weighted mean and its weight."""
    _, first, place = np.unique(cluster, return_index=True, return_inverse=True)
    mass = np.bincount(place, weight)
    return values[first] + np.bincount(place, weight * (values - values[first][place])) / mass, mass


def _p_value(
    values: np.ndarray, weight: np.ndarray, inside: np.ndarray, cluster: np.ndarray, random: np.random.Generator
) -> float:
    """Return the permutation p-value, by Welch's t, for a higher mean in the mask `inside` than on the other rows.

    A cluster's rows on one side move together. If a cluster has rows on both sides, the test is conservative. The
    result is 1 if either side has fewer than two clusters.
    """
    parts = 2 * cluster + inside
    (values, weight), inside = _cluster_means(values, weight, parts), np.unique(parts) % 2 == 1
    count = int(inside.sum())
    if min(count, len(inside) - count) < 2 or not np.ptp(values):
        return 1.0
    values, weight = (values - values.mean()) / np.ptp(values), weight / weight.mean()
    table = np.stack([weight, weight * values, weight**2, weight**2 * values, (weight * values) ** 2], 1)
    drawn = (table[random.choice(len(table), count, replace=False, shuffle=False)].sum(0) for _ in range(_PERMUTATIONS))
    sums = np.array([table[inside].sum(0), *drawn])
    mass, total, squares, mixed, second = np.stack([sums, table.sum(0) - sums]).transpose(2, 0, 1)
    means = total / mass
    variances = (second - 2 * means * mixed + means**2 * squares) / mass**2
    welch = (means[0] - means[1]) / np.sqrt(variances.sum(0).clip(min=1e-12 * values.var()))
    return float(np.mean(welch >= welch[0] - 1e-6 * abs(welch[0])))
