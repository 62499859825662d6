"""InsightFace's training sets: MXNet RecordIO in train.rec, with the records' offsets in train.idx."""

import struct
from array import array
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
from tqdm import tqdm

from caffe.formats.image_headers import MAX_BYTES
from faceverify.datasets.image_dataset import CORRUPT_LABEL, ImageDataset, IndexEntry, PackedIndex
from faceverify.errors import InputError
from faceverify.images import SourceImage, decode_image
from faceverify.storage.hashing import compute_cache_key, get_file_signature
from faceverify.storage.text_rows import has_integer_cell, read_rows, split_header

MAGIC = struct.pack("<I", 0xCED7230A)
_PART_HEADER = struct.Struct("<4sI")  # the magic number, then a 3-bit continuation flag and a 29-bit length
_ONLY_PART, _FIRST_PART, _MIDDLE_PART, _LAST_PART = range(4)
_RECORD_HEADER = struct.Struct("<IfQQ")  # the count of labels that follow, the label if that is 0, and two IDs
_LABEL_PREFIX_BYTES = 1024  # a record's labels lie within this prefix


def is_recordio(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def read_recordio(path: Path, journal_directory: Path | None) -> ImageDataset:
    """Index the RecordIO file at `path`. An interrupted scan resumes from `journal_directory`."""
    index_path = path.with_suffix(".idx")
    if not index_path.is_file():
        raise InputError(f"{index_path} is missing; it is distributed with {path.name} and lists the records' offsets")
    fingerprint = compute_cache_key(str(path.resolve()), get_file_signature(path), get_file_signature(index_path))
    records = PackedIndex(partial(_scan_entries, path, index_path), journal_directory, fingerprint)

    def load_image(index: int) -> SourceImage:
        location = f"{path}: record {records.record_numbers[index]}"
        with path.open("rb") as file:
            record = _read_record(file, records.offsets[index], MAX_BYTES)
        if not record:
            raise InputError(f"{location} is corrupt: invalid RecordIO header at offset {records.offsets[index]}")
        if _format_label(record[0]) == CORRUPT_LABEL:
            raise InputError(f"{location} is corrupt: its label is {record[0][0]}; expected a non-negative integer")
        return SourceImage(decode_image(record[1], location))

    return records.create_dataset("recordio", path, load_image)


def _scan_entries(path: Path, index_path: Path, last_entry: IndexEntry | None) -> Iterator[IndexEntry]:
    keys, offsets = read_record_index(index_path, path)
    header_offsets = offsets[keys == 0]
    with path.open("rb") as file:
        if len(header_offsets) and (record := _read_record(file, int(header_offsets[0]), _LABEL_PREFIX_BYTES)):
            labels, content = record
            # A header's labels are the end keys of the image and identity records. An image may also have two labels.
            if len(labels) > 1 and (not content or 1 < labels[0] <= labels[1]):
                is_image = (keys > 0) & (keys < labels[0])
                keys, offsets = keys[is_image], offsets[is_image]
        start = int(np.searchsorted(offsets, last_entry[0], "right")) if last_entry else 0
        for index in tqdm(range(start, len(keys)), "Indexing", len(keys), initial=start, unit="image", disable=None):
            offset = int(offsets[index])
            record = _read_record(file, offset, _LABEL_PREFIX_BYTES)
            yield offset, int(keys[index]), _format_label(record[0]) if record else CORRUPT_LABEL, ""


def read_record_index(index_path: Path, records_path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the keys and the offsets into `records_path` that `index_path` lists, sorted by offset."""
    keys, offsets = array("q"), array("q")
    file_size = records_path.stat().st_size
    _, rows = split_header(read_rows(index_path), has_integer_cell)
    for row in rows:
        cells = row.words
        if len(cells) != 2:
            raise row.create_error(f"expected a key and an offset, not {row.text[:80]!r}")
        keys.append(row.parse_integer(cells[0], "a key"))
        offset = row.parse_integer(cells[1], "an offset")
        if not 0 <= offset < file_size:
            raise row.create_error(f"offset {offset} is outside {records_path} ({file_size} bytes; maybe truncated)")
        offsets.append(offset)
    sorted_offsets, order = np.unique(offsets, return_index=True)
    return np.asarray(keys)[order], sorted_offsets


def _read_record(file: BinaryIO, offset: int, max_bytes: int) -> tuple[tuple[float, ...], bytes] | None:
    """Return the labels and the image in the first `max_bytes` of the record at `offset`, or None if it is corrupt."""
    file.seek(offset)
    payload = bytearray()
    expected_flags = _ONLY_PART, _FIRST_PART
    try:
        while len(payload) < max_bytes:
            magic, flag_and_length = _PART_HEADER.unpack(file.read(_PART_HEADER.size))
            flag, length = divmod(flag_and_length, 1 << 29)
            if magic != MAGIC or flag not in expected_flags:
                return None
            payload += file.read(min(length, max_bytes))
            if flag in (_ONLY_PART, _LAST_PART):
                break
            payload += MAGIC  # the writer splits a record at each 4-byte-aligned magic number, and omits that number
            expected_flags = _MIDDLE_PART, _LAST_PART
        label_count, label, _, _ = _RECORD_HEADER.unpack_from(payload)
        labels = struct.unpack_from(f"<{min(label_count, 2)}f", payload, _RECORD_HEADER.size) or (label,)
    except struct.error:
        return None
    return labels, bytes(payload[_RECORD_HEADER.size + 4 * label_count :])


def _format_label(labels: tuple[float, ...]) -> str:
    return str(int(labels[0])) if labels[0] >= 0 and labels[0].is_integer() else CORRUPT_LABEL
