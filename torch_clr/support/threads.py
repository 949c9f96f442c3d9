"""Keep small work on one thread."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_WORTH_THREADS = 2**21  # numbers
_lock = threading.Lock()
_settings: dict[int, int] = {}  # the user's, for each Python thread that holds torch to one thread


@contextmanager
def threads_for(numbers: int) -> Iterator[None]:
    """Hold torch to one thread unless the work reads this many numbers, and then put the user's setting back.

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
