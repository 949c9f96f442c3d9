"""Write a file whole or not at all, and never over a file of another kind."""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

# The formats name themselves within this many bytes of the start of a file, or of its end.
_END_BYTES = 1 << 16


@dataclass(frozen=True)
class FileKind:
    """A kind of file that the package writes: its `name` in a message, and a test of whether a file is of the kind."""

    name: str
    matches: Callable[[Path], bool]

    @classmethod
    def with_signature(cls, name: str, pattern: bytes) -> "FileKind":
        """Return a kind that matches a file if its first and last bytes, joined, match the regular expression."""
        return cls(name, lambda path: re.match(pattern, _ends_of(path), re.DOTALL) is not None)


MODEL_FILE = FileKind.with_signature("a saved model", rb'\s*\{.*"format"\s*:\s*"torch-clr model"')
REPORT_FILE = FileKind.with_signature("a report", rb"<!doctype html>.* \xc2\xb7 torch-clr \d[^<]*</p>")
LOSSES_FILE = FileKind.with_signature("a file of loss matrices", rb"PK.*matrices\.npy.{,200}sizes\.npy")
PLOT_FILE = FileKind.with_signature("a plot", rb"(\x89PNG|<\?xml|%PDF).*Matplotlib v")


def check_replaceable(path: str | os.PathLike[str], kind: FileKind) -> None:
    """Raise a FileExistsError if writing to `path` would destroy anything but an empty file or a file of this kind.

    A folder raises an IsADirectoryError.
    """
    target = Path(path)
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    if target.exists() and not (target.is_file() and (not target.stat().st_size or kind.matches(target))):
        raise FileExistsError(f"{path} exists and is not {kind.name}: choose another name, or delete the file first")


@contextmanager
def replacing(path: str | os.PathLike[str], kind: FileKind) -> Iterator[Path]:
    """Yield a temporary path to write to. It takes the place of `path` only if the block ends without an error.

    If `path` is a file with content that is not of this `kind`, a FileExistsError is raised before the block runs.
    """
    check_replaceable(path, kind)
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist")
    temporary = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        yield temporary
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        # The error of a full disk names no file, and the others name one that the user has never heard of.
        if error.errno and str(error.filename or temporary) == str(temporary):
            raise OSError(error.errno, os.strerror(error.errno), os.fspath(path)) from None
        raise
    finally:
        with suppress(OSError):
            temporary.unlink()


def _ends_of(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(_END_BYTES)
        file.seek(max(path.stat().st_size - _END_BYTES, len(start)))
        return start + file.read()
