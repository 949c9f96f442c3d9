"""Tables and fitted models that the estimator's tests share."""

import ast
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from tests.tabular.handmade import with_model
from torch_clr import Split
from torch_clr.rules.literals import covered_rows
from torch_clr.tabular import ConditionalRegressor, SegmentedRegressor
from torch_clr.tabular.fitting.find_conditions import ConditionFinder, FoundConditions

AWKWARD_NAMES = {"size": 'size "m²" <= 3', "city": "owner's city", "flag": "and", "day": "a`b", "depth": 7}


def _mixed_table(rows=300, seed=0):
    """Every kind of column. Where `size > 5 and city != 'NA'` the target has an equation of its own."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "size": random.uniform(0, 10, rows).round(2),
            "depth": random.normal(size=rows).round(3),
            "city": random.choice(["NA", "None", "l'Aquila", '<b>"x"</b>'], rows),
            "flag": random.random(rows) < 0.5,
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 365, rows), "D"),
        }
    )
    inside = ((frame["size"] > 5) & (frame["city"] != "NA")).to_numpy()
    own = 3 + 2 * frame["size"] - frame["depth"] + random.normal(0, 0.1, rows)
    return frame, own.where(inside, 4 * frame["depth"] + random.normal(0, 3, rows)).rename("price"), inside


def _least_squares_error(terms, cells, predictors, target, weight):
    rows = covered_rows(terms, cells)
    centre, root = predictors[rows].mean(0), np.sqrt(weight[rows])
    design = np.column_stack([np.ones(rows.sum()), predictors[rows] - centre]) * root[:, None]
    fit = np.linalg.lstsq(design, target[rows] * root)[0]
    return np.sum((design @ fit - target[rows] * root) ** 2) / weight[rows].sum()


def _single_literal_search(cells, categorical, predictors, target, weight, *, mu, **_):
    terms = [()]
    for column, values in enumerate(cells.T):
        values = values[~np.isnan(values)]
        if categorical[column]:
            terms += [(Split(column, "==", level),) for level in np.unique(values)]
        else:
            cuts = np.unique(np.quantile(values, np.arange(1, 8) / 8, method="lower"))
            terms += [(Split(column, operator, cut),) for cut in cuts for operator in ("<=", ">")]
    terms = [term for term in terms if weight[covered_rows((term,), cells)].sum() >= mu * weight.sum() - 1e-9]
    conditions = [(term,) for term in terms]
    return sorted(conditions, key=lambda each: _least_squares_error(each, cells, predictors, target, weight))


def _every_operator_search(cells, categorical, predictors, target, weight, **_):
    """One term for each column, so that every kind of column and of literal is printed, saved and exported."""
    terms = []
    for column, values in enumerate(cells.T):
        present = np.unique(values[~np.isnan(values)])
        if not categorical[column]:
            low, high = np.quantile(present, [0.41, 0.52])
            terms.append((Split(column, ">", low), Split(column, "<=", high)))
        elif len(present) > 2:
            terms.append(tuple(Split(column, "!=", level) for level in present[1:]))
        else:
            terms.append((Split(column, "==", present[0]), Split((column + 1) % cells.shape[1], "missing")))
    return [tuple(terms)]


@pytest.fixture(scope="session")
def mixed_table():
    return _mixed_table


def _replace_search(patch, search):
    """Put a search of one problem, on the rows that it weighs, in the place of the module."""

    def first_rules(finder, rows, weights, mus):
        designs = np.broadcast_to(rows.predictors, (len(weights), *rows.predictors.shape[-2:]))
        problems = zip(designs, weights, mus, strict=True)
        parts = ((replace(rows, predictors=own)[weight > 0], weight[weight > 0], mu) for own, weight, mu in problems)
        found = [search(r.cells, finder.categorical, r.predictors, r.target, w, mu=mu) for r, w, mu in parts]
        return [FoundConditions(each[:1], list(each), []) for each in found]

    patch.setattr(ConditionFinder, "first_rules", first_rules)


@pytest.fixture
def replace_search(monkeypatch):
    return lambda search: _replace_search(monkeypatch, search)


@pytest.fixture
def quick_search(replace_search):
    """Brute force over single literals, for tests that need many fits and are about what surrounds the search."""
    replace_search(_single_literal_search)


@pytest.fixture(scope="session")
def planted_fit():
    """The default search with cross-fitting, on a planted table: the estimator, frame, target and planted rows."""
    frame, target, inside = _mixed_table()
    return ConditionalRegressor(mu=0.3, folds=3).fit(frame, target), frame, target, inside


@pytest.fixture(scope="session")
def awkward_fit():
    """Two rules with every kind of literal, over odd names and missing cells; and a fresh frame to apply them to."""

    def table(seed):
        frame, target, _ = _mixed_table(400, seed)
        frame = frame.astype({"flag": "boolean"})
        return frame.mask(np.random.default_rng(seed).random(frame.shape) < 0.1).rename(columns=AWKWARD_NAMES), target

    frame, target = table(1)
    with pytest.MonkeyPatch.context() as patch:
        _replace_search(patch, _every_operator_search)
        estimator = ConditionalRegressor(0.05, n_segments=2, folds=2, select=False).fit(frame, target)
    fresh = table(2)[0]
    fresh.loc[::9, AWKWARD_NAMES["city"]] = "unseen"
    return estimator, fresh


def _by_hand(text, frame):
    """Evaluate a printed condition or equation on each row, knowing only the notation in docs/reference/tables.md."""
    names = {str(name): f"v{place}" for place, name in enumerate(frame.columns)}

    def translate(token):
        word = token[0]
        if word.startswith("`"):
            return names[word[1:-1].replace("``", "`")]
        if word[0] in "'\"":
            is_date = re.match(r"\d{4}-\d\d-\d\d", ast.literal_eval(word))
            return f"Timestamp({word})" if is_date else word
        return word if word == "and" else names.get(word, word)

    source = re.sub(r"""`(?:[^`]|``)*`|'(?:[^'\\]|\\.)*'|"[^"]*"|\b[^\W\d]\w*""", translate, text)
    code = compile(source.replace("always true", "True"), "printed", "eval")

    class Missing:
        __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = lambda self, other: False

    def days_since_1970(day):
        return (pd.Timestamp(day) - pd.Timestamp(0)) / pd.Timedelta(days=1)

    known = {"missing": Missing(), "Timestamp": pd.Timestamp, "days_since_1970": days_since_1970}
    rows = ([known["missing"] if pd.isna(cell) else cell for cell in row] for row in frame.itertuples(index=False))
    return np.array([eval(code, known | dict(zip(names.values(), row, strict=True))) for row in rows])


@pytest.fixture(scope="session")
def by_hand():
    return _by_hand


def _usual_table(rows=400, seed=0):
    """Where a > 0 the target is 2b and a little noise, and elsewhere it is wide noise."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(random.normal(size=(rows, 4)), columns=list("abcd"))
    own = 2 * frame["b"] + random.normal(0, 0.1, rows)
    return frame, own.where(frame["a"] > 0, random.normal(0, 3, rows)).rename("y")


@pytest.fixture(scope="session")
def usual_table():
    return _usual_table


@pytest.fixture(scope="session")
def cancelling_slopes():
    """A model with a ceiling, its table and target, and two new rows. The second parts two predictors that agree."""
    random = np.random.default_rng(0)
    length = random.uniform(4, 9, 400)
    frame = pd.DataFrame({"length": length, "width": length + random.normal(0, 0.1, 400)})
    price = np.exp(3 * frame["length"] - 2.5 * frame["width"] + random.normal(0, 0.05, 400))
    new = pd.DataFrame({"length": [8.0, 8.0], "width": [8.0, 5.0]})
    estimator = SegmentedRegressor(family="lognormal").fit(frame, price)
    return with_model(estimator, ceiling=float(np.log(1.5 * price.max()))), frame, price, new
