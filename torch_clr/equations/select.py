"""An equation that chooses its own predictors, and the equation that is used when the user names none."""

from collections.abc import Sequence
from inspect import signature
from numbers import Real

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.equations.candidates import Candidates
from torch_clr.equations.huber import Huber
from torch_clr.equations.outliers import GAP, TARGET_GAP
from torch_clr.equations.protocol import Equation, Fit, FitBySums, LevelEffects, predictions, with_a_row
from torch_clr.equations.selection import Selection, Selector
from torch_clr.equations.shrinkage import Category, signed_fit
from torch_clr.equations.subsets import PENALTY
from torch_clr.families import Family, family_of
from torch_clr.losses import TermLosses
from torch_clr.rules.prediction import clamped
from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_count


@public("torch_clr.equations")
class Select(Selector):
    """A shrunken regression on the few predictors that earn their place. The other weights are exactly 0.

    Predictors are added one at a time, for as long as each lowers the estimated error on new rows by more than the best
    of many useless ones would. Each slope is then shrunk as far as the evidence for it asks. The prediction is a mean:
    the intercept makes the predicted total equal the observed one. Gradients hold the subset fixed.

    Each guard acts only where the rows show that it helps. Large residuals weigh less, as in `Huber`, if that lowers
    the leave-one-out squared error. A row with an outlying cell is left out unless the target follows the cell, and so
    is a row whose target a wide gap parts from all others, unless the other rows predict that target.

    Parameters
    ----------
    max_predictors : int, optional
        The most slopes. By default it is 120, or all of them if `penalty` is 0.
    penalty : float
        The k-th predictor out of d candidates must reach an F statistic of this times log(2d / k), and at least twice
        this. With 0, any gain is enough.
    extrapolate : bool
        By default a predictor is read only within the range that it had on the fitted rows. See `limits`.
    recentre : bool
        Whether to move the intercept so that the mean residual is 0.
    plain : sequence of int, optional
        The columns of `y` that hold the intercept and the table's own numbers, if the others are derived from them or
        mark categories. The others must gain a little more to enter. A search rates its first guesses on these columns
        alone, which is faster.
    signs : sequence of d int, optional
        1 for a column of `y` whose coefficient must not be negative, -1 if it must not be positive, and 0 for a free
        column, as the intercept's must be. The signs hold in every segment.
    required : sequence of int
        The columns of `y` that are in every equation, hardly shrunk. They count towards `max_predictors`.

    Raises
    ------
    ValueError
        If `max_predictors` is not a count, `penalty` is negative or not finite, or a constraint is invalid.

    Examples
    --------
    >>> y = torch.randn(200, 7, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    >>> z = 3 + 2 * y[:, 2] + 0.1 * y[:, 6]
    >>> y[:, 0], y[7, 2] = 1, -999
    >>> Select()(y[:, :6], z, torch.ones_like(z)).abs().round(decimals=1).tolist()
    [3.0, 0.0, 2.0, 0.0, 0.0, 0.0]
    """

    degree = 2.0
    takes_offsets = True
    keeps_totals = True
    _trusts_cells = False
    # The selection that further Newton steps keep, and the (..., N) factor that turns a row's weight into its mass.
    _held: tuple[Selection, Tensor] | None = None

    def __init__(
        self,
        max_predictors: int | None = None,
        *,
        penalty: float = PENALTY,
        extrapolate: bool = False,
        recentre: bool = True,
        plain: Sequence[int] | None = None,
        signs: Sequence[int] | None = None,
        required: Sequence[int] = (),
    ) -> None:
        super().__init__()
        if max_predictors is not None:
            require_count("max_predictors", max_predictors, least=0)
        if not isinstance(penalty, Real) or not 0 <= penalty < torch.inf:
            raise ValueError(f"penalty must be a finite number of at least 0, got {penalty!r}")
        self.max_predictors = None if max_predictors is None else int(max_predictors)
        self.penalty, self.extrapolate, self.recentre = float(penalty), extrapolate, recentre
        self.plain = None if plain is None else tuple(map(int, plain))
        self._constrain(signs, required)

    def forward(self, y: Tensor, z: Tensor, weight: Tensor) -> Tensor:
        return self._weights(self._found(y, z, weight)).to(y.dtype)

    def fitted(self, y: Tensor, z: Tensor, weight: Tensor) -> Fit:
        found = self._found(y, z, weight)
        rows, count, limits = found.rows, z.shape[-1], None if self.extrapolate else found.rows.limits
        if self.shares_segments and limits is not None:
            limits = limits.unsqueeze(-3).expand(*rows.members.shape[:-1], -1, -1)
        blocks = zip(found.regression.blocks, found.regression.effects(found.estimate.solution), strict=True)
        effects = tuple(LevelEffects(each.place, each.scope - 1 if each.scope else None, own) for each, own in blocks)
        values = z - self._for_call(found.estimate.residuals[..., :count])
        return Fit(self._weights(found), values, limits, effects, (~found.kept & (rows.share > 0))[..., :count])

    def left_out(self, y: Tensor, z: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the coefficients, and each row's prediction from the others, with the subset and the limits fixed."""
        found = self._found(y, z, weight, leaves_out=True)
        return self._weights(found), z - self._for_call(found.estimate.left_out[..., : y.shape[-2]])

    def limits(self, y: Tensor, weight: Tensor) -> Tensor | None:
        """Return the least and the greatest cell of each column on the weighted rows, but for its outlying cells.

        `fitted` knows the target, and so its limits also include the outlying cells that the target follows.
        """
        return None if self.extrapolate else Candidates(y, y[..., 0], weight.unsqueeze(-2)).limits

    def rough(self) -> "Select":
        """Return a copy that selects once, leaves out every outlying cell and always damps large residuals."""
        return self._with(_is_rough=True)

    def shared(self) -> "Select":
        """Return a copy that fits one equation to all segments, and adds only what differs in each.

        The candidates are each column on all rows, and each column within one segment. A cap on the slopes holds for
        each segment, so with `max_predictors` the segments are fitted apart.
        """
        return self._with(shares_segments=self.max_predictors is None)

    def constrained(self, signs: Sequence[int], required: Sequence[int]) -> "Select":
        """Return a copy with these `signs` and `required` columns, in place of any that this equation has."""
        changed = self._with()
        changed._constrain(signs, required)
        return changed

    def on_table(self, categories: Sequence[Category]) -> "Select":
        """Return a copy for a single table, which offers these `categories` as blocks of random effects.

        The table's cells have been checked already, so the copy takes no outlying cell for a mistake.
        """
        return self._with(_trusts_cells=True, _categories=categories)

    def for_class_scores(self) -> "Select":
        """Return a copy for the score of one of several classes, which takes terms more readily and shrinks them less.

        The evidence for a column is split among the classes, and one factor on all scores later corrects their size.
        """
        return self._with(penalty=self.penalty / 2, _link_precision=0.3 * self._link_precision)

    def held(self, y: Tensor, z: Tensor, weight: Tensor, curvature: Tensor, least_ridge: Tensor) -> Equation:
        steps = with_a_row(self._pooled(curvature)), self._pooled(least_ridge)
        found = self._for_newton_steps(self._rows(y, z, weight, is_working=True), *steps)
        total = with_a_row(self._pooled(weight * curvature))
        return self._with(_held=(found, found.regression.mass / total.where(total > 0, 1)))

    def unknowns(self, dim: int) -> int:
        most = dim if self.max_predictors is None else min(dim, self.max_predictors + 1)
        # With few rows it takes few predictors, however many it is offered.
        return min(most, 4) if self.penalty else most

    def plain_predictors(self, dim: int) -> Sequence[int]:
        return range(dim) if self.plain is None else self.plain

    def by_sums(self, y: Tensor, z: Tensor, weight: Tensor) -> FitBySums:
        """Return a plan for one more fit on all the rows, with the choices that are made on this sample.

        So many rows need no damped residuals. The sums leave out only the rows that are outlying beside the sample.
        """
        found = self._found(y, z, weight)
        rows, basis, dim, weights = found.rows, found.basis, y.shape[-1], self._weights(found)
        lift = pad(basis.lift(dim).unsqueeze(-3) * basis.scopes.mT.unsqueeze(-1), (1, 0, 1, 0))
        lift[..., 0, 0] = 1
        lift = lift * found.regression.kept_columns[..., None, :, None]
        sizes = (weight if self.shares_segments else weight.unsqueeze(-2)).sum(-1)
        total = (sizes * found.precisions).sum(-1, keepdim=True)
        units = (found.precisions * rows.count / total.where(total > 0, 1))[..., None, None]
        low, high = (self._for_call(each).unsqueeze(-2) for each in rows.limits.unbind(-1))
        reach = self._for_call(TARGET_GAP * (rows.z.detach().abs() * found.kept).amax(-1, keepdim=True))

        def solve(losses: TermLosses) -> Tensor:
            sums = losses.sums() if self.shares_segments else losses.sums().unsqueeze(-3)
            matrices = (lift @ sums @ lift.mT * units).sum(-3)
            fit = signed_fit(matrices, found.estimate.solution.penalties.terms, found.regression.signs)
            by_segment = basis.by_segment(fit.coefficients, dim)
            return by_segment if self.shares_segments else by_segment[..., 0, :]

        def working(y: Tensor, z: Tensor, offset: Tensor | None) -> tuple[Tensor, Tensor]:
            """Return the response plus the effect of the cells beyond the limits, since the sums clamp no cell."""
            response = z if self.extrapolate else z + predictions(y - clamped(y.double(), low, high), weights)
            return response, torch.ones_like(response)

        def damping(y: Tensor, z: Tensor) -> Tensor:
            is_far = ((y - y.clamp(low, high)).abs() > GAP * (high - low)) & (high > low)
            is_usual = predictions(is_far.double(), (weights != 0).double()) == 0
            is_near = self._held is not None or (z - predictions(y.double(), weights)).abs() <= reach
            return 1.0 * (is_usual & is_near)

        return FitBySums(solve, damping, working)

    def extra_repr(self) -> str:
        defaults = {name: each.default for name, each in signature(Select).parameters.items() if name != "plain"}
        return ", ".join(f"{name}={getattr(self, name)}" for name in defaults if getattr(self, name) != defaults[name])

    def _constrain(self, signs: Sequence[int] | None, required: Sequence[int]) -> None:
        """Check the `signs` and the `required` columns, and set them on this equation in place."""
        if signs is not None and any(sign not in (-1, 0, 1) for sign in signs):
            raise ValueError(f"each of signs must be 1, -1 or 0, got {signs!r}")
        for place in required:
            require_count("each of required", place, least=0)
        self.signs = tuple(map(int, signs)) if signs is not None and any(signs) else None
        self.required = tuple(sorted(set(map(int, required))))
        if self.max_predictors is not None and (count := len(self.required)) > self.max_predictors:
            raise ValueError(f"{count} predictors are required, but max_predictors is {self.max_predictors}")

    def _pooled(self, values: Tensor) -> Tensor:
        """Return the values summed over the segments, if this equation is called with a dimension for segments."""
        return values.sum(-2) if self.shares_segments else values

    def _for_call(self, values: Tensor) -> Tensor:
        """Return (..., n) values that all segments have in common: as (..., 1, n) if segments share, else as given."""
        return values.unsqueeze(-2) if self.shares_segments else values

    def _weights(self, found: Selection) -> Tensor:
        """Return the coefficients of the selection `found`: (..., S, d) if segments share, and else (..., d)."""
        return found.equations() if self.shares_segments else found.equations()[..., 0, :]

    def _rows(self, y: Tensor, z: Tensor, weight: Tensor, is_working: bool = False) -> Candidates:
        """Return the rows as `Candidates`, with their doubtful cells marked. Constraints that don't suit `y` raise."""
        dim = y.shape[-1]
        if (self.signs and len(self.signs) != dim) or max(self.required, default=0) >= dim:
            raise ValueError(f"y has {dim} columns, which does not suit signs={self.signs} or required={self.required}")
        given = (y[..., 0, :, :], z[..., 0, :], weight) if self.shares_segments else (y, z, weight.unsqueeze(-2))
        rows = Candidates(*given)
        if self._trusts_cells or not self._is_rough:
            rows.trust_real_cells(self._trusts_cells, is_working)
        return rows

    def _found(self, y: Tensor, z: Tensor, weight: Tensor, leaves_out: bool = False) -> Selection:
        """Select and fit terms for these rows, or only fit them again if the selection is held.

        A held selection works out its leave-one-out residuals only with `leaves_out`.
        """
        if self._held is None:
            return self._selection(self._rows(y, z, weight))
        found, factor = self._held
        return found.refitted(with_a_row(self._pooled(z)), with_a_row(self._pooled(weight)) * factor, leaves_out)


def default_equation(
    family: str | Family = "normal",
    select: bool = False,
    max_predictors: int | None = None,
    *,
    extrapolate: bool = False,
    plain: Sequence[int] | None = None,
) -> Equation:
    """Return the default equation for a family, not yet wrapped in `Generalised`.

    Parameters
    ----------
    family : str or Family
    select : bool
        Whether it keeps only the predictors that earn their place.
    max_predictors : int, optional
        The most slopes.
    extrapolate, plain
        As in `Select`. Without `select`, every equation extrapolates.

    Returns
    -------
    Equation
        For a quadratic family it is robust to outliers. For the others it shrinks its slopes, damps no row, and keeps
        the total.

    Raises
    ------
    ValueError
        If the family is unknown, or `max_predictors` is not a count.
    """
    family = family_of(family)
    if family.is_quadratic and not select and max_predictors is None:
        return Huber(recentre=not family.has_relative_errors)
    return shrunken_equation(family, select, max_predictors, extrapolate=extrapolate or not select, plain=plain)


def shrunken_equation(
    family: Family, select: bool, max_predictors: int | None, *, extrapolate: bool, plain: Sequence[int] | None = None
) -> Select:
    """Return the equation that segments and tables get by default, which can share its terms and take blocks.

    It is a `Select`. Unless `select` is set, a predictor needs no evidence to enter.
    """
    recentre = not family.has_relative_errors  # a prediction is then a median
    return Select(max_predictors, penalty=PENALTY * select, extrapolate=extrapolate, recentre=recentre, plain=plain)
