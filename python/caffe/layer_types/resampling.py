"""Upsample and Interp, from the forks of segmentation and detection nets."""

import torch.nn.functional as F

from caffe.layer_types.base import Layer, Pass, PrecisionPolicy, Shapes, Tensors, register, require
from caffe.layer_types.tensor_ops import convert_to_indices
from caffe.layer_types.validation import require_axis_count, require_field, require_positive, require_same_shapes


@register
class Upsample(Layer):
    """Nearest-neighbour upsampling (the YOLOv3 forks), or unpooling if there is a second bottom (SegNet).

    The second bottom is the second top of a MAX Pooling layer: the position of each value in the top's plane.
    """

    bottom_count_range = (1, 2)
    precision_policy = PrecisionPolicy.MATCH_INPUT

    def setup(self) -> None:
        settings = self.settings = self.spec.upsample_param
        require_field(settings, "scale", settings.scale >= 1 and settings.scale.is_integer(), "a positive integer")
        for fields in (("upsample_h", "upsample_w"), ("scale_h", "scale_w")):
            if any(map(settings.HasField, fields)):
                require_positive(settings, *fields)

    def shapes(self, bottoms: Shapes) -> Shapes:
        require_axis_count(bottoms[0], 4, 4)
        require_same_shapes(bottoms)
        settings = self.settings
        height, width = bottoms[0][2:]
        self.output_size = (
            settings.upsample_h or height * int(settings.scale_h or settings.scale) - settings.pad_out_h,
            settings.upsample_w or width * int(settings.scale_w or settings.scale) - settings.pad_out_w,
        )
        return [bottoms[0][:2] + self.output_size]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        if len(bottoms) == 1:
            return [F.interpolate(bottoms[0], self.output_size, mode="nearest")]
        values, positions = (bottom.flatten(2) for bottom in bottoms)
        area = self.output_size[0] * self.output_size[1]
        remedy = "Set upsample_h and upsample_w to the size of the Pooling layer's bottom"
        indices = convert_to_indices(positions, area, value_name="position", remedy=remedy)
        return [values.new_zeros(*values.shape[:2], area).scatter(2, indices, values).unflatten(2, self.output_size)]


@register
class Interp(Layer):
    """Bilinear resizing with aligned corners (DeepLab and PSPNet). An optional second bottom sets the size."""

    bottom_count_range = (1, 2)
    precision_policy = PrecisionPolicy.MATCH_INPUT

    def setup(self) -> None:
        settings = self.settings = self.spec.interp_param
        for name in ("pad_beg", "pad_end"):
            require_field(settings, name, getattr(settings, name) <= 0, "0, or a negative value that crops the bottom")
        require_positive(settings, "zoom_factor", "shrink_factor")
        has_reference = len(self.spec.bottom) == 2
        require(has_reference or not settings.use_blob_size, "the layer has 1 bottom; expected 2 with use_blob_size")
        factor_count = sum(map(settings.HasField, ("zoom_factor", "shrink_factor")))
        # As in the fork, one factor overrides height and width, which override two factors.
        self.has_fixed_size = factor_count != 1 and settings.HasField("height") and settings.HasField("width")
        has_size = has_reference or factor_count or self.has_fixed_size
        require(has_size, "interp_param has no size; expected zoom_factor, shrink_factor, or height and width")

    def shapes(self, bottoms: Shapes) -> Shapes:
        for shape in bottoms:
            require_axis_count(shape, 4, 4)
        settings = self.settings
        self.cropped_size = tuple(size + settings.pad_beg + settings.pad_end for size in bottoms[0][2:])
        if len(bottoms) == 2:
            self.output_size = bottoms[1][2:]
        elif self.has_fixed_size:
            self.output_size = (settings.height, settings.width)
        else:
            intervals = ((size - 1) // settings.shrink_factor for size in self.cropped_size)
            self.output_size = tuple(count * settings.zoom_factor + 1 for count in intervals)
        message = f"the layer resizes {self.cropped_size} to {self.output_size}; expected positive sizes"
        require(min(self.cropped_size + self.output_size) > 0, message)
        return [bottoms[0][:2] + self.output_size]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        start = -self.settings.pad_beg
        cropped = bottoms[0][:, :, start : start + self.cropped_size[0], start : start + self.cropped_size[1]]
        return [F.interpolate(cropped, self.output_size, mode="bilinear", align_corners=True)]
