"""In twelve ordinary situations, the default regressors do as well as a ridge regression and keep the total."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import RidgeCV

import torch_clr as clr

pytestmark = pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")

ROWS = 1200


@dataclass(frozen=True)
class Table:
    """The rows that are not `train` are predicted. Only the training rows have a `weight`."""

    frame: pd.DataFrame
    target: np.ndarray
    train: np.ndarray
    weight: np.ndarray | None = None

    def plus(self, effect, **columns):
        """Return the table with more columns, and with an effect on the target that is in standard deviations."""
        return replace(self, frame=self.frame.assign(**columns), target=self.target + self.target.std() * effect)


def houses(random):
    """A price with a bend, a logarithm, a category, a slope that differs in one category, and a useless column."""
    frame = pd.DataFrame({"area": random.uniform(30, 150, ROWS), "plot": random.lognormal(5, 0.6, ROWS)})
    frame = frame.assign(rooms=random.integers(1, 7, ROWS), slope=random.normal(size=ROWS))
    frame["zone"] = random.choice(["town", "suburb", "village"], ROWS)
    price = frame["area"] * np.where(frame["zone"] == "town", 2, 1) + 2 * (frame["area"] - 100).clip(lower=0)
    price += 30 * np.log(frame["plot"]) + 12 * frame["rooms"] + random.normal(0, 25, ROWS)
    return Table(frame, price.to_numpy(), np.arange(ROWS) < ROWS // 2)


def random_halves(table, random):
    return table


def later_years_of_a_panel(table, random):
    year = 2000 + np.arange(ROWS) % 12
    return replace(table.plus((year - 2000) / 6, year=year), train=year < 2009)


def trend_in_a_date(table, random):
    day = random.permutation(ROWS)
    sold = pd.Timestamp("2021-01-01") + pd.to_timedelta(day, "D")
    return replace(table.plus(3 * day / ROWS, sold=sold), train=day < 0.75 * ROWS)


def survey_of_few_values(table, random):
    size = pd.cut(table.frame["area"], 3, labels=["small", "medium", "large"]).astype(str)
    frame = pd.DataFrame({"size": size, "zone": table.frame["zone"], "family": table.frame["rooms"] > 3})
    return replace(table, frame=frame, target=pd.qcut(table.target, 5, labels=False).astype(float))


def survey_as_frequencies(table, random):
    survey = survey_of_few_values(table, random)
    rows = survey.frame.assign(answer=survey.target)
    counted = rows[survey.train].value_counts().reset_index()
    weight = counted.pop("count").to_numpy()
    rows = pd.concat([counted, rows[~survey.train]], ignore_index=True)
    return Table(rows.drop(columns="answer"), rows["answer"].to_numpy(), rows.index < len(counted), weight)


def rare_ones(table, random):
    return replace(table, target=1.0 * (table.target > np.quantile(table.target, 0.9)))


def mostly_zero(table, random):
    return replace(table, target=(table.target - np.quantile(table.target, 0.7)).clip(min=0))


def uneven_weights(table, random):
    return replace(table, weight=random.lognormal(0, 2, table.train.sum()))


def many_levels(table, random):
    agent = random.integers(ROWS // 10, size=ROWS)
    return table.plus(random.normal(size=ROWS // 10)[agent], agent=[f"agent {each}" for each in agent])


def real_large_values(table, random):
    acres = random.uniform(1, 10, ROWS) * np.where(random.random(ROWS) < 0.03, 100, 1)
    return table.plus(acres / 10, acres=acres)


def names_of_identifiers(table, random):
    return replace(table, frame=table.frame.add_suffix("_number"))


def mistyped_cells(table, random):
    numbers = table.frame.select_dtypes("number")
    return table.plus(0, **numbers.mask(random.random(numbers.shape) < 0.005, 100 * numbers))


# The most squared error, over the ridge regression's, of the segments and of one rule.
BOUNDS = {
    random_halves: (0.95, 1.0),
    later_years_of_a_panel: (0.95, 1.0),
    trend_in_a_date: (0.95, 1.0),
    survey_of_few_values: (1.03, 1.03),
    survey_as_frequencies: (1.03, 1.03),
    rare_ones: (0.95, 1.0),
    mostly_zero: (0.95, 1.0),
    uneven_weights: (0.95, 1.0),
    many_levels: (0.95, 1.0),
    real_large_values: (0.95, 1.0),
    names_of_identifiers: (0.95, 1.0),
    mistyped_cells: (0.5, 0.5),
}


def ridge_predictions(table):
    dates = {name: (cells - cells.min()).dt.days for name, cells in table.frame.select_dtypes("datetime").items()}
    numbers = table.frame.assign(**dates).select_dtypes("number")
    levels = table.frame.drop(columns=list(numbers))
    design = np.column_stack([numbers / numbers[table.train].std(), 2.0 * pd.get_dummies(levels)])
    ridge = RidgeCV(np.logspace(-3, 4, 15)).fit(design[table.train], table.target[table.train], table.weight)
    return ridge.predict(design)


@pytest.mark.parametrize("kind", [clr.SegmentedRegressor, clr.ConditionalRegressor])
@pytest.mark.parametrize("situation", BOUNDS)
def test_the_defaults_match_a_ridge_regression_and_keep_the_total(situation, kind):
    random = np.random.default_rng(0)
    table = situation(houses(random), random)
    frame, target, train = table.frame, table.target, table.train
    errors = kind().fit(frame[train], target[train], table.weight).predict(frame) - target
    ratio = np.mean(errors[~train] ** 2) / np.mean((ridge_predictions(table) - target)[~train] ** 2)
    assert ratio <= BOUNDS[situation][kind is clr.ConditionalRegressor]
    assert abs(np.average(errors[train], weights=table.weight)) <= 1e-6 * target.std()
