"""Fingerprints of training data: opaque bytes that are copied from a data source into every caffemodel trained on it.

A net has one entry per source that it was trained on, including the sources of its initial weights.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from caffe.formats import binary
from caffe.formats.database import FINGERPRINTS_FILE, read_metadata_file
from caffe.formats.wire import find_field
from caffe.proto import caffe_pb2 as pb
from caffe.system.atomic_write import StrPath

MAX_FINGERPRINT_BYTES = 256 << 20
UNKNOWN_DATA = b""  # the entry of a source, or of initial weights, without fingerprints
HDF5_DATASET = "data_fingerprints"
_TYPES_WITHOUT_DATA = ("ContinuationIndicator", "DummyData", "Input", "Parameter")

Fingerprints = tuple[bytes, ...]


def merge_fingerprints(*entry_groups: Iterable[bytes]) -> Fingerprints:
    """Return the distinct fingerprint entries of all `entry_groups` as a sorted tuple."""
    return tuple(sorted({entry for group in entry_groups for entry in group}))


def read_source_fingerprints(layers: Iterable[pb.LayerParameter]) -> Fingerprints:
    """Return the distinct fingerprint entries of the sources that the data layers in `layers` read."""
    sources = (layer for layer in layers if not layer.bottom and layer.type not in _TYPES_WITHOUT_DATA)
    return merge_fingerprints(map(_read_layer_fingerprints, sources))


def _read_layer_fingerprints(layer: pb.LayerParameter) -> bytes:
    directories = {"Data": Path(layer.data_param.source), "ImageData": Path(layer.image_data_param.source).parent}
    if layer.type not in directories:
        return UNKNOWN_DATA
    return read_metadata_file(directories[layer.type] / FINGERPRINTS_FILE, MAX_FINGERPRINT_BYTES) or UNKNOWN_DATA


def read_data_fingerprints(path: StrPath) -> Fingerprints:
    """Return the fingerprint entries of the binary or HDF5 caffemodel `path`, or (UNKNOWN_DATA,) if it has none."""
    if binary.is_hdf5(path):
        with binary.open_hdf5(path, "a caffemodel") as file:
            serialized = file[HDF5_DATASET][()].tobytes() if HDF5_DATASET in file else b""
            entries = list(pb.NetParameter.FromString(serialized).data_fingerprints)
    else:
        with binary.open_message(path, "a caffemodel") as content:
            entries = [bytes(entry) for entry in find_field(content, pb.NetParameter.DATA_FINGERPRINTS_FIELD_NUMBER)]
    return merge_fingerprints(entries or [UNKNOWN_DATA])


def build_fingerprint_message(fingerprints: Fingerprints) -> pb.NetParameter:
    """Return a NetParameter that contains only `fingerprints`. It is empty if every entry is UNKNOWN_DATA."""
    return pb.NetParameter(data_fingerprints=fingerprints if any(fingerprints) else ())


def write_hdf5_fingerprints(file: Any, fingerprints: Fingerprints) -> None:
    """Write `fingerprints` to `file`, an HDF5 caffemodel open for writing, unless every entry is UNKNOWN_DATA."""
    if serialized := build_fingerprint_message(fingerprints).SerializeToString():
        file[HDF5_DATASET] = np.frombuffer(serialized, np.uint8)
