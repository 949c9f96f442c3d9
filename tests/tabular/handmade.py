"""A model with fences, trends, tables of effects and a shared equation, whose every number is chosen here."""

import copy
import warnings
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd

import torch_clr as clr
from torch_clr.rules.parsing import parse_condition
from torch_clr.tabular.coding.coded import CodedRows
from torch_clr.tabular.coding.kinds import Column
from torch_clr.tabular.coding.predictors import Predictor
from torch_clr.tabular.coding.schema import Schema
from torch_clr.tabular.model.domain import Domain
from torch_clr.tabular.model.rules import applied, as_rule_model

MARKUP = "<script>l'x</script>"
START = 19723.0  # 2024-01-01
MONTHS = {month: month / 4 for month in range(2, 10)}
STORES = {100 + store: store / 8 - 2 for store in range(40)}
CONDITIONS = ["age > 60", "area <= 50", "always true"]


def shop_effects(shops):
    names = [MARKUP, *(f"shop {number}" for number in range(1, shops))]
    return dict(zip(names, [9.0, *np.random.default_rng(0).normal(size=shops - 1).round(3).tolist()], strict=True))


def own_effects(shops):
    return {name: -effect / 2 for name, effect in list(shop_effects(shops).items())[:3]}


def training_table(shops=50, rows=1000):
    """A tenth of the ages are the code 999, and one is mistyped. The first row's shop has no other row."""
    random = np.random.default_rng(1)
    frame = pd.DataFrame(
        {
            "area": random.uniform(20, 120, rows),
            "age": np.where(np.arange(rows) % 10 == 5, 999, random.uniform(20, 80, rows)),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 366, rows), "D"),
            "shop": random.permutation(np.resize(list(shop_effects(shops)), rows)).tolist(),
            "store": random.choice(list(STORES), rows).astype(float),
            "month": random.integers(1, 10, rows).astype(float),
        }
    )
    frame.loc[0, "shop"], frame.loc[1, "age"] = "secret shop", 4500
    return frame


def new_table(shops=50):
    """Rows at, beyond and far beyond every end, limit and fence, with unseen and missing levels."""
    cells = {
        "area": [60, 20, 120, 10, 130, -100, 319, 321, 2000, 2000.5, -1000, -1000.5, np.nan],
        "age": [30, 70, 999, 4500, -150, 250, 500, 501, -9999, np.nan, 45],
        "day": pd.to_datetime(
            ["2024-03-05", "2024-12-31", "2023-01-01", "2060-05-01", "2200-01-01", "2024-09-09", None]
        ),
        "shop": [MARKUP, "shop 1", " shop 2 ", f"shop {shops - 1}", "new", None],
        "store": [100, 139, 140, 100.5, np.nan],
        "month": [1, 2, 5, 9, 12, 99, np.nan, 3],
    }
    return pd.DataFrame(
        {name: pd.Series(values).iloc[np.arange(300) % len(values)].array for name, values in cells.items()}
    )


def expected(frame, shops=50):
    """Return the model's value on each row, from its description alone."""
    area = frame["area"].where(frame["area"].between(-1000, 2000), 70)
    has_age = frame["age"].between(-500, 500)
    age = frame["age"].where(has_age, 50).clip(-100, 200)
    day = (frame["day"] - pd.Timestamp("2024-01-01")).dt.days
    day = day.where(day <= 30000, 180)
    shop = frame["shop"].str.strip()
    value = 10 + 0.5 * (area.clip(20, 120) - 70).clip(lower=0) + 0.25 * (area.clip(-180, 320) - area.clip(20, 120))
    value += 0.1 * age + 3 * ~has_age + 0.02 * (day.clip(0, 365) - 182).clip(lower=0) + 0.01 * (day - day.clip(0, 365))
    value += shop.map(shop_effects(shops)).fillna(0) + 0.75 * frame["store"].map(STORES).fillna(0)
    value += frame["month"].where(~(frame["month"] > 50)).fillna(5).map(MONTHS).fillna(0)
    changes = [4 + shop.map(own_effects(shops)).fillna(0), -2 + 0.2 * age]
    return (value + np.select([frame["age"] > 60, frame["area"] <= 50], changes, 0)).to_numpy(float)


def _table(name, effects, number=1):
    return Predictor(name, transform="effects", effects=tuple(effects.items()), number=number)


def coded_rows(schema, frame, shops=50):
    cells = schema.code(frame)
    target = expected(frame, shops) + np.random.default_rng(2).normal(0, 0.5, len(frame))
    return CodedRows(cells, schema.design(cells), target, np.ones(len(frame)))


def with_model(estimator, **changes):
    """Return a copy of a fitted estimator whose model has these changes."""
    return copy.copy(estimator)._adopt(estimator._parameters, replace(estimator.model_, **changes), None)


@cache
def handmade(shops=50, one_rule=False):
    """Return an estimator of three segments or, with `one_rule`, of the first of them and the last as its rest."""
    frame = training_table(shops)
    columns = (
        Column("area", "number", typical=70.0, fences=(-1000.0, 2000.0)),
        Column("age", "number", typical=50.0, fences=(-500.0, 500.0), has_outliers=True),
        Column("day", "date", typical="2024-06-29", fences=(None, START + 30000)),
        Column("shop", "category", ("secret shop", *shop_effects(shops)), typical="shop 1"),
        Column("store", "number", typical=120.0),
        Column("month", "number", typical=5.0, fences=(None, 50.0)),
    )
    terms = [
        (Predictor("area", transform="bend", knot=70.0), 0.5, (0.0, 50.0)),
        (Predictor("area", transform="beyond", ends=(20.0, 120.0)), 0.25, (-200.0, 200.0)),
        (Predictor("age"), 0.1, (-100.0, 200.0)),
        (Predictor("age", transform="missing"), 3.0, None),
        (Predictor("day", transform="bend", knot=START + 182), 0.02, (0.0, 183.0)),
        (Predictor("day", transform="beyond", ends=(START, START + 365)), 0.01, None),
        (_table("shop", shop_effects(shops)), 1.0, None),
        (_table("shop", own_effects(shops), 2), 0.0, None),
        (_table("shop", {"secret shop": 1.0}, 3), 0.0, None),
        (_table("store", STORES), 0.75, None),
        *((Predictor("month", month), effect, None) for month, effect in MONTHS.items()),
    ]
    predictors, shared, limits = zip(*terms, strict=True)
    schema = Schema(tuple(frame), True, columns, predictors)
    rows = coded_rows(schema, frame, shops)
    pairs = zip(predictors, rows.predictors.T, strict=True)
    schema = replace(schema, predictors=tuple(each.measured(values, rows.weight) for each, values in pairs))
    with warnings.catch_warnings(action="ignore", category=clr.FitWarning):
        base = clr.ConditionalRegressor(condition="age > 60", outside="rest") if one_rule else clr.SegmentedRegressor(1)
        base.fit(frame[["area", "age"]], pd.Series(rows.target, name="sales"))

    def rule(text, intercept, changes, free):
        coef = tuple(changes.get(place, each) for place, each in enumerate(shared))
        made = replace(base.model_.global_fit, condition=parse_condition(text, schema.all_columns), limits=limits)
        made = replace(made, coef=coef, intercept=intercept, error=0.5)
        own = rows[free & made.condition.on(schema.all_columns)(rows.cells)]
        linear = applied(as_rule_model([made], schema), own.cells, own.predictors)[1]
        domain = Domain.of(own, linear, np.array(coef), schema, base.model_.family, True)
        return replace(made, domain=domain, rows=len(own), coverage=len(own) / len(rows))

    is_old, is_small, every = rows.cells[:, 1] > 60, rows.cells[:, 0] <= 50, np.ones(len(rows), bool)
    first, last = (
        rule(CONDITIONS[0], 14.0, {7: 1.0}, every),
        rule(CONDITIONS[2], 10.0, {}, ~is_old & (one_rule | ~is_small)),
    )
    rules = (first,) if one_rule else (first, rule(CONDITIONS[1], 8.0, {2: 0.3}, ~is_old), last)
    fits = {"rules": rules, "global_fit": rule(CONDITIONS[2], 11.0, {}, every), "rest": last if one_rule else None}
    parts = {name: getattr(schema, name) for name in ("names", "columns", "predictors")}
    return with_model(
        base, **parts, **fits, candidates=(first,), contrasts=(), notices=(), profiles=(), distributions=()
    )
