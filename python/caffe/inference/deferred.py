"""pycaffe's forward pass on fused operations. Intermediate blobs are computed lazily, when they are read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from caffe.blob import Memory, Shape
from caffe.core.graph import Graph
from caffe.core.node import Node
from caffe.inference.kernels import create_kernel
from caffe.inference.ops import SHAPE_CACHE_SIZE, Kernel, OpGraph, freeze_node, fuse_layers
from caffe.inference.program import Program, is_small_graph
from caffe.system.float32 import use_ieee_float32

if TYPE_CHECKING:
    from caffe.inference.small_program import SmallProgram

SMALL_PROGRAM_DELAY = 16  # passes; loading numba takes a fraction of a second, which a few passes would not recover


class DeferredForward:
    """The forward pass of a graph whose layers are all pure, and whose weights no solver updates in place."""

    def __init__(self, graph: Graph, device: torch.device, requested_blobs: set[str]) -> None:
        """Initialize the caches for running `graph` on `device`.

        The name of each blob that the caller reads is added to `requested_blobs`; later passes compute those eagerly.
        """
        self.device, self._graph, self._requested_blobs = device, graph, requested_blobs
        self._params = [node.layer.blobs for node in graph.nodes if node.layer.blobs]
        # A snapshot of the layers' weights, with the kernels and passes that were built from it.
        self.nodes: list[Node] = []
        self._versions: list[int] | None = None
        self._frozen_nodes: dict[tuple[object, ...], Node] = {}
        self._kernels: dict[tuple[Node, ...], Kernel | None] = {}
        self._passes: dict[int, _Pass] = {}  # by layer count

    def run(self, layer_count: int) -> bool:
        """Run the first `layer_count` layers and return True.

        Return False without running them if a live NumPy view could modify the weights.
        """
        if not self._refresh_weights():
            return False
        if layer_count not in self._passes:
            self._passes[layer_count] = _Pass(self._graph, self.nodes[:layer_count], self.device, self._requested_blobs)
        self._passes[layer_count].run(self)
        return True

    def _refresh_weights(self) -> bool:
        """Update the frozen copies of the layers whose weights changed, and return True.

        Return False if a parameter has a live NumPy view, because writes through a view cannot be detected.
        """
        versions = [blob.values.version for blobs in self._params for blob in blobs]
        if versions == self._versions:
            return True
        if any(blob.values.has_live_view for blobs in self._params for blob in blobs):
            return False
        keys = {node: (node, *(blob.values.version for blob in node.layer.blobs)) for node in self._graph.nodes}
        previous = self._frozen_nodes
        self._frozen_nodes = {key: previous.get(key) or freeze_node(node, self.device) for node, key in keys.items()}
        self.nodes = list(self._frozen_nodes.values())
        self._versions = versions
        self._passes.clear()
        current_nodes = set(self.nodes)
        self._kernels = {nodes: kernel for nodes, kernel in self._kernels.items() if current_nodes.issuperset(nodes)}
        return True

    def assign_kernels(self, op_graph: OpGraph) -> None:
        for op in op_graph.ops:
            if (nodes := (op.node, *op.affines)) not in self._kernels:
                self._kernels[nodes] = create_kernel(op, self.device, torch.float32)
            op.kernel = self._kernels[nodes]


class _Pass:
    """A forward pass through `nodes`, which are frozen copies of the first layers of `graph`.

    Its per-pass work avoids PyTorch calls and set operations, which would take longer than a small net's arithmetic.
    """

    def __init__(self, graph: Graph, nodes: list[Node], device: torch.device, requested_blobs: set[str]) -> None:
        self._nodes, self._device, self._requested_blobs = nodes, device, requested_blobs
        blobs = {name: graph.blobs[name] for node in nodes for name in node.tops}
        self._blobs = list(blobs.values())
        self._input_names = [name for node in nodes for name in node.external_tops]
        self._inputs = [blobs[name] for name in self._input_names]
        # The shapes of these blobs are known only after a pass, so every pass computes them.
        self._dynamic_blobs = [name for node in nodes if node.layer.has_dynamic_shape for name in node.tops]
        self._infer_shapes = lru_cache(SHAPE_CACHE_SIZE)(partial(_infer_blob_shapes, graph.nodes[: len(nodes)]))
        # Blobs that share storage are written once, under the first of their names.
        owners = {blob.values: name for name, blob in reversed(blobs.items())}
        self._owner_names = {name: owners[blob.values] for name, blob in blobs.items()}
        self._returned_blobs = {*graph.outputs, *nodes[-1].tops, *self._dynamic_blobs}
        computed_blobs = {name for node in nodes if node.bottoms for name in node.tops}
        self._memories = {name: memory for memory, name in owners.items() if name in computed_blobs}
        # The following depend on `requested_blobs`, which only grows.
        self._request_count = -1
        self._outputs: dict[str, Memory] = {}
        self._lazy_memories = self._memories
        self._programs: _Programs | None = None

    def run(self, executor: DeferredForward) -> None:
        for name, memory in self._lazy_memories.items():
            if memory.has_live_view:
                self._requested_blobs.add(name)
        if self._programs is None or len(self._requested_blobs) != self._request_count:
            self._programs = self._select_outputs(executor)
        input_shapes = tuple([blob.shape for blob in self._inputs])
        shapes = self._infer_shapes(input_shapes)
        inputs: Sequence[Tensor | np.ndarray]
        if small_program := self._programs.get_small_program(input_shapes):
            inputs, arrays = small_program([blob.values.read_array(blob.shape) for blob in self._inputs], input_shapes)
            self._reshape_blobs(shapes)
            for memory, array in zip(self._outputs.values(), arrays, strict=True):
                memory.write_array(array)
        else:
            inputs = tensors = [blob.read_unaliased(self._device) for blob in self._inputs]
            tops = dict(zip(self._outputs, self._programs.general_program(tensors), strict=True))
            if self._dynamic_blobs:
                computed_shapes = [(name, tuple(tops[name].shape)) for name in self._dynamic_blobs]
                shapes = self._infer_shapes(input_shapes, *computed_shapes)
            self._reshape_blobs(shapes)
            for name, memory in self._outputs.items():
                memory.write(tops[name])
        replay = _Replay(self._nodes, self._input_names, inputs, input_shapes, self._device, self._requested_blobs)
        for name, memory in self._lazy_memories.items():
            memory.defer_write(partial(replay.compute_blob, name))

    def _select_outputs(self, executor: DeferredForward) -> _Programs:
        """Divide the blobs into those that a pass computes and lazy ones, and return the programs for the former."""
        required_blobs = set(map(self._owner_names.get, self._returned_blobs | self._requested_blobs))
        outputs = {name: memory for name, memory in self._memories.items() if name in required_blobs}
        programs = self._programs
        if programs is None or outputs != self._outputs:
            op_graph = fuse_layers(self._nodes, list(outputs))
            executor.assign_kernels(op_graph)
            programs = _Programs(op_graph, self._device)
        self._request_count = len(self._requested_blobs)
        self._outputs = outputs
        self._lazy_memories = {name: memory for name, memory in self._memories.items() if name not in outputs}
        return programs

    def _reshape_blobs(self, shapes: list[Shape]) -> None:
        if [blob.shape for blob in self._blobs] != shapes:
            for blob, shape in zip(self._blobs, shapes, strict=True):
                if blob.shape != shape:
                    blob.reshape(*shape)


class _Programs:
    """The two implementations of `op_graph` on `device`."""

    def __init__(self, op_graph: OpGraph, device: torch.device) -> None:
        self.general_program = Program(op_graph, device, torch.float32)
        self._op_graph = op_graph
        self._is_cpu = device.type == "cpu"
        self._is_small = lru_cache(SHAPE_CACHE_SIZE)(partial(is_small_graph, op_graph))
        self._small_pass_count = 0
        self._small_program: SmallProgram | None = None

    def get_small_program(self, input_shapes: tuple[Shape, ...]) -> SmallProgram | None:
        """Count a pass with `input_shapes`, and return the SmallProgram if it should run that pass."""
        if not (self._is_cpu and self._is_small(input_shapes)):
            return None
        if self._small_program is None:
            self._small_pass_count += 1
            if self._small_pass_count > SMALL_PROGRAM_DELAY:
                from caffe.inference.small_program import SmallProgram  # slow to load

                self._small_program = SmallProgram(self._op_graph)
        return self._small_program


def _infer_blob_shapes(
    nodes: list[Node], input_shapes: tuple[Shape, ...], *computed_shapes: tuple[str, Shape]
) -> list[Shape]:
    """Return the top shapes of `nodes` for `input_shapes`, in the order in which the blobs are first written.

    `computed_shapes` holds the names and shapes of the blobs whose shapes depend on values.
    """
    overrides = dict(computed_shapes)
    shapes: dict[str, Shape] = {}
    remaining_shapes = iter(input_shapes)
    for node in nodes:
        bottoms = [shapes[name] for name in node.bottoms]
        tops = [next(remaining_shapes) for _ in node.external_tops] or node.infer_top_shapes(bottoms)
        shapes.update((name, overrides.get(name, top)) for name, top in zip(node.tops, tops, strict=True))
    return list(shapes.values())


@dataclass(slots=True)
class _Replay:
    """The inputs and weights of a pass, from which it can be recomputed layer by layer."""

    nodes: list[Node]
    input_names: list[str]
    inputs: Sequence[Tensor | np.ndarray]
    input_shapes: tuple[Shape, ...]
    device: torch.device
    requested_blobs: set[str]
    blobs: dict[str, Tensor] | None = None

    def compute_blob(self, name: str) -> Tensor:
        self.requested_blobs.add(name)
        if self.blobs is None:
            tensors = map(torch.reshape, map(torch.as_tensor, self.inputs), self.input_shapes)
            blobs = dict(zip(self.input_names, tensors, strict=True))
            for node in self.nodes:
                bottoms = [blobs[bottom] for bottom in node.bottoms + node.external_tops]
                with use_ieee_float32(self.device):
                    blobs.update(zip(node.tops, node.run(bottoms, self.device, torch.float32)[0], strict=True))
            self.nodes = []
            self.blobs = blobs  # set last, so that an interrupted replay can restart
        return self.blobs[name]
