"""Stored data: the JSON schema, the form of a pickle, and everything that opens the data of earlier releases."""

from torch_clr.stored.stored_kinds import Part

__all__ = ["Part"]
