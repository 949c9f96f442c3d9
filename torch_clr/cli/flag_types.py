"""Parsers for the values of flags."""

import argparse
from collections.abc import Callable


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
