"""Random folds and random pairs, for data that has no published protocol."""

import posixpath
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, combinations

import numpy as np

from faceverify.datasets.pair_sets.pair_set import CUSTOM_SET_NAME, Pair, PairSet, normalize_path
from faceverify.errors import InputError

MAX_FOLD_COUNT = 10
MAX_PAIRS_PER_CLASS = 500  # in a fold


def assign_folds(pairs: PairSet, rng: np.random.Generator) -> PairSet:
    """Return `pairs` with random folds, each of which omits some identities so that they can be used for fitting.

    Impostor pairs connect all identities, so identity-disjoint folds would drop pairs. Instead `rng` partitions the
    identities into up to five groups, and each combination of two groups is a fold. The pairs within one group are
    distributed over that group's folds.
    """
    identity_count = int(pairs.identity_indices.max()) + 1
    for group_count in (5, 4, 3):
        fold_by_groups = np.zeros((group_count, group_count), dtype=np.intp)
        for fold, (low, high) in enumerate(combinations(range(group_count), 2)):
            fold_by_groups[low, high] = fold_by_groups[high, low] = fold
        for _ in range(10 if identity_count >= 2 * group_count else 0):
            image_groups = (rng.permutation(identity_count) % group_count)[pairs.identity_indices]
            first_groups, second_groups = image_groups[pairs.first], image_groups[pairs.second]
            for class_mask in (pairs.same, ~pairs.same):
                for group in range(group_count):
                    indices = np.flatnonzero(class_mask & (first_groups == group) & (second_groups == group))
                    second_groups[indices] = (group + 1 + np.arange(len(indices)) % (group_count - 1)) % group_count
            folds = fold_by_groups[first_groups, second_groups]
            if all(pairs.has_both_classes(folds == fold) for fold in range(fold_by_groups.max() + 1)):
                return replace(pairs, fold=folds)
    counts = f"{pairs.same.sum()} genuine and {(~pairs.same).sum()} impostor pairs of {identity_count} identities"
    raise InputError(f"{counts} are too few for folds that contain both classes; add pairs or a fold column")


def sample_pair_set(paths: Sequence[str], rng: np.random.Generator) -> PairSet:
    """Sample balanced, identity-disjoint folds of pairs.

    Parameters
    ----------
    paths : sequence of str
        Image paths. An image's identity is its first directory after the prefix that all paths have in common.
    rng : numpy.random.Generator

    Returns
    -------
    PairSet

    Raises
    ------
    InputError
        If an image is in no identity's directory, or fewer than 4 identities have two images.
    """
    images = sorted(map(normalize_path, paths))
    directories = [posixpath.dirname(image) for image in images]
    common_prefix = posixpath.commonprefix([f"{directory}/" for directory in directories])
    prefix_length = common_prefix.rfind("/") + 1 if any(directories) else 0

    def get_identity(image: str) -> str:
        return image[prefix_length:].partition("/")[0]

    images_by_identity = defaultdict(list)
    for image in images:
        if "/" not in image[prefix_length:]:
            raise InputError(f"{image} is not in a subdirectory; use one subdirectory per identity, or --pairs")
        images_by_identity[get_identity(image)].append(image)
    groups = list(images_by_identity.values())
    # The stable sort puts the identities with a genuine pair first, which distributes them evenly over the folds.
    groups = sorted((groups[index] for index in rng.permutation(len(groups))), key=lambda group: len(group) < 2)
    usable_count = sum(len(group) > 1 for group in groups)
    if usable_count < 4:
        source = f"the {len(images):,} images under {common_prefix[:prefix_length] or './'}"
        raise InputError(f"among {source}, {usable_count} identities have two or more images; expected at least 4")
    fold_count = min(MAX_FOLD_COUNT, max(usable_count // 4, min(3, usable_count // 2)))
    pairs = []
    for fold in range(fold_count):
        genuine_pairs = _sample_genuine_pairs(groups[fold::fold_count], rng)
        impostor_pairs = _sample_impostor_pairs(groups[fold::fold_count], rng)
        count = min(len(genuine_pairs), len(impostor_pairs))
        pairs += [Pair(*pair, same=True, fold=fold) for pair in genuine_pairs[:count]]
        pairs += [Pair(*pair, same=False, fold=fold) for pair in impostor_pairs[:count]]
    return PairSet.from_pairs(CUSTOM_SET_NAME, pairs, get_identity)


def _sample_genuine_pairs(groups: list[list[str]], rng: np.random.Generator) -> list[tuple[str, str]]:
    """Return up to MAX_PAIRS_PER_CLASS genuine pairs from `groups`, the image lists of the identities.

    The groups are sampled round-robin, so that an identity with many images does not dominate.
    """
    samples = [_sample_pairs(group, np.arange(len(group)) + 1, rng) for group in groups[:MAX_PAIRS_PER_CLASS]]
    order = sorted((rank, identity) for identity, pairs in enumerate(samples) for rank in range(len(pairs)))
    return [samples[identity][rank] for rank, identity in order[:MAX_PAIRS_PER_CLASS]]


def _sample_impostor_pairs(groups: list[list[str]], rng: np.random.Generator) -> list[tuple[str, str]]:
    sizes = [len(group) for group in groups]
    return _sample_pairs(list(chain(*groups)), np.repeat(np.cumsum(sizes), sizes), rng)


def _sample_pairs(images: list[str], min_second_indices: np.ndarray, rng: np.random.Generator) -> list[tuple[str, str]]:
    """Sample distinct pairs (i, j) of `images` with j >= min_second_indices[i], without enumerating all of them."""
    cumulative_counts = np.cumsum(len(images) - min_second_indices)
    pair_indices = rng.choice(cumulative_counts[-1], min(cumulative_counts[-1], MAX_PAIRS_PER_CLASS), replace=False)
    first_indices = np.searchsorted(cumulative_counts, pair_indices, side="right")
    second_indices = pair_indices - cumulative_counts[first_indices]  # negative: they count from the end
    return [(images[i], images[j]) for i, j in zip(first_indices, second_indices, strict=True)]
