"""LMNN's compiled inner loops. Distances are squared; a target index of -1 pads the row of a small class.

They use explicit loops, because numba takes seconds to compile an assignment to a slice.
"""

from typing import NamedTuple

import numpy as np

from caffe.system.jit import compile_kernel

EXTRA_IMPOSTORS = 16

compile_fast_kernel = compile_kernel(fastmath={"reassoc", "contract", "nsz"})


class ActiveSet(NamedTuple):
    """The nearest impostors of each anchor i: `impostors[i, :counts[i]]`, each with the weight `weights[i]`."""

    impostors: np.ndarray
    counts: np.ndarray
    weights: np.ndarray


@compile_fast_kernel
def compute_hinge_loss(distances: np.ndarray, radii: np.ndarray) -> float:
    """Return one anchor's total slack in Eq. 3, given its `distances` to the impostors.

    Each of `radii` is the distance to a target neighbour plus the margin.
    """
    total = 0.0
    for radius in radii:
        subtotal = np.float32(0)
        for index in range(len(distances)):
            slack = radius - distances[index]
            subtotal += slack if slack > 0 else np.float32(0)
        total += float(subtotal)
    return total


@compile_fast_kernel
def count_neighbors(distances: np.ndarray, radius: float) -> int:
    count = 0
    radius32 = np.float32(radius)
    for index in range(len(distances)):
        count += distances[index] < radius32
    return count


@compile_fast_kernel
def expand_radius(distances: np.ndarray, radius: float, min_count: int) -> tuple[float, int]:
    """Bisect for a larger `radius` that contains about `min_count` of `distances`. Return it and the actual count."""
    low, high = radius, 1.25 * radius
    count = 0
    is_bracketed = False
    for _ in range(24):
        radius = (low + high) / 2 if is_bracketed else high
        count = count_neighbors(distances, radius)
        if count < min_count:
            low = radius
            high = high if is_bracketed else 2 * high
        elif count > 1.25 * min_count:
            high = radius
            is_bracketed = True
        else:
            break
    return radius, count


@compile_fast_kernel
def select_impostors(
    distances: np.ndarray, radii: np.ndarray, impostors: np.ndarray, counts: np.ndarray, weights: np.ndarray
) -> float:
    """Write each anchor's margin violators, and as many next-nearest points, to its row of `impostors`.

    `distances` and `radii` have one row per anchor. `counts` and `weights` receive each row's length and weight. If the
    points exceed the row's capacity, every w-th is selected with weight w, which keeps the sum an unbiased estimate.
    Return the total slack.
    """
    slack = 0.0
    capacity = impostors.shape[1]
    for anchor in range(len(distances)):
        row = distances[anchor]
        slack += compute_hinge_loss(row, radii[anchor])
        radius = radii[anchor].max()
        radius, candidate_count = expand_radius(row, radius, 2 * count_neighbors(row, radius) + EXTRA_IMPOSTORS)
        radius32 = np.float32(radius)
        stride = max(1.0, candidate_count / capacity)
        next_position = stride * (anchor * 0.6180339887 % 1)  # a per-anchor offset, so that all points get sampled
        position = count = 0
        for index in range(len(row)):
            if row[index] < radius32:
                position += 1
                if position > next_position and count < capacity:
                    impostors[anchor, count] = index
                    count += 1
                    next_position += stride
        counts[anchor], weights[anchor] = count, stride
    return slack


@compile_fast_kernel
def compute_distance(points: np.ndarray, first_index: int, second_index: int) -> np.float32:
    total = np.float32(0)
    for axis in range(points.shape[1]):
        difference = points[first_index, axis] - points[second_index, axis]
        total += difference * difference
    return total


@compile_fast_kernel
def compute_target_distances(points: np.ndarray, anchors: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the distance from each of `anchors` to its `targets`, which are indices into `points`.

    A padding entry has the distance -inf, so that it has no impostors.
    """
    distances = np.full(targets.shape, -np.inf, dtype=np.float32)
    for row in range(len(anchors)):
        for column in range(targets.shape[1]):
            if targets[row, column] >= 0:
                distances[row, column] = compute_distance(points, anchors[row], targets[row, column])
    return distances


@compile_fast_kernel
def accumulate_gradient(
    points: np.ndarray, anchor: int, neighbor: int, weight: float, anchor_gradient: np.ndarray, gradients: np.ndarray
) -> None:
    """Accumulate half the gradient of `weight` times the squared distance between two of `points`.

    The gradient for the index `anchor` is added to `anchor_gradient`, and that for `neighbor` to `gradients[neighbor]`.
    """
    weight32 = np.float32(weight)
    for axis in range(points.shape[1]):
        gradient = weight32 * (points[anchor, axis] - points[neighbor, axis])
        anchor_gradient[axis] += gradient
        gradients[neighbor, axis] -= gradient


@compile_fast_kernel
def compute_loss_and_gradients(
    points: np.ndarray, anchors: np.ndarray, targets: np.ndarray, active_set: ActiveSet
) -> tuple[float, np.ndarray]:
    """Return the loss of Eq. 2, and half its gradient with respect to `points`.

    The sum is over `anchors`, their `targets` and their impostors in `active_set`.
    """
    loss = 0.0
    gradients = np.zeros_like(points)
    anchor_gradient = np.zeros_like(points[0])
    target_weights = np.empty(targets.shape[1])
    target_distances = compute_target_distances(points, anchors, targets)
    for row in range(len(anchors)):
        anchor, weight = anchors[row], active_set.weights[row]
        for column in range(len(target_weights)):
            target_weights[column] = 1
        for index in range(active_set.counts[row]):
            impostor = active_set.impostors[row, index]
            impostor_distance = compute_distance(points, anchor, impostor)
            impostor_weight = 0.0
            for column in range(len(target_weights)):
                slack = 1.0 + target_distances[row, column] - impostor_distance
                if slack > 0:
                    loss += weight * slack
                    target_weights[column] += weight
                    impostor_weight += weight
            if impostor_weight:
                accumulate_gradient(points, anchor, impostor, -impostor_weight, anchor_gradient, gradients)
        for column in range(len(target_weights)):
            target = targets[row, column]
            if target >= 0:
                loss += target_distances[row, column]
                accumulate_gradient(points, anchor, target, target_weights[column], anchor_gradient, gradients)
        for axis in range(points.shape[1]):
            gradients[anchor, axis] += anchor_gradient[axis]
            anchor_gradient[axis] = 0
    return loss, gradients
