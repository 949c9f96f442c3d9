"""What a summary says is true of the table, and its advice works when followed."""

import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib import rc_context
from matplotlib.figure import Figure
from sklearn.metrics import log_loss, mean_poisson_deviance, roc_auc_score

import torch_clr as clr
from tests.tabular.present.test_report import Page
from torch_clr.equations import Quantile
from torch_clr.tabular import plot_calibration, plot_coefficients, plot_predictions, write_report

pytestmark = pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")


def words(source):
    return " ".join(source.summary().split())


def table(seed=0, rows=400):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"a": random.normal(size=rows), "b": random.uniform(-1, 2, rows)})
    return frame.assign(side=random.choice(["<i>", "q"], rows)), random


def two_lines(seed=0):
    frame, random = table(seed)
    target = np.where(frame["side"] == "q", 3 * frame["b"], 5 - frame["b"]) + random.normal(0, 0.2, len(frame))
    return frame, pd.Series(target, name="<b>y")


@pytest.fixture(scope="module")
def segmented():
    return clr.SegmentedRegressor(folds=2).fit(*two_lines())


@pytest.mark.parametrize(
    ("arguments", "keeps_total"),
    [
        ({}, True),
        ({"outside": "nan"}, True),
        ({"select": False}, True),
        ({"max_predictors": 1}, True),
        ({"family": "gamma"}, True),
        ({"scale": "log"}, False),
        ({"fitter": Quantile()}, False),
    ],
    ids=str,
)
def test_the_total_is_remarked_on_only_if_it_is_missed(arguments, keeps_total):
    frame, random = table()
    target = np.exp(frame["b"] * (frame["a"] <= 0) + 1.5 * random.normal(size=len(frame)))
    estimator = clr.ConditionalRegressor(condition="a > 0", **arguments).fit(frame, target)
    predicted, text = estimator.predict(frame), words(estimator)
    miss = np.nansum(predicted) / target[~np.isnan(predicted)].sum() - 1
    assert (abs(miss) < 1e-6) == keeps_total
    assert "add up to" not in text if keeps_total else f"{-miss:.1%} below the total" in text
    assert ('family="gamma"' in text) == ("scale" in arguments)


def test_a_total_near_zero_is_not_remarked_on():
    frame, random = table()
    target = random.standard_t(2, len(frame))
    assert "add up to" not in words(clr.ConditionalRegressor(condition="a > 0").fit(frame, target - target.mean()))


@pytest.mark.parametrize("outside", ["global", "rest"])
def test_the_uncovered_rows_have_their_error(outside):
    estimator = clr.ConditionalRegressor(condition="side == 'q'", outside=outside).fit(*two_lines())
    frame, target = two_lines(1)
    error = np.sqrt(np.mean((estimator.predict(frame) - target)[frame["side"] != "q"] ** 2))
    assert re.search(rf"on the uncovered rows \(.*?\) {error:.4g} ", words(estimator.evaluate(frame, target)))
    assert ("an equation of their own:" in words(estimator)) == (outside == "rest")


def test_a_certified_rule_is_not_called_nothing():
    frame, random = table()
    estimator = clr.ConditionalRegressor(within=0.5, reliability=0.8, condition="a > -1")
    estimator.fit(frame, 2 * frame["b"] + random.normal(0, 0.1, len(frame)))
    assert (estimator.certificate_.certified, estimator.figures_.verdict) == (True, "nothing")
    assert "Nothing was found" not in words(estimator) + estimator.to_dict()["held_out"]["statement"]


def test_each_segment_has_its_line(segmented):
    frame, target = two_lines(1)
    text, errors = words(segmented.evaluate(frame, target)), segmented.predict(frame) - target
    for index in range(2):
        own = segmented.segment_of(frame) == index
        mean, error = target[own].mean(), np.sqrt(np.mean(errors[own] ** 2))
        reach = np.diff(segmented.predict_interval(frame[own])).min() / 2
        line = f"segment {index + 1} {own.mean():.1%} {mean:.4g} {mean + errors[own].mean():.4g} "
        assert re.search(rf"{line}\{round(errors[own].mean(), 4):+g} (\* )?{error:.4g} \+/- {reach:.4g}", text)
    for phrase in (
        "The segments beat one equation",
        "error of gradient boosting",
        *map(segmented.equation, segmented.rules_),
    ):
        assert phrase in words(segmented)


def test_one_equation_is_said_to_be_the_answer():
    frame, random = table()
    target = frame["b"] + random.normal(size=len(frame))
    said = [words(clr.SegmentedRegressor(most, confirm=0.3).fit(frame, target)) for most in (6, 1)]
    assert ["One equation is the right answer" in text for text in said] == [True, False]


def test_a_fold_that_split_in_vain_gives_no_credit_to_the_ridge_regression():
    frame, random = table()
    figures = clr.SegmentedRegressor(confirm=0.3).fit(frame, frame["b"] + random.normal(size=len(frame))).figures_
    lower = replace(figures.error, value=figures.error.value / 2)
    assert "A ridge regression" in replace(figures, plain_error=lower).statement
    assert "A ridge regression" not in replace(figures, plain_error=lower, global_error=lower).statement


def test_the_slopes_stand_side_by_side(segmented):
    ax = plot_coefficients(segmented, ax=Figure().subplots())
    row = [label.get_text() for label in ax.get_yticklabels()].index("b")
    bars = [bar for bar in ax.patches if round(bar.get_center()[1]) == row]
    slopes = [
        rule.coef[list(segmented.predictor_names_).index("b")] for rule in (*segmented.rules_, segmented.global_fit_)
    ]
    assert [bar.get_width() for bar in bars] == pytest.approx(np.array(slopes) * two_lines()[0]["b"].std(ddof=0))


def test_a_notebook_shows_the_rules_and_a_plot_in_its_own_style(segmented, tmp_path):
    (tmp_path / "cell.html").write_text(shown := segmented._repr_html_(), encoding="utf-8")
    page = Page(tmp_path / "cell.html")
    assert segmented.summary() in page.text
    assert not page.tags & {"b", "i"}
    assert "b base" in page.text
    assert page.plot_texts()
    with rc_context({"axes.facecolor": "black", "font.family": "serif"}):
        assert segmented._repr_html_() == shown


def test_events_are_told_in_their_own_terms(tmp_path):
    frame, random = table()
    labels = pd.Series(np.where(random.logistic(size=400) < frame["b"] * (frame["a"] > 0), "stay", "go"), name="y")
    estimator = clr.ConditionalClassifier(condition="a > 0", select=False).fit(frame[:200], labels[:200])
    frame, labels = frame[200:], labels[200:]
    evaluation, chance, left = estimator.evaluate(frame, labels), estimator.predict_proba(frame)[:, 1], frame["a"] <= 0
    for phrase in (
        "The event is y == 'stay'",
        f"deviance on all rows, covered or not {2 * log_loss(labels, chance):.4g} ",
        f"AUC on all rows {roc_auc_score(labels, chance):.3f}",
        f"other rows {left.mean():.1%} {(labels[left] == 'stay').mean():.1%} {chance[left].mean():.1%}",
    ):
        assert phrase in words(evaluation)
    place = list(estimator.predictor_names_).index("b")
    assert "factor on the odds of y == 'stay'" in words(estimator)
    assert json.loads(json.dumps(estimator.to_dict()))["rules"][0]["ratios"]["b"] == np.exp(estimator.coef_[place])
    points = plot_predictions(estimator, frame, labels, ax=Figure().subplots()).lines[0].get_xydata()
    assert points.mean(0) == pytest.approx([chance.mean(), (labels == "stay").mean()], abs=0.005)
    write_report(estimator, tmp_path / "r.html", evaluation=evaluation)
    assert any("observed rate of y == 'stay'" in texts for texts in Page(tmp_path / "r.html").plot_texts())


def test_counts_are_told_for_a_unit_of_exposure(tmp_path):
    frame, random = table()
    years = pd.Series(random.uniform(1, 9, len(frame)), name="years")
    claims = pd.Series(random.poisson(years * np.exp(frame["b"] - 1)), name="claims")
    estimator = clr.ConditionalRegressor(condition="a > 0", family="poisson").fit(frame, claims, exposure=years)
    own, predicted = frame["a"] > 0, estimator.predict(frame, exposure=years)
    rates = " ".join(f"{each[~own].sum() / years[~own].sum():.4g}" for each in (claims, predicted))
    for phrase in (
        "The exposure is years",
        "log(claims / years) = ",
        f"deviance of the rule on its rows {mean_poisson_deviance(claims[own], predicted[own]):.4g}",
        f"other rows {(~own).mean():.1%} {rates}",
    ):
        assert phrase in words(estimator)
    write_report(estimator, tmp_path / "r.html")
    assert "factor on claims / years" in Page(tmp_path / "r.html").text
    with pytest.raises(ValueError, match="exposure"):
        plot_calibration(estimator, frame, claims)
    ax = plot_predictions(estimator, frame, claims, exposure=years, ax=Figure().subplots())
    groups = np.array_split(np.sort(predicted[own]), len(drawn := ax.lines[1].get_xdata()))
    assert drawn == pytest.approx([group.mean() for group in groups])
