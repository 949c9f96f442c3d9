"""The collectives of a fit on `torch.distributed`. Without a process group they do nothing."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

Value = TypeVar("Value")


class Ranks:
    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        self.group = group
        self.rank = 0 if group is None else dist.get_rank(group)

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
        dist.all_gather_object(outcomes, (value, report), group=self.group)
        for rank, (_, report) in enumerate(outcomes):
            if report:
                raise (ValueError if report[0] else RuntimeError)(f"rank {rank}: {report[1]}") from failure
        return [value for value, _ in outcomes]

    def sum(self, values: Tensor) -> Tensor:
        return values if self.group is None else _AllReduce.apply(values, self.group)


class _AllReduce(torch.autograd.Function):
    """The backward pass sums over the ranks too. `DistributedDataParallel` averages, which cancels that."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: "dist.ProcessGroup") -> Tensor:
        ctx.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllReduce.apply(gradient, ctx.group), None
