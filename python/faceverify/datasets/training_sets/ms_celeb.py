"""MS-Celeb-1M's tab-separated files, which are scanned once for an index and then read by offset.

Seven columns: MID, search rank, image URL, page URL, face id, rectangle, image.
Six columns: MID, name, search rank, image URL, page URL, image. The rectangle and the image are in base64.
"""

import base64
import codecs
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from faceverify.datasets.image_dataset import CORRUPT_LABEL, ImageDataset, IndexEntry, PackedIndex
from faceverify.errors import InputError
from faceverify.images import SourceImage, decode_image
from faceverify.storage.hashing import compute_cache_key, get_file_signature

COLUMN_COUNTS = (6, 7)
MAX_ROW_BYTES = 64 << 20
FACE_MARGIN = 1.3  # a detector's rectangle is tighter than the face boxes of test images
RECTANGLE_SAMPLE_SIZE = 50
MAX_HEADER_LINES = 20
_MID = re.compile(rb'"?(\w[\w.-]{0,99})"?\t')
_RANK = re.compile(rb'"?(\d[\d.eE+]*)?"?')
_CONVERTED_RECORD = re.compile(rb'"?m\.0\w+"?[\t,;].{0,5000}?[\t,;] ?"?[A-Za-z0-9+/]{64}')
_IGNORED_LINE = re.compile(rb'[\s"]*+(?:\Z|# )')
_MIN_IMAGE_LENGTH = 64  # in base64 characters; a header's last cell is shorter

type Box = tuple[float, float, float, float]  # the centre's x and y, the width and the height, in pixels


def is_ms_celeb(path: Path) -> bool:
    """Return whether one of the first lines at `path` is a record. Raise InputError if its delimiters were changed."""
    with path.open("rb") as file:
        lines = [file.readline(1 << 20) for _ in range(MAX_HEADER_LINES)]
    if any(map(_is_record, lines)):
        return True
    if any(map(_CONVERTED_RECORD.match, lines)):
        raise InputError(f"{path} looks like MS-Celeb, but needs 6 or 7 tab-separated columns and LF or CRLF line ends")
    return False


def read_ms_celeb(path: Path, journal_directory: Path | None) -> ImageDataset:
    """Index the TSV file at `path`. An interrupted scan resumes from `journal_directory`."""
    fingerprint = compute_cache_key(str(path.resolve()), get_file_signature(path))
    records = PackedIndex(partial(_scan_entries, path), journal_directory, fingerprint)

    def read_record(index: int) -> tuple[np.ndarray, Box | None]:
        with path.open("rb") as file:
            file.seek(records.offsets[index])
            row = file.readline(MAX_ROW_BYTES).removeprefix(codecs.BOM_UTF8)
        return _decode_record(row, f"{path}:{records.record_numbers[index]}")

    # The format does not specify whether a rectangle is relative to the stored image or to its uncropped original.
    is_plausible = []
    for index in range(0, len(records.offsets), max(1, len(records.offsets) // RECTANGLE_SAMPLE_SIZE)):
        with suppress(InputError):
            pixels, box = read_record(index)
            if box:
                is_plausible.append(_is_plausible_box(pixels, box))
    use_boxes = bool(is_plausible) and np.mean(is_plausible) >= 0.9

    def load_image(index: int) -> SourceImage:
        pixels, box = read_record(index)
        face = _crop_box(pixels, box) if use_boxes and box and _is_plausible_box(pixels, box) else None
        return SourceImage(pixels, face, has_arbitrary_size=True)

    dataset = records.create_dataset("ms-celeb", path, load_image)
    if is_plausible and not use_boxes:
        dataset.notes.append("its face rectangles do not fit the stored images, and are not used")
    return dataset


def _split_cells(row: bytes) -> list[bytes]:
    """Return the tab-separated cells of `row`, without their quotes.

    `read_rows` is not used, because rows are indexed by byte offset and may be very long.
    """
    return [cell.strip(b'"') for cell in row.rstrip().split(b"\t")]


def _is_record(row: bytes) -> bool:
    cells = _split_cells(row)
    return len(cells) in COLUMN_COUNTS and len(cells[-1]) >= _MIN_IMAGE_LENGTH and b" " not in cells[-1]


def _scan_entries(path: Path, last_entry: IndexEntry | None) -> Iterator[IndexEntry]:
    offset, line_number = last_entry[:2] if last_entry else (0, 0)
    is_past_header = last_entry is not None
    with path.open("rb", buffering=1 << 20) as file:
        file.seek(offset)
        offset += len(file.readline()) if last_entry else 0
        size = path.stat().st_size
        with tqdm(total=size, initial=offset, desc="Indexing", unit="B", unit_scale=True, disable=None) as progress:
            while line := file.readline(MAX_ROW_BYTES):
                line_number += 1
                if len(line) == MAX_ROW_BYTES:
                    raise InputError(f"{path}:{line_number}: the line is over the limit of {MAX_ROW_BYTES >> 20} MiB")
                row = line.removeprefix(codecs.BOM_UTF8)
                is_past_header = is_past_header or _is_record(row) or row.startswith(b"m.0")
                if is_past_header and not _IGNORED_LINE.match(row):
                    mid = _MID.match(row)
                    # The second cell is a name in the six-column format, and a rank in the other.
                    second_cell = row[mid.end() : mid.end() + 500].partition(b"\t")[0] if mid else b""
                    name = "" if _RANK.fullmatch(second_cell) else second_cell.decode(errors="replace")
                    yield offset, line_number, mid[1].decode() if mid else CORRUPT_LABEL, name
                offset += len(line)
                progress.update(len(line))


def _decode_record(row: bytes, location: str) -> tuple[np.ndarray, Box | None]:
    cells = _split_cells(row)
    if len(cells) not in COLUMN_COUNTS:
        raise InputError(f"{location}: expected 6 or 7 tab-separated columns, but found {len(cells)}")
    if not _MID.match(row):
        raise InputError(f"{location}: expected a MID such as m.0107_f in column 1, not {cells[0][:80]!r}")
    try:
        content = base64.b64decode(cells[-1])
    except ValueError as error:
        raise InputError(f"{location}: the image's base64 encoding is corrupt or truncated ({error})") from None
    pixels = decode_image(content, f"{location}: the image")
    height, width = pixels.shape[:2]
    with suppress(ValueError, struct.error):
        left, top, right, bottom = struct.unpack("<4f", base64.b64decode(cells[5] if len(cells) == 7 else b""))
        box = (left + right) / 2 * width, (top + bottom) / 2 * height, (right - left) * width, (bottom - top) * height
        return pixels, box
    return pixels, None


def _is_plausible_box(pixels: np.ndarray, box: Box) -> bool:
    """Return whether `box` is nearly square and covers the centre of `pixels`, as in an image cropped around a face."""
    x, y, width, height = box
    rows, columns = pixels.shape[:2]
    covers_center = abs(2 * x - columns) < width <= 2 * columns and abs(2 * y - rows) < height <= 2 * rows
    return covers_center and width >= 8 and 0.8 <= height / width <= 1.4


def _crop_box(pixels: np.ndarray, box: Box) -> np.ndarray:
    """Crop a square around `box`, shifted to lie inside `pixels`."""
    x, y, width, height = box
    rows, columns = pixels.shape[:2]
    side = min(round(FACE_MARGIN * (width + height) / 2), rows, columns)
    left = min(max(round(x - side / 2), 0), columns - side)
    top = min(max(round(y - side / 2), 0), rows - side)
    return pixels[top : top + side, left : left + side]
