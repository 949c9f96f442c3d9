"""Audit a credit classifier: find the applicants on whom it does worst, and see how it errs there."""

from dataclasses import dataclass

import numpy as np
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import torch_clr as clr
from experiments import corpus
from experiments.config import from_command_line
from experiments.figures import BLUE, GREY, ORANGE, panels


@dataclass(frozen=True)
class Config:
    """`event` is the label of the table's target whose probability the classifier gives."""

    table: str
    event: str
    mu: float
    seed: int
    figure: str


def main(config: Config) -> None:
    table = corpus.load(config.table)
    frame, event = table.frame, (table.target == config.event).to_numpy()
    encoder = make_column_transformer(
        (StandardScaler(), make_column_selector(dtype_include="number")),
        remainder=OneHotEncoder(handle_unknown="ignore"),
    )
    model = make_pipeline(encoder, LogisticRegression(max_iter=1000))
    risk = cross_val_predict(model, corpus.filled(frame), event, method="predict_proba")[:, 1]

    questions = {"log loss": -np.log(np.where(event, risk, 1 - risk)), "outcome less predicted risk": event - risk}
    with panels(config.figure, 2, width=4.6) as axes:
        for ax, (name, costs) in zip(axes, questions.items(), strict=True):
            found = clr.tabular.find_slice(frame, costs, config.mu, random_state=config.seed)
            print(f"Cost: {name}\n{found}\n")
            value, low, high = found.held_out.value, found.held_out.low, found.held_out.high
            bars = {
                "everyone,\nall rows": found.overall,
                "the slice,\nall its rows": found.mean,
                "the slice,\nheld-out rows": value,
            }
            labels = [f"{label}\n{mean:z.2f}" for label, mean in bars.items()]
            ax.bar(labels, list(bars.values()), 0.6, color=[GREY, BLUE, ORANGE])
            ax.errorbar(2, value, [[value - low], [high - value]], color="black", capsize=4)
            ax.set_ylabel(f"mean {name}")
            ax.set_title(str(found.condition).replace(" or ", "\nor "), fontsize=8)


if __name__ == "__main__":
    main(from_command_line(Config, __doc__)[0])
