"""Reading the pixel count from an image header, to enforce size limits before decoding."""

import io
import struct
import threading
import warnings
from typing import BinaryIO

from PIL import Image, TiffImagePlugin

from caffe.errors import CaffeError
from caffe.formats import jpeg

MAX_PIXELS = 120_000_000
MAX_BYTES = 1 << 30
PIXEL_LIMIT_MESSAGE = f"over the limit of {MAX_PIXELS // 1_000_000} million pixels"
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "WEBP", "TIFF", "GIF", "JPEG2000", "AVIF")
_warning_filter_lock = threading.Lock()


def count_pixels(content: bytes) -> float | None:
    """Return width times height of the encoded image `content`, or None if its header is not recognised."""
    # Training parses a JPEG or PNG header for every sample, and Pillow would hold the GIL longer than decoding takes.
    if content.startswith(jpeg.SIGNATURE):
        return jpeg.count_jpeg_pixels(content)
    if content.startswith(_PNG_SIGNATURE) and content[12:16] == b"IHDR":
        return int.from_bytes(content[16:20]) * int.from_bytes(content[20:24])
    return count_file_pixels(io.BytesIO(content))


def count_file_pixels(file: BinaryIO) -> float | None:
    """Return width times height from the image header in `file`, or None if the header is not recognised."""
    with _warning_filter_lock, warnings.catch_warnings(action="ignore"):
        Image.init()
        try:
            if file.read(4) in TIFF_SIGNATURES:
                return _count_tiff_pixels(file)
            with Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN]) as header:
                return header.width * header.height
        except Image.DecompressionBombError:
            return float("inf")
        except OSError, ValueError, RuntimeError, LookupError, TypeError, SyntaxError, OverflowError, struct.error:
            return None


def _count_tiff_pixels(file: BinaryIO) -> int | None:
    """Return width times height from the tags of the TIFF `file`, or None if they are not integers.

    The tags are read directly, because `Image.open` rejects sample formats that OpenCV decodes.
    """
    file.seek(0)
    header = file.read(16)
    tags = TiffImagePlugin.ImageFileDirectory_v2(header if b"+" in header[:4] else header[:8])
    file.seek(tags.next)
    tags.load(file)
    width, height = tags[TiffImagePlugin.IMAGEWIDTH], tags[TiffImagePlugin.IMAGELENGTH]
    return width * height if isinstance(width, int) and isinstance(height, int) else None


def require_pixel_limit(content: bytes) -> None:
    """Raise CaffeError if the header of the encoded image `content` declares more than MAX_PIXELS pixels."""
    if (pixel_count := count_pixels(content) or 0) > MAX_PIXELS:
        raise CaffeError(f"the image is {PIXEL_LIMIT_MESSAGE}: its header declares {pixel_count:,}")
