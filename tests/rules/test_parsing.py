import random
import re

import numpy as np
import pandas as pd
import pytest

from torch_clr.rules.condition import Condition
from torch_clr.rules.named import Comparison, Conjunction, Disjunction
from torch_clr.rules.parsing import mentioned_columns, parse_condition
from torch_clr.tabular.coding.kinds import Column, infer_column
from torch_clr.tabular.coding.schema import Schema, columns_of

RANDOM = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "age": RANDOM.integers(-2, 6, 400) / 2,
        "floor area": RANDOM.integers(0, 5, 400),
        "town": RANDOM.choice(["Bern", "l'Aquila", "age"], 400),
        "code": pd.Categorical(RANDOM.integers(1, 4, 400)),
        "lift": pd.array(RANDOM.random(400) < 0.5, "boolean"),
        "day": pd.Timestamp("2024-03-30") + pd.to_timedelta(RANDOM.integers(0, 6, 400) * 12, "h"),
    }
).mask(RANDOM.random((400, 6)) < 0.1)
FRAME["time"] = FRAME["day"].dt.tz_localize("Asia/Tokyo")
SCHEMA = Schema((*FRAME, "id"), True, tuple(infer_column(FRAME[name], np.ones(400))[0] for name in FRAME), ())
COLUMNS = columns_of(SCHEMA.columns)
AGE, AREA, TOWN, CODE, LIFT, DAY, TIME = (FRAME[name] for name in FRAME)
HAS_LIFT, NO_LIFT = LIFT.fillna(False), ~LIFT.fillna(True)

MEANINGS = {
    "age >= 1": AGE >= 1,
    "age<0": AGE < 0,
    "0 ≤ age < 1.5": (AGE >= 0) & (AGE < 1.5),
    "2 > AGE > -.5": (AGE < 2) & (AGE > -0.5),
    "1 <= age": AGE >= 1,
    "age = 0.5 or age = 1.5": AGE.isin([0.5, 1.5]),
    "age <> 0.5": AGE.notna() & (AGE != 0.5),
    "age not in [-1, 0.5]": AGE.notna() & ~AGE.isin([-1, 0.5]),
    "age between 0 and 1 and lift": AGE.between(0, 1) & HAS_LIFT,
    '"floor area" > 2 AND NOT lift': (AREA > 2) & NO_LIFT,
    'town = "l\'Aquila" || town == age': TOWN.isin(["l'Aquila", "age"]),
    "'age' == town": TOWN == "age",
    "town not in ('Bern', 'age')": TOWN == "l'Aquila",
    "code in {1, '2', 2.0}": CODE.isin([1, 2]),
    "lift != true": NO_LIFT,
    "age is not missing and town is not null and day IS NULL": AGE.notna() & TOWN.notna() & DAY.isna(),
    "day >= 2024-03-31 and day < '2024-04-01T12:00'": (DAY >= "2024-03-31") & (DAY < "2024-04-01 12:00"),
    "time >= '2024-03-31 00:00+09:00'": DAY >= "2024-03-31",
    "time > '2024-03-31'": DAY > "2024-03-31 09:00",
    "lift or age > 1 and code == 1": HAS_LIFT | ((AGE > 1) & (CODE == 1)),
    "(lift | age > 1) & ((code == 1) | town == Bern)": (HAS_LIFT | (AGE > 1)) & ((CODE == 1) | (TOWN == "Bern")),
    "always true": pd.Series(True, FRAME.index),
}


@pytest.mark.parametrize("text", MEANINGS)
def test_typed_text_means_what_it_does_in_pandas(text):
    condition = Condition.parse(text, COLUMNS)
    covered = condition.named()(SCHEMA.code(FRAME))
    assert covered.tolist() == MEANINGS[text].tolist()
    assert Condition.parse(str(condition), COLUMNS) == condition


@pytest.mark.parametrize(
    ("marked", "problem"),
    [
        ("▶", "expected a column"),
        ("age > 1 and ▶agee > 2", "did you mean 'age'?"),
        ("▶floor area > 2", "in backticks"),
        ("▶id > 2", "set aside"),
        ("town == ▶'Berne'", "did you mean 'Bern'?"),
        ("town > ▶'Bern'", "no order"),
        ("town == ▶'Bern", "not closed"),
        ("age > ▶1e999", "holds numbers"),
        ("age > 1▶,5", "expected 'and' or 'or'"),
        ("age > ▶`floor area`", "another column"),
        ("day > ▶03/04/2024", "holds dates"),
        ("day > ▶'2024-03-31 12:00+01:00'", "without a time zone"),
        ("(age > 1▶", "expected ')'"),
        ("age > 1▶)", "closes nothing"),
        ("▶not age > 1", "opposite comparison"),
        ("code in {1 ▶2}", "expected ',' or '}'"),
        ("age▶", "expected a test of 'age'"),
        ("▶__import__('os').getcwd()", "is not in the table"),
    ],
)
def test_an_error_points_at_the_place(marked, problem):
    place = f"at character {marked.index('▶') + 1} ({marked}): "
    with pytest.raises(ValueError, match=f"{re.escape(place)}.*{re.escape(problem)}"):
        parse_condition(marked.replace("▶", ""), COLUMNS, {"id": "it was set aside"})


@pytest.mark.parametrize("text", ["(" * 10**6, " and ".join(["(lift or age > 1)"] * 60), "lift and " * 10**5], ids=len)
def test_a_huge_condition_is_refused_before_it_is_built(text):
    with pytest.raises(ValueError, match=r"more than 50|over 200 terms"):
        parse_condition(text, COLUMNS)


@pytest.mark.parametrize("text", ["0 <= age < 40", "age >= -0.5 or day < '2024-03-31'", "age > 0.30000000000000004"])
def test_a_bound_prints_as_it_was_typed(text):
    assert str(parse_condition(text, COLUMNS)) == text


def test_the_columns_that_a_text_mentions():
    assert mentioned_columns("`floor area` > 1 and ID < 5", SCHEMA.names) == ["floor area", "id"]
    assert mentioned_columns("town == 'age'", SCHEMA.names) == ["town"]


PIECES = [
    *"`'\"\\ \n\t\0(){}[],<>=!&|.-+é\u0301\ud800東%",
    *("and", "or", "not", "NOT", "in", "is", "missing", "always", "true", "True", "between", "inf", "1", "0.5", "1e5"),
]


def odd_text(draw):
    return "".join(draw.choices(PIECES, k=draw.choice([0, 1, 1, 1, 2, 5])))


def odd_literal(draw, column):
    if draw.random() < 0.1:
        return Comparison(column.name, draw.choice(["missing", "not missing"]), None)
    if column.kind == "boolean":
        return Comparison(column.name, "==", draw.random() < 0.5)
    if column.kind == "category":
        operator = draw.choice(["==", "!=", "in", "not in"])
        return Comparison(column.name, operator, tuple(column.levels[:3]) if "in" in operator else column.levels[-1])
    number = draw.choice([draw.randint(-9, 9), draw.gauss(0, 1) * 10.0 ** draw.randint(-300, 300)])
    code = number if column.kind == "number" else draw.choice([draw.randint(-9999, 30000), draw.uniform(0, 30000)])
    return Comparison(column.name, draw.choice(["<=", ">"]), column.decode(code))


def test_every_printed_condition_parses_back():
    draw = random.Random(0)
    for _ in range(1500):
        names = tuple(dict.fromkeys(odd_text(draw) for _ in range(4)))
        levels = tuple(dict.fromkeys(["x" * draw.randint(0, 1) + odd_text(draw), "", 7, -2.5e-9, False, "01"]))
        kinds = draw.choices(["number", "boolean", "category", "date"], k=len(names))
        columns = tuple(
            Column(name, kind, tuple(draw.sample(levels, len(levels))), zoned=draw.random() < 0.5)
            for name, kind in zip(names, kinds, strict=True)
        )
        terms = [[odd_literal(draw, draw.choice(columns)) for _ in range(draw.randint(0, 4))] for _ in range(3)]
        printed = Disjunction(tuple(Conjunction(tuple(term)) for term in terms[: draw.randint(1, 3)]))
        parsed = parse_condition(str(printed), columns_of(columns))
        assert [set(term.literals) for term in parsed.terms] == [set(term.literals) for term in printed.terms]


def test_any_text_gives_a_condition_or_a_value_error():
    draw, parsed = random.Random(0), 0
    for _ in range(8000):
        pieces = re.findall(r"\w+|.", draw.choice(list(MEANINGS)))
        for _ in range(draw.randint(1, 3)):
            place = draw.randrange(len(pieces) + 1)
            pieces[place : place + draw.randint(0, 2)] = [draw.choice([odd_text(draw), *FRAME, "0001-01-01", "\\N{"])]
        try:
            condition = parse_condition("".join(pieces), COLUMNS)
        except ValueError as error:
            message = str(error)
        else:
            message, parsed = "", parsed + 1
            Condition(condition.coded(COLUMNS))
        assert not message or message.startswith("cannot read the condition at character")
    assert parsed > 50
