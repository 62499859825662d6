"""pycaffe's `caffe.io`: conversions between protobuf messages, image files and arrays, with BVLC's dtypes."""

import os
from collections.abc import Iterable
from typing import IO

import numpy as np

from caffe.errors import CaffeError, add_error_location
from caffe.formats import arrays
from caffe.formats.arrays import array_to_datum
from caffe.formats.float_images import decode_float_image
from caffe.formats.image_geometry import oversample, resize_image
from caffe.formats.image_headers import MAX_BYTES
from caffe.formats.transformer import Transformer
from caffe.proto import caffe_pb2
from caffe.system.atomic_write import StrPath
from caffe.system.input_files import read_input

__all__ = [
    "Transformer", "array_to_blobproto", "array_to_datum", "arraylist_to_blobprotovector_str", "blobproto_to_array",
    "blobprotovector_str_to_arraylist", "caffe_pb2", "datum_to_array", "load_image", "oversample", "resize_image",
]  # fmt: skip

_LUMINANCE = np.array([0.2125, 0.7154, 0.0721], np.float32)  # scikit-image's weights, which differ from OpenCV's


def blobproto_to_array(blob: caffe_pb2.BlobProto, return_diff: bool = False) -> np.ndarray:
    with add_error_location("blob", ValueError, caught_type=CaffeError):
        return arrays.blob_to_array(blob, return_diff).astype(float)


def array_to_blobproto(arr: np.ndarray, diff: np.ndarray | None = None) -> caffe_pb2.BlobProto:
    return arrays.fill_blob(caffe_pb2.BlobProto(), arr, diff)


def arraylist_to_blobprotovector_str(arraylist: Iterable[np.ndarray]) -> bytes:
    return caffe_pb2.BlobProtoVector(blobs=map(array_to_blobproto, arraylist)).SerializeToString()


def blobprotovector_str_to_arraylist(str: bytes) -> list[np.ndarray]:
    return list(map(blobproto_to_array, caffe_pb2.BlobProtoVector.FromString(str).blobs))


def datum_to_array(datum: caffe_pb2.Datum) -> np.ndarray:
    """Return a writable (channels, height, width) array: uint8 from `datum.data`, or float64 from `float_data`."""
    if datum.encoded:
        raise ValueError("datum.encoded is set; expected raw pixels. Decode datum.data with cv2.imdecode")
    with add_error_location("datum", ValueError, caught_type=CaffeError):
        values = arrays.datum_to_array(datum)
    return values.astype(np.uint8 if values.dtype == np.uint8 else float)


def load_image(filename: StrPath | IO[bytes], color: bool = True) -> np.ndarray:
    """Read an image as float32, without its alpha channel.

    Parameters
    ----------
    filename : str, Path or binary file
    color : bool
        Whether to return RGB or grayscale.

    Returns
    -------
    ndarray of shape (height, width, 3 or 1)
        Unsigned samples are scaled to [0, 1] and signed ones to [-1, 1]. Floating-point samples are not scaled.

    Raises
    ------
    OSError
        If the file cannot be read or decoded, or exceeds the size limits.
    """
    try:
        if isinstance(filename, str | bytes | os.PathLike):
            content = read_input(os.fsdecode(filename), MAX_BYTES, "an image")
        else:
            content = filename.read()
        with add_error_location(filename):
            pixels = decode_float_image(content)
    except CaffeError as error:
        raise OSError(str(error)) from None
    if pixels.ndim == 2:
        return np.repeat(pixels[..., None], 3 if color else 1, axis=2)
    return pixels if color else (pixels @ _LUMINANCE)[..., None]
