"""The layer graph of a net: its layers, blobs and parameters, and the gradient flow."""

import copy
from collections.abc import Iterable, Sequence

import torch

from caffe.blob import Blob
from caffe.core.crop_offsets import compute_crop_offsets
from caffe.core.insert_splits import insert_splits, is_included
from caffe.core.node import Node
from caffe.core.parameters import Parameters
from caffe.errors import CaffeError, add_error_location
from caffe.formats.fingerprints import read_source_fingerprints
from caffe.formats.prototxt import find_layer_lines
from caffe.formats.unknown_names import LAYER_TYPE, UnknownName, format_unknown_names
from caffe.formats.upgrade import read_net
from caffe.layer_types import create_layer
from caffe.layer_types.base import LAYER_TYPES, require
from caffe.layer_types.validation import require_value_count
from caffe.proto import caffe_pb2 as pb
from caffe.system import runtime
from caffe.system.atomic_write import StrPath
from caffe.system.log import logger
from caffe.system.memory import require_memory

UNNAMED_TOP = "(automatic)"


class Graph:
    def __init__(self, net: pb.NetParameter, path: StrPath | None = None, shard: tuple[int, int] = (0, 1)) -> None:
        """Build the layers of `net` that `net.state` includes.

        `path` is used in error messages. `shard` is this process's rank and the world size.
        """
        self.name, self.phase, self.debug_info = net.name, net.state.phase, net.debug_info
        self.nodes: list[Node] = []
        self.blobs: dict[str, Blob] = {}
        self.parameters = Parameters()
        self._path, self._shard = path, shard
        self._line_numbers = find_layer_lines(path) if path else {}
        self._seed = runtime.generate_seed()
        logger.info(f"Initializing net {self.name} ({pb.Phase.Name(self.phase)})")

        layers = [copy.deepcopy(layer) for layer in net.layer if self._is_included(layer, net.state)]
        self._require_known_types(layers)
        with add_error_location(path or "net"):
            require(layers, f"the net has no layers in the {pb.Phase.Name(self.phase)} phase; expected at least 1")
            layers = list(insert_splits(layers))
        for spec in layers:
            self._add_layer(spec)
        self.inputs = [top for node in self.nodes if node.layer.type == "Input" for top in node.tops]
        self.outputs = _find_unconsumed_tops(self.nodes)
        self.data_notes = next(filter(None, (node.layer.data_notes for node in self.nodes)), b"")
        self.data_fingerprints = read_source_fingerprints(layers if self.phase == pb.TRAIN else ())
        _plan_backward(self.nodes, net.force_backward)
        self.loss_weights = {top: w for node in self.nodes for top, w in zip(node.tops, node.loss_weights, strict=True)}
        require_memory(4 * self.parameters.element_count, runtime.CPU, "its parameters")
        outputs = ", ".join(self.outputs)
        logger.info(f"Network initialization done: {self.parameters.element_count:,} parameters; outputs: {outputs}")

    @classmethod
    def from_file(cls, path: StrPath, phase: int, level: int = 0, stages: Iterable[str] = ()) -> Graph:
        net = read_net(path, layer_types=LAYER_TYPES)
        net.state.MergeFrom(pb.NetState(phase=pb.Phase.Name(phase), level=level, stage=stages))
        return cls(net, path)

    def set_seed(self, seed: int) -> None:
        """Set the `seed` of random crops, shuffling and dropout. The seed of the weight fillers is unchanged."""
        for index, node in enumerate(self.nodes):
            node.seed = (seed, index)

    def set_pass_count(self, pass_count: int) -> None:
        """Set every layer's pass counter, which determines its data position and random numbers, to `pass_count`."""
        for node in self.nodes:
            node.pass_count = pass_count

    def reshape(self) -> None:
        """Propagate changed input shapes through the net. As in Caffe, a data layer's tops keep their shapes."""
        for node in self.nodes:
            if not node.bottoms and node.layer.type != "Python":
                continue
            shapes = node.infer_top_shapes([self.blobs[name].shape for name in node.bottoms])
            for name, shape in zip(node.tops, shapes, strict=True):
                if name not in node.external_tops:
                    self.blobs[name].reshape(*shape)

    def _format_location(self, spec: pb.LayerParameter) -> str:
        lines = self._line_numbers.get(spec.name, [])
        prefix = f"{self._path}, line {' or '.join(map(str, lines[:4]))}, " if lines else ""
        return f'{prefix}layer "{spec.name}"'

    def _is_included(self, spec: pb.LayerParameter, state: pb.NetState) -> bool:
        with add_error_location(self._format_location(spec)):
            return is_included(spec, state)

    def _require_known_types(self, layers: Sequence[pb.LayerParameter]) -> None:
        unknown_names = [
            UnknownName(
                LAYER_TYPE, spec.type, LAYER_TYPES, min(self._line_numbers.get(spec.name, []), default=None), spec.name
            )
            for spec in layers
            if spec.type and spec.type not in LAYER_TYPES
        ]
        if unknown_names:
            raise CaffeError(format_unknown_names(self._path or "net", unknown_names))

    def _add_layer(self, spec: pb.LayerParameter) -> None:
        if not spec.HasField("phase"):
            spec.phase = self.phase
        location = self._format_location(spec)
        with add_error_location(location):
            layer = create_layer(spec)
            if spec.type == "AutoCrop" and not spec.crop_param.offset:
                spec.crop_param.offset[:] = compute_crop_offsets(self.nodes, *spec.bottom)
            tops = list(spec.top) or ([f"{UNNAMED_TOP}{len(self.nodes)}"] if layer.is_loss else [])
            require_value_count("loss_weight", spec.loss_weight, (0, len(tops)), "top")
            require_value_count("propagate_down", spec.propagate_down, (0, len(spec.bottom)), "bottom")
            for index, top in enumerate(tops):
                if (top in self.blobs or top in tops[:index]) and spec.bottom[index : index + 1] != [top]:
                    raise CaffeError(f'top "{top}" already has a producer; only an in-place layer may write it again')
        loss_weights = list(spec.loss_weight) or [float(layer.is_loss and index == 0) for index in range(len(tops))]
        seed = self._seed, len(self.nodes)
        node = Node(layer, location, list(spec.bottom), tops, loss_weights, seed=seed, shard=self._shard)
        top_blobs = [self.blobs.setdefault(top, Blob()) for top in tops]
        layer.attach_blobs([self.blobs[name] for name in node.bottoms], top_blobs)
        bottom_shapes = [self.blobs[name].shape for name in node.bottoms]
        top_shapes = node.infer_top_shapes(bottom_shapes)
        with add_error_location(location):
            self.parameters.add_layer(node, bottom_shapes)
            for index, (blob, shape) in enumerate(zip(top_blobs, top_shapes, strict=True)):
                blob.reshape(*shape)
                if initial_value := layer.external_tops.get(index):
                    blob.write(torch.full(shape, float(initial_value)))
        self.nodes.append(node)
        logger.info(f"Setting up {spec.name} ({spec.type}). Top shape: {', '.join(map(str, top_shapes))}")


def _find_unconsumed_tops(nodes: Sequence[Node]) -> list[str]:
    unconsumed: set[str] = set()
    for node in nodes:
        unconsumed = unconsumed.difference(node.bottoms).union(node.layer.spec.top)
    return sorted(unconsumed)


def _plan_backward(nodes: Sequence[Node], force_backward: bool) -> None:
    """Set the gradient flags of `nodes`.

    A layer needs a backward pass if it or an ancestor has trainable parameters, and it contributes to a loss.

    `force_backward` enables the backward pass of every layer.
    """
    needs_gradient: set[str] = set()
    for node in nodes:
        node.propagate_down = list(node.layer.spec.propagate_down) or [name in needs_gradient for name in node.bottoms]
        node.needs_backward = any(node.param_propagate_down) or not needs_gradient.isdisjoint(node.bottoms)
        if node.needs_backward:
            needs_gradient.update(node.tops)

    loss_inputs: set[str] = set()
    skipped_blobs: set[str] = set()
    receives_gradient: set[str] = set()
    for node in reversed(nodes):
        # A consumer's gradient replaces a default loss weight. insert_splits has moved explicit weights to a Split.
        weighted_tops = zip(node.tops, node.loss_weights, strict=True)
        node.loss_weights = [0 if top in receives_gradient else weight for top, weight in weighted_tops]
        receives_gradient.difference_update(node.tops)
        contributes_to_loss = any(node.loss_weights) or not loss_inputs.isdisjoint(node.tops)
        if not contributes_to_loss or (node.needs_backward and skipped_blobs.issuperset(node.tops)):
            node.needs_backward = False
            node.propagate_down = [False] * len(node.bottoms)
        if contributes_to_loss:
            loss_inputs.update(node.bottoms)
        for name, propagates in zip(node.bottoms, node.propagate_down, strict=True):
            (receives_gradient if propagates else skipped_blobs).add(name)

    for node in nodes:
        node.needs_backward |= force_backward
        if force_backward:
            node.param_propagate_down = list(map(node.layer.is_learned, range(len(node.param_propagate_down))))
        node.propagate_down = [
            (propagates or force_backward) and node.needs_backward and index not in node.layer.label_bottoms
            for index, propagates in enumerate(node.propagate_down)
        ]
