"""Errors and notices in the command line's own words."""

import shlex
import sys
import warnings

from torch_clr.support.notices import ArgumentError, FitWarning

# The estimator's arguments whose flag has another name.
_FLAGS = {
    "condition": "--where",
    "groups": "--group",
    "monotonic_cst": "--increasing or --decreasing",
    "n_segments": "--segments",
    "random_state": "--seed",
    "sample_weight": "--weight",
    "scale": "--log",
}


def flag(name: str, value: object) -> str:
    """Return a flag with its value, quoted as it would be typed in a shell."""
    text = str(value)
    return f"--{name}{'=' if text.startswith('-') else ' '}{repr(text) if text in '.,' else shlex.quote(text)}"


def flag_of(argument: str) -> str:
    """Return the command-line flag that stands for an estimator's argument, such as "--seed" for "random_state"."""
    return _FLAGS.get(argument) or "--" + argument.replace("_", "-")


def counted(count: int, noun: str) -> str:
    """Return a number with a noun in the singular or the plural, such as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def text_of(message: object) -> str:
    """Return the text of an error or a warning, with flags in place of the estimator's arguments that it names."""
    return message.spelled(flag_of) if isinstance(message, ArgumentError) else str(message)


def notice(text: str) -> None:
    """Issue a warning, which `main` prints to standard error once, as it does the estimator's warnings."""
    warnings.warn(text, FitWarning, stacklevel=2)


def tell(label: str, message: object) -> None:
    """Write the message to standard error as one line, after a `label` such as "error"."""
    from tqdm import tqdm

    # Unlike print, this does not tear a progress bar.
    tqdm.write(f"torch-clr: {label}: {' '.join(text_of(message).splitlines())}", file=sys.stderr)
