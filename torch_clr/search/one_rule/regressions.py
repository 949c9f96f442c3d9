"""What every stage of the search for one rule is given.

`SearchPolicy` has the settings. `Design` is the least-squares problem on which pairs of literals are rated and starting
equations are found.
"""

from dataclasses import dataclass, fields

import torch
from torch import Tensor

from torch_clr.equations.generalised import Generalised
from torch_clr.equations.intercept import Origin
from torch_clr.equations.outliers import column_units
from torch_clr.equations.protocol import Equation, effective_rows, predictions, shares_of, weighted_mean
from torch_clr.losses import PenalisedFit, TermLosses, gram, homogeneous, least_squares
from torch_clr.search.bins import ConditionBatch, Ranked
from torch_clr.search.one_rule.objectives import RuleFit
from torch_clr.search.problems import some_rows
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_count, require_positive
from torch_clr.support.tensors import summed_by

_LEAST_COUNTS = {"bins": 8, "max_columns": 2, "max_start_predictors": 2}

_FARTHEST = 4000.0  # in units of its column: a cell counts for no more, since sums are taken in float32
_SAMPLE = 256  # the rows from which the origin comes

NEAR_COPY = 0.8  # the Jaccard index of the rows of two conditions from which only the better one is kept


@public("torch_clr")
@dataclass(frozen=True, kw_only=True)
class SearchPolicy:
    """How much work the search on real columns does, which of its stages run, and what a literal must earn.

    Parameters
    ----------
    bins : int
        The number of quantiles of a numeric column at which thresholds are tried, and of single categories.
    max_columns : int
        Of more columns than this, the search keeps those whose single literals fit best.
    max_start_predictors : int
        Of more predictors than this, the pairs and the starting equations see only the most important.
    pair_work : float
        About the most arithmetic operations for fitting all pairs of literals. Past it, only the best columns pair up.
    afresh : bool
        If False, a call with a `start` skips the pairs and the starting equations, which is quicker.
    term_points, group_points : int
        How many starting equations are the best terms' own fits, and how many are shared by categories of one column.
    trimmed_terms : int
        How many terms get a trimmed fit, on the half of their rows that fit best. The best such fit is one more start.
    refits : int
        How often the cover of a whole regime, or for the objective "gain", is repeated with the fit on its own rows.
    smoothing : bool
        Whether to cover for each row's expected error, which a boosted forest estimates. If False, the search ends at
        the best cover for the observed errors, which overfits more.
    regimes : bool
        Whether a condition may widen past μ to all the rows on which its equation holds.
    raw_charge, smooth_charge, gain_charge : float
        The penalty for each literal in a cover for the observed errors, for the expected errors, and for the objective
        "gain". Larger ones give shorter conditions. The unit is 1/√(covered rows), which is about the relative standard
        error of a mean cost.

    Raises
    ------
    ValueError
        If a setting is out of its range.
    """

    bins: int = 32
    max_columns: int = 64
    max_start_predictors: int = 32
    pair_work: float = 5e9
    afresh: bool = True
    term_points: int = 1
    group_points: int = 2
    trimmed_terms: int = 128
    refits: int = 1
    smoothing: bool = True
    regimes: bool = True
    raw_charge: float = 0.25
    smooth_charge: float = 0.25
    gain_charge: float = 0.5

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            if each.type is int:
                require_count(each.name, value, _LEAST_COUNTS.get(each.name, 0))
            elif each.type is float:
                require_positive(each.name, value)
            elif value not in (True, False):
                raise ValueError(f"{each.name} must be True or False, got {value!r}")


@dataclass(frozen=True, eq=False)
class Design:
    """A standardised design matrix with few predictors, whose least squares stands in for the user's equation.

    For a GLM, that least squares is one IRLS step from the fit on all rows.

    Attributes
    ----------
    values : (B, N, D + 1)
        `[-z, y]`. For a family, `z` is the working response, and each row is multiplied by the root of its curvature.
    basis : (B, d, D)
        Maps coefficients on these predictors to coefficients on the user's.
    spread : (B,)
        The unit of the target.
    residuals, deviance : (B, N)
        Each row's absolute residual and its deviance under the fit on all rows, in that unit.
    """

    values: Tensor
    basis: Tensor
    origin: Origin
    spread: Tensor
    residuals: Tensor
    deviance: Tensor

    @classmethod
    def of(cls, equation: Equation, y: Tensor, z: Tensor, weight: Tensor, offset: Tensor | None, most: int) -> "Design":
        """Build the design from (B, N, d) `y` and (B, N) `z`, with at most `most` of the equation's `plain_predictors`.

        If predictors are left out, one column holds their joint contribution to the fit on all rows.
        """
        dim, deviance, curvature = y.shape[-1], None, None
        plain = list(equation.plain_predictors(dim))
        basis = torch.eye(dim, dtype=y.dtype, device=y.device).expand(len(y), -1, -1)
        if len(plain) < dim or isinstance(equation, Generalised):
            overall = equation.rough()(y, z, weight, **({} if offset is None else {"offset": offset}))
            if len(plain) < dim:
                basis = _with_the_rest(basis[..., plain], overall)
            if isinstance(equation, Generalised):
                shift = 0 if offset is None else offset
                linear = predictions(y[:, None], overall[:, None])[:, 0] + shift
                deviance, (z, curvature) = equation.family.deviance(linear, z), equation.family.working(linear, z)
                z = z - shift

        counted = (weight > 0).sum(-1, keepdim=True)
        rows = some_rows(_SAMPLE * 2**10, _SAMPLE, y.device) * counted // (_SAMPLE * 2**10)
        rows = (weight <= 0).argsort(dim=-1, stable=True).gather(1, rows)
        origin = Origin.of(y.take_along_dim(rows[..., None], 1), z.gather(1, rows))
        y, z = origin.moved(y, z)
        values = torch.cat([-z[..., None], y @ basis if len(plain) < dim else y], -1)
        if curvature is not None:
            # A row that is left out may lie so far from the fit that its step overflows.
            values = (values * curvature.sqrt()[..., None]).nan_to_num()
        scale = column_units(values, shares_of(weight))
        values = (values / scale).clamp(-_FARTHEST, _FARTHEST)
        basis, spread = basis * (scale[..., :1] / scale[..., 1:]), scale[:, 0, 0]
        if len(plain) > most:
            choice = _most_important(values, weight, (origin.intercept[..., None] & (basis != 0)).any(1), most)
            values, basis = torch.cat([values[..., :1], values[..., 1:] @ choice], -1), basis @ choice
        residuals = (values @ homogeneous(least_squares(gram(values, weight)))[..., None])[..., 0].abs()
        deviance = residuals.square() if deviance is None else deviance / spread[:, None].square()
        return cls(values, basis, origin, spread, residuals, deviance.where(weight > 0, 0))

    def losses(self, weight: Tensor, covered: Tensor) -> TermLosses:
        """Return the design's loss matrices on each of (B, S, N) sets of rows, given the (B, N) sample `weight`."""
        weight = covered * weight[:, None]
        return TermLosses.from_sums(gram(self.values[:, None], weight), weight.sum(-1))

    def restored(self, points: Tensor) -> Tensor:
        """Convert (B, S, D) coefficients on the design to (B, S, d) coefficients on the user's own predictors."""
        return self.origin.for_each().restored(points @ self.basis.mT)


def _most_important(values: Tensor, weight: Tensor, intercept: Tensor, most: int) -> Tensor:
    """Return a (B, D, most) matrix that reduces the D predictors in `values`, which holds `[-z, y]`, to `most`.

    Its columns pick the `intercept` and the predictors with the largest ridge coefficients. The last column is the
    other predictors' joint part in that ridge fit.
    """
    eye = torch.eye(values.shape[-1] - 1, dtype=values.dtype, device=values.device)
    fit = PenalisedFit(gram(values, weight), eye.diagonal()).coefficients
    kept = fit.abs().round(decimals=9).masked_fill(intercept, torch.inf).argsort(descending=True, stable=True)
    return _with_the_rest(eye[kept[:, : most - 1]].mT, fit)


def _with_the_rest(choice: Tensor, fit: Tensor) -> Tensor:
    """Return the (B, d, j) one-hot `choice` of predictors with one more column.

    That column holds the (B, d) coefficients `fit`, with 0 for the chosen predictors.
    """
    return torch.cat([choice, (fit * (1 - choice.sum(-1)))[..., None]], -1)


@dataclass(frozen=True, eq=False)
class FittedConditions:
    """S conditions for each of B problems, with the `fit` of an equation on each one's rows.

    Attributes
    ----------
    starts : (B, S, D)
        The coefficients on the `Design` from which the search for each condition began.
    valid : (B, S) bool
        False for a place that only pads the batch.
    """

    conditions: ConditionBatch
    fit: RuleFit
    starts: Tensor
    valid: Tensor


def related_rows(labels: Tensor | None, weight: Tensor, residuals: Tensor) -> tuple[Tensor | None, Tensor]:
    """Return each row's (B, N) block of related rows, or None without `labels`, and the (B,) effective sample size.

    With `labels`, that size is divided by the design effect: it falls where the sizes of the absolute `residuals` are
    correlated within a block.
    """
    rows = effective_rows(shares_of(weight))[..., 0]
    if labels is None:
        return None, rows
    ranked = Ranked.of(labels[:, None], weight, torch.ones_like(labels[:, :1], dtype=torch.bool))
    # A lone block can't be held out, since nothing would be left to fit. Its rows then stand for themselves.
    blocks = ranked.rank[:, 0].where(ranked.count > 1, (weight > 0).cumsum(-1))
    roots = residuals.sqrt()
    offsets = weight * (roots - weighted_mean(roots, weight))
    by_block = summed_by(blocks, offsets, offsets.shape[1] + 2)
    return blocks, rows / (by_block.square().sum(-1) / offsets.square().sum(-1)).nan_to_num(1).clamp(min=1)


def dissimilar_sets(
    covered: Tensor, weight: Tensor, among: Tensor, overlap: float | Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Choose in order up to `count` of (B, S, N) sets of rows, passing over near copies of those already chosen.

    Only sets in the mask `among` are chosen. A near copy has a Jaccard index of at least `overlap`, which may differ by
    set, (S,). Returns the (B, count) indices, and the mask of those that are no padding.
    """
    members = covered.double()
    shared = members * weight[:, None] @ members.mT
    own = shared.diagonal(dim1=1, dim2=2)
    unlike = shared * (1 + 1e-12) < overlap * (own[:, None] + own[..., None] - shared)
    problem, places, real = torch.arange(len(own), device=own.device), [], []
    for _ in range(count):
        found, place = among.max(-1)
        among = among & unlike[problem, place]
        places.append(place)
        real.append(found)
    return torch.stack(places, -1), torch.stack(real, -1)
