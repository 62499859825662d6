"""Conversion between NumPy arrays and BlobProto or Datum messages."""

import math

import numpy as np

from caffe.errors import CaffeError, add_error_location
from caffe.formats.binary import read_message
from caffe.proto import caffe_pb2 as pb
from caffe.system.atomic_write import StrPath

_LEGACY_AXES = ("num", "channels", "height", "width")
_RAW_DTYPES = {pb.BlobProto.DOUBLE: "<f8", pb.BlobProto.FLOAT: "<f4", pb.BlobProto.FLOAT16: "<f2"}


def has_legacy_shape(blob: pb.BlobProto) -> bool:
    return any(blob.HasField(axis) for axis in _LEGACY_AXES)


def get_blob_shape(blob: pb.BlobProto) -> tuple[int, ...]:
    return tuple(getattr(blob, axis) for axis in _LEGACY_AXES) if has_legacy_shape(blob) else tuple(blob.shape.dim)


def pad_to_four_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the legacy (num, channels, height, width) of `shape`, whose missing trailing axes have size 1."""
    return (*shape, *[1] * (4 - len(shape)))


def blob_to_array(blob: pb.BlobProto, diff: bool = False) -> np.ndarray:
    """Return the data of `blob`, or its diff if `diff` is true, as a float32 array."""
    values = np.array((blob.double_diff or blob.diff) if diff else (blob.double_data or blob.data), np.float32)
    if blob.HasField("raw_data_type") and not diff and not values.size:
        dtype = np.dtype(_RAW_DTYPES[blob.raw_data_type])
        raw_data = blob.raw_data
        values = np.frombuffer(raw_data, dtype, len(raw_data) // dtype.itemsize).astype(np.float32)
    shape = get_blob_shape(blob)
    if values.size != math.prod(shape) or min(shape, default=0) < 0:
        raise CaffeError(f"the blob has {values.size} values and shape {shape}; expected sizes >= 0 with that product")
    return values.reshape(shape)


def fill_blob(blob: pb.BlobProto, values: np.ndarray, diff: np.ndarray | None = None) -> pb.BlobProto:
    """Store `values`, their shape and the optional gradient `diff` in the empty `blob`, and return `blob`."""
    packed = pb.PackedBlob(data=np.asarray(values, "<f4").tobytes())
    if diff is not None:
        packed.diff = np.asarray(diff, "<f4").tobytes()
    blob.MergeFromString(packed.SerializeToString())
    blob.shape.SetInParent()
    blob.shape.dim.extend(values.shape)
    return blob


def read_blob(path: StrPath) -> np.ndarray:
    """Return the array in the .binaryproto file at `path`, such as a mean image."""
    blob = read_message(path, pb.BlobProto(), "a binaryproto blob")
    with add_error_location(path):
        return blob_to_array(blob)


def array_to_datum(arr: np.ndarray, label: int | None = None) -> pb.Datum:
    """Return a Datum with the pixels `arr` and the class `label`.

    Parameters
    ----------
    arr : ndarray of shape (channels, height, width)
        uint8 values are stored in `data`, and any other type in `float_data`.
    label : int, optional
        The class label.

    Returns
    -------
    Datum

    Raises
    ------
    ValueError
        If `arr` does not have 3 axes.
    """
    if arr.ndim != 3:
        raise ValueError(f"arr has shape {arr.shape}; expected (channels, height, width)")
    datum = pb.Datum(channels=arr.shape[0], height=arr.shape[1], width=arr.shape[2], label=label)
    if arr.dtype == np.uint8:
        datum.data = arr.tobytes()
    else:
        datum.float_data.extend(arr.ravel().astype(float).tolist())
    return datum


def datum_to_array(datum: pb.Datum) -> np.ndarray:
    """Return the (channels, height, width) array of the unencoded `datum`. A uint8 array is read-only."""
    data = datum.data
    values = np.frombuffer(data, np.uint8) if data else np.array(datum.float_data, np.float32)
    shape = (datum.channels, datum.height, datum.width)
    if values.size != math.prod(shape) or min(shape) <= 0:
        raise CaffeError(f"the Datum has {values.size} values and shape {shape}; expected sizes > 0 with that product")
    return values.reshape(shape)
