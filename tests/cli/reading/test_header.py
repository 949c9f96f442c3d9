"""What stands above, under and beside a header, and below the last row."""

import re

import numpy as np
import pytest

from torch_clr import FitWarning

pytestmark = pytest.mark.filterwarnings("ignore:read with:torch_clr.FitWarning")

COLUMNS = {"depth": [1.5, 4, 2.5, 8, 3, 7.5, 6, 9], "flow": [-3, 12, 7, 20, 9, 31, 15, 22]}
BODY = "".join(f"{depth},{flow}\n" for depth, flow in zip(*COLUMNS.values(), strict=True))
CLEAN = "depth,flow\n" + BODY


def advised(read, content, flag, **options):
    """The table under the flag and the value that its refusal names."""
    with pytest.raises(ValueError, match=flag) as refusal:
        read(content, **options)
    return read(content, re.search(rf"{flag} \S+", str(refusal.value))[0], **options)


@pytest.mark.parametrize("under", ["m,l/s\n", "[m],[m]\n", 'How deep?,How fast?\n"{""Id"":1}","{""Id"":2}"\n'])
def test_units_and_questions_under_the_header_are_left_out(read, under):
    with pytest.warns(FitWarning, match="of units or notes left out under the header"):
        assert read("depth,flow\n" + under + BODY).to_dict("list") == COLUMNS


@pytest.mark.parametrize("body", ["-,-\n" + BODY, "dry,4\n" + BODY, f"dry,dry\n{BODY}dry,dry\n{BODY}"])
def test_a_first_row_with_gaps_is_not_taken_for_units(read, body):
    with pytest.raises(ValueError, match=r"row 1: .* --missing"):
        read("depth,flow\n" + body)
    assert len(read("depth,flow\n" + body, "--missing=- --missing dry")) == body.count("\n")


@pytest.mark.parametrize("content", ["#" + CLEAN, f"# gauges\n# depth flow\n# m l/s\n{BODY.replace(',', ' ')}"])
def test_a_header_may_be_a_comment(read, content):
    assert read(content, target="flow").to_dict("list") == COLUMNS


@pytest.mark.parametrize("flags", ["--regress-on '#depth'", "--where '`#depth`>2'"])
def test_a_name_keeps_its_number_sign_if_a_flag_has_it(read, flags):
    assert list(read("#" + CLEAN, flags)) == ["#depth", "flow"]


@pytest.mark.parametrize("content", ["# North bank, weekly\n" + BODY, "# Read weekly\n" + BODY.replace(",", " ")])
def test_a_comment_is_no_header_if_columns_are_asked_for_by_number(read, content):
    assert read(content, target="column2").to_numpy().T.tolist() == list(COLUMNS.values())


def test_columns_of_one_name_are_told_apart_unless_that_is_the_target(read):
    content = "a,b,a ,a.1\n1,2,3,4\n5,6,7,9\n"
    with pytest.warns(FitWarning, match=r"'a\.2' for another column named 'a'"):
        assert read(content, target="b").iloc[0].to_dict() == {"a": 1, "b": 2, "a.2": 3, "a.1": 4}
    with pytest.raises(ValueError, match=r"2 columns are named 'a'.*--names"):
        read(content, target="a")
    assert list(read(content, "--names a b c d", target="a")) == list("abcd")


@pytest.mark.parametrize("header", ["x,,flow", "x,depth,"])
def test_the_advised_number_of_names_is_accepted(read, header):
    content = f"{header}\n" + "".join(f"x,{line}\n" for line in BODY.split())
    with pytest.raises(ValueError, match="name all 3 columns with --names"):
        read(content)
    assert read(content, "--names x depth flow")[["depth", "flow"]].to_dict("list") == COLUMNS


@pytest.mark.parametrize("above", ["depth,flow", "\nSums\ndepth,flow", "Sums,\ndepth,flow", "\nyear,mean,most"])
def test_a_second_table_is_named_and_can_be_left_out(read, above):
    content = f"{CLEAN}{above}\n40,90\n"
    with pytest.raises(ValueError, match=r"row 9.* --skip-footer \d if .* a second table begin there"):
        read(content, "--short-rows")
    assert advised(read, content, "--skip-footer").to_dict("list") == COLUMNS


def test_the_length_of_a_footer_is_advised_and_too_long_a_one_gets_a_notice(read):
    content = CLEAN + "\nProvisional\n\nRevised in May\n"
    assert advised(read, content, "--skip-footer").to_dict("list") == COLUMNS
    with pytest.warns(FitWarning, match="dropped 2 rows that may be data"):
        assert len(read(content, "--skip-footer 4")) == 6


def test_suffixes_multiply(read):
    counts = {"4.1K": 4100, "$1.9M": 1_900_000, **{f"{n}K": 1000 * n for n in range(20)}, "148": 148}
    with pytest.warns(FitWarning, match="'K' as 1,000 in 'views', 'M' as 1,000,000"):
        assert read("\n".join(["views", *counts]))["views"].tolist() == list(counts.values())
    # A lone suffix may be a unit, so it needs a flag.
    assert advised(read, "views\n4.1K\n7\n9\n8\n5\n", "--unit")["views"].tolist() == [4100, 7, 9, 8, 5]


@pytest.mark.parametrize(("encoding", "name"), [("gb18030", "深度"), ("cp1251", "глубина"), ("cp932", "深さ")])
def test_the_advice_has_an_encoding_for_several_scripts(read, encoding, name):
    content = CLEAN.replace("depth", name).encode(encoding)
    with pytest.raises(ValueError, match=f"--encoding.* {encoding}"):
        read(content)
    assert list(read(content, f"--encoding {encoding}")) == [name, "flow"]


@pytest.mark.filterwarnings("ignore")
def test_nameless_columns_are_not_read_when_the_columns_are_chosen(cli, tmp_path):
    (tmp_path / "a.csv").write_text(CLEAN.replace("\n", ",,\n"))
    chosen = ["--regress-on", "depth", "--condition-on", "depth", "--where", "depth > 2"]
    assert cli("fit", tmp_path / "a.csv", "--target", "flow", *chosen, "--quick").status == 0


@pytest.mark.parametrize("negative", ["({})", "{}-", "(${})"])
def test_the_advice_for_an_accountants_negative_numbers_keeps_their_sign(read, negative):
    numbers = np.arange(-15, 15) + 0.5
    positive = "${}" if "$" in negative else "{}"
    content = "\n".join(["change", *((negative if each < 0 else positive).format(abs(each)) for each in numbers)])
    with pytest.warns(FitWarning, match="a negative number") as notices:
        read(content)
    flags = re.search("pass (.*) if", str(notices[0].message))[1]
    assert read(content, flags)["change"].tolist() == numbers.tolist()


@pytest.mark.parametrize("header", ["depth,flow\n", ""])
def test_a_column_that_only_the_last_rows_have_can_be_named(read, header):
    content = f"{header}{BODY}5,11,Provisional\n"
    with pytest.raises(ValueError, match="name all 3 with --names, and pass --short-rows"):
        read(content)
    table = read(content, "--names depth flow note --short-rows")
    assert (table["flow"].tolist(), table["note"].dropna().tolist()) == ([*COLUMNS["flow"], 11], ["Provisional"])


def test_notes_that_are_spread_over_the_columns_get_the_length_of_their_footer(read):
    assert advised(read, CLEAN + "Read weekly,\n,by hand\nin,May\n", "--skip-footer").to_dict("list") == COLUMNS


@pytest.mark.parametrize("row", ["dry,4", "1,234,5"])
def test_a_bad_row_among_the_data_is_not_offered_as_a_footer(read, row):
    with pytest.raises(ValueError, match="row 9") as refusal:
        read(f"{CLEAN}{row}\n{BODY}")
    assert "--skip-footer" not in str(refusal.value)
