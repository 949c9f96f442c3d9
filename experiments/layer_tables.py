"""`ConditionalLinear` beside the same network trained on all rows and searched once, on the CSV files in a folder."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

import torch_clr as clr
from experiments.config import from_command_line
from experiments.layer_training import Split, Training, searched_once, with_the_layer
from experiments.measure import one_thread, print_table
from experiments.table_protocol import Task, tasks


@dataclass(frozen=True)
class Config:
    seeds: list[int]
    training: Training


def tensors(task: Task) -> tuple[clr.Columns, Split, Split]:
    """The condition may use every column. The encoder gets them too, standardised or one-hot."""
    cells = np.column_stack([pd.get_dummies(task.frame).to_numpy(float), task.target])
    spread = cells[task.train].std(0)
    inputs = torch.tensor((cells - cells[task.train].mean(0)) / np.where(spread > 0, spread, 1), dtype=torch.float32)
    x = torch.tensor(task.cells)
    train, test = (Split(x[rows], inputs[rows, :-1], inputs[rows, -1]) for rows in (task.train, ~task.train))
    return clr.Columns(task.frame.columns, task.categorical), train, test


def main(config: Config, folder: Path) -> None:
    records = []
    with one_thread():
        for seed in tqdm(config.seeds, leave=False, disable=None):
            for task in tasks(folder, [seed], [config.training.mu]):
                problem = (config.training, *tensors(task), seed)
                layer, once = with_the_layer(*problem), searched_once(*problem)
                figures = (layer.error, once.error, layer.error / once.error, layer.coverage, once.coverage)
                records.append((task.name, *np.log([*figures, layer.seconds / once.seconds])))
    header = ["table", "layer", "searched once", "ratio", "coverage", "its coverage", "step × linear head"]
    means = pd.DataFrame(records, columns=header).groupby("table").mean()
    means.loc["geometric mean"] = means.mean()
    print_table(header, [[name, *row] for name, row in np.exp(means).iterrows()])


if __name__ == "__main__":
    config, arguments = from_command_line(Config, __doc__, folder="CSV files whose last column is the target")
    main(config, arguments.folder)
