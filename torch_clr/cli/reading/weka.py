"""ARFF, the format of Weka and OpenML."""

import csv
import re
from pathlib import Path

import pandas as pd

from torch_clr.cli.reading.formats import read_as, text_lines
from torch_clr.tabular.coding.spelling import TEXT

_ATTRIBUTE = re.compile(
    r"""(?i)@attribute\s+(?P<name>'.*?'|".*?"|[^\s{]+)\s*"""
    r"(?:(?P<date>date)\b|(?P<number>integer|real|numeric)\b)?(?P<rest>.*)"
)
_JAVA_FIELDS = {"yyyy": "%Y", "yy": "%y", "MMMM": "%B", "MMM": "%b", "MM": "%m", "dd": "%d", "HH": "%H", "hh": "%I"}
_JAVA_FIELDS |= {"mm": "%M", "ss": "%S", "SSS": "%f", "a": "%p", "M": "%m", "d": "%d", "H": "%H", "h": "%I"}
_JAVA_FIELDS |= dict.fromkeys(["Z", "X", "XX", "XXX"], "%z")


def arff_table(path: Path, encoding: str) -> pd.DataFrame:
    """Return the whole table of an ARFF file. Nominal attributes become categories."""
    import arff

    lines, rows = [line.strip() for line in text_lines(path, encoding)], []
    declared = filter(None, map(_ATTRIBUTE.match, lines))
    patterns = {each["name"].strip("'\""): _strptime_pattern(each["rest"].strip()) for each in declared if each["date"]}
    remaining = map(_strict, lines)
    try:
        content = arff.load(remaining, return_type=arff.DENSE_GEN)
        rows.extend(content["data"])
    except (arff.ArffException, ValueError) as error:
        number = len(lines) - len(list(remaining))
        line = "".join(lines[number - 1 : number])
        problem = f"this is not an ARFF file, or it is damaged (line {number} is {line[:60]!r})"
        if isinstance(error, arff.BadDataFormat) and not line.startswith("{"):
            cells = next(csv.reader([_strict(line)], quotechar="'", escapechar="\\", skipinitialspace=True))
            problem = f"row {len(rows) + 1} has {len(cells)} cells for {len(content['attributes'])} columns: correct it"
        raise ValueError(problem) from None
    frame = pd.DataFrame(rows, columns=[name for name, _ in content["attributes"]], dtype=object)
    for name, kind in content["attributes"]:
        frame[name] = frame[name].astype({"NUMERIC": float, "STRING": TEXT}.get(str(kind), "category"))
        if patterns.get(name):
            with read_as("an ARFF file"):
                frame[name] = pd.to_datetime(frame[name], format=patterns[name], utc="%z" in patterns[name])
    return frame


def _strict(line: str) -> str:
    """Return a line in the form that the `arff` library needs.

    That library knows no dates, truncates integers, and is strict about quotes and commas.
    """
    if line.lower().startswith("@relation"):
        return "@relation table"
    if declared := _ATTRIBUTE.match(line):
        kind = "string" if declared["date"] else "numeric" if declared["number"] else declared["rest"]
        return f"@attribute {declared['name']} " + re.sub(r"(?<=^{).*(?=}$)", lambda cells: _quoted(cells[0]), kind)
    return line if line[:1] in ("", "@", "%", "{") else _quoted(line.removesuffix(","))


def _quoted(cells: str) -> str:
    if "'" in cells or '"' in cells:
        return cells
    bare = map(str.strip, cells.split("," if "," in cells else "\t"))
    return ",".join(f"'{cell}'" if " " in cell else cell for cell in bare)


def _strptime_pattern(java: str) -> str:
    """Return the `strptime` pattern for a date pattern in Java's notation, which ARFF uses."""
    pattern = java[1:-1].replace("\\'", "'") if java[:1] in ("'", '"') else java
    return re.sub(r"'([^']*)'|([A-Za-z])\2*", lambda field: field[1] or _JAVA_FIELDS.get(field[0], field[0]), pattern)
