"""Serialisation of a solver's weights and update history."""

import zlib

import torch

from caffe.blob import Blob
from caffe.core.graph import Graph
from caffe.core.weights import load_weights, require_binary_model_size, require_distinct_names, to_array, write_weights
from caffe.errors import CaffeError
from caffe.formats.binary import require_binary_size
from caffe.formats.caffemodel import select_resumed_notes
from caffe.formats.solverstate import read_solverstate, write_binary_state, write_hdf5_state
from caffe.proto import caffe_pb2 as pb
from caffe.solvers.snapshot_files import SnapshotFiles, find_snapshot_weights
from caffe.system.atomic_write import StrPath, create_snapshot_directory
from caffe.system.log import logger
from caffe.system.optional_libraries import require_libraries


class Snapshots:
    def __init__(self, settings: pb.SolverParameter, graph: Graph, history: list[Blob], saves_best: bool) -> None:
        self.settings = settings
        self.graph = graph
        self.history = history
        self._best_value_count = graph.parameters.element_count if saves_best else 0
        self.is_hdf5 = settings.snapshot_format == settings.HDF5
        if self.is_hdf5:
            require_libraries("snapshot_format: HDF5", "h5py")
        self._files = SnapshotFiles(settings, saves_best)
        self._restored: tuple[int, int] | None = None  # the iteration, and a checksum of the weights

    def require_writable(self) -> None:
        """Raise CaffeError before training if a snapshot would exceed a size limit or repeat a layer name.

        Also create the directory of `snapshot_prefix`.
        """
        require_binary_size(self._best_value_count, "the best weights", "remove the solver's `# early_stopping:` line")
        require_distinct_names(self.graph)
        if not self.is_hdf5:
            remedy = "add `snapshot_format: HDF5` to the solver"
            require_binary_model_size(self.graph, self.settings.snapshot_diff, remedy)
            value_count = sum(blob.count for blob in self.history) + self._best_value_count
            require_binary_size(value_count, "the solverstate", remedy)
        create_snapshot_directory(self.settings.snapshot_prefix)

    def write_snapshot(self, state: pb.SolverState) -> None:
        """Write the caffemodel and the solverstate of `state.iter`.

        Both files are renamed to their final paths only after both are complete. Raises CaffeError if a parameter is
        not finite.
        """
        for learnable in self.graph.parameters.learnables:
            if not learnable.blob.read().sum().isfinite():
                raise CaffeError(
                    f"{learnable.description} is no longer finite at iteration {state.iter}, so no snapshot was "
                    "written. Training has diverged; reduce base_lr"
                )
        if self._files.is_input(state.iter) and self._restored == (state.iter, self._compute_checksum()):
            logger.info(f"The snapshot of iteration {state.iter} is unchanged since it was restored.")
            return
        self._files.avoid_inputs(state.iter)
        state.learned_net, state_path = self._files.get_paths(state.iter)
        format_name = "HDF5" if self.is_hdf5 else "binary proto"
        with self._files.stage_files([state.learned_net, state_path]) as (temporary_model, temporary_state):
            logger.info(f"Snapshotting to {format_name} file {state.learned_net}")
            write_weights(self.graph, temporary_model, self.is_hdf5, self.settings.snapshot_diff)
            logger.info(f"Snapshotting solver state to {format_name} file {state_path}")
            write_state = write_hdf5_state if self.is_hdf5 else write_binary_state
            write_state(temporary_state, state, (to_array(blob.read()) for blob in self.history))

    def write_best_weights(self) -> None:
        self._files.avoid_inputs(None)
        (path,) = self._files.get_paths(None)
        logger.info(f"Saving the best weights to {path}")
        with self._files.stage_files([path]) as (temporary_path,):
            write_weights(self.graph, temporary_path, self.is_hdf5)

    def read_snapshot(self, path: StrPath) -> pb.SolverState:
        """Load the weights and the update history of the solverstate `path`, and return its remaining fields."""
        state, history = read_solverstate(path)
        sizes = [array.size for array in history]
        if sizes != (expected_sizes := [blob.count for blob in self.history]):
            raise CaffeError(
                f"{path} is truncated or is from another net or solver type: its history blobs have the sizes {sizes}; "
                f"expected {expected_sizes}. To load only the weights, pass its .caffemodel to -weights"
            )
        weights_path: StrPath | None = None
        if state.learned_net:
            weights_path = find_snapshot_weights(path, state)
            if missing_layers := load_weights(self.graph, weights_path).missing:
                raise CaffeError(f"cannot resume: {weights_path} has no weights for {', '.join(missing_layers)}")
            self.graph.data_notes = select_resumed_notes(self.graph.data_notes, weights_path)
        for blob, array in zip(self.history, history, strict=True):
            blob.write(torch.from_numpy(array.reshape(blob.shape)))
        self._files.add_resumed_snapshot(path, weights_path)
        self._restored = state.iter, self._compute_checksum()
        return state

    def _compute_checksum(self) -> int:
        checksum = 0
        for learnable in self.graph.parameters.learnables:
            checksum = zlib.crc32(to_array(learnable.blob.read()).tobytes(), checksum)
        return checksum
