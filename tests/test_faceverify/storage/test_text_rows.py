"""Reading and writing delimited text lists and tables."""

import csv
import io
import random

import pytest

from caffe.formats.lists import MAX_LINE_LENGTH
from faceverify.errors import InputError
from faceverify.storage.text_rows import format_row, format_table, parse_integer, read_rows


def read_cells(tmp_path, text):
    path = tmp_path / "list"
    path.write_bytes(text.encode())
    return [row.cells for row in read_rows(path)]


def test_read_rows_reports_line_numbers(tmp_path):
    path = tmp_path / "list"
    path.write_bytes('\ufeffsep=,\na,1\r\n\r\n# b\r,,\n"c\nd",2\n\ufeffé,3'.encode())
    expected = [(2, ["a", "1"]), (6, ["c\nd", "2"]), (8, ["é", "3"])]
    assert [(row.line_number, row.cells) for row in read_rows(path)] == expected


@pytest.mark.parametrize("delimiter", "\t;,")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_read_rows_parses_csv_writer_output(tmp_path, delimiter, quoting):
    table = [["", "image", "note"], ["0", "a 1.jpg", ""], ["1", "", 'x; y, "z"\r\n\r\n# w'], ["2", "b.jpg", "p;q\tr"]]
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, quoting=quoting).writerows(table)
    assert read_cells(tmp_path, buffer.getvalue()) == table


def test_read_rows_ignores_titles_when_detecting_delimiter(tmp_path):
    assert read_cells(tmp_path, "Experiment 1\nRun 2\na 1.jpg, b 1.jpg\n")[-1] == ["a 1.jpg", "b 1.jpg"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_read_rows_decodes_utf16_with_bom(tmp_path, encoding):
    (tmp_path / "list").write_bytes("\ufeffZoë/1.jpg\t0\r\n李/1.jpg\t1\r\n".encode(encoding))
    assert [row.cells for row in read_rows(tmp_path / "list")] == [["Zoë/1.jpg", "0"], ["李/1.jpg", "1"]]


def test_read_rows_distinguishes_alignment_tabs_from_empty_cells(tmp_path):
    assert read_cells(tmp_path, "a\t\tb\t1\nlong name\tc\t\t\t0\n") == [["a", "b", "1"], ["long name", "c", "0"]]
    assert read_cells(tmp_path, "a\tb\t1\t\nc\td\t\t0\n") == [["a", "b", "1", ""], ["c", "d", "", "0"]]


def test_read_rows_accepts_mixed_spaces_and_tabs(tmp_path):
    text = 'a  b 1\n  "c d" e\t0 \nf\tg\t1\nh,i j 0\n'
    assert read_cells(tmp_path, text) == [["a", "b", "1"], ["c d", "e", "0"], ["f", "g", "1"], ["h,i", "j", "0"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a 1".encode("utf-16-le"), "list:1: not UTF-8"),
        (b"a 1\ncaf\xe9.jpg 2", "list:2: not UTF-8"),
        (b"a\n" + b"b" * (MAX_LINE_LENGTH + 1), "list:2: the line is longer"),
        (b'a,1\nb,"2\nc,3\nd,4\n', "list:2: a double quote is not closed"),
        (b'"a,1\nb,2\n"c",3\n', "list:1: a double quote is not closed"),
    ],
    ids=["UTF-16 without a BOM", "Latin-1", "long line", "open quote", "stray quote"],
)
def test_read_rows_errors_include_line_number(tmp_path, content, message):
    (tmp_path / "list").write_bytes(content)
    with pytest.raises(InputError, match=message):
        list(read_rows(tmp_path / "list"))


def test_parse_integer_accepts_spreadsheet_notation():
    assert {parse_integer(cell) for cell in ["12", "+012", "12.0", "12,00", "1.200000000000000000e+01"]} == {12}
    assert {parse_integer(cell) for cell in ["", "1.5", "1,000", "1.25e1", "1.23457E+11", "nan", "9" * 5000]} == {None}


def test_format_row_escapes_formulas_but_not_numbers():
    assert format_row(["=1+1", "+a", "-2", "@b", "O'Neil", -2, -0.5, None, "a\tb"]) == (
        "'=1+1\t'+a\t'-2\t'@b\tO'Neil\t-2\t-0.5000\t\t\"a\tb\""
    )


@pytest.mark.parametrize("seed", range(5))
def test_format_table_round_trips_random_text(tmp_path, seed):
    rng = random.Random(seed)
    for _ in range(100):
        names = ["".join(rng.choices("=+-@\t\n\r \"',;#aé\u2028", k=rng.randrange(5))) for _ in range(6)]
        table = [[name, "7", other_name] for name, other_name in zip(names[:3], names[3:], strict=True)]
        text = format_table(table)
        assert read_cells(tmp_path, text) == table
        records = list(csv.reader(io.StringIO(text, newline=""), dialect=csv.excel_tab))
        assert [len(record) for record in records] == [3, 3, 3]
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for record in records for cell in record)
