"""What the columns of a real `x` are called, and what their numbers stand for: categories and dates."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, date, datetime, timedelta
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_clr.stored.pickles import public
from torch_clr.support.checks import require_count
from torch_clr.support.notices import unknown_column

MAX_COLUMNS = 10_000  # that a search takes
Value = bool | int | float | str
EPOCH = datetime(1970, 1, 1)
MICROSECONDS_A_DAY = 86_400_000_000
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?")


@public("torch_clr", weights_only=True)
class Columns:
    """The columns of a float `x`, which has NaN in missing cells and codes for categories.

    Parameters
    ----------
    names : int or sequence of str
        A number of columns, which are then called x0, x1 and so on, or their names.
    categorical : names, indices or a mask; or a mapping from names or indices to labels
        The columns that hold codes. With labels, code i prints as the i-th, and any other code is an unseen category.
    dates : names, indices or a mask; or a mapping from names or indices to bool
        The columns that hold days since 1970, and whether those are in UTC. Their thresholds print as dates.

    Raises
    ------
    ValueError
        If names repeat, or if `categorical` or `dates` has a column that is not among them.

    Examples
    --------
    >>> columns = Columns(["area", "district"], categorical={"district": ["campus", "harbour"]})
    >>> len(columns), columns.categorical, columns.decode(1, 0.0)
    (2, (False, True), 'campus')
    """

    def __init__(self, names: int | Iterable[str], categorical: Any = (), *, dates: Any = None) -> None:
        if isinstance(names, str) or not isinstance(names, Iterable):
            require_count("names, if it is no sequence of names,", names)
            names = [f"x{place}" for place in range(int(names))]
        self.names = tuple(map(str, names))
        self._places = {name: place for place, name in enumerate(self.names)}
        if not self.names or len(self._places) < len(self.names):
            repeated = [name for place, name in enumerate(self.names) if self._places[name] != place]
            raise ValueError(f"names must be one or more distinct names, got {repeated[:1] * 2}")
        labelled, dated = self.by_place("categorical", categorical), self.by_place("dates", dates)
        self.labels = {place: () if labels is None else tuple(labels) for place, labels in labelled.items()}
        self.dates = {place: bool(zoned) for place, zoned in dated.items()}
        if both := self.labels.keys() & self.dates.keys():
            raise ValueError(f"column {self.names[min(both)]!r} is in both categorical and dates")

    @classmethod
    def boolean(cls, count: int) -> "Columns":
        """Return the columns of `count` Boolean attributes."""
        return cls(count, dict.fromkeys(range(count), (False, True)))

    @property
    def categorical(self) -> tuple[bool, ...]:
        """Whether each column holds the codes of categories."""
        return tuple(place in self.labels for place in range(len(self)))

    @property
    def are_named(self) -> bool:
        """Whether the columns have names of their own. The names x0, x1 and so on only stand for positions."""
        return any(name != f"x{place}" for place, name in enumerate(self.names))

    def place(self, name: str) -> int:
        """Return the index of the column with this name. An absent one raises a ValueError."""
        if name not in self._places:
            raise ValueError(unknown_column(name, self.names, "the condition's column"))
        return self._places[name]

    def encode(self, column: int, values: Iterable[Value]) -> list[float]:
        """Return the numbers that code these `values` of a `column`. Unknown categories are left out.

        Raises
        ------
        ValueError
            If a value is not of the column's kind.
        """
        if labels := self.labels.get(column):
            codes = {level_text(label): float(code) for code, label in enumerate(labels)}
            # True equals 1, and a column of them may have been read as either.
            equal = {label: float(code) for code, label in enumerate(labels)}
            found = (codes.get(level_text(value), equal.get(value)) for value in values)
            return [code for code in found if code is not None]

        def number(value: Value) -> float:
            if column in self.dates and (moment := to_moment(value)):
                return days(moment)
            if isinstance(value, str):
                kind = "dates" if column in self.dates else "numbers, or codes without labels"
                raise ValueError(f"the condition compares {self.names[column]!r} with {value!r}, but it holds {kind}")
            return float(value)

        return [number(value) for value in values]

    def decode(self, column: int, code: float) -> Value:
        """Return the value that `code` stands for in a `column`: a category's label, an ISO 8601 date, or itself."""
        if column in self.dates:
            return iso_text(code, self.dates[column])
        labels = self.labels.get(column, ())
        return labels[int(code)] if code.is_integer() and 0 <= code < len(labels) else code

    def check(self, x: Tensor) -> None:
        """Raise a ValueError unless `x` is (..., N, C)."""
        if x.ndim < 2 or x.shape[-1] != len(self):
            raise ValueError(f"x must have shape (..., N, {len(self)}) to match columns, got {tuple(x.shape)}")

    def mask(self, columns: Iterable[int], device: torch.device) -> Tensor:
        """Return a (C,) mask that is true on the given columns."""
        chosen = set(columns)
        return torch.tensor([place in chosen for place in range(len(self))], device=device)

    def __len__(self) -> int:
        return len(self.names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Columns) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(self.names)

    def __repr__(self) -> str:
        return f"Columns({list(self.names)}, categorical={[self.names[place] for place in sorted(self.labels)]})"

    def _stored_arguments(self) -> dict[str, Any]:
        return {"categorical": self.labels}

    def by_place(self, argument: str, given: Any) -> dict[int, Any]:
        """Return the columns that `given` lists, by names, indices or a mask, as a mapping from their indices.

        The values are None, unless `given` is itself a mapping. An unknown column raises a ValueError, in which
        `argument` is the name of the user's argument.
        """
        if not isinstance(given, Mapping):
            given = dict.fromkeys(() if given is None else self._listed(argument, given))
        return {self._place(key, argument): value for key, value in given.items()}

    def _listed(self, argument: str, given: Any) -> Sequence[Any]:
        """Return `given` as a list of names or indices. One name makes a list of one, and a mask gives indices."""
        given = given.tolist() if hasattr(given, "tolist") else given
        entries = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
        if not entries or not all(isinstance(entry, bool) for entry in entries):
            return entries
        if len(entries) != len(self):
            raise ValueError(f"a mask for {argument} must have {len(self)} entries, got {len(entries)}")
        return [place for place, entry in enumerate(entries) if entry]

    def _place(self, key: Any, argument: str) -> int:
        """Return the index of the column that `key`, a name or an index, stands for. Errors name the `argument`."""
        if isinstance(key, Integral) and -len(self) <= int(key) < len(self):
            return int(key) % len(self)
        if key not in self._places:
            raise ValueError(f"{argument} has {key!r}, which is not the name or index of one of {len(self)} columns")
        return self._places[key]


def to_moment(cell: Any) -> datetime | None:
    """Return the time that a cell holds, or spells in ISO 8601; or None."""
    if isinstance(cell, np.datetime64):
        cell = cell.astype("datetime64[us]").item()
    text = cell.isoformat() if isinstance(cell, date) else str(cell).strip()
    try:
        return datetime.fromisoformat(text) if _ISO_DATE.fullmatch(text) else None
    except ValueError:
        return None


def days(moment: datetime) -> float:
    """Return a time as days since 1970, in UTC if the time has a zone."""
    origin = EPOCH if moment.tzinfo is None else EPOCH.replace(tzinfo=UTC)
    return float((moment - origin) // timedelta(microseconds=1)) / MICROSECONDS_A_DAY


def iso_text(day: float, zoned: bool) -> str:
    """Return `day`, in days since 1970, as ISO 8601 text: in UTC if `zoned`, and else with no time at midnight."""
    try:
        moment = EPOCH + timedelta(days=day)
    except OverflowError:
        raise ValueError(f"a column in dates must hold days since 1970, in the years 1 to 9999, got {day!r}") from None
    return f"{moment}+00:00" if zoned else str(moment).removesuffix(" 00:00:00")


def level_text(cell: Any) -> str:
    """Return the text that identifies a category. 3.0 gives "3", since a blank cell turns a column into floats."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def tidy(text: str) -> str:
    """Return a name or a category without invisible differences: Unicode forms, no-break spaces and outer spaces."""
    return unicodedata.normalize("NFC", text).replace("\u00a0", " ").strip()
