import gzip
import io
import os
import threading
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from torch_clr import FitWarning
from torch_clr.cli.reading import formats
from torch_clr.cli.reading.layout import is_unnamed
from torch_clr.cli.reading.options import ReadOptions
from torch_clr.cli.reading.table import open_table

ROWS = [
    ["town", "listed", "lift", "area", "rent"],
    ["Zürich", "2024-01-05", "true", "54.5", "1250.5"],
    ["NA", "2024-02-11", "false", "102.25", "2890"],
    ["None", "2024-03-02", "", "", "-870.75"],
]
EXPECTED = pd.DataFrame(
    {
        "town": pd.array(["Zürich", "NA", "None"], dtype=formats.TEXT),
        "listed": np.array(["2024-01-05", "2024-02-11", "2024-03-02"], dtype="datetime64[us]"),
        "lift": pd.array([True, False, None], dtype="boolean"),
        "area": [54.5, 102.25, np.nan],
        "rent": [1250.5, 2890, -870.75],
    },
    index=[1, 2, 3],
)


def joined(sep=",", end="\n", cell=str):
    return "".join(sep.join(map(cell, row)) + end for row in ROWS)


CLEAN = joined()
GERMAN = joined(";").replace(".", ",")


def chunks(path, kinds=None, **options):
    with open_table(str(path), ReadOptions(**options)) as table:
        names = [name for name in table.names if not is_unnamed(name)]
        return [values for _, values in table.chunks(kinds or table.infer_kinds(names), names)]


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return pd.concat(chunks(tmp_path / name, **options))

    return read


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(formats, "CHUNK_CELLS", 30)


def check(table):
    pd.testing.assert_frame_equal(table, EXPECTED, check_exact=True)


SAME = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": joined(end="\r\n"),
    "spaces": joined(cell=" {} ".format),
    "quotes after spaces": joined(", ", cell='"{}"'.format),
    "empty rows": "\n" + joined(end="\n\n,,,,\n  \n"),
    "trailing separator": joined(end=",\n"),
    "index": "".join(f"{index or ''},{line}\n" for index, line in enumerate(CLEAN.splitlines())),
    "markers": CLEAN.replace(",,,", ",NULL,n/a,"),
    "separate accents": CLEAN.replace("ü", "u\u0308"),
    "minus sign": CLEAN.replace("-870", "−870"),
    "exponent": CLEAN.replace("2890", "2.89E+03"),
    "capitals": CLEAN.replace("true", "TRUE"),
}


@pytest.mark.parametrize("name", SAME)
def test_variants_give_the_clean_result(read, name):
    check(read(SAME[name]))


# Each has the file, the options given so far, a part of the message, and the options that the message names.
SETTLED = {
    "semicolons": (joined(";"), {}, "--sep ';'", {"sep": ";"}),
    "tabs": (joined("\t"), {}, "--sep tab", {"sep": "\t"}),
    "decimal commas": (GERMAN, {"sep": ";"}, "'area', row 1: '54,5' .* --decimal ','", {"decimal": ","}),
    "thousands commas": (CLEAN.replace("1250.5", '"1,250.5"'), {}, "--thousands ','", {"thousands": ","}),
    "thousands points": (
        GERMAN.replace("2890", "2.890"),
        {"sep": ";", "decimal": ","},
        "row 2: '2.890' .* --thousands '.'",
        {"thousands": "."},
    ),
    "thousands spaces": (CLEAN.replace("2890", "2\u202f890"), {}, "--thousands ' '", {"thousands": " "}),
    "cp1252": (CLEAN.encode("cp1252"), {}, "--encoding", {"encoding": "cp1252"}),
    "utf-16": (CLEAN.encode("utf-16"), {}, "--encoding", {"encoding": "utf-16"}),
    "title": ("Rents\n\n" + CLEAN, {}, "--skip-rows 2", {"skip_rows": 2}),
    "title with a comma": ("Rents, 2024\n" + CLEAN, {}, "--skip-rows 1", {"skip_rows": 1}),
    "padded title": ("Rents,,,,\n,,,,\n" + CLEAN, {}, "'Rents'.*--skip-rows 2", {"skip_rows": 2}),
    "total": (CLEAN + "Total,,,156.75,3269.75\n", {}, "row 4.*--skip-footer 1", {"skip_footer": 1}),
    "note": (CLEAN + "Source: a survey\n", {}, "row 4.*--skip-footer", {"skip_footer": 1}),
    "stray cell": (CLEAN.replace(",,,", ",,?,"), {}, r"'area', row 3: '\?' .* --missing '\?'", {"missing": ("?",)}),
    "currency": (CLEAN.replace("2890", "$2890").replace("-870", "-$870"), {}, r"--unit '\$'", {"unit": ("$",)}),
    "ambiguous dates": (
        CLEAN.replace("2024-01-05", "05/01/24").replace("2024-02-11", "11/02/24").replace("2024-03-02", "02/03/24"),
        {},
        "'listed', row 1: '05/01/24' .* --date-format %d/%m/%y or --date-format %m/%d/%y",
        {"date_format": ("%d/%m/%y",)},
    ),
}


@pytest.mark.parametrize("name", SETTLED)
def test_the_flag_in_the_message_settles_it(read, name):
    content, given, message, flags = SETTLED[name]
    with pytest.raises(ValueError, match=message):
        read(content, **given)
    check(read(content, **given, **flags))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "no header"),
        (",\n,\n", {}, "no header"),
        ("a,b,a \n1,2,3\n", {}, "2 columns are named 'a'"),
        ("a,b\n1,2,3\n4,5,6\n", {}, "line 2 has 3 cells"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", {}, "row 2.*2 of 3 cells.*--short-rows"),
        ('a,b\n1,"x\n2,y\n', {}, "quotation mark"),
        ("a,,c\n1,2,3\n", {}, "column 2 has cells but no name"),
        ('a\n"1,5"\n2\n', {"thousands": ","}, "'1,5' is not a number: pass --decimal ','"),
        ('a\n"1,234"\n2\n', {}, "--decimal ',' or --decimal '.' --thousands ','"),
        ("a;b\n1.234;1\n12.500;2\n980;3\n", {"sep": ";"}, "'1.234' is ambiguous"),
        ("a\n1\n2\n5k\n", {}, "'5k' is not a number: correct it.*--text a"),
        ("a\n1\n2\n(3)\n", {}, "row 3"),
        ("a\nkg\n1\n2\n", {}, "row 1: 'kg'.*delete the row if it holds the columns' units"),
        ("a\n" + "".join(f"{n} kg\n" for n in range(30)), {}, "--unit kg"),
        ("a\n25/12/2024\n01/02/2024\n", {}, r"pass --date-format %d/%m/%Y \("),
        ("a\n2024-01-05\n2024-02-30\n", {}, "row 2: '2024-02-30' is not a date"),
        ("a,b\n" + "x,2\ny,3\n" * 4 + "Summe,20\n", {}, "row 9, the last, looks like a row of totals"),
        ("a\n1\n", {"encoding": "klingon"}, "--encoding 'klingon'"),
        ("a\n1\n", {"decimal": ",", "thousands": ","}, "both"),
        ("a\n1\n", {"name": "a.xlsx"}, "not an Excel workbook"),
        ("a\n1\n", {"name": "a.parquet"}, "not a Parquet file"),
        ("a\n1\n", {"name": "a.xls"}, "save the table as"),
        ("a\n1\n", {"name": "a.csv.gz"}, "damaged"),
        ("a\n1\n", {"name": "a.csv.xz"}, "damaged"),
        ("a\n1\n", {"name": "a.tar.gz"}, "damaged"),
        ("a\n1\n", {"name": "a.csv.zst"}, "save the table as"),
        ("a\n1\n", {"encoding": "hex"}, "--encoding 'hex'"),
        ("a\n25/12/2024 10:30\n", {"date_format": ("%d/%m/%Y %H:%m",)}, "has a field twice"),
    ],
)
def test_refusals_name_the_cause(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, **options)


def test_flags_overrule_the_checks(read):
    assert read("a,b\n1,2\n3\n", short_rows=True)["b"].isna().tolist() == [False, True]
    assert read("a,b\nx,1\nTotal,2\n", skip_footer=0)["b"].tolist() == [1, 2]
    assert read("a;b\n1.234;1\n", sep=";", thousands=".")["a"].tolist() == [1234]
    assert read("a\n-999.0\n1\n", missing=("-999",))["a"].isna().tolist() == [True, False]
    assert read("a\n1\n2\n4+\n", kinds={"a": "text"})["a"].tolist() == ["1", "2", "4+"]


def test_doubtful_categories_get_a_notice(read):
    with pytest.warns(FitWarning, match="leading zero; --number zip"):
        assert read("zip\n01234\n80331\n")["zip"].tolist() == ["01234", "80331"]
    with pytest.warns(FitWarning, match="both 'North' and 'NORTH'"):
        read("side\nNorth\nSouth\nNORTH\n")


def test_floats_come_back_bit_for_bit(read):
    numbers = np.random.default_rng(0).standard_normal(500) * 10.0 ** np.arange(-250, 250)
    assert read("a\n" + "\n".join(map(repr, numbers.tolist())))["a"].tolist() == numbers.tolist()


@pytest.mark.parametrize("footer", [0, 1, 2])
def test_every_chunk_has_the_same_types(tmp_path, small_chunks, footer):
    rows = [f"{n % 3},{'' if n < 7 else 'x'},{'ab'[n % 2] if n < 3 else 7}" for n in range(14)]
    (tmp_path / "t.csv").write_text("\n".join(["count,late,mixed", *rows]))
    found = chunks(tmp_path / "t.csv", skip_footer=footer)
    assert len(found) > 1
    assert all(chunk.dtypes.tolist() == [np.float64, formats.TEXT, formats.TEXT] for chunk in found)
    assert pd.concat(found)["count"].to_dict() == {n + 1: n % 3 for n in range(14 - footer)}


@pytest.mark.parametrize("place", range(3, 8))
@pytest.mark.parametrize(("row", "message"), [("x,1", "row {}: 'x'"), ("1", "row {}, "), ("1,2,3", "3 cells")])
def test_a_bad_row_is_found_in_any_chunk(read, small_chunks, place, row, message):
    rows = ["1,2"] * 9
    rows[place] = row
    with pytest.raises(ValueError, match=message.format(place + 1)):
        read("\n".join(["a,b", *rows]))


def test_tsv_and_gzip_go_by_the_name(read):
    check(read(gzip.compress(joined("\t").encode()), "table.TSV.gz"))


def test_excel(read, tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        pd.DataFrame({"note": ["hello"]}).to_excel(book, sheet_name="Notes", index=False)
        EXPECTED.to_excel(book, sheet_name="Data", startrow=2, startcol=1)
    check(read(None, "book.xlsx", sheet="Data"))
    check(read(None, "book.xlsx", sheet="Data", decimal=","))
    with pytest.warns(FitWarning, match="--sheet"):
        read(None, "book.xlsx")
    with pytest.raises(ValueError, match=r"no sheet 'data'.*'Data'"):
        read(None, "book.xlsx", sheet="data")


def test_parquet_keeps_its_types(read, tmp_path, small_chunks):
    EXPECTED.set_axis([7, 3, 5]).to_parquet(tmp_path / "a.parquet")
    check(read(None, "a.parquet"))
    columns = {
        "count": [1, 2, 3, None],
        "price": [Decimal("1.50")] * 4,
        "day": [date(2024, 1, 5)] * 4,
        "moment": pa.array([datetime(2024, 1, 5, 12, tzinfo=UTC)] * 4, pa.timestamp("ns", "Asia/Tokyo")),
        "code": pa.array(["1", "2", "1", "3"]).dictionary_encode(),
    }
    pq.write_table(pa.table(columns), tmp_path / "b.parquet")
    first, last = chunks(tmp_path / "b.parquet")
    assert first.dtypes.tolist() == last.dtypes.tolist()
    assert first.iloc[0].tolist() == [1, 1.5, pd.Timestamp("2024-01-05"), pd.Timestamp("2024-01-05 12:00"), "1"]


def test_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode())))
    check(pd.concat(chunks("-")))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_read_once(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[CLEAN.encode()], daemon=True).start()
    check(pd.concat(chunks(tmp_path / "pipe")))


def test_parquet_durations_are_seconds_and_nanoseconds_are_dropped(read, tmp_path):
    moments = pd.to_datetime(["2024-01-05 12:00:00.000001999", None])
    pd.DataFrame({"wait": pd.to_timedelta(["90s", None]), "moment": moments}).to_parquet(tmp_path / "a.parquet")
    table = read(None, "a.parquet")
    assert table.iloc[0].tolist() == [90, pd.Timestamp("2024-01-05 12:00:00.000001")]
    assert table.iloc[1].isna().all()


@pytest.mark.filterwarnings("error::torch_clr.FitWarning")
def test_rows_between_stray_quotation_marks_get_a_notice(read):
    with pytest.warns(FitWarning, match="'town', row 2: .* stray quotation mark"):
        read('a,town,b\n1,Bern,2\n3,",4\n5,Chur,6\n7,",8\n')
    assert len(read('a,address,b\n1,"2 High St,\nLeeds",3\n')) == 1
