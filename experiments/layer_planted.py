"""`ConditionalLinear` on a curved planted segment: its error, its steadiness and the cost of a step."""

from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

import torch

import torch_clr as clr
from experiments.config import from_command_line
from experiments.layer_training import Split, Training, searched_once, with_the_layer
from experiments.measure import one_thread, print_table


@dataclass(frozen=True)
class Config:
    seeds: int
    rows: int
    noise: float
    training: Training


def simulate(config: Config, real: bool, seed: int) -> tuple[Split, Split]:
    """On a planted 44% of the rows z is one curved function of two inputs. Elsewhere it is another, and noisy."""
    generator = torch.Generator().manual_seed(seed)
    cells, inputs = (2 * torch.rand(2 * config.rows, 8, generator=generator) - 1).split([6, 2], 1)
    inside = ((cells[:, 0] > 0) & (cells[:, 1] <= 0)) | ((cells[:, 2] > 0) & (cells[:, 3] > 0))
    (a, b), noise = inputs.T, torch.randn(len(cells), generator=generator)
    z = torch.where(inside, (3 * a).sin() + 2 * a * b + b**2 + config.noise * noise, 2 * (4 * b).cos() * a + noise)
    train, test = map(Split, (cells if real else cells > 0).chunk(2), inputs.chunk(2), z.chunk(2))
    return train, test


def main(config: Config) -> None:
    table = []
    with one_thread():
        for name, columns in {"Boolean": None, "real columns": clr.Columns(6)}.items():
            runs = []
            for seed in range(config.seeds):
                problem = (config.training, columns, *simulate(config, columns is not None, seed), seed)
                runs.append((with_the_layer(*problem), searched_once(*problem)))
            late = [pair for layer, _ in runs for pair in pairwise(layer.history[len(layer.history) // 2 :])]
            table.append(
                [
                    name,
                    fmean(layer.error for layer, _ in runs) / config.noise**2,
                    max(layer.error for layer, _ in runs) / config.noise**2,
                    fmean(once.error for _, once in runs) / config.noise**2,
                    min(layer.coverage for layer, _ in runs),
                    min(((old & new).sum() / (old | new).sum()).item() for old, new in late),
                    fmean(layer.seconds for layer, _ in runs) / fmean(once.seconds for _, once in runs),
                ]
            )
    header = ["x", "error / noise", "at worst", "searched once", "least coverage", "least late Jaccard"]
    print_table([*header, "step × linear head"], table)


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
