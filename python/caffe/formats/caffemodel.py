"""Reading and writing weights files: .caffemodel and .caffemodel.h5."""

import math
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from caffe.errors import CaffeError, add_error_location
from caffe.formats import binary
from caffe.formats.arrays import blob_to_array, fill_blob, get_blob_shape, has_legacy_shape
from caffe.formats.database import INITIAL_WEIGHTS_SEPARATOR, MAX_NOTES_BYTES
from caffe.formats.fingerprints import Fingerprints, build_fingerprint_message, write_hdf5_fingerprints
from caffe.formats.solverstate import is_solverstate
from caffe.formats.wire import find_field, split_field
from caffe.proto import caffe_pb2 as pb
from caffe.system.atomic_write import StrPath


@dataclass(frozen=True)
class StoredBlob:
    """A parameter blob in a weights file."""

    data: np.ndarray
    diff: np.ndarray | None = None
    has_legacy_shape: bool = False  # the shape is left-padded with ones to four axes
    is_shared: bool = False  # owned by an earlier layer; HDF5 files store it only under its owner

    @classmethod
    def from_proto(cls, blob: pb.BlobProto) -> StoredBlob:
        return cls(blob_to_array(blob), has_legacy_shape=has_legacy_shape(blob))

    def matches_shape(self, shape: tuple[int, ...]) -> bool:
        return self.data.shape == ((1,) * (4 - len(shape)) + shape if self.has_legacy_shape else shape)


StoredWeights = dict[str, dict[int, StoredBlob] | None]
LayerWeights = Iterable[tuple[pb.LayerParameter, list[StoredBlob]]]


def read_caffemodel(path: StrPath, layer_names: Container[str]) -> StoredWeights:
    """Read a binary or HDF5 weights file of any Caffe version.

    Parameters
    ----------
    path : path
        The weights file.
    layer_names : container of str
        The layers whose blobs are loaded.

    Returns
    -------
    dict
        For each stored layer that has blobs: its blobs by index, or None if it is not in `layer_names`.

    Raises
    ------
    CaffeError
        If `path` is a solver state, is truncated or has another format.
    """
    if is_solverstate(path):
        raise CaffeError(f"{path} is a solver state, not weights; pass its .caffemodel, or resume with -snapshot")
    return _read_hdf5(path, layer_names) if binary.is_hdf5(path) else _read_binary(path, layer_names)


def _read_binary(path: StrPath, layer_names: Container[str]) -> StoredWeights:
    with binary.open_message(path, "a caffemodel") as content, add_error_location(path):
        # errors="replace" matches the decoding of prototxts.
        layers = {name.decode(errors="replace"): blobs for name, blobs in _iterate_layers(content) if blobs}
        loaded = {name: dict(enumerate(map(_parse_blob, layers[name]))) for name in layers if name in layer_names}
        return {name: loaded.get(name) for name in layers}


def _iterate_layers(content: memoryview) -> Iterator[tuple[bytes, Sequence[memoryview | pb.BlobProto]]]:
    """Yield the name and the blobs of each layer in the serialised net `content`.

    A blob is a view of its serialised bytes if `split_field` can locate it, and otherwise a parsed BlobProto.
    """
    layers, content = split_field(content, pb.StoredNet.LAYER_FIELD_NUMBER)
    v1_layers, content = split_field(content, pb.StoredNet.LAYERS_FIELD_NUMBER)
    net = pb.StoredNet.FromString(bytes(content))
    for serialized in layers:
        blobs, other_fields = split_field(serialized, pb.StoredNet.Layer.BLOBS_FIELD_NUMBER)
        layer = pb.StoredNet.Layer.FromString(bytes(other_fields))
        yield layer.name, blobs or layer.blobs
    yield from ((layer.name, layer.blobs) for layer in net.layer)
    for serialized in v1_layers:
        blobs, other_fields = split_field(serialized, pb.StoredNet.V1Layer.BLOBS_FIELD_NUMBER)
        v1_layer = pb.StoredNet.V1Layer.FromString(bytes(other_fields))
        yield v1_layer.name or v1_layer.layer.name, blobs or v1_layer.blobs or v1_layer.layer.blobs
    for v1_layer in net.layers:
        yield v1_layer.name or v1_layer.layer.name, v1_layer.blobs or v1_layer.layer.blobs


def _parse_blob(blob: memoryview | pb.BlobProto) -> StoredBlob:
    if isinstance(blob, pb.BlobProto):
        return StoredBlob.from_proto(blob)
    chunks, other_fields = split_field(blob, pb.BlobProto.DATA_FIELD_NUMBER)
    header = pb.BlobProto.FromString(bytes(other_fields))
    shape = get_blob_shape(header)
    is_contiguous = len(chunks) == 1 and not (header.data or header.double_data)
    if is_contiguous and len(chunks[0]) == 4 * math.prod(shape) and min(shape, default=0) >= 0:
        values = np.frombuffer(chunks[0], "<f4").astype(np.float32)
        return StoredBlob(values.reshape(shape), has_legacy_shape=has_legacy_shape(header))
    return StoredBlob.from_proto(pb.BlobProto.FromString(bytes(blob)))


def _read_hdf5(path: StrPath, layer_names: Container[str]) -> StoredWeights:
    weights: StoredWeights = {}

    def read_dataset(item_path: str, hdf5_object: object) -> None:
        name, _, index = item_path.rpartition("/")  # a layer name may also contain slashes
        if hasattr(hdf5_object, "shape") and index.isdigit():
            blobs = weights.setdefault(name, {} if name in layer_names else None)
            if blobs is not None:
                blobs[int(index)] = StoredBlob(np.array(hdf5_object, np.float32))

    with binary.open_hdf5(path, "a caffemodel") as file:
        file["data"].visititems(read_dataset)
    return weights


def read_data_notes(path: StrPath) -> bytes:
    """Return the training data's notes from the weights file at `path`, or b"" if it has none."""
    if binary.is_hdf5(path):
        with binary.open_hdf5(path, "a caffemodel") as file:
            return file["data_notes"][()].tobytes() if "data_notes" in file else b""
    with Path(path).open("rb") as file:
        header = memoryview(file.read(2 * MAX_NOTES_BYTES))  # the notes are the first field
    return b"".join(find_field(header, pb.NetParameter.DATA_NOTES_FIELD_NUMBER)[:1])


def append_initial_weights_notes(notes: bytes, weights_path: StrPath) -> bytes:
    """Return the training data's `notes` followed by the notes in `weights_path`, or b"" if `notes` is empty."""
    return notes and (notes + INITIAL_WEIGHTS_SEPARATOR + read_data_notes(weights_path))[:MAX_NOTES_BYTES]


def select_resumed_notes(notes: bytes, weights_path: StrPath) -> bytes:
    """Return the data notes for a run that resumes from the snapshot `weights_path`.

    These are the snapshot's notes, which include those of its initial weights, if they start with the current training
    data's `notes`. Otherwise they are `notes`.
    """
    stored_notes = read_data_notes(weights_path)
    return stored_notes if stored_notes.startswith(notes) else notes


def write_binary_model(path: Path, name: str, layers: LayerWeights, notes: bytes, fingerprints: Fingerprints) -> None:
    """Write the `layers` of the net `name` to `path` as a .caffemodel, with the data's `notes` and `fingerprints`."""
    with path.open("wb") as file:  # one message per layer limits memory use, and protobuf parses them as one
        header = pb.NetParameter(data_notes=notes or None)  # first, so that `read_data_notes` reads only the start
        for part in (header, build_fingerprint_message(fingerprints), pb.NetParameter(name=name)):
            file.write(part.SerializeToString())
        for layer, blobs in layers:
            part = pb.NetParameter(layer=[layer])
            part.layer[0].ClearField("blobs")
            for blob in blobs:
                fill_blob(part.layer[0].blobs.add(), blob.data, blob.diff)
            file.write(part.SerializeToString())


def write_hdf5_model(path: Path, layers: LayerWeights, data_notes: bytes, fingerprints: Fingerprints) -> None:
    """Write `layers` to `path` as a .caffemodel.h5, with `data_notes` and `fingerprints`."""
    with binary.create_hdf5(path) as file:
        data = file.create_group("data")
        file["data_notes"] = np.frombuffer(data_notes, np.uint8)
        write_hdf5_fingerprints(file, fingerprints)
        for layer, blobs in layers:
            for index, blob in enumerate(blobs):
                group = data.require_group(layer.name)
                if not blob.is_shared:
                    group[str(index)] = blob.data
                if blob.diff is not None:
                    file[f"diff/{layer.name}/{index}"] = blob.diff
