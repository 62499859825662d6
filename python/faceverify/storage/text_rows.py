"""Reading and writing delimited text lists and tables.

The reader accepts UTF-8 and UTF-16, any line terminator, blank rows, `# ` comments and CSV quoting, with
tabs, semicolons, commas or spaces as the delimiter. The writer produces tab-separated rows that the reader restores
exactly, and that a spreadsheet does not evaluate as formulas.
"""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from decimal import Decimal

from caffe.formats.lists import read_lines
from caffe.system.atomic_write import StrPath
from faceverify.errors import InputError

DELIMITERS = "\t;,"  # in order of precedence; a line with none of them is split at spaces
SAMPLE_LINE_COUNT = 200  # the lines from which a file's delimiter is detected
MAX_TITLE_LINES = 5  # leading lines that may lack the delimiter
MAX_HEADER_ROWS = 100

_INVALID_BYTE = re.compile("[\udc80-\udcff]")
_WORD = re.compile(r'[^\s,;"]+')
_QUOTED_TEXT = re.compile(r'"[^"]*"')
_RDF_NAME_LINE = re.compile(r'm\.\w+\t".*"@[\w-]+\Z')  # MS-Celeb's name table, whose quotes do not follow CSV's rules
# An empty row (DOS ends a file with 0x1A), a comment, a Markdown code fence, or Excel's delimiter hint.
_IGNORED_ROW = re.compile(r'[\s,;"\x1a]*+(?:\Z|```\w*\s*\Z|sep=.[\s,;"]*\Z)|\s*+#(?:\s|\Z)')
_ESCAPED_PREFIX = re.compile(r"'*+(?:[-=+@]|#(?:\s|\Z)|```|sep=)")
_INTEGER = re.compile(r"([+-]?\d{1,18})(?:\.0*|,00?)?")
_SCIENTIFIC_NUMBER = re.compile(r"[+-]?\d(?:\.\d{1,30})?[eE][+-]?0?\d")  # larger exponents imply rounded digits


@dataclass(slots=True)
class Row:
    """One record of a list.

    Attributes
    ----------
    path : path
        The list file.
    line_number : int
        The number of the record's first line.
    text : str
        The record without its line terminator.
    file_delimiter : str
        The most frequent delimiter in the file.
    aligned_cell_count : int or None
        The number of values per row if repeated tabs only align the file's columns, otherwise None.
    """

    path: StrPath
    line_number: int
    text: str
    file_delimiter: str
    aligned_cell_count: int | None = None

    @property
    def delimiter(self) -> str:
        """The delimiter of this row: `file_delimiter` if it occurs outside quotes.

        Otherwise it is the first of DELIMITERS that occurs outside quotes, or a space if none does.
        """
        unquoted_text = _QUOTED_TEXT.sub("_", self.text)
        if self.file_delimiter == " ":
            unquoted_text = unquoted_text.strip()
        return next((delimiter for delimiter in self.file_delimiter + DELIMITERS if delimiter in unquoted_text), " ")

    @property
    def cells(self) -> list[str]:
        """The row's values as strings, without quotes and surrounding white space. Empty cells retain their indices."""
        delimiter = self.delimiter
        text = self.text.strip().replace("\t", " ") if delimiter == " " else self.text
        try:
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
        except csv.Error as error:
            raise self.create_error(f"invalid CSV: {error}") from None
        cells = [_unescape_text(cell) for cell in cells]
        if delimiter == "\t" and len(cells) - cells.count("") == self.aligned_cell_count:
            return [cell for cell in cells if cell]
        return cells

    @property
    def words(self) -> list[str]:
        """The row's non-empty tokens, split at white space, delimiters and quotes.

        Use it only for a format whose values never contain those characters.
        """
        return _WORD.findall(self.text)

    def parse_integer(self, cell: str, description: str) -> int:
        """Return `parse_integer(cell)`, or raise an InputError that names this row and `description`."""
        value = parse_integer(cell)
        if value is None:
            raise self.create_error(f"{description} must be an integer, not {cell[:80]!r}")
        return value

    def create_error(self, message: str) -> InputError:
        """Return an InputError with `message`, prefixed with this row's path and line number."""
        hint = ". A comment starts with `#` and a space" if self.text.startswith("#") else ""
        return InputError(f"{self.path}:{self.line_number}: {message}{hint}")


def parse_integer(cell: str) -> int | None:
    """Return the integer in `cell`, or None. Spreadsheets and NumPy also write 3 as `3.0`, `3,0` or `3.0e+00`."""
    if match := _INTEGER.fullmatch(cell):
        return int(match[1])
    if _SCIENTIFIC_NUMBER.fullmatch(cell) and Decimal(cell) == int(Decimal(cell)):
        return int(Decimal(cell))
    return None


def read_rows(path: StrPath) -> Iterator[Row]:
    """Yield a Row for each record of the list file `path`, except empty rows and comments, in constant memory.

    Parameters
    ----------
    path : path
        The list file.

    Raises
    ------
    InputError
        If the file is not UTF-8 or UTF-16 text, has a line over the length limit, or has an unclosed quote.
    """
    remaining_lines = read_lines(path, InputError)
    sample = list(itertools.islice(remaining_lines, SAMPLE_LINE_COUNT))
    unquoted_text = _QUOTED_TEXT.sub("_", "".join(line for _, line in sample))
    records = [record for record in re.split(r"[\r\n]+", unquoted_text) if not _IGNORED_ROW.match(record)]
    file_delimiter = _detect_delimiter(records)
    aligned_cell_count = _detect_aligned_cell_count(records)
    lines = itertools.chain(sample, remaining_lines)
    for line_number, line in lines:
        text = line.lstrip("\ufeff")  # concatenated files have several BOMs
        row = Row(path, line_number, text.rstrip("\r\n"), file_delimiter, aligned_cell_count)
        if '"' in text and not text.lstrip().startswith("# ") and not _RDF_NAME_LINE.match(row.text):
            row.text = _read_quoted_record(row, text, lines)
        if _IGNORED_ROW.match(row.text):
            continue
        if not row.text.isascii() and _INVALID_BYTE.search(row.text):
            raise row.create_error(f"not UTF-8 text: {row.text[:80]!r}; save the file as UTF-8")
        yield row


def split_header(rows: Iterable[Row], is_data: Callable[[Row], bool]) -> tuple[list[Row], Iterator[Row]]:
    """Split `rows` at the first row for which `is_data` is true; return a list of the header rows and an iterator.

    The iterator yields the data rows. It is empty if no data row occurs within `MAX_HEADER_ROWS` rows.
    """
    iterator = iter(rows)
    header_rows: list[Row] = []
    for row in itertools.islice(iterator, MAX_HEADER_ROWS + 1):
        if is_data(row):
            return header_rows, itertools.chain([row], iterator)
        header_rows.append(row)
    return header_rows, iter(())


def has_integer_cell(row: Row) -> bool:
    """Return whether `row` has an integer cell, which distinguishes a data row from a header in a table of integers.

    In a space-delimited row the first two cells must be integers, so that a title such as `Experiment 1` is excluded.
    """
    is_integer = [parse_integer(cell) is not None for cell in row.cells]
    return all(is_integer[:2]) if row.delimiter == " " else any(is_integer)


def find_columns(header: Row, pattern: re.Pattern[str]) -> list[int]:
    """Return the indices of the cells of `header` that match `pattern`.

    Each cell is converted to lower case, and its spaces and punctuation are removed, before it is matched.
    """
    names = [re.sub(r"[\W_]", "", cell.lower()) for cell in header.cells]
    return [index for index, name in enumerate(names) if name and pattern.fullmatch(name)]


def format_row(values: Iterable[object], float_format: str = ".4f", dialect: type[csv.Dialect] = csv.excel_tab) -> str:
    """Return `values` as one record of `dialect`, without a line terminator. Floats use `float_format`.

    Integers and floats are written as numbers, None as an empty cell, and any other value as text. Text that starts
    like a formula or a comment, or has white space at either end, gets a leading apostrophe. Text that contains the
    delimiter, a line break or a double quote is quoted. `Row.cells` reverses both.
    """
    buffer = io.StringIO()
    csv.writer(buffer, dialect=dialect).writerow(_format_value(value, float_format) for value in values)
    return buffer.getvalue().removesuffix(dialect.lineterminator)


def format_table(rows: Iterable[Iterable[object]]) -> str:
    """Return `rows` as text, with one LF-terminated `format_row` record per row. Write it with `newline=""`."""
    return "".join(f"{format_row(values)}\n" for values in rows)


def _detect_aligned_cell_count(records: list[str]) -> int | None:
    """Return the number of values per tab-delimited item of `records`, or None if empty cells may be significant.

    A spreadsheet writes the same number of tabs in each record. Manually aligned columns have a varying number.
    """
    table = [record.split("\t") for record in records if "\t" in record]
    value_counts = {sum(bool(cell.strip()) for cell in cells) for cells in table}
    cell_counts = set(map(len, table))
    is_aligned = len(value_counts) == 1 and (len(cell_counts) > 1 or cell_counts == value_counts)
    return value_counts.pop() if is_aligned else None


def _detect_delimiter(records: list[str]) -> str:
    """Return the most frequent delimiter in the unquoted `records`, or a space if most data rows lack it."""
    counts = {delimiter: sum(delimiter in record for record in records) for delimiter in DELIMITERS}
    delimiter = max(counts, key=counts.__getitem__)
    titles = list(itertools.takewhile(lambda record: delimiter not in record, records[:MAX_TITLE_LINES]))
    is_in_all_data_rows = 0 < counts[delimiter] == len(records) - len(titles)
    return delimiter if is_in_all_data_rows or 2 * counts[delimiter] > len(records) else " "


def _read_quoted_record(row: Row, first_line: str, lines: Iterator[tuple[int, str]]) -> str:
    """Return the complete text of `row`: `first_line`, and as many further `lines` as its quoted cells span."""
    record_lines = [first_line]

    def iterate_lines() -> Iterator[str]:
        yield first_line
        for _, line in lines:
            record_lines.append(line)
            yield line

    delimiter = row.delimiter if row.file_delimiter == " " else row.file_delimiter
    try:
        next(csv.reader(iterate_lines(), delimiter=delimiter, skipinitialspace=True))
        if len(record_lines) > 1:  # an unbalanced quote must not hide the following rows
            next(csv.reader(record_lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise row.create_error(f"a double quote is not closed, or the row is invalid CSV ({error})") from None
    return "".join(record_lines).rstrip("\r\n")


def _format_value(cell_value: object, float_format: str) -> str:
    if cell_value is None:
        return ""
    if isinstance(cell_value, float):
        return format(cell_value, float_format)
    text = str(cell_value)
    return f"'{text}" if _needs_escape(text) and not isinstance(cell_value, int) else text


def _needs_escape(text: str) -> bool:
    body = text.lstrip("'")
    return bool(_ESCAPED_PREFIX.match(text)) or body != body.strip()


def _unescape_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _needs_escape(cell[1:]) else cell.strip()
