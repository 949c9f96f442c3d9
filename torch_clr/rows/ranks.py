"""The collectives of a fit on `torch.distributed`. Without a process group they do nothing."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from torch_clr.support.transforming import differentiating

Value = TypeVar("Value")


class Ranks:
    """The processes of a `torch.distributed` group, or this process alone if the group is None.

    NCCL sends objects through the current GPU, so that is set to the `device` of the rows, or else to the group's own.
    """

    def __init__(self, group: "dist.ProcessGroup | None", device: torch.device | None = None) -> None:
        if group is not None and differentiating():
            raise NotImplementedError("torch.func can't cross a process_group: use backward() or torch.autograd.grad")
        self.group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        devices = () if group is None else (device, group.bound_device_id)
        self._gpu = next((each for each in devices if each is not None and each.type == "cuda"), None)

    def gather(self, work: Callable[[], Value]) -> list[Value]:
        """Run `work` and return every rank's value. If it fails on one, all raise, so that none is left waiting."""
        if self.group is None:
            return [work()]
        value, failure = None, None
        try:
            value = work()
        except Exception as error:
            failure = error
        outcomes: list[Any] = [None] * dist.get_world_size(self.group)
        report = failure and (isinstance(failure, ValueError), str(failure))
        with nullcontext() if self._gpu is None else torch.cuda.device(self._gpu):
            dist.all_gather_object(outcomes, (value, report), group=self.group)
        for rank, (_, report) in enumerate(outcomes):
            if report:
                raise (ValueError if report[0] else RuntimeError)(f"rank {rank}: {report[1]}") from failure
        return [value for value, _ in outcomes]

    def sum(self, values: Tensor) -> Tensor:
        """Return the sum of `values` over all ranks. It is differentiable."""
        return values if self.group is None else _AllReduce.apply(values, self.group)


class _AllReduce(torch.autograd.Function):
    """A sum over the ranks whose backward pass sums too. `DistributedDataParallel` averages, which cancels that."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: "dist.ProcessGroup") -> Tensor:
        ctx.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(gradient, ctx.group), None
