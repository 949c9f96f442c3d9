import zipfile

import openpyxl
import pytest
import xlwt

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
