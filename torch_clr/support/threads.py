"""Keep small work on one thread, and leave the user's settings as they were, even when calls overlap."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from threadpoolctl import ThreadpoolController

_WORTH_THREADS = 2**21  # numbers
_lock = threading.Lock()
_settings: dict[int, int] = {}  # the user's, for each Python thread that holds torch to one thread
_blas_limits: list[Any] = []  # the first call's limit, once for each call that is under way
_thread_pools = cache(ThreadpoolController)


@contextmanager
def threads_for(numbers: int) -> Iterator[None]:
    """Hold torch to one thread inside the block, unless `numbers`, the count of values to be read, is large.

    On small operations more threads gain nothing. They spin between them, which slows other programs many times over.
    """
    caller = threading.get_ident()
    if numbers >= _WORTH_THREADS or caller in _settings:
        yield
        return
    with _lock:
        # A Python thread that starts meanwhile inherits the 1, and must not take that for the user's setting.
        _settings[caller] = next(iter(_settings.values()), torch.get_num_threads())
        torch.set_num_threads(1)
    try:
        yield
    finally:
        with _lock:
            torch.set_num_threads(_settings.pop(caller))


@contextmanager
def few_threads(numbers: int) -> Iterator[None]:
    """Limit torch's threads as `threads_for` does, and hold NumPy's and SciPy's BLAS to one thread.

    The BLAS limit belongs to the whole process. So the first call to begin sets it, and the last to end lifts it.
    A BLAS that uses OpenMP, such as MKL, has a limit for each thread and is left to torch's setting.
    """
    blas = _thread_pools().select(threading_layer="pthreads")
    with _lock:
        _blas_limits.append(_blas_limits[0] if _blas_limits else blas.limit(limits=1))
        hand_over(blas)
    try:
        with threads_for(numbers):
            yield
    finally:
        with _lock:
            limit = _blas_limits.pop()
            if not _blas_limits:
                limit.restore_original_limits()
                hand_over(blas)


def hand_over(pools: ThreadpoolController) -> None:
    """Free the BLAS thread `pools`, so that any Python thread may change their limits. The limits stay as they are.

    threadpoolctl reserves OpenBLAS to one thread until that thread leaves a `with` block.
    """
    with pools.limit(limits=None):
        pass
