"""What is made to be handed on names no row, draws no row, and has no label that the model doesn't use."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import torch_clr as clr
from tests.tabular.present.test_report import Page
from torch_clr.tabular import plot_calibration, write_report

pytestmark = pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")


@pytest.fixture(scope="module")
def members():
    """The ward decides nothing, but goes with the age. So it sets the covered rows apart, and makes rival rules."""
    random = np.random.default_rng(0)
    age, dose = random.uniform(20, 80, 300), random.normal(size=300)
    frame = pd.DataFrame({"age": age, "dose": dose}, index=[f"Member-{row}" for row in range(300)])
    frame["ward"] = np.where(age + random.normal(0, 3, 300) > 50, "secret-upper", "secret-lower")
    frame["doctor"] = [f"secret-{each}" for each in random.integers(0, 12, 300)]
    frame.loc[frame.index[:5], "doctor"] = None
    target = np.where(age > 50, 3 * dose + random.normal(0, 0.1, 300), random.normal(0, 3, 300))
    return frame, pd.Series(target, frame.index, name="outcome")


def page_text(path):
    page = Page(path)
    return " ".join([page.text, *(text or "" for plot in page.plot_texts() for text in plot)])


@pytest.mark.parametrize(
    "estimator",
    [
        clr.ConditionalRegressor(0.4, folds=2, resamples=4),
        clr.ConditionalRegressor(0.4, select=True, confirm=0.3, objective="gain"),
        clr.SegmentedRegressor(folds=2),
        clr.SegmentedClassifier(folds=2),
    ],
    ids=["resamples", "select", "segments", "classifier"],
)
def test_no_output_names_a_row_or_an_unused_label(estimator, members, tmp_path):
    frame, target = members
    target = target > 0 if isinstance(estimator, clr.SegmentedClassifier) else target
    evaluation = estimator.fit(frame, target).evaluate(frame, target)
    write_report(estimator, tmp_path / "fit.html", frame, target)
    write_report(estimator, tmp_path / "new.html", frame, evaluation=evaluation)
    outputs = [page_text(tmp_path / "fit.html"), page_text(tmp_path / "new.html"), estimator._repr_html_()]
    outputs += [text for each in (estimator, evaluation) for text in (each.summary(), json.dumps(each.to_dict()))]
    sql = repr(estimator.to_sql())
    used = set(re.findall(r"secret-\w+", sql + estimator.equation(estimator.global_fit_)))
    assert len(used) < frame["doctor"].nunique() / 2
    for text in [*outputs, sql]:
        assert "Member-" not in text
        assert set(re.findall(r"secret-\w+", text)) <= used


def test_a_label_that_the_rule_uses_is_shown(members):
    values = clr.ConditionalRegressor(condition="ward == 'secret-upper'").fit(*members).to_dict()
    assert values["rules"][0]["condition"] == "ward == 'secret-upper'"


@pytest.mark.parametrize("folds", [None, 2])
def test_no_plot_of_a_report_draws_single_rows(members, tmp_path, monkeypatch, folds):
    frame, target = members
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: (figures.append(self), save(self, *a, **k)))
    write_report(clr.ConditionalRegressor(condition="age > 50", folds=folds).fit(*members), tmp_path / "r", *members)
    axes = [ax for figure in figures for ax in figure.axes]
    points = [
        [*(line.get_xydata() for line in ax.lines), *(each.get_offsets() for each in ax.collections)] for ax in axes
    ]
    plots = [np.concatenate(each) for each in points if each]
    assert 10 < max(map(len, plots)) < len(frame) / 5
    # A curve passes through its base, which is the column's median.
    bases = [frame[name].quantile(0.5, "lower") for name in ("age", "dose")]
    assert set(np.intersect1d(np.concatenate(plots), [target, frame["age"], frame["dose"]])) <= set(bases)
    assert not [label for ax in axes for label in ax.get_yticklabels() if " = " in label.get_text()]


def test_a_report_plots_nothing_of_a_handful_of_rows(members, tmp_path):
    frame, target = members
    estimator = clr.ConditionalRegressor(condition="age > 50").fit(frame, target)
    write_report(estimator, tmp_path / "few.html", frame[:3], target[:3])
    write_report(estimator, tmp_path / "none.html")
    assert (tmp_path / "few.html").read_bytes() == (tmp_path / "none.html").read_bytes()


def test_a_lone_prediction_is_no_group_of_the_calibration(members):
    frame, target = members
    estimator = clr.ConditionalRegressor(condition="age > 50").fit(frame, target)
    alike = frame.assign(age=60.0, dose=[0.0] * 299 + [2.0])
    points = plot_calibration(estimator, alike, target, ax=Figure().subplots()).lines[0].get_ydata()
    assert points == pytest.approx([target.mean()])
