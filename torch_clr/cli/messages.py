"""Errors and notices in the command line's own words."""

import sys
import warnings

from torch_clr.support.notices import ArgumentError, FitWarning

# The estimator's arguments whose flag has another name.
_FLAGS = {
    "condition": "--where",
    "groups": "--group",
    "n_segments": "--segments",
    "random_state": "--seed",
    "sample_weight": "--weight",
    "scale": "--log",
}


def flag_of(argument: str) -> str:
    return _FLAGS.get(argument) or "--" + argument.replace("_", "-")


def text_of(message: object) -> str:
    return message.spelled(flag_of) if isinstance(message, ArgumentError) else str(message)


def notice(text: str) -> None:
    """`main` prints each distinct one to standard error, with those of the estimator."""
    warnings.warn(text, FitWarning, stacklevel=2)


def tell(label: str, message: object) -> None:
    """Write one line to standard error."""
    from tqdm import tqdm

    # Unlike print, this does not tear a progress bar.
    tqdm.write(f"torch-clr: {label}: {' '.join(text_of(message).splitlines())}", file=sys.stderr)
