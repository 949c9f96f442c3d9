"""What the search for one rule looks for: the public `Objective`, the `RuleFit` that it sees, and the two built in."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from torch_clr.equations.protocol import Equation, joined, predictions, weighted_mean
from torch_clr.search.problems import OUTLIER, capped_errors, typical_error
from torch_clr.stored.pickles import public
from torch_clr.support.tensors import block_size

EXACT = 1e-7  # errors below this share of the target's spread all count as the same exact fit
_FITTED_CELLS = 2**23  # about the most cells of predictors in the fits that run at once
_BLOCK_FOLDS = 4  # the folds in which blocks of related rows are held out


@public("torch_clr")
class Objective:
    """What `ColumnSearch` looks for. A subclass says what each row costs under the current rule's fit.

    The search alternates between fitting the equation on a condition's rows, and finding the condition whose rows cost
    least under that fit. The costs may have any sign and any unit.

    Attributes
    ----------
    total : bool
        By default the search lowers the covered rows' mean cost. With True it lowers their total, so that every row
        with a negative cost is worth covering. Either way a condition covers at least the share μ.
    row_data : tuple of str
        The names of the further values that the objective needs for each row. The module's call passes them as
        `row_data={name: values}`.

    Examples
    --------
    >>> import torch_clr as clr
    >>> class WorstForGroup(Objective):
    ...     row_data = ("member",)
    ...
    ...     def costs(self, fit):
    ...         return -fit.overall.costs * fit.row_data["member"]
    >>> x, member = torch.arange(200.0)[:, None], torch.arange(200) % 2
    >>> search = clr.ColumnSearch(clr.Columns(["age"]), objective=WorstForGroup())
    >>> rows = x, torch.ones(200, 1), member * (x[:, 0] > 150.0)
    >>> print(clr.ConditionalLinearRegression(0.2, search=search)(*rows, row_data={"member": member}).best.condition)
    age > 150
    """

    total: bool = False
    row_data: tuple[str, ...] = ()

    def costs(self, fit: "RuleFit") -> Tensor:
        """Return what each row would cost if it were covered, under each of the rules that `fit` describes.

        Returns
        -------
        costs : (B, S, N), or (B, 1, N) if they are the same under every rule
            They must be finite on all rows of positive weight, whether covered or not.

        Raises
        ------
        NotImplementedError
            If a subclass has not defined it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define costs(fit)")

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


@public("torch_clr")
@dataclass(frozen=True, eq=False)
class RuleFit:
    """The equations of S rules on each of B problems of N rows, as an `Objective` sees them. Numbers are float64.

    The rows may be a sample of the call's, so an objective must take every value of a row from here.

    Attributes
    ----------
    covered : (B, S, N) bool
        The rows on which each equation was fitted.
    weights : (B, S, d)
        Each equation's coefficients.
    linear : (B, S, N)
        Each equation's prediction for every row, on the link's scale and with the exposure. As far as the equation can
        tell, a covered row is predicted as if it had been left out of the fit.
    errors : (B, S, N)
        The roots of `costs`, such as the absolute residuals, relative to the spread of the target.
    """

    covered: Tensor
    weights: Tensor
    linear: Tensor
    errors: Tensor
    _rows: "Regressions" = field(repr=False)

    @property
    def y(self) -> Tensor:
        """The (B, 1, N, d) predictors of each row's equation."""
        return self._rows.y[:, None]

    @property
    def z(self) -> Tensor:
        """The (B, 1, N) target. In the lognormal family this is the logarithm of the target."""
        return self._rows.z[:, None]

    @property
    def sample_weight(self) -> Tensor:
        """The (B, 1, N) weights of the rows, relative to their mean. A row of weight 0 is not part of the problem."""
        return self._rows.weight[:, None]

    @property
    def row_data(self) -> dict[str, Tensor]:
        """The (B, 1, N) values under each of the names in `Objective.row_data`."""
        return {name: values[:, None] for name, values in self._rows.row_data.items()}

    @property
    def costs(self) -> Tensor:
        """The (B, S, N) costs of the predictions, as the equation defines them: squared errors, or deviances."""
        return self._rows.equation.costs(self.linear, self.z)

    @property
    def overall(self) -> "RuleFit":
        """The fit of one equation on all rows, with S = 1."""
        return self._rows.overall


@dataclass(frozen=True, eq=False)
class Regressions:
    """B regressions of `z` (B, N) on `y` (B, N, d), in which the `equation` can be fitted on any of the rows.

    Attributes
    ----------
    offset : (B, N) or None
        Added to every prediction, on the scale of the family's link.
    blocks : (B, N) int64 or None
        Rows with one label are related, and are held out together.
    spread : (B,)
        The unit of the errors.
    """

    y: Tensor
    z: Tensor
    weight: Tensor
    offset: Tensor | None
    blocks: Tensor | None
    row_data: dict[str, Tensor]
    equation: Equation
    spread: Tensor
    # `take` may pick among the rules of a `RuleFit`, and must then leave its rows alone.
    shared_by_batch: ClassVar[bool] = True

    @cached_property
    def overall(self) -> RuleFit:
        return self.fitted(torch.ones_like(self.z[:, None], dtype=torch.bool))

    def fitted(self, covered: Tensor) -> RuleFit:
        """Fit the equation on each of the (B, S, N) masks `covered`, and predict every row out of sample.

        A covered row is predicted as if it had been left out. With `blocks`, whole blocks are held out in four folds,
        and the coefficients are the mean of the folds'.
        """
        weight = covered * self.weight[:, None]
        if self.blocks is None:
            return self._described(covered, *self._left_out(weight))
        fold = (self.blocks % _BLOCK_FOLDS)[:, None, None]
        seen = fold != torch.arange(_BLOCK_FOLDS, device=fold.device)[:, None]
        fits = self._left_out((weight[:, :, None] * seen).flatten(1, 2))
        coefficients, linear = (each.unflatten(1, (-1, _BLOCK_FOLDS)) for each in fits)
        return self._described(covered, coefficients.mean(2), linear.take_along_dim(fold, 2)[:, :, 0])

    def under(self, coefficients: Tensor, covered: Tensor) -> RuleFit:
        """Return the `RuleFit` of given (B, S, d) coefficients, without fitting. `covered` stands as their rows."""
        linear = predictions(self.y[:, None], coefficients)
        return self._described(covered, coefficients, linear if self.offset is None else linear + self.offset[:, None])

    def of_rows(self, some: Tensor) -> "Regressions":
        """Return the same regressions on the rows with these indices."""
        names = ("y", "z", "weight", "offset", "blocks")
        kept = {name: values[:, some] for name in names if (values := getattr(self, name)) is not None}
        return replace(self, row_data={name: values[:, some] for name, values in self.row_data.items()}, **kept)

    def _left_out(self, weight: Tensor) -> tuple[Tensor, ...]:
        """Return the equation's `left_out` under (B, S, N) weights. Each fit may copy `y`, so a few run at a time."""
        y, z = self.y[:, None], self.z[:, None]
        offset = {} if self.offset is None else {"offset": self.offset[:, None]}
        step = max(block_size(_FITTED_CELLS, y.device) // y.numel(), 1)
        fits = [self.equation.left_out(y, z, some, **offset) for some in weight.split(step, 1)]
        return tuple(joined(each, 1) for each in zip(*fits, strict=True))

    def _described(self, covered: Tensor, coefficients: Tensor, linear: Tensor) -> RuleFit:
        """Return the `RuleFit` of these fits, with each row's error worked out from its prediction `linear`."""
        roots = self.equation.costs(linear, self.z[:, None]).clamp(min=0) ** (1 / self.equation.degree)
        # The bounds keep the sums of the errors finite and positive.
        errors = (roots / self.spread[:, None, None]).nan_to_num(1 / EXACT).clamp(EXACT, 1 / EXACT)
        return RuleFit(covered, coefficients, linear, errors, self)


class LeastError(Objective):
    """The objective "error": the rows on which an equation of their own has the least error."""

    def costs(self, fit: RuleFit) -> Tensor:
        """Return each row's error, capped for outliers, which move a mean error less than a mean square."""
        return capped_errors(fit.errors, fit.covered * fit.sample_weight)


@dataclass(frozen=True)
class MostGain(Objective):
    """The objective "gain": the rows whose own equation saves most cost, against one equation for all rows.

    A cost is the power `degree` of an error.
    """

    degree: float
    total = True

    def costs(self, fit: RuleFit) -> Tensor:
        """Return the change in each row's winsorised cost from the overall fit to the rule's, over the overall mean."""
        weight, typical = fit.sample_weight, typical_error(fit.overall.errors, fit.sample_weight)
        own, overall = ((each.errors / typical).clamp(max=OUTLIER) ** self.degree for each in (fit, fit.overall))
        return (own - overall) / weighted_mean(overall, weight)
