"""The conditions of a list of rules as a module, whose thresholds can be learned.

The terms are held as bytes in floating-point buffers, so that neither a cast nor weight averaging changes them.
`.half()` would round a threshold, and `AveragedModel(use_buffers=True)` truncates integers and can't subtract Booleans.
A byte is exact in every floating type, and rounding takes out the error in the average of a constant.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torch_clr.rules.columns import Columns
from torch_clr.rules.condition import Condition
from torch_clr.rules.literals import PackedTerms, Test, columns_read
from torch_clr.rules.prediction import soft_or
from torch_clr.rules.thresholds import column_spreads
from torch_clr.support.checks import require_tensor
from torch_clr.support.loading import ResizableModule

_FIELDS = 4  # of a literal, before its operands
# A learned threshold is rounded to this many digits of its column's standard deviation, so that it prints short.
_DIGITS = 5


def bytes_of(values: Tensor) -> Tensor:
    """Return the (..., 8 n) bytes of (..., n) float64 or int64 values, as floats."""
    return values.contiguous().view(torch.uint8).float()


def values_of(codes: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """Return the float64 or int64 values whose bytes `bytes_of` gave."""
    return codes.round().to(torch.uint8).view(dtype)


def encoded_terms(terms: PackedTerms) -> Tensor:
    """Return m terms of k literals as one (m, k, bytes) tensor of floats, each of which holds a byte."""
    fields = torch.stack([terms.attribute, terms.value, terms.unused, terms.test], -1)
    return bytes_of(torch.cat([fields, terms.operands.view(torch.int64)], -1))


def decoded_terms(codes: Tensor) -> PackedTerms:
    """Return the terms whose bytes `encoded_terms` gave."""
    attribute, value, unused, test = values_of(codes[..., : 8 * _FIELDS], torch.int64).unbind(-1)
    return PackedTerms(attribute, value.bool(), unused.bool(), test, values_of(codes[..., 8 * _FIELDS :]))


class RuleGates(ResizableModule):
    """The module that holds the m terms of R conditions, and finds the rows on which each condition holds.

    Attributes
    ----------
    codes : (m, k, bytes)
        The terms, as `encoded_terms` gives them.
    members : (R, m)
        1 for the terms of each condition, and otherwise 0.
    shifts : (m, k) Parameter, or None until `soften`
        How far each threshold has moved, in units of its column's entry in `spreads`.
    spreads : (8 C,)
        The columns' standard deviations when they were softened, as the bytes of float64 values.
    learned : (C,)
        1 for the columns whose width follows their spread in each batch, and otherwise 0.
    """

    codes: Tensor
    members: Tensor
    shifts: nn.Parameter | None
    spreads: Tensor
    learned: Tensor

    def __init__(self, conditions: Sequence[Condition], columns: Columns | None, device: torch.device) -> None:
        super().__init__()
        known = [each.columns for each in conditions if each.columns is not None]
        self.columns = columns or next((each for each in known if each.are_named), max(known, key=len, default=None))
        if self.columns is not None:
            conditions = [each.bound_to(self.columns) for each in conditions]
        terms = [term for each in conditions for term in each.terms]
        self.register_buffer("codes", encoded_terms(PackedTerms.of(terms, device)))
        owners = [place for place, each in enumerate(conditions) for _ in each.terms]
        places = torch.arange(len(conditions), device=device)
        self.register_buffer("members", (places[:, None] == places.new_tensor(owners)).float())
        self.register_parameter("shifts", None)
        self.register_buffer("spreads", None)
        self.register_buffer("learned", None)
        self.width: float | None = None
        self._least_columns = max(columns_read(terms), default=-1) + 1

    @property
    def conditions(self) -> tuple[Condition, ...]:
        terms = self._hard_terms()
        return tuple(Condition(terms.literals(own.nonzero()[:, 0].tolist()), self.columns) for own in self.members)

    def check(self, x: Tensor) -> None:
        require_tensor("x", x)
        if self.columns is not None and self.columns.are_named:
            self.columns.check(x)
        elif x.ndim < 2 or x.shape[-1] < self._least_columns:
            raise ValueError(f"x must have shape (..., N, C) with C >= {self._least_columns}, got {tuple(x.shape)}")
        elif self.columns is None and self._least_columns and x.dtype != torch.bool:
            raise ValueError(f"x must be Boolean, as the conditions' attributes are, got dtype {x.dtype}")

    def holds(self, x: Tensor) -> Tensor:
        """Return the (..., R, N) mask of the rows of `x` (..., N, C) on which each condition holds."""
        return (self._hard_terms()(x)[..., None, :, :] & self.members.bool()[..., None]).any(-2)

    def soft(self, x: Tensor) -> Tensor:
        """Return how far each condition holds on each row, from 0 to 1, with soft thresholds: (..., R, N)."""
        assert self.width is not None
        fixed = values_of(self.spreads)
        scale = self.width * column_spreads(x.double(), fixed).where(self.learned > 0, fixed)
        terms = decoded_terms(self.codes)
        held = _moved(terms, self._thresholds(terms)).soft(x, scale)
        return soft_or(held[..., None, :, :] * self.members.bool()[..., None])

    def soften(self, x: Tensor, width: float, dtype: torch.dtype, learned_columns: Any) -> None:
        """Make the thresholds learnable, and soft over `width` standard deviations of the columns of `x`.

        The new parameter has this `dtype`. `learned_columns` is as in `RuleModel.soften`.
        """
        self.check(x)
        if not x.is_floating_point():
            raise ValueError(f"only conditions on real columns have thresholds to soften, but x has dtype {x.dtype}")
        columns = self.columns if self.columns is not None and self.columns.are_named else Columns(x.shape[-1])
        if learned_columns is None:
            learned_columns = [x.requires_grad] * len(columns)
        self.learned = columns.mask(columns.by_place("learned_columns", learned_columns), x.device).float()
        with torch.no_grad():
            self.codes = encoded_terms(self._hard_terms())
            self.spreads = bytes_of(column_spreads(x.double().flatten(0, -2)))
            if self.shifts is None:
                self.shifts = nn.Parameter(self.codes.new_zeros(self.codes.shape[:2], dtype=dtype))
            self.shifts.zero_()
        self.width = width

    def _thresholds(self, terms: PackedTerms) -> Tensor:
        """Return the (m, k) thresholds of the stored `terms` plus their learned shifts, in the columns' units."""
        assert self.shifts is not None
        return terms.operands[..., 0] + values_of(self.spreads)[terms.attribute] * self.shifts

    def _hard_terms(self) -> PackedTerms:
        """Return the terms, with each learned threshold rounded to a few digits."""
        terms = decoded_terms(self.codes)
        if self.shifts is None:
            return terms
        exponent = values_of(self.spreads)[terms.attribute].log10().floor() - _DIGITS + 1
        unit, parts = (10 ** each.clamp(min=0) for each in (exponent, -exponent))
        thresholds = self._thresholds(terms).detach()
        return _moved(terms, ((thresholds * parts / unit).round() * unit / parts).where(self.shifts != 0, thresholds))

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        # The width is no buffer, since `.half()` must not round it.
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.width is not None:
            destination[prefix + "width"] = self.members.new_tensor(self.width, dtype=torch.float64)

    def _adapt_to(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Resize the buffers for a `state_dict` of any conditions. The state of a softened model softens this one."""
        device = self.members.device
        for name in ("codes", "members", "spreads", "learned"):
            if prefix + name in state_dict:
                setattr(self, name, torch.empty_like(state_dict[prefix + name], device=device))
        if prefix + "width" in state_dict and prefix + "shifts" in state_dict:
            self.width, shifts = float(state_dict.pop(prefix + "width")), state_dict[prefix + "shifts"]
            if self.shifts is None or self.shifts.shape != shifts.shape:
                self.shifts = nn.Parameter(torch.empty_like(shifts, device=device))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        terms = decoded_terms(self.codes)
        self._least_columns = max(terms.attribute[~terms.unused].tolist(), default=-1) + 1
        self.columns = columns_if_suited(self.columns, terms)


def columns_if_suited(columns: Columns | None, terms: PackedTerms) -> Columns | None:
    """Return `columns` if the `terms` could be about them, and otherwise None.

    The terms come from a `state_dict`, which has no names. They don't suit the columns if a literal tests a Boolean
    attribute, or reads a column past the last.
    """
    is_foreign = (terms.test == Test.FLAG.value) | (terms.attribute >= len(columns or ()))
    return None if (is_foreign & ~terms.unused).any() else columns


def _moved(terms: PackedTerms, thresholds: Tensor) -> PackedTerms:
    """Return a copy of the `terms` with these (m, k) `thresholds`. Literals of other kinds stay as they are."""
    is_threshold = terms.test[..., None] == Test.ABOVE.value
    return replace(terms, operands=thresholds[..., None].where(is_threshold, terms.operands))
