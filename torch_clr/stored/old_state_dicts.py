"""The one hook that brings the keys of an older `state_dict` up to date. Each converter leaves newer keys alone."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

State = dict[str, Any]

_STAGES = ("list_regression", "polishing", "cover", "refit", "soft_cover")
_GATE = ("attribute", "value", "unused", "test", "operands")
_SLOTS = 16


def upgrade_state_dict(kind: str, module: Any, state_dict: State, prefix: str) -> None:
    """Rename, convert and add the entries under `prefix`, in place, before a `module` of this `kind` loads them."""
    if kind in _CONVERTERS:
        own = {key.removeprefix(prefix): state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}
        _CONVERTERS[kind](own, module)
        state_dict.update({prefix + key: value for key, value in own.items()})


def _regression(state: State, module: Any) -> None:
    """Update in place the `state` of a `ConditionalLinearRegression`, whose search stages were its own until 0.3.

    The stages' keys move under "search.", and those of a stage that `module` no longer has are dropped.
    """
    for key in [key for key in state if key.split(".")[0] in _STAGES and not hasattr(module, key.split(".")[0])]:
        value = state.pop(key)
        if getattr(module.search, key.split(".")[0], None) is not None:
            state[f"search.{key}"] = value


def _gated_linear(state: State, module: Any) -> None:
    """Add to a `GatedLinear`'s `state`, in place, the literals' tests and operands, which release 0.1 did not store."""
    if "attribute" in state and "test" not in state:
        state["test"] = torch.zeros_like(state["attribute"])
        state["operands"] = torch.ones_like(state["attribute"][..., None], dtype=torch.float64).view(torch.int64)


def _rule_model(state: State, module: Any) -> None:
    """Add to an old `RuleModel`'s `state`, in place, the entries for soft thresholds that release 0.3 lacked.

    Their values keep the old behaviour, in which the thresholds' widths followed each batch and every coefficient was
    trained.
    """
    if {"gates.spreads", "weights"} <= state.keys():
        state.setdefault("gates.learned", torch.ones_like(state["gates.spreads"][::8]))
        state.setdefault("trainable", torch.ones_like(state["weights"]))


def _layer(state: State, module: Any) -> None:
    """Add to an old `ConditionalLinear`'s `state`, in place, the entries that it lacks.

    Their values say that no remembered row was left out, no search was waiting, and no exposure was needed.
    """
    if {"gate.operands", "running.weights", "steps"} <= state.keys():
        _layer_with_gate(state)
    if (seen := state.get("memory.seen")) is not None:
        state.setdefault("memory.lost", torch.zeros_like(seen))
        state.setdefault("memory.overdue", torch.zeros_like(seen))
        state.setdefault("rule.needs_exposure", torch.zeros_like(seen, dtype=torch.float64))


def _layer_with_gate(state: State) -> None:
    """Convert in place the `state` of a `ConditionalLinear` of release 0.2.

    That layer had one output, and kept its condition in a submodule `gate` of integers.
    """

    def in_first_slot(values: Tensor) -> Tensor:
        return torch.cat([values[None], values.new_zeros(_SLOTS - 1, *values.shape)]).double()

    *flags, operands = (state.pop(f"gate.{name}") for name in _GATE)
    weights = state["running.weights"] = state["running.weights"][..., None]
    state["rule.marks"] = in_first_slot(weights.new_ones(2))
    state["rule.codes"] = in_first_slot(torch.cat([torch.stack(flags, -1), operands], -1).view(torch.uint8))
    state["rule.coefficients"] = in_first_slot(weights[0])
    state["usual.centre"] = state["running.origin"].clone()
    state["usual.radius"] = torch.zeros_like(state["running.origin"])
    state["memory.steps"] = state.pop("steps")


_CONVERTERS: dict[str, Callable[[State, Any], None]] = {
    "conditional linear regression": _regression,
    "gated linear": _gated_linear,
    "conditional linear": _layer,
    "rule model": _rule_model,
}
