"""A plain training script on real data: a DataLoader, validation, and a checkpoint that a later run resumes from.

The data are the 442 diabetes patients of Efron et al. (2004), which scikit-learn ships.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from sklearn.datasets import load_diabetes
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import torch_clr as clr
from experiments.config import from_command_line
from experiments.measure import print_table


@dataclass(frozen=True)
class Config:
    mu: float
    epochs: int
    batch: int
    learning_rate: float
    validate_every: int
    checkpoint: str


class Network(nn.Module):
    """The condition reads the columns in their own units. The encoder reads them standardised."""

    def __init__(self, columns: clr.Columns, mu: float) -> None:
        super().__init__()
        width = len(columns)
        self.encoder = nn.Sequential(nn.BatchNorm1d(width), nn.Linear(width, 16), nn.Tanh(), nn.Linear(16, 4))
        self.head = clr.ConditionalLinear(columns, in_features=4, mu=mu, warmup=20, search_every=40)

    def forward(self, x: Tensor, z: Tensor | None = None) -> clr.LayerOutput:
        return self.head(x, self.encoder(x), z)


def main(config: Config) -> None:
    torch.manual_seed(0)
    patients = load_diabetes(scaled=False)
    x, z = torch.tensor(patients.data).float(), torch.tensor(patients.target).float()
    training, validation = torch.randperm(len(z)).split(300)
    order = torch.Generator()
    loader = DataLoader(TensorDataset(x[training], z[training]), config.batch, shuffle=True, generator=order)

    network = Network(clr.Columns(patients.feature_names, categorical=["sex"]), config.mu)
    optimiser = torch.optim.Adam(network.parameters(), config.learning_rate)
    checkpoint, done = Path(config.checkpoint), 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        network.load_state_dict(saved["network"])
        optimiser.load_state_dict(saved["optimiser"])
        done = saved["epoch"]
        print(f"Resuming from epoch {done} of {checkpoint}\n")

    history = []
    for epoch in range(done + 1, config.epochs + 1):
        network.train()
        order.manual_seed(epoch)
        for batch in loader:
            optimiser.zero_grad()
            network(*batch).loss.backward()
            optimiser.step()
        if epoch % config.validate_every == 0:
            with torch.no_grad():
                out = network.eval()(x[validation], z[validation])
            everywhere = (out.prediction - z[validation]).square().mean()
            history.append([epoch, round(out.loss.item()), round(everywhere.item()), out.covered.float().mean().item()])
            torch.save(
                {"network": network.state_dict(), "optimiser": optimiser.state_dict(), "epoch": epoch}, checkpoint
            )
    print_table(["epoch", "validation error, covered rows", "all rows", "coverage"], history)
    print(network.head.condition)


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
