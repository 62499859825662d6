"""Lists that map images to integers: Caffe image lists, CelebA's two lists and CFP's image indices."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from caffe.system.atomic_write import StrPath
from faceverify.storage.image_names import IMAGE_SUFFIX_PATTERN, has_image_suffix
from faceverify.storage.text_rows import Row, find_columns, parse_integer, read_rows, split_header

_SEPARATORS = " \t\xa0,;"
_SIMPLE_ROW = re.compile(r"""([^\s,;"'.]*+\.[^\s,;"']++)[ \t,;](\d{1,18})""")
_CELL_AFTER_IMAGE = re.compile(r'\.[a-z]\w{2,3}"?[\s,;][^./\\]*\Z', re.IGNORECASE)


class LabelColumn(NamedTuple):
    """The integer column: its name in messages, and a pattern for `find_columns` that matches its header."""

    name: str
    header_pattern: re.Pattern[str]


class _Layout(NamedTuple):
    image_column: int
    label_column: int
    column_count: int


IDENTITY_COLUMN = LabelColumn("label", re.compile(r"(label|identity|person|subject|class|target)(id|label|number)?"))
PARTITION_COLUMN = LabelColumn("partition", re.compile(r"(partition|split)(id|number)?"))
INDEX_COLUMN = LabelColumn("number", re.compile(r"(image)?(number|no|index|idx|id)"))


def read_labelled_images(
    path: StrPath, column: LabelColumn, is_image: Callable[[str], bool] = str.isdecimal
) -> Iterator[tuple[Row, str, int]]:
    """Yield the row, the image name and the integer of each entry.

    Titles, a header and other columns are skipped, and the columns may be in any order. In a list of only an image and
    an integer, the last delimiter separates them, so an image name may contain delimiters without being quoted.

    Parameters
    ----------
    path : str or path-like
        The list file.
    column : LabelColumn
        The integer column to read.
    is_image : callable
        Tests whether a name without an image suffix is an image, to distinguish the first entry from a title.

    Raises
    ------
    InputError
        If a row has no image or no integer, or several columns could be the integer column.
    """

    def is_data_row(row: Row) -> bool:
        return bool(IMAGE_SUFFIX_PATTERN.search(row.text)) or (_is_entry(row) and is_image(_split_entry(row)[0]))

    header_rows, rows = split_header(read_rows(path), is_data_row)
    first_rows = list(itertools.islice(rows, 1))
    if not first_rows:
        return
    layout = _detect_layout(header_rows, first_rows[0], column)
    has_suffixes = bool(IMAGE_SUFFIX_PATTERN.search(first_rows[0].text))
    if not has_suffixes:  # entries whose images are missing are not titles
        has_directory = _has_directory(first_rows[0])
        while header_rows and _is_entry(header_rows[-1]) and _has_directory(header_rows[-1]) == has_directory:
            first_rows.insert(0, header_rows.pop())
    has_default_order = layout is None or layout[:2] == (0, 1)
    for row in itertools.chain(first_rows, rows):
        if has_default_order and (match := _SIMPLE_ROW.fullmatch(row.text)):
            yield row, match[1], int(match[2])
            continue
        image, label = _get_entry(row, layout) if layout else _split_entry(row)
        if not image or (has_suffixes and "." not in image and not is_image(image)):  # such as a row of totals
            expected = f"an image and its {column.name}, such as `ada/1.jpg 0`"
            raise row.create_error(f"expected {expected}, not {row.text.strip()[:200]!r}")
        yield row, image, row.parse_integer(label, f"the {column.name}")


def _detect_layout(header_rows: list[Row], first_row: Row, column: LabelColumn) -> _Layout | None:
    """Return the indices of the image column and of `column`, inferred from `header_rows` and `first_row`.

    Return None for a list whose rows are to be split at their last delimiter.
    """
    cells = first_row.cells
    image_columns = [index for index, cell in enumerate(cells) if has_image_suffix(cell)]
    delimiter = first_row.delimiter
    if len(image_columns) != 1 or (delimiter == " " and _is_entry(first_row)):
        return None
    image_column = image_columns[0]
    headers = [row for row in header_rows if len(row.cells) == len(cells) or row.delimiter == delimiter != " "]
    for header in reversed(headers):
        named_columns = [index for index in find_columns(header, column.header_pattern) if index != image_column]
        if len(named_columns) > 1:
            raise header.create_error(f"several columns of {header.cells} are {column.name} columns; expected one")
        if named_columns:
            return _Layout(image_column, named_columns[0], len(header.cells))
    integer_columns = [index for index, cell in enumerate(cells) if parse_integer(cell) is not None]
    if len(integer_columns) > 1 and headers and not headers[-1].cells[0]:
        integer_columns = [index for index in integer_columns if index]  # pandas' unnamed index column
    if len(integer_columns) > 1:
        reason = f"expected an image and its {column.name}, but found several numbers in {first_row.text[:80]!r}"
        raise first_row.create_error(f"{reason}; add a header that names the column {column.name!r}")
    starts_with_text = any(cell and parse_integer(cell) is None for cell in cells[:image_column])
    if not integer_columns or (starts_with_text and _is_entry(first_row) and not headers):
        return None
    return _Layout(image_column, integer_columns[0], len(cells))


def _get_entry(row: Row, layout: _Layout) -> tuple[str, str]:
    """Return the image cell and the label cell of `row`. The image cell is empty if `row` does not match `layout`."""
    cells = row.cells
    is_too_long = any(cells[layout.column_count :])
    cells += [""] * (max(layout) + 2 - len(cells))
    image = cells[layout.image_column]
    if layout[:2] == (0, 1) and not has_image_suffix(image):
        return _split_entry(row)
    if is_too_long and parse_integer(cells[layout.label_column + 1]) is not None:  # such as an unquoted 1,200
        return "", ""
    return image, cells[layout.label_column]


def _split_entry(row: Row) -> tuple[str, str]:
    """Split `row` at its last delimiter, and return the image name and the label.

    The image name is empty if `row` has only one cell, or another cell between the image and the label.
    """
    text = row.text.rstrip(_SEPARATORS)
    label_start = max(map(text.rfind, _SEPARATORS)) + 1
    image = text[:label_start].strip(_SEPARATORS)
    if _CELL_AFTER_IMAGE.search(image):
        return "", ""
    if image.startswith('"') and image.endswith('"'):
        image = image[1:-1].replace('""', '"')
    return image, text[label_start:].strip('"')


def _has_directory(row: Row) -> bool:
    return "/" in row.text or "\\" in row.text


def _is_entry(row: Row) -> bool:
    image, label = _split_entry(row)
    return bool(image) and parse_integer(label) is not None
