import base64
import re
from html.parser import HTMLParser
from itertools import pairwise
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure

import torch_clr as clr
from torch_clr.tabular.present import plots
from torch_clr.tabular.present.report import write_report

SIZE, SIDE, TARGET, LEVEL = "_$a^^$ 部屋", "<script>x</script>", "$ <i>net</i> $", "</td>&amp;"


@pytest.fixture(scope="module")
def table():
    random = np.random.default_rng(0)
    size, side = random.normal(size=160), random.choice([LEVEL, "b"], 160)
    target = np.where(side == LEVEL, 3 * size + random.normal(0, 0.1, 160), random.normal(0, 4, 160))
    return pd.DataFrame({SIZE: size, "age": random.normal(size=160), SIDE: side}), pd.Series(target, name=TARGET)


@pytest.fixture(scope="module")
def estimator(table):
    return clr.ConditionalRegressor(0.4, regress_on=[SIZE, "age"], select=False, folds=2, curve=[0.4]).fit(*table)


@pytest.fixture
def ax():
    return Figure().subplots()


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_endtag(self, tag):
        self.text += " " * (tag == "td")

    def handle_data(self, data):
        self.text += data

    def plot_texts(self):
        images = [base64.b64decode(link.removeprefix("data:image/svg+xml;base64,")) for link in self.links]
        return [[text.text for text in ElementTree.fromstring(image).findall(".//{*}text")] for image in images]


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_page_stands_alone_and_keeps_names_as_text(estimator, table, tmp_path):
    write_report(estimator, tmp_path / "r.html", table[0], source="<u>.csv")
    page = Page(tmp_path / "r.html")
    assert not page.tags & {"script", "link", "u"}
    assert "url(" not in page.text
    for text in (estimator.figures_.statement, str(estimator.condition_), estimator.equation(), TARGET, "<u>.csv"):
        assert text in page.text
    assert f"{estimator.figures_.error.value:.4g}" in page.text
    *_, predictions, _curve, importance = page.plot_texts()
    assert f"actual {TARGET}" in predictions
    assert f"{SIZE} base" in page.text
    assert LEVEL in [text for plot in page.plot_texts() for text in plot]
    assert SIDE in importance


@pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")
@pytest.mark.parametrize(
    "unfitted",
    [
        clr.ConditionalRegressor(condition="age > 0", outside="nan"),
        clr.ConditionalRegressor(0.3, objective="gain", confirm=0.3),
        clr.SegmentedRegressor(folds=2),
    ],
    ids=["untested", "confirmed", "segments"],
)
def test_the_page_has_every_figure_of_the_summary(unfitted, table, tmp_path):
    frame, target = table
    fitted = unfitted.fit(frame.assign(age=frame["age"].mask(frame.index < 7)), target)
    write_report(fitted, tmp_path / "r.html")
    figures, text = re.findall(r"\d+\.\d+%?", fitted.summary()), Page(tmp_path / "r.html").text
    assert len(figures) > 5
    assert [figure for figure in [*figures, "Rows with a missing cell"] if figure not in text] == []


def test_a_loaded_model_has_a_report(estimator, tmp_path):
    estimator.save(tmp_path / "m.json")
    write_report(clr.ConditionalRegressor.load(tmp_path / "m.json"), tmp_path / "r.html")
    write_report(estimator, tmp_path / "own.html")
    # Only the plot of the held-out predictions needs the fit itself.
    assert Page(tmp_path / "r.html").links == [*(links := Page(tmp_path / "own.html").links)[:-2], links[-1]]


def test_many_predictors_are_all_listed(tmp_path, quick_search):
    random = np.random.default_rng(0)
    estimator = clr.ConditionalRegressor(1.0, select=False).fit(random.normal(size=(80, 20)), random.normal(size=80))
    write_report(estimator, tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    assert "No verdict" in page.text
    assert all(f"x{place} base" in page.text for place in range(20))


@pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")
def test_a_constant_target_without_predictors(tmp_path):
    X, y = pd.DataFrame({"side": ["a", "b"] * 6}), np.ones(12)
    write_report(clr.ConditionalRegressor(folds=2, curve=True).fit(X, y), tmp_path / "r.html", X, y)
    assert "Nothing was found" in Page(tmp_path / "r.html").text


def test_coefficients_are_scaled_by_the_spread(estimator, table, ax):
    assert plots.plot_coefficients(estimator, ax=ax, top=1) is ax
    fits = estimator.rules_[0], estimator.model_.rest, estimator.global_fit_
    expected = np.array([fit.coef[0] for fit in fits]) * table[0][SIZE].std(ddof=0)
    assert [bar.get_width() for bar in ax.patches] == pytest.approx(expected)


def test_predictions_are_drawn_in_groups_on_each_side_of_the_condition(estimator, table, ax):
    rows = pd.DataFrame({"predicted": estimator.predict(table[0]), "actual": table[1]})
    sides = [rows[table[0][SIDE] == level][:60].sort_values("predicted") for level in ("b", LEVEL)]
    kept = pd.concat(sides).index
    plots.plot_predictions(estimator, table[0].loc[kept], table[1][kept], ax=ax)
    for side, points, bars in zip(sides, ax.lines[:2], ax.collections, strict=True):
        groups = np.arange(60) // 10
        np.testing.assert_allclose(points.get_xydata(), side.groupby(groups).mean())
        spreads = (side["actual"] - side["predicted"]).groupby(groups).std(ddof=0)
        np.testing.assert_allclose(np.ptp(bars.get_segments(), axis=1)[:, 1], 2 * spreads)


def test_the_curve_ends_at_the_global_fit(estimator, ax):
    figures, line = estimator.figures_, plots.plot_coverage_curve(estimator, ax=ax).lines[1]
    expected = [[figures.coverage.value, figures.error.value], [1, figures.global_error_all.value]]
    np.testing.assert_allclose(line.get_xydata(), expected)
    assert [text.get_text() for text in ax.texts] == ["0.4", "1"]


@pytest.mark.parametrize("top", [1, 10])
def test_the_waterfall_runs_from_the_base_to_the_prediction(estimator, table, ax, top):
    row = table[0].iloc[[0]].assign(**{SIDE: "b"})
    explanation = estimator.explain(row, baseline=table[0])[0]
    plots.plot_waterfall(explanation, row.iloc[0], ax=ax, top=top)
    assert ax.patches[0].get_x() == pytest.approx(explanation.base_value)
    assert ax.patches[-1].get_x() + ax.patches[-1].get_width() == pytest.approx(estimator.predict(row)[0])
    assert ("2 other columns" in [label.get_text() for label in ax.get_yticklabels()]) == (top == 1)


def test_the_ticks_of_a_narrow_waterfall_do_not_overlap():
    values = np.array([-23_456.0, 41_000, 8_000])
    names = tuple(f"a long name of a column {place}" for place in range(3))
    explanation = clr.explain.Explanation(values, 0 * values, np.array(161_000.0), 161_000 + values.sum(), 0, names)
    figure = Figure((4.8, 3), layout="constrained")
    ax = plots.plot_waterfall(explanation, ["a long category"] * 3, ax=figure.subplots())
    figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in ax.get_xticklabels()]
    assert all(left.x1 < right.x0 for left, right in pairwise(boxes))


def test_shap_gets_each_cell_under_its_own_name(estimator, table):
    pytest.importorskip("shap")
    explanation, backwards = estimator.explain(table[0]), table[0].iloc[:, ::-1].assign(extra=1)
    np.testing.assert_array_equal(explanation.to_shap(backwards).data, table[0])
    np.testing.assert_array_equal(explanation[3].to_shap(backwards.iloc[3]).data, table[0].iloc[3])
    with pytest.raises(ValueError, match="lacks the column 'age'"):
        explanation.to_shap(table[0].drop(columns="age"))


def test_any_explanation_can_be_plotted(ax):
    x = torch.tensor([[1.0, -2.0], [3.0, 2.0]])
    explanation = clr.explain.shapley(lambda rows: rows[:, 0] + 3 * rows[:, 1], x, torch.zeros(2), method="exact")
    assert [bar.get_width() for bar in plots.plot_importance(explanation, ax=ax).patches] == pytest.approx([6, 2])
    steps = plots.plot_waterfall(explanation[0], ax=Figure().subplots()).patches
    assert [bar.get_width() for bar in steps] == pytest.approx([-6, 1])


def test_a_plot_says_what_it_lacks(estimator, table):
    untested = estimator.with_candidate(0)
    for draw, message in [
        (lambda: plots.plot_coverage_curve(untested), "curve=True"),
        (lambda: plots.plot_predictions(untested), "X and y"),
        (lambda: plots.plot_predictions(untested, table[0][:9], table[1][:9]), "at least 10"),
        (lambda: plots.plot_waterfall(estimator.explain(table[0])), "one row"),
    ]:
        with pytest.raises(ValueError, match=message):
            draw()
