"""Every kind of object, model and table that release 12cca6d stored opens, and does what it did."""

import copy
import dataclasses
import json
import pickle
from pathlib import Path

import pytest
import torch

import torch_clr as clr
from tests.released import pin_kinds

RELEASE = Path(__file__).parent / "12cca6d"
ANSWERS = json.loads((RELEASE / "kinds.json").read_text())
PICKLES = pickle.loads((RELEASE / "kinds.pickle").read_bytes())
STATES = torch.load(RELEASE / "kinds.pt", weights_only=True)

pytestmark = pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")


# These hold only settings, and their way of fitting has changed. Each must fit as a new one with its settings does.
REFITTED = {"equation_huber", "equation_select"}


def unpickled(name):
    """The stored object, once it has also been printed, and pickled by today's code."""
    thing = pickle.loads(PICKLES[name])
    assert repr(thing)
    return pickle.loads(pickle.dumps(thing))


def assert_as_released(thing, released, path="it"):
    """Compare with what `pin_kinds.described` gave. Attributes may have been added since, or become properties."""
    thing = thing.tolist() if hasattr(thing, "tolist") else thing
    match released:
        case {"text": text}:
            assert str(thing) == text, path
        case {"attributes": attributes}:
            for name, each in attributes.items():
                assert_as_released(getattr(thing, name), each, f"{path}.{name}")
        case {"items": items}:
            for key, each in items.items():
                assert_as_released(thing[key], each, f"{path}[{key!r}]")
        case list():
            assert len(thing) == len(released), path
            for place, each in enumerate(released):
                assert_as_released(thing[place], each, f"{path}[{place}]")
        case float():
            assert thing == pytest.approx(released, rel=1e-7, abs=1e-9, nan_ok=True), path
        case _:
            assert thing == released, path


def assert_same_but_for_the_processor(values, released):
    """Processors round `exp` differently: on another one, a release misses its own answers by a last bit."""
    assert values == [
        pytest.approx(each, rel=1e-15, abs=0, nan_ok=True) if isinstance(each, float) else each for each in released
    ]


@pytest.mark.parametrize("name", [name for name in ANSWERS if " " not in name])
def test_a_pickled_object_does_what_it_did(name):
    use, released = pin_kinds.USES.get(name, lambda each: each), ANSWERS[name]
    if name in REFITTED:
        released = pin_kinds.described(use(pin_kinds.equations()[name.removeprefix("equation_")]))
    if name == "policy":
        # The other settings have had no effect since release 0.3, and are gone.
        kept = {field.name: released["attributes"][field.name] for field in dataclasses.fields(clr.SearchPolicy)}
        released = {"attributes": kept}
    assert_as_released(use(unpickled(name)), released)


@pytest.mark.parametrize("form", ["json", "pickle"])
@pytest.mark.parametrize("name", pin_kinds.ESTIMATORS)
def test_a_stored_estimator_of_each_kind_answers_as_it_did(name, form, tmp_path):
    load, released = clr.ConditionalRegressor.load, ANSWERS[f"estimator {name}"]
    stored = unpickled(f"estimator {name}") if form == "pickle" else load(RELEASE / f"{name}.model.json")
    stored.save(tmp_path / "again.json")
    for estimator in (stored, load(tmp_path / "again.json")):
        answers = pin_kinds.estimator_answers(estimator)
        assert_as_released(answers, released)
        assert_same_but_for_the_processor(answers["predict"].tolist(), released["items"]["predict"])
    assert all([stored.equation(), stored.summary(), json.dumps(stored.to_dict())])
    assert stored.to_sql().prediction
    settings = {key: value for key, value in pin_kinds.ESTIMATORS[name].items() if key != "regress_on"}
    assert settings.items() <= stored.get_params().items()


def test_a_pickled_estimator_that_was_never_fitted_fits_as_a_new_one():
    rows, new = pin_kinds.flats(0, 80), pin_kinds.one_rule(0.3, scale="log", max_predictors=1)
    assert unpickled("unfitted").fit(*rows).equation() == new.fit(*rows).equation()


@pytest.mark.parametrize("name", pin_kinds.COMMANDS)
def test_a_model_of_the_command_line_predicts_from_its_training_file(name):
    table, model = RELEASE / "tables" / name, RELEASE / "tables" / f"{name}.json"
    answers = pin_kinds.command_answers(model, table)
    for column, released in ANSWERS[f"command {name}"]["items"].items():
        assert_same_but_for_the_processor(answers[column], released)
    assert json.loads(pin_kinds.command("evaluate", model, table, "--json", *pin_kinds.COMMANDS[name][0]))


@pytest.mark.parametrize("name", ["hash.csv", "comma.csv", "bare.txt"])
def test_a_released_command_still_fits(name, tmp_path):
    table, (reading, fitting) = RELEASE / "tables" / name, pin_kinds.COMMANDS[name]
    pin_kinds.command("fit", table, "--out", tmp_path / "model.json", *reading, *fitting)
    assert sum(pin_kinds.command_answers(tmp_path / "model.json", table)["covered"]) >= 15


@pytest.mark.parametrize("form", ["state_dict", "pickle"])
@pytest.mark.parametrize("name", pin_kinds.layers())
def test_a_stored_layer_answers_as_it_did_and_trains_on(name, form):
    layer, rows = pin_kinds.layers()[name]
    layer.load_state_dict(STATES[f"layer {name}"])
    stored = unpickled(f"layer {name}") if form == "pickle" else copy.deepcopy(layer)
    assert_as_released(pin_kinds.layer_answers(stored, *rows()), ANSWERS[f"layer {name}"])
    before = stored.weights
    for each in (stored, layer):
        pin_kinds.train(each, *rows())
    assert not torch.equal(stored.weights, before)
    torch.testing.assert_close(stored.weights, layer.weights)
    if form == "pickle":
        assert (stored.search(), stored.condition) == (layer.search(), layer.condition)


@pytest.mark.parametrize("name", pin_kinds.searches())
def test_a_pickled_search_runs_as_a_new_one(name):
    stored, (new, rows) = unpickled(f"search {name}"), pin_kinds.searches()[name]
    new.load_state_dict(STATES[f"search {name}"])
    torch.testing.assert_close(stored(*rows()).weights, new(*rows()).weights, equal_nan=True)


@pytest.mark.parametrize("name", ["served", "served_log", "gated", "srht", "row_sampling"])
def test_a_stored_state_dict_restores_a_module(name):
    module = {
        "served": lambda: clr.ConditionalRegressor.load(RELEASE / "segments.model.json").to_module(),
        "served_log": lambda: clr.ConditionalRegressor.load(RELEASE / "log.model.json").to_module(),
        "gated": lambda: unpickled("candidate").to_module(),
    }.get(name, lambda: unpickled(name))()
    assert module.state_dict().keys() == STATES[name].keys()
    for parameter in module.parameters():
        parameter.detach().add_(1)
    module.load_state_dict(STATES[name])
    assert_as_released(pin_kinds.USES[name](module), ANSWERS[name])
