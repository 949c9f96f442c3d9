"""The steps between versions reach every record, and every fitter, in a file or in a pickle."""

import pickle
from pathlib import Path

import torch_clr as clr
from torch_clr.stored import steps
from torch_clr.stored.plain_data import RECORDS, _inner_kinds

RELEASED = Path(__file__).parents[1] / "released"


def test_the_steps_reach_every_record_of_the_schema():
    for kind in RECORDS:
        inner = {key: each for key, each in _inner_kinds(kind).items() if each is not None}
        assert inner.items() <= steps.WITHIN.get(kind, {}).items(), kind


def test_a_step_gives_older_fitters_an_argument_that_they_lack(monkeypatch):
    def with_flag(self, *arguments, flag="new", init=clr.equations.Huber.__init__, **settings):
        init(self, *arguments, **settings)
        self.flag = flag

    pickle.dumps(clr.equations.Huber())  # so that the true signature is the one that is cached
    monkeypatch.setattr(clr.equations.Huber, "__init__", with_flag)
    monkeypatch.setitem(steps._ADDED_IN_4, "huber", {"flag": "old"})
    loaded = clr.ConditionalRegressor.load(RELEASED / "bc82e17" / "one_within.json").fitter
    unpickled = pickle.loads(pickle.loads((RELEASED / "12cca6d" / "kinds.pickle").read_bytes())["equation_huber"])
    assert (loaded.flag, unpickled.flag, clr.equations.Huber().flag) == ("old", "old", "new")
