"""The detection outputs of YOLOv2 and YOLOv3 (Redmon and Farhadi, 2017 and 2018), from the MobileNet-YOLO fork."""

import math

import torch
from torch import Tensor

from caffe.layer_types.base import Pass, Shapes, Tensors, register, require
from caffe.layer_types.boxes import (
    BoxSelection,
    convert_to_corners,
    create_position_grid,
    format_detections,
    select_boxes,
)
from caffe.layer_types.validation import require_axis_count, require_field, require_positive, require_value_count
from caffe.proto import caffe_pb2 as pb


class _YoloOutput(BoxSelection):
    """Base class that decodes one bottom per scale, and suppresses overlapping boxes across all classes.

    For each anchor, a bottom has the channels x, y, width, height, objectness, and one per class.
    """

    settings: pb.YoloDetectionOutputParameter | pb.Yolov3DetectionOutputParameter
    anchor_sizes: list[list[list[float]]]  # by bottom and anchor: (width, height) in cells of the bottom

    def shapes(self, bottoms: Shapes) -> Shapes:
        require_positive(self.settings, "num_classes", "num_box")
        for shape in bottoms:
            require_axis_count(shape, 4, 4)
            expected = (bottoms[0][0], self.settings.num_box * (5 + self.settings.num_classes), *shape[2:])
            require(shape == expected, f"a bottom has shape {shape}; expected {expected} for num_box and num_classes")
        return [(1, 1, 1, 7)]

    def score_classes(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the probabilities and the indices of each box's candidate classes, given the class `logits`."""
        raise NotImplementedError

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        cells = torch.cat(list(map(self._decode_bottom, bottoms, self.anchor_sizes)), 1)
        probabilities, classes = self.score_classes(cells[..., 5:])
        scores = (probabilities * cells[..., 4:5].sigmoid()).flatten(1)
        boxes = cells[:, :, None, :4].expand(*probabilities.shape, 4).flatten(1, 2)
        images, _, indices = select_boxes(
            boxes[:, None],
            scores[:, None],
            score_threshold=self.settings.confidence_threshold,
            iou_threshold=self.settings.nms_threshold,
        ).unbind(1)
        labels = classes.flatten(1)[images, indices] + 1  # 0 is the background, as in SSD
        return [format_detections(images, labels, scores[images, indices], boxes[images, indices], scores.shape[0])]

    def _decode_bottom(self, bottom: Tensor, anchor_sizes: list[list[float]]) -> Tensor:
        """Return the rows (*box, objectness logit, *class logits) of `bottom`, for each image."""
        height, width = bottom.shape[2:]
        cells = bottom.detach().permute(0, 2, 3, 1).unflatten(3, (self.settings.num_box, -1))
        positions = create_position_grid(bottom)[:, :, None]
        sizes = cells[..., 2:4].exp() * bottom.new_tensor(anchor_sizes)
        boxes = convert_to_corners(positions + cells[..., :2].sigmoid(), sizes) / bottom.new_tensor([width, height] * 2)
        return torch.cat([boxes, cells[..., 4:]], -1).flatten(1, 3)

    def _read_anchor_size(self, index: int, cell_size: float = 1) -> list[float]:
        size = self.settings.biases[2 * index : 2 * index + 2]
        require_field(self.settings, "biases", len(size) == 2, f"a width and a height for anchor {index}")
        return [length / cell_size for length in size]


@register
class YoloDetectionOutput(_YoloOutput):
    """YOLOv2's output: each box has its most probable class, by a softmax."""

    bottom_count_range = (1, 2)

    def setup(self) -> None:
        settings = self.settings = self.spec.yolo_detection_output_param
        require_field(settings, "coords", settings.coords == 4, "4")
        self.anchor_sizes = [list(map(self._read_anchor_size, range(settings.num_box)))] * len(self.spec.bottom)

    def score_classes(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return logits.softmax(-1).max(-1, keepdim=True)


@register
class Yolov3DetectionOutput(_YoloOutput):
    """YOLOv3's output: each class of each box is a candidate, with an independent probability."""

    bottom_count_range = (1, math.inf)

    def setup(self) -> None:
        settings = self.settings = self.spec.yolov3_detection_output_param
        scale_count, anchor_count = len(self.spec.bottom), settings.num_box
        require_field(settings, "mask_group_num", settings.mask_group_num == scale_count, f"{scale_count} bottoms")
        require_value_count("mask", settings.mask, [scale_count * anchor_count], "box of each bottom")
        cell_sizes = settings.anchors_scale[:scale_count]
        has_cell_sizes = len(cell_sizes) == scale_count and all(cell_sizes)
        require_field(settings, "anchors_scale", has_cell_sizes, "a positive value per bottom")
        self.anchor_sizes = [
            [self._read_anchor_size(index, cell_size) for index in settings.mask[scale * anchor_count :][:anchor_count]]
            for scale, cell_size in enumerate(cell_sizes)
        ]

    def score_classes(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return logits.sigmoid(), torch.arange(logits.shape[-1], device=logits.device).expand_as(logits)
