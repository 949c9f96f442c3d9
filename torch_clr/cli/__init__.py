"""The `torch-clr` command. A subcommand's module loads only when it runs, so `--help` needs no heavy library."""

import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module

from torch_clr.cli.messages import tell
from torch_clr.cli.parser import build_parser
from torch_clr.support.notices import FitWarning

__all__ = ["main"]

# What a shell reports for a process that SIGINT, SIGPIPE or SIGTERM ended.
_INTERRUPTED, _PIPE_CLOSED, _TERMINATED = 130, 141, 143


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand, and return the exit status. Results go to standard output, all else to standard error."""
    arguments = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Windows would otherwise add a carriage return to each line break, also within a quoted cell.
        sys.stdout.reconfigure(encoding="utf-8", newline="\n")
    try:
        with _notices_shown(), _unwinding_on_termination():
            getattr(import_module(arguments.module), arguments.command)(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except OSError as error:
        tell("error", f"{error.filename}: {error.strerror}" if error.filename else error)
        return 1
    except (ValueError, ModuleNotFoundError) as error:
        tell("error", error)
        return 1
    return 0


@contextmanager
def _notices_shown() -> Iterator[None]:
    """Within the block, print each warning as a notice: once for each text, or for each `subject` that it has."""
    shown: set[object] = set()

    def show(message: Warning | str, *_: object, **__: object) -> None:
        subject = getattr(message, "subject", None) or str(message)
        if subject not in shown:
            shown.add(subject)
            tell("notice", message)

    with warnings.catch_warnings(action="always", category=FitWarning):
        warnings.showwarning = show
        yield


@contextmanager
def _unwinding_on_termination() -> Iterator[None]:
    """Within the block, turn SIGTERM into `SystemExit`, so that temporary files are removed.

    Only the main thread gets signals, so in any other this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit(_TERMINATED))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
