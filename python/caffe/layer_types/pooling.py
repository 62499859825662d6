"""Pooling and SPP."""

import math
import operator

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe.blob import Shape
from caffe.layer_types.base import Layer, Pass, PrecisionPolicy, Shapes, Tensors, register, require
from caffe.layer_types.validation import require_axis_count, require_field
from caffe.proto import caffe_pb2 as pb


@register
class Pooling(Layer):
    """MAX, AVE and STOCHASTIC pooling, with `round_mode` (Caffe after 1.0) and `ceil_mode` (the DenseNet fork)."""

    top_count_range = (1, 2)  # for MAX, the second top holds the index of each maximum
    precision_policy = PrecisionPolicy.MATCH_INPUT
    channels_last = True

    def setup(self) -> None:
        settings = self.settings = self.spec.pooling_param
        self.is_max = settings.pool == settings.MAX
        self._rounds_up = settings.ceil_mode and settings.round_mode == settings.CEIL
        require(self.is_max or len(self.spec.top) == 1, "the layer has 2 tops; a second top requires `pool: MAX`")
        self.kernel, self.stride, self.pad = map(self._read_spatial_field, ("kernel_size", "stride", "pad"))
        if settings.pool == settings.STOCHASTIC:
            require(not any(self.pad), f"pad is {self.pad}; expected 0 for STOCHASTIC pooling")
        geometry = f"kernel_size is {self.kernel}, stride {self.stride} and pad {self.pad}"
        if settings.global_pooling:
            is_default = (self.kernel, self.stride, self.pad) == ((0, 0), (1, 1), (0, 0))
            require(is_default, f"{geometry}; expected none of them to be set with global_pooling")
        else:
            is_in_range = all(0 < size < 2**31 for size in self.kernel + self.stride)
            require(is_in_range, f"{geometry}; expected a kernel_size and a stride from 1 to 2**31 - 1")
            require(all(map(operator.lt, self.pad, self.kernel)), f"{geometry}; expected a pad below kernel_size")

    def _read_spatial_field(self, field: str) -> Shape:
        set_fields = {descriptor.name for descriptor, _ in self.settings.ListFields()}
        hw_fields = [f"{field.removesuffix('_size')}_{axis}" for axis in "hw"]
        if set_fields.isdisjoint(hw_fields):
            return (getattr(self.settings, field),) * 2
        is_valid = set_fields.issuperset(hw_fields) and field not in set_fields
        require(is_valid, f"set either {field} or both {' and '.join(hw_fields)}; the layer sets {sorted(set_fields)}")
        return tuple(getattr(self.settings, name) for name in hw_fields)

    def shapes(self, bottoms: Shapes) -> Shapes:
        shape = bottoms[0]
        require_axis_count(shape, 4, 4)
        if self.settings.global_pooling:
            self.kernel = shape[2:]
        self.output_size = tuple(map(self._compute_output_size, shape[2:], self.kernel, self.stride, self.pad))
        require(min(self.output_size) > 0, f"a bottom of shape {shape} is too small for kernel_size {self.kernel}")
        # `end_padding` is the extent of the last window beyond the image.
        axes = list(zip(shape[2:], self.output_size, self.kernel, self.stride, self.pad, strict=True))
        self.end_padding = [(count - 1) * stride + kernel - pad - size for size, count, kernel, stride, pad in axes]
        # PyTorch limits the padding, and drops a last window that starts outside the image; Caffe does neither.
        self.is_regular = all(
            2 * pad <= kernel <= size + 2 * pad and (count - 1) * stride < size + pad
            for size, count, kernel, stride, pad in axes
        )
        return [shape[:2] + self.output_size] * len(self.spec.top)

    def _compute_output_size(self, size: int, kernel: int, stride: int, pad: int) -> int:
        count = (size + 2 * pad - kernel + (stride - 1 if self._rounds_up else 0)) // stride + 1
        return count - 1 if any(self.pad) and (count - 1) * stride >= size + pad else count

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        (bottom,) = bottoms
        if len(self.spec.top) == 2:
            return self._pool_with_indices(bottom)
        if self.settings.pool == self.settings.STOCHASTIC:
            return [self._apply_stochastic_pooling(bottom, context)]
        # ONNX's ceil_mode counts a last window that starts in the padding; Caffe and PyTorch drop it.
        drops_window = self._rounds_up and (self.end_padding[0] < self.pad[0] or self.end_padding[1] < self.pad[1])
        # PyTorch's gradient of an average is wrong with padding on CUDA, and with a partial window when compiled.
        is_padded_average = not self.is_max and bottom.requires_grad and max(*self.pad, *self.end_padding) > 0
        if self.is_regular and not is_padded_average and not (drops_window and torch.compiler.is_exporting()):
            pool = F.max_pool2d if self.is_max else F.avg_pool2d
            return [pool(bottom, self.kernel, self.stride, self.pad, ceil_mode=self._rounds_up)]
        if self.is_max:
            return [F.max_pool2d(self._pad_tensor(bottom, torch.finfo(bottom.dtype).min), self.kernel, self.stride)]
        return [F.avg_pool2d(self._pad_tensor(bottom, 0), self.kernel, self.stride) / self._compute_coverage(bottom)]

    def _pad_tensor(self, bottom: Tensor, pad_value: float) -> Tensor:
        return F.pad(bottom, (self.pad[1], self.end_padding[1], self.pad[0], self.end_padding[0]), value=pad_value)

    def _compute_coverage(self, bottom: Tensor) -> Tensor:
        """Return the fraction of each window that lies inside the padded `bottom`."""
        axes = zip(bottom.shape[2:], self.output_size, self.kernel, self.stride, self.pad, strict=True)
        fractions = [
            (size + 2 * pad - stride * torch.arange(count, device=bottom.device)).clamp(max=kernel) / kernel
            for size, count, kernel, stride, pad in axes
        ]
        return torch.outer(*fractions)

    def _apply_stochastic_pooling(self, bottom: Tensor, context: Pass) -> Tensor:
        """Return the stochastic pooling of `bottom` (Zeiler and Fergus, 2013), with random numbers from `context`.

        TRAIN samples one element per window in proportion to its value; TEST computes the expected value.
        """
        rows = self._pad_tensor(bottom.float(), 0).unfold(2, self.kernel[0], self.stride[0])
        windows = rows.unfold(3, self.kernel[1], self.stride[1]).flatten(4)
        if not self.training:
            total = windows.sum(4)
            return windows.square().sum(4) / torch.where(total > 0, total, torch.inf)
        cumulative = windows.detach().cumsum(4)
        quantile = context.draw_uniform(*cumulative.shape[:-1], 1)
        return windows.gather(4, (cumulative >= quantile * cumulative[..., -1:]).byte().argmax(4, keepdim=True))[..., 0]

    def _pool_with_indices(self, bottom: Tensor) -> Tensors:
        padded = self._pad_tensor(bottom, torch.finfo(bottom.dtype).min)
        top, indices = F.max_pool2d(padded, self.kernel, self.stride, return_indices=True)
        positions = torch.arange(bottom.shape[2] * bottom.shape[3], device=bottom.device).view(bottom.shape[2:])
        return [top, self._pad_tensor(positions, -1).flatten()[indices].float()]


@register
class SPP(Layer):
    precision_policy = PrecisionPolicy.MATCH_INPUT

    def shapes(self, bottoms: Shapes) -> Shapes:
        require_axis_count(bottoms[0], 4, 4)
        settings = self.spec.spp_param
        require_field(settings, "pyramid_height", 0 < settings.pyramid_height < 32, "1 to 31")
        self.levels = [self._create_level(2**level, *bottoms[0][2:]) for level in range(settings.pyramid_height)]
        tops = [level.shapes(bottoms)[0] for level in self.levels]
        return tops if len(tops) == 1 else [(bottoms[0][0], sum(math.prod(top[1:]) for top in tops))]

    def _create_level(self, bin_count: int, height: int, width: int) -> Pooling:
        settings = pb.PoolingParameter(pool=pb.SPPParameter.PoolMethod.Name(self.spec.spp_param.pool))
        settings.kernel_h = settings.stride_h = math.ceil(height / bin_count)
        settings.kernel_w = settings.stride_w = math.ceil(width / bin_count)
        settings.pad_h, settings.pad_w = (-height % bin_count + 1) // 2, (-width % bin_count + 1) // 2
        return Pooling(pb.LayerParameter(top=self.spec.top, phase=self.spec.phase, pooling_param=settings))

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        tops = [level.forward(bottoms, params, context)[0] for level in self.levels]
        return tops if len(tops) == 1 else [torch.cat([top.flatten(1) for top in tops], 1)]
