"""The inference layers of Cascade R-CNN (Cai and Vasconcelos, 2018). Their tops are ROIs, as in `rcnn`."""

import math

import torch
from torch import Tensor

from caffe.layer_types.base import Layer, Pass, Shapes, Tensors, register, require
from caffe.layer_types.boxes import (
    NO_LIMIT,
    NO_SCORE_THRESHOLD,
    BoxSelection,
    apply_box_offsets,
    create_position_grid,
    replace_empty_rows,
    select_boxes,
)
from caffe.layer_types.validation import require_axis_count, require_field, require_positive, require_value_count
from caffe.proto import caffe_pb2 as pb

PLACEHOLDER_ROI = (0, 1, 1, 10, 10)


def _validate_offset_statistics(settings: pb.BBoxRegParameter) -> None:
    require_value_count("bbox_mean", settings.bbox_mean, (0, 4), "coordinate")
    require_value_count("bbox_std", settings.bbox_std, [len(settings.bbox_mean)], "bbox_mean")


def _denormalize_offsets(offsets: Tensor, settings: pb.BBoxRegParameter) -> Tensor:
    if not settings.bbox_std:
        return offsets
    return offsets * offsets.new_tensor(list(settings.bbox_std)) + offsets.new_tensor(list(settings.bbox_mean))


@register
class BoxGroupOutput(BoxSelection):
    """Region proposals from one pair of bottoms per `box_group_param`. The optional second top appends the scores.

    A pair holds the class probabilities and the offsets, with one sample per image and anchor.
    """

    bottom_count_range = (2, math.inf)
    top_count_range = (1, 2)

    def setup(self) -> None:
        settings = self.settings = self.spec.box_group_output_param
        _validate_offset_statistics(self.spec.bbox_reg_param)
        require_field(settings, "nms_type", settings.nms_type == "IOU", "'IOU'")
        require_positive(settings, "field_whr", "field_xyr")
        expected = 2 * len(settings.box_group_param)
        message = f"the layer has {len(self.spec.bottom)} bottoms; expected {expected} (two per box_group_param)"
        require(len(self.spec.bottom) == expected, message)
        for group in settings.box_group_param:
            require_positive(group, "stride")
            require_field(group, "field_w", group.field_w, "at least one value")
            require_value_count("field_h", group.field_h, [len(group.field_w)], "field_w")

    def shapes(self, bottoms: Shapes) -> Shapes:
        groups = self.settings.box_group_param
        for shape in bottoms:
            require_axis_count(shape, 4, 4)
        batch_size = bottoms[0][0] // len(groups[0].field_w)
        for group, scores, offsets in zip(groups, bottoms[::2], bottoms[1::2], strict=True):
            sample_count = batch_size * len(group.field_w)
            expected = [(sample_count, channel_count, *scores[2:]) for channel_count in (scores[1], 4)]
            require([scores, offsets] == expected, f"two bottoms have shapes {[scores, offsets]}; expected {expected}")
        return [(1, 5, 1, 1), (1, 6, 1, 1)][: len(self.spec.top)]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        settings = self.settings
        groups = map(self._decode_group, settings.box_group_param, bottoms[::2], bottoms[1::2])
        boxes, scores = torch.cat(list(groups), 1).detach().split([4, 1], -1)
        extents = torch.cat([boxes[..., :2], boxes[..., 2:] + 1], -1)
        is_too_small = (extents[..., 2:] - extents[..., :2] < settings.min_size).any(-1)
        images, _, indices = select_boxes(
            extents[:, None],
            scores[..., 0].masked_fill(is_too_small | (scores[..., 0] < settings.fg_thr), -math.inf)[:, None],
            score_threshold=NO_SCORE_THRESHOLD,
            iou_threshold=settings.iou_thr,
            top_k=settings.max_nms_num or NO_LIMIT,
            keep_top_k=settings.max_post_nms_num or NO_LIMIT,
        ).unbind(1)
        rows = torch.cat([images[:, None].to(boxes), boxes[images, indices], scores[images, indices]], 1)
        rois = replace_empty_rows(rows[:, :5], rows.new_tensor([PLACEHOLDER_ROI]))
        tops = [rois, replace_empty_rows(rows, rows.new_zeros(1, 6))]
        return [top[..., None, None] for top in tops[: len(self.spec.top)]]

    def _decode_group(self, group: pb.BoxGroupParameter, probabilities: Tensor, offsets: Tensor) -> Tensor:
        """Return the rows (*box, foreground probability) of all anchors and positions of `group`, for each image."""
        height, width = offsets.shape[2:]
        sizes = offsets.new_tensor(list(zip(group.field_w, group.field_h, strict=True)))[:, None, None]
        corners = (create_position_grid(offsets) + 0.5) * group.stride - sizes / 2
        limits = offsets.new_tensor([1 / self.settings.field_xyr] * 2 + [math.log(self.settings.field_whr)] * 2)
        offsets = _denormalize_offsets(offsets.permute(0, 2, 3, 1), self.spec.bbox_reg_param).clamp(-limits, limits)
        boxes = apply_box_offsets(corners, sizes, offsets.unflatten(0, (-1, len(sizes))))
        ends = torch.minimum(boxes[..., 2:] - 1, boxes.new_tensor([width, height]) * group.stride)
        scores = 1 - probabilities[:, 0, :, :, None].unflatten(0, (-1, len(sizes)))
        return torch.cat([boxes[..., :2].clamp(min=0), ends, scores], -1).flatten(1, 3)


@register
class DecodeBBox(Layer):
    """Applies the foreground offsets, the last four of the first bottom's eight, to the ROIs in the second bottom."""

    bottom_count_range = (2, 2)

    def setup(self) -> None:
        _validate_offset_statistics(self.spec.bbox_reg_param)
        require(not self.training, "the layer's phase is TRAIN; expected TEST, as it supports only inference")

    def shapes(self, bottoms: Shapes) -> Shapes:
        row_shapes = [(*shape[:1], math.prod(shape[1:])) for shape in bottoms]
        expected = [(*bottoms[0][:1], column_count) for column_count in (8, 5)]
        require(row_shapes == expected, f"the bottoms have shapes {list(bottoms)}; expected {expected}")
        return [(*expected[1], 1, 1)]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        offsets, rois = (bottom.detach().flatten(1) for bottom in bottoms)
        corners, sizes = rois[:, 1:3], rois[:, 3:] - rois[:, 1:3] + 1
        boxes = apply_box_offsets(corners, sizes, _denormalize_offsets(offsets[:, 4:], self.spec.bbox_reg_param))
        return [torch.cat([rois[:, :1], boxes[:, :2], boxes[:, 2:] - 1], 1)[..., None, None]]
