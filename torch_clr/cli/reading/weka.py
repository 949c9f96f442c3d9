"""Weka's ARFF files. Their lines are rewritten for the library liac-arff, which reads only a part of the format."""

import csv
import re

import pandas as pd

from torch_clr.cli.reading.formats import TableFile
from torch_clr.tabular.coding.spelling import TEXT

_QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
# A percent sign that ends a word, as in 50%, begins no comment.
_COMMENT = re.compile(rf"(?<![^\s,{{])({_QUOTED})|(?<!\S)%.*")
_ATTRIBUTE = re.compile(rf"(?i)@attribute\s+(?P<name>{_QUOTED}|[^\s{{]+)\s*(?P<type>[a-z]*)\s*(?P<rest>.*)")
_INSTANCE_WEIGHT = re.compile(r"[^@].*?[,\s}]\s*\{\s*[\d.eE+-]+\s*\}")
_JAVA_FIELDS = {"yyyy": "%Y", "yy": "%y", "MMMM": "%B", "MMM": "%b", "EEEE": "%A", "DDD": "%j", "a": "%p", "z": "%Z"}
_JAVA_FIELDS |= {"M": "%m", "d": "%d", "E": "%a", "H": "%H", "h": "%I", "m": "%M", "s": "%S", "S": "%f"}
_JAVA_FIELDS |= {"y": "%Y", "Z": "%z", "X": "%z"}


def arff_table(source: TableFile) -> pd.DataFrame:
    """Return the whole table of an ARFF file. Nominal attributes become categories."""
    import arff

    lines, rows = [_COMMENT.sub(r"\1", line).strip() for line in source.lines()], []
    attributes = list(filter(None, map(_ATTRIBUTE.match, lines)))
    if any(each["type"].lower() == "relational" for each in attributes):
        raise ValueError("a relational attribute holds a table in each cell, which is not read: flatten the file")
    if any(line.endswith("}") and _INSTANCE_WEIGHT.fullmatch(line) for line in lines):
        raise ValueError("instance weights, such as {2}, are not read: make them an attribute, and pass it as --weight")
    remaining = map(_strict, lines, range(len(lines)))
    try:
        content = arff.load(remaining, return_type=arff.DENSE_GEN)
        rows.extend(content["data"])
    except (arff.ArffException, ValueError) as error:
        number = len(lines) - len(list(remaining))
        line = "".join(lines[number - 1 : number])
        problem = f"this is not an ARFF file, or it is damaged (line {number} is {line[:60]!r})"
        if isinstance(error, arff.BadDataFormat) and not line.startswith("{"):
            cells = next(csv.reader([_strict(line, number)], quotechar="'", escapechar="\\", skipinitialspace=True))
            problem = f"row {len(rows) + 1} has {len(cells)} cells for {len(attributes)} columns: correct it"
        raise ValueError(problem) from None
    frame = pd.DataFrame(rows, columns=range(len(attributes)), dtype=object)
    for place, (declared, (_, kind)) in enumerate(zip(attributes, content["attributes"], strict=True)):
        frame[place] = frame[place].astype({"NUMERIC": float, "STRING": TEXT}.get(str(kind), "category"))
        if declared["type"].lower() == "date" and declared["rest"]:
            frame[place] = _dates(frame[place], _unquoted(declared["name"]), _unquoted(declared["rest"]))
    return frame.set_axis([_unquoted(each["name"]) for each in attributes], axis=1)


def _strict(line: str, number: int) -> str:
    """Return a line in the form that the library needs, in which an attribute is named by its line's `number`.

    The library knows no dates and no escapes in names, truncates integers, and is strict about quotes and commas.
    """
    if line.lower().startswith("@relation"):
        return "@relation table"
    if declared := _ATTRIBUTE.match(line):
        kind = declared["type"].lower()
        kind = {"date": "string", "integer": "numeric", "real": "numeric"}.get(kind, kind)
        return f"@attribute {number} {kind or '{' + _with_quotes(declared['rest'].strip('{}')) + '}'}"
    return line if line[:1] in ("", "@", "{") else _with_quotes(line.removesuffix(","))


def _with_quotes(cells: str) -> str:
    """Return cells between commas or tabs, of which none is quoted, with commas and with quotes around any spaces."""
    if "'" in cells or '"' in cells:
        return cells
    bare = map(str.strip, cells.split("," if "," in cells else "\t"))
    return ",".join(f"'{cell}'" if " " in cell else cell for cell in bare)


def _unquoted(word: str) -> str:
    return re.sub(r"\\(.)", r"\1", word[1:-1]) if re.fullmatch(_QUOTED, word) else word


def _dates(cells: pd.Series, name: str, java: str) -> pd.Series:
    """Return the cells of the attribute `name` as dates, which follow the pattern `java` in Java's notation."""

    def translated(field: re.Match[str]) -> str:
        return field[1] or _JAVA_FIELDS.get(field[0]) or _JAVA_FIELDS.get(field[2], field[0])

    pattern = re.sub(r"'([^']*)'|([A-Za-z])\2*", translated, java)
    try:
        return pd.to_datetime(cells, format=pattern, utc="%z" in pattern.lower())
    except ValueError:
        raise ValueError(
            f"the dates of {name!r} can't be read by their pattern {java!r}. A date may not follow it, or may name a "
            "zone such as PST, which has several meanings: write the dates as 2024-03-31T12:00:00, with no pattern"
        ) from None
