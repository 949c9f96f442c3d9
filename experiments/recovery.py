"""How often the planted rows come first, against N, noise, d and μ, beside Theorem 2.3's condition."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch

import torch_clr as clr
from experiments.config import from_command_line
from experiments.figures import BLUE, GREY, ORANGE, panels
from experiments.measure import print_table


@dataclass(frozen=True)
class Base:
    rows: int
    attributes: int
    dim: int
    n_terms: int
    mu: float
    noise: float


@dataclass(frozen=True)
class Sweeps:
    rows: list[int]
    noise: list[float]
    dim: list[int]
    mu: list[float]


@dataclass(frozen=True)
class Config:
    trials: int
    figure: str
    base: Base
    sweeps: Sweeps


def rates(settings: dict[str, Any], trials: int) -> list[float]:
    """The shares of trials with the planted rows first, with them in the list, and in which the theorem applies."""
    problems = [clr.datasets.planted(**settings, seed=seed) for seed in range(trials)]
    x, y, z = (torch.stack([getattr(data, name) for data in problems]) for name in "xyz")
    with warnings.catch_warnings(action="ignore", category=clr.FitWarning):  # the hard settings empty the list
        covered = clr.ConditionalLinearRegression(settings["mu"])(x, y, z).covers(x)
    exact = (covered == torch.stack([data.condition(data.x) for data in problems])[:, None]).all(-1)
    holds = [clr.theory.spectral_bounds(p.x, p.y, p.z, p.condition, radius=1).theorem_holds() for p in problems]
    return [int(exact[:, 0].sum()) / trials, int(exact.any(1).sum()) / trials, sum(holds) / trials]


def main(config: Config) -> None:
    table = []
    curves = {"planted rows first": (BLUE, "-"), "in the list": (ORANGE, "--"), "Theorem 2.3 applies": (GREY, ":")}
    with panels(config.figure, 4, width=2.7, share_y=True) as axes:
        for ax, (name, values) in zip(axes, vars(config.sweeps).items(), strict=True):
            found = [rates(vars(config.base) | {name: value}, config.trials) for value in values]
            table += [[name, value, *shares] for value, shares in zip(values, found, strict=True)]
            for shares, (label, (colour, style)) in zip(zip(*found, strict=True), curves.items(), strict=True):
                ax.plot(values, shares, style, marker=".", color=colour, label=label)
            ax.set(xlabel=name, xscale="linear" if name == "mu" else "log")
        axes[0].set(ylabel="share of trials")
        axes[0].figure.legend(*axes[0].get_legend_handles_labels(), frameon=False, ncols=3, loc="outside upper center")
    print_table(["varied", "value", *curves], table)


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
