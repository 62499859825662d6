"""Source layers whose tops come from the caller or from a filler instead of files."""

import math

import numpy as np
import torch

from caffe.layer_types import base
from caffe.layer_types.base import Layer, Pass, PrecisionPolicy, Shapes, Tensors, register, require
from caffe.layer_types.fillers import create_filled_tensor, validate_filler
from caffe.layer_types.validation import require_positive, require_value_count
from caffe.proto import caffe_pb2 as pb


def _broadcast_to_tops(values: list, top_count: int, field: str) -> list:
    require_value_count(field, values, (1, top_count), "top")
    return values * (top_count // len(values))


@register
class Input(Layer):
    bottom_count_range = (0, 0)
    top_count_range = (1, math.inf)
    precision_policy = PrecisionPolicy.MATCH_INPUT

    def setup(self) -> None:
        self.external_tops = dict.fromkeys(range(len(self.spec.top)), 0)

    def shapes(self, bottoms: Shapes) -> Shapes:
        shapes = [tuple(shape.dim) for shape in self.spec.input_param.shape]
        # Without a shape, the caller reshapes the blob.
        return _broadcast_to_tops(shapes or [(0,)], len(self.spec.top), "shape")

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        return bottoms


@register
class DummyData(Layer):
    bottom_count_range = (0, 0)
    top_count_range = (1, math.inf)

    def setup(self) -> None:
        settings = self.spec.dummy_data_param
        top_count = len(self.spec.top)
        legacy_fields = {name: list(getattr(settings, name)) for name in ("num", "channels", "height", "width")}
        if any(legacy_fields.values()):
            require(not settings.shape, "dummy_data_param must set shape or num/channels/height/width, not both")
            sizes = [_broadcast_to_tops(values, top_count, name) for name, values in legacy_fields.items()]
            self.top_shapes = list(zip(*sizes, strict=True))
        else:
            self.top_shapes = _broadcast_to_tops([tuple(shape.dim) for shape in settings.shape], top_count, "shape")
        fillers = list(settings.data_filler) or [pb.FillerParameter()]
        self.fillers = _broadcast_to_tops(fillers, top_count, "data_filler")
        for filler, shape in zip(self.fillers, self.top_shapes, strict=True):
            validate_filler(filler, shape)
        # Caffe fills a constant top only once, so scripts can write labels into it.
        self.external_tops = {top: filler.value for top, filler in enumerate(self.fillers) if filler.type == "constant"}

    def shapes(self, bottoms: Shapes) -> Shapes:
        return self.top_shapes

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        external = iter(bottoms)
        generated = iter(context.get_inputs(self._generate_tops))
        return [next(external if index in self.external_tops else generated) for index in range(len(self.top_shapes))]

    def _generate_tops(self, context: Pass) -> Tensors:
        generator = context.create_generator()
        top_indices = [top for top in range(len(self.top_shapes)) if top not in self.external_tops]
        return [create_filled_tensor(self.fillers[top], self.top_shapes[top], generator) for top in top_indices]


@register
class MemoryData(Layer):
    """Reads batches from the arrays passed to `Net.set_input_arrays`."""

    bottom_count_range = (0, 0)
    top_count_range = (2, 2)
    is_traceable = False

    def setup(self) -> None:
        settings = self.spec.memory_data_param
        require_positive(settings, "batch_size", "channels", "height", "width")
        self.batch_size = settings.batch_size
        self.sample_shape = (settings.channels, settings.height, settings.width)
        self.arrays: tuple[np.ndarray, ...] = ()
        self.position = 0

    def shapes(self, bottoms: Shapes) -> Shapes:
        return [(self.batch_size, *self.sample_shape), (self.batch_size, 1, 1, 1)]

    def set_arrays(self, samples: np.ndarray, labels: np.ndarray) -> None:
        """Set the arrays `samples` and `labels` as the source of batches, starting at index 0.

        The arrays are not copied, so later batches reflect changes to them.
        """
        sample_shape = samples.shape[1:]
        length = len(samples)
        require(sample_shape == self.sample_shape, f"samples have shape {sample_shape}; expected {self.sample_shape}")
        require(labels.size == len(labels) == length, f"labels has shape {labels.shape}; expected ({length},)")
        expected = f"a positive multiple of batch_size ({self.batch_size})"
        require(length and length % self.batch_size == 0, f"data has {length} samples; expected {expected}")
        self.arrays = (samples, labels.reshape(-1, 1, 1, 1))
        self.position = 0

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        require(self.arrays, "MemoryData has no input arrays; call net.set_input_arrays(data, labels) first")
        rows = slice(self.position, self.position + self.batch_size)
        self.position = rows.stop % len(self.arrays[0])
        return [torch.from_numpy(np.array(array[rows], np.float32)).to(context.device) for array in self.arrays]


@register
class Parameter(Layer):
    bottom_count_range = (0, 0)

    def shapes(self, bottoms: Shapes) -> Shapes:
        return [tuple(self.spec.parameter_param.shape.dim)]

    def parameters(self, bottoms: Shapes) -> list[base.Parameter]:
        return [base.Parameter(self.shapes(bottoms)[0], self.spec.parameter_param.blob_filler)]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        return [params[0].clone()]
