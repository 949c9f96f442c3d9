"""The modules that predict: `RuleModel`, an ordered list of conditions and equations, and its view of one rule."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from torch_clr.families import Family, Normal, family_of
from torch_clr.rules.columns import Columns
from torch_clr.rules.condition import Condition, as_condition
from torch_clr.rules.literals import PackedTerms
from torch_clr.rules.named import Disjunction
from torch_clr.rules.prediction import (
    Cost,
    ExposedModule,
    capped,
    coverage_charge,
    equation_values,
    first_rule,
    first_shares,
    own_values,
    row_costs,
    row_shares,
)
from torch_clr.rules.rule_gates import RuleGates, columns_if_suited
from torch_clr.stored.pickles import public, stored_part
from torch_clr.support.checks import require, require_finite, require_positive, require_share, require_tensor

_PRINTED_WEIGHTS = 12


@public("torch_clr")
@dataclass(frozen=True, eq=False)
class RuleOutput:
    """The predictions of a `RuleModel` of R rules on N rows, and the rule that each row falls under.

    Attributes
    ----------
    prediction, linear : (..., N), or (..., N, T) for T outputs
        In the target's units, and on the link's scale. Both include the exposure.
    rule : (..., N) int64
        The first condition that holds, or R if none does. It is hard even where `membership` is soft.
    membership : (..., N, R + 1)
        How far each row belongs to each rule, and last to none. It sums to 1.
    """

    prediction: Tensor
    linear: Tensor
    rule: Tensor
    membership: Tensor


torch.export.register_dataclass(RuleOutput, serialized_type_name="torch_clr.RuleOutput")


@public("torch_clr")
class RuleModel(ExposedModule):
    """A list of rules, in which the first condition that holds on a row picks its equation.

    The model can be trained, compiled and exported.

    Parameters
    ----------
    conditions : sequence of R Condition
        They are bound to the same columns: `columns`, or else those of the first.
    weights : (R + 1, d), or (R + 1, d, T) for T outputs or classes
        The model holds a copy, as a parameter. The last equation is for the rows that no condition covers.
    family : str or Family
    limits : (R + 1, d, 2), optional
        The least and the most that each equation reads in each column of `y`.
    ceiling : float or () Tensor, optional
        The most that any equation gives, on the link's scale and before the exposure.
    columns : Columns, optional
        The columns of `x`. With them, a condition may be given as text.
    predictor_names : sequence of d str, optional
        For printing.
    needs_exposure : bool
        Whether the equations were fitted with an exposure, so that a call without one is refused.
    cost : callable, optional
        What `loss` charges for a row in place of the squared error, such as `Quantile(0.9).costs`. It takes the
        prediction and the target, both on the link's scale. A model that comes from a fit has its equation's.

    Raises
    ------
    ValueError
        If the shapes disagree, a weight is not finite, or a condition reads a column that is absent.

    Notes
    -----
    The `state_dict` loads under `weights_only=True` into a model with as many rules, and brings the conditions but not
    the columns' names. A refused `state_dict` leaves the model as it was. Inside another module, though, PyTorch loads
    the parts one by one, so a refusal of another part may come after the model has been loaded.

    Examples
    --------
    >>> condition = Condition.parse("age > 40", ["age"])
    >>> model = RuleModel([condition], torch.tensor([[2.0, 1.0], [0.0, 5.0]]), predictor_names=["dose", "intercept"])
    >>> model
    RuleModel(
      if age > 40: z = 2 * dose + 1
      otherwise: z = 5
    )
    >>> model(torch.tensor([[50.0], [30.0]]), torch.tensor([[3.0, 1.0], [3.0, 1.0]])).prediction.tolist()
    [7.0, 5.0]
    """

    limits: Tensor | None
    ceiling: Tensor | None
    trainable: Tensor | None

    def __init__(
        self,
        conditions: Iterable[Condition | Disjunction | str],
        weights: Tensor,
        family: str | Family = "normal",
        limits: Tensor | None = None,
        *,
        ceiling: float | Tensor | None = None,
        columns: Columns | None = None,
        predictor_names: Sequence[str] | None = None,
        needs_exposure: bool = False,
        cost: Cost | None = None,
    ) -> None:
        super().__init__()
        if isinstance(conditions, Condition | Disjunction | str):
            raise ValueError("conditions must be a list, even of one condition")
        listed = [as_condition(each, columns) for each in conditions]
        self.family, self.cost = family_of(family), cost
        if cost is not None and not (callable(cost) and self.family.is_quadratic):
            raise ValueError(f"cost must be a function, and is for the normal and lognormal families, got {cost!r:.80}")
        self._set_needs_exposure(needs_exposure)
        _check_equations(len(listed), weights, limits, self.family, predictor_names)
        self.gates = RuleGates(listed, columns, weights.device)
        self.weights = nn.Parameter(weights.detach().clone())
        self.register_buffer("limits", None if limits is None else limits.detach().to(weights, copy=True))
        if ceiling is not None and not math.isfinite(ceiling):
            raise ValueError(f"ceiling must be a finite number or None, got {ceiling!r}")
        self.register_buffer("ceiling", None if ceiling is None else weights.new_tensor(float(ceiling)))
        self.register_buffer("trainable", None)
        self.predictor_names = None if predictor_names is None else tuple(predictor_names)

    @property
    def conditions(self) -> tuple[Condition, ...]:
        """The conditions in order, with the thresholds that they have now."""
        return self.gates.conditions

    @property
    def columns(self) -> Columns | None:
        """The columns of `x`, or None if `x` is Boolean."""
        return self.gates.columns

    @property
    def width(self) -> float | None:
        """How soft the thresholds are, in standard deviations of their columns. It is None until `soften`."""
        return self.gates.width

    @width.setter
    def width(self, width: float) -> None:
        if self.width is None:
            raise ValueError("only soft conditions have a width: call soften(x) first")
        require_positive("width", width)
        self.gates.width = float(width)

    def soften(self, x: Tensor, width: float = 0.3, *, learned_columns: Any = None, keep_zeros: bool = True) -> Self:
        """Make the thresholds parameters, and the conditions soft in training mode. Make the optimiser after this.

        Parameters
        ----------
        x : (..., N, C)
            Typical rows. A threshold's parameter is in standard deviations of its column there.
        width : float
            In those standard deviations too. Lower it as training goes on.
        learned_columns : names, indices or a mask, optional
            The columns that a network computes. Their widths follow their standard deviations in each batch, so that
            the network can't escape the width by scaling up. By default they are all columns if `x` requires a
            gradient, and otherwise none, so that no row depends on its batch.
        keep_zeros : bool
            Whether the coefficients that are 0 get no gradient, so that short equations stay short. An equation that is
            all 0 is taken for a blank start, and trains in full.

        Returns
        -------
        RuleModel
            This model.

        Raises
        ------
        ValueError
            If `x` is not real or lacks a column, or if `width` is not positive.
        """
        require_positive("width", width)
        self.gates.soften(x, float(width), self.weights.dtype, learned_columns)
        is_used = self.weights.detach() != 0
        self.trainable = (is_used | ~is_used.any(1, keepdim=True) | (not keep_zeros)).to(self.weights.dtype)
        return self

    def forward(self, x: Tensor, y: Tensor, exposure: Tensor | None = None) -> RuleOutput:
        """Predict the rows of `x` (..., N, C) and `y` (..., N, d), with an `exposure` (..., N) if the family has one.

        Returns
        -------
        RuleOutput
            With soft conditions, `linear` is the mean of the equations, weighted by `membership`.

        Raises
        ------
        ValueError
            If a shape is wrong, or an exposure is missing, not positive or not wanted.
        """
        rule, membership = self._assign(x, y)
        if self._is_soft:
            shares = membership.unbind(-1) if self.weights.ndim == 2 else membership[..., None, :].unbind(-1)
            parts = [share * values for share, values in zip(shares, self._every_equation(y), strict=True)]
            linear = sum(parts[1:], parts[0])
        else:
            linear = own_values(y, self._coefficients, self.limits, rule)
        linear = self._finished(linear, exposure)
        return RuleOutput(self.family.inverse(linear), linear, rule, membership)

    if TYPE_CHECKING:
        __call__ = forward

    def loss(
        self,
        x: Tensor,
        y: Tensor,
        z: Tensor,
        sample_weight: Tensor | None = None,
        *,
        exposure: Tensor | None = None,
        mu: float | None = None,
    ) -> Tensor:
        """Return the mean cost of all rows or, with `mu`, a loss for the covered rows alone.

        A row's cost is its deviance, unless the model has a `cost`. With soft conditions, a row costs the mean of its
        costs under the equations, weighted by its membership.

        Parameters
        ----------
        z : (..., N), or (..., N, T) for T outputs, whose costs are averaged
        sample_weight : (..., N), optional
        mu : float, optional
            The loss is then the logarithm of the covered rows' mean cost, plus a charge for covering less than this
            share. The logarithm keeps the balance between the two the same in any units. It is infinite if no row is
            covered.

        Returns
        -------
        Tensor
            One number for each problem of the batch, (...).

        Raises
        ------
        ValueError
            As a call does, and for a target that the family can't have or a negative weight.
        """
        rule, membership = self._assign(x, y)
        shares = row_shares(sample_weight, membership)

        def costs(linear: Tensor) -> Tensor:
            return row_costs(self.family, self._finished(linear, exposure), z, self.weights.ndim == 3, self.cost)

        if self._is_soft:
            cost = torch.stack([costs(values) for values in self._every_equation(y)], -1)
        else:
            cost = costs(own_values(y, self._coefficients, self.limits, rule))[..., None]
        mass = shares[..., None] * membership
        totals = (mass * cost.where(mass > 0, 0)).sum(-2)
        if mu is None:
            return totals.sum(-1)
        require_share("mu", mu)
        # This is the loss of SelectiveNet (Geifman and El-Yaniv 2019), with a logarithm.
        coverage, tiny = mass[..., :-1].sum((-2, -1)), torch.finfo(mass.dtype).tiny ** 0.5
        mean = (totals[..., :-1].sum(-1) / coverage.clamp(min=tiny)).clamp(min=tiny)
        loss = mean.log() + coverage_charge(coverage, mu, self.width if self._is_soft else None)
        return loss.where(coverage > 0, torch.inf)

    def __repr__(self) -> str:
        if self.weights.is_meta:
            return f"RuleModel({len(self.weights) - 1} rules on the meta device)"
        target = self.family.link_text.format("z")
        heads = [f"{'else if' if place else 'if'} {each}" for place, each in enumerate(self.conditions)]
        heads.append("otherwise" if heads else "always")
        lines = [f"{head}: {target} = {self._sum_text(own)}" for head, own in zip(heads, self.weights, strict=True)]
        settings = [f"family={self.family.name!r}"] * (self.family != Normal())
        settings += ["needs an exposure"] * self.needs_exposure
        settings += ["y is read within limits"] * (self.limits is not None)
        settings += [] if self.ceiling is None else [f"{target} is at most {self.ceiling:.4g}"]
        settings += [] if self.width is None else [f"width={self.width:g}"]
        return "\n  ".join(["RuleModel(", *lines, *([", ".join(settings)] if settings else [])]) + "\n)"

    @property
    def _is_soft(self) -> bool:
        return self.training and self.gates.width is not None

    @property
    def _coefficients(self) -> Tensor:
        """Return the weights, with no gradient for the zeros that `soften` keeps."""
        return self.weights if self.trainable is None else self.weights.where(self.trainable > 0, self.weights.detach())

    def _assign(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Check `x` and `y`. Return each row's (..., N) first rule that holds, and its (..., N, R + 1) membership."""
        self.gates.check(x)
        require_tensor("y", y)
        if y.shape[-2:] != (x.shape[-2], self.weights.shape[1]) or not y.is_floating_point():
            wanted = f"(..., {x.shape[-2]}, {self.weights.shape[1]})"
            raise ValueError(f"y must be real, of shape {wanted} to match x and the weights, got {tuple(y.shape)}")
        rule = first_rule(self.gates.holds(x))
        rule = torch.broadcast_tensors(rule, y.detach()[..., 0])[0]
        if self._is_soft:
            return rule, first_shares(self.gates.soft(x)).to(y.dtype).expand(*rule.shape, -1)
        return rule, (rule[..., None] == torch.arange(len(self.weights), device=rule.device)).to(y.dtype)

    def _every_equation(self, y: Tensor) -> list[Tensor]:
        """Return a list of the R + 1 equations' values on all rows, before the ceiling and the exposure."""
        limits = [None] * len(self.weights) if self.limits is None else self.limits.unbind()
        return [equation_values(y, *own) for own in zip(self._coefficients.unbind(), limits, strict=True)]

    def _finished(self, linear: Tensor, exposure: Tensor | None) -> Tensor:
        """Return the linear predictors, capped at the ceiling and with the logarithm of the exposure added."""
        return self._with_exposure(capped(linear, self.ceiling), exposure, self.weights.ndim == 3)

    def _sum_text(self, coefficients: Tensor) -> str:
        """Return one equation's right-hand side as text, without its zero terms and cut short if it is long."""
        if coefficients.ndim == 2:
            return f"[{', '.join(map(self._sum_text, coefficients.unbind(-1)))}]"
        names = self.predictor_names or [f"y{place}" for place in range(len(coefficients))]
        names = [f"({name})" if " == " in name or " is " in name else name for name in names]
        pairs = zip(coefficients.tolist(), names, strict=True)
        parts = [f"{weight:.4g}" + ("" if name == "intercept" else f" * {name}") for weight, name in pairs if weight]
        if len(parts) > _PRINTED_WEIGHTS:
            parts[_PRINTED_WEIGHTS - 1 : -1] = ["…"]
        return " + ".join(parts).replace("+ -", "- ") or "0"

    def _stored_arguments(self) -> dict[str, Any]:
        """Return the arguments of a blank model of this shape, which a pickle's `state_dict` then fills.

        The real coefficients can't be arguments, since after training they need not be finite.
        """
        conditions = [Condition([[]], self.columns)] * (len(self.weights) - 1)
        return {"conditions": conditions, "weights": torch.zeros_like(self.weights), "limits": None, "ceiling": None}

    def _adapt_to(self, state_dict: dict[str, Any], prefix: str) -> None:
        super()._adapt_to(state_dict, prefix)
        if self.limits is None and prefix + "limits" in state_dict:
            self.limits = self.weights.new_empty(*self.weights.shape[:2], 2)
        if self.ceiling is None and prefix + "ceiling" in state_dict:
            self.ceiling = self.weights.new_empty(())
        if self.trainable is None and prefix + "trainable" in state_dict:
            self.trainable = self.weights.new_empty(self.weights.shape)


def _check_equations(
    rules: int, coefficients: Tensor, limits: Tensor | None, family: Family, names: Sequence[str] | None
) -> None:
    require_tensor("weights", coefficients)
    ranks, shapes = ((3,), "") if family.has_classes else ((2, 3), f"({rules + 1}, d) or ")
    has_shape = coefficients.ndim in ranks and len(coefficients) == rules + 1 and coefficients.numel() > 0
    if not has_shape or not coefficients.is_floating_point():
        raise ValueError(
            f"weights must be real, of shape {shapes}({rules + 1}, d, T): an equation for each condition and one for "
            f"the other rows. Got {coefficients.dtype} {tuple(coefficients.shape)}"
        )
    if names is not None and len(names) != coefficients.shape[1]:
        raise ValueError(f"predictor_names must have {coefficients.shape[1]} names, got {len(names)}")
    if limits is not None:
        require_tensor("limits", limits)
        if limits.shape != (*coefficients.shape[:2], 2):
            raise ValueError(f"limits must have shape {(*coefficients.shape[:2], 2)}, got {tuple(limits.shape)}")
    if not coefficients.is_meta:
        require_finite("weights", coefficients)
        if limits is not None:
            require(limits[..., 0] <= limits[..., 1], "limits", limits[..., 0], "a lower and then an upper bound")


@stored_part
class GatedLinear(ExposedModule):
    """One condition and its equation. `torch.compile` and `torch.export` accept this module.

    It evaluates both with the same code as a `RuleModel`, but a call returns the prediction and the covered rows as a
    pair, and `weights` is a single (d,) parameter. The buffers are the fields of the condition's `PackedTerms`.
    Thresholds are held as the bits of their float64 values, so that `.half()` and its like don't round them.

    Examples
    --------
    >>> module = GatedLinear(Condition([[(0, False)]]), torch.tensor([2.0]))
    >>> prediction, covered = module(torch.tensor([[True], [False]]), torch.tensor([[1.0], [3.0]]))
    >>> prediction.tolist(), covered.tolist()
    ([2.0, 6.0], [False, True])
    """

    attribute: Tensor
    value: Tensor
    unused: Tensor
    test: Tensor
    operands: Tensor
    limits: Tensor | None
    columns: Columns | None

    def __init__(
        self,
        condition: Condition,
        weights: Tensor,
        family: Family | None = None,
        limits: Tensor | None = None,
        *,
        needs_exposure: bool = False,
    ) -> None:
        super().__init__()
        self._hold(condition, weights.device)
        self.weights, self.family = nn.Parameter(weights.detach().clone()), family or Normal()
        self.register_buffer("limits", None if limits is None else limits.detach().clone())
        self._set_needs_exposure(needs_exposure)

    @property
    def condition(self) -> Condition:
        """The rule's condition. Assign another to change it."""
        return Condition(self._terms().literals(range(len(self.attribute))), self.columns)

    @condition.setter
    def condition(self, condition: Condition) -> None:
        self._hold(as_condition(condition, None), self.attribute.device)

    def covers(self, x: Tensor) -> Tensor:
        """Return the (..., N) mask of the rows of `x` (..., N, n) on which the condition holds."""
        if self.columns is not None and x.shape[-1] != len(self.columns):
            raise ValueError(f"x must have shape (..., N, {len(self.columns)}) to match columns, got {tuple(x.shape)}")
        return self._terms()(x.unsqueeze(0) if x.ndim == 1 else x).any(-2).reshape(x.shape[:-1])

    def forward(self, x: Tensor, y: Tensor, exposure: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the prediction on every row and the mask of the covered rows, each (..., N).

        `x` is (..., N, n), and `y` is (..., N, d).

        A rule that was fitted with an exposure raises a `ValueError` without the `exposure` (..., N).
        """
        linear = self._with_exposure(equation_values(y, self.weights, self.limits), exposure, self.weights.ndim == 2)
        return self.family.inverse(linear), self.covers(x)

    def extra_repr(self) -> str:
        return str(self.condition)

    def _terms(self) -> PackedTerms:
        """Return the condition's terms, rebuilt from the buffers."""
        return PackedTerms(self.attribute, self.value, self.unused, self.test, self.operands.view(torch.float64))

    def _hold(self, condition: Condition, device: torch.device) -> None:
        """Store the `condition` in this module, in place of any other: its terms as buffers, and its columns."""
        self.columns = condition.columns
        for name, values in vars(PackedTerms.of(condition.terms, device)).items():
            self.register_buffer(name, values.view(torch.int64) if name == "operands" else values)

    def _adapt_to(self, state_dict: dict[str, Any], prefix: str) -> None:
        super()._adapt_to(state_dict, prefix)
        for name in PackedTerms.__dataclass_fields__:
            if prefix + name in state_dict:
                self.register_buffer(name, self.get_buffer(name).new_empty(state_dict[prefix + name].shape))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self.columns = columns_if_suited(self.columns, self._terms())

    def _stored_arguments(self) -> dict[str, Any]:
        """Return a blank condition for a pickle's arguments, since the `state_dict` holds the real terms."""
        return {"condition": Condition([[]], self.columns)}
