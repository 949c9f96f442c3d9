"""The `torch-clr` command. A subcommand's module loads only when it runs, so `--help` needs no heavy library."""

import io
import os
import re
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from torch_clr.cli.parser import build_parser
from torch_clr.support.notices import FitWarning

__all__ = ["main"]

# What a shell reports for a process that SIGINT or SIGPIPE ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand, and return the exit status. Results go to standard output, all else to standard error."""
    arguments = build_parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    try:
        with warnings.catch_warnings(action="default", category=FitWarning):
            warnings.showwarning = _show_notice
            import_module(f"{__name__}.{arguments.command}").run(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except KeyboardInterrupt:
        return _INTERRUPTED
    except OSError as error:
        _tell("error", f"{error.filename}: {error.strerror}" if error.filename else error)
        return 1
    except ValueError as error:
        _tell("error", error)
        return 1
    return 0


def _show_notice(message: Warning | str, *_: object, **__: object) -> None:
    _tell("notice", message)


def _tell(label: str, message: object) -> None:
    from tqdm import tqdm

    # The estimator's messages name its arguments, and here those are flags.
    line = re.sub(r"(?<= )(condition|regress)_on\b", r"--\1-on", " ".join(str(message).splitlines()))
    # Unlike print, this does not tear a progress bar.
    tqdm.write(f"torch-clr: {label}: {line}", file=sys.stderr)
