"""Writing scalars to a TensorBoard event file, without TensorBoard or TensorFlow.

The file is a TFRecord stream of `tensorflow.Event` messages.
"""

import logging
import os
import struct
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from caffe.errors import CaffeError
from caffe.formats.log_parser import LogParser, Measurement
from caffe.system.atomic_write import StrPath
from caffe.system.log import logger, subscribe_to_log

_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5  # protobuf's wire types
_WALL_TIME, _STEP, _FILE_VERSION, _SUMMARY, _SESSION_LOG = 1, 2, 3, 5, 7  # fields of Event
_SUMMARY_VALUE, _TAG, _SIMPLE_VALUE = 1, 1, 2  # Summary.value, and its fields
_STATUS, _START = 1, 1  # SessionLog.status, and its value
_CRC32C_POLYNOMIAL = 0x82F63B78  # bit-reversed
_CRC_MASK_DELTA = 0xA282EAD8
_MAX_FLOAT32 = 3.4028234e38


@contextmanager
def write_events(directory: StrPath) -> Iterator[None]:
    """Write each value that the solver logs inside the block to a new event file in `directory`.

    Raises CaffeError if the file cannot be created. A later write error is a warning, so that training continues.
    """
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)  # TensorBoard reads a directory's files in name order
    path = Path(directory, f"events.out.tfevents.{seconds}.{nanoseconds:09d}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("xb", buffering=0)
    except OSError as error:
        raise CaffeError(f"cannot write TensorBoard events to {directory}: {error.strerror}") from None
    with file, subscribe_to_log(_EventHandler(file)):
        logger.info(f"Writing TensorBoard events to {path}")
        yield


class _EventHandler(logging.Handler):
    """A log handler that appends an event to `file` for each measurement."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__()
        self._file = file
        self._parser = LogParser()
        self._is_started = False

    def emit(self, record: logging.LogRecord) -> None:
        measurement = self._parser.parse_line(record.getMessage())
        if not measurement or self._file.closed:
            return
        events = []
        if not self._is_started:
            self._is_started = True
            events.append(_encode_event(record.created, 0, _FILE_VERSION, b"brain.Event:2"))
            # TensorBoard then discards the values that an earlier process logged after the resumed snapshot.
            status = _encode_field(_STATUS, _VARINT, _encode_varint(_START))
            events.append(_encode_event(record.created, measurement.iteration, _SESSION_LOG, status))
        events.append(_encode_event(record.created, measurement.iteration, _SUMMARY, _encode_summary(measurement)))
        try:
            self._file.write(b"".join(map(_encode_record, events)))
        except OSError as error:
            self._file.close()
            logger.warning(f"Cannot write {self._file.name}: {error.strerror}. Training continues without events.")


def _encode_summary(measurement: Measurement) -> bytes:
    value = measurement.value
    value_bytes = struct.pack("<f", value * float("inf") if abs(value) > _MAX_FLOAT32 else value)
    tag = _encode_field(_TAG, _LENGTH_DELIMITED, measurement.tag.encode(errors="replace"))
    return _encode_field(_SUMMARY_VALUE, _LENGTH_DELIMITED, tag + _encode_field(_SIMPLE_VALUE, _FIXED32, value_bytes))


def _encode_event(wall_time: float, step: int, field_number: int, content: bytes) -> bytes:
    return (
        _encode_field(_WALL_TIME, _FIXED64, struct.pack("<d", wall_time))
        + _encode_field(_STEP, _VARINT, _encode_varint(step))
        + _encode_field(field_number, _LENGTH_DELIMITED, content)
    )


def _encode_field(field_number: int, wire_type: int, content: bytes) -> bytes:
    length = _encode_varint(len(content)) if wire_type == _LENGTH_DELIMITED else b""
    return _encode_varint(field_number << 3 | wire_type) + length + content


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)


def _encode_record(event: bytes) -> bytes:
    length = struct.pack("<Q", len(event))
    return length + _compute_masked_crc(length) + event + _compute_masked_crc(event)


def _compute_masked_crc(content: bytes) -> bytes:
    """Return TFRecord's checksum of `content`: its CRC-32C, rotated right by 15 bits, plus a constant."""
    crc = 0xFFFFFFFF
    for byte in content:
        crc = _CRC_TABLE[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + _CRC_MASK_DELTA) & 0xFFFFFFFF)


def _compute_crc_table_entry(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (_CRC32C_POLYNOMIAL if crc & 1 else 0)
    return crc


_CRC_TABLE = [_compute_crc_table_entry(byte) for byte in range(256)]
