import shlex
from argparse import ArgumentParser

import pandas as pd
import pytest

from torch_clr.cli.opening import opened
from torch_clr.cli.parser import add_reading
from torch_clr.cli.reading import formats
from torch_clr.cli.roles import is_unnamed

_PARSER = ArgumentParser()
add_reading(_PARSER)
_PARSER.add_argument("--regress-on", nargs="+", default=[])
_PARSER.add_argument("--where")


def _chunks(path, flags="", kinds=None, target=None):
    arguments = _PARSER.parse_args(shlex.split(flags))
    vars(arguments).update(table=str(path), **{"target": target} if target else {})
    with opened(arguments) as table:
        names = [name for name in table.names if not is_unnamed(name)]
        found = [values for _, values in table.chunks(kinds or table.infer_kinds(names))]
    return [values.astype(dict.fromkeys(values.select_dtypes("category"), formats.TEXT)) for values in found]


@pytest.fixture
def chunks():
    return _chunks


@pytest.fixture
def read(tmp_path):
    def read(content, flags="", name="table.csv", **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return pd.concat(_chunks(tmp_path / name, flags, **options))

    return read


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(formats, "CHUNK_CELLS", 30)
