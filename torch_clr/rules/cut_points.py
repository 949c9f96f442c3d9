"""Choose short, round thresholds that a reader can apply by hand."""

import torch
from torch import Tensor

_DIGITS = 18
_MICROSECONDS = (86_400e6, 3600e6, 60e6, 1e6, 1e3, 1.0)


def short_thresholds(below: Tensor, above: Tensor, is_date: Tensor) -> Tensor:
    """Return the shortest decimal t with below < t < above, and of those the nearest to the middle.

    The threshold keeps clear of both, so that cells stay on their side if they are rounded to float32 or computed as
    `0.1 * k`. Between two whole numbers, which have no rounding error, it may be `below` itself, as in `age > 40`. The
    same holds for days since 1970, where the threshold is a whole day, or else a whole hour, minute or second.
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
