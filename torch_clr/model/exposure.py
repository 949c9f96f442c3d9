"""A model that was fitted with an exposure predicts only with one."""

from typing import Any

from torch import Tensor

from torch_clr.families import Family
from torch_clr.support.loading import ResizableModule

MISSING_EXPOSURE = (
    "the model was fitted with an exposure, so pass exposure= here too. With an exposure of 1, a prediction is a rate"
)


class ExposedModule(ResizableModule):
    """A module that adds the exposure to the values of its equations, and knows whether it needs one.

    Attributes
    ----------
    needs_exposure : bool
        Whether a call without an exposure raises a `ValueError`. The `state_dict` keeps this flag. It is no buffer, so
        that `torch.compile` and `torch.export` can read it.
    """

    family: Family
    needs_exposure: bool = False

    def _set_needs_exposure(self, needs_exposure: bool) -> None:
        if needs_exposure and not self.family.takes_exposure:
            raise ValueError(f"needs_exposure is for counts and amounts, and the {self.family.name} family takes none")
        self.needs_exposure = bool(needs_exposure)

    def _with_exposure(self, linear: Tensor, exposure: Tensor | None, has_outputs: bool = False) -> Tensor:
        """Add the exposure (..., N) to values on the link's scale, which are (..., N, T) if `has_outputs`."""
        if (offset := self.family.offset(exposure)) is None:
            if self.needs_exposure:
                raise ValueError(MISSING_EXPOSURE)
            return linear
        rows = linear.shape[-2 if has_outputs else -1] if linear.ndim else 1
        if offset.ndim and offset.shape[-1] != rows:
            raise ValueError(f"exposure must have shape (..., {rows}), got {tuple(offset.shape)}")
        return linear + (offset[..., None] if has_outputs else offset).to(linear.dtype)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.family.takes_exposure:
            destination[prefix + "needs_exposure"] = next(self.parameters()).new_tensor(float(self.needs_exposure))

    def _adapt_to(self, state_dict: dict[str, Any], prefix: str) -> None:
        super()._adapt_to(state_dict, prefix)
        if self.family.takes_exposure:
            self.needs_exposure = bool(state_dict.pop(prefix + "needs_exposure", self.needs_exposure))
