"""Thresholds on real columns: short ones for a reader, and soft ones that gradients pass through."""

from typing import Any

import torch
from torch import Tensor, nn

from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_count, require_finite, require_positive
from torch_clr.support.loading import ResizableModule

_DIGITS = 18
_MICROSECONDS = (86_400e6, 3600e6, 60e6, 1e6, 1e3, 1.0)


def short_thresholds(below: Tensor, above: Tensor, is_date: Tensor) -> Tensor:
    """Return a threshold between each `below` and `above`: the shortest decimal, and the nearest to the middle.

    The threshold keeps clear of both, so that cells stay on their side if they are rounded to float32 or computed as
    `0.1 * k`. Between two whole numbers, which have no rounding error, it may be `below` itself, as in `age > 40`. The
    same holds where `is_date` marks days since 1970. There the threshold is a whole day, or else a whole hour, minute
    or second.
    """
    below, above, is_date = below[..., None], above[..., None], is_date[..., None]
    middle, gap = below / 2 + above / 2, above / 2 - below / 2
    # The candidates are whole multiples of unit / parts. One division of exact numbers rounds as a parser does.
    powers = below.new_tensor([float(f"1e{power}") for power in range(309)])
    top = below.abs().maximum(above.abs()).log10().floor().nan_to_num(0, 0, 0).long() + 1
    exponent = top - torch.arange(_DIGITS, device=below.device)
    ticks = below.new_tensor(_MICROSECONDS + _MICROSECONDS[-1:] * (_DIGITS - len(_MICROSECONDS)))
    unit = ticks.where(is_date, powers[exponent.clamp(0, 308)]).repeat_interleave(2, -1)
    parts = ticks[:1].where(is_date, powers[(-exponent).clamp(0, 308)]).repeat_interleave(2, -1)
    place = torch.arange(2 * _DIGITS, device=below.device)
    candidates = ((middle * parts / unit).floor() + place % 2) * unit / parts + 0.0
    is_exact = is_date | ((below.float().floor() == below) & (above.floor() == above))
    is_clear = (candidates < above - gap * 1e-3) & (candidates >= (below + gap * 1e-3).where(~is_exact, below))
    narrow = candidates.float()
    is_confused = ~is_date & ((narrow == above.float()) | (~is_exact & (narrow == below.float())))
    # Fewer digits always win, unless float32 can't tell the candidate from a cell.
    rating = place // 2 * 2 + ((candidates - middle).abs() / gap).round(decimals=3) + 2 * _DIGITS * is_confused
    rating, best = rating.where(is_clear & (candidates < above), torch.inf).min(-1, keepdim=True)
    return candidates.gather(-1, best).where(rating < torch.inf, below)[..., 0]


def soft_above(cells: Tensor, threshold: Tensor, scale: Tensor | float) -> Tensor:
    """Return how far `cells > threshold` holds, from 0 to 1. The sigmoid tends to a step as `scale` falls."""
    return torch.sigmoid((cells - threshold) / scale)


def column_spreads(x: Tensor, otherwise: Tensor | float = 1.0) -> Tensor:
    """Return the (..., C) standard deviations of the columns of `x` (..., N, C), without their missing cells.

    A column that does not vary gets the value `otherwise`. Missing cells put no NaN into the gradient.
    """
    present = x.isfinite()
    cells, count = x.where(present, 0), present.sum(-2, keepdim=True).clamp(min=1)
    mean = cells.sum(-2, keepdim=True) / count
    variance = ((cells - mean).where(present, 0).square().sum(-2, keepdim=True) / count)[..., 0, :]
    varies = variance > (8 * torch.finfo(x.dtype).eps * mean[..., 0, :]).square()
    return variance.where(varies, 1).sqrt().where(varies, otherwise)


@public("torch_clr")
class LearnableThresholds(ResizableModule):
    """Turn real columns into soft attributes `column > cut`, whose cuts a `PaperSearch` with a temperature trains.

    Parameters
    ----------
    columns : (N, c)
        Data that sets each column's location and scale, and starts its cuts on its quantiles.
    cuts : int
        Cut points for each column. Attribute `i * cuts + j` is cut j of column i.
    softness : float
        The width of each sigmoid, in standard deviations of its column. It may be lowered during training, and the
        `state_dict` keeps it.

    Raises
    ------
    ValueError
        If `columns` is not a matrix of finite floats, or a setting is not positive.

    Examples
    --------
    >>> thresholds = LearnableThresholds(torch.arange(5.0)[:, None])
    >>> thresholds.names(["age"]), thresholds.harden(torch.tensor([[1.0], [3.0]])).tolist()
    (['age > 2'], [[False], [True]])
    """

    location: Tensor
    scale: Tensor

    def __init__(self, columns: Tensor, cuts: int = 1, softness: float = 0.1) -> None:
        super().__init__()
        if columns.ndim != 2 or not len(columns) or not columns.is_floating_point():
            raise ValueError(f"columns must be floats of shape (N, c), got {columns.dtype} {tuple(columns.shape)}")
        require_finite("columns", columns)
        require_count("cuts", cuts)
        require_positive("softness", softness)
        columns = columns.detach()
        scale, location = torch.std_mean(columns.T, dim=1, correction=0, keepdim=True)
        self.register_buffer("location", location)
        self.register_buffer("scale", scale.where(scale > 0, 1))
        ranks = torch.arange(1, cuts + 1, device=columns.device) * len(columns) // (cuts + 1)
        # The parameter is in standard units, so that one learning rate suits every column.
        self.standard_cuts = nn.Parameter((columns.T.sort().values[:, ranks] - self.location) / self.scale)
        self.softness = softness

    @property
    def cuts(self) -> Tensor:
        """The (c, cuts) cut points in the columns' own units."""
        return self.location + self.scale * self.standard_cuts

    def forward(self, columns: Tensor) -> Tensor:
        """Return the (..., N, c * cuts) attributes in [0, 1] of (..., N, c) columns. Other shapes raise ValueError."""
        return soft_above(self._cells(columns), self.cuts, self.scale * self.softness).flatten(-2)

    def harden(self, columns: Tensor) -> Tensor:
        """Return the Boolean attributes that `forward` tends to as `softness` falls."""
        return (self._cells(columns) > self.cuts).flatten(-2)

    def names(self, columns: list[str]) -> list[str]:
        """Return a name such as "age > 40" for each attribute, from the names of the `columns`."""
        return [f"{name} > {cut:.6g}" for name, cuts in zip(columns, self.cuts.tolist(), strict=True) for cut in cuts]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        # It is no buffer: `.half()` must not round it.
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "softness"] = self.scale.new_tensor(float(self.softness), dtype=torch.float64)

    def _adapt_to(self, state_dict: dict[str, Any], prefix: str) -> None:
        self.softness = float(state_dict.pop(prefix + "softness", self.softness))

    def _stored_arguments(self) -> dict[str, Any]:
        """Return blank arguments of the right sizes for a pickle, since the `state_dict` has the values."""
        count, cuts = self.standard_cuts.shape
        return {"columns": torch.zeros(1, count, device="cpu"), "cuts": cuts}

    def _cells(self, columns: Tensor) -> Tensor:
        """Check the shape of `columns`, and return them as (..., N, c, 1) to broadcast against the cuts."""
        if columns.shape[-1] != len(self.scale):
            raise ValueError(f"columns must have shape (..., N, {len(self.scale)}), got {tuple(columns.shape)}")
        return columns[..., None]
