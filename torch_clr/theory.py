"""The paper's bounds as numbers. Where it writes O(·), the hidden constant is the argument `constant`."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from torch_clr.rows.patterns import Rows
from torch_clr.rules.condition import Condition
from torch_clr.rules.terms import Terms
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_count, require_positive, require_share

__all__ = [
    "SpectralBounds",
    "cover_loss_bound",
    "generalisation_gap",
    "list_regression_rows",
    "sample_size",
    "spectral_bounds",
]


@public("torch_clr.theory")
@dataclass(frozen=True)
class SpectralBounds:
    """How alike the terms of a condition are, in the units of the data.

    Attributes
    ----------
    gradient : float
        An upper bound on S, the spread of the terms' gradients, over the ball of radius r. It is (‖G‖ + 2 r S₀)/√t,
        where G holds the terms' gradients at the centre less their mean.
    covariance : float
        S₀, the spectral norm of the terms' second moments of `y` less their mean, stacked.
    convexity : float
        κ, the least curvature of any term's loss.
    n_terms : int
        t, the number of terms in the condition.
    duplicated_share : float
        μ′, the condition's rows over the total size of all terms.
    """

    gradient: float
    covariance: float
    convexity: float
    n_terms: int
    duplicated_share: float

    def covariance_limit(self, constant: float = 1.0) -> float:
        """Return the largest `covariance` that Theorem 2.3 admits: `constant` · κ√μ′ / (t log(2/μ′)).

        κ is `convexity`, μ′ is `duplicated_share` and t is `n_terms`.

        Returns
        -------
        float
            The limit on `covariance`.

        Raises
        ------
        ValueError
            If `constant` is not positive.
        """
        require_positive("constant", constant)
        share = self.duplicated_share
        return constant * self.convexity * math.sqrt(share) / (self.n_terms * math.log(2 / share))

    def theorem_holds(self, constant: float = 1.0) -> bool:
        """Return whether the losses are strongly convex and `covariance` is within the limit of Theorem 2.3.

        Returns
        -------
        bool
            True if both hold.

        Raises
        ------
        ValueError
            If `constant` is not positive.
        """
        return self.convexity > 0 and self.covariance <= self.covariance_limit(constant)


@torch.no_grad()
def spectral_bounds(
    x: Tensor,
    y: Tensor,
    z: Tensor,
    condition: Condition,
    radius: float,
    *,
    center: Tensor | None = None,
    k: int = 2,
    sample_weight: Tensor | None = None,
) -> SpectralBounds:
    """Measure how alike the losses of the terms of `condition` are, for coefficients within `radius` of `center`.

    `x` is (N, n), `y` (N, d) and `z` (N,). The paper copies each row once for every term of up to `k` literals that
    holds on it, so `k` affects only `duplicated_share`.

    Returns
    -------
    SpectralBounds
        S, S₀ and κ, with the t and μ′ that Theorem 2.3 compares them to.

    Raises
    ------
    ValueError
        If the rows are invalid or a batch, `radius` is not positive, or `condition` has no term or one that holds on no
        row.
    """
    require_positive("radius", radius)
    rows = Rows.of(x, y, z, sample_weight)
    if rows.mass.ndim > 1:
        raise ValueError(f"spectral_bounds takes one problem, got a batch of shape {tuple(rows.mass.shape[:-1])}")
    if not condition.terms:
        raise ValueError("condition must have a term, got False")
    holds = torch.stack([Condition([term])(rows.x) for term in condition.terms])
    good = rows.losses_on(holds)
    if not good.sizes.all():
        raise ValueError(f"every term of condition must hold on some row, got sizes {good.sizes.tolist()}")
    deviations = good.matrices - good.sums().sum(0) / good.sizes.sum()
    slopes = deviations[:, 1:, 0] + (0 if center is None else deviations[:, 1:, 1:] @ center.double())
    covariance = float(torch.linalg.matrix_norm(deviations[:, 1:, 1:].flatten(0, 1), 2))
    curvatures = torch.linalg.eigvalsh(2 * good.matrices[:, 1:, 1:])
    duplicated = Terms.up_to(x.shape[-1], k, device=x.device).sums(rows.x, rows.mass[None]).sum()
    return SpectralBounds(
        gradient=2 * (float(torch.linalg.matrix_norm(slopes, 2)) + radius * covariance) / math.sqrt(len(holds)),
        covariance=covariance,
        convexity=float(curvatures.where(curvatures > 1e-14 * curvatures.max(), 0).min()),
        n_terms=len(holds),
        duplicated_share=float(rows.mass[holds.any(0)].sum() / duplicated),
    )


def list_regression_rows(
    noise: float,
    terms: int,
    mu: float,
    final_radius: float,
    beta: float = 0.025,
    delta: float = 0.1,
    constant: float = 0.5,
) -> int:
    """Return the number of rows that Theorem 2.3 asks for: `constant` · σ² log(m/δ) / (βμ r_final²).

    σ is `noise`, and m is the number of `terms`. Terms with under βμ of the rows are deleted, and δ is the chance of
    failure. The default constant is the one in the derivation of Lemma 1.2.

    Returns
    -------
    int
        The number of rows, rounded up.

    Raises
    ------
    ValueError
        If a number is outside its range.
    """
    positive = {"noise": noise, "final_radius": final_radius, "constant": constant}
    _check(positive, {"terms": terms}, mu=mu, beta=beta, delta=delta)
    return math.ceil(constant * noise**2 * math.log(terms / delta) / (beta * mu * final_radius**2))


def generalisation_gap(
    rows: int, dim: int, bound: float, delta: float = 0.1, *, terms: int = 1, n_terms: int = 1
) -> float:
    """Return how far the expected squared error may lie from that on `rows` covered rows, by Lemma 3.3.

    It is 4b³/√N + b²√(2 log(4/δ′)/N), with N = `rows` and b = `bound` · √`dim`, where `bound` limits every entry of y
    and w, and z. δ′ is δ shared among all conditions of `n_terms` out of `terms`. No constant is hidden.

    Returns
    -------
    float
        The gap, in the units of a squared error.

    Raises
    ------
    ValueError
        If a number is outside its range.
    """
    _check({"bound": bound}, {"rows": rows, "dim": dim, "terms": terms, "n_terms": n_terms}, delta=delta)
    b, conditions = bound * math.sqrt(dim), math.comb(terms, min(n_terms, terms))
    return (4 * b**3 + b**2 * math.sqrt(2 * (math.log(4 / delta) + math.log(conditions)))) / math.sqrt(rows)


def sample_size(
    dim: int,
    bound: float,
    noise: float,
    lipschitz: float,
    *,
    terms: int,
    n_terms: int,
    mu: float,
    gamma: float = 0.1,
    delta: float = 0.1,
    constant: float = 1.0,
) -> int:
    """Return the number of rows that §3.3 asks for: `constant` · B⁶d³σ²L²t / (μγ³) · log(m^(t + 1)/δ).

    B is `bound`, the limit on the size of the data and the coefficients. d is `dim`, σ is `noise`, and L is
    `lipschitz`, the loss's Lipschitz constant. The condition has t = `n_terms` of the m `terms`. γ is the accuracy that
    is asked for, and δ the chance of failure.

    Returns
    -------
    int
        The number of rows, rounded up.

    Raises
    ------
    ValueError
        If a number is outside its range.
    """
    positive = {"bound": bound, "noise": noise, "lipschitz": lipschitz, "constant": constant}
    _check(positive, {"dim": dim, "terms": terms, "n_terms": n_terms}, mu=mu, gamma=gamma, delta=delta)
    union = (n_terms + 1) * math.log(terms) - math.log(delta)
    return math.ceil(constant * bound**6 * dim**3 * (noise * lipschitz) ** 2 * n_terms / (mu * gamma**3) * union)


def cover_loss_bound(
    epsilon: float, rows: int, n_terms: int, mu: float, gamma: float = 0.1, constant: float = 1.0
) -> float:
    """Return the loss that §3.3 promises for the cover: `constant` · t (log(μN) + 1)(γ + ε).

    ε = `epsilon` is the loss of the best condition, which has t = `n_terms` terms, and N is the number of `rows`.

    Returns
    -------
    float
        The bound on the mean squared error.

    Raises
    ------
    ValueError
        If a number is outside its range.
    """
    positive = {"epsilon + gamma": epsilon + gamma, "constant": constant}
    _check(positive, {"rows": rows, "n_terms": n_terms}, mu=mu, gamma=gamma)
    return constant * n_terms * (math.log(max(mu * rows, 1)) + 1) * (gamma + epsilon)


def _check(positive: dict[str, float], counts: dict[str, int], **shares: float) -> None:
    for require, values in ((require_positive, positive), (require_count, counts), (require_share, shares)):
        for name, value in values.items():
            require(name, value)
