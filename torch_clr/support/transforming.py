"""Let code that branches on values run under `torch.func` and `torch.compile`, or refuse with the way that works."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")
Work = Callable[..., tuple[Tensor, ...]]


def transformed(*tensors: Tensor) -> bool:
    """Return whether a transform of `torch.func` wraps any of the tensors."""
    if torch.compiler.is_compiling():
        return False
    return any(torch.func.debug_unwrap(tensor, recurse=False) is not tensor for tensor in tensors)


def differentiating() -> bool:
    """Return whether `torch.func` is taking a derivative, in which case it wraps every new tensor."""
    return transformed(torch.empty(0, device="cpu"))


def tracked(*tensors: Tensor) -> bool:
    """Return whether a derivative in any of the tensors may be asked for.

    `requires_grad` misses forward mode and `vmap`.
    """
    if transformed(*tensors) or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        return True
    return any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors)


def untracked(work: Work, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Return `work(*tensors)`, run on detached tensors and outside of every `torch.func` transform.

    `work` returns a tuple of tensors, and must read no other tensor. Each enclosing `vmap` puts its dimension in front
    of every argument, and expects it in front of every result.
    """
    values = [tensor.detach() for tensor in tensors]
    return _Untracked.apply(work, *values) if transformed(*values) else work(*values)


def untracked_batch(work: Work, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Return `work(*tensors)`, run on detached tensors and outside of every `torch.func` transform.

    The tensors and the results have one leading batch dimension. Unlike in `untracked`, the dimension of any enclosing
    `vmap` is merged into that one, so `work` never sees an extra dimension.
    """
    ndim = tensors[0].ndim

    def flat(*values: Tensor) -> tuple[Tensor, ...]:
        if not (mapped := values[0].ndim - ndim):
            return work(*values)
        results = work(*(value.flatten(0, mapped) for value in values))
        return tuple(result.unflatten(0, values[0].shape[: mapped + 1]) for result in results)

    return untracked(flat, *tensors)


@contextmanager
def no_autocast() -> Iterator[None]:
    """Leave the caller's autocast, which would take float32 products in half precision."""
    with ExitStack() as stack:
        for device in ("cpu", "cuda", "mps", "xpu"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield


@contextmanager
def no_derivatives() -> Iterator[None]:
    """Enter inference mode, where operations cost least, or the nearest mode that `torch.func` allows. Autocast is off.

    The caller must clone any tensor that leaves the block.
    """
    if differentiating():
        # torch has no public switch for forward mode. Without this one, the block only computes needless tangents.
        forward_mode = getattr(forward_ad, "_set_fwd_grad_enabled", nullcontext)
        with torch.no_grad(), forward_mode(False), no_autocast():
            yield
    else:
        with torch.inference_mode(), no_autocast():
            yield


def drawn(draw: Callable[[], Tensor]) -> Tensor:
    """Return the random tensor `draw()`, which is drawn outside of any `torch.func` derivative.

    The `vmap` inside `jacfwd` would refuse a random operation.
    """
    return _Untracked.apply(lambda: (draw(),))[0] if differentiating() else draw()


def refuse_vmap(what: str, *values: object) -> None:
    """Raise a NotImplementedError that names the stage `what`, if `vmap` maps over any tensor among the `values`."""
    for value in values:
        if isinstance(value, Tensor) and transformed(value):
            untracked(functools.partial(_require_unmapped, what, value.ndim), value)


def uncompiled(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """Decorate a function as `torch.compiler.disable` does, but load the compiler only if something is compiled.

    Loading it takes a second.
    """
    reason = (
        f"{function.__qualname__} takes steps that depend on the data, so it can't be part of one graph: compile "
        "without fullgraph=True, or serve the rule with result.best.to_module()"
    )
    disabled: list[Callable[Arguments, Value]] = []

    def run(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Value:
        # The order matters: the compiler would take a second to trace `sys.modules`.
        if not torch.compiler.is_compiling() and "torch._dynamo" not in sys.modules:
            return function(*arguments, **keywords)
        if torch.compiler.is_exporting():
            raise NotImplementedError(reason)
        if not disabled:
            if torch.compiler.is_dynamo_compiling():
                # The public `disable` breaks the graph too, but can't give the reason while it is being traced.
                torch._dynamo.graph_break(msg=reason)
            disabled.append(torch.compiler.disable(function, reason=reason))
        return disabled[0](*arguments, **keywords)

    # The compiler counts its recompilations for each code object, and warns past a few.
    run.__code__ = run.__code__.replace(co_name=function.__name__)
    return functools.wraps(function)(run)


def _require_unmapped(what: str, ndim: int, value: Tensor) -> tuple[Tensor, ...]:
    if value.ndim > ndim:
        raise NotImplementedError(
            f"vmap can't map over {what}, whose steps depend on the data: give the inputs a leading batch dimension"
        )
    return ()


class _Untracked(torch.autograd.Function):
    @staticmethod
    def forward(work: Work, *values: Tensor) -> tuple[Tensor, ...]:
        return work(*values)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        """Save nothing: the values are detached, so no derivative is ever asked for."""

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], work: Work, *values: Tensor) -> tuple[Any, Any]:
        pairs = zip(values, in_dims[1:], strict=True)
        mapped = [one.expand(info.batch_size, *one.shape) if dim is None else one.movedim(dim, 0) for one, dim in pairs]
        results = untracked(work, *mapped)
        return results, (0,) * len(results)
