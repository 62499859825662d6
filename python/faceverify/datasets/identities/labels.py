"""Lists of a training set's identity labels, such as CelebA's numbers or MS-Celeb's MIDs."""

import re
from itertools import takewhile
from pathlib import Path

from faceverify.storage.image_names import has_image_suffix
from faceverify.storage.text_rows import Row, find_columns, parse_integer, read_rows, split_header

MID_PATTERN = re.compile(r"m\.0\w+")
_RANGE = re.compile(r"\d{1,9}[-\u2013]\d{1,9}")
_LETTER = re.compile(r"[^\W\d_]")
_LABEL_HEADER = re.compile(r"(identity|identities|person|subject|class)(id|label|number)?|labels?|mid")
_QUALIFIED_HEADER = re.compile(r"\w+(identity|identities|labels?)")  # such as `CelebA identity`
_NAME_HEADER = re.compile(r"\w*names?")
_GENERIC_HEADER = re.compile(r"\w*ids?")  # also used for row numbers


def parse_label(cell: str) -> str | None:
    """Return the canonical form of `cell` if it is a number or a MID, and otherwise None.

    The spellings 0045, 45 and 45.0, which spreadsheets interchange, all become "45".
    """
    if cell.isascii() and cell.isdecimal():
        return cell.lstrip("0") or "0"
    number = parse_integer(cell)
    if number is not None and cell[0].isdecimal():
        return str(number)
    return cell if MID_PATTERN.fullmatch(cell) else None


def read_identity_labels(path: Path) -> list[str]:
    """Return the canonical labels in the list at `path`, or an empty list if it is a list of names.

    The labels are in the column that a header names `identity`, `label`, `id` or the like, or else in the first
    column. A list of one row may have a label in each cell.

    Raises InputError if the list is ambiguous or a label is invalid.
    """
    all_rows = list(read_rows(path))
    header_rows, remaining_rows = split_header(all_rows, _has_label)
    rows = list(remaining_rows) or all_rows[len(header_rows) :]  # labels may follow any number of names
    if not rows or sum(map(has_image_suffix, rows[0].words)) > 1:  # a pair list's labels are not identities
        return []
    for header in reversed(header_rows):
        if header.delimiter != " " or len(header.cells) == len(rows[0].cells):
            column = _find_label_column(header, rows)
            if column is not None:
                return [_get_label(row, column, header) for row in rows]
    has_name_column = any(row.delimiter != " " and find_columns(row, _NAME_HEADER) for row in header_rows)
    if has_name_column or _is_name_list(rows):
        return []
    if len(rows) == 1 and all(map(parse_label, rows[0].words)):
        return [label for word in rows[0].words if (label := parse_label(word))]
    if rows[0].delimiter == " " and _has_text(rows[0]) and not any(map(_has_text, rows[1:])):
        raise rows[0].create_error(f"the row may be a title or a label: {rows[0].text[:80]!r}; start titles with `# `")
    has_header = bool(header_rows) and len(header_rows[-1].cells) == len(rows[0].cells) and rows[0].delimiter != " "
    if has_header and len(rows) > 1 and _is_consecutive(rows) and any(map(parse_label, rows[0].cells[1:])):
        raise header_rows[-1].create_error("the first column has row numbers; name the label column `identity`")
    labels = []
    for row in rows:
        values = [cell for cell in row.cells if cell]
        if len(values) > 1 and all(map(parse_label, values)) and not (has_header and header_rows[-1].cells[0]):
            raise row.create_error(f"the row has several integers, {values[:5]}; expected one, or a header `identity`")
        if label := parse_label(row.words[0]):
            labels.append(label)
        elif not _LETTER.search(row.text):
            raise row.create_error(f"expected an identity label (an integer or a MID), not {row.text[:80]!r}")
    return labels


def _find_label_column(header: Row, rows: list[Row]) -> int | None:
    """Return the index of the column of `rows` that `header` names as the label column, or None.

    A specific header takes precedence over a generic one. Raises InputError if several columns match equally.
    """
    columns = find_columns(header, _LABEL_HEADER)
    label_columns = [index for index, cell in enumerate(rows[0].cells) if parse_label(cell)]
    if not columns:
        columns = [index for index in find_columns(header, _QUALIFIED_HEADER) if index in label_columns]
    if not columns and not _is_enumeration(rows):
        columns = [index for index in find_columns(header, _GENERIC_HEADER) if index in label_columns]
    candidates = [index for index in columns if index in label_columns] or columns[:1]
    if len(candidates) > 1:
        names = " or ".join(repr(header.cells[index]) for index in candidates)
        raise header.create_error(f"the identity labels may be in column {names}; remove one of them")
    return next(iter(candidates), None)


def _has_label(row: Row) -> bool:
    """Return whether the first word or a delimited cell of `row` is an identity label.

    The result is false for a title such as `Experiment 1`.
    """
    if _RANGE.fullmatch(row.text.strip()):
        return True  # so that it is reported, and not skipped as a title
    return bool(parse_label(row.words[0])) or (row.delimiter != " " and any(map(parse_label, row.cells)))


def _is_name_list(rows: list[Row]) -> bool:
    """Return whether the numbers in `rows` are image counts, row numbers, or part of a name such as `50 Cent`."""
    labelled_rows = [row for row in rows if parse_label(row.words[0])]
    counted_rows = [row for row in rows if not parse_label(row.words[0]) and any(map(parse_label, row.words))]
    if len(counted_rows) >= len(labelled_rows) or _is_enumeration(rows):
        return True
    are_all_names = all(row.delimiter == " " and row.words[0].isdecimal() and _has_text(row) for row in labelled_rows)
    return are_all_names and (len(labelled_rows) == 1 or 2 * len(labelled_rows) <= len(rows))


def _is_enumeration(rows: list[Row]) -> bool:
    """Return whether `rows` are numbered from 0 or 1, each with text after its number."""
    return _is_consecutive(rows) and all(map(_has_text, rows))


def _is_consecutive(rows: list[Row]) -> bool:
    numbers = [parse_integer(row.words[0]) for row in rows]
    return any(numbers == list(range(start, start + len(rows))) for start in (0, 1))


def _has_text(row: Row) -> bool:
    """Return whether a word follows the first in `row`, before any `#` comment."""
    return any(_LETTER.match(word) for word in takewhile(lambda word: not word.startswith("#"), row.words[1:]))


def _get_label(row: Row, column: int, header: Row) -> str:
    if any(map(parse_label, row.cells[len(header.cells) :])):  # as `2,880` under a header of one column
        raise row.create_error(f"more numbers than the header has columns; expected one label, not {row.text[:80]!r}")
    cell = "".join(row.cells[column : column + 1])
    label = parse_label(cell)
    if not label:
        raise row.create_error(f"column {column + 1} is {cell[:80]!r}; expected an identity label (integer or MID)")
    return label
