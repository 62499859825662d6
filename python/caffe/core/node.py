"""A node of the layer graph: a layer, its connections, and the forward computation that all executors share."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from caffe.blob import Blob, Shape
from caffe.errors import CaffeError, add_error_location
from caffe.layer_types.base import Layer, Pass, PrecisionPolicy, Shapes, Tensors, active_tracer
from caffe.system.memory_format import to_channels_last

ParameterLeaves = list[tuple[Blob, Tensor]]  # trainable parameters, with their autograd leaf tensors


@dataclass(eq=False)
class Node:
    layer: Layer
    location: str  # the prefix of error messages
    bottoms: list[str]
    tops: list[str]
    loss_weights: list[float]
    seed: tuple[int, ...]
    shard: tuple[int, int]  # (rank, world size)
    pass_count: int = 0
    needs_backward: bool = False
    propagate_down: list[bool] = field(default_factory=list)  # per bottom
    param_propagate_down: list[bool] = field(default_factory=list)  # per parameter
    _validated_shapes: list[Shape] | None = None

    @property
    def name(self) -> str:
        return self.layer.spec.name

    @property
    def external_tops(self) -> list[str]:
        return [self.tops[index] for index in self.layer.external_tops]

    def infer_top_shapes(self, bottom_shapes: list[Shape]) -> Shapes:
        """Configure the layer for `bottom_shapes`, check them against its parameters, and return the top shapes."""
        self._validated_shapes = None
        with add_error_location(self.location):
            top_shapes = infer_layer_shapes(self.layer, bottom_shapes, [blob.shape for blob in self.layer.blobs])
        self._validated_shapes = bottom_shapes
        return top_shapes

    def run(
        self, inputs: Tensors, device: torch.device, dtype: torch.dtype, with_grad: bool = False, in_place: bool = False
    ) -> tuple[Tensors, ParameterLeaves]:
        """Run the layer on `inputs` (the bottoms, followed by the external tops) on `device`.

        Return the tops, and the trainable parameters with their autograd leaf tensors. `dtype` is the net's compute
        dtype. `with_grad` enables autograd for the trainable parameters. `in_place` lets the layer overwrite its
        bottom.
        """
        layer = self.layer
        if (shapes := [tuple(bottom.shape) for bottom in inputs[: len(self.bottoms)]]) != self._validated_shapes:
            self.infer_top_shapes(shapes)
        if layer.precision_policy is not PrecisionPolicy.REDUCED:
            dtype = torch.float32
        inputs = [
            self._convert_bottom(bottom, torch.float32 if index in layer.label_bottoms else dtype)
            for index, bottom in enumerate(inputs)
        ]
        # `.data` hides the solver's in-place updates from autograd's version check.
        params = [
            _read_weights(blob, device, dtype).data.requires_grad_(with_grad and is_trainable)
            for blob, is_trainable in zip(layer.blobs, self.param_propagate_down, strict=True)
        ]
        if tracer := active_tracer.get():
            tracer.layer_label = self.location
        with add_error_location(self.location):
            use_cpu_kernels = with_grad and device.type == "cpu" and dtype == torch.float32
            context = Pass(device, self.pass_count, self.seed, *self.shard, in_place, use_cpu_kernels)
            tops = layer.forward(inputs, params, context)
        self.pass_count += 1
        if layer.updates_statistics:
            for blob, param in zip(layer.blobs, params, strict=True):
                blob.write(param.detach())
        return tops, [(blob, param) for blob, param in zip(layer.blobs, params, strict=True) if param.requires_grad]

    def _convert_bottom(self, bottom: Tensor, dtype: torch.dtype) -> Tensor:
        if self.layer.precision_policy is not PrecisionPolicy.MATCH_INPUT:
            bottom = bottom.to(dtype)
        return to_channels_last(bottom) if self.layer.channels_last else bottom


def infer_layer_shapes(layer: Layer, bottom_shapes: list[Shape], param_shapes: list[Shape]) -> Shapes:
    """Return the top shapes of `layer` for `bottom_shapes`.

    Raises CaffeError if `bottom_shapes` require parameter shapes that differ from `param_shapes`.
    """
    top_shapes = layer.shapes(bottom_shapes)
    for required, shape in zip(layer.parameters(bottom_shapes), param_shapes, strict=False):
        if required.shape != shape:
            raise CaffeError(f"bottoms of shape {bottom_shapes} need weights of shape {required.shape}; got {shape}")
    return top_shapes


def _read_weights(blob: Blob, device: torch.device, dtype: torch.dtype) -> Tensor:
    weights = blob.read(device)
    if dtype == weights.dtype:
        return weights
    cached = blob.values.bfloat16_copy
    if cached is None or (cached.device, cached.shape) != (weights.device, weights.shape):
        cached = blob.values.bfloat16_copy = weights.to(dtype)
    return cached
