"""Parsers for the values of flags."""

import argparse
import math
from collections.abc import Callable
from typing import NamedTuple


def share(most: float) -> Callable[[str], float]:
    def parse_share(text: str) -> float:
        if not 0 < float(text) <= most:
            raise argparse.ArgumentTypeError(f"must be a share in (0, {most}], got {text}")
        return float(text)

    return parse_share


def count(least: int) -> Callable[[str], int]:
    def parse_count(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"must be an integer of at least {least}, got {text!r}")
        return int(text)

    return parse_count


def proportion(text: str) -> float:
    """A share between 0 and 1, which may be written as a percentage."""
    value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    if not 0 < value < 1:
        raise argparse.ArgumentTypeError(f"must be above 0 and below 1, such as 0.8 or 80%, got {text}")
    return value


class Tolerance(NamedTuple):
    amount: float
    is_percentage: bool


def tolerance(text: str) -> Tolerance:
    amount = float(text.removesuffix("%"))
    if not 0 < amount < math.inf:
        raise argparse.ArgumentTypeError(f"must be a positive amount or percentage, such as 500 or 10%, got {text}")
    return Tolerance(amount / 100, True) if text.endswith("%") else Tolerance(amount, False)
