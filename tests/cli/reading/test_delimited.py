import csv
import io
import random

import pyarrow as pa
import pytest

from torch_clr.cli.reading import formats
from torch_clr.cli.reading.delimited import arrow_table, parts
from torch_clr.cli.reading.formats import ReadOptions, TableFile

ODD_CELLS = [
    "",
    " 7",
    "é ",
    '"a,b"',
    '"a""b"',
    '"a\nb"',
    '"a\r\n.,.\n"',
    ' "a,b"',
    '5"',
    '"a"b',
    '""',
    "a,b",
    "\0",
    ".",
]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(formats, "_FIRST_BLOCK", 20)
    monkeypatch.setattr(formats, "_LARGEST_BLOCK", 40)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_blocks_have_the_cells_that_pythons_reader_gives(tmp_path, end):
    draw = random.Random(0)
    cells = (draw.choice(ODD_CELLS) if draw.random() < 0.15 else str(draw.randrange(99)) for _ in range(3000))
    text = "".join(f"{first},{second}{end}" for first, second in zip(cells, cells, strict=True))
    (tmp_path / "a.csv").write_bytes(text.encode())
    found = list(parts(TableFile(tmp_path / "a.csv", ReadOptions()), ",", 0, lambda block: arrow_table(block, ",", 2)))
    tables = [part for part in found if isinstance(part, pa.Table)]
    rows = [part if isinstance(part, list) else [list(row.values()) for row in part.to_pylist()] for part in found]
    assert [row for part in rows for row in part] == list(csv.reader(io.StringIO(text, ""), skipinitialspace=True))
    assert 500 < sum(map(len, tables)) < 1500


@pytest.mark.filterwarnings("ignore:read with")
@pytest.mark.parametrize("line", [",", " , ", "----,----", "# checked,twice", "# checked"])
def test_a_line_that_is_no_row_is_left_out_of_any_block(read, line):
    rows = [f"{n},{-n}\n" for n in range(60)]
    assert read("".join(["a,b\n", *rows[:45], f"{line}\n", *rows[45:]]))["a"].tolist() == list(range(60))


@pytest.mark.parametrize(
    ("line", "message"),
    [("1,234,5", "column 3 has cells but no name, as in row 46"), ('1,"2,', "never closed"), ("inf,1,", "row 46")],
)
def test_a_bad_row_is_refused_in_any_block(read, small_chunks, line, message):
    rows = [f"{n}.5,{-n},\n" for n in range(60)]
    with pytest.raises(ValueError, match=message):
        read("".join(["a,b,\n", *rows[:45], f"{line}\n", *rows[45:]]))


@pytest.mark.filterwarnings("ignore:read with")
def test_a_late_point_is_not_read_as_bare_where_commas_are_decimal(read, small_chunks):
    table = read("a;b\n" + "".join(f"{n};-{n},5\n" for n in range(9)) + "1.234;-1.000\n", "--sep ';'")
    assert table.iloc[-1].tolist() == [1234, -1000]


@pytest.mark.filterwarnings("ignore:read with")
def test_aligned_columns_in_blocks(read):
    content = "a b\r\n" + "".join(f"{n:>4}\t{-n:<5}\r\n" for n in range(60))
    assert read(content, "--sep space").to_numpy().tolist() == [[n, -n] for n in range(60)]
    with pytest.raises(ValueError, match="row 61, which begins '7', has 1 cell"):
        read(content + "     7 \r\n", "--sep space")
