"""Read what release 0.2 stored of a layer. It had one output, and kept its condition in a `gate` of integers."""

from typing import Any

import torch

from torch_clr.layer.held_rule import HeldRule
from torch_clr.layer.state import UsualRange
from torch_clr.logic.packed import PackedTerms

_GATE = ("attribute", "value", "unused", "test", "operands")


def upgrade_state_dict(state_dict: dict[str, Any], prefix: str, room: tuple[int, int, int]) -> None:
    """Bring the layer's entries to today's form, in place."""
    _upgrade_gate(state_dict, prefix, room)
    if (seen := state_dict.get(prefix + "memory.seen")) is not None:
        for name, zero in _added_zeros(seen).items():
            state_dict.setdefault(prefix + name, zero)


def _added_zeros(seen: torch.Tensor) -> dict[str, torch.Tensor]:
    """The entries that a state may lack, in which case no row is lost, no search waits and no exposure is needed."""
    dtypes = {"memory.lost": torch.int64, "memory.overdue": torch.int64, "rule.needs_exposure": torch.float64}
    return {name: seen.new_zeros((), dtype=dtype) for name, dtype in dtypes.items()}


def _upgrade_gate(state_dict: dict[str, Any], prefix: str, room: tuple[int, int, int]) -> None:
    if not all(prefix + name in state_dict for name in ("gate.operands", "running.weights", "steps")):
        return
    attribute, value, unused, test, operands = (state_dict.pop(f"{prefix}gate.{name}") for name in _GATE)
    padded = PackedTerms(attribute, value, unused, test, operands.view(torch.float64))
    # The room for more terms was filled with copies of the last.
    terms = dict.fromkeys(map(tuple, padded.literals(range(len(padded)))))
    weights = state_dict[prefix + "running.weights"] = state_dict[prefix + "running.weights"][..., None]
    with torch.device(weights.device):
        rule, usual = HeldRule(room, weights.shape[1:]), UsualRange(weights.shape[1])
    rule.start(PackedTerms.of(list(terms), weights.device), weights[0])
    usual.centre = state_dict[prefix + "running.origin"].clone()
    state_dict[prefix + "memory.steps"] = state_dict.pop(prefix + "steps")
    rule.state_dict(destination=state_dict, prefix=prefix + "rule.")
    usual.state_dict(destination=state_dict, prefix=prefix + "usual.")


def upgrade_pickle(layer: Any) -> None:
    """Give an unpickled layer today's parts, and move its state into them."""
    if "gate" not in layer._modules:
        zeros = _added_zeros(layer.memory.seen)
        if not hasattr(layer.memory, "lost"):
            layer.memory.lost, layer.memory.overdue = zeros["memory.lost"], zeros["memory.overdue"]
            layer.rule.register_buffer("needs_exposure", zeros["rule.needs_exposure"])
        return
    layer.memory.store_rows = True
    stored, gate = layer.state_dict(), layer.gate
    del layer.gate, layer._buffers["steps"]
    with torch.device(stored["steps"].device):
        layer._make_state(gate.shape, len(layer.memory.cells), layer.running.momentum)
    layer.load_state_dict(stored)
