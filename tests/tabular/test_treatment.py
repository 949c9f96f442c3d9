"""`find_effect` on simulated studies, whose true effects are known."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import torch_clr as clr
from torch_clr.tabular.treatment.scores import RowEffects
from torch_clr.tabular.treatment.study import Study, two_valued


def study(rows=1500, confounding=0.0, extra=2.0, seed=0):
    """The effect is 1, and `extra` more for the old in the north. Income may drive the treatment."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame({"age": random.normal(size=rows), "income": random.normal(size=rows)})
    frame["region"] = random.choice(["north", "south"], rows)
    frame["offer"] = random.random(rows) < expit(confounding * frame.income)
    inside = ((frame.age > 0) & (frame.region == "north")).to_numpy()
    frame["spend"] = 3 * frame.income + frame.age.abs() + frame.offer * (1 + extra * inside) + random.normal(size=rows)
    return frame, inside


def holds(estimate, truth):
    return estimate.low < truth < estimate.high


@pytest.mark.parametrize(("confounding", "propensity", "extra"), [(0, 0.5, 2), (1, None, -2)])
def test_it_finds_measures_and_prints_a_planted_effect(confounding, propensity, extra):
    frame, inside = study(confounding=confounding, extra=extra)
    found = clr.tabular.find_effect(frame, "spend", "offer", propensity=propensity, largest=extra > 0)
    found = pickle.loads(pickle.dumps(found))
    rows, effect = found.covers(frame[["region", "age"]]), 1 + extra * inside
    assert (rows & inside).sum() / (rows | inside).sum() > 0.9
    assert found.is_confirmed
    assert found.coverage == pytest.approx(rows.mean())
    truths = effect[rows].mean(), effect[~rows].mean(), effect[rows].mean() - effect[~rows].mean(), effect.mean()
    assert all(map(holds, (found.inside, found.outside, found.difference, found.overall), truths))
    assert found.difference.high - found.difference.low < 1.5
    text = " ".join(str(found).split())
    assert "unlikely to be chance" in text
    assert "offer == True, against False" in text
    assert ("every confounder" in text) == (propensity is None)


def test_an_even_effect_is_reported_as_such():
    frame, _ = study(confounding=1, extra=0)
    found = clr.tabular.find_effect(frame, "spend", "offer")
    assert not found.is_confirmed
    assert holds(found.difference, 0)
    assert holds(found.overall, 1)
    assert "may be even" in " ".join(str(found).split())


def test_the_outcomes_that_are_kept_back_have_no_say_in_the_condition(monkeypatch):
    frame, _ = study(400, extra=0)
    halves = np.arange(120), np.arange(120, 400)
    monkeypatch.setattr("torch_clr.tabular.treatment.subgroup.split_by_cluster", lambda *_: halves)
    first = clr.tabular.find_effect(frame, "spend", "offer", propensity=0.5)
    frame.loc[:119, "spend"] += 50 * frame.offer * (frame.income > 0)
    second = clr.tabular.find_effect(frame, "spend", "offer", propensity=0.5)
    assert first.condition == second.condition
    assert second.overall.value > first.overall.value + 1


def test_without_models_a_contrast_is_the_difference_of_means_with_its_clustered_error():
    sm = pytest.importorskip("statsmodels.api")
    frame, _ = study(2000)
    frame["shop"] = np.arange(2000) % 200
    rows = Study.read(frame, {"outcome": "spend", "treatment": "offer", "groups": "shop"}, None, None, None)
    ours = RowEffects(rows, np.zeros(2000), rows.outcome, np.full(2000, 2.0)).mean_on(np.ones(2000, bool)).estimate()
    peer = sm.OLS(frame.spend, sm.add_constant(1.0 * frame.offer)).fit("pinv", "cluster", {"groups": frame.shop})
    assert ours.value == pytest.approx(peer.params["offer"])
    assert ours.high - ours.low == pytest.approx(np.ptp(peer.conf_int().loc["offer"]), rel=0.03)


def test_labels_arrays_weights_and_columns_that_were_left_in_the_frame():
    frame, inside = study(1200)
    bought = np.random.default_rng(1).random(1200) < 0.1 + 0.7 * frame.offer * inside
    table = frame.drop(columns=["spend", "offer"]).assign(
        arm=np.where(frame.offer, "Coupon", "control"), bought=np.where(bought, "Bought", "did not")
    )
    weight = (np.arange(1200) >= 100).astype(float)
    found = clr.tabular.find_effect(table, table.bought, table.arm, propensity=0.5, sample_weight=weight)
    assert (found.outcome, found.treatment) == ("bought == 'Bought'", "arm == 'Coupon', against 'control'")
    assert found.condition.named().names == {"age", "region"}
    assert holds(found.difference, 0.7)
    cells = np.c_[frame.age, frame.income]
    bare = clr.tabular.find_effect(cells, frame.spend.to_numpy(), frame.offer.to_numpy(), propensity=0.5, confirm=None)
    assert cells[bare.covers(cells), 0].min() > -0.2
    assert np.isnan(bare.difference.value)
    assert not bare.is_confirmed


@pytest.mark.parametrize(
    ("labels", "chosen", "expected"),
    [
        ([False, True], None, True),
        ([2, 1], None, 2),
        (["Yes", "no"], None, "Yes"),
        (["drug", "placebo"], None, "drug"),
        (["E-Mail", "No E-Mail"], None, "E-Mail"),
        (["A", "B"], None, "B"),
        (["A", "B"], "a", "A"),
        ([0.0, 1.0], "0", 0),
    ],
)
def test_which_label_is_the_treatment(labels, chosen, expected):
    mask, label, _ = two_valued(pd.Series(labels), "treated", chosen)
    assert (label, mask.tolist()) == (expected, [each == expected for each in labels])
    # The command line reads text as categories, in the order in which the rows bring them.
    assert two_valued(pd.Series(pd.Categorical(labels, labels[::-1])), "treated", chosen)[1] == expected


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda f: f.assign(arm=np.where(f.offer, "b", "a")), {}, "`arm == '.'` gives the treatment away"),
        (
            lambda f: f.assign(dose=f.offer * (1 + f.age.abs())),
            {"propensity": 0.5},
            "`dose .*` gives the treatment away",
        ),
        (lambda f: f.assign(offer=f.offer & (f.age > -0.5)), {}, "too little overlap: where age"),
        (lambda f: f.assign(offer=f.age + f.income > 0), {}, "too little overlap"),
        (lambda f: f.assign(later=f.age + 1.2 * f.offer), {"propensity": 0.5}, "measured after the treatment"),
        (lambda f: f, {"propensity": 0.8}, "but propensity expects 80.0%"),
        (lambda f: f, {"propensity": 1.0}, "above 0 and below 1"),
        (lambda f: f.assign(offer=f.index % 3), {}, "'offer' must have two values, but has 3"),
        (lambda f: f.assign(offer=f.index < 5), {}, "at least 20 distinct rows, but one has 5"),
        (lambda f: f, {"groups": "region"}, "at least 20 distinct groups, but one has 2"),
        (lambda f: f.assign(spend=f.spend.where(f.index != 7)), {}, "row 7 holds nan"),
        (lambda f: f, {"confirm": 0.99}, "only 8 rows or groups are left to search"),
        (lambda f: f, {"treated": "maybe"}, "treated must be one of False, True"),
        (lambda f: f, {"groups": "regio"}, "did you mean 'region'"),
        (lambda f: f, {"sample_weight": "spend"}, "given for two roles"),
    ],
)
def test_a_study_that_cannot_show_an_effect_is_refused(change, settings, message):
    with pytest.raises(ValueError, match=message):
        clr.tabular.find_effect(change(study(800)[0]), "spend", "offer", **settings)


def test_chances_near_0_and_1_that_no_short_condition_marks_are_refused_too(monkeypatch):
    monkeypatch.setattr(Study, "check_assignment", lambda *_: None)
    with pytest.raises(ValueError, match="almost certain, mostly by 'income'"):
        clr.tabular.find_effect(study(800, confounding=8)[0], "spend", "offer")
