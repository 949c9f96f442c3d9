"""One network, trained with `ConditionalLinear` or with a linear head, for the layer's benchmarks."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

import torch_clr as clr


@dataclass(frozen=True)
class Training:
    mu: float
    hidden: list[int]
    features: int
    steps: int
    batch: int
    learning_rate: float


@dataclass(frozen=True)
class Split:
    """Rows: `x` for the condition, the encoder's `inputs`, and the target `z`."""

    x: Tensor
    inputs: Tensor
    z: Tensor


@dataclass(frozen=True)
class Trained:
    """The test rows' gate and squared errors, the seconds of a step, and the gate after each tenth of the steps."""

    covered: Tensor
    errors: Tensor
    seconds: float
    history: list[Tensor]

    @property
    def error(self) -> float:
        return self.errors[self.covered].mean().item()

    @property
    def coverage(self) -> float:
        return self.covered.float().mean().item()


def with_the_layer(training: Training, columns: clr.Columns | None, train: Split, test: Split, seed: int) -> Trained:
    encoder = _encoder(training, train, seed)
    layer, conditions = clr.ConditionalLinear(columns, training.features, training.mu), []

    def loss(step: int, rows: Tensor) -> Tensor:
        if step % max(training.steps // 10, 1) == 1:
            conditions.append(layer.condition)
        return layer(train.x[rows], encoder(train.inputs[rows]), train.z[rows]).loss

    seconds = _descend(training, encoder, loss, len(train.z), seed)
    with torch.no_grad():
        out = layer.eval()(test.x, encoder(test.inputs))
    history = [condition(test.x) for condition in [*conditions, layer.condition]]
    return Trained(out.covered, (out.prediction - test.z).square(), seconds, history)


def searched_once(training: Training, columns: clr.Columns | None, train: Split, test: Split, seed: int) -> Trained:
    """Train on all rows, then run the default search on the features. The seconds leave that search out."""
    encoder = _encoder(training, train, seed)
    network = nn.Sequential(encoder, nn.Linear(training.features, 1))

    def loss(step: int, rows: Tensor) -> Tensor:
        return nn.functional.mse_loss(network(train.inputs[rows])[:, 0], train.z[rows])

    seconds = _descend(training, network, loss, len(train.z), seed)
    with torch.no_grad():
        seen, new = (nn.functional.pad(encoder(rows.inputs), (0, 1), value=1.0) for rows in (train, test))
    best = clr.ConditionalLinearRegression(training.mu, columns=columns, progress=False)(train.x, seen, train.z).best
    return Trained(best.condition(test.x), (new @ best.weights - test.z).square(), seconds, [])


def _encoder(training: Training, train: Split, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    widths = [train.inputs.shape[1], *training.hidden]
    hidden = [module for pair in pairwise(widths) for module in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*hidden, nn.Linear(widths[-1], training.features))


def _descend(
    training: Training, network: nn.Module, loss: Callable[[int, Tensor], Tensor], rows: int, seed: int
) -> float:
    optimiser = torch.optim.Adam(network.parameters(), training.learning_rate)
    generator, batches = torch.Generator().manual_seed(seed), list[Tensor]()
    while len(batches) < training.steps:
        batches += torch.randperm(rows, generator=generator).split(training.batch)[: max(rows // training.batch, 1)]
    began = time.process_time()
    for step in range(training.steps):
        optimiser.zero_grad()
        loss(step, batches[step]).backward()
        optimiser.step()
    return (time.process_time() - began) / training.steps
