import gzip
import io
import os
import re
import shutil
import threading
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
import xlwt

from torch_clr import FitWarning
from torch_clr.cli.reading import formats
from torch_clr.tabular.coding.kinds import infer_column

pytestmark = pytest.mark.filterwarnings("ignore:read with:torch_clr.FitWarning")

ROWS = [
    ["town", "listed", "lift", "area", "rent"],
    ["Zürich", "2024-01-05", "true", "54.5", "1250.5"],
    ["NA", "2024-02-21", "false", "102.25", "2890"],
    ["None", "2024-03-02", "", "", "-870.75"],
]
EXPECTED = pd.DataFrame(
    {
        "town": pd.array(["Zürich", "NA", "None"], dtype=formats.TEXT),
        "listed": np.array(["2024-01-05", "2024-02-21", "2024-03-02"], dtype="datetime64[us]"),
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


def dated(*dates):
    return CLEAN.replace("2024-01-05", dates[0]).replace("2024-02-21", dates[1]).replace("2024-03-02", dates[2])


def check(table):
    pd.testing.assert_frame_equal(table, EXPECTED, check_exact=True)


LINES = CLEAN.splitlines()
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
    "old Mac line ends": joined(end="\r"),
    "separator after the header only": CLEAN.replace("rent", "rent,"),
    "separator after the other rows only": joined(end=",\n").replace("rent,", "rent"),
    "question mark": CLEAN.replace(",,,", ",,?,"),
    "wide digits": CLEAN.replace("2890", "２８９０"),
    "thousands commas": CLEAN.replace("1250.5", '"1,250.5"').replace("2890", '"2,890"'),
    "thousands spaces": CLEAN.replace("2890", "2\u202f890"),
    "comments between rows": CLEAN.replace("\nNA,", "\n# checked, twice\nNA,") + "# end\n",
    "a line under the header": CLEAN.replace("rent\n", "rent\n----,------,----,----,----\n") + "=====\n",
    "header as a comment": "# " + CLEAN,
    "row names from R": '"town",listed,lift,area,rent\n' + "".join(f"{n},{x}\n" for n, x in enumerate(LINES[1:])),
}
ALIGNED = "".join("{:<8} {:>11}\t{:>6} {:>8} {:>9} \n".format(*(cell or "NA" for cell in row)) for row in ROWS)
# Each has the file, and what the notice says of it.
FOUND = {
    "semicolons": (joined(";"), "';' between the cells"),
    "tabs": (joined("\t"), "tabs between"),
    "bars": (joined("|"), "'|' between"),
    "aligned": (ALIGNED.replace("\t", " ", 1), "spaces between"),
    "R": (
        '"town" "listed" "lift" "area" "rent"\n'
        + "".join(f'"{n}" {x}\n' for n, x in enumerate(ALIGNED.splitlines()) if n),
        "spaces",
    ),
    "NumPy": ("# rents of some flats\n# " + ALIGNED, "spaces between the cells, 1 line"),
    "decimal commas": (GERMAN, "';' between the cells, decimal commas"),
    "thousands points": (GERMAN.replace("2890", "2.890"), "decimal commas"),
    "title": ("Rents\n\n" + CLEAN, "1 line of text left out"),
    "title that is a name": ("Rent\n" + CLEAN, "1 line"),
    "title with commas": ("Rents, 2024, by town\n" + GERMAN, "1 line"),
    "padded title": ("Rents,,,,\n,,,,\nYear,2024,,,\n" + CLEAN, "2 lines"),
    "group names": ("Place,,Flat,,Money\n" + CLEAN, "1 line"),
    "comments": ("# From: a; b\n#\n" + CLEAN, "2 lines"),
    "sep line": ("sep=;\n" + joined(";"), "1 line"),
    "code fence": (f"```csv\n{CLEAN}```\n", "1 line"),
    "currency": (CLEAN.replace("2890", "$2890").replace("-870", "-$870"), "'$' dropped in 'rent'"),
    "percent": (CLEAN.replace("54.5", "54.5%").replace("102.25", "102.25 %"), "'%' dropped in 'area'"),
    "day first": (dated("05.01.2024", "21.02.2024", "02.03.2024"), "'05.01.2024' in 'listed' as 2024-01-05"),
    "month first": (dated("1/5/24 12:00 AM", "2/21/24 12:00 AM", "3/2/24 0:00"), "as 2024-01-05"),
    "compact dates": (dated("20240105T000000", "20240221T000000", "20240302T000000"), "as 2024-01-05"),
    "Stata's dates": (dated("05jan2024", "21feb2024", "02mar2024"), "as 2024-01-05"),
    "named months": (dated("5-Jan-24", '"February 21st, 2024"', "2 Mar 2024 12:00 AM"), "as 2024-01-05"),
    "year first": (dated("2024/1/5", "2024/2/21", "2024.03.02"), "as 2024-01-05"),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SAME)
def test_variants_give_the_clean_result(read, name):
    check(read(SAME[name]))


@pytest.mark.parametrize("target", [None, "RENT"])
@pytest.mark.parametrize("name", FOUND)
def test_one_reading_needs_no_flag_and_is_said_in_one_line(read, name, target):
    with pytest.warns(FitWarning, match=f"^read with .*{re.escape(FOUND[name][1])}") as notices:
        check(read(FOUND[name][0], target=target))
    assert len(notices) == 1


# Each has the file, and the flags that the message must name.
SETTLED = {
    "cp1252": (CLEAN.encode("cp1252"), "--encoding cp1252"),
    "utf-16": (CLEAN.encode("utf-16"), "--encoding utf-16"),
    "total": (CLEAN + "Total,,,156.75,3269.75\n", "--skip-footer 1"),
    "note": (CLEAN + "Source: a survey\n", "--skip-footer 1"),
    "day or year": (dated("05/01/24", "21/02/24 00:00", "02/03/24"), "--date-format %d/%m/%y"),
}


@pytest.mark.parametrize("name", SETTLED)
def test_the_flag_in_the_message_settles_it(read, name):
    content, flags = SETTLED[name]
    with pytest.raises(ValueError, match=flags.split()[0] if name in ("cp1252", "utf-16", "note") else flags):
        read(content)
    check(read(content, flags))


@pytest.mark.parametrize(
    ("cells", "results"),
    [
        (["1.234", "12.500", "980"], [1.234, 1234]),
        (["1,234", "980"], [1234, 1.234]),
        (["03/04/2024 10:30", "05/06/2024"], pd.to_datetime(["2024-04-03 10:30", "2024-03-04 10:30"])),
        (["01.02.03", "04.05.06"], pd.to_datetime(["2003-02-01", "2003-01-02", "2001-02-03"])),
        (["-", *"12345"], [np.nan]),
        (["--", *"12345"], [np.nan]),
        (["7 kg", *"12345"], [7]),
    ],
)
def test_each_flag_that_is_advised_works(read, cells, results):
    content = "a;b\n" + "".join(f"{cell};{-place}\n" for place, cell in enumerate(cells))
    with pytest.raises(ValueError, match=f"'a', row 1: '{cells[0]}'") as refusal:
        read(content)
    advised = re.findall(r"--(?!text)[a-z-]+[ =]\S+", str(refusal.value))
    assert pd.Index([read(content, flags)["a"].iloc[0] for flags in advised]).equals(pd.Index(results))


def test_a_long_marker_is_advised_in_full(read):
    marker = "not measured, as the instrument was out for repair"
    with pytest.raises(ValueError, match=f"--missing '{marker}'"):
        read(f"a;b\n{marker};0\n" + "".join(f"{n};0\n" for n in range(5)))


@pytest.mark.parametrize(
    ("cells", "kind", "advice"),
    [
        ("Bern Chur", "number", "must hold numbers"),
        ("yes no", "boolean", "1 and 0"),
        ("20240105 20240221", "date", "%d"),
    ],
)
def test_a_column_of_another_kind_is_not_taken_for_missing_cells(read, cells, kind, advice):
    with pytest.raises(ValueError, match=f"{advice}$"):
        read("\n".join(["a", *cells.split()]), kinds={"a": kind})


def test_a_number_sign_may_begin_the_first_name(read):
    assert list(read("# of rooms,rent\n1,2\n3,5\n")) == ["# of rooms", "rent"]
    assert list(read("# Rooms,rent\n1,2\n3,5\n", target="# rooms")) == ["# Rooms", "rent"]


def test_mixed_units_and_clock_times_are_text(read):
    content = "use,clock\n" + "".join(
        f"{10 + n / 10} {'kmpl' if n % 4 else 'km/kg'},{n % 24:02}.00.00\n" for n in range(30)
    )
    with pytest.warns(FitWarning, match="'use' is read as text.* pass --unit km/kg=FACTOR --unit kmpl=FACTOR,"):
        assert read(content).iloc[1].tolist() == ["10.1 kmpl", "01.00.00"]
    assert read(content, "--unit km/kg --unit kmpl")["use"].tolist() == [10 + n / 10 for n in range(30)]
    assert read(content, "--unit km/kg=0.5 --unit kmpl=1")["use"].tolist()[:2] == [5, 10.1]


def test_a_later_chunk_or_another_column_settles_a_doubt(read, small_chunks):
    table = read("a;b;day\n" + "1.234;7;03/04/2024\n" * 8 + "5;1,5;13/04/2024\n")
    assert table.iloc[0].tolist() == [1234, 7, pd.Timestamp("2024-04-03")]
    assert read("a\tb\n1.234\t1,5\n")["a"].tolist() == [1234]
    assert read("a,b\n1.234,1\n")["a"].tolist() == [1.234]
    with pytest.warns(FitWarning, match="commas between thousands"):
        assert read('a,b\n"1,234",1.5\n')["a"].tolist() == [1234]


def test_a_file_without_a_header(read):
    body = CLEAN.partition("\n")[2]
    with pytest.warns(FitWarning, match="no header"):
        assert read(body).equals(EXPECTED.set_axis([f"column{n}" for n in range(1, 6)], axis=1))
    for content in (body, "# a comment\n" + body.replace("\n", ",\n"), CLEAN.upper().partition("\n")[0] + "\n" + body):
        check(read(content, "--names town listed lift area rent"))
    check(read(body, "--names town,listed,lift,area,rent"))


def test_aligned_numbers_before_a_tab(read):
    table = read('18.0   8   3504.\t"big red van"\n15.5   4   3693.\t"small car"\n' * 3)
    assert table.iloc[1].tolist() == [15.5, 4, 3693, "small car"]


def test_years_are_names_if_one_is_asked_for(read):
    assert list(read("town,2020,2024\nBern,1.5,2\nChur,2,3\n", target="2024")) == ["town", "2020", "2024"]
    assert list(read("town,2023,2024\nBern,1.5,2\nChur,2,3\n")) == ["town", "2023", "2024"]
    assert [len(read("0,1\n5,2\n3,3\n", flags)) for flags in ("", "--names a b")] == [2, 3]
    assert list(read("area;sale price\n1;2\n3;5\n", target="price")) == ["area", "sale price"]
    assert len(read("1,f\n2,4\n3,4\n", "--names a b")) == 3
    assert len(read("1,n\n2,y\n3,n\n", target="y")) == 3


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("", "", "no header"),
        (",\n,\n", "", "no header"),
        ("a,b\nx,2,3\ny,5,6\n", "", "row 1, which begins 'x', has 3 cells for 2 columns"),
        ("a,b,c\n1,2,3\n4,5\n6,7,8\n", "", "row 2.*2 cells for 3.*--short-rows"),
        ("a,b,c\n1,2,3\n1,234,2,\n6,7,8\n9,9,9\n", "", "row 2.*4 cells"),
        ('a,b\n1,"x\n2,y\n', "", "quotation mark"),
        ("a,,c\n1,2,3\n", "", "column 2 has cells but no name"),
        ("1,2\n3,4\n", "--names a b c", "3 names, but the table has 2 columns"),
        ('a\n"1,5"\n2\n3\n4\n5\n', "--thousands ,", "'1,5' is not a number: pass --decimal ','"),
        ('a\n"1,5"\n2.5\n3.5\n4\n5\n', "", "'1,5' is not a number: correct it.*--text a"),
        ("a,b\n" + "1,-2\n2,-3\n" * 5 + "Provisional,\n", "", "row 11: 'Provisional'.*--skip-footer 1"),
        ("a\n1\n2\n3\n4\n(3)\n", "", "row 5"),
        ("a\n" + "1\n2\n3\n4\n5\n6\n7\nT\n" * 2 + "T\n8\n", "", "row 8: 'T' is not a number.*--missing T"),
        ("a\nkg\n1\n2\n3\n4\n", "", "row 1: 'kg'.*delete the row if it holds the columns' units"),
        ("a\n" + "25/12/2024\n26/12/2024\n" * 2 + "12/27/2024\n", "", "row 5: '12/27/2024' is not a date"),
        ("a\n" + "2024-01-05\n2024-01-06\n" * 2 + "2024-02-30\n", "", "row 5: '2024-02-30' is not a date"),
        ("a,b\n" + "x,2\ny,3\n" * 4 + "Summe,20\n", "", "row 9, the last, looks like a row of totals"),
        ("a\n1\n", "--encoding klingon", "--encoding 'klingon'"),
        ("a\n1\n", "--encoding hex", "--encoding 'hex'"),
        ("a\n1\n", "--decimal , --thousands ,", "both"),
        ("a\n1\n", "--date-format '%d/%m/%Y %H:%m'", "has a field twice"),
    ],
)
def test_refusals_name_the_cause(read, content, flags, message):
    with pytest.raises(ValueError, match=message):
        read(content, flags)


@pytest.mark.parametrize(
    "suffix", ["xlsx", "xls", "parquet", "dta", "sav", "arff", "sas7bdat", "jsonl", "csv.gz", "csv.xz", "tar.gz", "ods"]
)
def test_a_file_that_is_not_what_its_name_says(read, suffix):
    with pytest.raises(ValueError, match="save the table as" if suffix == "ods" else "this is not .* or it is damaged"):
        read("a\n1\n", name=f"a.{suffix}")


def test_flags_overrule_what_would_be_found(read):
    assert read("a,b\n1,2\n3\n", "--short-rows")["b"].isna().tolist() == [False, True]
    assert read("a,b\nx,1\nTotal,2\n", "--skip-footer 0")["b"].tolist() == [1, 2]
    assert read("a,b\n1.234,1\n", "--thousands .")["a"].tolist() == [1234]
    assert read("a\n-999.0\n1\n", "--missing=-999")["a"].isna().tolist() == [True, False]
    assert read("a\n1\n2\n4\n", kinds={"a": "text"})["a"].tolist() == ["1", "2", "4"]
    assert read("a\n20240105\n", "--date-format %Y%m%d")["a"].tolist() == [pd.Timestamp("2024-01-05")]
    assert list(read("a,b;c\nx,y;1\n", "--sep ';'")) == ["a,b", "c"]
    check(read("a,b,c,d,e\n1,2,3,4,5\n" + CLEAN, "--skip-rows 2"))
    check(read(joined("~"), "--sep '~'"))


@pytest.mark.filterwarnings("ignore::torch_clr.FitWarning")
@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        ("2|3|4|5+", "category"),
        ("01|2|13", "category"),
        ("01|1|1.0", "category"),
        ("9|10|other|" + "9|10|11|" * 4 + "12", "category"),
        ("80.4K|1.9M|" + "|".join(map(str, range(100, 125))), "number"),
        ("east|east\t|east\u00a0|\u00a0|west", "category"),
        ("1.5|NA|2", "number"),
        ("1,5|2,25|", "number"),
        ("$1,200.50|$3", "number"),
        ("north||south", "category"),
        ("NA|None|x", "category"),
        ("True|false|NA", "boolean"),
        ("true|false|maybe", "category"),
        ("2024/03/01|2024/03/02", "date"),
        ("13.04.2024|01.05.2024", "date"),
        ("04Apr2021|null", "date"),
    ],
)
def test_python_and_the_command_line_type_a_column_alike(read, cells, kind):
    cells = cells.split("|")
    from_file = read("a;b\n" + "".join(f"{cell};-1\n" for cell in cells))["a"]
    from_file = from_file.astype("category") if from_file.dtype == formats.TEXT else from_file
    found = [infer_column(each, np.ones(len(cells))) for each in (pd.Series(cells, name="a"), from_file)]
    assert [column.kind for column, _ in found] == [kind, kind]
    np.testing.assert_array_equal(found[0][1], found[1][1])


def test_a_long_cell_is_read_up_to_the_limit(read, monkeypatch):
    content = f"a;b\n1;{'x' * 140_000}\n2;y\n"
    monkeypatch.setattr(formats, "LONGEST_CELL", 139_999)
    with pytest.raises(ValueError, match="over 139,999 characters"):
        read(content)
    monkeypatch.undo()
    assert read(content)["b"].str.len().tolist() == [140_000, 1]


def test_doubtful_categories_get_a_notice(read):
    with pytest.warns(FitWarning, match="leading zero; --number zip"):
        assert read("zip\n01234\n80331\n")["zip"].tolist() == ["01234", "80331"]
    with pytest.warns(FitWarning, match="both 'North' and 'NORTH'"):
        read("side\nNorth\nSouth\nNORTH\n")
    with pytest.warns(FitWarning, match="'-' is no number; pass --missing=- if"):
        read("a\n1\n2\n-\n")


def test_floats_come_back_bit_for_bit(read):
    numbers = np.random.default_rng(0).standard_normal(500) * 10.0 ** np.arange(-250, 250)
    assert read("a\n" + "\n".join(map(repr, numbers.tolist())))["a"].tolist() == numbers.tolist()


@pytest.mark.filterwarnings("ignore:--skip-footer")
@pytest.mark.parametrize("footer", [0, 1, 2])
def test_every_chunk_has_the_same_types(chunks, tmp_path, small_chunks, footer):
    rows = [f"{n % 3},{'' if n < 7 else 'x'},{'ab'[n % 2] if n < 3 else 7}" for n in range(14)]
    (tmp_path / "t.csv").write_text("\n".join(["count,late,mixed", *rows]))
    found = chunks(tmp_path / "t.csv", f"--skip-footer {footer}")
    assert len(found) > 1
    assert all(chunk.dtypes.tolist() == [np.float64, formats.TEXT, formats.TEXT] for chunk in found)
    assert pd.concat(found)["count"].to_dict() == {n + 1: n % 3 for n in range(14 - footer)}


@pytest.mark.parametrize("place", range(3, 8))
@pytest.mark.parametrize(("row", "message"), [("x,1", "row {}: 'x'"), ("1", "row {}, "), ("1,234,3", "3 cells")])
def test_a_bad_row_is_found_in_any_chunk(read, small_chunks, place, row, message):
    rows = [f"{n},-2" for n in range(9)]
    rows[place] = row
    with pytest.raises(ValueError, match=message.format(place + 1)):
        read("\n".join(["a,b", *rows]))


def test_tsv_and_gzip_go_by_the_name(read):
    check(read(gzip.compress(joined("\t").encode()), name="table.TSV.gz"))


def test_excel(read, tmp_path):
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        pd.DataFrame({"note": ["hello"]}).to_excel(book, sheet_name="Notes", index=False)
        EXPECTED.to_excel(book, sheet_name="Data", startrow=2, startcol=1)
    check(read(None, "--sheet Data", "book.xlsx"))
    check(read(None, "--sheet Data --decimal ,", "book.xlsx"))
    with pytest.warns(FitWarning, match="--sheet"):
        check(read(None, name="book.xlsx", target="Rent"))
    with pytest.raises(ValueError, match=r"no sheet 'data'.*'Data'"):
        read(None, "--sheet data", "book.xlsx")


def test_a_workbooks_durations_and_formulas(read, tmp_path):
    book = openpyxl.Workbook()
    for row in [["=TODAY()"], ["a", "wait", "twice"], [1.234, timedelta(hours=30), "=2*A3"], [2, time(0, 45), "=2*A4"]]:
        book.active.append(row)
    book.save(tmp_path / "book.xlsx")
    with pytest.raises(ValueError, match="'twice', row 1 is a formula with no stored value"):
        read(None, name="book.xlsx")
    table = read(None, name="book.xlsx", kinds={"a": "number", "wait": "number"})
    assert table.to_dict("list") == {"a": [1.234, 2], "wait": [108_000, 2700]}


def test_old_excel(read, tmp_path):
    book = xlwt.Workbook()
    sheet = book.add_sheet("Data")
    for row, cells in enumerate([list(EXPECTED), *EXPECTED.astype(object).to_numpy()]):
        for place, cell in enumerate(cells):
            style = xlwt.easyxf(num_format_str="D-MMM-YY" if place == 1 else "General")
            sheet.write(row, place, None if pd.isna(cell) else cell, style)
    book.save(tmp_path / "book.xls")
    check(read(None, name="book.xls"))


def test_stata_spss_and_arff_give_labels_for_values(read, tmp_path):
    coded = EXPECTED.assign(town=[1.0, 2.0, 3.0], lift=["true", "false", ""])
    labels = {"town": dict(enumerate(EXPECTED["town"], 1))}
    coded.to_stata(tmp_path / "a.dta", write_index=False, value_labels=labels, version=118)
    pyreadstat.write_sav(coded, tmp_path / "a.sav", variable_value_labels=labels)
    for name in ("a.dta", "a.sav"):
        check(read(None, name=name))
    head = "% rents\n@relation r\n@attribute side {N,S}\n@attribute 'the rent' numeric\n@data\n"
    table = read(head + "N,1.5\n?,?\nS,3\n", name="a.arff")
    assert table.astype(object).fillna("-").to_dict("list") == {"side": ["N", "-", "S"], "the rent": [1.5, "-", 3]}


def test_parquet_views_binary_columns_and_folders(read, tmp_path):
    columns = {"town": pa.array(["Bern", None], pa.string_view()), "blob": [b"\xff\x00", None], "tags": [[1], []]}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert read(None, name="a.parquet").iloc[0].tolist()[:2] == ["Bern", "\\xff\x00"]
    EXPECTED.assign(part=["a/b", "a/b", None]).to_parquet(tmp_path / "folder", partition_cols=["part"], index=False)
    (tmp_path / "folder" / "_SUCCESS").touch()
    table = read(None, name="folder").sort_values("listed").set_axis([1, 2, 3])
    assert table.pop("part").fillna("").tolist() == ["a/b", "a/b", ""]
    check(table)
    assert len(read(None, "--skip-footer 2", "folder")) == 1
    EXPECTED.iloc[:, ::-1].to_parquet(next((tmp_path / "folder").glob("part=a*")) / "other.parquet", index=False)
    with pytest.raises(ValueError, match="differ in their columns"):
        read(None, name="folder")


def test_parquet_keeps_its_types(chunks, read, tmp_path, small_chunks):
    EXPECTED.set_axis([7, 3, 5]).to_parquet(tmp_path / "a.parquet")
    check(read(None, name="a.parquet"))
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
    assert first.iloc[0].tolist() == [1, 1.5, pd.Timestamp("2024-01-05"), pd.Timestamp("2024-01-05 12:00Z"), "1"]


def test_standard_input(chunks, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode())))
    check(pd.concat(chunks("-")))


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_read_once(chunks, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[CLEAN.encode()], daemon=True).start()
    check(pd.concat(chunks(tmp_path / "pipe")))


def test_parquet_durations_are_kept_and_nanoseconds_are_dropped(read, tmp_path):
    moments = pd.to_datetime(["2024-01-05 12:00:00.000001999", None])
    pd.DataFrame({"wait": pd.to_timedelta(["90s", None]), "moment": moments}).to_parquet(tmp_path / "a.parquet")
    table = read(None, name="a.parquet")
    assert table.iloc[0].tolist() == [pd.Timedelta(seconds=90), pd.Timestamp("2024-01-05 12:00:00.000001")]
    assert table.iloc[1].isna().all()


@pytest.mark.filterwarnings("error::torch_clr.FitWarning")
def test_rows_between_stray_quotation_marks_get_a_notice(read):
    with pytest.warns(FitWarning, match="'town', row 2: .* stray quotation mark"):
        read('a,town,b\n1,Bern,2\n3,",4\n5,Chur,6\n7,",8\n')
    assert len(read('a,address,b\n1,"2 High St,\nLeeds",3\n')) == 1


@pytest.mark.parametrize("sep", [",", ";", "\t", "|"])
def test_notes_longer_than_the_table_decide_neither_the_separator_nor_the_header(read, sep):
    content = joined(sep) + "".join(f"Note {n}: the rent is that of {n} May\n" for n in range(40))
    with pytest.raises(ValueError, match="--skip-footer 40"):
        read(content, target="rent")
    check(read(content, "--skip-footer 40", target="rent"))


def test_blanks_separate_only_where_no_other_separator_does(read):
    assert read("a\tb\n1 2\n3 5\n", target="b").to_dict("list") == {"a": [1, 3], "b": [2, 5]}
    assert read("street, sold\n12 High St, yes\n7 Low Rd, no\n", target="sold").iloc[0].tolist() == [
        "12 High St",
        "yes",
    ]
    assert read("town\nNew York\nSan Remo\n", target="town")["town"].tolist() == ["New York", "San Remo"]


@pytest.mark.parametrize("pattern", ["%d-%b-%y", "%d/%m/%y"])
def test_a_year_of_two_digits_needs_its_century_if_that_is_in_doubt(read, pattern):
    born = pd.Series(pd.to_datetime(["1945-11-22", "1988-04-27", None, "1931-02-28", "2004-02-29"]), name="born")
    content = "born,n\n" + "".join(f"{cell},-1\n" for cell in born.dt.strftime(pattern).fillna(""))
    with pytest.raises(ValueError, match=r"'born', row 1: .* --first-year 1930"):
        read(content, f"--date-format {pattern}")
    assert read(content, f"--date-format {pattern} --first-year 1930")["born"].tolist() == born.tolist()
    # A frame has no flag to settle the doubt, so the column is no column of dates.
    assert infer_column(born.dt.strftime("%d-%b-%y").dropna(), np.ones(4))[0].kind == "category"


def test_a_full_year_keeps_its_century(read):
    content = "due,n\n2045-12-31T23:00-05:00,-1\n1901-01-01T00:00+00:00,-1\n"
    assert read(content)["due"].dt.year.tolist() == read(content, "--first-year 1950")["due"].dt.year.tolist()
    assert read(content)["due"].dt.year.tolist() == [2046, 1901]


@pytest.mark.parametrize(("first", "suffix"), [(0, "xx"), (100, "XX"), (100, "**"), (0, "A")])
def test_codes_with_a_mask_or_a_letter_are_categories(read, first, suffix):
    codes = [f"{first + 7 * n:03}{suffix}" for n in range(30)]
    with pytest.warns(FitWarning, match="is masked or has a leading zero"):
        assert read("\n".join(["zip", *codes]))["zip"].tolist() == codes


@pytest.mark.parametrize("form", ["zip", "tar", "gztar"])
def test_an_archive_of_one_file_is_read(read, tmp_path, form):
    (tmp_path / "in").mkdir()
    for name in ("a.csv", "._a.csv"):
        (tmp_path / "in" / name).write_text(CLEAN, encoding="utf-8")
    check(read(None, name=shutil.make_archive(tmp_path / "a", form, tmp_path / "in")))
    (tmp_path / "in" / "b.csv").touch()
    with pytest.raises(ValueError, match="must hold one file, but holds 2"):
        read(None, name=shutil.make_archive(tmp_path / "a", form, tmp_path / "in"))
