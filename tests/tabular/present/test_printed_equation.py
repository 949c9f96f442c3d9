"""Shared equations, tables of effects and ranges, as the summary, the report and the plots show them."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure

import torch_clr as clr
from tests.tabular.handmade import MARKUP, MONTHS, expected, handmade, shop_effects, training_table, with_model
from tests.tabular.present.test_report import Page
from torch_clr.tabular import plot_coefficients, write_report

pytestmark = pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")

SHARED = (
    "sales = 10 + 0.5 * max(area - 70, 0) + 0.1 * age + 3 * (age is missing) "
    "+ 0.02 * max(days_since('2024-07-01', day), 0) + effect(shop) + 0.75 * effect(store) + effect(month)"
)


def words(text):
    return " ".join(text.split())


def test_the_shared_equation_is_printed_once_and_each_segment_has_what_it_adds():
    text = words(handmade().summary())
    assert f"All segments share the equation {SHARED} " in text
    assert text.count("sales = ") == 1
    assert "age > 60 the fit is the shared equation, plus 4 + effect2(shop) shop effect2(shop)" in text
    assert "area <= 50 the fit is the shared equation, plus -2 + 0.2 * age Segment 3" in text
    assert "on all other rows the fit is the shared equation. " in text


def test_segments_that_share_no_term_have_whole_equations():
    rules = handmade().rules_
    rules = [replace(rule, coef=tuple(np.multiply(rule.coef, 1 + at / 7).tolist())) for at, rule in enumerate(rules)]
    estimator = with_model(handmade(), rules=tuple(rules))
    assert estimator.summary().count("sales = ") == 3
    assert "share" not in estimator.summary()
    assert estimator.to_dict()["shared"] is None


def test_the_dictionary_has_the_shared_equation_if_the_closest_segment_has_several_terms():
    first, *others = handmade().rules_
    condition = replace(first.condition, terms=first.condition.terms + others[0].condition.terms)
    first = replace(first, condition=condition, terms=first.terms * 2, error=1e-4)
    assert with_model(handmade(), rules=(first, *others)).to_dict()["shared"]["intercept"] == 10


def test_one_rule_is_whole_and_the_other_rows_have_what_differs():
    text = words(handmade(one_rule=True).summary())
    assert "the fit is sales = 14 + 0.5 * max(area - 70, 0)" in text
    assert "rows), the equation of the rule, plus -4 - effect2(shop) " in text


def test_the_equation_of_a_rule_has_its_trends_and_every_level():
    text = handmade().equation(handmade().rules_[1])
    pieces = ["sales = 8 ", "+ 0.25 * beyond(area)", "+ 0.01 * beyond(day)", "+ 0.3 * age", "+ effect(shop)"]
    pieces += [f"+ {effect:g} * (month == {month})" for month, effect in MONTHS.items()]
    assert [piece for piece in pieces if piece not in text] == []


def test_the_summary_lists_the_extreme_effects_and_the_dictionary_has_all():
    effects, text = shop_effects(50), handmade().summary()
    table = text.split("effect(shop)\n")[1].split("Any other level")[0]
    listed = {name: float(effect) for name, effect in re.findall(r"""['"](.+)['"] +(\S+)\n""", table)}
    assert listed == dict(sorted(effects.items(), key=lambda entry: -abs(entry[1]))[:12])
    assert "and 38 more levels" in table
    values = json.loads(json.dumps(handmade().to_dict(), allow_nan=False))
    assert {each["level"]: each["effect"] for each in values["effects"]["effect(shop)"]} == effects
    assert (values["shared"]["intercept"], values["shared"]["coef"]["age"]) == (10, 0.1)
    assert (values["fences"]["month"], values["training_ranges"]["area"]) == ([None, 50], [20, 120])


def test_the_summary_has_each_columns_extremes_and_says_where_the_equations_stop():
    text = words(handmade().summary())
    assert "month 5 -0.75 at 2 +1 at 9" in text
    assert "stop following a number. The table of effects() (show --effects)" in text
    assert not re.search(r"ranges:|beyond\(|is above", text)
    assert handmade().to_dict()["rules"][0]["limits"]["age"] == [-100, 200]


def test_a_column_of_several_terms_has_a_whole_factor_and_no_ratio():
    estimator = with_model(handmade(), family=clr.families.Poisson())
    assert f"month 5 ×{np.exp(-0.75):.4g} at 2 ×{np.exp(1):.4g} at 9" in words(estimator.summary())
    assert "ratio" not in estimator.summary()
    assert estimator.to_dict()["rules"][0]["ratios"] == {}


@pytest.mark.parametrize("one_rule", [False, True])
def test_the_report_has_every_level_as_text_and_no_trend_among_the_slopes(one_rule, tmp_path):
    estimator, frame = handmade(one_rule=one_rule), training_table()[1:]
    evaluation = estimator.evaluate(frame, expected(frame) + np.cos(np.arange(len(frame))))
    write_report(estimator, tmp_path / "report.html", frame, evaluation=evaluation)
    page = Page(tmp_path / "report.html")
    assert "script" not in page.tags
    assert "secret shop" not in page.text + str(page.plot_texts())
    assert [name for name in shop_effects(50) if repr(name) not in page.text] == []
    assert page.text.count("sales = ") == 1
    assert "What each column does" in page.text
    assert "<script>" not in estimator._repr_html_()
    assert MARKUP in estimator.summary()
    labels = [
        each.get_text() for each in plot_coefficients(estimator, ax=Figure().subplots(), top=30).get_yticklabels()
    ]
    assert {"effect(shop)", "max(day - 2024-07-01, 0)"} <= set(labels)
    assert "beyond(" not in " ".join([page.text, evaluation.summary(), *labels])
