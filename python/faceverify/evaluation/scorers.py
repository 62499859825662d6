"""Implementations of the `Scorer` protocol: the CB-VGG paper's cosine and the Siamese paper's pair head."""

import importlib
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from faceverify.errors import InputError
from faceverify.evaluation.config import ScoringConfig
from faceverify.evaluation.cross_validation import ScoreFunction
from faceverify.metric_learning.projection import LMNN_SETTINGS, Projection, fit_projection, normalize_rows
from faceverify.storage.features import Features

BLOCK_SIZE = 1024
HEAD_BATCH_SIZE = 4096
MAX_CONCURRENT_FIT_BYTES = 1280 << 20  # each fit copies its vectors; this is enough for ten fits on LFW


def fuse_features(features: Features, rows: np.ndarray, alpha: float) -> np.ndarray:
    """Return the float32 weighted sum of the blobs of `features` at the indices `rows` (the CB-VGG paper's Eq. 1).

    `alpha` is the weight of the first of two blobs; a blob with weight 0 is not read. Raises InputError if the blobs
    differ in dimension count, or the result is non-finite or constant.
    """
    weights = (alpha, 1 - alpha) if len(features.blobs) == 2 else (1,)
    weighted_blobs = [(weight, blob) for weight, blob in zip(weights, features.blobs.values(), strict=True) if weight]
    if len({blob.shape[1] for _, blob in weighted_blobs}) > 1:
        (first_name, first_blob), (second_name, second_blob) = features.blobs.items()
        widths = f"{first_name} has {first_blob.shape[1]} dimensions and {second_name} has {second_blob.shape[1]}"
        remedy = f"use --alpha 1 for {first_name} or --alpha 0 for {second_name}"
        raise InputError(f"{widths}, so they cannot be averaged; {remedy}")
    fused = np.zeros((len(rows), weighted_blobs[0][1].shape[1]), dtype=np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        for block in _split_range(len(rows), BLOCK_SIZE):
            for weight, blob in weighted_blobs:
                fused[block] += weight * blob[rows[block]].astype(np.float32)
    if len(invalid_rows := rows[~np.isfinite(fused).all(axis=1)]):
        images = f"{len(invalid_rows):,} images, such as {features.paths[invalid_rows[0]]}"
        raise InputError(f"the features of {images}, contain NaN or infinity; the net's training may have diverged")
    if len(fused) and (fused == fused[0]).all():
        raise InputError(f"all {len(fused):,} images have the same features; the net may have dead ReLUs")
    return fused


class CosineScorer:
    """Cosine similarity of rows of `vectors`, after the PCA and LMNN that `config` selects. Zero rows score 0."""

    def __init__(self, vectors: np.ndarray, config: ScoringConfig, provenance: dict[str, Any]) -> None:
        self.vectors = vectors
        self.config = config
        self.provenance = provenance
        self.is_supervised = config.lmnn
        self.is_zero = np.count_nonzero(vectors, axis=1) == 0

    def fit(self, image_indices: np.ndarray, identity_indices: np.ndarray) -> tuple[ScoreFunction, dict[str, Any]]:
        config = self.config
        if not config.pca and not config.lmnn:
            return partial(self.compute_cosines, None), {"dimensions": self.vectors.shape[1]}
        vectors = self.vectors[image_indices]
        projection, metadata = fit_projection(vectors, identity_indices, config.pca, config.lmnn, copy=False)
        return partial(self.compute_cosines, projection), metadata

    def prepare_fits(self) -> int:
        if not self.config.lmnn:  # PCA alone is matrix products, which BLAS runs in parallel
            return 1
        importlib.import_module("faceverify.metric_learning.lmnn")
        return max(1, MAX_CONCURRENT_FIT_BYTES // self.vectors.nbytes)

    def compute_cosines(
        self, projection: Projection | None, first_indices: np.ndarray, second_indices: np.ndarray
    ) -> np.ndarray:
        """Return the cosine of each pair of the vectors at `first_indices` and `second_indices`.

        Unless `projection` is None, it is applied to the vectors first.
        """
        image_indices, inverse = np.unique(np.concatenate([first_indices, second_indices]), return_inverse=True)
        vectors = self.vectors[image_indices]
        points = normalize_rows(projection(vectors) if projection else vectors)
        points[self.is_zero[image_indices]] = 0
        blocks = (inverse.reshape(2, -1)[:, block] for block in _split_range(len(first_indices), BLOCK_SIZE))
        return np.concatenate([np.einsum("ij,ij->i", points[i], points[j], dtype=np.float64) for i, j in blocks])

    def describe_settings(self, fit_source: str) -> dict[str, Any]:
        config = self.config
        settings: dict[str, Any] = {"alpha": config.alpha, "pca": config.pca, "lmnn": config.lmnn}
        if config.lmnn:
            settings["lmnn_settings"] = LMNN_SETTINGS
        fitted_on = {"pca": fit_source if config.pca else None, "lmnn": fit_source if config.lmnn else None}
        entries = {"settings": settings, "fitted_on": fitted_on, "zero_vectors": int(self.is_zero.sum())}
        return entries | describe_features(self.provenance)


class PairHeadScorer:
    """A scorer that runs the pair head of the net in `deploy_path` and `weights_path` on rows of `vectors`.

    It computes in float32, averages over both input orders, and has no fitted parameters.
    """

    is_supervised = False

    def __init__(self, vectors: np.ndarray, deploy_path: Path, weights_path: Path, provenance: dict[str, Any]) -> None:
        from faceverify.backends.engine import load_fast_net  # slow to load
        from faceverify.models.pair_head import EMBEDDING_BLOBS, SCORE_BLOB, open_pair_head

        self.vectors = vectors
        self.provenance = provenance
        self.input_names = EMBEDDING_BLOBS
        self.output_name = SCORE_BLOB
        with open_pair_head(deploy_path, vectors.shape[1]) as head_path:
            self.net = load_fast_net(head_path, weights_path, [SCORE_BLOB], "float32", None)

    def fit(self, image_indices: np.ndarray, identity_indices: np.ndarray) -> tuple[ScoreFunction, dict[str, Any]]:
        return self.compute_scores, {"dimensions": self.vectors.shape[1]}

    def prepare_fits(self) -> int:
        return 1

    def compute_scores(self, first_indices: np.ndarray, second_indices: np.ndarray) -> np.ndarray:
        forward_scores = self.compute_ordered_scores(first_indices, second_indices)
        return (forward_scores + self.compute_ordered_scores(second_indices, first_indices)) / 2

    def compute_ordered_scores(self, first_indices: np.ndarray, second_indices: np.ndarray) -> np.ndarray:
        """Return the pair head's output for the vectors at `first_indices` and `second_indices`, in that order only."""
        outputs = []
        for batch in _split_range(len(first_indices), HEAD_BATCH_SIZE):
            embeddings = self.vectors[first_indices[batch]], self.vectors[second_indices[batch]]
            inputs = dict(zip(self.input_names, embeddings, strict=True))
            outputs.append(self.net(**inputs)[self.output_name].flatten().cpu().numpy())
        scores = np.concatenate(outputs, dtype=np.float64)
        if len(scores) != len(first_indices) or not np.isfinite(scores).all():
            actual = f"{np.isfinite(scores).sum():,} finite values of {len(scores):,} for {len(first_indices):,} pairs"
            cause = "The net's training may have diverged"
            raise InputError(f'blob "{self.output_name}" has {actual}; expected one finite number per pair. {cause}')
        return scores

    def describe_settings(self, fit_source: str) -> dict[str, Any]:
        settings = {"score": "the net's own, averaged over both orders"}
        return {"settings": settings, "fitted_on": {}} | describe_features(self.provenance)


def describe_features(provenance: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of metrics.json that come from a features file's `provenance`."""
    features = {key: value for key, value in provenance.items() if key != "missed"}
    return {"face_crops": dict(provenance.get("face_crops", {})), "features": features}


def _split_range(length: int, block_size: int) -> list[slice]:
    return [slice(start, start + block_size) for start in range(0, length, block_size)]
