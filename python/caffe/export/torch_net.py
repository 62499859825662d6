"""A net as a `torch.nn.Module`, with one submodule per layer that delegates to the layer's `forward`."""

import copy
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from caffe.blob import Blob, Memory, Shape
from caffe.core.graph import UNNAMED_TOP, Graph
from caffe.core.node import Node, infer_layer_shapes
from caffe.core.plan import find_required_nodes
from caffe.errors import add_error_location
from caffe.layer_types import create_layer
from caffe.layer_types.base import Pass, Tensors, require
from caffe.net import Net
from caffe.proto import caffe_pb2 as pb
from caffe.system.runtime import CPU


def to_torch(net: Net, outputs: Iterable[str] | None = None) -> TorchNet:
    """Convert a net to a PyTorch module on the CPU, with a copy of the weights.

    Parameters
    ----------
    net : Net
    outputs : iterable of str, optional
        The blobs to compute; other layers are omitted. The default is the net's outputs.

    Returns
    -------
    TorchNet

    Raises
    ------
    CaffeError
        If `outputs` is empty or names an unknown blob.
    """
    return TorchNet(net.graph, outputs)


class TorchNet(torch.nn.Module):
    """A module that maps the blobs in `input_shapes`, by position or name, to a dict of the blobs in `outputs`."""

    def __init__(self, graph: Graph, outputs: Iterable[str] | None) -> None:
        super().__init__()
        self.outputs = resolve_output_names(graph, outputs)
        self.loss_weights = {name: weight for name in self.outputs if (weight := graph.loss_weights.get(name))}
        self.training = graph.phase == pb.TRAIN
        nodes = find_required_nodes(graph, self.outputs)
        used_blobs = {name for node in nodes for name in node.bottoms}.union(self.outputs)
        data_tops = [top for node in nodes if _is_data_layer(node) for top in node.tops]
        self.input_shapes = {top: graph.blobs[top].shape for top in data_tops if top in used_blobs}
        self._module_names: list[str] = []
        is_trainable = {learnable.blob.values: learnable.spec.lr_mult != 0 for learnable in graph.parameters.learnables}
        owners: dict[Memory, tuple[str, str]] = {}
        for node in nodes:
            if not _is_data_layer(node):
                self._add_layer(node, owners, is_trainable)

    def _add_layer(self, node: Node, owners: dict[Memory, tuple[str, str]], is_trainable: dict[Memory, bool]) -> None:
        layer = TorchLayer(node)
        module_name = re.sub(r"\W", "_", node.name) or node.layer.type
        while hasattr(self, module_name):  # collides with another layer, or with a method such as `type`
            module_name += "_"
        for index, (name, blob) in enumerate(zip(_get_parameter_names(node), node.layer.blobs, strict=True)):
            if blob.values not in owners:
                owners[blob.values] = module_name, name
                values = blob.read().detach().to(CPU, memory_format=torch.contiguous_format, copy=True)
                if not node.layer.is_learned(index):
                    layer.register_buffer(name, values)
                else:
                    layer.register_parameter(name, torch.nn.Parameter(values, is_trainable[blob.values]))
            layer.param_sources.append(owners[blob.values])
        self.add_module(module_name, layer)
        self._module_names.append(module_name)

    @property
    def layers(self) -> list[TorchLayer]:
        return [getattr(self, module_name) for module_name in self._module_names]

    def forward(self, *inputs: Tensor, **named_inputs: Tensor) -> dict[str, Tensor]:
        blobs = dict(zip(self.input_shapes, inputs, strict=False)) | named_inputs
        if blobs.keys() != self.input_shapes.keys() or len(blobs) != len(inputs) + len(named_inputs):
            actual = f"{len(inputs)} positional inputs and the keywords {list(named_inputs)}"
            raise TypeError(f"forward() takes {list(self.input_shapes)}, each exactly once; got {actual}")
        for layer in self.layers:
            # After insert_splits every blob has one consumer, so it can be freed here.
            bottoms = [blobs[name] if name in self.outputs else blobs.pop(name) for name in layer.bottoms]
            tops = layer(*bottoms, params=[getattr(getattr(self, owner), name) for owner, name in layer.param_sources])
            blobs.update(zip(layer.tops, tops if isinstance(tops, tuple) else [tops], strict=True))
        return {name: blobs[name] for name in self.outputs}


def _is_data_layer(node: Node) -> bool:
    return not (node.bottoms or node.layer.blobs)


def resolve_output_names(graph: Graph, outputs: Iterable[str] | None) -> list[str]:
    """Return the blob names `outputs` without duplicates.

    If `outputs` is None, return the outputs and the unnamed losses of `graph`, except the tops of data layers.
    """
    if outputs is None:
        computed_blobs = {top for node in graph.nodes if not _is_data_layer(node) for top in node.tops}
        unnamed_losses = [name for name in graph.blobs if name.startswith(UNNAMED_TOP)]
        outputs = [name for name in graph.outputs if name in computed_blobs] + unnamed_losses
    names = [outputs] if isinstance(outputs, str) else list(dict.fromkeys(outputs))
    require(names, "the list of output blobs is empty; expected at least one output")
    return names


class TorchLayer(torch.nn.Module):
    """A module that runs one Caffe layer.

    A shared parameter is registered in the first layer that uses it, so `TorchNet` passes all parameters to `forward`.
    """

    def __init__(self, node: Node) -> None:
        super().__init__()
        self.spec = copy.deepcopy(node.layer.spec)
        self.location = node.location
        self.pass_count = node.pass_count
        self.bottoms, self.tops = list(node.bottoms), list(node.tops)
        self.param_shapes = [blob.shape for blob in node.layer.blobs]
        self.param_sources: list[tuple[str, str]] = []  # per parameter: (owning module, attribute name)
        self.training = node.layer.training
        self._create_layer()

    def _create_layer(self) -> None:
        self._layer = create_layer(self.spec)
        blobs = {name: Blob() for name in self.bottoms + self.tops}
        self._layer.attach_blobs([blobs[name] for name in self.bottoms], [blobs[name] for name in self.tops])
        self._validated_shapes: list[Shape] | None = None

    def __getstate__(self) -> dict[str, Any]:
        # A Python layer's blobs cannot be pickled, so the copy creates the layer again.
        return super().__getstate__() | ({"_layer": None} if self.spec.type == "Python" else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._layer is None:
            self._create_layer()

    def extra_repr(self) -> str:
        return f"{self.spec.type}: {', '.join(self.bottoms)} -> {', '.join(self.tops)}"

    def forward(self, *bottoms: Tensor, params: Tensors) -> Tensor | tuple[Tensor, ...]:
        layer = self._layer
        layer.training = self.training
        # An eager pass precedes every export, whose symbolic batch size must not be stored or compared.
        is_export = torch.compiler.is_exporting()
        with add_error_location(self.location):
            if not is_export and (shapes := [tuple(bottom.shape) for bottom in bottoms]) != self._validated_shapes:
                self._validated_shapes = None
                infer_layer_shapes(layer, shapes, self.param_shapes)
                self._validated_shapes = shapes
            params = [param.reshape(shape) for param, shape in zip(params, self.param_shapes, strict=True)]
            if is_export and layer.updates_statistics:
                params = [param.clone() for param in params]  # an exported graph has no state to update
            if layer.blobs:  # only a Python layer creates its own blobs
                params = [_BlobParameter.apply(param, blob) for param, blob in zip(params, layer.blobs, strict=True)]
            context = Pass([*bottoms, *params][0].device, self.pass_count)
            tops = layer.forward(self._detach_bottoms(bottoms), params, context)
        if not is_export:
            self.pass_count += 1
        dtype = next((x.dtype for x in (*params, *bottoms) if x.is_floating_point()), None)
        tops = [top.to(dtype) if dtype and top.dtype != dtype else top for top in tops]
        return tops[0] if len(tops) == 1 else tuple(tops)

    def _detach_bottoms(self, bottoms: Tensors) -> Tensors:
        propagate_down = list(self.spec.propagate_down) or [True] * len(bottoms)
        labels = self._layer.label_bottoms
        return [x if propagate_down[index] and index not in labels else x.detach() for index, x in enumerate(bottoms)]


class _BlobParameter(torch.autograd.Function):
    """Connects autograd to a Python layer, which reads a parameter from `blob` and writes its gradient there."""

    @staticmethod
    def forward(ctx: Any, param: Tensor, blob: Blob) -> Tensor:
        ctx.blob = blob
        blob.write(param.detach().clone())
        return param.clone()

    @staticmethod
    def backward(ctx: Any, zeros: Tensor) -> tuple[Tensor, None]:
        gradient = zeros + ctx.blob.read_diff(zeros.device)
        ctx.blob.gradient.clear()
        return gradient, None


def _get_parameter_names(node: Node) -> list[str]:
    if node.layer.type == "BatchNorm":
        # Caffe divides the first two by the third.
        return ["mean_sum", "variance_sum", "weight_sum", "weight", "bias"][: len(node.layer.blobs)]
    if node.layer.type == "BN":
        return ["weight", "bias", "running_mean", "running_var"][: len(node.layer.blobs)]
    if node.layer.type == "Bias" or (node.layer.type in ("Scale", "InnerProduct") and len(node.bottoms) == 2):
        return ["bias"][: len(node.layer.blobs)]
    count = len(node.layer.blobs)
    return ["weight", "bias", *(f"param{index}" for index in range(2, count))][:count]
