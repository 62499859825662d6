"""ONNX translations of our own operators, and of those that PyTorch's exporter lacks or translates incorrectly."""

import math
from collections.abc import Callable
from typing import Any

import torch
from onnxscript import opset18

import caffe.layer_types  # noqa: F401  (defines the operators in torch.ops.caffe)

op: Any = opset18  # its type annotations do not cover traced values


def _translate_stable_sort(tensor: Any, stable: bool, dim: int, descending: bool) -> Any:
    return op.TopK(tensor, op.Shape(tensor, start=dim, end=dim + 1), axis=dim, largest=descending)  # TopK is stable


def _translate_batch_norm(
    tensor: Any, weight: Any, bias: Any, means: Any, variances: Any, training: bool, momentum: float, eps: float
) -> Any:
    """Return ONNX operations that normalize `tensor` by its batch statistics.

    The exporter's own translation uses the running statistics. Only the first element of the result is used.
    """
    axes = op.Constant(value_ints=[0, *range(2, len(tensor.shape))])
    centered = op.Sub(tensor, op.ReduceMean(tensor, axes))
    variance = op.Add(op.ReduceMean(op.Mul(centered, centered), axes), op.Constant(value_float=eps))
    return op.Div(centered, op.Sqrt(variance)), *(op.Identity(statistic) for statistic in (means, variances) * 2)


def _translate_pool_regions(features: Any, rois: Any, spatial_scale: float, pooled_h: int, pooled_w: int) -> Any:
    return op.MaxRoiPool(features, rois, pooled_shape=[pooled_h, pooled_w], spatial_scale=spatial_scale)


def _create_integers(*values: int) -> Any:
    return op.Constant(value_ints=list(values))


def _translate_select_boxes(
    boxes: Any, scores: Any, score_threshold: float, iou_threshold: float, top_k: int, keep_top_k: int, eta: float
) -> Any:
    """Return ONNX operations for `caffe.layer_types.boxes.select_boxes`. `eta` must be 1.

    NonMaxSuppression has neither `top_k` nor boxes per class, so it gets each class's candidates as a separate image.
    """
    _, class_count, box_count = scores.shape
    candidate_count = box_count if top_k < 0 else min(top_k, box_count)
    scores, box_indices = op.TopK(scores, _create_integers(candidate_count), axis=2)
    coordinate_indices = op.Expand(op.Unsqueeze(box_indices, _create_integers(3)), _create_integers(4))
    boxes = op.GatherElements(op.Expand(boxes, _create_integers(class_count, 1, 1)), coordinate_indices, axis=2)
    # ONNX would swap the corners of an inverted box, which Caffe treats as empty.
    starts, ends = op.Split(op.Reshape(boxes, _create_integers(-1, candidate_count, 4)), axis=2, num_outputs=2)
    selected = op.NonMaxSuppression(
        op.Concat(starts, op.Max(starts, ends), axis=2),
        op.Reshape(scores, _create_integers(-1, 1, candidate_count)),
        _create_integers(candidate_count),
        op.Constant(value_floats=[min(iou_threshold, 1.0)]),
        op.Constant(value_floats=[score_threshold]),
    )
    flat = _create_integers(-1)
    positions = op.ReduceSum(op.Mul(selected, _create_integers(candidate_count, 0, 1)), flat, keepdims=0)
    if 0 <= keep_top_k < class_count * candidate_count:
        positions = _keep_best_positions(positions, scores, class_count * candidate_count, keep_top_k)
    class_positions = op.Div(positions, _create_integers(candidate_count))
    columns = (
        op.Div(class_positions, _create_integers(class_count)),
        op.Mod(class_positions, _create_integers(class_count)),
        op.Gather(op.Reshape(box_indices, flat), positions),
    )
    return op.Concat(*(op.Unsqueeze(column, flat) for column in columns), axis=1)


def _keep_best_positions(positions: Any, scores: Any, scores_per_image: int, limit: int) -> Any:
    """Return those `positions` in the flattened `scores` that are among the `limit` best positions of their image."""
    flat = _create_integers(-1)
    scores = op.Reshape(scores, flat)
    no_scores = op.Expand(op.Constant(value_float=-math.inf), op.Shape(scores))
    table = op.ScatterElements(no_scores, positions, op.Gather(scores, positions))
    table = op.Reshape(table, _create_integers(-1, scores_per_image))
    best_scores, best_indices = op.TopK(table, _create_integers(limit), axis=1)
    best_table = op.ScatterElements(op.Reshape(no_scores, op.Shape(table)), best_indices, best_scores, axis=1)
    is_best = op.Greater(op.Reshape(best_table, flat), no_scores)
    return op.Compress(positions, op.Gather(is_best, positions))


OPSET = op.version
TRANSLATIONS: dict[Callable, Callable] = {
    torch.ops.caffe.pool_regions.default: _translate_pool_regions,
    torch.ops.caffe.select_boxes.default: _translate_select_boxes,
    torch.ops.aten.sort.stable: _translate_stable_sort,
    torch.ops.aten._native_batch_norm_legit_functional.default: _translate_batch_norm,
}
