"""Algorithm 3: padded decomposition."""

import torch
from torch import Tensor, nn

from torch_clr.stored.pickles import public
from torch_clr.support.checks import require, require_count
from torch_clr.support.transforming import drawn


@public("torch_clr")
class PaddedDecomposition(nn.Module):
    """Cut a set of points into random balls, so that a group of close points is seldom split (Algorithm 3).

    Parameters
    ----------
    seed : int
        Used when the call has no `generator`. All problems of a batch share the random numbers.

    Examples
    --------
    >>> points = torch.tensor([[0.0], [0.1], [50.0]])
    >>> labels = PaddedDecomposition()(points, padding=1.0, ratio=4.0)[0]
    >>> bool(labels[0] == labels[1]), bool(labels[0] == labels[2])
    (True, False)
    """

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self.seed = seed

    @torch.no_grad()
    def forward(
        self,
        points: Tensor,
        padding: Tensor | float,
        ratio: Tensor | float,
        count: int = 1,
        *,
        present: Tensor | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Draw `count` random partitions of the points into clusters.

        Parameters
        ----------
        points : (..., m, d)
        padding, ratio : float or (...)
            τ and ρ. A partition's balls have radius kτ, with k uniform between 2 and ρ.
        present : (..., m) bool, optional
            The points to partition.

        Returns
        -------
        (..., count, m) int64
            For each point, the index of the centre of its ball, or -1 if it is not present.

        Raises
        ------
        ValueError
            If `points` has no rows and columns, `count` is below 1, `padding` is negative or `ratio` is below 2.
        """
        require_count("count", count)
        if points.ndim < 2:
            raise ValueError(f"points must have shape (..., m, d), got {tuple(points.shape)}")
        m, device = points.shape[-2], points.device
        padding, ratio = (torch.as_tensor(value, dtype=torch.float64, device=device) for value in (padding, ratio))
        require(padding >= 0, "padding", padding, "at least 0", padding.ndim)
        require(ratio >= 2, "ratio", ratio, "at least 2", ratio.ndim)
        source = generator or torch.Generator().manual_seed(self.seed)
        uniform = drawn(lambda: torch.rand(count, 1 + m, generator=source, dtype=torch.float64, device=source.device))
        uniform = uniform.to(device)
        radii = padding[..., None] * (2 + (ratio[..., None] - 2) * uniform[:, 0])
        turn = uniform[:, 1:].float()
        apart = distances(points.double(), points.double())
        if present is not None:
            apart = apart.masked_fill(~(present[..., :, None] & present[..., None, :]), torch.inf)
        # Taking the centres in a random order, each point joins the first whose ball holds it.
        inside = apart[..., None, :, :] <= radii[..., None, None]
        first, labels = turn[:, None, :].where(inside, torch.inf).min(-1)
        return labels.where(first.isfinite(), -1)


def distances(a: Tensor, b: Tensor) -> Tensor:
    """Return the Euclidean distances between all pairs of points.

    They are computed from differences, since a matrix product loses distances that are small next to the norms.
    """
    return torch.cdist(a.detach(), b.detach(), compute_mode="donot_use_mm_for_euclid_dist")
