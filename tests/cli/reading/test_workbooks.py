import zipfile

import openpyxl
import pytest
import xlwt

from torch_clr import FitWarning

pytestmark = pytest.mark.filterwarnings("ignore:read with:torch_clr.FitWarning")

ROWS = [
    ["Stock"],
    ["depot", "size", None],
    [None, "low", "high"],
    ["Linz", 1, 5],
    [None, 2, 7],
    ["Graz", 4, 8],
    [],
    ["Wels", 3, 9],
]
# The first and last row, and the first and last column, from 0.
MERGED = [(0, 0, 0, 2), (1, 2, 0, 0), (1, 1, 1, 2), (3, 4, 0, 0), (5, 6, 0, 0)]
EXPECTED = {"depot": ["Linz", "Linz", "Graz", "Wels"], "low": [1, 2, 4, 3], "high": [5, 7, 8, 9]}


def write_new(path, rows, merged=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for top, bottom, left, right in merged:
        book.active.merge_cells(None, top + 1, left + 1, bottom + 1, right + 1)
    book.save(path)


def write_old(path, rows, merged=()):
    book = xlwt.Workbook()
    sheet = book.add_sheet("Data", cell_overwrite_ok=True)
    for span in merged:
        sheet.merge(*span)
    for number, row in enumerate(rows):
        for place, cell in enumerate(row):
            sheet.write(number, place, cell)
    book.save(path)


@pytest.mark.parametrize(("name", "write"), [("a.xlsx", write_new), ("a.xls", write_old)])
@pytest.mark.parametrize("margin", [0, 2])
def test_a_merged_cell_holds_in_each_of_its_rows(read, tmp_path, name, write, margin):
    rows = [[]] * margin + [[None] * margin + row for row in ROWS]
    write(tmp_path / name, rows, [[edge + margin for edge in span] for span in MERGED])
    assert read(None, name=name, target="depot").to_dict("list") == EXPECTED


def test_an_old_workbook_may_hold_a_zip_archive(read, tmp_path):
    write_old(tmp_path / "a.xls", [["a", "b"], [1, 2], [4, 3]])
    with zipfile.ZipFile(tmp_path / "a.xls", "a") as archive:
        archive.writestr("theme.xml", "<theme/>")
    assert read(None, name="a.xls").to_dict("list") == {"a": [1, 4], "b": [2, 3]}


def test_cells_beside_the_table_are_left_out_or_can_be_named(read, tmp_path):
    write_new(tmp_path / "a.xlsx", [[None, "a", "b"], ["x", 1, 2], ["y", 4, 3, "checked"], ["z", 6, 7]])
    assert read(None, name="a.xlsx", target="b").to_dict("list") == {"a": [1, 4, 6], "b": [2, 3, 7]}
    assert read(None, "--names site a b note", "a.xlsx", target="b").loc[2].tolist() == ["y", 4, 3, "checked"]


def test_the_sheet_with_the_data_is_chosen_over_a_hidden_one_and_a_dictionary(read, tmp_path):
    book = openpyxl.Workbook()
    sheets = {
        "About": [["b", "the weight"], ["a", "the width"]],
        "Codes": [["name", "place"], ["a", 1], ["b", 2]],
        "Draft": [["a", "b"], [7, 7], [8, 9]],
        "Data": [["Weights"], ["a", "b"], [1, 2], [4, 3]],
        "Later": [["a", "b"], [5, 5], [6, 6], [9, 8]],
    }
    for name, rows in sheets.items():
        for row in rows:
            (book[name] if name in book else book.create_sheet(name)).append(row)
    book["Draft"].sheet_state = "hidden"
    book.save(tmp_path / "a.xlsx")
    with pytest.warns(FitWarning, match="read 'Data', of the sheets"):
        assert read(None, name="a.xlsx", target="b").to_dict("list") == {"a": [1, 4], "b": [2, 3]}
    assert read(None, "--sheet Draft", "a.xlsx", target="b")["b"].tolist() == [7, 9]


def test_a_point_in_text_may_stand_between_thousands_and_one_in_a_number_never(read, tmp_path):
    write_new(tmp_path / "a.xlsx", [["rent", "ratio"], ["1.325", 1.325], [993, 2]])
    with pytest.raises(ValueError, match=r"'rent', row 1: '1.325' is ambiguous: pass --decimal"):
        read(None, name="a.xlsx")
    assert read(None, "--decimal ,", "a.xlsx").to_dict("list") == {"rent": [1325, 993], "ratio": [1.325, 2]}
    assert read(None, "--decimal .", "a.xlsx")["rent"].tolist() == [1.325, 993]


def test_a_cell_too_far_from_the_others_is_refused_before_the_sheet_is_laid_out(read, tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = "a"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match="Cell limit"):
        read(None, name="a.xlsx")


def test_a_formula_without_a_value_counts_only_in_its_own_sheet(read, tmp_path):
    book = openpyxl.Workbook()
    for name, last in {"Gaps": None, "R&D": "=A3"}.items():
        sheet = book.create_sheet(name)
        for row in [["a", "b"], [1, 2], [4, last]]:
            sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    assert read(None, "--sheet Gaps", "a.xlsx")["b"].isna().tolist() == [False, True]
    for kind in ("number", "text"):
        with pytest.raises(ValueError, match="'b', row 2 is a formula with no stored value"):
            read(None, "--sheet R&D", "a.xlsx", kinds={"b": kind})
