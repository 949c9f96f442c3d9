"""The SQL that each database engine needs in its own form, since a translation would lose digits or characters."""

from dataclasses import dataclass

from torch_clr.tabular.coding.spelling import BLANKS


@dataclass(frozen=True)
class Dialect:
    """One engine's SQL templates, in which `@` stands for the argument, and its limits.

    Attributes
    ----------
    label : str
        Text as Python reads a category: with no-break spaces as spaces, and without white space at either end.
    time, instant : str
        A date in a form that can be compared, without and with a time zone.
    ticks, ticks_a_day : str, float
        The time since 1970 of either, and its unit.
    seconds : str, optional
        The length of a duration, where there is such a type.
    number, text : str
        A cell cast to a number in double precision, and to text.
    exact : str
        Text in a form that is compared character by character.
    constant : str
        A number in double precision.
    greatest, least : str
        The names of the functions that give the larger and the smaller of two numbers.
    bits : tuple of str
        The literals for false and true in a column of bits, if the engine has such columns.
    substitutes : bool
        Whether the engine replaces `${name}` by a variable, even within quotes.
    folds_names : bool
        Whether quoted names that differ only in letter case are the same column.
    lookup : str, optional
        The entry of `{effects}` at the place of `{cell}` among `{levels}`, or NULL. An engine needs this template if
        its `CASE` would compute the cell again for every level.
    longest : int, optional
        The most characters that a query may have.
    """

    label: str
    time: str
    instant: str
    ticks: str
    ticks_a_day: float = 86400e6
    seconds: str | None = None
    number: str = "CAST(@ AS DOUBLE)"
    text: str = "CAST(@ AS TEXT)"
    exact: str = "@"
    constant: str = "@"
    greatest: str = "GREATEST"
    least: str = "LEAST"
    bits: tuple[str, ...] = ()
    folds_names: bool = True
    substitutes: bool = False
    lookup: str | None = None
    longest: int | None = None


def _by_pattern(blank: str = r"[\t-\r\x1c-\x1f\x85\p{Z}]", flags: str = "", backslash: str = "\\\\") -> str:
    """Return a template for `Dialect.label` that trims white space with regular expressions."""
    spaced = rf"REGEXP_REPLACE(@, '\xa0', ' '{flags})"
    return f"REGEXP_REPLACE({spaced}, '^{blank}+|{blank}+$', ''{flags})".replace("\\", backslash)


_EPOCH = "EXTRACT(EPOCH FROM @)"
_ESCAPED_BLANKS = "".join(f"\\u{ord(blank):04x}" for blank in BLANKS)
DIALECTS = {
    "sqlite": Dialect(
        f"TRIM(REPLACE(@, CHAR(160), ' '), CHAR({','.join(str(ord(blank)) for blank in BLANKS)}))",
        "JULIANDAY(@)",
        "JULIANDAY(@)",
        "ROUND((@ - 2440587.5) * 86400000)",
        86400e3,
        # SQLite casts any text to a number, and so '' and 'NA' to 0.
        number="CASE WHEN @ GLOB '*[0-9]*' THEN CAST(@ AS REAL) END",
        greatest="MAX",
        least="MIN",
    ),
    "duckdb": Dialect(
        _by_pattern(flags=", 'g'", backslash="\\"),
        "CAST(@ AS TIMESTAMP)",
        "CAST(@ AS TIMESTAMPTZ)",
        "EPOCH_US(@)",
        seconds=_EPOCH,
        lookup="LIST_EXTRACT([{effects}], LIST_POSITION([{levels}], {cell}))",
    ),
    "postgres": Dialect(
        _by_pattern(r"[\t-\r\u001c- \u0085\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]", ", 'g'", "\\"),
        "CAST(@ AS TIMESTAMP)",
        "CAST(@ AS TIMESTAMPTZ)",
        _EPOCH,
        86400.0,
        seconds=_EPOCH,
        number="CAST(@ AS DOUBLE PRECISION)",
        folds_names=False,
    ),
    "mysql": Dialect(
        _by_pattern(),
        "CAST(@ AS DATETIME(6))",
        "CAST(@ AS DATETIME(6))",
        "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', @)",
        number="CASE WHEN @ REGEXP '[0-9]' THEN CAST(@ AS DOUBLE) END",
        text="CAST(@ AS CHAR)",
        # The usual collations ignore letter case and accents.
        exact="CAST(@ AS BINARY)",
        bits=("X'00'", "X'01'"),
    ),
    "spark": Dialect(
        _by_pattern(),
        "CAST(@ AS TIMESTAMP_LTZ)",
        "CAST(@ AS TIMESTAMP_LTZ)",
        "UNIX_MICROS(@)",
        text="CAST(@ AS STRING)",
        # Spark replaces ${name} anywhere in a query, even within quotes.
        substitutes=True,
    ),
    "bigquery": Dialect(
        _by_pattern(),
        "CAST(@ AS TIMESTAMP)",
        "CAST(@ AS TIMESTAMP)",
        "UNIX_MICROS(@)",
        number="CAST(@ AS FLOAT64)",
        text="CAST(@ AS STRING)",
        longest=2**20,
    ),
    "snowflake": Dialect(
        f"TRIM(REPLACE(@, CHR(160), ' '), '{_ESCAPED_BLANKS}')",
        "CAST(@ AS TIMESTAMP_NTZ)",
        "CAST(@ AS TIMESTAMP_TZ)",
        "DATE_PART(EPOCH_MICROSECOND, @)",
        # Snowflake reads a numeric literal as a fixed-point number, even one with an exponent.
        constant="CAST('@' AS DOUBLE)",
        folds_names=False,
    ),
}
