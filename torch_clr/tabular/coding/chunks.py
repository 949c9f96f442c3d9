"""Check the user's table, target, weights, groups and times, and hold them as a `Chunk` of rows not yet coded.

A table in memory is one chunk, and `ChunkReader` reads a table that comes in many.
"""

import shlex
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from torch_clr.families import Family
from torch_clr.rows.reservoir import Reservoir
from torch_clr.support.notices import ArgumentError, listing, unknown_column
from torch_clr.tabular.coding.coded import as_tensor
from torch_clr.tabular.coding.kinds import distinct, infer_column, label_text, plain, read_numbers, refuse

TRAIN, TEST = 1, 2
MAX_FOLDS = 1000
MAX_CLASSES = 20
# As the choice of the event, this stands for yes, true or 1 in any letter case, and otherwise for the rarer label.
USUAL_EVENT = object()
_MISSING_TARGET = "but the target must not be missing: drop such rows first"
FrameSource = Callable[[], Iterable[Any]] | Iterable[Any]


def has_names(table: Any) -> bool:
    """Return whether the table is a frame, whose columns have names, and not an array."""
    return isinstance(table, pd.DataFrame) or hasattr(type(table), "columns")


def as_frame(table: Any) -> pd.DataFrame:
    """Return the table as a pandas frame with distinct strings for names. An array's columns are x0, x1 and so on."""
    if not has_names(table) and type(table) is not dict:
        # scikit-learn takes a second to import, and a frame does not need it.
        from sklearn.utils import check_array

        if isinstance(table, list | tuple):
            # NumPy would otherwise turn every cell into text as soon as one is.
            table = np.array(table, dtype=object)
        array = check_array(table, dtype=None, ensure_all_finite=False, ensure_min_samples=0)
        if np.ma.isMaskedArray(table):
            array = np.ma.masked_array(array, table.mask)
        return pd.DataFrame(array, columns=[f"x{place}" for place in range(array.shape[1])], copy=False)
    frame = table.to_pandas() if hasattr(type(table), "to_pandas") else table
    if not isinstance(frame, pd.DataFrame):
        raise ValueError(f"X must be a pandas or polars DataFrame, or an array, got {type(table).__name__}")
    names = pd.Index([str(name) for name in frame.columns], dtype=object)
    if names.has_duplicates:
        raise ValueError(f"more than one column is named {listing(list(names[names.duplicated()].unique()))}")
    return frame.set_axis(names, axis=1)


def target_name(target: Any) -> str:
    """Return the name of a series or of a frame's first column, or "y" if the target has no name."""
    name = target.columns[0] if hasattr(type(target), "columns") else getattr(target, "name", None)
    return "y" if name is None or name == "" else str(name)


def read_series(vector: Any, role: str, rows: pd.Index) -> pd.Series:
    """Return `vector` as a series on the table's index `rows`, under its own name or else that of its `role`.

    Values are matched with rows by position, as in scikit-learn. A vector of another length raises a ValueError.
    """
    cells = vector if hasattr(vector, "shape") else np.asarray(vector)
    if cells.shape != (len(rows),):
        raise ValueError(f"{role} must have one value for each of the {len(rows)} rows, got shape {cells.shape}")
    name = getattr(vector, "name", None) or role
    return pd.Series(cells.array if isinstance(cells, pd.Series) else np.asanyarray(cells), index=rows, name=name)


def read_weight(weight: Any, rows: pd.Index) -> np.ndarray:
    """Return the sample weights as (N,) numbers that are finite and not negative, or raise a ValueError.

    `rows` is the index of the table. A single number is every row's weight, and None gives ones.
    """
    if weight is None:
        return np.ones(len(rows))
    cells = read_series(np.full(len(rows), weight) if np.isscalar(weight) else weight, "sample_weight", rows)
    values = read_numbers(cells)
    refuse(cells, ~(values >= 0), "but a weight must be zero or more")
    return values


@dataclass(eq=False)
class TargetReader:
    """Reads the target of each chunk of a table.

    Attributes
    ----------
    classes : list, optional
        For a classifier, the labels that have been met. Each is coded as its place here.
    most : int
        The largest number of labels that is accepted.
    event : optional
        The event among two labels. By default it is the later in sorted order.
    is_fitted : bool
        Whether the `classes` are those of a fitted model.
    """

    family: Family
    classes: list[Any] | None = None
    most: int = 2
    event: Any = None
    is_fitted: bool = False

    def read(self, target: Any, rows: pd.Index, counted: np.ndarray) -> np.ndarray:
        """Return the (N,) `target` as numbers, or raise a ValueError that names a bad cell by the index `rows`.

        For a classifier, each label is coded as its index in `classes`, to which new labels are appended, up to `most`.
        Otherwise the values must suit the family, on the rows in the mask `counted`. No cell may be missing.
        """
        if target is None:
            raise ValueError("fit requires y to be passed, but the target y is None")
        # NumPy would turn every label in a list into text as soon as one is.
        dtype = object if self.classes is not None and isinstance(target, list) else None
        vector = target if hasattr(target, "shape") else np.array(target, dtype)
        if len(vector.shape) != 1:
            from sklearn.utils import column_or_1d

            vector = column_or_1d(vector, warn=True)
        cells = read_series(vector, "y", rows).rename(target_name(target))
        if self.classes is not None:
            return self._codes(cells, self.classes)
        has_labels = cells.dtype.kind not in "biuf" and 2 <= len(distinct(cells)[1]) <= MAX_CLASSES
        values = read_numbers(cells, ". For labels, use SegmentedClassifier or ConditionalClassifier" * has_labels)
        refuse(cells, np.isnan(values), _MISSING_TARGET)
        reason = f"but the target must be {self.family.requirement} in the {self.family.name} family"
        refuse(cells, ~self.family.accepts(as_tensor(values)).numpy() & counted, reason)
        return values

    def in_final_order(self, codes: np.ndarray, weight: np.ndarray) -> np.ndarray:
        """Sort `classes`, with any event last, and return the `codes` renumbered to match.

        Call it after the first pass, since no new label is accepted afterwards. `weight` tells which label is the
        rarer. Codes of only one class raise a ValueError, and the target of a regressor is returned as it is.
        """
        if self.classes is None or not len(codes):
            return codes
        labels, codes = self.classes, codes.astype(int)
        if len(np.unique(codes)) < 2:
            raise ValueError(f"a classifier needs two labels, but every row is of one class: {labels[codes[0]]!r}")
        order = sorted(range(len(labels)), key=lambda place: (isinstance(labels[place], str), labels[place]))
        if self._event_among([labels[place] for place in order], np.bincount(codes, weight, len(labels))[order]) == 0:
            order.reverse()
        self.classes, self.most = [labels[place] for place in order], len(labels)
        return np.argsort(order)[codes].astype(np.float64)

    def _event_among(self, labels: list[Any], totals: np.ndarray) -> int | None:
        """Return the index of the event among the sorted `labels`, whose total weights are `totals`.

        The result is None if no event is asked for, or if the usual event is asked for among more than two labels.
        """
        if self.event is None or (self.event is USUAL_EVENT and len(labels) > 2):
            return None
        texts = list(map(label_text, labels))
        folded = [text.casefold().removesuffix(".0") for text in texts]
        if self.event is USUAL_EVENT:
            places = [place for place, text in enumerate(folded) if text in ("yes", "true", "1")]
            return places[0] if len(places) == 1 else int(totals[1] <= totals[0])
        wanted = label_text(self.event)
        if len(labels) > 2:
            raise ArgumentError("{event} chooses between two labels, and the target has {count}", count=len(labels))
        if wanted not in texts and wanted.casefold() not in folded:
            template = "{event} must be one of the target's labels, {first!r} or {second!r}, got {got!r}"
            raise ArgumentError(template, first=labels[0], second=labels[1], got=self.event)
        return texts.index(wanted) if wanted in texts else folded.index(wanted.casefold())

    def _codes(self, cells: pd.Series, classes: list[Any]) -> np.ndarray:
        """Return each label's (N,) index in `classes`, to which new labels are appended in place."""
        places, labels = distinct(cells)
        refuse(cells, places < 0, _MISSING_TARGET)
        known, texts = list(map(label_text, classes)), list(map(label_text, labels))
        if self.is_fitted and (new := [place for place, text in enumerate(texts) if text not in known]):
            refuse(cells, np.isin(places, new), _advice_on_labels([plain(labels[place]) for place in new], classes))
        # The commonest labels come first, so that a stray one is blamed wherever it stands.
        for place in np.argsort(-np.bincount(places), kind="stable"):
            if texts[place] in known:
                continue
            if len(classes) >= 2 and any(isinstance(each, float) and not each.is_integer() for each in labels):
                refuse(cells, places == place, "but so many labels can't be fractions. Unknown label type: continuous.")
            if len(classes) == self.most:
                refuse(cells, places == place, _one_label_too_many(classes))
            classes.append(plain(labels[place]))
            known.append(texts[place])
        return np.array([known.index(text) for text in texts], np.float64)[places]


def _one_label_too_many(classes: list[Any]) -> str:
    """Return the end of the error message for a label that does not fit in beside the known `classes`."""
    if len(classes) == 2:
        return (
            f"a third label besides {classes[0]!r} and {classes[1]!r}. Only binary classification is supported here. "
            "For several classes, fit a SegmentedClassifier (torch-clr segment)."
        )
    return f"a further label, and the limit is {MAX_CLASSES} classes: merge the rare ones."


def _advice_on_labels(labels: list[Any], classes: list[Any]) -> str:
    """Return the end of the error message for new rows' `labels` that are not among a model's `classes`.

    The advice names a label's class if the two differ only in letter case or in a final full stop.
    """
    renamed = {}
    for label in labels[:MAX_CLASSES]:
        folded = label_text(label).casefold().rstrip(".")
        alike = [each for each in classes if label_text(each).casefold().rstrip(".") == folded]
        renamed[label] = alike[0] if len(alike) == 1 else "CLASS"
    flags = shlex.join(word for label, own in renamed.items() for word in ("--relabel", str(label), str(own)))
    return (
        f"which is none of the model's classes, {listing(classes)}. Drop such rows, or give each label its class: in "
        f"Python with pd.Series(y, dtype=object).replace({renamed}), and on the command line with {flags}"
    )


def exposure_cells(exposure: Any, frame: pd.DataFrame) -> Any:
    """Return the frame's column if `exposure` is a name, and otherwise `exposure` as it is."""
    if isinstance(exposure, str) and exposure not in frame.columns:
        raise ValueError(unknown_column(exposure, frame.columns, "the exposure"))
    return frame[exposure] if isinstance(exposure, str) else exposure


def exposure_name(exposure: Any, chunk: "Chunk") -> str | None:
    """Return the name by which a model finds the `exposure` of these training rows in other tables, or None.

    The name is empty if the exposure has none, or if the table's column of that name holds other values, as it does for
    `table["days"] / 365`.
    """
    if chunk.exposure is None:
        return None
    if isinstance(exposure, str):
        return exposure
    if (name := str(getattr(exposure, "name", None) or "")) not in chunk.frame.columns:
        return name
    cells = pd.to_numeric(chunk.frame[name], errors="coerce").to_numpy(np.float64, na_value=np.nan)
    return name if np.array_equal(cells, chunk.exposure) else ""


def read_exposure(
    exposure: Any, rows: pd.Index, family: Family, counted: np.ndarray | bool = True
) -> np.ndarray | None:
    """Return the (N,) exposures, or None if none is given. A single number is every row's exposure.

    They must be positive on the rows in the mask `counted`, and the `family` must be one that takes an exposure.

    `rows` is the index of the table.
    """
    if exposure is None:
        return None
    if not family.takes_exposure:
        template = "{exposure} is for counts and amounts: it needs a {family} such as poisson, and not {name}"
        raise ArgumentError(template, name=family.name)
    cells = read_series(np.full(len(rows), exposure) if np.isscalar(exposure) else exposure, "exposure", rows)
    values = read_numbers(cells)
    refuse(cells, ~(values > 0) & counted, "but an exposure must be above zero: leave out the rows without any")
    return values


@dataclass(frozen=True, eq=False)
class Relations:
    """How rows are related: each row's group or time, and its `roles` in the folds of a named `splitter`.

    `roles` is (N, folds), and holds `TRAIN`, `TEST`, or 0 for a row that a fold leaves out.
    """

    groups: pd.Series | None = None
    time: pd.Series | None = None
    roles: np.ndarray | None = None
    splitter: str = ""

    @classmethod
    def read(cls, rows: pd.Index, groups: Any, time: Any) -> "Relations":
        """Return the relations that the user's `groups` or `time` give to a table with the index `rows`."""
        if groups is not None and time is not None:
            raise ArgumentError("give {groups} or {time}, and not both: new rows come from new groups or later times")
        given = {"groups": groups, "time": time}
        columns = {role: read_series(vector, role, rows) for role, vector in given.items() if vector is not None}
        for cells in columns.values():
            refuse(cells, cells.isna().to_numpy(), "but every row needs a group or a time to be given a fold")
        return cls(**columns)

    def __getitem__(self, rows: np.ndarray) -> "Relations":
        groups, time = (None if cells is None else cells.iloc[rows] for cells in (self.groups, self.time))
        return Relations(groups, time, None if self.roles is None else self.roles[rows], self.splitter)

    def with_splitter(self, splitter: Any, frame: pd.DataFrame, target: np.ndarray) -> "Relations":
        """Return the relations with the folds of a scikit-learn splitter, or of a list of (train, test) positions."""
        from sklearn.model_selection import check_cv

        if self.time is not None:
            raise ArgumentError("{time} makes folds of its own, so {folds} must be a number and not a splitter")
        roles: list[np.ndarray] = []
        for train, test in islice(check_cv(splitter).split(frame, target, self.groups), MAX_FOLDS + 1):
            role = np.zeros(len(frame), np.int8)
            role[train] = TRAIN
            if role[test].any() or not role.any() or not len(role[test]):
                raise ValueError(f"fold {len(roles)} of the splitter must test some rows, and train on others")
            role[test] = TEST
            roles.append(role)
        if not 0 < len(roles) <= MAX_FOLDS:
            raise ValueError(f"each fold repeats the search, so a splitter must give 1 to {MAX_FOLDS:,} of them")
        name = type(splitter).__name__ if hasattr(splitter, "split") else "the given list"
        return replace(self, roles=np.column_stack(roles), splitter=name)

    def group_codes(self) -> np.ndarray | None:
        return None if self.groups is None else pd.factorize(self.groups)[0]

    def time_ranks(self) -> np.ndarray | None:
        """Return the rank of each row's time among the distinct times, or None if the rows have no time."""
        if self.time is None:
            return None
        column, coded = infer_column(self.time, np.ones(len(self.time)))
        if column.categorical:
            template = "{time} must hold numbers or dates, but {name!r} holds {cell!r}"
            raise ArgumentError(template, name=column.name, cell=self.time.iloc[0])
        refuse(self.time, np.isnan(coded), "but every row needs a time to be given a fold")
        return np.unique(coded, return_inverse=True)[1]


@dataclass(frozen=True, eq=False)
class Chunk:
    """A table's rows of positive weight, not yet coded, with their target, weights, relations and any exposure.

    `exposure_column` names a column of the `frame` that is only there as the exposure.
    """

    frame: pd.DataFrame
    target: np.ndarray
    weight: np.ndarray
    relations: Relations = field(default_factory=Relations)
    exposure: np.ndarray | None = None
    exposure_column: str | None = None

    @classmethod
    def read(
        cls,
        frame: pd.DataFrame,
        targets: TargetReader,
        target: Any,
        sample_weight: Any = None,
        groups: Any = None,
        time: Any = None,
        exposure: Any = None,
        splitter: Any = None,
    ) -> "Chunk":
        """Check the user's vectors against the frame, and return the chunk without its rows of weight 0.

        `targets` reads the `target`, and remembers any new labels. A `splitter` gives the folds. The `exposure` may be
        the name of a column.
        """
        # `fit_chunks` and the command line take these as names, so a user may well try one in place of a vector.
        for role, name in {"groups": groups, "time": time, "sample_weight": sample_weight}.items():
            if isinstance(name, str):
                raise ValueError(f"{role} takes a value for each row, and not a name: pass {role}=table[{name!r}]")
        weight = read_weight(sample_weight, frame.index)
        values, relations = targets.read(target, frame.index, weight > 0), Relations.read(frame.index, groups, time)
        if splitter is not None:
            relations = relations.with_splitter(splitter, frame, values)
        exposures = read_exposure(exposure_cells(exposure, frame), frame.index, targets.family, weight > 0)
        chunk = cls(frame, values, weight, relations, exposures, exposure if isinstance(exposure, str) else None)
        return chunk if chunk.weight.all() else chunk[chunk.weight > 0]

    def __len__(self) -> int:
        return len(self.target)

    def __getitem__(self, rows: np.ndarray) -> "Chunk":
        exposure = None if self.exposure is None else self.exposure[rows]
        parts = self.frame.iloc[rows], self.target[rows], self.weight[rows], self.relations[rows], exposure
        return Chunk(*parts, self.exposure_column)


class ChunkReader:
    """Reads a source of frames as `Chunk`s. Each iteration is one pass over the whole source.

    `roles` names the column of the "target", and any of "sample_weight", "groups", "time" and "exposure". Conditions
    and equations may use the columns of the groups and the exposure only if the user has `named` them for that. `rows`
    is the number of rows of positive weight, or None until a pass has ended.
    """

    def __init__(
        self,
        source: FrameSource,
        roles: dict[str, str],
        named: Collection[object],
        targets: TargetReader,
        progress: bool,
    ) -> None:
        is_iterable = hasattr(source, "__iter__") and not isinstance(source, Iterator | str)
        if has_names(source) or not (callable(source) or is_iterable):
            raise ValueError(
                "source must be a function that returns an iterable of frames, or an iterable of frames that can be "
                f"read more than once, got {type(source).__name__}"
            )
        self.source, self.roles, self.targets, self.progress = source, roles, targets, progress
        self._apart = {roles["target"], roles.get("sample_weight")}
        self._apart |= {roles.get("groups"), roles.get("exposure")}.difference(named)
        self.names: list[str] | None = None
        self.rows: int | None = None
        self.passes = 0

    def sample(self, size: int, seed: int) -> Chunk:
        """Read the whole source once, and return a uniform sample of at most `size` rows, in their original order.

        The sample does not depend on how the rows are cut into chunks.
        """
        reservoir = Reservoir(size, seed, Chunk.__getitem__, _joined)
        for chunk in self:
            reservoir.add(chunk)
        if not self.rows:
            raise ValueError("the source has no rows whose weight is above zero")
        return reservoir.sample()

    def __iter__(self) -> Iterator[Chunk]:
        from tqdm.auto import tqdm

        self.passes += 1
        label, read, kept = f"pass {self.passes} of at most 4", 0, 0
        with tqdm(None, label, self.rows, leave=False, disable=not self.progress, unit=" rows", unit_scale=True) as bar:
            for table in self.source() if callable(self.source) else self.source:
                frame = as_frame(table)
                if frame.index.equals(pd.RangeIndex(len(frame))):
                    # Each chunk may count its rows from 0, and an error should name the row of the whole table.
                    frame = frame.set_axis(frame.index + read)
                chunk = self._split(frame)
                read, kept = read + len(frame), kept + len(chunk)
                bar.update(len(chunk))
                if len(chunk):
                    yield chunk
        if self.rows is not None and kept != self.rows:
            raise ValueError(f"the source must give the same rows each time, but gave {self.rows:,} and then {kept:,}")
        self.rows = kept

    def _split(self, frame: pd.DataFrame) -> Chunk:
        """Return a frame as a `Chunk`. The first frame sets `self.names`, and later ones must have those columns."""
        self.names = self.names or list(frame.columns)
        if odd := sorted(set(self.names) ^ set(frame.columns)):
            raise ValueError(f"every chunk must have the same columns, but some lack {listing(odd)}")
        for role, name in self.roles.items():
            if name not in self.names:
                raise ValueError(unknown_column(name, self.names, "the target" if role == "target" else role))
        vectors = {role: frame[name] for role, name in self.roles.items()}
        return Chunk.read(frame[[name for name in self.names if name not in self._apart]], self.targets, **vectors)


def _joined(chunks: list[Chunk]) -> Chunk:
    # Categories whose levels differ between chunks come out of `concat` as plain values.
    categories = chunks[0].frame.select_dtypes("category").columns
    frame = pd.concat([chunk.frame for chunk in chunks]).astype(dict.fromkeys(categories, "category"))
    vectors = [(c.target, c.weight, c.exposure, c.relations.groups, c.relations.time) for c in chunks]
    target, weight, exposure, groups, time = map(_end_to_end, zip(*vectors, strict=True))
    return Chunk(frame, target, weight, Relations(groups, time), exposure)


def _end_to_end(parts: tuple[Any, ...]) -> Any:
    return None if parts[0] is None else pd.concat(parts) if isinstance(parts[0], pd.Series) else np.concatenate(parts)
