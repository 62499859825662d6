"""Layers of the region-based detectors Fast R-CNN, Faster R-CNN and R-FCN.

A region of interest (ROI) is a row (image index, x1, y1, x2, y2), in pixels of the input image, with inclusive ends.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from caffe.layer_types.base import Layer, Pass, Shapes, Tensors, register, require
from caffe.layer_types.boxes import (
    NO_SCORE_THRESHOLD,
    BoxSelection,
    apply_box_offsets,
    create_position_grid,
    select_boxes,
)
from caffe.layer_types.loss import Loss
from caffe.layer_types.tensor_ops import convert_to_indices
from caffe.layer_types.validation import require_axis_count, require_positive, require_same_shapes

# The anchors of Ren et al., 2015, section 3.3
DEFAULT_RATIOS = (0.5, 1, 2)
DEFAULT_SCALES = (8, 16, 32)


def _round_half_away(values: Tensor) -> Tensor:
    """Return `values` rounded as by C's `round`. PyTorch rounds a half to the even integer."""
    return values.sign() * (values.abs() + 0.5).floor()


@register
class Proposal(BoxSelection):
    """The ROIs of a region proposal network, from the PVANet fork. The optional second top holds their scores.

    The bottoms are the anchors' scores, their offsets, and a row (height, width, scale, optional horizontal scale)
    for each image.
    """

    bottom_count_range = (3, 3)
    top_count_range = (1, 2)

    def setup(self) -> None:
        settings = self.settings = self.spec.proposal_param
        require_positive(settings, "feat_stride", "base_size", "pre_nms_topn", "post_nms_topn")
        ratios, scales = list(settings.ratio or DEFAULT_RATIOS), list(settings.scale or DEFAULT_SCALES)
        require(min(ratios + scales) > 0, f"ratio is {ratios} and scale is {scales}; expected positive values")
        self.anchor_sizes = []
        for ratio in ratios:
            width = int(settings.base_size / math.sqrt(ratio) + 0.5)
            self.anchor_sizes += [(width * scale, int(width * ratio + 0.5) * scale) for scale in scales]

    def shapes(self, bottoms: Shapes) -> Shapes:
        scores, offsets, image_info = bottoms
        require_axis_count(scores, 4, 4)
        batch_size, anchor_count = scores[0], len(self.anchor_sizes)
        for role, shape, channels in (("scores", scores, 2 * anchor_count), ("offsets", offsets, 4 * anchor_count)):
            expected = (batch_size, channels, *scores[2:])
            require(shape == expected, f"the {role} have shape {shape}; expected {expected} for {anchor_count} anchors")
        has_rows = batch_size and math.prod(image_info) % batch_size == 0 and math.prod(image_info) >= 3 * batch_size
        require(has_rows, f"the image sizes have shape {image_info}; expected ({batch_size}, at least 3)")
        roi_count = batch_size * self.settings.post_nms_topn
        return [(roi_count, 5), (roi_count,)][: len(self.spec.top)]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        settings = self.settings
        scores, offsets, image_info = (bottom.detach() for bottom in bottoms)
        image_info = image_info.reshape(scores.shape[0], 1, -1)
        last_pixel = image_info[..., [1, 0, 1, 0]] - 1
        boxes = torch.minimum(self._decode_boxes(offsets), last_pixel).clamp(min=0)
        extents = torch.cat([boxes[..., :2], boxes[..., 2:] + 1], -1)
        min_sizes = settings.min_size * image_info[..., [min(3, image_info.shape[2] - 1), 2]]
        is_too_small = (extents[..., 2:] - extents[..., :2] < min_sizes).any(-1)
        scores = scores[:, len(self.anchor_sizes) :].permute(0, 2, 3, 1).flatten(1)
        scores = scores.masked_fill(is_too_small | scores.isnan(), 0)  # as in the fork, there is always an ROI
        images, _, indices = select_boxes(
            extents[:, None],
            scores[:, None],
            score_threshold=NO_SCORE_THRESHOLD,
            iou_threshold=settings.nms_thresh,
            top_k=settings.pre_nms_topn,
            keep_top_k=settings.post_nms_topn,
        ).unbind(1)
        rois = torch.cat([images[:, None].to(boxes), boxes[images, indices]], 1)
        return [rois, scores[images, indices]][: len(self.spec.top)]

    def _decode_boxes(self, offsets: Tensor) -> Tensor:
        """Return the boxes for the NCHW `offsets`, with the shape (images, positions * anchors, 4)."""
        sizes = offsets.new_tensor(self.anchor_sizes)
        positions = create_position_grid(offsets)[:, :, None]
        corners = positions * self.settings.feat_stride + (self.settings.base_size - sizes) / 2
        return apply_box_offsets(corners, sizes, offsets.permute(0, 2, 3, 1).unflatten(3, (-1, 4))).flatten(1, 3)


class _RegionPooling(Layer):
    """Base class of the layers whose bottoms are a feature map and ROIs. The ROIs receive no gradient."""

    bottom_count_range = (2, 2)
    sample_shape: tuple[int, ...]

    def shapes(self, bottoms: Shapes) -> Shapes:
        features, rois = bottoms
        require_axis_count(features, 4, 4)
        require(math.prod(rois[1:]) == 5, f"the ROIs have shape {rois}; expected (ROIs, 5)")
        return [(rois[0], *self.sample_shape)]


def _get_image_indices(rois: Tensor, features: Tensor) -> Tensor:
    remedy = "The first column of the ROIs is an index into the batch"
    return convert_to_indices(rois[:, 0], features.shape[0], value_name="image index", remedy=remedy)


def _compute_bin_edges(lengths: Tensor, bin_count: int) -> Tensor:
    """Return the edges that divide each of `lengths` into `bin_count` bins, with the forks' float32 rounding."""
    return torch.arange(bin_count + 1, device=lengths.device) * (lengths / bin_count)[:, None]


def _round_bins(edges: Tensor, size: int, offsets: Tensor | int = 0) -> tuple[Tensor, Tensor]:
    """Return the start and end indices of the bins between `edges`, rounded outwards and clipped to [0, `size`]."""
    starts, ends = edges[:, :-1].floor() + offsets, edges[:, 1:].ceil() + offsets
    return starts.long().clamp(0, size), ends.long().clamp(0, size)


def _pool_regions(features: Tensor, rois: Tensor, spatial_scale: float, pooled_h: int, pooled_w: int) -> Tensor:
    """Return the maximum of `features` in each of the `pooled_h` by `pooled_w` bins of `rois`, or 0 in an empty bin."""
    channel_count, height, width = features.shape[1:]
    x1, y1, x2, y2 = _round_half_away(rois[:, 1:] * spatial_scale).unbind(1)
    top, bottom = _round_bins(_compute_bin_edges((y2 - y1 + 1).clamp(min=1), pooled_h), height, y1[:, None])
    left, right = _round_bins(_compute_bin_edges((x2 - x1 + 1).clamp(min=1), pooled_w), width, x1[:, None])
    first_rows = _get_image_indices(rois, features)[:, None] * height + top
    first_pixels = (first_rows[:, :, None] * width + left[:, None]).flatten()
    bin_widths = (right - left)[:, None].expand(-1, pooled_h, -1)
    areas = ((bottom - top)[:, :, None] * bin_widths).flatten()
    # Each bin is a bag of pixels, listed in row-major order so that the first maximum receives the gradient.
    bin_starts = areas.cumsum(0) - areas
    bins = torch.repeat_interleave(areas)
    ranks = torch.arange(len(bins), device=bins.device) - bin_starts[bins]
    row_lengths = bin_widths.flatten()[bins]
    pixels = first_pixels[bins] + ranks // row_lengths * width + ranks % row_lengths
    table = features.permute(0, 2, 3, 1).reshape(-1, channel_count).contiguous()
    maxima = F.embedding_bag(pixels, table, bin_starts, mode="max")
    return maxima.reshape(len(rois), pooled_h, pooled_w, channel_count).permute(0, 3, 1, 2)


POOL_REGIONS_OPERATOR = torch.library.custom_op("caffe::pool_regions", _pool_regions, mutates_args=())


@POOL_REGIONS_OPERATOR.register_fake
def _allocate_pooled_regions(features: Tensor, rois: Tensor, spatial_scale: float, *pooled_size: int) -> Tensor:
    return features.new_empty((rois.shape[0], *pooled_size, features.shape[1])).permute(0, 3, 1, 2)


@register
class ROIPooling(_RegionPooling):
    """Max pooling of each ROI to a fixed size (Girshick, 2015)."""

    is_traceable = False

    def setup(self) -> None:
        self.settings = self.spec.roi_pooling_param
        require_positive(self.settings, "pooled_h", "pooled_w", "spatial_scale")

    def shapes(self, bottoms: Shapes) -> Shapes:
        self.sample_shape = (*bottoms[0][1:2], self.settings.pooled_h, self.settings.pooled_w)
        return super().shapes(bottoms)

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        pool = POOL_REGIONS_OPERATOR if torch.compiler.is_exporting() else _pool_regions
        rois = bottoms[1].detach().flatten(1)
        if self.settings.pad_ratio:  # from Cascade R-CNN: context on each side, as a fraction of the ROI's size
            margins = (rois[:, 3:] - rois[:, 1:3] + 1) * self.settings.pad_ratio
            rois = torch.cat([rois[:, :1], rois[:, 1:3] - margins, rois[:, 3:] + margins], 1)
        return [pool(bottoms[0], rois, self.settings.spatial_scale, *self.sample_shape[1:])]


@register
class PSROIPooling(_RegionPooling):
    """Position-sensitive average pooling (Dai et al., 2016): each bin of an ROI reads its own channels."""

    def setup(self) -> None:
        settings = self.settings = self.spec.psroi_pooling_param
        require_positive(settings, "output_dim", "group_size", "spatial_scale")
        self.sample_shape = (settings.output_dim, settings.group_size, settings.group_size)

    def shapes(self, bottoms: Shapes) -> Shapes:
        tops = super().shapes(bottoms)
        expected = math.prod(self.sample_shape)
        message = f"the bottom has {bottoms[0][1]} channels; expected output_dim * group_size ** 2 = {expected}"
        require(bottoms[0][1] == expected, message)
        return tops

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        features, rois = bottoms[0], bottoms[1].detach().flatten(1)
        x1, y1, x2, y2 = _round_half_away(rois[:, 1:]).unbind(1)
        top, bottom = (rows[:, None, :, None] for rows in self._locate_bins(y1, y2, features.shape[2]))
        left, right = (columns[:, None, None] for columns in self._locate_bins(x1, x2, features.shape[3]))
        images = _get_image_indices(rois, features)[:, None, None, None]
        channels = torch.arange(features.shape[1], device=features.device).view(self.sample_shape)
        # An integral image, in float64 because a bin's sum is a small difference of large sums.
        integral = F.pad(features, (1, 0, 1, 0)).double().cumsum(2).cumsum(3)

        def sum_rows(column: Tensor) -> Tensor:
            return integral[images, channels, bottom, column] - integral[images, channels, top, column]

        areas = (bottom - top) * (right - left)
        return [(sum_rows(right) - sum_rows(left)).to(features.dtype) / areas.clamp(min=1)]

    def _locate_bins(self, first_pixels: Tensor, last_pixels: Tensor, size: int) -> tuple[Tensor, Tensor]:
        starts, ends = first_pixels * self.settings.spatial_scale, (last_pixels + 1) * self.settings.spatial_scale
        edges = _compute_bin_edges((ends - starts).clamp(min=0.1), self.settings.group_size)
        return _round_bins(edges + starts[:, None], size)


@register
class SmoothL1Loss(Loss):
    """The robust regression loss of Fast R-CNN, divided by the batch size.

    The optional third bottom weights the differences, and the optional fourth weights their losses.
    """

    bottom_count_range = (2, 4)
    label_bottoms = (2, 3)

    def setup(self) -> None:
        require_positive(self.spec.smooth_l1_loss_param, "sigma")

    def shapes(self, bottoms: Shapes) -> Shapes:
        require_same_shapes([(*shape, 1, 1, 1, 1)[: max(4, len(shape))] for shape in bottoms])
        return super().shapes(bottoms)

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        predictions, targets, *weights = (bottom.flatten() for bottom in bottoms)
        differences = math.prod(weights[:1], start=predictions - targets)
        transition = self.spec.smooth_l1_loss_param.sigma**-2
        losses = F.smooth_l1_loss(differences, torch.zeros_like(differences), reduction="none", beta=transition)
        return [math.prod(weights[1:], start=losses).sum() / len(bottoms[0])]
