"""Detection of the header rows and of the image, label and fold columns in a pair list."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from faceverify.datasets.pair_sets.pair_set import Pair, normalize_path
from faceverify.errors import InputError
from faceverify.storage.image_names import IMAGE_SUFFIX_PATTERN, has_image_suffix
from faceverify.storage.text_rows import Row, find_columns, parse_integer, split_header

logger = logging.getLogger(__name__)

SAMPLE_ROW_COUNT = 100  # the rows from which the image columns are detected
MAX_SPACES_IN_NAME = 8  # in an unquoted image name of a space-delimited list

_LABEL_WORDS = dict.fromkeys(["same", "true", "yes"], True) | dict.fromkeys(["different", "diff", "false", "no"], False)
_LABEL_NUMBERS = {1: True, 0: False, -1: False}
_LABEL_HEADER = re.compile(r"labels?|(is)?(same(person|identity|id)?|match|genuine)|target|groundtruth|gt|y")
_FOLD_HEADER = re.compile(r"(k?folds?|split)(id|index|no|num|number)?")
_INVERTED_HEADER = re.compile(r"(is)?(diff|different|notsame|mismatch|nonmatch|impost[eo]r)(person|people)?")
_IMAGE_HEADER = re.compile(
    r"(left|right|first|second|probe|gallery|query|reference|img|image|path|file|name|photo|picture|face)*[12ab]?"
)
_FILE_SUFFIX = re.compile(r"\w\.[a-z]\w\w\Z", re.IGNORECASE)
_PATH_LIKE = re.compile(r"[/\\]|\.[a-z]\w+\Z", re.IGNORECASE)
_QUOTING_HINT = "put names that contain the delimiter in double quotes"


class PairRecord(NamedTuple):
    """A data row, its cells, and the normalised paths of its two images."""

    row: Row
    cells: list[str]
    first: str
    second: str


@dataclass(frozen=True)
class PairTable:
    """A pair list with at least one record. `header_rows` are the titles and headers above the records."""

    header_rows: list[Row]
    records: list[PairRecord]
    image_columns: tuple[int, ...]


def parse_pair_table(path: Path, rows: Sequence[Row], has_image: Callable[[str], bool], row_format: str) -> PairTable:
    """Separate the header rows from the records, and find the two images of each record.

    `rows` are those of the file `path`. `has_image` tests a normalised path. Errors cite `path` and `row_format`.
    """

    @cache
    def is_image(cell: str) -> bool:
        has_stem = bool(IMAGE_SUFFIX_PATTERN.search(cell))  # a title may contain `.jpg` or `*.jpg`
        return (has_image_suffix(cell) and has_stem) or (bool(cell) and has_image(normalize_path(cell)))

    def is_data_row(row: Row) -> bool:
        cells = _split_cells(row, has_image)
        return any(map(is_image, cells)) or sum(bool(_FILE_SUFFIX.search(cell)) for cell in cells) >= 2

    header_rows, remaining_rows = split_header(rows, is_data_row)
    table = [(row, _split_cells(row, has_image)) for row in remaining_rows]
    if not table:
        raise InputError(f"{path}: no row has the form {row_format!r} with an image suffix or an existing image")
    image_columns = _detect_image_columns([cells for _, cells in table[:SAMPLE_ROW_COUNT]], is_image)
    while len(table) > 1 and _is_title(*table[0], image_columns, is_image):
        header_rows.append(table.pop(0)[0])
    while header_rows and _is_record_like(header_rows[-1], table[0][1], image_columns):
        row = header_rows.pop()
        table.insert(0, (row, row.cells))
    records = []
    for row, cells in table:
        images = [cell for cell in cells if is_image(cell)]
        column_cells = [cells[index] for index in image_columns if index < len(cells) and cells[index]]
        can_use_columns = len(images) < 2 or (bool(header_rows) and len(cells) <= len(header_rows[-1].cells))
        if len(column_cells) == 2 and len(images) != 2 and can_use_columns:
            images = column_cells
        if len(images) != 2:
            actual = f"{len(cells)} columns, {len(images)} with an image"
            raise row.create_error(f"expected two images, as in {row_format!r}, but found {actual}; {_QUOTING_HINT}")
        records.append(PairRecord(row, cells, normalize_path(images[0]), normalize_path(images[1])))
    return PairTable(header_rows, records, image_columns)


def parse_labelled_pairs(table: PairTable) -> tuple[list[Pair], bool]:
    """Return the labelled pairs of `table`, and whether it has a fold column. Without one, every fold is 0.

    The label and fold columns are identified by their headers or, if there are none, by their values.
    """
    column_count = max(len(record.cells) for record in table.records)
    padded_rows = (record.cells + [""] * (column_count - len(record.cells)) for record in table.records)
    columns = {
        index: values
        for index, values in enumerate(zip(*padded_rows, strict=True))
        if index not in table.image_columns and any(values)
    }
    label_column, fold_column = _detect_label_columns(table, columns)
    pairs = []
    for index, (row, cells, first, second) in enumerate(table.records):
        if [normalize_path(cells[column]) for column in table.image_columns if column < len(cells)] != [first, second]:
            raise row.create_error(
                f"expected images in the same columns as in other rows, not {cells}; {_QUOTING_HINT}"
            )
        label = columns[label_column][index]
        is_genuine = _parse_label(label)
        if is_genuine is None:
            raise row.create_error(f"the label must be 1 (genuine) or 0 (impostor), not {label[:80]!r}")
        fold = 0 if fold_column is None else row.parse_integer(columns[fold_column][index], "the fold")
        pairs.append(Pair(first, second, is_genuine, fold))
    if ignored_columns := [str(index + 1) for index in columns if index not in (label_column, fold_column)]:
        path = table.records[0].row.path
        logger.warning("%s: ignored columns that contain no image, label or fold: %s", path, ", ".join(ignored_columns))
    return pairs, fold_column is not None


def _split_cells(row: Row, has_image: Callable[[str], bool]) -> list[str]:
    """Return the cells of `row`, or its words if it mixes delimiters and only they contain two existing images."""
    cells = _join_image_names(row.cells, has_image) if row.delimiter == " " else row.cells
    has_inner_empty_cell = any(right and not left for left, right in pairwise(cells))
    if sum(map(has_image_suffix, cells)) < 2 and not has_inner_empty_cell:
        words = _join_image_names(row.words, has_image)
        is_image = [has_image_suffix(word) and has_image(normalize_path(word)) for word in words]
        if any(map(all, pairwise(is_image))):
            return words
    return cells


def _join_image_names(words: list[str], has_image: Callable[[str], bool]) -> list[str]:
    """Return `words`, with those that together name an existing image joined into one cell."""
    cells: list[str] = []
    for word in words:
        cells.append(word)
        if has_image_suffix(word) and not has_image(normalize_path(word)):
            for word_count in range(2, min(len(cells), MAX_SPACES_IN_NAME + 1) + 1):
                name = " ".join(cells[-word_count:])
                if has_image(normalize_path(name)):
                    cells[-word_count:] = [name]
                    break
    return cells


def _detect_image_columns(sample_rows: list[list[str]], is_image: Callable[[str], bool]) -> tuple[int, ...]:
    """Return the indices of the two columns that most often contain images in `sample_rows`, or an empty tuple.

    If `is_image` accepts no two cells of a row, path-like cells are used, and then cells that are not labels or folds.
    """
    for predicate in (is_image, _PATH_LIKE.search, lambda cell: cell and not _is_label_or_fold(cell)):
        candidates = (tuple(index for index, cell in enumerate(cells) if predicate(cell)) for cells in sample_rows)
        if counts := Counter(columns for columns in candidates if len(columns) == 2):
            return counts.most_common(1)[0][0]
    return ()


def _is_title(row: Row, cells: list[str], image_columns: tuple[int, ...], is_image: Callable[[str], bool]) -> bool:
    """Return whether the leading `row` is a title that mentions a file, such as `Pairs for ada/1.jpg and others`."""
    if row.delimiter != " " or not image_columns or len(cells) <= image_columns[1] or sum(map(is_image, cells)) > 1:
        return False
    return not any(is_image(cells[index]) or _PATH_LIKE.search(cells[index]) for index in image_columns)


def has_record_shape(row: Row, record_cells: list[str], image_columns: tuple[int, ...]) -> bool:
    """Return whether `row` has as many cells as `record_cells`, and no header word in its `image_columns`."""
    cells = row.cells
    if len(cells) != len(record_cells) or not image_columns or image_columns[1] >= len(cells):
        return False
    header_columns = find_columns(row, _IMAGE_HEADER)
    return all(cells[index] and index not in header_columns for index in image_columns)


def _is_record_like(row: Row, record_cells: list[str], image_columns: tuple[int, ...]) -> bool:
    """Return whether `row`, which precedes the record `record_cells`, is a pair of missing images, not a header."""
    cells = row.cells
    if not image_columns or min(len(cells), len(record_cells)) <= image_columns[1]:
        return False
    value_columns = [index for index, cell in enumerate(record_cells) if _is_label_or_fold(cell)]
    if value_columns != [index for index, cell in enumerate(cells) if _is_label_or_fold(cell)]:
        return False
    if all(re.search(r"[/\\]|\d\.\w", cells[index]) for index in image_columns):
        return True
    if has_record_shape(row, record_cells, image_columns) and any(_FILE_SUFFIX.search(cell) for cell in cells):
        return True
    if find_columns(row, _LABEL_HEADER) or find_columns(row, _INVERTED_HEADER):  # `same` is also a label
        return False
    has_suffixes = all(has_image_suffix(record_cells[index]) for index in image_columns)
    return bool(value_columns) and (row.delimiter != " " or not has_suffixes)  # not a title such as `Face test 1`


def _detect_label_columns(table: PairTable, columns: dict[int, tuple[str, ...]]) -> tuple[int, int | None]:
    """Return the label column and the fold column, among the non-empty `columns` that contain no images."""
    first_row = table.records[0].row
    label_columns, fold_columns = _find_named_columns(table, columns)
    if label_columns:
        return label_columns[0], next(iter(fold_columns), None)
    other_columns = [index for index in columns if index not in fold_columns]
    if not other_columns:
        raise first_row.create_error("expected 'image image label [fold]', but the list has no label column")
    candidates = [index for index in other_columns if _is_true_for_majority(columns[index], _is_label_or_fold)]
    candidates = [index for index in candidates if not _is_row_index(columns[index])] or other_columns
    label_columns = [index for index in candidates if None not in map(_parse_label, set(columns[index]))]
    label_columns = label_columns or candidates[:1]
    has_documented_order = label_columns == [2, 3] and not fold_columns
    if len(candidates) + len(fold_columns) > 2 or (len(label_columns) > 1 and not has_documented_order):
        column_numbers = [index + 1 for index in candidates]
        raise first_row.create_error(f"columns {column_numbers} are ambiguous; add a header with 'label' and 'fold'")
    fold_columns += [index for index in candidates if index != label_columns[0]]
    return label_columns[0], next(iter(fold_columns), None)


def _find_named_columns(table: PairTable, columns: dict[int, tuple[str, ...]]) -> tuple[list[int], list[int]]:
    """Return the indices in `columns` that a header of `table` names as the label column and as the fold column.

    Each of the two lists has at most one element.
    """
    first_record = table.records[0]
    column_count = len(first_record.cells)
    for header in reversed(table.header_rows):
        # R and pandas may write no header cell at all for their index column.
        offset = int(len(header.cells) == column_count - 1 and _is_row_index(columns.get(0, ())))
        is_aligned = len(header.cells) + offset == column_count or header.delimiter == first_record.row.delimiter != " "
        label_columns, fold_columns, inverted_columns = (
            [index + offset for index in find_columns(header, pattern) if is_aligned and index + offset in columns]
            for pattern in (_LABEL_HEADER, _FOLD_HEADER, _INVERTED_HEADER)
        )
        for name, indices in (("label", label_columns), ("fold", fold_columns)):
            if len(indices) > 1:
                raise header.create_error(f"two columns of {header.cells} have a {name} header; expected at most one")
        if inverted_columns and not label_columns:
            reason = f"{header.cells[inverted_columns[0] - offset]!r} suggests that 1 labels an impostor pair"
            raise header.create_error(f"the header {reason}; 1 must label a genuine pair, in a column named 'same'")
        if label_columns or fold_columns:
            return label_columns, fold_columns
    return [], []


def _parse_label(cell: str) -> bool | None:
    number = parse_integer(cell)
    return _LABEL_WORDS.get(cell.lower()) if number is None else _LABEL_NUMBERS.get(number)


def _is_label_or_fold(cell: str) -> bool:
    return parse_integer(cell) is not None or cell.lower() in _LABEL_WORDS


def _is_true_for_majority(values: Sequence[str], predicate: Callable[[str], bool]) -> bool:
    return 2 * sum(count for value, count in Counter(values).items() if predicate(value)) > len(values)


def _is_row_index(values: Sequence[str]) -> bool:
    return len(set(values)) == len(values) > 2
