"""pycaffe's Net."""

import itertools
import os
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from caffe.blob import Blob, BlobList
from caffe.core.graph import UNNAMED_TOP, Graph
from caffe.core.weights import LoadReport, load_weights, share_weights, write_weights
from caffe.errors import CaffeError, add_error_location
from caffe.executors.inspecting import Hook, InspectingExecutor
from caffe.formats.prototxt import format_suggestion
from caffe.layer_types.inputs import MemoryData
from caffe.layer_types.python import Python
from caffe.system.atomic_write import StrPath, atomic_path

Arrays = dict[str, Any]  # NumPy arrays by blob name


class Net:
    """A net with its blobs and parameters, as in pycaffe.

    The legacy form `Net(prototxt, caffemodel, phase)` is also accepted.

    Parameters
    ----------
    network_file : str or Path
        The prototxt.
    phase : int
        `caffe.TRAIN` or `caffe.TEST`.
    level : int, optional
    stages : iterable of str, optional
        The net state that the layers' `include` and `exclude` rules are matched against.
    weights : str or Path, optional
        A caffemodel to load.

    Raises
    ------
    CaffeError
        If a file is missing or invalid.
    TypeError
        If `phase` is missing.
    """

    def __init__(
        self,
        network_file: StrPath | Graph,
        phase: int | StrPath | None = None,
        level: int | None = None,
        stages: Iterable[str] | None = None,
        weights: StrPath | None = None,
    ) -> None:
        if isinstance(phase, str | os.PathLike):
            weights, phase, level = phase, level, None
        try:
            if isinstance(network_file, Graph):
                self.graph = network_file
            elif phase is None:
                raise TypeError("Net() needs a phase argument: caffe.TRAIN or caffe.TEST")
            else:
                self.graph = Graph.from_file(network_file, phase, level or 0, stages or ())
            if weights is not None:
                self.copy_from(weights)
        except FileNotFoundError as error:  # pycaffe raises RuntimeError, the base class of CaffeError
            raise CaffeError(f"Could not open file {error.filename}") from None
        self.executor = InspectingExecutor(self.graph)

        nodes = self.graph.nodes
        self.layers = [node.layer.user_layer if isinstance(node.layer, Python) else node.layer for node in nodes]
        self._layer_names = [node.name for node in nodes]
        self.layer_dict = OrderedDict(zip(self._layer_names, self.layers, strict=True))
        self.params: OrderedDict[str, BlobList] = OrderedDict((n.name, n.layer.blobs) for n in nodes if n.layer.blobs)
        self._blob_names = list(map(_get_public_name, self.graph.blobs))
        self.blobs: OrderedDict[str, Blob] = OrderedDict(zip(self._blob_names, self.graph.blobs.values(), strict=True))
        self.blob_loss_weights = OrderedDict(zip(self._blob_names, self.graph.loss_weights.values(), strict=True))
        self.top_names = OrderedDict((node.name, list(map(_get_public_name, node.tops))) for node in nodes)
        self.bottom_names = OrderedDict((node.name, list(node.bottoms)) for node in nodes)
        self.inputs, self.outputs = list(self.graph.inputs), list(self.graph.outputs)
        self._blobs = list(self.graph.blobs.values())
        self._blob_loss_weights = list(self.graph.loss_weights.values())
        self._inputs, self._outputs = self._get_blob_indices(self.inputs), self._get_blob_indices(self.outputs)

    def forward(
        self, blobs: Sequence[str] | None = None, start: str | None = None, end: str | None = None, **inputs: np.ndarray
    ) -> Arrays:
        """Run a forward pass.

        Parameters
        ----------
        blobs : sequence of str, optional
            Additional blobs to return.
        start, end : str, optional
            The first and last layer to run, inclusive.
        **inputs : ndarray
            One batch per input blob. Without them, the blobs' current data is used.

        Returns
        -------
        dict of str to ndarray
            Views of the net's outputs, or of the tops of `end`, and of `blobs`.

        Raises
        ------
        CaffeError
            If `inputs` do not match the net's input names or batch size.
        ValueError
            If `start` or `end` is not a layer name.
        """
        for name, array in self._validate_arrays(inputs, self.inputs, "inputs").items():
            self.blobs[name].data = array
        self.executor.requested_blobs.update(blobs or ())
        self._forward(self._get_layer_index(start, 0), self._get_layer_index(end, len(self.layers) - 1))
        names = self.outputs if end is None else self.top_names[end]
        return {name: self.blobs[name].data for name in [*names, *(blobs or ())]}

    def backward(
        self, diffs: Sequence[str] | None = None, start: str | None = None, end: str | None = None, **tops: np.ndarray
    ) -> Arrays:
        """Run a backward pass, which accumulates the parameters' diffs.

        Parameters
        ----------
        diffs : sequence of str, optional
            Additional blobs whose diffs are returned.
        start, end : str, optional
            The first and last layer to run, inclusive; `start` is the later one in the net.
        **tops : ndarray
            One diff per output blob. Without them, the blobs' current diffs are used.

        Returns
        -------
        dict of str to ndarray
            Views of the diffs of the net's inputs, or of the bottoms of `end`, and of `diffs`.

        Raises
        ------
        CaffeError
            If `tops` do not match the net's output names or batch size.
        ValueError
            If `start` or `end` is not a layer name.
        """
        for name, array in self._validate_arrays(tops, self.outputs, "outputs").items():
            self.blobs[name].diff[...] = array
        self._backward(self._get_layer_index(start, len(self.layers) - 1), self._get_layer_index(end, 0))
        names = self.inputs if end is None else self.bottom_names[end]
        return {name: self.blobs[name].diff for name in [*names, *(diffs or ())]}

    def forward_all(self, blobs: Sequence[str] | None = None, **inputs: Any) -> Arrays:
        """Run `forward` in batches over `inputs` of any length, and return the concatenated outputs and `blobs`."""
        outputs = [_copy_arrays(self.forward(blobs, **batch)) for batch in self._batch(inputs)]
        return _concatenate_batches(outputs, inputs)

    def forward_backward_all(
        self, blobs: Sequence[str] | None = None, diffs: Sequence[str] | None = None, **arrays: Any
    ) -> tuple[Arrays, Arrays]:
        """Run forward and backward passes in batches over the inputs and output diffs in `arrays`.

        Return the concatenated outputs and `blobs`, and the concatenated input diffs and `diffs`.
        """
        inputs = {name: arrays[name] for name in self.inputs if name in arrays}
        tops = {name: arrays[name] for name in self.outputs if name in arrays}
        outputs, gradients = [], []
        for batch, top_diffs in itertools.zip_longest(self._batch(inputs), self._batch(tops), fillvalue=Arrays()):
            outputs.append(_copy_arrays(self.forward(blobs, **batch)))
            gradients.append(_copy_arrays(self.backward(diffs, **top_diffs)))
        return _concatenate_batches(outputs, arrays), _concatenate_batches(gradients, arrays)

    def reshape(self) -> None:
        self.graph.reshape()

    def clear_param_diffs(self) -> None:
        for learnable in self.graph.parameters.learnables:
            learnable.blob.gradient.clear()

    def set_input_arrays(self, data: np.ndarray, labels: np.ndarray) -> None:
        node = self.graph.nodes[0]
        if not isinstance(node.layer, MemoryData):
            raise CaffeError(f"set_input_arrays: the first layer has type {node.layer.type}; expected MemoryData")
        with add_error_location(node.location):
            node.layer.set_arrays(data, labels)

    _set_input_arrays = set_input_arrays

    def copy_from(self, weights: StrPath) -> LoadReport:
        """Load weights by layer name.

        Parameters
        ----------
        weights : str or Path
            A binary or HDF5 caffemodel.

        Returns
        -------
        LoadReport
            The names of the loaded, missing and unused layers.

        Raises
        ------
        CaffeError
            If the file matches no layer, or a parameter's shape differs. The net is then unchanged.
        """
        return load_weights(self.graph, weights)

    load_hdf5 = copy_from

    def share_with(self, other: Net) -> None:
        for net in (self, other):  # a solver may update either net's weights in place
            net.executor.disable_deferred_forward()
        share_weights(self.graph, other.graph)

    def save(self, path: StrPath) -> None:
        with atomic_path(path) as temporary_path:
            write_weights(self.graph, temporary_path, hdf5=False)

    def save_hdf5(self, path: StrPath) -> None:
        with atomic_path(path) as temporary_path:
            write_weights(self.graph, temporary_path, hdf5=True)

    def before_forward(self, hook: Hook) -> None:
        """Register `hook` to be called with the layer index before every layer's forward pass."""
        self.executor.hooks["before_forward"].append(hook)

    def after_forward(self, hook: Hook) -> None:
        self.executor.hooks["after_forward"].append(hook)

    def before_backward(self, hook: Hook) -> None:
        self.executor.hooks["before_backward"].append(hook)

    def after_backward(self, hook: Hook) -> None:
        self.executor.hooks["after_backward"].append(hook)

    # Existing scripts call pycaffe's private methods too, so these have BVLC's names.

    def _forward(self, start: int, end: int) -> float:
        # A loss tensor would take as long as a small net's entire pass.
        return 0.0 if self.executor.try_deferred_forward(start, end) else self.executor.forward(start, end).item()

    def _backward(self, start: int, end: int) -> None:
        self.executor.backward(start, end)

    def _bottom_ids(self, layer: int) -> list[int]:
        return self._get_blob_indices(self.graph.nodes[layer].bottoms)

    def _top_ids(self, layer: int) -> list[int]:
        return self._get_blob_indices(self.graph.nodes[layer].tops)

    def _get_blob_indices(self, names: Iterable[str]) -> list[int]:
        return list(map(list(self.graph.blobs).index, names))

    def _batch(self, arrays: Arrays) -> Iterator[Arrays]:
        """Yield `arrays` in batches of the net's batch size. The last batch is zero-padded."""
        batch_size = next(iter(self.blobs.values())).shape[0]
        for start in range(0, _count_samples(arrays), batch_size):
            batch = {name: np.asarray(array[start : start + batch_size]) for name, array in arrays.items()}
            yield {name: np.pad(x, [(0, batch_size - len(x))] + [(0, 0)] * (x.ndim - 1)) for name, x in batch.items()}

    def _get_layer_index(self, layer_name: str | None, default: int) -> int:
        if layer_name is not None and layer_name not in self._layer_names:
            raise ValueError(f'the net has no layer "{layer_name}".{format_suggestion(layer_name, self._layer_names)}')
        return default if layer_name is None else self._layer_names.index(layer_name)

    def _validate_arrays(self, arrays: Arrays, names: list[str], role: str) -> Arrays:
        if arrays and arrays.keys() != set(names):
            raise CaffeError(f"the keyword arguments {list(arrays)} do not match the net's {role} {names}")
        for name, array in arrays.items():
            shape = self.blobs[name].shape
            if np.shape(array)[:1] != shape[:1]:
                raise CaffeError(f'"{name}" has shape {np.shape(array)}; expected the batch size of blob shape {shape}')
        return arrays


def _get_public_name(blob_name: str) -> str:
    return UNNAMED_TOP if blob_name.startswith(UNNAMED_TOP) else blob_name


def _count_samples(arrays: Arrays) -> int:
    return len(next(iter(arrays.values()), ()))


def _copy_arrays(arrays: Arrays) -> Arrays:
    return {name: np.array(array, ndmin=1) for name, array in arrays.items()}


def _concatenate_batches(batches: list[Arrays], inputs: Arrays) -> Arrays:
    """Concatenate the results in `batches`, and truncate them to the length of `inputs` to remove the padding."""
    if not batches:
        raise CaffeError("the input arrays have 0 samples; expected at least 1")
    return {name: np.concatenate([batch[name] for batch in batches])[: _count_samples(inputs)] for name in batches[0]}
