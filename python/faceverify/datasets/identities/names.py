"""Parsing and normalisation of personal names, whose spelling differs between data sets."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import islice, pairwise
from pathlib import Path

from faceverify.datasets.identities.labels import MID_PATTERN, parse_label
from faceverify.datasets.image_dataset import ImageDataset
from faceverify.errors import InputError
from faceverify.storage.image_names import has_image_suffix
from faceverify.storage.text_rows import MAX_HEADER_ROWS, find_columns, read_rows

# Letters that have no Unicode decomposition into a base letter and an accent.
_ASCII = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "ð": "d", "\u0131": "i", "æ": "ae", "œ": "oe", "þ": "th"})
_QUALIFIER = re.compile(r"(@[\w-]+|\([^()]*\))\s*$")  # "Ada"@en; Ada (actor)
_NAME_DELIMITER = re.compile(r"[\t\r\n,;:|#]|\s[-\u2013\u2014]\s")  # also the delimiters of a trailing comment
_NUMBER_BESIDE_NAME = re.compile(r"\s\d+(?!\S)|^\d+[.)]\s|^\d+\s(?=\S+[\s_])")  # not the number in 50 Cent
_GENERATIONAL_SUFFIX = re.compile(r"\b(jr|sr|ii|iii|iv)\.?\Z", re.IGNORECASE)
_NAME_PART_HEADER = re.compile(r"(first|given|fore|middle|last|family|sur)names?|first|last|given")
_KEY_HEADER = re.compile(r"(identity|person|subject|class)?(id|label)|identity|mid|code|folder|directory")
_GROUPED_DIGITS = re.compile(r"\d{1,3}([,.\s]\d{3})+")
_IMAGE_NUMBER = re.compile(r"[_ -]*\d*\.\w+\Z")
_CFP_IMAGE = re.compile(r"(?:^|/)(\d{3})/(?:frontal|profile)/[^/]+\Z")
MAX_NAME_LENGTH = 1000  # longer cells are not names
CFP_NAMES = "list_name.txt"  # beside Images/; row n names the directory n


def normalize_name(name: str) -> str:
    """Return the letters and digits of `name`, without case or accents; an empty string for a number or a MID."""
    letters = unicodedata.normalize("NFKD", _QUALIFIER.sub("", name)).casefold().translate(_ASCII)
    normalized = "".join(filter(str.isalnum, letters))
    return "" if normalized.isdigit() or MID_PATTERN.fullmatch(name) else normalized


def read_name_list(path: Path) -> Iterator[str]:
    """Yield the candidate names in each row of the list at `path`, such as LFW's people.txt and pairs.txt.

    A row may be one name, several names, a name beside numbers, `Surname, Given`, or an image path.
    """
    for row in read_rows(path):
        cells = [row.text.strip()] if row.delimiter == " " else row.cells
        parts = [part for cell in cells for part in _split_names(cell)]
        images = [cell for cell in row.cells if has_image_suffix(cell)]
        image_names = [name for image in images for name in _list_path_names(image)]
        names = [*cells, *parts, *_join_name_parts(parts), *image_names]
        yield from dict.fromkeys(name for name in names if 0 < len(name) <= MAX_NAME_LENGTH)


def list_image_labels(directory: Path, paths: Iterable[str]) -> list[list[str]]:
    """Return the candidate identity names for each of `paths`, which are POSIX paths relative to `directory`.

    Those are the names of the image's directories and, for an image of CFP, its identity's row in CFP_NAMES.
    """

    @cache
    def read_cfp_names(image_root: str) -> list[str]:
        path = (directory / image_root).resolve().parent / CFP_NAMES
        return [row.text.strip() for row in read_rows(path)] if path.is_file() else []

    labels = []
    for path in paths:
        labels.append(path.split("/")[:-1])
        if match := _CFP_IMAGE.search(path):
            number = int(match[1])
            labels[-1] += read_cfp_names(path[: match.start()])[number - 1 : number]
    return labels


def list_identity_names(source: ImageDataset, table_path: Path | None = None) -> Iterator[tuple[str, str]]:
    """Yield (identity label, name) for every name of each identity of `source`.

    Each row at `table_path` adds a name for a label, MID or directory name. Raises InputError if no row matches.
    """
    source_names = [*zip(source.identity_labels, source.identity_labels, strict=True), *source.aliases.items()]
    for label, name in source_names:
        yield from ((label, variant) for variant in _list_name_variants(name))
    if not table_path:
        return
    labels_by_key = {key: label for label, name in source_names if (key := parse_label(name))}
    labels_by_key |= {name: label for label, name in source_names}

    def find_identity(cell: str) -> str | None:
        return labels_by_key.get(cell) or labels_by_key.get(parse_label(cell) or "")

    has_match = False
    for key, names in _read_name_table(table_path, find_identity):
        if names and (matched_label := find_identity(key)):
            has_match = True
            yield from ((matched_label, name) for name in names)
    if not has_match:
        example = f"{source.identity_labels[0]} Ada King"
        raise InputError(f"{table_path} matches no identity in {source.path}; expected rows such as `{example}`")


def _read_name_table(path: Path, find_identity: Callable[[str], str | None]) -> Iterator[tuple[str, list[str]]]:
    """Yield the key and the names of each row of the table at `path`.

    The key column is the one that a header names, or else the first with a cell that `find_identity` resolves.
    """
    first_rows = [row for row in islice(read_rows(path), MAX_HEADER_ROWS) if row.delimiter != " "]
    header_rows = [row for row in first_rows if not any(map(find_identity, row.cells))]
    key_columns = [column for row in header_rows for column in find_columns(row, _KEY_HEADER)]
    has_name_parts = any(len(find_columns(row, _NAME_PART_HEADER)) > 1 for row in header_rows)
    matching_columns = [index for row in first_rows for index, cell in enumerate(row.cells) if find_identity(cell)]
    key_column = next(iter(key_columns), min(matching_columns, default=0))
    for row in read_rows(path):
        cells = row.cells
        first_word, *remainder = row.text.split(maxsplit=1)
        if row.delimiter == " " or (not key_column and find_identity(first_word) and not find_identity(cells[0])):
            cells = [first_word.strip('"'), *remainder]
            key = cells.pop(0)
        elif key_column < len(cells):
            key = cells.pop(key_column)
        else:
            continue
        if _GROUPED_DIGITS.fullmatch(key) and not find_identity(key):
            raise row.create_error(f"the label {key!r} must be an integer without a thousands separator")
        parts = [cell for cell in cells if len(cell) <= MAX_NAME_LENGTH and normalize_name(cell)]
        full_names = [] if has_name_parts else [name for part in parts for name in _list_name_variants(part)]
        yield key, full_names + _join_name_parts(parts)


def _list_name_variants(name: str) -> list[str]:
    """Return `name` and the full names that its comma-separated parts form in either order.

    A single-word part, such as a surname, is not returned separately.
    """
    if "," not in name and ";" not in name:
        return [name]
    parts = _split_names(name)
    return [name, *_join_name_parts(parts), *(part for part in parts if len(part.split()) > 1)]


def _split_names(cell: str) -> list[str]:
    """Split `cell` at delimiters and at numbers, such as image counts and row numbers."""
    parts = (part for text in _NAME_DELIMITER.split(cell) for part in _NUMBER_BESIDE_NAME.split(text.strip()))
    return [part.strip() for part in parts if part.strip() and len(part) <= MAX_NAME_LENGTH]


def _join_name_parts(parts: list[str]) -> list[str]:
    """Return the full names that adjacent `parts` form in either order.

    This covers the forms `King, Ada`, `Ada, King` and `Downey, Robert, Jr.`.
    """
    parts = [_QUALIFIER.sub("", part).strip() for part in parts if normalize_name(part)]
    suffixes = [match[0] for part in parts if (match := _GENERATIONAL_SUFFIX.search(part))]
    parts = [name for part in parts if (name := _GENERATIONAL_SUFFIX.sub("", part).strip())]
    names = [name for left, right in pairwise(parts) for name in (f"{right} {left}", f"{left} {right}")]
    for first, second, third in zip(parts, parts[1:], parts[2:], strict=False):  # with a middle name
        names += [f"{first} {second} {third}", f"{second} {third} {first}"]
    return names + [f"{name} {suffix}" for suffix in set(suffixes) for name in names + parts]


def _list_path_names(image_path: str) -> list[str]:
    """Return the name of the directory of `image_path` or, without one, its file name without the image number."""
    *directories, file_name = re.split(r"[/\\]", image_path[-MAX_NAME_LENGTH:])
    return directories[-1:] or [_IMAGE_NUMBER.sub("", file_name)]
