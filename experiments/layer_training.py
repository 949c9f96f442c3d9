"""One small network with each of three heads, trained with early stopping, for the layer's benchmarks."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import gaussian_nll_loss, mse_loss, softplus

import torch_clr as clr


@dataclass(frozen=True)
class Training:
    hidden: list[int]
    features: int
    batch: int
    learning_rate: float
    max_steps: int
    validate_every: int
    patience: int  # steps without a lower validation loss


@dataclass(frozen=True)
class Rows:
    """`x` for the condition, the encoder's `inputs`, and the target `z`."""

    x: Tensor
    inputs: Tensor
    z: Tensor

    def __getitem__(self, index: Tensor | slice) -> "Rows":
        return Rows(self.x[index], self.inputs[index], self.z[index])


@dataclass(frozen=True)
class Problem:
    """The first fifth of the `known` rows decides when to stop, and the rest train. The `new` rows are held out."""

    columns: clr.Columns | None
    known: Rows
    new: Rows
    seed: int


@dataclass(frozen=True)
class Score:
    """The mean squared error of the covered held-out rows, and their share."""

    error: float
    coverage: float

    @classmethod
    def of(cls, prediction: Tensor, z: Tensor, covered: Tensor) -> "Score":
        return cls((prediction - z)[covered].square().mean().item(), covered.float().mean().item())


def with_the_layer(training: Training, problem: Problem, mu: float, **settings: Any) -> tuple[Score, float]:
    """The score of a network that ends in `ConditionalLinear`, and the seconds of a step, searches included."""
    encoder = _encoder(training, problem)
    layer = clr.ConditionalLinear(problem.columns, training.features, mu, **settings)

    def loss(rows: Rows) -> Tensor:
        return cast(Tensor, layer(rows.x, encoder(rows.inputs), rows.z).loss)

    # Until its first search the layer covers every row, so it has no rule yet to stop on.
    seconds = _descend(training, nn.ModuleList([encoder, layer]), loss, problem, least_steps=layer.warmup)
    out = layer(problem.new.x, encoder(problem.new.inputs))
    return Score.of(out.prediction, problem.new.z, out.covered), seconds


def with_a_slice(training: Training, problem: Problem, shares: list[float]) -> tuple[list[Score], float]:
    """A plain network, and then for each share the slice where it errs least. The seconds leave `find_slice` out."""
    network, known, new = (
        _encoder(training, problem).append(nn.Linear(training.features, 1)),
        problem.known,
        problem.new,
    )
    seconds = _descend(training, network, lambda rows: mse_loss(network(rows.inputs)[:, 0], rows.z), problem)
    costs = (network(known.inputs)[:, 0] - known.z).square()
    slices = [clr.find_slice(known.x, costs, mu=mu, columns=problem.columns, worst=False) for mu in shares]
    return [Score.of(network(new.inputs)[:, 0], new.z, found.condition(new.x)) for found in slices], seconds


def with_a_variance_head(training: Training, problem: Problem, shares: list[float]) -> list[Score]:
    """A network that predicts its own variance, and for each share keeps its surest rows. It gives no rule."""
    network = _encoder(training, problem).append(nn.Linear(training.features, 2))

    def predicted(rows: Rows) -> tuple[Tensor, Tensor]:
        mean, spread = network(rows.inputs).unbind(1)
        return mean, softplus(spread) + 1e-6

    def loss(rows: Rows) -> Tensor:
        mean, variance = predicted(rows)
        return gaussian_nll_loss(mean, rows.z, variance)

    _descend(training, network, loss, problem)
    (mean, variance), known = predicted(problem.new), predicted(problem.known)[1]
    return [Score.of(mean, problem.new.z, variance <= known.quantile(mu)) for mu in shares]


def _encoder(training: Training, problem: Problem) -> nn.Sequential:
    torch.manual_seed(problem.seed)
    widths = [problem.known.inputs.shape[1], *training.hidden]
    hidden = [module for pair in pairwise(widths) for module in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*hidden, nn.Linear(widths[-1], training.features))


def _descend(
    training: Training, network: nn.Module, loss: Callable[[Rows], Tensor], problem: Problem, least_steps: int = 0
) -> float:
    """Leave the network frozen at its lowest validation loss, and return the seconds of a training step."""
    held = len(problem.known.z) // 5
    validation, batches = problem.known[:held], _batches(problem.known[held:], training.batch, problem.seed)
    optimiser = torch.optim.Adam(network.parameters(), training.learning_rate)
    lowest, best_step, best, seconds, step = math.inf, 0, network.state_dict(), 0.0, 0
    while step < training.max_steps and step - best_step < training.patience:
        network.train()
        for rows in [next(batches) for _ in range(training.validate_every)]:
            began = time.process_time()
            optimiser.zero_grad()
            loss(rows).backward()
            optimiser.step()
            seconds, step = seconds + time.process_time() - began, step + 1
        network.eval()
        with torch.no_grad():
            if step > least_steps and (error := loss(validation).item()) < lowest:
                lowest, best_step, best = error, step, copy.deepcopy(network.state_dict())
    network.requires_grad_(False).load_state_dict(best)
    return seconds / step


def _batches(rows: Rows, size: int, seed: int) -> Iterator[Rows]:
    generator, count = torch.Generator().manual_seed(seed), len(rows.z)
    while True:
        for index in torch.randperm(count, generator=generator).split(size)[: max(count // size, 1)]:
            yield rows[index]
