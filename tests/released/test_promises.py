"""What releases 5238f3c and 12cca6d stored opens whole."""

import json
import pickle
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

import torch_clr as clr
from tests.released import pin


@pytest.fixture(params=["5238f3c", "12cca6d"])
def release(request):
    return Path(__file__).parent / request.param


@pytest.fixture
def answers(release):
    return json.loads((release / "answers.json").read_text())


@pytest.fixture
def unpickled(release):
    return lambda name: pickle.loads((release / f"{name}.pickle").read_bytes())


@cache
def found_today(name):
    return pin.modules()[name](*pin.tensors()).best


@pytest.mark.parametrize("form", ["json", "pickle"])
def test_a_stored_estimator_answers_as_it_did(form, tmp_path, release, answers, unpickled):
    stored = unpickled("estimator") if form == "pickle" else clr.ConditionalRegressor.load(release / "model.json")
    stored.save(tmp_path / "again.json")
    new = pin.flats(1)[0][:12]
    for estimator in (stored, clr.ConditionalRegressor.load(tmp_path / "again.json")):
        assert [str(rule.condition) for rule in estimator.rules_] == answers["conditions"]
        assert estimator.segment_of(new).tolist() == answers["segment_of"]
        assert estimator.predict(new).tolist() == answers["predict"]
        assert np.nan_to_num(estimator.predict_interval(new)).tolist() == answers["predict_interval"]
        assert np.allclose(estimator.explain(new).values, answers["shapley"])
        assert (estimator.figures_.error.value, estimator.figures_.verdict) == (answers["error"], answers["verdict"])
        assert "held-out" in estimator.summary()
        assert json.dumps(estimator.to_dict())
        assert "CASE" in estimator.to_sql().prediction
    if form == "pickle":
        clr.tabular.write_report(stored, tmp_path / "report.html", new)
    assert stored.set_params(folds=None, curve=False, n_segments=1).fit(*pin.flats(0)).rules_[0].coverage >= 0.25


def test_stored_loss_matrices_are_those_of_their_rows(release):
    losses = clr.Rows.of(*pin.tensors()).losses(clr.Terms.up_to(3, 2))
    stored = clr.TermLosses.load(release / "losses.npz")
    torch.testing.assert_close((stored.matrices, stored.sizes), (losses.matrices, losses.sizes))


def test_stored_state_dicts_load_strictly(release):
    modules = pin.modules() | {"served": found_today("module").to_module()}
    for name, state in torch.load(release / "state_dicts.pt", weights_only=True).items():
        for parameter in modules[name].parameters():
            parameter.detach().add_(1)
        modules[name].load_state_dict(state)
        loaded = {key.removeprefix("search."): value for key, value in modules[name].state_dict().items()}
        assert all(torch.equal(loaded[key], value) for key, value in state.items())


@pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")
@pytest.mark.parametrize("name", ["module", "learned", "relaxed", "layered"])
def test_a_pickled_module_runs_as_a_new_one(name, unpickled):
    stored, new = unpickled(name)(*pin.tensors()).best, found_today(name)
    assert repr(unpickled(name)) == repr(pin.modules()[name])
    assert stored.condition == new.condition
    torch.testing.assert_close(stored.weights, new.weights)


def test_a_pickled_result_and_its_served_module_cover_and_predict(answers, unpickled):
    x, y, _ = pin.tensors()
    result, served = unpickled("result"), unpickled("served")
    for best in (result.best, unpickled("candidate")):
        assert (str(best.condition), best.weights.tolist()) == (answers["condition"], answers["weights"])
        assert torch.equal(result.covers(x)[0], best.condition(x))
        for module in (served, best.to_module()):
            torch.testing.assert_close(module(x, y), (y @ best.weights, best.condition(x)))


def test_the_other_pickles_work(release, answers, unpickled):
    y, (cells, _, _) = pin.tensors()[1], pin.arrays()
    torch.testing.assert_close(unpickled("thresholds")(y), pin.modules()["thresholds"](y))
    stored, new = (search(*pin.arrays())[0] for search in (unpickled("table_search"), pin.modules()["table_search"]))
    assert (stored.terms, stored.intercept) == (new.terms, new.intercept)
    threshold = {"5238f3c": 0.567, "12cca6d": 0.67}[release.name]
    assert np.array_equal(unpickled("segments")[0].covers(cells), cells[:, 0] > threshold)
    assert np.allclose(unpickled("explanation").values, answers["shapley"])
    assert "CASE" in unpickled("sql").prediction
