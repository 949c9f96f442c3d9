"""Programs written against a release keep working, and what it stored opens whole."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import torch_clr as clr
from tests.released import pin

RELEASE = Path(__file__).parent / "5238f3c"
ANSWERS = json.loads((RELEASE / "answers.json").read_text())


def unpickled(name):
    return pickle.loads((RELEASE / f"{name}.pickle").read_bytes())


def test_every_released_name_takes_its_released_arguments():
    today = pin.public_names()
    # The default of k now depends on `columns`, and is the released one without them.
    today["clr.ConditionalLinearRegression.__init__"][2][2] = repr(clr.ConditionalLinearRegression(0.5).k)
    for name, released in json.loads((RELEASE / "names.json").read_text()).items():
        assert name in today
        if released is None:
            continue
        positional = [each for each in released if each[1].startswith("POSITIONAL")]
        assert today[name][: len(positional)] == positional, name
        assert all(each in today[name] for each in released), name
        added = [each for each in today[name] if each not in released]
        assert all(default is not None or kind.startswith("VAR") for _, kind, default in added), name


def test_every_released_flag_is_unchanged():
    today = pin.flags()
    for flag, released in json.loads((RELEASE / "flags.json").read_text()).items():
        assert today[flag] == released, flag


@pytest.mark.parametrize("form", ["json", "pickle"])
def test_a_stored_estimator_answers_as_it_did(form, tmp_path):
    stored = unpickled("estimator") if form == "pickle" else clr.ConditionalRegressor.load(RELEASE / "model.json")
    stored.save(tmp_path / "again.json")
    new = pin.flats(1)[0][:12]
    for estimator in (stored, clr.ConditionalRegressor.load(tmp_path / "again.json")):
        assert [str(rule.condition) for rule in estimator.rules_] == ANSWERS["conditions"]
        assert estimator.segment_of(new).tolist() == ANSWERS["segment_of"]
        assert estimator.predict(new).tolist() == ANSWERS["predict"]
        assert np.nan_to_num(estimator.predict_interval(new)).tolist() == ANSWERS["predict_interval"]
        assert np.allclose(estimator.explain(new).values, ANSWERS["shapley"])
        assert (estimator.figures_.error.value, estimator.figures_.verdict) == (ANSWERS["error"], ANSWERS["verdict"])
        assert "held-out" in estimator.summary()
        assert json.dumps(estimator.to_dict())
        assert "CASE" in estimator.to_sql().prediction
    clr.tabular.write_report(stored, tmp_path / "report.html", new)
    assert stored.set_params(folds=None, curve=False).fit(*pin.flats(0)).rules_[0].coverage >= 0.25


def test_stored_loss_matrices_are_those_of_their_rows():
    losses = clr.Rows.of(*pin.tensors()).losses(clr.Terms.up_to(3, 2))
    stored = clr.TermLosses.load(RELEASE / "losses.npz")
    torch.testing.assert_close((stored.matrices, stored.sizes), (losses.matrices, losses.sizes))


def test_stored_state_dicts_load_strictly():
    modules = pin.modules() | {"served": clr.ConditionalLinearRegression(0.5)(*pin.tensors()).best.to_module()}
    for name, state in torch.load(RELEASE / "state_dicts.pt").items():
        for parameter in modules[name].parameters():
            parameter.detach().add_(1)
        modules[name].load_state_dict(state)
        assert all(torch.equal(modules[name].state_dict()[key], value) for key, value in state.items())


@pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")
@pytest.mark.parametrize("name", ["module", "learned", "relaxed", "layered"])
def test_a_pickled_module_runs_as_a_new_one(name):
    stored, new = (module(*pin.tensors()).best for module in (unpickled(name), pin.modules()[name]))
    assert repr(unpickled(name)) == repr(pin.modules()[name])
    assert stored.condition == new.condition
    torch.testing.assert_close(stored.weights, new.weights)


def test_a_pickled_result_and_its_served_module_cover_and_predict():
    x, y, _ = pin.tensors()
    result, served = unpickled("result"), unpickled("served")
    for best in (result.best, unpickled("candidate")):
        assert (str(best.condition), best.weights.tolist()) == (ANSWERS["condition"], ANSWERS["weights"])
        assert torch.equal(result.covers(x)[0], best.condition(x))
        for module in (served, best.to_module()):
            torch.testing.assert_close(module(x, y), (y @ best.weights, best.condition(x)))


def test_the_other_pickles_work():
    y, (cells, _, _) = pin.tensors()[1], pin.arrays()
    torch.testing.assert_close(unpickled("thresholds")(y), pin.modules()["thresholds"](y))
    stored, new = (search(*pin.arrays())[0] for search in (unpickled("table_search"), pin.modules()["table_search"]))
    assert (stored.terms, stored.intercept) == (new.terms, new.intercept)
    assert np.array_equal(unpickled("segments")[0].covers(cells), cells[:, 0] > 0.567)
    assert np.allclose(unpickled("explanation").values, ANSWERS["shapley"])
    assert "CASE" in unpickled("sql").prediction
