"""Layers that concatenate, slice, copy or reshape blobs without changing their values."""

import itertools
import math

import torch
import torch.nn.functional as F

from caffe.blob import Shape
from caffe.layer_types.base import Layer, Pass, PrecisionPolicy, Shapes, Tensors, register, require
from caffe.layer_types.tensor_ops import convert_to_indices
from caffe.layer_types.validation import (
    normalize_axis,
    require_axis_count,
    require_field,
    require_positive,
    require_value_count,
)
from caffe.proto import caffe_pb2 as pb


class Rearrangement(Layer):
    precision_policy = PrecisionPolicy.MATCH_INPUT


def _read_axis(settings: pb.ConcatParameter | pb.SliceParameter, legacy_field: str) -> int:
    values = {field.name: value for field, value in settings.ListFields()}
    require(not ("axis" in values and legacy_field in values), f"set axis or {legacy_field}, not both; got {values}")
    return values.get(legacy_field, settings.axis)


@register
class Concat(Rearrangement):
    bottom_count_range = (1, math.inf)

    def shapes(self, bottoms: Shapes) -> Shapes:
        first = bottoms[0]
        axis = self.axis = normalize_axis(_read_axis(self.spec.concat_param, "concat_dim"), first)
        other_axes = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in bottoms}
        require(len(other_axes) == 1, f"the bottom shapes {list(bottoms)} may differ only along axis {axis}")
        return [(*first[:axis], sum(shape[axis] for shape in bottoms), *first[axis + 1 :])]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        return [torch.cat(list(bottoms), self.axis)]


@register
class Slice(Rearrangement):
    top_count_range = (1, math.inf)

    def shapes(self, bottoms: Shapes) -> Shapes:
        (shape,) = bottoms
        count = len(self.spec.top)
        axis = self.axis = normalize_axis(_read_axis(self.spec.slice_param, "slice_dim"), shape)
        length = shape[axis]
        if points := self.spec.slice_param.slice_point:
            require(len(points) == count - 1, f"slice_point is {points}; expected {count - 1} slice points")
            sizes = [end - start for start, end in itertools.pairwise([0, *points, length])]
            require(min(sizes) > 0, f"slice_point is {points}; expected strictly increasing values in (0, {length})")
        else:
            require(length % count == 0, f"axis {axis} has size {length}; expected a multiple of {count} tops")
            sizes = [length // count] * count
        return [(*shape[:axis], size, *shape[axis + 1 :]) for size in sizes]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        return bottoms[0].tensor_split(list(self.spec.slice_param.slice_point) or len(self.spec.top), self.axis)


@register
class Split(Rearrangement):
    shares_data = True
    top_count_range = (1, math.inf)

    def shapes(self, bottoms: Shapes) -> Shapes:
        return [bottoms[0]] * len(self.spec.top)

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        return [bottoms[0]] * len(self.spec.top)


@register
class Silence(Rearrangement):
    bottom_count_range = (1, math.inf)
    top_count_range = (0, 0)

    def shapes(self, bottoms: Shapes) -> Shapes:
        return []

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        return []


@register
class Flatten(Rearrangement):
    shares_data = True

    def shapes(self, bottoms: Shapes) -> Shapes:
        (shape,) = bottoms
        start = self.start_axis = normalize_axis(self.spec.flatten_param.axis, shape)
        end = self.end_axis = normalize_axis(self.spec.flatten_param.end_axis, shape)
        require(start <= end, f"end_axis is {end}; expected at least axis ({start})")
        return [(*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        return [bottoms[0].flatten(self.start_axis, self.end_axis)]


@register
class Reshape(Rearrangement):
    shares_data = True

    def _get_target_shape(self, shape: tuple[int, ...]) -> list[int]:
        """Return the top shape for a bottom of `shape`.

        A dim of 0 is replaced by the bottom's size on that axis, and a dim of -1 is returned unchanged.
        """
        settings = self.spec.reshape_param
        start = settings.axis if settings.axis >= 0 else len(shape) + settings.axis + 1
        end = len(shape) if settings.num_axes == -1 else start + settings.num_axes
        problem = f"axis {settings.axis} and num_axes {settings.num_axes} select axes {start}:{end}"
        require(0 <= start <= end <= len(shape), f"{problem}; expected a range within 0:{len(shape)}")
        dims = list(enumerate(settings.shape.dim, start))
        for axis, dim in dims:
            require(dim or axis < len(shape), f"dim 0 copies axis {axis}, but the bottom has {len(shape)} axes")
        return [*shape[:start], *(dim or shape[axis] for axis, dim in dims), *shape[end:]]

    def shapes(self, bottoms: Shapes) -> Shapes:
        target = self._get_target_shape(bottoms[0])
        count = math.prod(bottoms[0])
        negative_dims = [dim for dim in target if dim < 0]
        require(negative_dims in ([], [-1]), f"shape is {target}; expected at most one -1 and no other negative dim")
        top = tuple(count // (-math.prod(target) or 1) if dim == -1 else dim for dim in target)
        require(math.prod(top) == count, f"cannot reshape bottom shape {bottoms[0]} ({count} elements) to {target}")
        return [top]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        return [bottoms[0].reshape(self._get_target_shape(bottoms[0].shape))]


@register
class Tile(Rearrangement):
    def shapes(self, bottoms: Shapes) -> Shapes:
        (shape,) = bottoms
        settings = self.spec.tile_param
        require_positive(settings, "tiles")
        axis = normalize_axis(settings.axis, shape)
        self.repeats = [settings.tiles if index == axis else 1 for index in range(len(shape))]
        return [tuple(size * repeat for size, repeat in zip(shape, self.repeats, strict=True))]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        return [bottoms[0].repeat(self.repeats)]


@register
class Crop(Rearrangement):
    bottom_count_range = (2, 2)

    def shapes(self, bottoms: Shapes) -> Shapes:
        shape, reference = bottoms
        offsets = self.spec.crop_param.offset
        require_axis_count(reference, len(shape), len(shape))
        start = normalize_axis(self.spec.crop_param.axis, shape)
        axes = range(start, len(shape))
        require_value_count("offset", offsets, (0, 1, len(axes)), "cropped axis")
        self.offsets = dict(zip(axes, itertools.cycle(offsets or [0])))
        fits = all(offset + reference[axis] <= shape[axis] for axis, offset in self.offsets.items())
        require(fits, f"a crop of shape {reference[start:]} at offset {offsets or 0} does not fit in {shape[start:]}")
        return [shape[:start] + reference[start:]]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        top, reference = bottoms
        for axis, offset in self.offsets.items():
            top = top.narrow(axis, offset, reference.shape[axis])
        return [top]


@register
class AutoCrop(Crop):
    """The Crop of the FCN, HED and RCF forks, which aligns its bottoms. `core.crop_offsets` sets its offsets."""


@register
class CropCenter(Rearrangement):
    """Removes `crop_size` elements at both ends of each axis, from the waifu2x fork."""

    def shapes(self, bottoms: Shapes) -> Shapes:
        (shape,) = bottoms
        settings = self.spec.crop_center_param
        require_value_count("crop_size", settings.crop_size, [len(shape)], "axis")
        top = tuple(size - 2 * margin for size, margin in zip(shape, settings.crop_size, strict=True))
        require_field(settings, "crop_size", all(size > 0 for size in top), f"less than half of the shape {shape}")
        return [top]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        return [bottoms[0][tuple(slice(margin, -margin or None) for margin in self.spec.crop_center_param.crop_size)]]


@register
class Permute(Rearrangement):
    """Reorders the axes, from the SSD fork. The axes that `order` omits follow in their original order."""

    def shapes(self, bottoms: Shapes) -> Shapes:
        (shape,) = bottoms
        settings = self.spec.permute_param
        self.order = [*settings.order, *(axis for axis in range(len(shape)) if axis not in settings.order)]
        require_field(settings, "order", len(self.order) == len(shape), f"distinct axes of the bottom shape {shape}")
        return [tuple(shape[axis] for axis in self.order)]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        return [bottoms[0].permute(self.order)]


@register
class Transpose(Permute):
    """The Permute of the CTPN and caffe_ocr forks, whose `dim` lists every axis."""

    def shapes(self, bottoms: Shapes) -> Shapes:
        (shape,) = bottoms
        settings = self.spec.transpose_param
        self.order = list(settings.dim)
        is_permutation = sorted(self.order) == list(range(len(shape)))
        require_field(settings, "dim", is_permutation, f"a permutation of the axes of the bottom shape {shape}")
        return [tuple(shape[axis] for axis in self.order)]


@register
class Reverse(Rearrangement):
    """Reverses the order along `axis`, from the CTPN and caffe_ocr forks."""

    def shapes(self, bottoms: Shapes) -> Shapes:
        self.axis = normalize_axis(self.spec.reverse_param.axis, bottoms[0])
        return bottoms

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        return [bottoms[0].flip(self.axis)]


def _compute_expanded_shape(shape: Shape, settings: pb.ReorgParameter | pb.PixelShuffleParameter, field: str) -> Shape:
    """Return `shape` with channels moved to square blocks of pixels, whose side is the field `field` of `settings`."""
    require_axis_count(shape, 4, 4)
    require_positive(settings, field)
    batch_size, channel_count, height, width = shape
    side = getattr(settings, field)
    is_divisor = channel_count % side**2 == 0
    require_field(settings, field, is_divisor, f"its square to divide the channel count, {channel_count}")
    return batch_size, channel_count // side**2, height * side, width * side


@register
class Reorg(Rearrangement):
    """Moves blocks of `stride` x `stride` pixels to the channels, or back if `reverse`, from the YOLOv2 forks.

    The element order is Darknet's, which differs from that of a pixel shuffle.
    """

    def shapes(self, bottoms: Shapes) -> Shapes:
        (shape,) = bottoms
        settings = self.spec.reorg_param
        expanded_shape = _compute_expanded_shape(shape, settings, "stride")  # both directions index the expanded shape
        if settings.reverse:
            return [expanded_shape]
        batch_size, channel_count, height, width = shape
        stride = settings.stride
        require_field(settings, "stride", height % stride == width % stride == 0, f"a divisor of the size {shape[2:]}")
        return [(batch_size, channel_count * stride**2, height // stride, width // stride)]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        (x,) = bottoms
        stride = self.spec.reorg_param.stride
        _, channel_count, height, width = x.shape
        group_size = channel_count // stride**2
        if self.spec.reorg_param.reverse:
            blocks = x.reshape(-1, stride, stride, group_size, height, width).permute(0, 3, 4, 1, 5, 2)
            return [blocks.reshape(-1, group_size, height * stride, width * stride)]
        blocks = x.reshape(-1, group_size, height, stride, width, stride).permute(0, 3, 5, 1, 2, 4)
        return [blocks.reshape(-1, channel_count * stride**2, height // stride, width // stride)]


@register
class PixelShuffle(Rearrangement):
    """Moves channels to blocks of `upscale_factor` x `upscale_factor` pixels (Shi et al., 2016), in PyTorch's order."""

    def shapes(self, bottoms: Shapes) -> Shapes:
        return [_compute_expanded_shape(bottoms[0], self.spec.pixelshuffle_param, "upscale_factor")]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        return [F.pixel_shuffle(bottoms[0], self.spec.pixelshuffle_param.upscale_factor)]


@register
class ShuffleChannel(Rearrangement):
    """Interleaves the channels of `group` groups (Zhang et al., 2018), from the ShuffleNet fork."""

    def shapes(self, bottoms: Shapes) -> Shapes:
        settings = self.spec.shuffle_channel_param
        require_axis_count(bottoms[0], 3)
        is_divisor = settings.group and bottoms[0][1] % settings.group == 0
        require_field(settings, "group", is_divisor, f"a divisor of the channel count, {bottoms[0][1]}")
        return bottoms

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        return [F.channel_shuffle(bottoms[0], self.spec.shuffle_channel_param.group)]


@register
class Flip(Rearrangement):
    """Mirrors images, from the NormFace fork."""

    def shapes(self, bottoms: Shapes) -> Shapes:
        require_axis_count(bottoms[0], 4, 4)
        return bottoms

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        settings = self.spec.flip_param
        return [bottoms[0].flip(list(itertools.compress((2, 3), (settings.flip_height, settings.flip_width))))]


@register
class BatchReindex(Layer):
    bottom_count_range = (2, 2)
    label_bottoms = (1,)

    def shapes(self, bottoms: Shapes) -> Shapes:
        require_axis_count(bottoms[0], 1)
        require_axis_count(bottoms[1], 1, 1)
        return [bottoms[1] + bottoms[0][1:]]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        return [bottoms[0][convert_to_indices(bottoms[1], bottoms[0].shape[0], value_name="index")]]
