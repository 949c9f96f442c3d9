"""Timing, peak memory and tables of results, for the benchmarks."""

import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from threadpoolctl import threadpool_limits


@contextmanager
def one_thread() -> Iterator[None]:
    """Hold torch and the BLAS libraries to one thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with threadpool_limits(1):
        yield
    torch.set_num_threads(threads)


def seconds(
    work: Callable[[], object], repeats: int = 3, warm_up: bool = True, clock: Callable[[], float] = time.process_time
) -> float:
    """The median time of `work`. By default it is CPU time, which other programs disturb less than the wall clock."""
    if warm_up:
        work()
    times = []
    for _ in range(repeats):
        began = clock()
        work()
        times.append(clock() - began)
    return statistics.median(times)


def in_fresh_process(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float, float]:
    """Run a module-level function on one thread of a new process: its result, CPU seconds and peak resident GB."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measured, work, *arguments).result()


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, with floats to three significant digits."""
    print("| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in row) + " |")
    print(flush=True)


def _measured(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float, float]:
    with one_thread():
        began = time.process_time()
        result = work(*arguments)
        elapsed = time.process_time() - began
    # Linux only. The portable `ru_maxrss` would not do: a child process inherits its parent's peak.
    kilobytes = re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]
    return result, elapsed, int(kilobytes) * 1024 / 1e9
