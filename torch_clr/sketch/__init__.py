"""Randomised Hadamard sketches, and least squares with them."""

from torch_clr.sketch.hadamard import fwht
from torch_clr.sketch.least_squares import lstsq
from torch_clr.sketch.transforms import SRHT, RowSampling

__all__ = ["SRHT", "RowSampling", "fwht", "lstsq"]
