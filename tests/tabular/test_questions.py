"""The log scale, a tolerance, the gain, a short equation, a given condition and resamples, with the real search."""

import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import binomtest

from experiments import certified_tolerance
from torch_clr import ConditionalRegressor, FitWarning
from torch_clr.tabular import write_report


@pytest.fixture(scope="module")
def prices():
    """Two regimes of a price that is log-linear, to 3% and to 8%, and a third that is noise."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"size": random.normal(size=450), "age": random.normal(size=450), "kind": list("abc") * 150})
    slope, noise = (frame["kind"].map(dict(zip("abc", each, strict=True))) for each in ([1, -1, 0], [0.03, 0.08, 1]))
    return frame, np.exp(10 + slope * frame["size"] + noise * random.normal(size=450)).rename("price")


@pytest.fixture(scope="module")
def on_log_scale(prices):
    return ConditionalRegressor(0.25, scale="log", n_segments=2, max_predictors=1, folds=2).fit(*prices)


def test_the_log_scale_answers_in_the_units_of_the_target(on_log_scale, prices):
    frame, price = prices
    np.testing.assert_array_equal(on_log_scale.segment_of(frame), [0, 1, -1] * 150)
    first = frame["kind"] == "a"
    np.testing.assert_allclose(on_log_scale.predict(frame)[first], np.exp(10 + frame["size"][first]), rtol=0.03)
    low, high = on_log_scale.predict_interval(frame)[first].T
    assert np.mean((low <= price[first]) & (price[first] <= high)) == pytest.approx(0.9, abs=0.05)
    np.testing.assert_allclose(on_log_scale.held_out_.actual, price)
    assert f"{100 * np.expm1(on_log_scale.figures_.error.value):.3g}%" in on_log_scale.summary()
    assert on_log_scale.equation().startswith("log(price) = ")


def test_saving_sql_shapley_values_and_the_module_follow_the_scale(on_log_scale, prices, tmp_path):
    frame, expected = prices[0], on_log_scale.predict(prices[0])
    on_log_scale.save(tmp_path / "model.json")
    loaded = ConditionalRegressor.load(tmp_path / "model.json")
    np.testing.assert_array_equal(loaded.predict(frame.drop(columns="age")), expected)
    with closing(sqlite3.connect(":memory:")) as database:
        frame.to_sql("t", database)
        np.testing.assert_allclose(
            pd.read_sql(f"SELECT {loaded.to_sql().prediction} FROM t", database).iloc[:, 0], expected
        )
    explanation = loaded.explain(frame)
    np.testing.assert_allclose(np.exp(explanation.base_value + explanation.values.sum(1)), expected)
    module, tensors = loaded.to_module(), loaded.coding_.tensors(frame)
    for served in (module, torch.export.export(module, tensors).module()):
        prediction, covered = served(*tensors)
        np.testing.assert_allclose(prediction.detach(), expected)
        np.testing.assert_array_equal(covered, loaded.covers(frame))
    module(*tensors)[0].sum().backward()
    assert all(weights.grad.any() for weights in module.parameters())


def test_the_module_reads_every_kind_of_column(awkward_fit):
    estimator, frame = awkward_fit
    module = estimator.to_module()
    with pytest.warns(FitWarning, match="unseen"):
        (x, y), expected = module.coding.tensors(frame), estimator.predict(frame)
    np.testing.assert_allclose(module(x, y)[0].detach(), expected)
    # To the last bit, as in earlier releases, it gives what the module of the first rule does.
    own, holds = module.rules[0](x, y)
    assert torch.equal(module(x, y)[0][holds], own[holds])


def test_the_log_scale_is_suggested_and_refuses_zero(prices):
    frame, price = prices
    with pytest.warns(FitWarning, match='scale="log"'):
        ConditionalRegressor().fit(frame, price)
    broken = frame.assign(price=price.mask(price.index == 317, 0))
    with pytest.raises(ValueError, match=r"row 317.*above zero"):
        ConditionalRegressor(scale="log").fit(frame, broken["price"])
    with pytest.raises(ValueError, match=r"row 317.*above zero"):
        ConditionalRegressor(scale="log").fit_chunks([broken[:200], broken[200:]], "price", sample_rows=100)


def test_a_certified_rule_keeps_its_promise_and_takes_the_segment():
    config = certified_tolerance.Config([], rows=700, fresh_rows=3000, reliability=0.8)
    certified, reached, _, found = certified_tolerance.run_trial("a segment that qualifies", 0, config)
    assert certified
    assert min(reached, found) >= 0.8


def test_the_certificate_of_a_given_rule_is_the_exact_binomial_bound(prices, tmp_path):
    frame, price = prices
    asked = {"scale": "log", "condition": "kind == 'b'", "within": 0.1}
    with pytest.warns(FitWarning, match=r"The rule does not qualify.*It reached"):
        estimator = ConditionalRegressor(reliability=0.9, **asked).fit(frame, price)
    kept = estimator.held_out_[estimator.held_out_.covered]
    close = int((np.abs(kept.predicted - kept.actual) <= 0.1 * kept.actual).sum())
    bound = binomtest(close, len(kept.actual), alternative="greater").proportion_ci().low
    assert (estimator.certificate_.certified, estimator.certificate_.lower_bound) == (False, pytest.approx(bound))
    estimator = ConditionalRegressor(reliability=bound - 0.01, **asked).fit(frame, price)
    estimator.save(tmp_path / "model.json")
    assert ConditionalRegressor.load(tmp_path / "model.json").summary().startswith("Certified: with 95% confidence")


@pytest.mark.parametrize("everywhere", [False, True])
def test_the_gain_finds_where_a_treatment_works_and_claims_nothing_if_it_works_everywhere(everywhere, tmp_path):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"age": random.uniform(20, 70, 900), "region": random.choice(list("nse"), 900)})
    frame["treated"], inside = random.random(900) < 0.5, ((frame["age"] > 40) & (frame["region"] != "n")).to_numpy()
    target = frame["age"] / 10 + 2 * (frame["region"] == "s") + random.normal(size=900)
    target += 3 * frame["treated"] * (inside | everywhere)
    estimator = ConditionalRegressor(0.2, objective="gain", condition_on=["age", "region"], confirm=0.3).fit(
        frame, target
    )
    differing = [each.name.split()[0] for each in estimator.figures_.coefficients if each.differs]
    assert (differing, estimator.figures_.verdict) == (([], "nothing") if everywhere else (["treated"], "beats_global"))
    if not everywhere:
        covered = estimator.covers(frame)
        assert (covered & inside).sum() >= 0.8 * (covered | inside).sum()
        write_report(estimator, tmp_path / "r.html")
        page = (tmp_path / "r.html").read_text(encoding="utf-8")
        assert page.index("What differs") < page.index("treated == ") < page.index(">Coverage<")


def test_a_short_equation_finds_five_predictors_among_a_hundred():
    random = np.random.default_rng(0)
    x = random.normal(size=(600, 100))
    first, second, *true = random.choice(100, 7, replace=False)
    inside = (x[:, first] > -0.5) & (x[:, second] <= 0.3)
    own = x[:, true] @ (random.uniform(1, 2, 5) * random.choice([-1, 1], 5))
    target = np.where(inside, own + random.normal(0, 0.3, 600), random.normal(0, 4, 600))
    estimator = ConditionalRegressor(0.35, max_predictors=5).fit(x, target)
    assert set(estimator.predictor_names_[estimator.coef_ != 0]) == {f"x{place}" for place in true}
    assert (estimator.covers(x) & inside).sum() > 0.9 * (estimator.covers(x) | inside).sum()


def test_a_found_rule_can_be_given_back_without_a_search(planted_fit, replace_search):
    found, frame, target, _ = planted_fit
    replace_search(None)
    given = ConditionalRegressor(condition=str(found.condition_), folds=3).fit(frame, target)
    assert given.condition_ == found.condition_
    np.testing.assert_allclose(given.predict(frame), found.predict(frame), atol=1e-6)
    assert "The condition was given" in given.summary()
    numbered = ConditionalRegressor(condition="id <= 99.5", regress_on="size").fit(frame.assign(id=range(300)), target)
    assert (str(numbered.condition_), numbered.rules_[0].rows) == ("id <= 99.5", 100)


def test_resamples_tell_a_real_rule_from_a_lucky_one(usual_table, tmp_path):
    frame, target = usual_table(200)
    real = ConditionalRegressor(0.4, resamples=6).fit(frame, target)
    real.save(tmp_path / "model.json")
    stability, often = real.stability_, ConditionalRegressor.load(tmp_path / "model.json").cover_frequency(frame)
    assert (stability.trust, stability.columns["a"]) == ("rule", 1)
    assert -0.2 < stability.thresholds[0].low <= stability.thresholds[0].high < 0.3
    assert often[frame["a"] < -0.2].mean() < 0.05 < 0.9 < often[frame["a"] > 0.3].mean()
    assert real.model_.contrasts[1].column == "a"
    assert real.model_.contrasts[1].covered == pytest.approx(frame["a"][real.covers(frame)].median(), abs=0.05)
    write_report(real, tmp_path / "r.html")
    assert stability.statement in (tmp_path / "r.html").read_text(encoding="utf-8")
    lucky = ConditionalRegressor(0.4, resamples=6).fit(frame, np.random.default_rng(1).normal(size=200))
    assert "Neither the rule" in lucky.summary()


def test_the_questions_combine_on_a_long_table_with_weights_and_groups(prices):
    frame, price = prices
    table = pd.concat([frame.assign(price=price * (1 + copy / 1e3)) for copy in range(3)], ignore_index=True)
    table = table.assign(weight=1 + np.arange(1350) % 2, shop=np.arange(1350) % 450 // 5)
    estimator = ConditionalRegressor(
        scale="log", max_predictors=1, condition="kind == 'a'", within=0.1, reliability=0.7
    )
    estimator.fit_chunks([table[:700], table[700:]], "price", sample_weight="weight", groups="shop", sample_rows=600)
    assert (estimator.certificate_.certified, estimator.figures_.split) == (True, "by group")
    assert (estimator.model_.names, estimator.rules_[0].rows) == (("size", "age", "kind"), 450)
    assert estimator.coef_ == pytest.approx([1, 0], abs=0.02)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"within": 1}, "within and reliability need each other"),
        ({"within": 0, "reliability": 0.8}, "within must be a number in"),
        ({"within": 1, "reliability": 80}, r"reliability must be a number in \(0, 1\)"),
        ({"within": 1, "reliability": 0.8, "n_segments": 2}, "certifies one rule"),
        ({"within": 1, "reliability": 0.8, "objective": "gain"}, "not for objective gain"),
        ({"condition": "size > 0", "resamples": 5}, "skips the search"),
        ({"condition": "size > 99"}, "holds on no training row"),
        ({"condition": "sise > 0"}, "did you mean"),
        ({"condition": "price > 0"}, "'price' is the target"),
        ({"scale": "log", "within": 10, "reliability": 0.8}, "such as 0.1 for 10%"),
        ({"condition": 3}, "condition must be text"),
        ({"confirm": 1}, "confirm must be a number in"),
        ({"scale": "sqrt"}, "scale must be"),
        ({"max_predictors": -1}, "max_predictors must be"),
    ],
)
def test_what_does_not_combine_is_refused(prices, arguments, message):
    with pytest.raises(ValueError, match=message):
        ConditionalRegressor(**arguments).fit(*prices)
