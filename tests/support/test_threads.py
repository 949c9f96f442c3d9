import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from threadpoolctl import ThreadpoolController
from torch.overrides import TorchFunctionMode

import torch_clr as clr
from torch_clr.support.threads import few_threads, hand_over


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
    model.search.list_regression.register_forward_hook(lambda *_: seen.append(torch.get_num_threads()))
    model(data.x, data.y, data.z)
    assert seen == [1]


@pytest.fixture
def blas():
    pools = ThreadpoolController().select(threading_layer="pthreads")
    if not len(pools):
        pytest.skip("no BLAS here has a limit for the whole process")
    limit = pools.limit(limits=2)
    hand_over(pools)
    yield pools
    limit.restore_original_limits()
    hand_over(pools)


@pytest.mark.parametrize("last", [0, 1])
def test_calls_that_overlap_leave_the_limits_as_they_were(three_threads, blas, last):
    began, may_end = ([threading.Event(), threading.Event()] for _ in range(2))

    def limits():
        return torch.get_num_threads(), min(pool["num_threads"] for pool in blas.info())

    def work(index):
        with few_threads(10):
            began[index].set()
            may_end[index].wait(10)
            return limits()

    with ThreadPoolExecutor(2) as pool:
        calls = []
        for index in range(2):
            calls.append(pool.submit(work, index))
            began[index].wait(10)
        for index in (1 - last, last):
            may_end[index].set()
            assert calls[index].result() == (1, 1)
        assert limits() == (3, 2)
        with ThreadPoolExecutor(1) as later:
            assert later.submit(limits).result() == (3, 2)
