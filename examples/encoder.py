"""Train an encoder through the pipeline, so that a nonlinear segment becomes linear."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import torch_clr as clr
from experiments.config import from_command_line
from experiments.figures import BLUE, GREY, panels
from experiments.measure import print_table

Data = tuple[Tensor, Tensor, Tensor]
MU = 0.45


@dataclass(frozen=True)
class Config:
    seeds: int
    rows: int
    noise: float
    features: int
    hidden: int
    steps: int
    learning_rate: float
    collapse_penalty: float
    figure: str


def simulate(config: Config, seed: int) -> tuple[Data, Data]:
    """Training and test rows. On the planted half z is one curved function of y; elsewhere another, and noisy."""
    data = clr.datasets.planted(2 * config.rows, attributes=5, dim=2, n_terms=2, seed=seed)
    a, b = data.y.T
    noise = torch.randn(len(a), dtype=a.dtype, generator=torch.Generator().manual_seed(seed))
    inside, outside = (3 * a).sin() + 2 * a * b + b**2, 2 * (4 * b).cos() * a
    z = torch.where(data.condition(data.x), inside + config.noise * noise, outside + noise)
    train, test = zip(data.x.chunk(2), data.y.chunk(2), z.chunk(2), strict=True)
    return train, test


def with_ones(features: Tensor) -> Tensor:
    return nn.functional.pad(features, (0, 1), value=1.0)


def trained_encoder(config: Config, seed: int, y: Tensor, loss: Callable[[Tensor], Tensor]) -> nn.Module:
    torch.manual_seed(seed)
    layers = [nn.Linear(2, config.hidden), nn.Tanh(), nn.Linear(config.hidden, config.features)]
    encoder = nn.Sequential(*layers).double()
    optimiser = torch.optim.Adam(encoder.parameters(), config.learning_rate)
    for _ in range(config.steps):
        features = encoder(y)
        # Least squares doesn't mind features that shrink or merge, so hold their covariance near the identity.
        # The logarithm grows without bound as any direction's variance goes to zero.
        covariance = features.T.cov()
        collapse = covariance.trace() - covariance.logdet()
        optimiser.zero_grad()
        (loss(with_ones(features)) + config.collapse_penalty * collapse).backward()
        optimiser.step()
    return encoder.requires_grad_(False)


def encoders(config: Config, seed: int, train: Data) -> dict[str, nn.Module]:
    x, y, z = train
    head = clr.ConditionalLinearRegression(MU, max_levels=2, progress=False)

    def loss_on_all_rows(features: Tensor) -> Tensor:
        return (features @ torch.linalg.lstsq(features, z[:, None]).solution[:, 0] - z).square().mean()

    return {
        "raw features": nn.Identity(),
        "encoder trained on all rows": trained_encoder(config, seed, y, loss_on_all_rows),
        "encoder trained through the pipeline": trained_encoder(config, seed, y, lambda f: head(x, f, z).best.loss),
    }


def main(config: Config) -> None:
    figures: dict[str, list[list[float]]] = {}
    with panels(config.figure, 3, width=3.4, share_y=True) as axes:
        for seed in range(config.seeds):
            train, (x, y, z) = simulate(config, seed)
            for ax, (name, encoder) in zip(axes, encoders(config, seed, train).items(), strict=True):
                best = clr.ConditionalLinearRegression(MU)(train[0], with_ones(encoder(train[1])), train[2]).best
                prediction, covered = with_ones(encoder(y)) @ best.weights, best.condition(x)
                error, spread = (prediction - z)[covered].square().mean(), torch.linalg.eigvalsh(encoder(y).T.cov())
                figures.setdefault(name, []).append([error.item(), covered.double().mean().item(), spread[0].item()])
                if seed == 0:
                    ax.scatter(prediction[~covered], z[~covered], 4, GREY, label="other rows")
                    ax.scatter(prediction[covered], z[covered], 4, BLUE, label="covered")
                    ax.set(xlabel="prediction")
                    ax.set_title(name, fontsize=10)
        axes[0].set(ylabel="held-out z")
        axes[0].legend(frameon=False, markerscale=3)
    runs = {name: torch.tensor(values).T for name, values in figures.items()}
    raw = runs["raw features"][0]
    print_table(
        ["features", "held-out error", "worst ratio to raw", "coverage", "least variance of a feature direction"],
        [
            [name, float(error.mean()), float((error / raw).max()), float(coverage.mean()), float(spread.min())]
            for name, (error, coverage, spread) in runs.items()
        ],
    )


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
