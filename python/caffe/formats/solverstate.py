"""Reading and writing solver states: .solverstate and .solverstate.h5."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from caffe.errors import CaffeError, add_error_location
from caffe.formats import binary
from caffe.formats.arrays import blob_to_array, fill_blob
from caffe.proto import caffe_pb2 as pb
from caffe.system.atomic_write import StrPath

CONTINUATION_VERSION = 1
_KIND = "a solver state"


def is_solverstate(path: StrPath) -> bool:
    if binary.is_hdf5(path):
        with binary.open_hdf5(path, "a Caffe file") as file:
            return "history" in file
    with Path(path).open("rb") as file:
        return file.read(1) == b"\x08"  # the tag of field 1 as a varint (`iter`); a net's field 1 is a string


def read_solverstate(path: StrPath) -> tuple[pb.SolverState, list[np.ndarray]]:
    """Return the SolverState in the binary or HDF5 file `path`, without its history, and the history arrays."""
    if not is_solverstate(path):
        raise CaffeError(f"{path} is not {_KIND}. To start from a .caffemodel, use -weights instead of -snapshot")
    state, history = _read_hdf5(path) if binary.is_hdf5(path) else _read_binary(path)
    if state.continuation.version > CONTINUATION_VERSION:
        raise CaffeError(
            f"{path} was written by a later version of this package (format {state.continuation.version}; "
            f"expected at most {CONTINUATION_VERSION}); upgrade to resume from it"
        )
    return state, history


def _read_binary(path: StrPath) -> tuple[pb.SolverState, list[np.ndarray]]:
    state = binary.read_message(path, pb.SolverState(), _KIND)
    with add_error_location(path):
        history = [blob_to_array(blob) for blob in state.history]
    state.ClearField("history")
    return pb.SolverState.FromString(state.SerializeToString()), history  # a copy, as ClearField frees no memory


def _read_hdf5(path: StrPath) -> tuple[pb.SolverState, list[np.ndarray]]:
    with binary.open_hdf5(path, _KIND) as file:
        state = pb.SolverState(iter=file["iter"][()].item(), current_step=file["current_step"][()].item())
        if "learned_net" in file:
            state.learned_net = file["learned_net"][()].decode()
        if "continuation" in file:
            state.continuation.ParseFromString(file["continuation"][()].tobytes())
        return state, [np.array(file["history"][str(index)], np.float32) for index in range(len(file["history"]))]


def write_binary_state(path: Path, state: pb.SolverState, history: Iterable[np.ndarray]) -> None:
    """Write `state` and the `history` arrays to `path` as a binary .solverstate.

    Each array is serialised as a separate message to limit memory use; protobuf merges them when it parses the file.
    """
    with path.open("wb") as file:
        file.write(state.SerializeToString())
        for array in history:
            part = pb.SolverState()
            fill_blob(part.history.add(), array)
            file.write(part.SerializeToString())


def write_hdf5_state(path: Path, state: pb.SolverState, history: Iterable[np.ndarray]) -> None:
    with binary.create_hdf5(path) as file:
        file["iter"] = np.array([state.iter], np.int32)
        file["current_step"] = np.array([state.current_step], np.int32)
        file["learned_net"] = np.array(state.learned_net.encode() + b"\0")  # Caffe reads a fixed-length C string
        file["continuation"] = np.frombuffer(state.continuation.SerializeToString(), np.uint8)
        group = file.create_group("history")
        for index, array in enumerate(history):
            group[str(index)] = array
