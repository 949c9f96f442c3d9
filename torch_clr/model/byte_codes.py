"""Exact values in buffers of floats, which neither a cast nor weight averaging changes.

`.half()` would round a threshold, and `AveragedModel(use_buffers=True)` truncates integers and can't subtract Booleans.
A byte is exact in every floating type, and rounding takes out the error in the average of a constant.
"""

import torch
from torch import Tensor

from torch_clr.logic.packed import PackedTerms

_FIELDS = 4  # of a literal, before its operands


def bytes_of(values: Tensor) -> Tensor:
    """The (..., 8 n) bytes of (..., n) float64 or int64 values, as floats."""
    return values.contiguous().view(torch.uint8).float()


def values_of(codes: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """The inverse of `bytes_of`."""
    return codes.round().to(torch.uint8).view(dtype)


def encoded_terms(terms: PackedTerms) -> Tensor:
    """The (m, k, bytes) codes of m terms of k literals."""
    fields = torch.stack([terms.attribute, terms.value, terms.unused, terms.test], -1)
    return bytes_of(torch.cat([fields, terms.operands.view(torch.int64)], -1))


def decoded_terms(codes: Tensor) -> PackedTerms:
    """The inverse of `encoded_terms`."""
    attribute, value, unused, test = values_of(codes[..., : 8 * _FIELDS], torch.int64).unbind(-1)
    return PackedTerms(attribute, value.bool(), unused.bool(), test, values_of(codes[..., 8 * _FIELDS :]))
