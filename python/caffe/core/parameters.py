"""The parameters of a net: their creation, initialization and sharing by name."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from caffe.blob import Blob, Shape
from caffe.core.node import Node
from caffe.errors import CaffeError
from caffe.formats.caffemodel import StoredBlob
from caffe.layer_types.base import Layer, Parameter, Pass
from caffe.layer_types.fillers import create_filled_tensor, validate_filler
from caffe.proto import caffe_pb2 as pb
from caffe.system.memory_format import to_channels_last
from caffe.system.runtime import CPU


@dataclass(eq=False)
class LearnableParameter:
    """A parameter that the solver updates. Layers that share a parameter reference the same instance."""

    blob: Blob
    description: str
    spec: pb.ParamSpec
    is_matrix: bool = False  # a linear map between feature spaces


class Parameters:
    def __init__(self) -> None:
        self.learnables: list[LearnableParameter] = []
        self._by_name: dict[str, LearnableParameter] = {}

    @property
    def element_count(self) -> int:
        return sum(learnable.blob.count for learnable in self.learnables)

    def add_layer(self, node: Node, bottom_shapes: list[Shape]) -> None:
        layer = node.layer
        for index, parameter in enumerate(layer.parameters(bottom_shapes)):
            validate_filler(parameter.filler, parameter.shape)
            initializer = partial(_initialize_parameter, parameter, (*node.seed, index + 1))
            layer.blobs.append(Blob(parameter.shape, initializer))
        if layer.spec.blobs:  # weights embedded in the prototxt
            stored_blobs = dict(enumerate(map(StoredBlob.from_proto, layer.spec.blobs)))
            for blob, stored_blob in match_stored_blobs(layer, stored_blobs):
                copy_stored_blob(blob, stored_blob)
        specs = list(layer.spec.param)
        if len(specs) > len(layer.blobs):
            raise CaffeError(f"the layer has {len(specs)} `param` entries; expected at most {len(layer.blobs)}")
        specs += [pb.ParamSpec() for _ in range(len(layer.blobs) - len(specs))]
        for index, spec in enumerate(specs):
            if not layer.is_learned(index):
                spec.lr_mult = 0
        node.param_propagate_down = [spec.lr_mult != 0 for spec in specs]
        for index, (blob, spec) in enumerate(zip(layer.blobs, specs, strict=True)):
            if spec.name in self._by_name:
                _share_parameter(self._by_name[spec.name], blob, spec)
                continue
            is_matrix = len(blob.shape) > 1 and not layer.label_bottoms  # excludes per-class tables
            learnable = LearnableParameter(blob, f'parameter {index} of layer "{node.name}"', pb.ParamSpec(), is_matrix)
            learnable.spec.CopyFrom(spec)
            self.learnables.append(learnable)
            if spec.name:
                self._by_name[spec.name] = learnable


def _initialize_parameter(parameter: Parameter, seed: tuple[int, ...]) -> Tensor:
    # On the CPU and as rank 0, so that every device and process starts from the same weights.
    generator = Pass(CPU, seed=seed).create_generator()
    return to_channels_last(create_filled_tensor(parameter.filler, parameter.shape, generator))


def _share_parameter(owner: LearnableParameter, blob: Blob, spec: pb.ParamSpec) -> None:
    expected = owner.blob
    if not (blob.count == expected.count if spec.share_mode == spec.PERMISSIVE else blob.shape == expected.shape):
        problem = f'shared param "{spec.name}" has shape {blob.shape}'
        raise CaffeError(f"{problem}; expected {expected.shape}, as in {owner.description}")
    for field in filter(spec.HasField, ("lr_mult", "decay_mult")):
        value, owner_value = getattr(spec, field), getattr(owner.spec, field)
        if owner.spec.HasField(field) and value != owner_value:
            problem = f'shared param "{spec.name}" has {field} {value:g}'
            raise CaffeError(f"{problem}; expected {owner_value:g}, as in {owner.description}")
        setattr(owner.spec, field, value)
    blob.values, blob.gradient = owner.blob.values, owner.blob.gradient


def match_stored_blobs(layer: Layer, stored_blobs: dict[int, StoredBlob]) -> list[tuple[Blob, StoredBlob]]:
    """Return (blob, stored blob) pairs that match the parameters of `layer` with `stored_blobs` by index.

    Raises CaffeError if an index of `stored_blobs` is out of range, or if the shapes of a pair differ.
    """
    blobs = layer.blobs
    if max(stored_blobs) >= len(blobs):
        raise CaffeError(f"the stored layer has {max(stored_blobs) + 1} parameters; expected {len(blobs)}")
    for index, stored_blob in stored_blobs.items():
        is_reshapable = layer.reshapes_stored_blobs and stored_blob.data.size == blobs[index].count
        if not (is_reshapable or stored_blob.matches_shape(blobs[index].shape)):
            problem = f"parameter {index} has shape {stored_blob.data.shape} in the file; expected {blobs[index].shape}"
            raise CaffeError(f"{problem}. To train this layer from scratch, rename it")
    return [(blobs[index], stored_blob) for index, stored_blob in stored_blobs.items()]


def copy_stored_blob(blob: Blob, stored_blob: StoredBlob) -> None:
    blob.write(to_channels_last(torch.from_numpy(stored_blob.data.reshape(blob.shape))))
