import gzip
import json
from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest

from torch_clr import ConditionalRegressor, FitWarning

pytestmark = pytest.mark.filterwarnings("ignore:read with:torch_clr.FitWarning")


@pytest.fixture(params=["a.dta", "a.sav"])
def labelled(request, read, tmp_path):
    def labelled(values, labels, flags="", **options):
        frame, path = pd.DataFrame({"q": values}), tmp_path / request.param
        if path.suffix == ".dta":
            frame.to_stata(path, write_index=False, value_labels={"q": labels})
        else:
            pyreadstat.write_sav(frame, path, variable_value_labels={"q": labels})
        return read(None, flags, path.name, **options)["q"].fillna(np.nan).tolist()

    return labelled


@pytest.mark.parametrize("labels", [{0: "None"}, {0: "Never", 4: "Daily"}])
def test_a_partly_labelled_column_is_numbers(labelled, labels):
    with pytest.warns(FitWarning, match=f"'q' is read as numbers, with 0 for '{labels[0]}'"):
        assert labelled([0, 1, 2, 3, 4, 0], labels) == [0, 1, 2, 3, 4, 0]


def test_a_label_may_mark_a_missing_cell(labelled):
    values, labels = [30, 99, 41, -1], {99: "Refused", -1: "N/A"}
    with pytest.warns(FitWarning, match="99 for 'Refused'.* --missing Refused"):
        labelled(values, labels)
    np.testing.assert_array_equal(labelled(values, labels, "--missing Refused"), [30, np.nan, 41, np.nan])


@pytest.mark.filterwarnings("ignore:column 'q' is read as numbers")
def test_values_may_share_a_label(labelled):
    labels = {1: "Rail", 2: "Other", 3: "Other"}
    assert labelled([1, 2, 3], labels) == ["Rail", "Other", "Other"]
    assert labelled([1, 2, 3], labels, kinds={"q": "number"}) == [1, 2, 3]


def test_a_duration_keeps_its_days(read, tmp_path):
    waits = [60.0, 86_400, 300_000]
    pyreadstat.write_sav(pd.DataFrame({"wait": waits}), tmp_path / "a.sav", variable_format={"wait": "TIME8"})
    assert read(None, name="a.sav")["wait"].tolist() == waits


def test_sparks_times_reach_the_year_9999(read, tmp_path):
    ends = [datetime(9999, 12, 31), datetime(2300, 1, 1, 12)]
    pq.write_table(pa.table({"end": ends}), tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    assert read(None, name="a.parquet")["end"].tolist() == ends


def test_a_float32_is_a_category_as_it_prints(read, tmp_path):
    pd.DataFrame({"dose": np.float32([0.2, 1, np.nan])}).to_parquet(tmp_path / "a.parquet")
    assert read(None, name="a.parquet", kinds={"dose": "text"})["dose"].fillna("").tolist() == ["0.2", "1.0", ""]


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_model_of_times_with_a_zone_reads_the_frame_in_any_zone(cli, tmp_path, suffix):
    frame = pd.DataFrame(
        {"at": pd.date_range("2025-03-29", periods=48, freq="h", tz="Europe/Oslo"), "x": [1, 2, 4] * 16}
    )
    table, model = tmp_path / f"a.{suffix}", tmp_path / "m.json"
    getattr(frame.assign(y=np.sin(np.arange(48))), f"to_{suffix}")(table, index=False)
    run = cli("fit", table, "--target", "y", "--where", "at > '2025-03-30 04:00+00:00'", "--quick", "--out", model)
    assert run.status == 0, run.err
    expected = (frame["at"] > pd.Timestamp("2025-03-30 04:00Z")).tolist()
    elsewhere = frame.assign(at=frame["at"].dt.tz_convert("Asia/Tokyo"))
    assert ConditionalRegressor.load(model).covers(elsewhere).tolist() == expected
    assert cli("predict", model, table).frame()["covered"].tolist() == expected


ARFF = """@relation r
@attribute 'the town' {Köln,'St. John\\'s, north'}
@ATTRIBUTE\tzone{1,2}
@attribute size integer [0,9]
@attribute seen date
@attribute due DATE "yyyyMMdd'T'HH"
@attribute note string
@data
Köln,1,1.5,2025-01-02T03:04:05,20250607T08,'50% off'
% a comment
'St. John\\'s, north',2,?,2025-01-03T00:00:00,20250608T09,?
"""


def test_arff_has_quoted_labels_dates_and_nominal_digits(read):
    assert read(ARFF, name="a.arff").astype(object).fillna("").to_dict("list") == {
        "the town": ["Köln", "St. John's, north"],
        "zone": ["1", "2"],
        "size": [1.5, ""],
        "seen": [datetime(2025, 1, 2, 3, 4, 5), datetime(2025, 1, 3)],
        "due": [datetime(2025, 6, 7, 8), datetime(2025, 6, 8, 9)],
        "note": ["50% off", ""],
    }


@pytest.mark.parametrize(
    ("row", "message"), [("Köln,1,1,5,?,?,'5%, net'", "row 3 has 7 cells for 6 columns"), ("9%,1,1,?,?,?", "line 12")]
)
def test_a_bad_row_of_arff_is_refused(read, row, message):
    with pytest.raises(ValueError, match=message):
        read(ARFF + row, name="a.arff")


@pytest.mark.parametrize("rows", ["New Town,2,\nLinz, 4,", "New Town\t2\nLinz\t4", "{1 2}\n{0 Linz,1 4}"])
def test_arff_may_be_loosely_written_or_sparse(read, rows):
    head = "@relation my towns\n@attribute town {New Town, Linz}\n@attribute y real\n@data\n"
    assert read(head + rows, name="a.arff").to_dict("list") == {"town": ["New Town", "Linz"], "y": [2, 4]}


@pytest.mark.parametrize("name", ["a.jsonl", "a.ndjson.gz"])
def test_json_lines(read, name):
    records = [{"date": 20250101, "zip": "0420", "x": 0.1 + 0.2}, {"date": 7, "zip": "8010", "late": True}]
    content = "\n".join(map(json.dumps, records)).encode()
    with pytest.warns(FitWarning, match="leading zero"):
        table = read(gzip.compress(content) if name.endswith("gz") else content, name=name)
    assert table.astype(object).fillna("").to_numpy().tolist() == [
        [20250101, "0420", 0.1 + 0.2, ""],
        [7, "8010", "", True],
    ]


def test_svmlight_has_zeros_where_a_row_lacks_a_feature(read):
    content = "# flows\n3.5 1:2 3:0.5\n-1 2:4 # dry\n2\n"
    assert read(content).to_numpy().tolist() == [[3.5, 2, 0, 0.5], [-1, 0, 4, 0], [2, 0, 0, 0]]
    assert read(content, "--names y a b c d").loc[1].to_dict() == {"y": 3.5, "a": 2, "b": 0, "c": 0.5, "d": 0}
    assert read("1 0:7 1:2\n2 1:3\n").loc[1].to_dict() == {"column1": 1, "column2": 2, "column0": 7}
    with pytest.raises(ValueError, match="too many to hold"):
        read("1 999999999:1\n")


def test_times_of_day_are_not_svmlight(read):
    assert read("3.5 12:30\n4.5 1:45\n", "--names y at")["at"].tolist() == ["12:30", "1:45"]


def test_arff_has_escapes_in_names_and_comments_at_the_ends_of_lines(read):
    head = (
        "@relation r\n@attribute 'owner\\'s age' real % years\n@attribute cut {'5 % off',10%} % it's a label\n@data\n"
    )
    table = read(head + "30,'5 % off' % isn't sure\n41,10%\n", name="a.arff")
    assert table.to_dict("list") == {"owner's age": [30, 41], "cut": ["5 % off", "10%"]}


@pytest.mark.parametrize(
    ("pattern", "cell", "moment"),
    [
        ("EEE, d MMM yyyy", "Tue, 4 Mar 2025", "2025-03-04"),
        ("yyyy-MM-dd HH:mm:ss.S", "2025-03-04 05:06:07.0", "2025-03-04 05:06:07"),
        ("EEE MMM dd HH:mm:ss z yyyy", "Tue Mar 04 05:06:07 CET 2025", "2025-03-04 04:06:07Z"),
    ],
)
def test_arff_has_the_date_fields_of_java(read, pattern, cell, moment):
    content = f'@relation r\n@attribute seen date "{pattern}"\n@data\n"{cell}"\n'
    assert read(content, name="a.arff")["seen"].tolist() == [pd.Timestamp(moment)]


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("@data\n1,{2}\n", "instance weights"),
        ("@data\n{0 1}, {0.5}\n", "instance weights"),
        ("@attribute bag relational\n@attribute b real\n@end bag\n@data\n", "relational"),
        ("@attribute at date 'HH z yyyy'\n@data\n1,'05 PDT 2025'\n", "dates of 'at'.*zone"),
    ],
)
def test_what_is_not_read_of_arff_is_refused_for_what_it_is(read, rest, message):
    with pytest.raises(ValueError, match=message):
        read("@relation r\n@attribute a real\n" + rest, name="a.arff")
