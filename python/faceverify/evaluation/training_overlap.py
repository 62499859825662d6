"""Exclusion of a model's training identities from its evaluation."""

import posixpath
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from faceverify.datasets.pair_sets.pair_set import PairSet
from faceverify.errors import InputError
from faceverify.evaluation.cross_validation import plan_splits
from faceverify.storage.features import Features

type PairSampler = Callable[[Sequence[str]], PairSet]


def exclude_training_identities(
    pairs: PairSet, features: Features, sample_pairs: PairSampler | None = None, count_only: bool = False
) -> tuple[PairSet, dict[str, Any]]:
    """Remove every pair with an identity that the model was trained on.

    Parameters
    ----------
    pairs, features
        The pair set, and the features of its images.
    sample_pairs
        Samples a new pair set from the remaining images. Pass it if `pairs` was sampled instead of read from a list.
    count_only
        Count the training identities, but remove no pair.

    Returns
    -------
    pairs : PairSet
        The pair set to score.
    summary : dict
        The `training_overlap` entry of metrics.json.

    Raises
    ------
    InputError
        If too few pairs remain to be scored.
    """
    identities = _find_training_identities(pairs, features)
    status = features.provenance.get("training_overlap", "unknown")
    summary = {"status": status, "identities": len(identities), "excluded": False}
    if count_only or not len(identities):
        return pairs, summary
    is_unseen = ~np.isin(pairs.identity_indices, identities)
    is_unseen_pair = is_unseen[pairs.first] & is_unseen[pairs.second]
    try:
        if sample_pairs and is_unseen.any():
            remaining = sample_pairs([pairs.images[index] for index in np.flatnonzero(is_unseen)])
        else:
            remaining = _select_pairs(pairs, is_unseen_pair)
        plan_splits(remaining, supervised=False)
    except InputError:
        raise InputError(
            f"{pairs.name}: the model was trained on {len(identities):,} of the {len(set(pairs.identity_indices)):,} "
            f"identities, such as that of {pairs.images[is_unseen.argmin()]}, and too few remain for at least 2 folds. "
            "Use other identities; the eval commands' --keep-training-identities scores them but overstates accuracy"
        ) from None
    return remaining, summary | {"excluded": True}


def _find_training_identities(pairs: PairSet, features: Features) -> np.ndarray:
    if features.in_training_set is None:
        return np.empty(0, np.intp)
    rows = pairs.find_feature_rows(features.paths)
    is_match = features.in_training_set[rows]
    if pairs.has_identity_names:  # a match of any image in a directory counts, even if no pair uses that image
        directories = np.array([posixpath.dirname(path) for path in features.paths])
        is_match = np.isin(directories[rows], directories[features.in_training_set])
    return np.unique(pairs.identity_indices[is_match])


def _select_pairs(pairs: PairSet, is_selected: np.ndarray) -> PairSet:
    """Return the subset of `pairs` in the mask `is_selected`, without folds that lack genuine or impostor pairs."""
    folds = [fold for fold in range(pairs.fold_count) if pairs.has_both_classes(is_selected & (pairs.fold == fold))]
    is_selected = is_selected & np.isin(pairs.fold, folds)
    images = pairs.get_image_indices(is_selected)
    return replace(
        pairs,
        images=[pairs.images[index] for index in images],
        identity_indices=pairs.identity_indices[images],
        first=np.searchsorted(images, pairs.first[is_selected]),
        second=np.searchsorted(images, pairs.second[is_selected]),
        same=pairs.same[is_selected],
        fold=np.searchsorted(folds, pairs.fold[is_selected]),
    )
