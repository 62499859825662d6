"""Decoding image files and database records."""

import cv2
import numpy as np
from google.protobuf.message import DecodeError

from caffe.errors import CaffeError, add_error_location
from caffe.formats import jpeg
from caffe.formats.arrays import datum_to_array
from caffe.formats.image_headers import MAX_BYTES, require_pixel_limit
from caffe.proto import caffe_pb2 as pb
from caffe.system.atomic_write import StrPath
from caffe.system.input_files import read_input


def decode_image(content: bytes, color: bool | None) -> np.ndarray:
    """Return the encoded image `content` as a uint8 array of shape (height, width, channels).

    The channels are BGR if `color` is True, greyscale if it is False, and as stored if it is None.
    """
    flag = cv2.IMREAD_UNCHANGED if color is None else cv2.IMREAD_COLOR if color else cv2.IMREAD_GRAYSCALE
    require_pixel_limit(content)
    image = decode_with_opencv(content, flag)
    if image is None:
        raise CaffeError(f"not an image in a supported format, or corrupt (it starts with {content[:8]!r})")
    if image.dtype != np.uint8:
        raise CaffeError(f"the image has dtype {image.dtype}; expected uint8. Set force_color or force_gray")
    return np.atleast_3d(image)


def decode_with_opencv(content: bytes, flag: int) -> np.ndarray | None:
    """Return `cv2.imdecode(content, flag)`, or None if decoding fails.

    A JPEG that lacks only its end marker is decoded too; one with truncated pixel data is not.
    """
    try:
        image = cv2.imdecode(np.frombuffer(content, np.uint8), flag)
        if image is None and jpeg.is_missing_only_end_marker(content):
            image = cv2.imdecode(np.frombuffer(content + jpeg.END_MARKER, np.uint8), flag)
    except cv2.error:  # an empty file, or a size that OpenCV rejects
        return None
    return image


def decode_record(key: bytes, serialized_datum: bytes, color: bool | None) -> tuple[np.ndarray, pb.Datum]:
    """Return the (channels, height, width) image and the Datum parsed from `serialized_datum`.

    `key` identifies the record in error messages, and `color` is passed to `decode_image`.
    """
    with add_error_location(f"record {key.decode(errors='replace')}"):
        try:
            datum = pb.Datum.FromString(serialized_datum)
        except DecodeError as error:
            raise CaffeError(f"not a Datum message ({len(serialized_datum):,} bytes): {error}") from None
        image = decode_image(datum.data, color).transpose(2, 0, 1) if datum.encoded else datum_to_array(datum)
    return image, datum


def read_image(path: StrPath, color: bool, height: int = 0, width: int = 0) -> np.ndarray:
    """Return the image file `path` as a uint8 array of shape (height, width, channels), as Caffe reads it.

    The channels are BGR if `color` is true, and otherwise greyscale. If `height` and `width` are both nonzero, the
    image is resized to them by bilinear interpolation.
    """
    content = read_input(path, MAX_BYTES, "an image")
    with add_error_location(path):
        image = decode_image(content, color)
    return np.atleast_3d(cv2.resize(image, (width, height))) if height and width else image
