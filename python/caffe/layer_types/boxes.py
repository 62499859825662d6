"""Box operations that the detection layers share. A box is (x1, y1, x2, y2), along the last axis of a tensor."""

import cv2
import numpy as np
import torch
from torch import Tensor

from caffe.layer_types.base import Layer

NO_SCORE_THRESHOLD = torch.finfo(torch.float32).min
NO_LIMIT = -1


class BoxSelection(Layer):
    """Base class of the layers that select boxes. They propagate no gradient."""

    is_traceable = False
    has_dynamic_shape = True


def create_position_grid(features: Tensor) -> Tensor:
    """Return the (x, y) of each position of the NCHW `features`, with the shape (height, width, 2)."""
    rows, columns = (torch.arange(count, device=features.device) for count in features.shape[2:])
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)


def convert_to_corners(centers: Tensor, sizes: Tensor) -> Tensor:
    """Return the boxes with the (x, y) `centers` and the (width, height) `sizes`."""
    return torch.cat([centers - sizes / 2, centers + sizes / 2], -1)


def apply_box_offsets(corners: Tensor, sizes: Tensor, offsets: Tensor) -> Tensor:
    """Return the boxes with the top-left `corners` and `sizes`, moved and scaled by `offsets`.

    An offset is (dx, dy, log(width ratio), log(height ratio)), as in Girshick et al., 2014, appendix C.
    """
    return convert_to_corners(corners + (offsets[..., :2] + 0.5) * sizes, offsets[..., 2:].exp() * sizes)


def format_detections(images: Tensor, labels: Tensor, scores: Tensor, boxes: Tensor, batch_size: int) -> Tensor:
    """Return SSD's detection blob, of shape (1, 1, detections, 7), with the rows (image, label, score, *box).

    If there is no detection in the whole batch, each image gets one row with -1 in the other columns.
    """
    rows = torch.cat([torch.stack([images.to(scores), labels.to(scores), scores], 1), boxes], 1)
    image_indices = torch.arange(batch_size, device=rows.device).to(rows)
    placeholders = torch.cat([image_indices[:, None], rows.new_full((batch_size, 6), -1)], 1)
    return replace_empty_rows(rows, placeholders)[None, None]


def replace_empty_rows(rows: Tensor, placeholders: Tensor) -> Tensor:
    """Return the matrix `rows`, or `placeholders` if it has no row."""
    is_empty = torch.ones_like(rows).sum() == 0  # a tensor, so that an exported graph has both cases
    return torch.cat([rows, placeholders[is_empty.expand(placeholders.shape[0])]])


def select_boxes(
    boxes: Tensor,
    scores: Tensor,
    *,
    score_threshold: float,
    iou_threshold: float,
    top_k: int = NO_LIMIT,
    keep_top_k: int = NO_LIMIT,
    eta: float = 1,
) -> Tensor:
    """Apply greedy non-maximum suppression to each class of each image.

    Parameters
    ----------
    boxes : Tensor of shape (images, 1 or classes, boxes, 4)
    scores : Tensor of shape (images, classes, boxes)
    score_threshold : float
        Candidates must have a higher score.
    iou_threshold : float
        A box is suppressed if its intersection over union with a selected box is higher.
    top_k : int
        The maximum number of candidates per class. Of equal scores, the lower index is first.
    keep_top_k : int
        The maximum number of selected boxes per image.
    eta : float
        Each selected box multiplies `iou_threshold` by `eta`, while the threshold exceeds 0.5.

    Returns
    -------
    Tensor of shape (selected boxes, 3)
        The indices into `scores`, sorted by image, class and descending score.
    """
    # A call through PyTorch's dispatcher would import its compiler, which takes a second.
    select = SELECT_BOXES_OPERATOR if torch.compiler.is_exporting() else _select_boxes
    return select(boxes.detach(), scores.detach(), score_threshold, iou_threshold, top_k, keep_top_k, eta)


def _select_boxes(
    boxes: Tensor, scores: Tensor, score_threshold: float, iou_threshold: float, top_k: int, keep_top_k: int, eta: float
) -> Tensor:
    all_boxes, all_scores = boxes.expand(*scores.shape, 4).numpy(force=True), scores.numpy(force=True)
    no_rows = np.empty((0, 3), np.int64)
    batch_rows = [no_rows]
    for image, image_scores in enumerate(all_scores):
        is_candidate = np.ascontiguousarray(image_scores > score_threshold)
        class_rows = [no_rows]
        for label in np.flatnonzero(is_candidate.any(1)):
            candidates = np.flatnonzero(is_candidate[label])
            candidates = candidates[_rank_scores(image_scores[label, candidates], top_k)]
            selected = candidates[_suppress_overlaps(all_boxes[image, label, candidates], iou_threshold, eta)]
            class_rows.append(np.stack(np.broadcast_arrays(image, label, selected), 1))
        rows = np.concatenate(class_rows)
        batch_rows.append(rows[np.sort(_rank_scores(image_scores[rows[:, 1], rows[:, 2]], keep_top_k))])
    return torch.from_numpy(np.concatenate(batch_rows)).to(scores.device)


def _rank_scores(scores: np.ndarray, limit: int) -> np.ndarray:
    """Return the indices of the `limit` highest `scores` in descending order, or of all if `limit` is negative."""
    return np.argsort(-scores, kind="stable")[: limit if limit >= 0 else None]


def _suppress_overlaps(ranked_boxes: np.ndarray, iou_threshold: float, eta: float) -> np.ndarray:
    """Return the mask of the `ranked_boxes` that overlap no earlier selected box."""
    rectangles = ranked_boxes.astype(np.float64)
    with np.errstate(invalid="ignore"):  # a diverged net has infinite coordinates
        rectangles[:, 2:] -= rectangles[:, :2]
    # An empty box overlaps nothing in Caffe, but every other empty box in OpenCV.
    is_selected = ~(rectangles[:, 2:] > 0).all(1)
    nonempty = np.flatnonzero(~is_selected)
    equal_scores = [1.0] * len(nonempty)  # OpenCV's sort is stable
    survivors = cv2.dnn.NMSBoxes(rectangles[nonempty].tolist(), equal_scores, 0, iou_threshold, eta)
    is_selected[nonempty[np.asarray(survivors, np.int64)]] = True
    return is_selected


SELECT_BOXES_OPERATOR = torch.library.custom_op("caffe::select_boxes", _select_boxes, mutates_args=())


@SELECT_BOXES_OPERATOR.register_fake
def _allocate_selected_indices(boxes: Tensor, *_: object) -> Tensor:
    return boxes.new_empty((torch.library.get_ctx().new_dynamic_size(), 3), dtype=torch.int64)
