"""Find the examples in the docstrings of public names, whose `__module__` is their public path."""

import doctest

_from_module = doctest.DocTestFinder._from_module


def _from_source_module(self, module, thing):
    source = getattr(thing, "__dict__", {}).get("_source_module")
    return _from_module(self, module, thing) if source is None or module is None else source == module.__name__


doctest.DocTestFinder._from_module = _from_source_module
