"""A new pickle names only public classes, and gives back the object with whatever its user added."""

import copy
import dataclasses
import inspect
import io
import pickle
import pickletools
import pkgutil
import subprocess
import sys
import threading
from functools import cache
from importlib import import_module

import joblib
import numpy as np
import pytest
import sklearn.base
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.optim.swa_utils import AveragedModel

import torch_clr as clr
from tests.released import pin_families as pin
from tests.released import pin_kinds
from tests.released.test_stored_kinds import assert_as_released
from torch_clr.stored import CLASSES, class_of
from torch_clr.stored.json_schema import KEYS

pytestmark = pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")

HOMES = [clr, *(each for name in clr.__all__ if inspect.ismodule(each := getattr(clr, name)))]
PUBLIC = {
    f"{home.__name__}.{name}": getattr(home, name)
    for home in HOMES
    for name in getattr(home, "__all__", ["PlantedProblem", "PlantedGroups"])
}


def again(thing):
    return pickle.loads(pickle.dumps(thing))


@cache
def made():
    """One or more of each kind of object that a user can hold, as today's code makes them."""
    frame, targets, years = pin.table(0)
    fitted = {
        name: estimator.fit(frame, targets[target], **({"exposure": years} if has_exposure else {}))
        for name, (estimator, target, has_exposure) in pin.estimators().items()
    }
    rows, terms = clr.Rows.of(*pin.attributes()), clr.Terms.up_to(3, 1)
    losses, spelled = rows.losses(terms), frame.assign(area=frame["area"].map("{:.1f} m".format, na_action="ignore"))
    soft = clr.SoftRegression()(losses, 1.0, trace_bound=10.0, good_mass=80.0)
    return pin.objects(fitted) | {
        "estimators": list(fitted.values()),
        "models": [fitted["one_lognormal"].model_, fitted["one_lognormal"].model_.contrasts, pin.rule_models()],
        "layers": [pin_kinds.train(layer, *rows()) for layer, rows in pin.layers().values()],
        "searches": [search for search, _ in pin.searches().values()],
        "bases": [clr.equations.Equation(), clr.families.Family(), clr.FitWarning("late"), clr.Objective()],
        "effect": clr.tabular.find_effect(frame, targets["amounts"], np.arange(len(frame)) % 2, propensity=0.5),
        "spelled": clr.tabular.Coding.of(spelled),
        "stage results": [
            soft,
            clr.OutlierReweighting()(losses, soft.weights, soft.outlier_weights, good_mass=80.0),
            clr.Polishing()(losses, 80.0),
            clr.GreedyCover()(rows, terms, soft.weights, 0.5, torch.ones(len(terms), dtype=torch.bool)),
        ],
    }


def opcodes(thing):
    """The globals that a pickle names, and its strings. Protocol 2 spells out each global in one opcode."""
    codes = list(pickletools.genops(pickle.dumps(thing, protocol=2)))
    names = {argument.replace(" ", ".") for code, argument, _ in codes if code.name == "GLOBAL"}
    return names, {argument for code, argument, _ in codes if "UNICODE" in code.name}


def test_no_pickle_has_an_internal_name():
    names, strings = opcodes(made())
    ours = {name for name in names if name.startswith("torch_clr")}
    assert ours <= PUBLIC.keys()
    # A protocol has no instances, a `FitBySums` holds closures, and a `RuleFit` is a view into a running search.
    classes = {each for each in PUBLIC.values() if inspect.isclass(each)} - {
        clr.solvers.Solver,
        clr.equations.FitBySums,
        clr.RuleFit,
    }
    assert classes - {PUBLIC[name] for name in ours} == set()
    modules = [each.name for each in pkgutil.walk_packages(clr.__path__, "torch_clr.") if "__main__" not in each.name]
    found = [each for module in modules for each in vars(import_module(module)).values() if inspect.isclass(each)]
    inner = {each.__name__ for each in found if each.__module__.startswith("torch_clr")}
    assert strings & {*modules, *inner} == set()
    # The bytes of an array are a string too. A user's own fitter keeps its `_parameters`.
    assert {text for text in strings if text.startswith("_") and text.isidentifier()} <= {"_parameters"}


def test_every_kind_has_a_class_that_is_stored_under_it():
    assert [kind for kind in KEYS if class_of(kind) is None] == ["fit"]
    for module in pkgutil.walk_packages(clr.__path__, "torch_clr."):
        if "__main__" not in module.name:
            import_module(module.name)
    # A program that has imported nothing finds each class too, and needs no pandas for those of tensors.
    program = (
        "import sys; from torch_clr.stored import class_of; assert class_of('gated linear') and class_of('origin')"
    )
    program += "; assert 'pandas' not in sys.modules; assert all(map(class_of, sys.argv[1:]))"
    subprocess.run([sys.executable, "-c", program, *CLASSES], check=True)


@pytest.mark.parametrize("duplicate", [again, copy.deepcopy, copy.copy])
def test_each_object_comes_back_and_does_the_same(duplicate):
    for name in made().keys() - {"models", "layers", "searches", "estimators", "bases", "spelled"}:
        use = pin.USES.get(name, lambda each: each)
        assert_as_released(use(duplicate(made()[name])), pin.described(use(made()[name])), name)
    for estimator in made()["estimators"]:
        assert (duplicate(estimator).summary(), repr(duplicate(estimator))) == (estimator.summary(), repr(estimator))
    for module in (*made()["layers"], *made()["searches"]):
        assert repr(duplicate(module)) == repr(module)
        torch.testing.assert_close(duplicate(module).state_dict(), module.state_dict(), rtol=0, atol=0)
    assert duplicate(made()["spelled"]) == made()["spelled"]


def test_a_pickle_holds_each_argument_so_that_a_later_default_changes_nothing(monkeypatch):
    data = pickle.dumps([clr.SegmentedRegressor(), clr.equations.Huber()])
    monkeypatch.setattr(clr.SegmentedRegressor.__init__, "__defaults__", (9,))
    monkeypatch.setattr(clr.equations.Huber.__init__, "__defaults__", (7.0,))
    estimator, fitter = pickle.loads(data)
    assert (estimator.max_segments, clr.SegmentedRegressor().max_segments) == (6, 9)
    assert (fitter.delta, clr.equations.Huber().delta) == (2, 7)


def test_a_pickle_of_a_newer_version_or_an_unknown_kind_is_refused():
    state = clr.equations.Ridge().__getstate__()
    state["torch_clr"]["version"] += 1
    with pytest.raises(ValueError, match=r"Ridge was pickled by a newer torch-clr.*Upgrade"):
        clr.equations.Ridge().__setstate__(state)
    with pytest.raises(ValueError, match=r"holds a 'novelty'.*upgrade"):
        clr.stored.Part("novelty")


def doubled(module, inputs, output):
    return dataclasses.replace(output, prediction=2 * output.prediction)


def test_a_module_keeps_its_mode_its_dtype_its_hooks_and_its_optimiser():
    model = pin.rule_models()["soft"][0].float().eval()
    model.register_forward_hook(doubled)
    model.weights.requires_grad_(False)
    model.note, model.head = "mine", nn.Linear(1, 1)
    twin, optimiser = again((model, torch.optim.SGD(model.parameters())))
    assert [id(each) for each in twin.parameters()] == [id(each) for each in optimiser.param_groups[0]["params"]]
    assert [each.requires_grad for each in twin.parameters()] == [each.requires_grad for each in model.parameters()]
    assert [each.training for each in twin.modules()] == [each.training for each in model.modules()]
    assert twin.note == "mine"
    x, y = pin.far_people()
    torch.testing.assert_close(twin(x, y.float()).prediction, model(x, y.float()).prediction, rtol=0, atol=0)


def test_a_module_that_has_diverged_been_pruned_or_moved_to_meta_still_pickles():
    diverged, pruned, meta = (pin.rule_models()["capped"][0] for _ in range(3))
    diverged.weights.detach().fill_(torch.nan)
    assert again(diverged).weights.isnan().all()
    with torch.no_grad():
        prune.l1_unstructured(pruned, "weights", 4)
    torch.testing.assert_close(again(pruned)(*pin.far_people()).linear, pruned(*pin.far_people()).linear)
    assert again(meta.to("meta")).weights.is_meta


def test_settings_that_were_changed_after_construction_are_kept():
    model, fitter = clr.ConditionalLinearRegression(0.4, max_terms=2), clr.equations.Quantile()
    model.search.k, model.search.soft_cover, model.search.starts = 1, clr.SoftCover(0.3, 5), ("list",)
    fitter.quantile = nn.Parameter(torch.tensor(0.3))
    assert (repr(again(model)), again(model).search.starts) == (repr(model), ("list",))
    assert [name for name, _ in again(fitter).named_parameters()] == ["quantile"]


class Locked(clr.equations.Huber):
    """A subclass that leaves something out of its own state."""

    def __init__(self):
        super().__init__(1.25)
        self.lock = threading.Lock()

    def __getstate__(self):
        state = super().__getstate__()
        del state["lock"]
        return state

    def __setstate__(self, state):
        super().__setstate__(state)
        self.lock = threading.Lock()


@pytest.mark.parametrize("duplicate", [again, copy.deepcopy])
def test_a_subclass_may_say_how_it_is_stored(duplicate):
    twin = duplicate(Locked())
    assert (type(twin), twin.delta, twin.lock.locked()) == (Locked, 1.25, False)


def test_copies_serve_weight_averaging_and_parametrisations():
    model = pin.rule_models()["soft"][0]
    average, first = AveragedModel(model, use_buffers=True), model.weights.detach().clone()
    for _ in range(2):
        average.update_parameters(model)
        model.weights.detach().add_(1)
    torch.testing.assert_close(again(average).module.weights.detach(), first + 0.5)
    parametrize.register_parametrization(model, "weights", nn.Tanh())
    assert torch.equal(copy.deepcopy(model).weights, model.weights)


def test_an_estimator_with_parts_of_a_users_own_goes_through_clone_and_joblib():
    (frame, targets, _), new = pin.table(0, 80), pin.new_rows()[0]
    for name in ("own_parts", "own_estimator"):
        estimator = sklearn.base.clone(pin.estimators()[name][0]).fit(frame, targets["rent"])
        joblib.dump(estimator, file := io.BytesIO())
        twin = joblib.load(io.BytesIO(file.getvalue()))
        assert (type(twin), vars(twin).keys()) == (type(estimator), vars(estimator).keys())
        np.testing.assert_array_equal(twin.predict(new), estimator.predict(new))
