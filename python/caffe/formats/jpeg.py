"""JPEG marker segments (ITU-T T.81, annex B): the image size, and files that lack only the end marker."""

import io
import re
from collections.abc import Iterator

from PIL.JpegImagePlugin import JpegImageFile

SIGNATURE = b"\xff\xd8\xff"
END_MARKER = b"\xff\xd9"

_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # neither a stuffed byte nor a marker without a segment
_START_OF_FRAME = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_PROGRESSIVE_FRAME = {0xC2, 0xCA}
_START_OF_SCAN = 0xDA


def count_jpeg_pixels(content: bytes) -> int | None:
    """Return width times height from the frame header of the JPEG `content`, or None if it has no frame header."""
    for code, payload in _iterate_segments(content):
        if code in _START_OF_FRAME:
            return int.from_bytes(payload[1:3]) * int.from_bytes(payload[3:5])
    return None


def is_missing_only_end_marker(content: bytes) -> bool:
    """Return whether `content` is a JPEG that contains all of its pixels and is complete once END_MARKER is appended.

    A decoder fills a truncated scan with grey. So the file is also decoded with arbitrary data appended, which
    changes the pixels only if the last scan needed more data.
    """
    if not content.startswith(SIGNATURE) or not _has_all_scans(content):
        return False
    content = content.rstrip(b"\xff")  # half of a marker
    try:
        expected = _decode_pixels(content)
        paddings = map(_create_padding, (b"\xa5\x3c", b"\xff\x00"))
        return all(_decode_pixels(content + padding) == expected for padding in paddings)
    except OSError, SyntaxError, ValueError:
        return False


def _iterate_segments(content: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the marker code and the payload of each segment of the JPEG `content`, up to the end marker."""
    offset = 2
    while (marker := _MARKER.search(content, offset)) and marker[0] != END_MARKER:
        offset = marker.end() + int.from_bytes(content[marker.end() : marker.end() + 2])
        yield marker[0][1], content[marker.end() + 2 : offset]


def _has_all_scans(content: bytes) -> bool:
    """Return whether the scan headers in `content` cover all bits of every coefficient of every component."""
    pending: set[tuple[int, int]] = set()  # (component, coefficient)
    is_progressive = False
    for code, payload in _iterate_segments(content):
        if code in _START_OF_FRAME:
            pending = {(component, index) for component in payload[6::3] for index in range(64)}
            is_progressive = code in _PROGRESSIVE_FRAME
        elif code == _START_OF_SCAN and len(payload) >= 6:
            first, last, approximation = payload[-3:] if is_progressive else (0, 63, 0)
            if not approximation & 0x0F:
                pending -= {(component, index) for component in payload[1:-3:2] for index in range(first, last + 1)}
            if not pending:
                return True
    return False


def _create_padding(pattern: bytes) -> bytes:
    """Return synthetic scan data: `pattern` repeated, then each of the 8 restart markers with further data.

    The markers make the decoder consume the padding even if the file is truncated at a restart boundary.
    """
    return pattern * 16 + b"".join(bytes([0xFF, 0xD0 + index]) + b"\xa5\x3c" * 16 for index in range(8))


def _decode_pixels(content: bytes) -> bytes:
    return JpegImageFile(io.BytesIO(content + END_MARKER)).tobytes()  # unlike OpenCV, Pillow prints no libjpeg warning
