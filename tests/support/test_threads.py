import pytest
import torch
from torch.overrides import TorchFunctionMode

import torch_clr as clr


class Watch(TorchFunctionMode):
    """The thread settings under which matrices were factorised or multiplied."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("matmul", "linalg_cholesky_ex"):
            self.seen.add(torch.get_num_threads())
        return function(*args, **kwargs or {})


@pytest.fixture
def three_threads():
    torch.set_num_threads(3)
    yield
    assert torch.get_num_threads() == 3
    torch.set_num_threads(1)


def test_the_estimator_stays_on_one_thread_after_the_module_returns(three_threads):
    flats = clr.datasets.rentals(rows=100)
    with Watch() as watch:
        clr.ConditionalRegressor(folds=2).fit(flats.drop(columns="rent"), flats["rent"])
    assert watch.seen == {1}


def test_a_small_boolean_search_runs_on_one_thread(three_threads):
    data = clr.datasets.planted(rows=200, attributes=3, dim=2, n_terms=2)
    model, seen = clr.ConditionalLinearRegression(mu=0.5), []
    model.list_regression.register_forward_hook(lambda *_: seen.append(torch.get_num_threads()))
    model(data.x, data.y, data.z)
    assert seen == [1]
