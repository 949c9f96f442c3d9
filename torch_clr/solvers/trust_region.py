"""Each term's best point inside a given ellipsoid."""

import torch
from torch import Tensor

BISECTIONS = 60


def best_inside(H: Tensor, g: Tensor, Y: Tensor) -> Tensor:
    """Minimise v'H_i v − 2g_i'v subject to vv' ⪯ Y, for H (m, d, d), g (m, d) and Y (d, d), which may be singular.

    The answer is v = Yu with u = (HY + αI)⁻¹g, at the least α for which u'Yu ≤ 1. It has first derivatives.
    """
    eye = torch.eye(len(Y), dtype=Y.dtype, device=Y.device)
    with torch.no_grad():
        values, vectors = torch.linalg.eigh(Y)
        L = vectors * values.clamp(min=0).sqrt()
        curvatures, axes = torch.linalg.eigh(L.mT @ H @ L)
        curvatures, pulls = curvatures.clamp(min=0), ((g @ L)[:, None] @ axes)[:, 0]
        alpha = pulls.norm(dim=1, keepdim=True) + curvatures[:, -1:] + torch.finfo(Y.dtype).tiny
        low = least = 1e-10 * alpha
        for _ in range(BISECTIONS):
            middle = low.sqrt() * alpha.sqrt()
            outside = (pulls / (curvatures + middle)).norm(dim=1, keepdim=True) > 1
            low, alpha = torch.where(outside, middle, low), torch.where(outside, alpha, middle)
        decline = 2 * (pulls**2 / (curvatures + alpha) ** 3).sum(1, keepdim=True)
        decline = torch.where(low > least, decline, torch.inf)
    HY = H @ (Y + (L @ L.mT - Y).detach())
    u = torch.linalg.solve(HY + alpha[..., None] * eye, g)
    reach = (u @ Y * u).sum(1, keepdim=True)
    # A Newton step of length zero, which gives α its derivative where the constraint binds.
    alpha = alpha + (reach - reach.detach()) / decline
    return torch.linalg.solve(HY + alpha[..., None] * eye, g) @ (Y + (L @ L.mT - Y).detach())
