"""What release bc82e17 stored opens whole and does what it did, and the examples of its manual run."""

import gzip
import io
import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.released import pin_families as pin
from tests.released import pin_kinds
from tests.released.test_stored_kinds import REFITTED, assert_as_released, assert_same_but_for_the_processor
from torch_clr.stored.old_names import InertRecord

RELEASE = Path(__file__).parent / "bc82e17"
ANSWERS = json.loads(gzip.decompress((RELEASE / "answers.json.gz").read_bytes()))
STORED = pickle.loads(gzip.decompress((RELEASE / "objects.pickle.gz").read_bytes()))
STATES = torch.load(io.BytesIO(STORED["state_dicts"]), weights_only=True)

pytestmark = pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")


def unpickled(name):
    """The stored object, once it has also been printed, and pickled by today's code."""
    thing = pickle.loads(STORED["pickles"][name])
    assert repr(thing)
    return pickle.loads(pickle.dumps(thing))


@pytest.mark.parametrize("name", [name for name in ANSWERS if " " not in name])
def test_a_pickled_object_does_what_it_did(name):
    use, released = pin.USES.get(name, lambda each: each), ANSWERS[name]
    if name in REFITTED:
        released = pin_kinds.described(use(pin.equations()[name.removeprefix("equation_")]))
    assert_as_released(use(unpickled(name)), released)


@pytest.mark.parametrize("name", pin.estimators())
def test_a_stored_estimator_answers_as_it_did(name, tmp_path):
    new, _, has_exposure = pin.estimators()[name]
    released, stored = ANSWERS[f"estimator {name}"], [unpickled(f"estimator {name}")]
    assert ANSWERS[f"arguments {name}"]["items"].items() <= pin.arguments(stored[0]).items()
    if (RELEASE / f"{name}.json").exists():
        stored[0].save(tmp_path / "again.json")
        stored += [type(new).load(path) for path in (RELEASE / f"{name}.json", tmp_path / "again.json")]
        assert pin.arguments(stored[1]) == pin.arguments(stored[2])
    for estimator in stored:
        answers = pin.estimator_answers(estimator, has_exposure)
        assert type(estimator) is type(new)
        assert_as_released(answers, released)
        assert_same_but_for_the_processor(answers["predict"].tolist(), released["items"]["predict"])
        assert all([estimator.summary(), json.dumps(estimator.to_dict())])


def test_a_pickled_estimator_has_its_held_out_rows_and_what_its_subclass_added():
    held_out = pickle.loads(STORED["pickles"]["estimator one_normal"]).held_out_
    assert_as_released(held_out[:9], ANSWERS["held_out"])
    own = unpickled("estimator own_estimator")
    assert (own.note, own.length_, unpickled("estimator own_parts").fitter.note) == ("mine", 240, "scaled")


@pytest.mark.parametrize("name", [name for name in ANSWERS if name.startswith("unfitted")])
def test_a_pickled_estimator_keeps_the_defaults_that_it_had(name):
    assert ANSWERS[name]["items"].items() <= pin.arguments(unpickled(name)).items()


@pytest.mark.parametrize("name", pin.layers())
def test_a_stored_layer_answers_as_it_did_and_trains_on(name):
    (layer, rows), stored = pin.layers()[name], unpickled(f"layer {name}")
    layer.load_state_dict(STATES[f"layer {name}"])
    for each in (stored, layer):
        assert_as_released(pin_kinds.layer_answers(each, *rows()), ANSWERS[f"layer {name}"])
    before = stored.weights
    torch.testing.assert_close(*(pin_kinds.train(each, *rows()).weights for each in (stored, layer)))
    assert not torch.equal(stored.weights, before)


@pytest.mark.parametrize("name", pin.rule_models())
def test_a_stored_rule_model_predicts_as_it_did(name):
    other = pin.rule_models()[name][1]
    other.load_state_dict(STATES[f"model {name}"])
    for model in (unpickled(f"model {name}"), other):
        assert_as_released(pin.rule_model_answers(model), ANSWERS[f"model {name}"])


@pytest.mark.parametrize("name", pin.searches())
def test_a_pickled_search_runs_as_a_new_one(name):
    stored, (new, rows) = unpickled(f"search {name}"), pin.searches()[name]
    for parameter in new.parameters():
        parameter.detach().add_(1)
    new.load_state_dict(STATES[f"search {name}"])
    assert repr(stored) == repr(new)
    torch.testing.assert_close(stored(*rows()).weights, new(*rows()).weights, equal_nan=True)


@pytest.mark.parametrize("name", [name for name in STATES if " " not in name and STATES[name]])
def test_a_stored_state_dict_restores_a_module(name):
    module = unpickled(name)
    for parameter in module.parameters():
        parameter.detach().add_(1)
    module.load_state_dict(STATES[name])
    assert_as_released(pin.USES[name](module), ANSWERS[name])


def test_whole_modules_open_with_torch_load():
    modules = torch.load(io.BytesIO(STORED["modules"]), weights_only=False)
    assert_as_released(pin.rule_model_answers(modules["model soft"]), ANSWERS["model soft"])
    assert_as_released(pin_kinds.layer_answers(modules["layer soft"], *pin.people()), ANSWERS["layer soft"])
    assert_as_released(pin.USES["served"](modules["served"]), ANSWERS["served"])


def test_the_hyperparameters_of_a_checkpoint_open_with_weights_only():
    expected = [pin.condition(), pin.COLUMNS, *pin.families()[:-1]]
    for data in (STORED["weights_only"], pin.torch_saved(expected)):
        assert torch.load(io.BytesIO(data), weights_only=True) == expected


def test_a_pickle_opens_in_a_program_that_has_imported_nothing():
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).rules_[0].condition)"
    data = (RELEASE.parent / "5238f3c" / "estimator.pickle").read_bytes()
    printed = subprocess.run([sys.executable, "-c", program], input=data, capture_output=True, check=True).stdout
    assert printed.decode().strip() == str(pickle.loads(data).rules_[0].condition)


def test_old_pickles_need_no_internal_class_that_their_converters_read():
    class Forgetful(pickle.Unpickler):
        def find_class(self, module, name):
            gone = {"Model", "Parameters", "Column", "Predictor", "Disjunction", "Domain", "Objective", "RuleGates"}
            gone |= {"HeldRule", "RecentRows", "RecentSteps", "RunningFits", "UsualRange", "Comparison", "TermFit"}
            return InertRecord if name in gone else super().find_class(module, name)

    def opened(name):
        return Forgetful(io.BytesIO(STORED["pickles"][name])).load()

    answers = pin.estimator_answers(opened("estimator one_poisson"), has_exposure=True)
    assert_as_released(answers, ANSWERS["estimator one_poisson"])
    assert_as_released(pin.rule_model_answers(opened("model soft")), ANSWERS["model soft"])
    assert_as_released(pin_kinds.layer_answers(opened("layer soft"), *pin.people()), ANSWERS["layer soft"])


def examples(text):
    _, *parts = re.split(r"(?m)^#### (.*)\n", text)
    return dict(zip(parts[::2], parts[1::2], strict=True))


EXAMPLES = examples((RELEASE / "manual.txt").read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_of_the_released_manual_run(page, tmp_path, monkeypatch):
    if EXAMPLES[page] in examples(pin.manual(Path(__file__).parents[2])).values():
        pytest.skip("today's manual has the same examples, which tests/test_docs.py runs")
    monkeypatch.chdir(tmp_path)
    exec(compile(EXAMPLES[page], page, "exec"), {"__name__": "example"})
