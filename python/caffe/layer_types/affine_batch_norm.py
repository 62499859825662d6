"""BN: batch normalisation with its own scale and shift. Two unrelated forks define a layer of this name."""

import torch
from torch import Tensor

from caffe.layer_types.base import Layer, Parameter, Pass, Shapes, Tensors, register, require
from caffe.layer_types.fillers import get_filler
from caffe.layer_types.validation import require_axis_count
from caffe.proto import caffe_pb2 as pb

SEGNET_FIELDS = {"scale_filler", "shift_filler", "bn_mode"}
SEGNET_EPS = 1e-9


@register
class BN(Layer):
    """SegNet's variant if `bn_param` sets one of SEGNET_FIELDS, and otherwise the variant of PSPNet and TSN.

    SegNet's parameters are a scale and a shift. With `bn_mode: LEARN` it normalises by the batch's statistics in both
    phases, and its optional tops hold their mean and variance. With INFERENCE it only scales and shifts.
    PSPNet's variant also stores a running mean and variance, which it uses in TEST or if `frozen`.
    """

    top_count_range = (1, 3)
    reshapes_stored_blobs = True  # TSN stores the parameters with the shape (1, channels)

    def setup(self) -> None:
        settings = self.settings = self.spec.bn_param
        set_fields = {field.name for field, _ in settings.ListFields()}
        self.is_segnet = not set_fields.isdisjoint(SEGNET_FIELDS)
        message = f"bn_param sets {sorted(set_fields)}; expected the fields of either SegNet or PSPNet"
        require(not self.is_segnet or set_fields <= SEGNET_FIELDS, message)
        has_statistics_tops = self.is_segnet and settings.bn_mode == settings.LEARN
        message = f"the layer has {len(self.spec.top)} tops; a second and a third require `bn_mode: LEARN`"
        require(has_statistics_tops or len(self.spec.top) == 1, message)
        self.updates_statistics = not self.is_segnet

    @property
    def uses_batch_statistics(self) -> bool:
        settings = self.settings
        return settings.bn_mode == settings.LEARN if self.is_segnet else self.training and not settings.frozen

    def is_learned(self, param_index: int) -> bool:
        return param_index < 2 and not self.settings.frozen

    def shapes(self, bottoms: Shapes) -> Shapes:
        require_axis_count(bottoms[0], 2, 4)
        self.param_shape = (1, bottoms[0][1], 1, 1)
        top = (*bottoms[0], 1, 1)[:4] if self.is_segnet else bottoms[0]
        self.keeps_shape = top == bottoms[0]
        return [top, self.param_shape, self.param_shape][: len(self.spec.top)]

    def parameters(self, bottoms: Shapes) -> list[Parameter]:
        settings = self.settings
        if self.is_segnet:
            fillers = [get_filler(settings, "scale_filler", value=1), settings.shift_filler]
        else:
            statistics = [pb.FillerParameter(), pb.FillerParameter(value=float(settings.frozen))]
            fillers = [get_filler(settings, "slope_filler", value=1), settings.bias_filler, *statistics]
        return [Parameter(self.param_shape, filler) for filler in fillers]

    def fold_statistics(self, params: Tensors) -> tuple[Tensor, Tensor]:
        """Return the scale and shift that equal `params`: a scale and a shift, and optionally a mean and a variance."""
        scale, shift, *statistics = params
        if not statistics:
            return scale, shift
        scale = scale * (statistics[1] + (SEGNET_EPS if self.is_segnet else self.settings.eps)).rsqrt()
        return scale, shift - statistics[0] * scale

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        bottom = bottoms[0].reshape((*bottoms[0].shape, 1, 1)[:4])
        statistics = [param.detach() for param in params[2:]]
        if self.uses_batch_statistics:
            variance, mean = torch.var_mean(bottom, (0, 2, 3), correction=0, keepdim=True)
            for average, term in zip(statistics, (mean, variance), strict=False):
                average.lerp_(term.detach(), 1 - self.settings.momentum)
            statistics = [mean, variance]
        scale, shift = self.fold_statistics([*params[:2], *statistics])
        top = torch.addcmul(shift, bottom, scale)
        tops = [top if self.is_segnet else top.reshape(bottoms[0].shape), *map(Tensor.detach, statistics)]
        return tops[: len(self.spec.top)]
