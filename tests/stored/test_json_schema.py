"""The schema names every field of every record, and its steps reach every fitter, in a file or in a pickle."""

import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pytest

import torch_clr as clr
from torch_clr.stored import CLASSES, class_of
from torch_clr.stored.json_schema import ADDED, KEYS
from torch_clr.stored.plain_data import built, parameters_of, to_plain

RELEASED = Path(__file__).parents[1] / "released"


@pytest.mark.parametrize("kind", sorted(KEYS.keys() - {"fit"}))
def test_each_field_of_a_record_has_one_key(kind):
    assert sorted(KEYS[kind]) == sorted(parameters_of(class_of(kind)))


def test_a_class_and_its_fields_can_be_renamed_without_a_change_of_the_format(monkeypatch):
    @dataclass
    class Sums:
        exposure: float
        actual: float
        predicted: float
        _stored_keys: ClassVar = {"actual": "observed"}

    monkeypatch.setitem(CLASSES, "totals", Sums)
    data = to_plain("totals", Sums(1.0, 2.0, 3.0))
    assert data == {"exposure": 1.0, "observed": 2.0, "predicted": 3.0}
    assert built(Sums, data) == Sums(1.0, 2.0, 3.0)


def test_a_record_may_store_a_key_from_something_other_than_its_field(monkeypatch):
    monkeypatch.setattr(clr.tabular.Estimate, "_stored_arguments", lambda self: {"low": 0.0}, raising=False)
    assert to_plain("estimate", clr.tabular.Estimate(2.0, 1.0, 3.0)) == {"value": 2.0, "low": 0.0, "high": 3.0}


def test_a_step_gives_older_fitters_an_argument_that_they_lack(monkeypatch):
    def with_flag(self, *arguments, flag="new", init=clr.equations.Huber.__init__, **settings):
        init(self, *arguments, **settings)
        self.flag = flag

    pickle.dumps(clr.equations.Huber())  # so that the true signature is the one that is cached
    monkeypatch.setattr(clr.equations.Huber, "__init__", with_flag)
    monkeypatch.setitem(ADDED[4], "huber", {"flag": "old"})
    loaded = clr.ConditionalRegressor.load(RELEASED / "bc82e17" / "one_within.json").fitter
    unpickled = pickle.loads(pickle.loads((RELEASED / "12cca6d" / "kinds.pickle").read_bytes())["equation_huber"])
    assert (loaded.flag, unpickled.flag, clr.equations.Huber().flag) == ("old", "old", "new")
