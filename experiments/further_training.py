"""What training a found model further with soft thresholds does to its held-out error, on the corpus."""

import copy
import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from tqdm.auto import tqdm

import torch_clr as clr
from experiments import corpus
from experiments.config import from_command_line
from experiments.measure import one_thread, print_table

Rows = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Config:
    """Tables are cut to `rows`. Half of the rows train, and the others measure the squared error."""

    seeds: list[int]
    rows: int
    steps: int
    recipes: list[str]


def trained(model: clr.RuleModel, rows: Rows, steps: int, width: float, rate: float) -> clr.RuleModel:
    optimiser = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], rate)
    for step in range(steps):
        model.width = width * 0.1 ** (step / steps)
        optimiser.zero_grad()
        model.loss(*rows).backward()
        optimiser.step()
    return model.eval()


def everything(model: clr.RuleModel, rows: Rows, steps: int) -> clr.RuleModel:
    """The recipe for a model that starts from nothing: wide and fast, with the equations free."""
    return trained(model.soften(rows[0]), rows, steps, 0.3, 0.02)


def thresholds_only(model: clr.RuleModel, rows: Rows, steps: int) -> clr.RuleModel:
    """The manual's recipe: narrow and slow, with the equations fixed, and kept only if the hard rules got better."""
    tuned = copy.deepcopy(model).soften(rows[0])
    tuned.weights.requires_grad_(False)
    tuned = trained(tuned, rows, steps, 0.03, 0.002)
    return tuned if tuned.loss(*rows) < model.loss(*rows) else model


RECIPES = {"everything": everything, "thresholds only": thresholds_only}


def main(config: Config) -> None:
    records = []
    with one_thread(), warnings.catch_warnings(action="ignore", category=clr.FitWarning):
        for table in tqdm(list(corpus.tables("real", max_rows=config.rows)), disable=None):
            for seed in config.seeds:
                train = corpus.training_half(len(table.frame), seed)
                estimator = clr.SegmentedRegressor(random_state=seed).fit(table.frame[train], table.target[train])
                found, z = estimator.to_rule_model(), torch.tensor(table.target.to_numpy(float))
                if not any(
                    split.operator in ("<=", ">") for each in found.conditions for term in each.terms for split in term
                ):
                    continue
                x, y = estimator.coding_.tensors(table.frame)
                seen, new = ((x[rows], y[rows], z[rows]) for rows in (train, ~train))
                for name in config.recipes:
                    model = RECIPES[name](copy.deepcopy(found), seen, config.steps)
                    records.append((name, (model.loss(*new) / found.loss(*new)).item()))
    results = pd.DataFrame(records, columns=["recipe", "error"])
    print_table(
        ["recipe", "fits", "held-out error, ratio", "worst", "fits 2% worse"],
        [
            [name, len(own), f"{corpus.mean_ratio(own.error):.3f}", own.error.max(), np.sum(own.error > 1.02)]
            for name, own in results.groupby("recipe", sort=False)
        ],
    )


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
