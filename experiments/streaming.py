"""Streams of tensors on one thread: how time and memory grow with the rows, and what condition is found."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import torch_clr as clr
from experiments.config import from_command_line
from experiments.measure import in_fresh_process, print_table


@dataclass(frozen=True)
class Config:
    attributes: list[int]
    dim: int
    rows: list[int]
    chunk_rows: int


def planted(config: Config, attributes: int) -> clr.datasets.PlantedProblem:
    return clr.datasets.planted(config.chunk_rows, attributes, config.dim)


def chunks(data: clr.datasets.PlantedProblem, rows: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The planted rows again and again with fresh noise, so that making a chunk costs less than using it."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(rows // len(data.z)):
        yield data.x.clone(), data.y.clone(), data.z + torch.rand(len(data.z), generator=generator) - 0.5


def fit(config: Config, attributes: int, rows: int, streamed: bool) -> clr.Condition:
    source = partial(chunks, planted(config, attributes), rows)
    model = clr.ConditionalLinearRegression(0.5, progress=False)
    return (model.stream(source) if streamed else model(*map(torch.cat, zip(*source(), strict=True)))).best.condition


def main(config: Config) -> None:
    table = []
    for attributes in config.attributes:
        data, streams = planted(config, attributes), []
        for rows in config.rows:
            found, elapsed, peak = in_fresh_process(fit, config, attributes, rows, True)
            whole, _, whole_peak = in_fresh_process(fit, config, attributes, rows, False)
            streams.append((elapsed, peak))
            growth = elapsed / streams[0][0], peak / streams[0][1]
            recovered = torch.equal(found(data.x), data.condition(data.x))
            table.append([attributes, f"{rows:,}", elapsed, peak, *growth, whole_peak, found == whole, recovered])
    header = ["n", "N", "seconds", "peak GB", "time ratio", "memory ratio", "in memory: peak GB"]
    print_table([*header, "same condition as in memory", "planted rows"], table)


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
