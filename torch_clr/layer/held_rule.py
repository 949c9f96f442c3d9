"""The condition and the equation that the layer serves, in buffers that survive weight averaging."""

import warnings
from math import inf, nan
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_clr.layer.state import ExactModule
from torch_clr.rules.literals import Literal, PackedTerms
from torch_clr.rules.rule_gates import decoded_terms, encoded_terms
from torch_clr.support.notices import FitWarning

_SLOTS = 16
_GROWTH = 2.0**32  # of the factor, each time that the slots are used again
_CAPACITY = 30 * _SLOTS  # conditions, before the factor would come near the largest float64
_NEGLIGIBLE = 1e-100  # a moving average wears an old slot's factor down to denormal numbers, whose ratios mean nothing


class HeldRule(ExactModule):
    """One condition and its coefficients, stored so that any average of past states reads as the newest condition.

    `AveragedModel(use_buffers=True)` averages every buffer, and the average of two conditions is no condition. So each
    new condition gets the next of several slots, the others are set to 0, and all in the slot is multiplied by a
    factor that is stored too. An average only rescales a slot, and dividing by its factor undoes that. It gives the
    condition exactly, and the coefficients averaged over the steps on which that condition was in use. When the slots
    come round again the factor grows so much that their earlier contents are lost in the rounding.

    Parameters
    ----------
    room : (int, int, int)
        The terms, literals and members of a set that fit without a change of any buffer's shape. Such a change makes
        `torch.compile` start again, and stops weight averaging.
    shape : tuple of int
        The shape of the coefficients.

    Attributes
    ----------
    marks : (slots, 2)
        The factor, and its product with the condition's serial number, which starts at 1.
    codes : (slots, terms, literals, bytes)
        The bytes of the `PackedTerms`, which are exact in every floating type.
    coefficients : (slots, *shape)
    needs_exposure : ()
        Above 0 once the equation has been fitted with an exposure. It is a buffer, so that an average takes it over.
    """

    marks: Tensor
    codes: Tensor
    coefficients: Tensor
    needs_exposure: Tensor

    def __init__(self, room: tuple[int, int, int], shape: tuple[int, ...]) -> None:
        super().__init__()
        self.room = room
        for name, size in {"marks": (2,), "codes": (), "coefficients": shape}.items():
            self.register_buffer(name, torch.zeros(_SLOTS, *size, dtype=torch.float64))
        self.register_buffer("needs_exposure", torch.zeros((), dtype=torch.float64))

    def read(self) -> tuple[PackedTerms, Tensor]:
        """Return the terms of the newest condition and its coefficients, without waiting for the device."""
        self.widen()
        slot = self._numbers().argmax(0, keepdim=True)
        factor = self.marks.index_select(0, slot)[0, 0]
        terms = decoded_terms(self.codes.index_select(0, slot)[0] / factor)
        return terms, self.coefficients.index_select(0, slot)[0] / factor

    def literals(self) -> list[list[Literal]]:
        """Return the terms of the newest condition, without the spare ones."""
        terms = self.read()[0]
        return terms.literals((~terms.operands[:, 0, 0].isnan()).nonzero()[:, 0].tolist())

    def start(self, terms: PackedTerms, coefficients: Tensor) -> None:
        """Hold a first condition, whatever the buffers contain."""
        self._write(terms, coefficients, 0)
        self.needs_exposure.zero_()

    def replace(self, terms: PackedTerms, coefficients: Tensor) -> None:
        """Hold another condition and its coefficients, in the next slot."""
        count = int(self._numbers().max().round())
        if count == _CAPACITY:
            message = f"the layer's condition has changed {count} times, which is all that an average of its buffers"
            warnings.warn(f"{message} can follow: if you use use_buffers=True, begin a new average", FitWarning, 2)
        self._write(terms, coefficients, count % _CAPACITY)

    def set_coefficients(self, coefficients: Tensor) -> None:
        self.coefficients.copy_((self.marks[:, :1] * coefficients.flatten()).view_as(self.coefficients))

    def widen(self, discard: bool = False) -> None:
        """Make the buffers float64 again after a cast in place, such as that of `FullyShardedDataParallel`.

        A cast that lost the condition raises a `ValueError`, unless `discard` says that all is about to be replaced.
        """
        if (dtype := self.marks.dtype) == torch.float64:
            return
        factors = self.marks[self.marks[:, 0] > 0, 0].double()
        is_averaged = len(factors) != 1 or bool(factors.log2() % 1)
        if not discard and (is_averaged or not all(buffer.isfinite().all() for buffer in self.buffers())):
            raise ValueError(
                f"the layer's buffers were cast to {dtype}, which can't hold its state: leave them in float64, for "
                "example with buffer_dtype=None"
            )
        with torch.inference_mode(False):
            for buffer in self.buffers():
                buffer.data = buffer.double()

    def _numbers(self) -> Tensor:
        factors, numbered = self.marks.unbind(1)
        return numbered / factors.clamp(min=_NEGLIGIBLE)

    def _write(self, terms: PackedTerms, coefficients: Tensor, earlier: int) -> None:
        rounds, slot = divmod(earlier, _SLOTS)
        factor, codes = _GROWTH**rounds, encoded_terms(_padded(terms, self.room)).double()
        if self.codes.shape[1:] != codes.shape:
            self.codes = self.marks.new_empty(_SLOTS, *codes.shape)
        self.codes.zero_()[slot] = factor * codes
        self.marks.zero_()[slot] = self.marks.new_tensor([factor, factor * (earlier + 1)])
        self.set_coefficients(coefficients)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        self.widen(discard=True)
        stored = state_dict.get(prefix + "codes")
        if stored is not None and stored.shape != self.codes.shape:
            self.codes = self.codes.new_empty(stored.shape)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def _padded(terms: PackedTerms, room: tuple[int, int, int]) -> PackedTerms:
    """Pad terms to the sizes in `room`, with infinite operands, unused literals, and terms that hold on no row."""
    count, literals, members = (max(each - size, 0) for each, size in zip(room, terms.operands.shape, strict=True))

    def filled(field: Tensor, in_literals: bool = False, in_terms: bool = False) -> Tensor:
        return pad(pad(field, (0, literals), value=in_literals), (0, 0, 0, count), value=in_terms)

    # A spare term asks that a cell equal NaN. Copies of a real term would distort a soft OR.
    operands = pad(pad(terms.operands, (0, members, 0, literals), value=inf), (0, 0, 0, 0, 0, count), value=nan)
    value, unused = filled(terms.value, in_terms=True), filled(terms.unused, in_literals=True)
    return PackedTerms(filled(terms.attribute), value, unused, filled(terms.test), operands)
