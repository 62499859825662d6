"""Gentle AdaBoost with a rejection threshold after every tree."""

from dataclasses import replace

import numpy as np

from faceverify.detection.npd.cascade import Cascade
from faceverify.detection.npd.formats import ARRAY_NAMES
from faceverify.detection.npd.scan import score_patches
from faceverify.detector_training.npd.trees import grow_tree

MAX_RELATIVE_WEIGHT = 100  # times the class mean, which limits the influence of mislabelled samples


def create_empty_cascade(side: int) -> Cascade:
    pairs, values = np.empty((0, 2), np.int32), np.empty(0, np.float32)
    return Cascade(side, np.empty(0, np.int32), values, pixels=pairs, intervals=pairs, children=pairs, leaves=values)


def compute_max_miss_rate(tree_count: int) -> float:
    """Return the maximum fraction of face windows that a cascade of `tree_count` trees may reject.

    Dozens of windows cover each face, and a few accepted ones suffice to detect it.
    """
    return 0.05 * np.log1p(tree_count / 30)


class Booster:
    """The boosting state: a cascade, its sample patches and their scores. A rejected sample's score is -inf."""

    def __init__(self, cascade: Cascade, positives: np.ndarray, held_out: np.ndarray, negative_capacity: int) -> None:
        self.cascade = cascade
        self.patches = np.concatenate([positives, held_out, np.zeros((negative_capacity, cascade.side**2), np.uint8)])
        self.scores = score_patches(cascade, self.patches)
        self.positive_slice = slice(len(positives))
        self.held_out_slice = slice(len(positives), len(positives) + len(held_out))
        self.negative_slice = slice(self.held_out_slice.stop, None)
        self.scores[self.negative_slice] = -np.inf

    @property
    def negatives(self) -> np.ndarray:
        return self.patches[self.negative_slice][self.scores[self.negative_slice] > -np.inf]

    @property
    def negative_count(self) -> int:
        return int(np.sum(self.scores[self.negative_slice] > -np.inf))

    @property
    def recall(self) -> float:
        """The fraction of held-out face windows that the cascade accepts."""
        return float(np.mean(self.scores[self.held_out_slice] > -np.inf))

    def add_negatives(self, new_patches: np.ndarray) -> None:
        """Discard the rejected negatives, and append `new_patches` up to the capacity."""
        patches, scores = self.patches[self.negative_slice], self.scores[self.negative_slice]
        is_active = scores > -np.inf
        count = is_active.sum()
        if not is_active[:count].all():
            patches[:count], scores[:count] = patches[is_active], scores[is_active]
            scores[count:] = -np.inf
        new_patches = new_patches[: len(patches) - count]
        patches[count : count + len(new_patches)] = new_patches
        scores[count : count + len(new_patches)] = score_patches(self.cascade, new_patches)

    def add_tree(self, depth: int, rng: np.random.Generator) -> None:
        weights = np.zeros(len(self.patches))
        for samples, sign in (self.positive_slice, 1), (self.negative_slice, -1):
            is_active = self.scores[samples] > -np.inf
            margins = sign * self.scores[samples][is_active].astype(np.float64)
            weights[samples][is_active] = sign * _compute_sample_weights(margins)
        tree = grow_tree(self.patches, weights, depth, rng)
        self.scores += score_patches(tree, self.patches)
        # The trees overfit their training samples, so the threshold is set on held-out faces.
        held_out_scores = np.sort(self.scores[self.held_out_slice])
        max_miss_count = int(compute_max_miss_rate(len(self.cascade) + 1) * len(held_out_scores))
        threshold = held_out_scores[max(max_miss_count, np.sum(held_out_scores == -np.inf))]
        self.scores[self.scores < threshold] = -np.inf
        self.cascade = _concatenate_cascades(self.cascade, replace(tree, thresholds=np.array([threshold])))


def _compute_sample_weights(margins: np.ndarray) -> np.ndarray:
    """Return exp(-`margins`) for one class, clipped and normalised to a sum of 0.5."""
    weights = np.exp(margins.min(initial=np.inf) - margins)
    weights = np.minimum(weights, MAX_RELATIVE_WEIGHT * weights.sum() / max(1, len(weights)))
    return weights / (2 * weights.sum())


def _concatenate_cascades(cascade: Cascade, suffix: Cascade) -> Cascade:
    def offset_nodes(nodes: np.ndarray) -> np.ndarray:
        return np.where(nodes < 0, nodes - len(cascade.leaves), nodes + len(cascade.pixels))

    suffix_arrays = vars(suffix) | {"roots": offset_nodes(suffix.roots), "children": offset_nodes(suffix.children)}
    arrays: dict = {name: np.concatenate([getattr(cascade, name), suffix_arrays[name]]) for name in ARRAY_NAMES}
    return Cascade(cascade.side, **arrays)
