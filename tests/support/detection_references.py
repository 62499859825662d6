"""Naive loops for the detection layers. A box is (x1, y1, x2, y2)."""

import itertools
import math

import numpy as np


def compute_iou(first, second, extent=0):
    """Return the intersection over union of two boxes. `extent` is 1 if their ends are inclusive pixels."""
    width, height = np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2]) + extent
    if min(width, height) <= 0:
        return 0
    areas = [np.prod(box[2:] - box[:2] + extent) for box in (first, second)]
    return width * height / (sum(areas) - width * height)


def suppress_candidates(candidates, threshold, top_k=None, eta=1, extent=0):
    """Return the tuples (score, box, ...) in `candidates` that survive greedy suppression, best first."""
    selected = []
    for candidate in sorted(candidates, key=lambda candidate: -candidate[0])[:top_k]:
        if all(compute_iou(candidate[1], other[1], extent) <= threshold for other in selected):
            selected.append(candidate)
            threshold *= eta if threshold > 0.5 else 1
    return selected


def create_box(center, size):
    return np.concatenate([center - size / 2, center + size / 2])


def decode_box(offset, prior, code_type):
    size = prior[2:] - prior[:2]
    if code_type == "CENTER_SIZE":
        return create_box((prior[:2] + prior[2:]) / 2 + offset[:2] * size, np.exp(offset[2:]) * size)
    return prior + offset * (1 if code_type == "CORNER" else np.tile(size, 2))


def detect_ssd(boxes, scores, confidence, keep_top_k=None, background=0, **suppression):
    """Return SSD's detection rows for `boxes[image][prior][class]` and `scores[image][prior][class]`."""
    rows = []
    for image, label in np.ndindex(len(scores), scores.shape[2]):
        pairs = zip(scores[image, :, label], boxes[image, :, label], strict=True)
        candidates = [pair for pair in pairs if pair[0] > confidence and label != background]
        rows += [(image, label, score, *box) for score, box in suppress_candidates(candidates, **suppression)]
    best_rows = set()
    for _, image_rows in itertools.groupby(rows, lambda row: row[0]):
        best_rows.update(sorted(image_rows, key=lambda row: -row[2])[:keep_top_k])
    return np.array([row for row in rows if row in best_rows])


def propose_regions(scores, offsets, image_info, anchors, stride, min_size, keep_top_k, **suppression):
    """Return the rows (image, *box, score) of Faster R-CNN's proposals, for `anchors` with inclusive ends."""
    rows = []
    for image, (height, width, scale) in enumerate(image_info):
        candidates = []
        for y, x, index in np.ndindex(*scores.shape[2:], len(anchors)):
            anchor = anchors[index] + np.array([x, y, x, y]) * stride + [0, 0, 1, 1]
            box = decode_box(offsets[image, 4 * index : 4 * index + 4, y, x], anchor, "CENTER_SIZE")
            box = box.clip(0, [width - 1, height - 1] * 2)
            is_large = min(box[2:] - box[:2] + 1) >= min_size * scale
            candidates.append((scores[image, len(anchors) + index, y, x] * is_large, box))
        selected = suppress_candidates(candidates, extent=1, **suppression)[:keep_top_k]
        rows += [(image, *box, score) for score, box in selected]
    return np.array(rows)


def compute_sigmoid(values):
    return 1 / (1 + np.exp(-values))


def detect_yolo(bottoms, anchor_sizes, version, confidence, threshold):
    """Return YOLO's detection rows. `anchor_sizes[bottom][anchor]` is a (width, height) in cells."""
    rows = []
    for image in range(len(bottoms[0])):
        candidates = []
        for bottom, sizes in zip(bottoms, anchor_sizes, strict=True):
            grid = np.array(bottom.shape[:1:-1])
            for y, x, index in np.ndindex(*bottom.shape[2:], len(sizes)):
                cell = bottom[image, :, y, x].reshape(len(sizes), -1)[index]
                box = create_box(
                    (compute_sigmoid(cell[:2]) + np.array([x, y])) / grid, np.exp(cell[2:4]) * sizes[index] / grid
                )
                probabilities = compute_sigmoid(cell[5:]) if version == 3 else np.exp(cell[5:]) / np.exp(cell[5:]).sum()
                for label in range(len(probabilities)) if version == 3 else [probabilities.argmax()]:
                    if (score := probabilities[label] * compute_sigmoid(cell[4])) > confidence:
                        candidates.append((score, box, label + 1))
        rows += [(image, label, score, *box) for score, box, label in suppress_candidates(candidates, threshold)]
    return np.array(rows)


def pool_position_sensitive(features, rois, scale, group_size):
    planes = features.reshape(len(features), -1, group_size, group_size, *features.shape[2:])
    top = np.zeros((len(rois), *planes.shape[1:4]))
    for index, channel, row, column in np.ndindex(top.shape):
        image, x1, y1, x2, y2 = np.floor(rois[index] + 0.5).astype(int)
        ranges = []
        for position, first, last in ((row, y1, y2), (column, x1, x2)):
            size = max((last + 1 - first) * scale, 0.1) / group_size
            start, end = first * scale + position * size, first * scale + (position + 1) * size
            ranges.append(slice(max(math.floor(start), 0), max(math.ceil(end), 0)))
        values = planes[image, channel, row, column, *ranges]
        top[index, channel, row, column] = values.mean() if values.size else 0
    return top
