"""Give columns a unit that their outlying cells don't sway. `Origin` centres them first."""

from dataclasses import dataclass

from torch import Tensor

from torch_clr.equations.outliers import WIDE_GAP, Ranges, ends


@dataclass(frozen=True, eq=False)
class Scaling:
    """The range and the unit of w columns, as (..., 1, w) each. They have no gradient.

    Attributes
    ----------
    low, high : Tensor
        The least and the greatest weighted cell that is not outlying past doubt.
    unit : Tensor
        The root mean square of the cells, each read within that range. It is 1 for a column of zeros.
    """

    low: Tensor
    high: Tensor
    unit: Tensor

    @classmethod
    def of(cls, values: Tensor, share: Tensor) -> "Scaling":
        """Measure the columns of the (..., N, w) `values`, given the rows' (..., N) shares of the weight."""
        values, share = values.detach(), share.detach().unsqueeze(-2)
        ignored = Ranges.of(values.mT, share[..., 0, :], WIDE_GAP).outlying | (share <= 0)
        low, high = (end.mT for end in ends(values.mT, ignored))
        unit = (share @ values.clamp(low, high).square()).sqrt()
        return cls(low, high, unit.where(unit > 0, 1))
