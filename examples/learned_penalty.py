"""Learn λ and the terms' weights through Algorithm 1, against a validation loss, with few rows per term."""

from dataclasses import dataclass

import torch
from torch import Tensor

import torch_clr as clr
from experiments.config import from_command_line
from experiments.figures import BLUE, GREY, ORANGE, panels
from experiments.measure import print_table


@dataclass(frozen=True)
class Config:
    seeds: int
    terms: int
    corrupted_terms: int
    dim: int
    rows_per_term: int
    noise: float
    solvers: list[str]
    steps: int
    learning_rate: float
    figure: str


def simulate(config: Config, seed: int) -> list[clr.TermLosses]:
    """Training, validation and test losses. The terms' true weights differ along one direction only.

    The training rows of the first terms have ten times the noise.
    """
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    truth = normal(config.dim) + normal(config.terms, 1) * normal(config.dim) / config.dim**0.5
    corrupted = torch.arange(config.terms)[:, None] < config.corrupted_terms
    parts = []
    clean = torch.ones(())
    for rows, factor in [(config.rows_per_term, 1 + 9 * corrupted), (config.rows_per_term, clean), (1000, clean)]:
        y = normal(config.terms, rows, config.dim)
        z = (y @ truth[..., None])[..., 0] + config.noise * factor * normal(config.terms, rows)
        values = torch.cat([-z[..., None], y], -1)
        parts.append(clr.TermLosses.from_sums(values.mT @ values, z.new_full((config.terms,), rows)))
    return parts


def pooled_fit(losses: clr.TermLosses, weight: Tensor) -> Tensor:
    total = (weight[:, None, None] * losses.sums()).sum(0, keepdim=True)
    return clr.TermLosses.from_sums(total, (weight * losses.sizes).sum(0, keepdim=True)).least_squares()[0]


def learn(config: Config, solver: str, parts: list[clr.TermLosses]) -> tuple[list[float], Tensor]:
    """The test error at each step, and the terms' weights at the last."""
    train, validation, test = parts
    log_penalty = torch.zeros((), dtype=torch.float64, requires_grad=True)
    logits = torch.zeros_like(train.sizes, requires_grad=True)
    optimiser, algorithm_1 = torch.optim.Adam([log_penalty, logits], config.learning_rate), clr.SoftRegression(solver)
    errors = []
    for _ in range(config.steps):
        trust = logits.sigmoid()
        weighted = clr.TermLosses(train.matrices, train.sizes * trust)
        weights = algorithm_1(weighted, log_penalty.exp(), center=pooled_fit(train, trust)).weights
        errors.append(test.at(weights).mean().item())
        optimiser.zero_grad()
        validation.at(weights).mean().log().backward()
        optimiser.step()
    return errors, logits.detach().sigmoid()


def least_squares_errors(parts: list[clr.TermLosses]) -> dict[str, float]:
    train, validation, test = parts
    fits = {}
    for rows, losses in {"training rows": train, "training and validation rows": train + validation}.items():
        fits[f"per-term least squares, {rows}"] = losses.least_squares()
        fits[f"pooled least squares, {rows}"] = pooled_fit(losses, torch.ones_like(losses.sizes))
    return {name: test.at(weights).mean().item() for name, weights in fits.items()}


def main(config: Config) -> None:
    problems = [simulate(config, seed) for seed in range(config.seeds)]
    peers = [least_squares_errors(parts) for parts in problems]
    errors = {name: sum(peer[name] for peer in peers) / config.seeds for name in peers[0]}
    with panels(config.figure, 2) as (curves, bars):
        for solver, colour, style in zip(config.solvers, (BLUE, ORANGE), ("-", "--"), strict=False):
            runs = [learn(config, solver, parts) for parts in problems]
            curve = torch.tensor([curve for curve, _ in runs]).mean(0)
            errors[f"Algorithm 1, {solver}, before learning"], errors[f"Algorithm 1, {solver}"] = curve[
                [0, -1]
            ].tolist()
            curves.plot(curve, style, color=colour, label=solver)
        curves.axhline(errors["pooled least squares, training rows"], color=GREY, label="pooled least squares")
        curves.set(xlabel="step", ylabel="test error", ylim=0)
        curves.legend(frameon=False)
        trust, cut = torch.stack([trust for _, trust in runs]).mean(0), config.corrupted_terms
        bars.bar(range(cut), trust[:cut].numpy(), color=ORANGE, label="corrupted")
        bars.bar(range(cut, config.terms), trust[cut:].numpy(), color=BLUE, label="clean")
        bars.set(xlabel="term", ylabel="learned weight", ylim=(0, 1), xticks=range(0, config.terms, 3))
        bars.legend(frameon=False, ncols=2)
    print_table(["fit", "test error"], errors.items())


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
