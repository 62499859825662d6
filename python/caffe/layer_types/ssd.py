"""PriorBox and DetectionOutput, from the fork of the single-shot detector SSD (Liu et al., 2016)."""

import math

import numpy as np
import torch
from torch import Tensor

from caffe.layer_types.base import Layer, Pass, PrecisionPolicy, Shapes, Tensors, register, require
from caffe.layer_types.boxes import (
    NO_LIMIT,
    NO_SCORE_THRESHOLD,
    BoxSelection,
    apply_box_offsets,
    format_detections,
    select_boxes,
)
from caffe.layer_types.validation import require_axis_count, require_field, require_positive, require_value_count
from caffe.proto import caffe_pb2 as pb
from caffe.system.log import logger

DEFAULT_VARIANCE = 0.1


@register
class PriorBox(Layer):
    """The default boxes of a feature map, as fractions of the image, and their variances.

    The bottoms are the feature map and the image. Only their shapes are used.
    """

    bottom_count_range = (2, 2)
    precision_policy = PrecisionPolicy.MATCH_INPUT

    def setup(self) -> None:
        settings = self.settings = self.spec.prior_box_param
        require_field(settings, "min_size", settings.min_size, "at least one value")
        for name in ("min_size", "aspect_ratio", "variance"):
            require_field(settings, name, all(value > 0 for value in getattr(settings, name)), "positive values")
        require_value_count("max_size", settings.max_size, (0, len(settings.min_size)), "min_size")
        is_larger = all(large > small for small, large in zip(settings.min_size, settings.max_size, strict=False))
        require_field(settings, "max_size", is_larger, f"values above min_size, {settings.min_size}")
        require_value_count("variance", settings.variance, (0, 1, 4), "coordinate")
        self.image_size = self._read_size("img_size", "img_w", "img_h")
        self.step = self._read_size("step", "step_w", "step_h")
        self.box_sizes = np.array(self._list_box_sizes())

    def _read_size(self, field: str, *axis_fields: str) -> np.ndarray | None:
        """Return the (width, height) from `field` or from the two `axis_fields`, or None if none of them is set."""
        if self.settings.HasField(field):
            is_ambiguous = any(map(self.settings.HasField, axis_fields))
            require(not is_ambiguous, f"set either {field} or {' and '.join(axis_fields)}, not both")
            axis_fields = (field, field)
        elif not any(map(self.settings.HasField, axis_fields)):
            return None
        require_positive(self.settings, *axis_fields)
        return np.array([getattr(self.settings, name) for name in axis_fields])

    def _list_box_sizes(self) -> list[tuple[float, float]]:
        """Return the (width, height) in pixels of each box at one position."""
        ratios = [1.0]
        for ratio in self.settings.aspect_ratio:
            if all(abs(ratio - earlier) >= 1e-6 for earlier in ratios):
                ratios += [ratio, 1 / ratio] if self.settings.flip else [ratio]
        sizes = []
        # The fork truncates the sizes to integers, so its models were trained on those.
        for index, side in enumerate(map(int, self.settings.min_size)):
            square_sides = [
                side,
                *(math.sqrt(side * int(large)) for large in self.settings.max_size[index : index + 1]),
            ]
            sizes += [(square_side, square_side) for square_side in square_sides]
            sizes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
        return sizes

    def shapes(self, bottoms: Shapes) -> Shapes:
        for shape in bottoms:
            require_axis_count(shape, 4, 4)
        map_size, input_size = (np.array([width, height]) for *_, height, width in bottoms)
        image_size = input_size if self.image_size is None else self.image_size
        step = image_size / map_size if self.step is None else self.step
        positions = np.stack(np.meshgrid(*map(np.arange, map_size)), -1).reshape(-1, 1, 2)
        centers = (positions + self.settings.offset) * step
        boxes = np.concatenate([(centers + side * self.box_sizes) / image_size for side in (-0.5, 0.5)], -1)
        variances = np.broadcast_to(list(self.settings.variance) or DEFAULT_VARIANCE, boxes.shape)
        planes = [boxes.clip(0, 1) if self.settings.clip else boxes, variances]
        self.priors = np.array(planes, np.float32).reshape(1, 2, -1)
        return [self.priors.shape]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        return context.get_inputs(lambda context: [torch.tensor(self.priors, device=context.device)])


@register
class DetectionOutput(BoxSelection):
    """Decodes the predicted boxes and applies non-maximum suppression.

    The bottoms are the box offsets, the class scores and the priors. RefineDet (Zhang et al., 2018) adds the
    objectness scores and the offsets of its first stage.
    """

    bottom_count_range = (3, 5)

    def setup(self) -> None:
        settings = self.settings = self.spec.detection_output_param
        require_positive(settings, "num_classes")
        suppression = settings.nms_param
        require_field(suppression, "nms_threshold", suppression.nms_threshold >= 0, "a non-negative value")
        require_field(suppression, "eta", 0 < suppression.eta <= 1, "a value in (0, 1]")
        self.box_set_count = 1 if settings.share_location else settings.num_classes
        if settings.save_output_param.output_directory or settings.visualize:
            logger.warning(
                f'Layer "{self.spec.name}": save_output_param and visualize have no effect; '
                f'read the detections from the blob "{self.spec.top[0]}"'
            )

    def shapes(self, bottoms: Shapes) -> Shapes:
        prior_shape = bottoms[2]
        is_prior_shape = len(prior_shape) >= 3 and prior_shape[1] == 2 and math.prod(prior_shape[2:]) % 4 == 0
        require(is_prior_shape, f"the priors have shape {prior_shape}; expected (1, 2, 4 * priors)")
        self.prior_count = math.prod(prior_shape[2:]) // 4
        values_per_prior = {0: 4 * self.box_set_count, 1: self.settings.num_classes, 3: 2, 4: 4}
        for index, shape in enumerate(bottoms):
            if index in values_per_prior:
                expected = (*bottoms[0][:1], self.prior_count * values_per_prior[index])
                message = f'bottom "{self.spec.bottom[index]}" has shape {shape}; expected {expected}'
                require((*shape[:1], math.prod(shape[1:])) == expected, f"{message} for {self.prior_count} priors")
        return [(1, 1, 1, 7)]

    def forward(self, bottoms: Tensors, params: Tensors, context: Pass) -> Tensors:
        settings = self.settings
        offsets, scores, priors, *first_stage = (bottom.detach() for bottom in bottoms)
        prior_boxes, variances = priors[0].reshape(2, self.prior_count, 4)
        scores = scores.reshape(-1, self.prior_count, settings.num_classes).transpose(1, 2)
        if first_stage:
            objectness = first_stage[0].reshape(-1, 1, self.prior_count, 2)[..., 1]
            scores = scores.masked_fill(objectness < settings.objectness_score, 0)
        if len(first_stage) == 2:
            prior_boxes = self._decode_boxes(first_stage[1].reshape(-1, 1, self.prior_count, 4), prior_boxes, variances)
        offsets = offsets.reshape(-1, self.prior_count, self.box_set_count, 4).transpose(1, 2)
        boxes = self._decode_boxes(offsets, prior_boxes, variances)
        boxes = boxes.clamp(0, 1) if settings.clip else boxes
        is_background = torch.arange(settings.num_classes, device=scores.device) == settings.background_label_id
        has_threshold = settings.HasField("confidence_threshold")
        images, labels, indices = select_boxes(
            boxes,
            scores.masked_fill(is_background[:, None], -math.inf),
            score_threshold=settings.confidence_threshold if has_threshold else NO_SCORE_THRESHOLD,
            iou_threshold=settings.nms_param.nms_threshold,
            top_k=settings.nms_param.top_k if settings.nms_param.HasField("top_k") else NO_LIMIT,
            keep_top_k=settings.keep_top_k,
            eta=settings.nms_param.eta,
        ).unbind(1)
        selected_boxes = boxes[images, labels % self.box_set_count, indices]
        return [format_detections(images, labels, scores[images, labels, indices], selected_boxes, scores.shape[0])]

    def _decode_boxes(self, offsets: Tensor, priors: Tensor, variances: Tensor) -> Tensor:
        if not self.settings.variance_encoded_in_target:
            offsets = offsets * variances
        if self.settings.code_type == pb.PriorBoxParameter.CORNER:
            return priors + offsets
        sizes = priors[..., 2:] - priors[..., :2]
        if self.settings.code_type == pb.PriorBoxParameter.CORNER_SIZE:
            return priors + offsets * torch.cat([sizes, sizes], -1)
        return apply_box_offsets(priors[..., :2], sizes, offsets)
