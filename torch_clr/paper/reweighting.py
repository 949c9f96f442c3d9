"""Algorithm 2 of the paper: down-weight the terms that no average of their neighbours fits."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from torch_clr.losses import TermLosses
from torch_clr.paper.sdp import OUTLIER_FLOOR
from torch_clr.paper.term_inputs import read_inputs
from torch_clr.solvers.capped_simplex import minimise_over_averages
from torch_clr.stored.pickles import public, stored_part
from torch_clr.support.checks import require, require_count
from torch_clr.support.notices import warn_if_outermost
from torch_clr.support.transforming import uncompiled

# Excess losses this close to the largest one, relative to it, tie with it: their terms are all removed.
TIE = 1e-7


@stored_part
@dataclass(frozen=True, eq=False)
class Reweighting:
    """One update of the outlier weights.

    Attributes
    ----------
    outlier_weights : Tensor (..., m)
        The new c_i.
    excess_losses : Tensor (..., m)
        z_i = f_i(w̃_i) − f_i(ŵ_i), where w̃_i solves program (2). It is 0 for a term of size 0.
    converged : Tensor (...) bool
        Whether a duality gap certifies all m programs. Where False, the weights are returned unchanged.
    """

    outlier_weights: Tensor
    excess_losses: Tensor
    converged: Tensor


@public("torch_clr")
class OutlierReweighting(nn.Module):
    """Down-weight the terms that no heavy average of the terms' coefficients fits (Algorithm 2).

    Each outlier weight c_i is scaled by 1 − z_i/z_max, where z_i is the excess loss of term i at its best average.

    In that average term j counts for at most 2|t_j|/μN, so it must draw on terms that hold μN/2 rows together.

    Parameters
    ----------
    max_steps : int
        Interior-point steps, after which a problem is reported as not converged.
    """

    def __init__(self, *, max_steps: int = 60) -> None:
        super().__init__()
        require_count("max_steps", max_steps)
        self.max_steps = max_steps

    @uncompiled
    def forward(
        self, losses: TermLosses, weights: Tensor, outlier_weights: Tensor | None = None, *, good_mass: Tensor | float
    ) -> Reweighting:
        """Update the outlier weights of a batch. Leading dimensions broadcast, and all arguments take gradients.

        Parameters
        ----------
        losses : TermLosses
            Matrices (..., m, d+1, d+1) and sizes |t_i| (..., m). A term of size 0 is padding.
        weights : Tensor (..., m, d)
            ŵ, from program (1).
        outlier_weights : Tensor (..., m), optional
            c_i ≥ 0; ones by default.
        good_mass : float or Tensor (...)
            μN, in the units of the sizes, and at most twice their sum.

        Returns
        -------
        Reweighting
            The new `outlier_weights` (..., m), and whether each problem's programs converged.

        Raises
        ------
        ValueError
            If a shape or a value is invalid, or `good_mass` is more than the terms weigh.
        """
        inputs = read_inputs(losses, {"weights": weights, "good_mass": good_mass}, outlier_weights=outlier_weights)
        losses, weights, good_mass = inputs.losses(), inputs["weights"], inputs["good_mass"]
        feasible = (good_mass <= 2 * losses.sizes.sum(1)).view(inputs.batch)
        require(feasible, "good_mass", good_mass.view(inputs.batch), "at most twice the total size", feasible.ndim)
        c = torch.ones_like(losses.sizes) if outlier_weights is None else inputs["outlier_weights"]

        live = losses.sizes > 0
        H = losses.matrices[..., 1:, 1:]
        slopes = 2 * (losses.matrices[..., 1:, 0] + (H @ weights[..., None])[..., 0])
        caps = torch.where(live, 2 * losses.sizes / good_mass[:, None], 0)
        excess, error, certified = minimise_over_averages(H, slopes, weights, caps, self.max_steps)
        excess, converged = torch.where(live, excess, 0), (certified | ~live).all(1)
        if (items := inputs.failures(converged)) is not None:
            message = f"outlier reweighting did not converge{items}: raise its max_steps"
            warn_if_outermost(message)

        # An excess within the error of either program is noise, which dividing by z_max would magnify.
        precision = max(1e-8, torch.finfo(inputs.dtype).eps)
        noise = error + precision * (losses.at(weights).abs() + slopes.norm(dim=2) * weights.norm(dim=2))
        z = torch.where((c > 0) & (excess > noise) & converged[:, None], excess, 0)
        z_max = z.amax(1, keepdim=True)
        kept = 1 - z / torch.where(z_max > 0, z_max, 1)
        # A term under the SDP's floor is already gone. Left above zero, it would set z_max and waste a round.
        removed = (kept < TIE) | (c * kept < OUTLIER_FLOOR * (c * live).amax(1, keepdim=True))
        return Reweighting(*map(inputs.output, (torch.where(removed & (z > 0), 0, c * kept), excess, converged)))

    def extra_repr(self) -> str:
        return f"max_steps={self.max_steps}"
